"""The matrix product C += A B, which dominates a network's forward pass, backward pass and gradient.

Most image features and half of all ReLU outputs are zero, so A has a nonzero mask, and the product is either
register-tiled or skips A's zeros. Both paths add in the same order, so their results are bit-identical.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from gdkernels.microkernels.gemm import add_outer_product, create_accumulators
from gdkernels.runtime.spec import KernelSpec, ceil_divide
from gdkernels.simd import (
    Index,
    Matrix,
    Pointer,
    Register,
    Value,
    constant,
    count_bits,
    iterate_set_bits,
    loop,
    maximum,
    prefetch,
    subroutine,
    when,
    while_loop,
)

MASK_BITS = 64  # the most columns of A in one product, with one mask bit each
PANEL_VECTORS = 8  # the most vectors in a row of B: enough independent sums to saturate the multipliers
SPARSE_ROW_COST = 60  # the overhead of a row that skips zeros, in vector multiply-adds
PREFETCHES_PER_ROW = 2

Nonzeros: TypeAlias = Iterator[tuple[Value, Value]]  # a run-time loop over (index, value)


class MaskedMatrix(NamedTuple):
    """A strided matrix of at most MASK_BITS columns, with a mask of its nonzeros."""

    start: Pointer
    row_count: Value
    row_stride: Value
    column_count: Value
    column_stride: Value
    nonzero_masks: Pointer  # per row, one bit for each column that may be nonzero

    def iterate_nonzeros(self, row: Value) -> Nonzeros:
        values = self.start + row * self.row_stride
        for column in iterate_set_bits(self.nonzero_masks[row]):
            yield column, values[column * self.column_stride]

    def count_nonzeros(self) -> Value:
        count = Register(constant(0))
        for row in loop(0, self.row_count):
            count.add(count_bits(self.nonzero_masks[row]))
        return count.get()


def estimate_product_costs(
    row_count: Value, column_count: Value, nonzero_count: Value, vector_count: Value
) -> tuple[Value, Value]:
    """Return the vector multiply-adds of the tiled and the zero-skipping path. B is `vector_count` wide."""
    panel_count = ceil_divide(vector_count, PANEL_VECTORS)
    nonzero_cost = maximum(vector_count + panel_count, panel_count * PANEL_VECTORS)  # latency-bound if narrow
    tiled_cost = row_count * column_count * vector_count
    return tiled_cost, nonzero_count * nonzero_cost + row_count * panel_count * SPARSE_ROW_COST


def specialize_width(spec: KernelSpec, width: Value) -> Iterator[int]:
    """Yield each possible vector count of `width` in a separate branch, so that sums stay in registers."""
    for vector_count in range(1, PANEL_VECTORS + 1):
        with when(width == vector_count * spec.lanes):
            yield vector_count


def multiply_sparse_row(spec: KernelSpec, nonzeros: Nonzeros, b: Matrix, vector_count: int) -> list[Value]:
    """Return the first `vector_count` vectors of Σ value · b[index] over `nonzeros`."""
    totals = create_accumulators(spec, vector_count)
    for index, value in nonzeros:
        factor = value.astype(spec.float_type).broadcast(spec.lanes)
        for total, vector in zip(totals, b.load_vectors(index, vector_count, spec.lanes), strict=True):
            total.add(vector * factor)
    return [total.get() for total in totals]


def _iterate_tile_columns(width: Value, lanes: int, max_vectors: int) -> Iterator[tuple[Value, int]]:
    """Yield each tile's first column and vector count. No tile is one vector wide, which would be slow."""
    column = Register(constant(0))
    for vector_count in range(max_vectors, 1, -1):

        def can_fit_tile() -> Value:
            remaining = width - column.get() - vector_count * lanes
            return (remaining >= 0) & (remaining != lanes)

        with while_loop(can_fit_tile):
            yield column.get(), vector_count
            column.add(vector_count * lanes)


@subroutine
def add_product(
    spec: KernelSpec, c: Matrix, a: MaskedMatrix, b: Matrix, width: Value, prefetch_addresses: Pointer
) -> None:
    """Emit c += a b for one panel of `width` columns, and prefetch PREFETCHES_PER_ROW addresses per row."""
    lanes, tiled_rows = spec.lanes, Register(constant(0))

    def add_to_row(row: Value, column: Index, vectors: list[Value]) -> None:
        destination = c.get_row(row) + column
        for v, vector in enumerate(vectors):
            destination.accumulate(v * lanes, vector)

    def prefetch_for_row(row: Value) -> None:
        for index in range(PREFETCHES_PER_ROW):
            prefetch(prefetch_addresses[row * PREFETCHES_PER_ROW + index])

    def iterate_row_tiles(height: int) -> Iterator[Value]:
        tiled_rows.set(a.row_count // height * height)
        for start_row in loop(0, tiled_rows.get(), height):
            for row in loop(start_row, start_row + height):
                prefetch_for_row(row)
            yield start_row

    def multiply_tile(start_row: Value, height: int, column: Index, vector_count: int) -> None:
        tile = [create_accumulators(spec, vector_count) for _ in range(height)]
        a_rows = [a.start + (start_row + i) * a.row_stride for i in range(height)]
        for k in loop(0, a.column_count):
            b_row = b.get_row(k) + column
            add_outer_product(
                tile,
                lambda i: a_rows[i][k * a.column_stride].broadcast(lanes),
                lambda v: b_row.load(v * lanes, lanes),
            )
        for i, totals in enumerate(tile):
            add_to_row(start_row + i, column, [total.get() for total in totals])

    costs = estimate_product_costs(a.row_count, a.column_count, a.count_nonzeros(), width // lanes)
    tiled_cost, skipping_cost = costs
    with when(tiled_cost < skipping_cost):
        with when(width == lanes):
            for start_row in iterate_row_tiles(8):  # twice as high, to have enough independent sums
                multiply_tile(start_row, 8, 0, 1)
        with when(width > lanes):
            max_vectors = min(4, spec.accumulator_count // 4)
            for start_row in iterate_row_tiles(4):
                for column, vector_count in _iterate_tile_columns(width, lanes, max_vectors):
                    multiply_tile(start_row, 4, column, vector_count)
    start_row = tiled_rows.get()  # the remaining rows skip zeros
    for vector_count in specialize_width(spec, width):
        for row in loop(start_row, a.row_count):
            prefetch_for_row(row)
            with when(a.nonzero_masks[row] != 0):
                add_to_row(row, 0, multiply_sparse_row(spec, a.iterate_nonzeros(row), b, vector_count))
