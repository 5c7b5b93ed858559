"""The documented size limits. Callers check them before they allocate."""

import gdkernels as gk
from gdbench.errors import InputError, translate_memory_errors

MAX_DENSE_FEATURES = 100_000
MAX_SPARSE_FEATURES = 10_000_000
MAX_CLASSES = 1_000
MAX_CATEGORIES = 1_000
"""A text column with more distinct values is an ID or free text, and is excluded."""


def validate_feature_count(feature_count: int, name: str, *, sparse: bool) -> None:
    limit, layout = (MAX_SPARSE_FEATURES, "sparse") if sparse else (MAX_DENSE_FEATURES, "dense")
    if feature_count > limit:
        raise InputError(f"{name} has {feature_count:,} features; the limit for {layout} data is {limit:,}.")
    if feature_count == 0:
        raise InputError(f"{name} has no features; expected at least one.")


def require_memory(byte_count: float, operation: str) -> None:
    """Raise InputError unless `byte_count` bytes are available for `operation`, such as "Reading big.csv"."""
    with translate_memory_errors():
        gk.require_memory(byte_count, operation)
