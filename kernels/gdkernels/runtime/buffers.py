"""Kernel arguments and their memory layout. In SIMD code, arrays are Pointers and scalars are Values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gdkernels.runtime.cpu import CACHE_LINE_BYTES

Array: TypeAlias = Any
Scalar: TypeAlias = Any
EMPTY_TABLE = np.zeros(0, np.int64)
PADDING = -1  # the weight index of a parameter that only pads the layout


class KernelData(NamedTuple):
    """The dataset, and the layout of a parameter vector: coefficients, then intercepts.

    The coefficients are (outputs, weight_stride) for dense rows, and (features, weight_stride) for sparse.
    """

    values: Array
    column_indices: Array  # CSR only
    row_pointers: Array  # CSR only
    labels: Array  # (rows,), or (rows, 2) with the sample weights if `spec.weighted`
    row_count: Scalar
    feature_count: Scalar
    row_stride: Scalar  # of dense rows, in elements; exceeds `feature_count` when threads split the features
    weight_stride: Scalar
    intercept_offset: Scalar
    parameter_count: Scalar  # including padding
    block_rows: Scalar  # rows processed together
    prefetch_distance: Scalar  # in rows
    cache_lines_per_row: Scalar  # at most; 0 when the dataset fits in the CPU cache
    shape_table: Array  # further shape information, defined by the backend


class ScratchBuffers(NamedTuple):
    """One thread's working memory."""

    row_offsets: Array  # of the block's rows in `KernelData.values`
    labels: Array  # of the block's rows, followed by their sample weights
    scores: Array
    prefetch_addresses: Array
    transposed_rows: Array  # one tile, of shape (features, rows)
    transition_matrices: Array  # of the updates that deferred weights have skipped


class TrainingState(NamedTuple):
    """The arrays that training modifies."""

    parameters: Array
    scale: Array  # float64: the pending factor of the coefficients, then their drift under `lazy_saga`
    rule_states: Array  # (state_count, parameter_count)
    iterate_sum: Array  # float64, when averaging
    residuals: Array  # (rows, outputs), when the rule stores them
    gradients: Array  # (threads, parameter_count)
    trainable_mask: Array  # 0 for padding and for a fixed intercept, when the rule might change those
    row_order: Array
    rng_state: Array  # one uint64
    scalars: Array  # float64, (threads, scalar_stride): the rule's scalar states and partial reductions
    workspace: Array  # the arrays of a rule that is not element-wise, which also has the next two fields
    vector_offsets: tuple[Array, ...]  # per tensor, the offset in `parameters` of each row's vectors
    callback_address: Scalar  # of the function that runs a factorization


class RuntimeParams(NamedTuple):
    """The settings of a run that can change without recompiling."""

    batches: Any  # a BatchPartition
    row_weight: Scalar  # in a batch gradient: 1 / mean batch size, so that all rows have equal weight
    shuffle: Scalar
    replacement: Scalar
    intercept: Scalar  # 1.0 to train it, 0.0 to keep it fixed
    l2: Scalar
    step_size: Scalar  # under `spec.grid`, an array with one per lane
    is_scheduled: Scalar  # whether the step size changes between updates
    schedule_index: Scalar  # in SCHEDULES
    horizon: Scalar
    warmup: Scalar
    options: tuple[Scalar, ...]  # the rule's hyperparameters


@dataclass(frozen=True)
class WeightLayout:
    """The mapping from a model's flat weights to the padded parameter vector of one feature partition."""

    data: KernelData
    weight_indices: NDArray[np.intp]  # for each parameter, its index in the flat weights, or PADDING
    create_scratch: Callable[[], Any]  # returns one thread's working memory: a named tuple with `scores`
    snapshot_override: NDArray[np.intp] | None = None  # `weight_indices` of a snapshot, if they differ

    @property
    def snapshot_indices(self) -> NDArray[np.intp]:
        return self.weight_indices if self.snapshot_override is None else self.snapshot_override


def compute_weight_offsets(layouts: Sequence[WeightLayout], weight_count: int) -> NDArray[np.intp]:
    """Return the offset of each weight in the concatenated snapshots of `layouts`."""
    weight_indices = np.concatenate([layout.snapshot_indices for layout in layouts])
    offsets = np.empty(weight_count + 1, np.intp)  # PADDING indexes the extra last element
    offsets[weight_indices] = np.arange(len(weight_indices))
    return offsets[:weight_count]


def allocate_aligned(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Return `count` zeros that start on a cache line, and share no cache line with another array."""
    if not count:
        return np.zeros(0, dtype)
    byte_count = count * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 2 * CACHE_LINE_BYTES, np.uint8)
    start = -buffer.__array_interface__["data"][0] % CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype)
