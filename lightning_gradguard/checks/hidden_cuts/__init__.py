"""Cuts that another gradient hides."""
