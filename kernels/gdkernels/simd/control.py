"""Run-time variables, branches and loops, and the floating-point mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from gdkernels.simd.values import (
    INT32,
    Index,
    Number,
    Value,
    call_function,
    constant,
    get_builder,
    promote_operands,
)

DAZ_FTZ_BITS = 0x8040  # "denormals are zero" and "flush to zero" in x86's MXCSR register


class Register:
    """A mutable variable, which a run-time loop or branch may assign."""

    def __init__(self, initial: Value) -> None:
        with get_builder().goto_entry_block():
            self.slot = get_builder().alloca(initial.raw.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(get_builder().load(self.slot))

    def set(self, value: Value) -> None:
        get_builder().store(value.raw, self.slot)

    def add(self, amount: Number) -> None:
        current, amount = promote_operands(self.get(), amount)
        self.set(current + amount)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit the block as the body of a run-time `if`."""
    with get_builder().if_then(condition.raw):
        yield


@contextmanager
def while_loop(emit_condition: Callable[[], Value]) -> Iterator[None]:
    """Emit the block as the body of a run-time `while`."""
    builder = get_builder()
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(emit_condition().raw, body, done)
    builder.position_at_end(body)
    yield
    builder.branch(test).set_metadata("llvm.loop", _create_loop_metadata(builder.module, test.name))
    builder.position_at_end(done)


def _create_loop_metadata(module: ir.Module, name: str) -> ir.MDValue:
    """Return metadata that disables unrolling, which in a tiled loop spills registers and compiles slowly."""
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.disable_nonforced")])
    loop_id = module.add_metadata([ir.MetaDataString(module, name), hint])
    loop_id.operands = (loop_id, hint)
    return loop_id


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Yield the index of a run-time loop over `range(start, stop, step)`, `step` > 0. Never `break`."""
    if (
        isinstance(start, int)
        and isinstance(stop, int)
        and isinstance(step, int)
        and stop - start <= 2 * step
    ):
        yield from map(constant, range(start, stop, step))
        return
    index = Register(constant(start))
    with while_loop(lambda: index.get() < stop):
        yield index.get()
        index.add(step)


def iterate_tiles(total: int, tile_size: int, unrolled: bool = True) -> Iterator[tuple[Value, int]]:
    """Yield the (start, length) of tiles that cover `range(total)`: full tiles in a loop, then the remainder.

    With `unrolled`, a loop of two full tiles is unrolled.
    """
    full_stop = total // tile_size * tile_size
    for start in loop(0, full_stop if unrolled or full_stop <= tile_size else constant(full_stop), tile_size):
        yield start, tile_size
    if full_stop < total:
        yield constant(full_stop), total - full_stop


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormals as zero. Decaying weights and states reach them, and x86 alone is up to 100× slower."""
    if not get_builder().module.triple.startswith("x86"):
        yield
        return
    saved_mode, flush_mode = Register(constant(0, INT32)), Register(constant(0, INT32))
    _access_mxcsr("stmxcsr", saved_mode)
    flush_mode.set(saved_mode.get() | DAZ_FTZ_BITS)
    _access_mxcsr("ldmxcsr", flush_mode)
    yield
    _access_mxcsr("ldmxcsr", saved_mode)


def _access_mxcsr(instruction: str, register: Register) -> None:
    address = get_builder().bitcast(register.slot, ir.IntType(8).as_pointer())
    call_function(f"llvm.x86.sse.{instruction}", ir.VoidType(), address)
