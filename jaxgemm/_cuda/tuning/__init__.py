"""Measuring the kernels on a problem, and remembering the quickest."""
