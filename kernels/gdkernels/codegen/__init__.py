"""Model-independent code generation: the training loop, the optimizer step and the backend interface."""
