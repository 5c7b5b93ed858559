"""An embedded language of explicit SIMD vectors, in which the micro-kernels are written.

A function in this language runs once, while Numba compiles its caller, and each operation on a `Value`
emits one LLVM instruction. So a Python `for` or `if` is resolved at compile time, and `loop` and
`when` are their run-time counterparts.
"""

from gdkernels.simd.control import Register, flush_denormals, iterate_tiles, loop, when, while_loop
from gdkernels.simd.functions import EXACT_UFUNCS, add, exp, log, maximum, minimum, where
from gdkernels.simd.lanes import (
    compute_bit_length,
    compute_nonzero_mask,
    count_bits,
    create_lane_indices,
    create_low_mask,
    iterate_set_bits,
    reduce_lanes,
    sum_lanes,
    transpose_bits,
    transpose_vectors,
    zeros,
)
from gdkernels.simd.memory import Matrix, Pointer, call_address, prefetch, subroutine
from gdkernels.simd.values import DOUBLE, FLOAT_TYPES, INDEX, INT32, Index, Number, Value, constant

__all__ = [
    "DOUBLE",
    "EXACT_UFUNCS",
    "FLOAT_TYPES",
    "INDEX",
    "INT32",
    "Index",
    "Matrix",
    "Number",
    "Pointer",
    "Register",
    "Value",
    "add",
    "call_address",
    "compute_bit_length",
    "compute_nonzero_mask",
    "constant",
    "count_bits",
    "create_lane_indices",
    "create_low_mask",
    "exp",
    "flush_denormals",
    "iterate_set_bits",
    "iterate_tiles",
    "log",
    "loop",
    "maximum",
    "minimum",
    "prefetch",
    "reduce_lanes",
    "subroutine",
    "sum_lanes",
    "transpose_bits",
    "transpose_vectors",
    "when",
    "where",
    "while_loop",
    "zeros",
]
