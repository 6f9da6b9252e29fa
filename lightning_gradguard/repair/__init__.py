"""Changes a running model: surrogate gradients, safe backward passes and skipped steps."""
