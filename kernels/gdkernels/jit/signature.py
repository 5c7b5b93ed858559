"""The compiler's inputs: a kernel's signature and cache key, and the SIMD functions that kernels may call."""

import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple, TypeAlias

import llvmlite.binding as llvm
import numpy as np

from gdkernels.cache import compute_source_digest
from gdkernels.runtime.cpu import get_cpu_features, read_numba_settings

LIBRARIES = ("numba", "llvmlite", "numpy")
IGNORED_VARIABLES = ("NUMBA_CACHE_DIR", "NUMBA_NUM_THREADS")  # they do not affect the machine code
PENDING_EMITTERS: list[Callable[..., None]] = []  # registered with Numba at the next compilation


def register_emitter(function: Callable[..., None]) -> Callable[..., None]:
    """Return `function`, now callable from kernels. It receives arrays as Pointers and scalars as Values."""
    PENDING_EMITTERS.append(function)
    return function


class ScalarType(NamedTuple):
    dtype: str


class ArrayType(NamedTuple):
    """An array that is passed as a raw pointer. Shapes and strides would add 12% to the compile time."""

    dtype: str


class TupleType(NamedTuple):
    tuple_class: Any  # a NamedTuple class, or None for a plain tuple
    members: tuple["ArgumentType", ...]


ArgumentType: TypeAlias = ScalarType | ArrayType | TupleType


def infer_type(argument: Any) -> ArgumentType:
    if isinstance(argument, tuple):
        tuple_class = None if type(argument) is tuple else type(argument)
        return TupleType(tuple_class, tuple(map(infer_type, argument)))
    array = np.asarray(argument)
    if array.dtype.kind not in "biuf" or not array.flags.c_contiguous:
        raise TypeError(f"A kernel takes scalars, C-contiguous arrays and tuples of them, got {argument!r}.")
    return ArrayType(array.dtype.char) if isinstance(argument, np.ndarray) else ScalarType(array.dtype.char)


@dataclass(frozen=True)
class Signature:
    """One specialization of a kernel. It is picklable, so that another process can compile it."""

    module_name: str
    kernel_name: str
    spec: Any
    argument_types: tuple[ArgumentType, ...]

    @property
    def symbol(self) -> str:
        """The symbol name of the machine code, which is also its cache key."""
        return "kernel_" + hashlib.sha256(f"{self!a}{compute_target_digest()}".encode()).hexdigest()[:32]


@cache
def compute_target_digest() -> str:
    """Return a hash of the other inputs of the machine code: sources, libraries, CPU and Numba's settings."""
    inputs = (
        compute_source_digest(),
        sys.version,
        [version(name) for name in LIBRARIES],
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        get_cpu_features(),
        sorted(item for item in read_numba_settings().items() if item[0] not in IGNORED_VARIABLES),
    )
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()
