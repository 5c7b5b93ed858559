"""Access to a batch's rows and their scores, independent of dense or sparse storage.

A score is a model's raw output, and a residual is the derivative of the loss with respect to a score.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gdkernels.losses import Loss, Term, get_score
from gdkernels.problem import Problem
from gdkernels.runtime.buffers import KernelData, ScratchBuffers, allocate_aligned
from gdkernels.runtime.cpu import CACHE_LINE_BYTES
from gdkernels.runtime.spec import MAX_BLOCK_ROWS, KernelSpec, ceil_divide
from gdkernels.runtime.threads import ThreadContext, all_reduce_sum, loop_until_stopped
from gdkernels.simd import (
    INDEX,
    Index,
    Pointer,
    Register,
    Value,
    add,
    constant,
    create_lane_indices,
    loop,
    maximum,
    minimum,
    reduce_lanes,
    when,
    where,
    zeros,
)

L2_CACHE_BYTES = 400_000  # data of at most this size is assumed to stay in the L2 cache
ADDRESS_PADDING = 32  # the prefetcher writes and reads slightly past the end of its address list
ADDRESS_LANES = 4  # addresses computed per vector

GradientSink: TypeAlias = Callable[[Value, Value], None]  # receives a parameter offset and a gradient vector


def fill_zeros(spec: KernelSpec, buffer: Pointer, start: Index, stop: Index) -> None:
    for offset in loop(start, stop, spec.lanes):
        buffer[offset] = zeros(spec.float_type, spec.lanes)


def count_prefetch_lines(problem: Problem, feature_count: int) -> int:
    """Return the most cache lines that `feature_count` values of a row span, or 0 to disable prefetching."""
    if problem.is_sparse or problem.values.nbytes <= L2_CACHE_BYTES:
        return 0
    return int(ceil_divide((feature_count - 1) * problem.values.itemsize, CACHE_LINE_BYTES) + 1)


def allocate_prefetch_addresses(count: int) -> NDArray[np.int64]:
    addresses = allocate_aligned(count + ADDRESS_PADDING, np.int64)
    addresses[:] = addresses.__array_interface__["data"][0]  # unused entries point to a cached line
    return addresses


class Labels(NamedTuple):
    """The label and the sample weight of one row, or of a vector of rows."""

    values: Value
    sample_weight: Value | None = None

    def apply_weight(self, term: Value) -> Value:
        return term if self.sample_weight is None else term.astype(self.values.element) * self.sample_weight

    def differentiate_loss(self, loss: Loss, scores: "VectorScores") -> None:
        """Replace `scores` with their weighted residuals."""
        loss.differentiate(scores, self.values)
        if self.sample_weight is not None:
            scores.update(lambda residual, _: self.apply_weight(residual))


@dataclass(frozen=True)
class BatchSlice:
    """One thread's positions `start:stop` in the row order. Its next slice begins at `stop + gap`."""

    spec: KernelSpec
    data: KernelData
    scratch: ScratchBuffers
    thread: ThreadContext
    start: Value
    stop: Value
    row_order: Pointer | None = None  # None for the stored order
    gap: Index = 0

    def iterate_positions(self, step: Index = 1) -> Iterator[Value]:
        return loop_until_stopped(self.thread, self.start, self.stop, step)

    def get_row(self, position: Value) -> Value:
        return position if self.row_order is None else self.row_order[position]

    def get_lookahead_row(self, position: Value) -> Value:
        """Return the row index at a `position` that may lie in this thread's next slice."""
        position = position + where(position >= self.stop, constant(self.gap), 0)
        return self.get_row(minimum(position, self.data.row_count - 1))

    def get_label_pointer(self, row: Value) -> Pointer:
        labels: Pointer = self.data.labels
        return labels + (2 * row if self.spec.weighted else row)

    def load_label(self, row: Value) -> Labels:
        pointer, field_count = self.get_label_pointer(row), 1 + self.spec.weighted
        return Labels(*(pointer[field].astype(self.spec.float_type) for field in range(field_count)))

    def pack_label(self, slot: Value, row: Value) -> None:
        """Copy the label and the sample weight of `row` to `slot` of the scratch buffer."""
        self.scratch.labels[slot], sample_weight = self.load_label(row)
        if sample_weight is not None:
            self.scratch.labels[slot + MAX_BLOCK_ROWS] = sample_weight

    def load_packed_labels(self, slot: Index, width: int | None = None) -> Labels:
        """Return the scalars at `slot` of the scratch buffer, or vectors of `width` slots."""
        offsets = [slot, slot + MAX_BLOCK_ROWS] if self.spec.weighted else [slot]
        labels = self.scratch.labels
        return Labels(*(labels.load(offset, width) if width else labels[offset] for offset in offsets))

    def sum_partitions(self, buffer: Pointer, size: Index) -> None:
        """Replace the partial sums in `buffer[:size]` with their totals over all feature partitions."""
        if self.spec.split_features:
            all_reduce_sum(self.thread, buffer, lambda: loop(0, size, self.spec.lanes), self.spec.lanes)

    def list_prefetch_addresses(self, position: Value, row_count: Index) -> None:
        """List the rows' cache lines. Each row's ends are prefetched now, so page-table walks overlap."""
        data, line_count = self.data, self.data.cache_lines_per_row
        addresses = self.scratch.prefetch_addresses
        with when(line_count > 0):
            for slot in loop(0, row_count):
                row = self.get_lookahead_row(position + slot)
                values = data.values + row * data.row_stride
                for pointer in (self.get_label_pointer(row), values, values + (data.feature_count - 1)):
                    pointer.prefetch()
                vector = create_lane_indices(INDEX, ADDRESS_LANES) * CACHE_LINE_BYTES + values.get_address()
                for line in loop(0, line_count, ADDRESS_LANES):
                    addresses[slot * line_count + line] = vector + line * CACHE_LINE_BYTES


