"""One `ModelBackend` per model type."""
