"""Parameters without a gradient."""