class VectorScores:
    """The SIMD implementation of `losses.Scores`, for a vector of rows or for a single row.

    With a `stride`, lanes are rows and output k is at `buffer[k * stride]`. Otherwise lanes are the outputs
    of one row, or its models under `spec.grid`. Each `term` is a function of a score and its output index.
    """

    def __init__(self, spec: KernelSpec, buffer: Pointer, stride: int | None = None) -> None:
        self._spec, self._buffer, self._stride = spec, buffer, spec.lanes if spec.grid else stride
        self._output_count = spec.output_count // spec.lanes if spec.grid else spec.output_count
        self.width = spec.row_lanes if stride else spec.output_lanes

    def iterate_vectors(self) -> Iterator[tuple[Index, Value]]:
        """Yield each vector's offset and the output index in each of its lanes."""
        spec = self._spec
        if self._stride:
            # A float counter is cheaper than converting the loop index.
            counter = Register(constant(0, spec.float_type).broadcast(spec.lanes))
            lanes = [lane % spec.lanes for lane in range(self.width)]
            for output in loop(0, self._output_count):
                yield output * self._stride, counter.get().shuffle_lanes(lanes)
                counter.add(1)
        else:
            for output in loop(0, spec.output_count, self.width):
                yield output, create_lane_indices(spec.float_type, self.width) + output

    def create_first_lane_mask(self) -> Value:
        return create_lane_indices(self._spec.float_type, self.width) < 1

    def _evaluate_term(self, term: Term, offset: Index, outputs: Value, padding: float) -> Value:
        value: Value = term(self._buffer.load(offset, self.width), outputs).astype(self._spec.float_type)
        if self._stride or self._spec.output_count % self.width == 0:
            return value
        return where(outputs < self._spec.output_count, value, padding)

    def _reduce_term(self, combine: Term, identity: float, term: Term) -> Value:
        if self._output_count <= (1 if self._stride else self.width):
            result = self._evaluate_term(term, *next(self.iterate_vectors()), identity)
        else:
            total = Register(zeros(self._spec.float_type, self.width) + identity)
            for offset, outputs in self.iterate_vectors():
                total.set(combine(self._evaluate_term(term, offset, outputs, identity), total.get()))
            result = total.get()
        return result if self._stride else reduce_lanes(combine, result)

    def sum(self, term: Term = get_score) -> Value:
        return self._reduce_term(add, 0.0, term)

    def max(self, term: Term = get_score) -> Value:
        return self._reduce_term(maximum, -math.inf, term)

    def update(self, term: Term) -> None:
        for offset, outputs in self.iterate_vectors():
            self._buffer[offset] = self._evaluate_term(term, offset, outputs, 0.0)


