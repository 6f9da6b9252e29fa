"""Weights that get a gradient and do not train."""
