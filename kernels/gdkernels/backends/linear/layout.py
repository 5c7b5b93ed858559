"""The memory layout of a linear model's parameters and scratch buffers."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from gdkernels.backends.linear.lazy_rules import allocate_transition_matrices
from gdkernels.microkernels.blocks import allocate_prefetch_addresses, count_prefetch_lines
from gdkernels.problem import Problem
from gdkernels.runtime.buffers import (
    EMPTY_TABLE,
    PADDING,
    KernelData,
    ScratchBuffers,
    WeightLayout,
    allocate_aligned,
)
from gdkernels.runtime.cpu import CACHE_LINE_BYTES
from gdkernels.runtime.spec import MAX_BLOCK_ROWS, KernelSpec, ceil_divide, round_up

SCORE_PADDING_VECTORS = 16  # the per-sample kernel pads its rows of scores, and appends Gram entries
PREFETCH_BYTES = 30_000  # enough lookahead to hide a page-table walk and a memory access
WINDOW_FACTOR = 4


def create_layout(
    problem: Problem, spec: KernelSpec, batch_size: int, partition: int, partition_count: int
) -> WeightLayout:
    """Return the layout of one partition: a range of the features, and a copy of the intercepts."""
    alignment = CACHE_LINE_BYTES // np.dtype(spec.precision).itemsize
    vector_count = ceil_divide(problem.feature_count, spec.lanes)
    bounds = (vector_count * index // partition_count * spec.lanes for index in (partition, partition + 1))
    start, stop = (min(bound, problem.feature_count) for bound in bounds)
    [(coefficients, intercepts)] = problem.model.layers(np.arange(problem.model.size))
    packed = _pack_coefficients(spec, coefficients[:, start:stop])
    intercept_offset = packed.size if spec.deferred else round_up(packed.size, alignment)
    indices = np.full(intercept_offset + round_up(spec.feature_stride, alignment), PADDING)
    indices[: packed.size], indices[intercept_offset:][: spec.output_count] = packed.ravel(), intercepts

    row_bytes = problem.row_bytes // partition_count
    block_rows = spec.compute_block_rows(row_bytes)
    has_timestamps = spec.deferred and not spec.lazy_saga
    data = KernelData(
        problem.values[start:],
        problem.indices,
        problem.indptr,
        problem.labels,
        problem.row_count,
        feature_count=stop - start,
        row_stride=problem.feature_count,
        weight_stride=spec.feature_stride if spec.sparse else round_up(stop - start, spec.lanes),
        intercept_offset=intercept_offset,
        parameter_count=len(indices),
        block_rows=block_rows,
        prefetch_distance=max(block_rows, PREFETCH_BYTES // row_bytes),
        cache_lines_per_row=count_prefetch_lines(problem, stop - start),
        shape_table=np.array([_compute_window(problem, batch_size)]) if has_timestamps else EMPTY_TABLE,
    )
    score_rows = 2 * batch_size + 2 if spec.lazy_saga else batch_size if spec.lazy_l2 else 0
    create_scratch = partial(_allocate_scratch, spec, data, score_rows)
    if not spec.deferred:
        return WeightLayout(data, indices, create_scratch)
    snapshot_indices = _pad_indices(np.vstack([coefficients.T, intercepts]), 1, spec.output_lanes)
    return WeightLayout(data, indices, create_scratch, snapshot_indices.ravel())


def _compute_window(problem: Problem, batch_size: int) -> int:
    """Return the updates between catch-ups of all features: enough that those cost less than the rows."""
    entries_per_update = batch_size * problem.values_per_row + 8
    return 1 << int(WINDOW_FACTOR * problem.feature_count / entries_per_update).bit_length()


def _pad_indices(indices: NDArray[np.intp], height: int, width: int) -> NDArray[np.intp]:
    """Return `indices` padded to multiples of `height` and `width`."""
    padded = np.full((round_up(indices.shape[0], height), round_up(indices.shape[1], width)), PADDING)
    padded[: indices.shape[0], : indices.shape[1]] = indices
    return padded


def _pack_coefficients(spec: KernelSpec, indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return (outputs, features) `indices` in the order of `microkernels.sparse` or `microkernels.gemm`."""
    if spec.sparse:
        return _pad_indices(indices.T, 1, spec.feature_stride)
    padded = _pad_indices(indices, spec.tile_outputs, spec.lanes)
    return padded.reshape(len(padded) // spec.tile_outputs, spec.tile_outputs, -1, spec.lanes).swapaxes(1, 2)


def _allocate_scratch(spec: KernelSpec, data: KernelData, score_rows: int) -> ScratchBuffers:
    score_count = max(score_rows, MAX_BLOCK_ROWS) * spec.padded_outputs + SCORE_PADDING_VECTORS * spec.lanes
    transposed_size, table = data.weight_stride * spec.row_lanes if spec.transposed else 0, data.shape_table
    return ScratchBuffers(
        row_offsets=allocate_aligned(MAX_BLOCK_ROWS, np.int64),
        labels=allocate_aligned(2 * MAX_BLOCK_ROWS, spec.precision),
        scores=allocate_aligned(score_count, spec.precision),
        prefetch_addresses=allocate_prefetch_addresses(data.block_rows * data.cache_lines_per_row),
        transposed_rows=allocate_aligned(transposed_size, spec.precision),
        transition_matrices=allocate_transition_matrices(spec, int(table[0])) if len(table) else np.zeros(0),
    )