class LabeledScores(NamedTuple):
    scores: VectorScores
    labels: Labels
    row_mask: Value  # true in the lanes that contribute to a sum over rows


class RowBlock(ABC):
    """Rows that are scored together. `scratch.scores` holds their scores, and later their residuals."""

    batch: BatchSlice
    position: Value
    row_count: Index
    output_stride: int  # within `scratch.scores`
    row_stride: int

    @abstractmethod
    def iterate_scores(self) -> Iterator[LabeledScores]:
        """Yield the scores, one vector of rows at a time."""

    @abstractmethod
    def add_gradient(self, gradient: Pointer, sink: GradientSink | None = None) -> None:
        """Add the rows' gradient to `gradient`. A `sink` receives the coefficients' gradient instead."""

    def compute_residuals(self) -> None:
        """Replace the scores with their residuals."""
        for scores, labels, _ in self.iterate_scores():
            labels.differentiate_loss(self.batch.spec.loss, scores)

    def apply_variance_reduction(self, table: Pointer, subtract: bool, store: bool) -> None:
        """Optionally `subtract` the residuals in `table`, of shape (rows, outputs), and `store` the new ones.

        A linear model's gradient is residual × row, so SAGA and SVRG need to store only residuals.
        """
        batch, output_count = self.batch, self.batch.spec.output_count
        for index in loop(0, self.row_count):
            lookahead_row = batch.get_lookahead_row(self.position + index + batch.data.prefetch_distance)
            (table + lookahead_row * output_count).prefetch()
            stored = table + batch.get_row(self.position + index) * output_count
            current = batch.scratch.scores + index * self.row_stride
            for output in loop(0, output_count):
                residual = current[output * self.output_stride]
                if subtract:
                    current[output * self.output_stride] = residual - stored[output]
                if store:
                    stored[output] = residual


class SingleRow(RowBlock):
    """A block of one row, whose outputs are the lanes."""

    row_count, output_stride, row_stride = 1, 1, 0

    def __init__(self, batch: BatchSlice, position: Value, parameters: Pointer) -> None:
        """Add the intercepts to the dot products, which the subclass has written to `scratch.scores`."""
        self.batch, self.position = batch, position
        self._scores = VectorScores(batch.spec, batch.scratch.scores)
        intercepts = parameters + batch.data.intercept_offset
        for offset, _ in self._scores.iterate_vectors():
            batch.scratch.scores.accumulate(offset, intercepts.load(offset, self._scores.width))

    def iterate_scores(self) -> Iterator[LabeledScores]:
        label = self.batch.load_label(self.batch.get_row(self.position))
        yield LabeledScores(self._scores, label, self._scores.create_first_lane_mask())

    @abstractmethod
    def add_coefficient_gradient(self, sink: GradientSink) -> None:
        """Pass each vector of residuals × row to `sink`."""

    def add_gradient(self, gradient: Pointer, sink: GradientSink | None = None) -> None:
        self.add_coefficient_gradient(sink or gradient.accumulate)
        intercepts = gradient + self.batch.data.intercept_offset
        for offset, _ in self._scores.iterate_vectors():
            intercepts.accumulate(offset, self.batch.scratch.scores.load(offset, self._scores.width))
