"""Element-wise functions on Values, and the dispatch of NumPy's functions to them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from gdkernels.composites import COMPOSITES, expand_power, is_small_exponent
from gdkernels.simd.control import Register, when
from gdkernels.simd.lanes import reduce_lanes
from gdkernels.simd.values import (
    DOUBLE,
    INDEX,
    INT32,
    Number,
    Value,
    call_intrinsic,
    constant,
    get_builder,
    promote_operands,
)


class _FloatFormat(NamedTuple):
    integer_type: ir.Type  # of the same width
    mantissa_bits: int
    exponent_bias: int
    degree: int  # of the polynomials that reach this format's precision
    exp_limit: float  # keeps exp, and its products with small factors, above the slow denormal range


def _get_format(x: Value) -> _FloatFormat:
    if x.element == DOUBLE:
        return _FloatFormat(INDEX, 52, 1023, 11, 360.0)
    return _FloatFormat(INT32, 23, 127, 5, 60.0)


def where(condition: Value, if_true: Number, if_false: Number) -> Value:
    left, right = promote_operands(if_true, if_false)
    return Value(get_builder().select(condition.raw, left.raw, right.raw))


def add(a: Value, b: Value) -> Value:
    return a + b


def maximum(a: Number, b: Number) -> Value:
    """Return the element-wise maximum. Only a NaN in `a` propagates."""
    a, b = promote_operands(a, b)
    return where(b > a, b, a)


def minimum(a: Number, b: Number) -> Value:
    """Return the element-wise minimum. Only a NaN in `a` propagates."""
    a, b = promote_operands(a, b)
    return where(b < a, b, a)


def log(x: Value) -> Value:
    """Return log x for x > 0, as n · log 2 + log m with m near 1. NaN propagates."""
    integer_type, mantissa_bits, exponent_bias, degree, _ = _get_format(x)
    min_mantissa = constant(math.sqrt(0.5), x.element).reinterpret(integer_type)
    bits = x.reinterpret(integer_type) + (exponent_bias << mantissa_bits) - min_mantissa
    n = (bits >> mantissa_bits).astype(INT32).astype(x.element) - exponent_bias
    m = ((bits & (2**mantissa_bits - 1)) + min_mantissa).reinterpret(x.element)
    s = (m - 1) / (m + 1)
    series = _evaluate_polynomial([2 / (2 * power + 1) for power in range(degree)], s * s)
    logarithm: Value = s * series + n * math.log(2)
    return logarithm + x * 0


def exp(x: Value) -> Value:
    """Return exp x as 2ⁿ · exp(r) with |r| ≤ ln 2 / 2. LLVM's exp would call the C library once per lane.

    The result is constant below -exp_limit, and infinite above exp_limit.
    """
    integer_type, mantissa_bits, exponent_bias, degree, exp_limit = _get_format(x)
    overflows, x = x > exp_limit, maximum(x, -exp_limit)
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    rounding_offset = 1.5 * 2.0**mantissa_bits + exponent_bias
    shifted = x * (1 / math.log(2)) + rounding_offset
    remainder = x - (shifted - rounding_offset) * math.log(2)
    series = _evaluate_polynomial(_compute_exp_coefficients(degree), remainder)
    power = (shifted.reinterpret(integer_type) << mantissa_bits).reinterpret(x.element)
    return where(overflows, math.inf, power * series)


@cache
def _compute_exp_coefficients(degree: int) -> list[float]:
    """Return exp's series after Chebyshev economization, which saves a term. exp 0 stays exactly 1."""
    taylor = Polynomial([1 / math.factorial(n + 1) for n in range(20)])  # of (exp x - 1) / x
    economized = taylor.convert([-math.log(2) / 2, math.log(2) / 2], Chebyshev).truncate(degree)
    return [1.0, *np.asarray(economized.convert(kind=Polynomial).coef, float).tolist()]


def _evaluate_polynomial(terms: Sequence[Number], x: Value) -> Number:
    """Return Σ terms[i] xⁱ by Estrin's scheme. Horner's doubles the latency, which limits per-sample SGD."""
    while len(terms) > 3:
        paired = [low + x * high for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = [*paired, *terms[2 * len(paired) :]], x * x
    return reduce(lambda total, term: total * x + term, reversed(terms))


def _get_smallest_normal(x: Value) -> float:
    return 2.0 ** (1 - _get_format(x).exponent_bias)


def _emit_full_range_exp(x: Value) -> Value:
    """Return exp x for any x, with 0 instead of a slow denormal result."""
    min_argument = math.log(_get_smallest_normal(x)) + 0.01
    root = exp(maximum(x, min_argument) * 0.5)
    return where(x < min_argument, 0, root * root)


def _emit_full_range_log(x: Value) -> Value:
    is_denormal = x < _get_smallest_normal(x)
    result = log(where(is_denormal, x * 2.0**60, x))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), where(is_denormal, result - 60 * math.log(2), result), special)


def _emit_power(x: Value, y: Value) -> Value:
    """Return exp(y log x). The C library's slow pow is called only if that is NaN, as for a negative base."""
    power = Register(_emit_full_range_exp(y * _emit_full_range_log(x)))
    is_nan = power.get() != power.get()
    with when(reduce_lanes(operator.or_, is_nan).get_first_lane() if is_nan.is_vector else is_nan):
        power.set(call_intrinsic("pow", x, y))
    return power.get()


# These agree with NumPy for any argument. Update rules use them.
EXACT_UFUNCS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "where": where,
    "exp": _emit_full_range_exp,
    "log": _emit_full_range_log,
    "power": _emit_power,
    **{
        name: partial(call_intrinsic, name) for name in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")
    },
    **{name: partial(call_intrinsic, name) for name in ("sin", "cos", "tan")},
    **{f"arc{name}": partial(call_intrinsic, f"a{name}") for name in ("sin", "cos", "tan", "tan2")},
}
# These are faster, within the limits that their docstrings state. Losses and schedules use them.
FAST_UFUNCS = EXACT_UFUNCS.copy()
FAST_UFUNCS.update(exp=exp, log=log, maximum=maximum, minimum=minimum)


def apply_ufunc(name: str, *operands: Any, **keywords: Any) -> Value:
    """Emit the NumPy function `name` on Values and Python scalars, and return its result."""
    result: Value
    if name == "where":
        condition, *branches = operands
        if not any(isinstance(branch, Value) for branch in branches):
            branches = [constant(branch, DOUBLE) for branch in branches]
        if not isinstance(condition, Value):
            return promote_operands(*branches)[0 if condition else 1]
        result = where(condition, *promote_operands(*branches, condition)[:2])
    elif name == "power" and is_small_exponent(operands[1]):
        result = expand_power(*operands)
    elif name in FAST_UFUNCS:
        result = FAST_UFUNCS[name](*promote_operands(*operands), **keywords)
    elif name in COMPOSITES:
        result = COMPOSITES[name](*operands, **keywords)
    else:
        raise TypeError(f"np.{name} cannot be compiled. Write it with NumPy's simpler functions.")
    return result
