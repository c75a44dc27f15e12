"""The mathematics of merging, in NumPy alone.

A `form.Form` describes a tensor as `bias + sum of terms`. A `term.Term` is one convolution of one source
tensor: a `window` in space, a `wiring` between channels and a weight. `kernel` holds the arithmetic on
weights, `lowering` turns a form back into operations, and `cost` prices them.
"""
