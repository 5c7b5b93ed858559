"""The comparison procedure: set the target, tune every variant, and add seeds until the verdict is clear."""
