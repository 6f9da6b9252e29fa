"""Follows each parameter and the loss from step to step."""
