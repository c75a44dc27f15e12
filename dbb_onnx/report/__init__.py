"""One record of what happened, and the views of it."""
