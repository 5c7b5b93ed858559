"""Register-tiled matrix products of a block of dense rows, which dominate a linear model's run time.

Coefficients are packed as (output tiles, feature vectors, outputs of a tile, lanes), so an inner loop reads
them as one stream, at constant offsets.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import combinations, product
from operator import mul

from gdkernels.microkernels.blocks import BatchSlice, GradientSink
from gdkernels.runtime.cpu import CACHE_LINE_BYTES
from gdkernels.runtime.spec import MAX_BLOCK_ROWS, SAMPLE_BLOCK_ROWS, KernelSpec, ceil_divide, round_up
from gdkernels.simd import (
    INT32,
    Index,
    Pointer,
    Register,
    Value,
    add,
    constant,
    create_lane_indices,
    iterate_tiles,
    loop,
    minimum,
    prefetch,
    transpose_vectors,
    when,
    zeros,
)

UNROLL_FACTOR = 2  # inner-loop iterations per prefetcher call
FRACTION_BITS = 8  # of the prefetcher's fixed-point cursor
REQUESTS_PER_LINE = 2  # the second prefetch request compensates for a first that the CPU dropped


def create_accumulators(spec: KernelSpec, count: int) -> list[Register]:
    return [Register(zeros(spec.float_type, spec.lanes)) for _ in range(count)]


def add_outer_product(
    tile: list[list[Register]], load_left: Callable[[int], Value], load_right: Callable[[int], Value]
) -> None:
    """Emit tile[i][j] += load_left(i) · load_right(j). The shorter operand stays in registers."""
    if len(tile) < len(tile[0]):
        tile, load_left, load_right = [list(row) for row in zip(*tile, strict=True)], load_right, load_left
    right_values = [load_right(j) for j in range(len(tile[0]))]
    for i, row in enumerate(tile):
        left = load_left(i)
        for total, right in zip(row, right_values, strict=True):
            total.add(left * right)


class Prefetcher:
    """Prefetches `row_count` rows from `position`, spread evenly over `call_count` calls of `prefetch_next`.

    The hardware prefetcher cannot predict shuffled rows, and the CPU drops most of a burst of requests.
    """

    def __init__(
        self, batch: BatchSlice, position: Value, row_count: Index, call_count: Value, bytes_per_call: float
    ) -> None:
        self._batch, data = batch, batch.data
        self._lines_per_call = math.ceil(REQUESTS_PER_LINE * bytes_per_call / CACHE_LINE_BYTES)
        if batch.row_order is None:
            values = data.values + batch.get_lookahead_row(position) * data.row_stride
            start = values.get_address() // CACHE_LINE_BYTES
            line_count = data.row_stride * row_count * data.values.itemsize // CACHE_LINE_BYTES + 1
        else:
            start, line_count = constant(0), data.cache_lines_per_row * row_count
            batch.list_prefetch_addresses(position, row_count)
        deferred_count = minimum(line_count, call_count * self._lines_per_call)
        for line in loop(start, start + line_count - deferred_count):
            self._prefetch_line(line)
        self._cursor = Register((start + line_count - deferred_count) << FRACTION_BITS)
        self._increment = (deferred_count << FRACTION_BITS) // call_count

    def _prefetch_line(self, line: Value) -> None:
        is_sequential = self._batch.row_order is None
        prefetch(line * CACHE_LINE_BYTES if is_sequential else self._batch.scratch.prefetch_addresses[line])

    def prefetch_next(self) -> None:
        for offset in range(self._lines_per_call):
            self._prefetch_line((self._cursor.get() >> FRACTION_BITS) + offset)
        self._cursor.add(self._increment)


class GemmBlock:
    """Products of the `row_count` rows X from `position`. Tiles are padded with the batch's last row."""

    def __init__(self, batch: BatchSlice, position: Value, row_count: Index, with_gradient: bool) -> None:
        spec, data, scratch = self._spec, self._data, self._scratch = batch.spec, batch.data, batch.scratch
        self._row_count = row_count
        self._last_column = data.weight_stride - spec.lanes
        self._last_mask = self._create_feature_mask(self._last_column)
        self._tile_rows = self._get_tile_rows(row_count)
        for slot in loop(0, round_up(row_count, self._tile_rows)):
            row = batch.get_row(minimum(position + slot, batch.stop - 1))
            scratch.row_offsets[slot] = row * data.row_stride
            batch.pack_label(slot, row)
        self._residuals_fit_registers = (
            isinstance(row_count, int)
            and row_count <= spec.tile_rows
            and row_count * spec.tile_outputs <= spec.accumulator_count
        )
        lookahead = position + data.prefetch_distance
        self._prefetcher = Prefetcher(batch, lookahead, row_count, *self._plan_prefetching(with_gradient))

    def _get_tile_rows(self, row_count: Index) -> int:
        return min(row_count, self._spec.tile_rows) if isinstance(row_count, int) else self._spec.tile_rows

    def _iterate_output_tiles(self) -> Iterator[tuple[Value, int]]:
        """Yield each tile's start output index and size. Unrolling speeds up only single rows."""
        unrolled = isinstance(self._row_count, int)
        return iterate_tiles(self._spec.output_count, self._spec.tile_outputs, unrolled)

    def _create_feature_mask(self, column: Value) -> Value:
        """Return the lanes that are not padding, in the vector that starts at `column`."""
        remaining: Value = self._data.feature_count - column
        return create_lane_indices(INT32, self._spec.lanes) < remaining

    def _count_forward_prefetches(self) -> Value:
        """Return the prefetcher calls of the forward pass per output tile."""
        calls_per_tile: Value = self._last_column // (self._spec.lanes * UNROLL_FACTOR) + 1
        tile_count: Index = ceil_divide(self._row_count, self._tile_rows)
        return calls_per_tile * tile_count

    def _plan_prefetching(self, with_gradient: bool) -> tuple[Value, float]:
        """Return the block's number of prefetcher calls, and the bytes that it consumes per call."""
        spec, data = self._spec, self._data
        tile_count = ceil_divide(spec.output_count, spec.tile_outputs)
        call_count, calls_per_vector = self._count_forward_prefetches(), 1 / (UNROLL_FACTOR * self._tile_rows)
        if with_gradient and self._residuals_fit_registers:
            call_count, calls_per_vector = 2 * call_count, 2 * calls_per_vector
        elif with_gradient:
            panel_count = ceil_divide(data.weight_stride, spec.lanes * spec.tile_vectors)
            call_count += panel_count * (self._row_count // UNROLL_FACTOR)
            calls_per_vector += 1 / (UNROLL_FACTOR * spec.tile_vectors)
        return call_count * tile_count, spec.lanes * data.values.itemsize / (calls_per_vector * tile_count)

    def _loop_unrolled(self, stop: Index, step: int, prefetching: bool = True) -> Iterator[Value]:
        unrolled_stop = stop // (step * UNROLL_FACTOR) * (step * UNROLL_FACTOR)
        for start in loop(0, unrolled_stop, step * UNROLL_FACTOR):
            if prefetching:
                self._prefetcher.prefetch_next()
            yield from (start + step * index for index in range(UNROLL_FACTOR))
        yield from loop(unrolled_stop, stop, step)

    def _get_row(self, index: Index) -> Pointer:
        row: Pointer = self._data.values + self._scratch.row_offsets[index]
        return row

    def _load_features(self, row: Pointer, column: Index, is_last: bool) -> Value:
        mask = self._last_mask if is_last else None
        return row.load(column, self._spec.lanes, mask).astype(self._spec.float_type)

    def _iterate_columns(self, prefetching: bool) -> Iterator[tuple[Value, bool]]:
        """Yield each vector's first column, and whether it is the last vector, which may be partial."""
        for column in self._loop_unrolled(self._last_column, self._spec.lanes, prefetching):
            yield column, False
        if prefetching:
            self._prefetcher.prefetch_next()
        yield self._last_column, True

    def _get_weight_offset(self, output: Value, column: Value) -> Value:
        stride: Value = self._data.weight_stride
        return output * stride + column * self._spec.tile_outputs

    def multiply_weights(self, weights: Pointer) -> Iterator[tuple[Value, Value, list[list[Value]]]]:
        """Emit X Wᵀ. Yield each tile's start output, start row and [output][row] vectors of partial sums."""
        lanes = self._spec.lanes
        for start_row in loop(0, self._row_count, self._tile_rows):
            for output, output_count in self._iterate_output_tiles():
                rows = [self._get_row(start_row + r) for r in range(self._tile_rows)]
                tile = [create_accumulators(self._spec, len(rows)) for _ in range(output_count)]
                for column, is_last in self._iterate_columns(prefetching=True):
                    coefficients = weights + self._get_weight_offset(output, column)
                    add_outer_product(
                        tile,
                        lambda k: coefficients.load(k * lanes, lanes),
                        lambda r: self._load_features(rows[r], column, is_last),
                    )
                yield output, start_row, [[total.get() for total in totals] for totals in tile]

    def _iterate_panels(self) -> Iterator[tuple[Value, int, bool]]:
        """Yield each panel's first column, vector count and whether it is last. Each width has its code."""
        spec = self._spec
        width = spec.lanes * spec.tile_vectors
        last_start = self._last_column // width * width
        for column in loop(0, last_start, width):
            yield column, spec.tile_vectors, False
        for vector_count in range(1, spec.tile_vectors + 1):
            with when((self._data.weight_stride - last_start) == vector_count * spec.lanes):
                yield last_start, vector_count, True

    def multiply_residuals(
        self, output_stride: int, row_stride: int, sink: GradientSink, addend: Pointer | None = None
    ) -> None:
        """Pass each vector of `addend` + Rᵀ X to `sink`. R is `scratch.scores`, with these strides."""
        multiply = self._multiply_few_rows if self._residuals_fit_registers else self._multiply_many_rows
        multiply(output_stride, row_stride, sink, addend)

    def _multiply_few_rows(
        self, output_stride: int, row_stride: int, sink: GradientSink, addend: Pointer | None
    ) -> None:
        """Keep the residuals in registers, and stream the features."""
        lanes, rows = self._spec.lanes, [self._get_row(r) for r in range(self._tile_rows)]
        for output, output_count in self._iterate_output_tiles():
            pointers = [self._scratch.scores + (output + k) * output_stride for k in range(output_count)]
            residuals = [[p[r * row_stride].broadcast(lanes) for r in range(len(rows))] for p in pointers]
            for column, is_last in self._iterate_columns(prefetching=True):
                x = [self._load_features(row, column, is_last) for row in rows]
                for k, factors in enumerate(residuals):
                    offset = self._get_weight_offset(output, column) + k * lanes
                    initial = [] if addend is None else [addend.load(offset, lanes)]
                    sink(offset, reduce(add, [*initial, *map(mul, factors, x)]))

    def _multiply_many_rows(
        self, output_stride: int, row_stride: int, sink: GradientSink, addend: Pointer | None
    ) -> None:
        """Keep a tile of the gradient in registers, and stream the rows."""
        spec, lanes = self._spec, self._spec.lanes
        for column, vector_count, is_last in self._iterate_panels():
            for output, output_count in self._iterate_output_tiles():
                tile = [create_accumulators(spec, vector_count) for _ in range(output_count)]
                tile_offset = self._get_weight_offset(output, column)
                offsets = {
                    tile[k][v]: tile_offset + (v * spec.tile_outputs + k) * lanes
                    for v, k in product(range(vector_count), range(output_count))
                }
                if addend is not None:
                    for total, offset in offsets.items():
                        total.set(addend.load(offset, lanes))
                for index in self._loop_unrolled(self._row_count, 1):
                    row = self._get_row(index) + column
                    residuals = self._scratch.scores + output * output_stride + index * row_stride
                    add_outer_product(
                        tile,
                        lambda k: residuals[k * output_stride].broadcast(lanes),
                        lambda v: self._load_features(row, v * lanes, is_last and v == vector_count - 1),
                    )
                for total, offset in offsets.items():
                    sink(offset, total.get())

    def compute_gram_entries(self) -> dict[tuple[int, int], Value]:
        """Return xᵢ · xⱼ for i < j < SAMPLE_BLOCK_ROWS, as vectors of partial sums."""
        rows = [self._get_row(index) for index in range(SAMPLE_BLOCK_ROWS)]
        pairs = list(combinations(range(SAMPLE_BLOCK_ROWS), 2))
        totals = dict(zip(pairs, create_accumulators(self._spec, len(pairs)), strict=True))
        for column, is_last in self._iterate_columns(prefetching=False):
            x = [self._load_features(row, column, is_last) for row in rows]
            for (i, j), total in totals.items():
                total.add(x[i] * x[j])
        return {pair: total.get() for pair, total in totals.items()}


class TransposedBlock(GemmBlock):
    """For many outputs: the rows are transposed into the lanes, so no score needs a horizontal sum."""

    def _get_tile_rows(self, row_count: Index) -> int:
        return self._spec.row_lanes

    def _count_forward_prefetches(self) -> Value:
        call_count: Value = ceil_divide(self._row_count, self._tile_rows)
        return call_count

    def _transpose_tile(self, start_row: Value) -> None:
        """Write a tile's rows to `scratch.transposed_rows`, as (features, rows)."""
        lanes = self._spec.lanes
        for offset in loop(0, self._tile_rows, lanes):
            rows = [self._get_row(start_row + offset + r) for r in range(lanes)]
            for column in loop(0, self._data.weight_stride, lanes):
                mask = self._create_feature_mask(column)
                vectors = [row.load(column, lanes, mask).astype(self._spec.float_type) for row in rows]
                for feature, vector in enumerate(transpose_vectors(vectors)):
                    self._scratch.transposed_rows[(column + feature) * self._tile_rows + offset] = vector

    def write_scores(self, parameters: Pointer) -> None:
        """Write the scores, including the intercepts, to `scratch.scores`, as (outputs, rows)."""
        spec, lanes, scratch = self._spec, self._spec.lanes, self._scratch
        for start_row in loop(0, self._row_count, self._tile_rows):
            self._transpose_tile(start_row)
            for output, output_count in self._iterate_output_tiles():
                self._prefetcher.prefetch_next()
                tile = [create_accumulators(spec, spec.row_lanes // lanes) for _ in range(output_count)]
                for k, totals in enumerate(tile):
                    for total in totals:
                        total.set(parameters[self._data.intercept_offset + output + k].broadcast(lanes))
                for feature in loop(0, self._data.feature_count):
                    vector_offset = self._get_weight_offset(output, feature & -lanes)
                    coefficients = parameters + vector_offset + (feature & (lanes - 1))
                    values = scratch.transposed_rows + feature * self._tile_rows
                    add_outer_product(
                        tile,
                        lambda k: coefficients[k * lanes].broadcast(lanes),
                        lambda v: values.load(v * lanes, lanes),
                    )
                for k, totals in enumerate(tile):
                    for v, total in enumerate(totals):
                        scratch.scores[(output + k) * MAX_BLOCK_ROWS + start_row + v * lanes] = total.get()
