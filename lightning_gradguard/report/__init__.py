"""Turns findings and gradient norms into text, a file and a picture."""
