"""Scores and gradients of CSR rows. A feature's coefficients are contiguous, with one output per lane."""

from collections.abc import Iterator
from functools import reduce
from itertools import cycle

from gdkernels.microkernels.blocks import BatchSlice, GradientSink, SingleRow
from gdkernels.runtime.spec import KernelSpec
from gdkernels.simd import Pointer, Register, Value, add, iterate_tiles, loop, zeros

PREFETCH_DISTANCE = 8  # rows
UNROLL_FACTOR = 8  # entries per inner-loop iteration
ACCUMULATOR_COUNT = 4  # independent sums, which hide the latency of a multiply-add


def _iterate_output_tiles(spec: KernelSpec) -> Iterator[list[Value]]:
    """Yield the start output indices of as many vectors as fit in the registers."""
    for start, size in iterate_tiles(spec.padded_outputs, spec.accumulator_count * spec.output_lanes):
        yield [start + offset for offset in range(0, size, spec.output_lanes)]


def _iterate_entries(batch: BatchSlice, position: Value, prefetching: bool) -> Iterator[list[Value]]:
    """Yield a row's entry indices, UNROLL_FACTOR at a time and then singly. May prefetch a later row."""
    data, row = batch.data, batch.get_row(position)
    row_start, row_stop = data.row_pointers[row], data.row_pointers[row + 1]
    if prefetching:
        # A row's pointer must be cached before its entries can be prefetched.
        lookahead_row = batch.get_lookahead_row(position + 2 * PREFETCH_DISTANCE)
        (data.row_pointers + lookahead_row).prefetch()
        batch.get_label_pointer(lookahead_row).prefetch()
        distance = data.row_pointers[batch.get_lookahead_row(position + PREFETCH_DISTANCE)] - row_start
    unrolled_stop = row_start + (row_stop - row_start) // UNROLL_FACTOR * UNROLL_FACTOR
    for start, stop, step in ((row_start, unrolled_stop, UNROLL_FACTOR), (unrolled_stop, row_stop, 1)):
        for entry in loop(start, stop, step):
            if prefetching:
                (data.values + entry + distance).prefetch()
                (data.column_indices + entry + distance).prefetch()
            yield [entry + offset for offset in range(step)]


def multiply_row(batch: BatchSlice, position: Value, parameters: Pointer, scores: Pointer) -> None:
    """Write the dot products of the row at `position` with the coefficients to `scores`."""
    spec, data, lanes = batch.spec, batch.data, batch.spec.output_lanes
    for outputs in _iterate_output_tiles(spec):
        chain_count = max(1, ACCUMULATOR_COUNT // len(outputs))
        chains = [[Register(zeros(spec.float_type, lanes)) for _ in outputs] for _ in range(chain_count)]
        # Prefetches delay these gathers, so per-sample kernels prefetch in `scatter_row`, which follows.
        for entries in _iterate_entries(batch, position, prefetching=not spec.per_sample):
            for entry, totals in zip(entries, cycle(chains)):
                coefficients = parameters + data.column_indices[entry] * spec.feature_stride
                value = data.values[entry]
                for output, total in zip(outputs, totals, strict=True):
                    total.add(coefficients.load(output, lanes) * value)
        for output, partial_sums in zip(outputs, zip(*chains, strict=True), strict=True):
            scores[output] = reduce(add, (total.get() for total in partial_sums))


def scatter_row(
    batch: BatchSlice, position: Value, factors: Pointer, sink: GradientSink, prefetching: bool = False
) -> None:
    """Pass value · `factors` to `sink`, for each entry of the row at `position`."""
    spec, data = batch.spec, batch.data
    for outputs in _iterate_output_tiles(spec):
        factor_vectors = [factors.load(output, spec.output_lanes) for output in outputs]
        for entries in _iterate_entries(batch, position, prefetching or spec.per_sample):
            # Load all column indices first, so that no load waits for a store with an unknown address.
            offsets = [data.column_indices[entry] * spec.feature_stride for entry in entries]
            for entry, offset in zip(entries, offsets, strict=True):
                value = data.values[entry]
                for output, factor in zip(outputs, factor_vectors, strict=True):
                    sink(offset + output, factor * value)


class SparseRow(SingleRow):
    def __init__(self, batch: BatchSlice, position: Value, parameters: Pointer) -> None:
        multiply_row(batch, position, parameters, batch.scratch.scores)
        super().__init__(batch, position, parameters)

    def add_coefficient_gradient(self, sink: GradientSink) -> None:
        scatter_row(self.batch, self.position, self.batch.scratch.scores, sink)
