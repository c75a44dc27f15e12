"""Measurements. Not installed with the package."""
