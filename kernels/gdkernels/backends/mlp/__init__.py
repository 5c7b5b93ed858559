"""The backend for ReLU multilayer perceptrons. Widths and depth are run-time values, so kernels are few."""
