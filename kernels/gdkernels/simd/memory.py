"""Pointers for unchecked array access, and non-inlined subroutines that take Pointers and Values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

from llvmlite import ir

from gdkernels.simd.values import (
    BUILDER,
    INDEX,
    INT32,
    Index,
    Number,
    Value,
    call_function,
    constant,
    get_builder,
    get_type_suffix,
)

Parameters = ParamSpec("Parameters")


class Pointer:
    """An address in an array. Offsets are in elements, and stored values are cast to the element type."""

    def __init__(self, raw: ir.Value, element: ir.Type, itemsize: int) -> None:
        self.raw, self.element, self.itemsize = raw, element, itemsize

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(get_builder().gep(self.raw, [constant(offset).raw]), self.element, self.itemsize)

    def __getitem__(self, offset: Index) -> Value:
        """Return one element. An integer is widened to INDEX, so that it can be used as an offset."""
        value = Value(get_builder().load((self + offset).raw))
        return value.astype(INDEX) if value.is_integer else value

    def __setitem__(self, offset: Index, number: Number) -> None:
        value = constant(number, self.element)
        get_builder().store(value.raw, self._cast_address(value.raw.type, offset), align=self.itemsize)

    def _cast_address(self, pointee_type: ir.Type, offset: Index) -> ir.Value:
        return get_builder().bitcast((self + offset).raw, pointee_type.as_pointer())

    def load(self, offset: Index, width: int, mask: Value | None = None) -> Value:
        """Return a vector of `width` elements. Lanes outside `mask` are zero; their memory is not read."""
        vector_type = ir.VectorType(self.element, width)
        address = self._cast_address(vector_type, offset)
        if mask is None:
            return Value(get_builder().load(address, align=self.itemsize))
        name, fill = f"llvm.masked.load.{get_type_suffix(vector_type)}.p0", ir.Constant(vector_type, None)
        return Value(call_function(name, vector_type, address, INT32(self.itemsize), mask.raw, fill))

    def accumulate(self, offset: Index, amount: Value) -> None:
        """Add the scalar or vector `amount` to the memory at `offset`."""
        current = self.load(offset, amount.width) if amount.is_vector else self[offset]
        self[offset] = current + amount.astype(self.element)

    def get_address(self) -> Value:
        return Value(get_builder().ptrtoint(self.raw, INDEX))

    def prefetch(self) -> None:
        prefetch(self.get_address())

    def atomic_load(self) -> Value:
        """Return an integer, loaded with acquire ordering."""
        return Value(get_builder().load_atomic(self.raw, "acquire", self.itemsize))

    def atomic_store(self, value: Value) -> None:
        """Store an integer with release ordering: a thread that loads it also sees all earlier stores."""
        get_builder().store_atomic(value.raw, self.raw, "release", self.itemsize)

    def atomic_increment(self) -> Value:
        """Add one atomically, and return the previous value."""
        return Value(get_builder().atomic_rmw("add", self.raw, self.element(1), "acq_rel"))


class Matrix(NamedTuple):
    """A row-major matrix whose rows are padded to full vectors."""

    start: Pointer
    stride: Value

    def get_row(self, index: Index) -> Pointer:
        return self.start + self.stride * index

    def load_vectors(self, row_index: Index, vector_count: int, lanes: int) -> list[Value]:
        row = self.get_row(row_index)
        return [row.load(v * lanes, lanes) for v in range(vector_count)]


def call_address(address: Value, *arguments: Value) -> None:
    """Call the C function at `address`, which returns nothing."""
    raw_values = [argument.raw for argument in arguments]
    function_type = ir.FunctionType(ir.VoidType(), [raw.type for raw in raw_values]).as_pointer()
    get_builder().call(get_builder().inttoptr(address.raw, function_type), raw_values)


def prefetch(address: Value) -> None:
    """Prefetch the cache line at `address` into the L2 cache. An invalid address does not fault."""
    pointer = get_builder().inttoptr(address.raw, ir.IntType(8).as_pointer())
    read_access, l2_locality, data_cache = INT32(0), INT32(2), INT32(1)
    call_function("llvm.prefetch.p0", ir.VoidType(), pointer, read_access, l2_locality, data_cache)


def _flatten_argument(argument: Any) -> Iterator[ir.Value]:
    if isinstance(argument, Value | Pointer):
        yield argument.raw
    elif isinstance(argument, tuple):
        for member in argument:
            yield from _flatten_argument(member)


def _unflatten_argument(argument: Any, raw_values: Iterator[ir.Value]) -> Any:
    """Return a copy of `argument` whose Values and Pointers wrap the next items of `raw_values`."""
    if isinstance(argument, Value):
        return Value(next(raw_values))
    if isinstance(argument, Pointer):
        return Pointer(next(raw_values), argument.element, argument.itemsize)
    if isinstance(argument, tuple):
        return type(argument)(*(_unflatten_argument(member, raw_values) for member in argument))
    return argument


def subroutine(function: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Return a wrapper that emits `function` once and then calls it, as inlining would slow compilation.

    It takes Values, Pointers and named tuples of them. Other arguments must be the same in every call.
    """

    @wraps(function)
    def emit_call(*arguments: Any) -> None:
        module, raw_values = get_builder().module, list(_flatten_argument(arguments))
        if function.__name__ not in module.globals:
            signature = ir.FunctionType(ir.VoidType(), [raw.type for raw in raw_values])
            callee = ir.Function(module, signature, function.__name__)
            callee.linkage = "internal"
            callee.attributes.add("noinline")
            token, parameters = BUILDER.set(ir.IRBuilder(callee.append_basic_block())), iter(callee.args)
            try:
                function(*(_unflatten_argument(argument, parameters) for argument in arguments))  # type: ignore[call-arg]
                get_builder().ret_void()
            finally:
                BUILDER.reset(token)
        get_builder().call(module.globals[function.__name__], raw_values)

    return emit_call  # type: ignore[return-value]
