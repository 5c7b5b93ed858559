"""The exceptions for invalid input and for exhausted memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# The system, PyTorch, JAX, C++ and `threading` report a failed allocation with other exception types.
_ALLOCATION_FAILURE = re.compile("can(not|'t) allocate memory|out of memory|bad_alloc|can't start new thread")


class InputError(ValueError):
    """Invalid input or usage. The message names the cause, and the command exits with 2."""


class OutOfMemoryError(InputError, MemoryError):
    """Memory is exhausted. It ends the study, because a failure of the machine must not rank a variant."""


def raise_if_out_of_memory(error: BaseException) -> None:
    """Raise OutOfMemoryError if `error` reports a failed allocation."""
    if isinstance(error, OutOfMemoryError):
        raise error
    # A ValueError may quote the user's data.
    text = "" if isinstance(error, ValueError) else str(error).lower()
    if isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(text):
        raise OutOfMemoryError(f"Out of memory. {error}".strip()) from error


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Re-raise a failed allocation as OutOfMemoryError."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        raise
