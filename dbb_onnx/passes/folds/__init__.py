"""Exact changes to the arithmetic that go beyond conversion by hand."""
