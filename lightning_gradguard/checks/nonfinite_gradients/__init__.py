"""NaN and inf in the gradients."""
