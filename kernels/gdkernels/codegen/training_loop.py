"""The training kernel: the loop over epochs, which shuffles the rows, updates and takes snapshots."""

from typing import Any, NamedTuple

from gdkernels.codegen.context import KernelContext, UpdateRange
from gdkernels.jit import Kernel, register_emitter
from gdkernels.runtime.buffers import Array, RuntimeParams, Scalar
from gdkernels.runtime.spec import KernelSpec
from gdkernels.runtime.threads import is_running, wait_at_barrier
from gdkernels.simd import Pointer, Register, Value, flush_denormals, loop, minimum, when, while_loop

# SplitMix64 (Steele, Lea and Flood, 2014)
_GAMMA, _MULTIPLIER_1, _MULTIPLIER_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class TrainingSegment(NamedTuple):
    """The work of one kernel call: train from `start_update` to each checkpoint in order."""

    start_update: Scalar
    checkpoint_updates: Array
    checkpoint_count: Scalar
    snapshots: Array  # (checkpoint_count, snapshot_stride), with the feature partitions concatenated
    snapshot_stride: Scalar  # 0 to take no snapshots


def _sample_rows(row_order: Pointer, row_count: Value, rng_state: Pointer, replacement: Value) -> None:
    """Emit a Fisher–Yates shuffle, or sampling with `replacement`. NumPy's would take 1/4 of an epoch."""
    state = Register(rng_state[0])

    def sample_index(stop: Value) -> Value:
        state.add(_GAMMA)
        bits = (state.get() ^ (state.get() >> 30)) * _MULTIPLIER_1
        bits = (bits ^ (bits >> 27)) * _MULTIPLIER_2
        return ((bits >> 32) * stop) >> 32

    with when(replacement != 0):
        for position in loop(0, row_count):
            row_order[position] = sample_index(row_count)
    with when(replacement == 0):
        for distance in loop(1, row_count):
            i = row_count - distance
            j = sample_index(i + 1)
            row_order[i], row_order[j] = row_order[j], row_order[i]
    rng_state[0] = state.get()


@register_emitter
@flush_denormals()
def _emit_training_loop(spec: KernelSpec, args: Any, params: RuntimeParams, segment: TrainingSegment) -> None:
    data, state, scratch, thread, snapshot_offset = args
    context = KernelContext(spec, data, state, params, scratch, thread)
    update, per_epoch = Register(segment.start_update), params.batches.per_epoch
    for index in loop(0, segment.checkpoint_count):
        checkpoint = segment.checkpoint_updates[index]
        with while_loop(lambda: (update.get() < checkpoint) & is_running(thread)):
            start = update.get()
            batch_index = start - start // per_epoch * per_epoch
            if not spec.sequential:
                with when((batch_index == 0) & (params.shuffle != 0)):
                    with when(thread.rank == 0):
                        _sample_rows(state.row_order, data.row_count, state.rng_state, params.replacement)
                    wait_at_barrier(thread)
            update_count = minimum(checkpoint - start, per_epoch - batch_index)
            spec.backend.emit_updates(context, UpdateRange(start, batch_index, update_count))
            update.add(update_count)
        with when((segment.snapshot_stride > 0) & is_running(thread)):
            snapshot = segment.snapshots + index * segment.snapshot_stride + snapshot_offset
            spec.backend.emit_snapshot(context, checkpoint, snapshot)


@Kernel
def train_segment(spec: KernelSpec, args: Any, params: RuntimeParams, segment: TrainingSegment) -> None:
    _emit_training_loop(spec, args, params, segment)
