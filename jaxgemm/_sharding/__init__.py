"""Gives each device of a mesh its share of an operation."""
