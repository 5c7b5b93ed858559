"""Composite NumPy functions for rules and losses, defined in terms of the SIMD primitives."""

import operator
from collections.abc import Callable
from functools import reduce
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

Numbers: TypeAlias = Any  # a NumPy array, or a symbolic or SIMD value; NumPy's functions accept all three
MAX_EXPONENT = 8


def is_small_exponent(exponent: object) -> bool:
    return isinstance(exponent, Real) and 2 * exponent in range(-2 * MAX_EXPONENT, 2 * MAX_EXPONENT + 1)


def expand_power(x: Numbers, exponent: float) -> Numbers:
    """Return x ** exponent as a product, for a constant `exponent` that is a multiple of 1/2."""
    factors = [x for _ in range(int(abs(exponent)))]
    if exponent % 1:
        factors.append(np.sqrt(x))
    product = reduce(operator.mul, factors, 1.0) if factors else np.ones_like(x)
    return 1 / product if exponent < 0 else product


def _compute_log1p(x: Numbers) -> Numbers:
    """Return log(1 + x). Dividing by the rounded increment cancels its rounding error (Kahan)."""
    total = 1 + x
    return np.where((total == 1) | (total == np.inf), x, np.log(total) * (x / (total - 1)))


def _compute_expm1(x: Numbers) -> Numbers:
    exp_x = np.exp(x)
    return np.where(exp_x == 1, x, np.where(abs(x) < 1, (exp_x - 1) * x / np.log(exp_x), exp_x - 1))


def _compute_tanh(x: Numbers) -> Numbers:
    expm1 = np.expm1(-2 * abs(x))
    return np.copysign(expm1 / (expm1 + 2), x)


def _compute_hypot(a: Numbers, b: Numbers) -> Numbers:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    return np.where(large == small, np.sqrt(2) * large, large * np.sqrt(1 + np.square(small / large)))


def _compute_arcsinh(x: Numbers) -> Numbers:
    return np.copysign(np.log1p(abs(x) + x * (x / (1 + np.hypot(1, x)))), x)


def _clip_values(x: Numbers, a_min: Numbers = None, a_max: Numbers = None, **bounds: Numbers) -> Numbers:
    low, high = bounds.pop("min", a_min), bounds.pop("max", a_max)
    if bounds:
        raise TypeError(f"np.clip cannot be compiled with {', '.join(bounds)}=")
    clipped = x * 1 if low is None else np.maximum(x, low)
    return clipped if high is None else np.minimum(clipped, high)


def _replace_nonfinite(x: Numbers, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Numbers:
    max_float = float(np.finfo(np.float32).max)  # both precisions use one rule graph
    x = np.where(x == np.inf, max_float if posinf is None else posinf, x)
    x = np.where(x == -np.inf, -max_float if neginf is None else neginf, x)
    return np.where(np.isnan(x), nan, x)


def _fill_values(x: Numbers, fill_value: Numbers) -> Numbers:
    return np.where(x == 0, fill_value, fill_value)


COMPOSITES: dict[str, Callable[..., Numbers]] = {
    "positive": lambda x: x * 1,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "float_power": np.power,
    "cbrt": lambda x: np.copysign(abs(x) ** (1 / 3), x),
    "hypot": _compute_hypot,
    "floor_divide": lambda x, y: np.floor(x / y),
    "remainder": lambda x, y: x - np.floor(x / y) * y,
    "fmod": lambda x, y: x - np.trunc(x / y) * y,
    "round": lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals,
    "sign": lambda x: np.where(x > 0, 1.0, np.where(x < 0, -1.0, x)),
    "signbit": lambda x: np.copysign(1.0, x) < 0,
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "maximum": lambda a, b: np.where(np.isnan(b), b, np.where(b > a, b, a)),
    "minimum": lambda a, b: np.where(np.isnan(b), b, np.where(b < a, b, a)),
    "fmax": lambda a, b: np.where(np.isnan(a), b, np.where(b > a, b, a)),
    "fmin": lambda a, b: np.where(np.isnan(a), b, np.where(b < a, b, a)),
    "clip": _clip_values,
    "exp2": lambda x: np.exp(x * np.log(2)),
    "expm1": _compute_expm1,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "log2": lambda x: np.log(x) / np.log(2),
    "log10": lambda x: np.log(x) / np.log(10),
    "log1p": _compute_log1p,
    "logaddexp": lambda a, b: np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0.0, -abs(a - b)))),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "tanh": _compute_tanh,
    "arcsinh": _compute_arcsinh,
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "nan_to_num": _replace_nonfinite,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: np.where(a, b != 0, False),
    "logical_or": lambda a, b: np.where(a, True, b != 0),
    "logical_xor": lambda a, b: (a != 0) != (b != 0),
    "copy": lambda x: x.copy(),
    "zeros_like": lambda x: _fill_values(x, 0.0),
    "ones_like": lambda x: _fill_values(x, 1.0),
    "full_like": _fill_values,
}


def _compute_mean(x: Numbers, axis: Any = None, keepdims: bool = False) -> Numbers:
    total = np.sum(x, axis, keepdims=keepdims)
    return total * (total.size / x.size)


def _compute_norm(x: Numbers, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Numbers:
    if ord not in (None, 2 if x.ndim == 1 or isinstance(axis, int) else "fro"):
        raise TypeError(f"np.linalg.norm cannot be compiled with ord={ord!r}. Use abs with np.sum or np.max.")
    return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))


# Only rules can use these, which are built from the sum, maximum, reshape, transpose and matrix product.
ARRAY_COMPOSITES: dict[str, Callable[..., Numbers]] = {
    "min": lambda x, *axis, **keywords: -np.max(-x, *axis, **keywords),
    "any": lambda x, *axis, **keywords: np.max(x != 0, *axis, **keywords) > 0,
    "all": lambda x, *axis, **keywords: np.max(x == 0, *axis, **keywords) == 0,
    "mean": _compute_mean,
    "var": lambda x, axis=None, keepdims=False: _compute_mean(
        np.square(x - _compute_mean(x, axis, keepdims=True)), axis, keepdims
    ),
    "std": lambda *arguments, **keywords: np.sqrt(np.var(*arguments, **keywords)),
    "norm": _compute_norm,
    "vdot": lambda a, b: np.sum(a * b.reshape(a.shape)),
    "dot": lambda a, b: a @ b if np.ndim(a) and np.ndim(b) else a * b,
    "outer": lambda a, b: a.reshape(-1, 1) * b.reshape(1, -1),
    "trace": lambda x: np.sum(x * np.eye(*x.shape)),
    "diag": lambda x: x * np.eye(len(x)) if x.ndim == 1 else np.sum(x * np.eye(*x.shape), np.argmax(x.shape)),
    **{name: operator.attrgetter(name) for name in ("shape", "ndim", "size")},
}
# The meaning of these ufuncs when every operand is boolean.
BOOLEAN_UFUNCS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
    "add": "logical_or",
    "multiply": "logical_and",
}
