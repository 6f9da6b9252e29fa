"""Reads one step's gradients, and counts how long each parameter has gone without one."""
