"""Axes, formats and precision, as plain data."""
