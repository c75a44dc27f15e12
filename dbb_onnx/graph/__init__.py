"""A view of a model's graphs that knows shapes and constants, and the means to match and rewrite it."""
