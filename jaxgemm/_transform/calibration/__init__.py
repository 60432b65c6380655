"""Fits quantized weights to the inputs that a function gives them. `passes.py` has the order."""
