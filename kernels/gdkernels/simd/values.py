"""Scalars and vectors whose operators emit LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
INDEX, INT32, BOOL, DOUBLE = ir.IntType(64), ir.IntType(32), ir.IntType(1), ir.DoubleType()
FLOAT_TYPES = {"float32": ir.FloatType(), "float64": DOUBLE}

Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"
Operator: TypeAlias = Callable[["Value", Number], "Value"]


def get_builder() -> ir.IRBuilder:
    return BUILDER.get()


def _create_operator(integer_opcode: str, float_opcode: str = "", reflected: bool = False) -> Operator:
    def emit_instruction(self: Value, other: Number) -> Value:
        left, right = promote_operands(other, self) if reflected else promote_operands(self, other)
        if left.is_integer:
            return Value(getattr(get_builder(), integer_opcode)(left.raw, right.raw))
        # FMA contraction is the only fast-math flag, so NaN and infinity propagate.
        return Value(getattr(get_builder(), float_opcode)(left.raw, right.raw, flags=("contract",)))

    return emit_instruction


def _create_comparison(symbol: str) -> Operator:
    def emit_instruction(self: Value, other: Number) -> Value:
        left, right = promote_operands(self, other)
        compare = get_builder().fcmp_unordered if symbol == "!=" else get_builder().fcmp_ordered
        compare = get_builder().icmp_signed if left.is_integer else compare
        return Value(compare(symbol, left.raw, right.raw))

    return emit_instruction


class Value:
    """A scalar or a vector in the LLVM function that is being emitted."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        self.is_vector = isinstance(raw.type, ir.VectorType)
        self.element = raw.type.element if self.is_vector else raw.type
        self.width: int = raw.type.count if self.is_vector else 1
        self.is_integer = isinstance(self.element, ir.IntType)

    __add__ = _create_operator("add", "fadd")
    __radd__ = _create_operator("add", "fadd", reflected=True)
    __sub__ = _create_operator("sub", "fsub")
    __rsub__ = _create_operator("sub", "fsub", reflected=True)
    __mul__ = _create_operator("mul", "fmul")
    __rmul__ = _create_operator("mul", "fmul", reflected=True)
    __truediv__ = _create_operator("", "fdiv")
    __rtruediv__ = _create_operator("", "fdiv", reflected=True)
    __floordiv__ = _create_operator("udiv")
    __and__ = _create_operator("and_")
    __or__ = _create_operator("or_")
    __xor__ = _create_operator("xor")
    __lshift__ = _create_operator("shl")
    __rshift__ = _create_operator("lshr")
    __lt__ = _create_comparison("<")
    __le__ = _create_comparison("<=")
    __gt__ = _create_comparison(">")
    __ge__ = _create_comparison(">=")
    __eq__ = _create_comparison("==")  # type: ignore[assignment]
    __ne__ = _create_comparison("!=")  # type: ignore[assignment]

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Value:
        return self.__array_function__(ufunc, (), operands, {})

    def __array_function__(self, function: Any, _: Any, operands: Any, keywords: Any) -> Value:
        """Return the SIMD result of a NumPy function, so that one formula runs in NumPy and in kernels."""
        from gdkernels.simd.functions import apply_ufunc

        return apply_ufunc(function.__name__, *operands, **keywords)

    def __pow__(self, exponent: Number) -> Any:
        return self.__array_ufunc__(np.power, "__call__", self, exponent)

    def __rpow__(self, base: Number) -> Any:
        return self.__array_ufunc__(np.power, "__call__", base, self)

    def __neg__(self) -> Value:
        return Value(get_builder().fneg(self.raw))

    def __abs__(self) -> Value:
        return call_intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A run-time Value cannot be used as a Python condition. Use `when` or `where`.")

    def _get_cast_type(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.width) if self.is_vector else element

    def astype(self, element: ir.Type) -> Value:
        """Return this value converted to the type `element`. Booleans become 0 and 1."""
        if element == self.element:
            return self
        if isinstance(element, ir.IntType) and self.is_integer:
            opcode = "zext" if element.width > self.element.width else "trunc"
        elif isinstance(element, ir.IntType):
            opcode = "fptosi"
        elif self.is_integer:
            opcode = "uitofp" if self.element.width == 1 else "sitofp"
        else:
            opcode = "fpext" if element == DOUBLE else "fptrunc"
        return Value(getattr(get_builder(), opcode)(self.raw, self._get_cast_type(element)))

    def reinterpret(self, element: ir.Type) -> Value:
        return Value(get_builder().bitcast(self.raw, self._get_cast_type(element)))

    def broadcast(self, width: int) -> Value:
        undefined = ir.Constant(ir.VectorType(self.element, 1), ir.Undefined)
        single = Value(get_builder().insert_element(undefined, self.raw, INT32(0)))
        return single.shuffle_lanes([0] * width)

    def shuffle_lanes(self, lanes: list[int], other: Value | None = None) -> Value:
        """Return a vector of the `lanes`, which index this vector concatenated with `other`."""
        mask = ir.Constant(ir.VectorType(INT32, len(lanes)), lanes)
        return Value(get_builder().shuffle_vector(self.raw, (self if other is None else other).raw, mask))

    def get_first_lane(self) -> Value:
        return Value(get_builder().extract_element(self.raw, INT32(0)))


def constant(number: Number, element: ir.Type = INDEX) -> Value:
    if isinstance(number, Value):
        return number.astype(element)
    return Value(ir.Constant(element, number if isinstance(element, ir.IntType) else float(number)))


def promote_operands(*numbers: Number) -> list[Value]:
    """Return `numbers` in one type and width. Vectors take precedence, then floats, then wider types."""
    values = [number for number in numbers if isinstance(number, Value)] or [constant(0)]
    width = max((value.width for value in values if value.is_vector), default=0)
    candidates = [value for value in values if value.element != BOOL]
    if not candidates:
        candidates = values if len(values) == len(numbers) else [constant(0, DOUBLE)]
    dominant = max(candidates, key=lambda v: (v.is_vector, not v.is_integer, v.element in (DOUBLE, INDEX)))
    converted = [constant(number, dominant.element) for number in numbers]
    return [v.broadcast(width) if width and not v.is_vector else v for v in converted]


def get_type_suffix(ir_type: ir.Type) -> str:
    if isinstance(ir_type, ir.VectorType):
        return f"v{ir_type.count}{ir_type.element.intrinsic_name}"
    return str(ir_type.intrinsic_name)


def call_function(name: str, return_type: ir.Type, *arguments: ir.Value) -> Any:
    module = get_builder().module
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return get_builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def call_intrinsic(intrinsic: str, *values: Value) -> Value:
    ir_type = values[0].raw.type
    name = f"llvm.{intrinsic}.{get_type_suffix(ir_type)}"
    return Value(call_function(name, ir_type, *(value.raw for value in values)))
