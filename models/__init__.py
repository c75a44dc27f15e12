"""Networks to try the optimizer on. Not installed with the package."""
