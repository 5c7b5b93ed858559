"""Micro-kernels that compute the scores and gradients of dense and sparse rows."""
