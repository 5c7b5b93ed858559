"""The backend for linear models."""
