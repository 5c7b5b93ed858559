"""Update rules (optimizers): NumPy functions, traced into an operation graph that the kernels compile."""
