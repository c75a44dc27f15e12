"""Exact alternatives to the default output that win on some machines only, and the search that times them."""
