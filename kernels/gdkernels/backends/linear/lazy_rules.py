"""Lazy (just-in-time) updates of linear rules on sparse rows, at a cost proportional to the nonzeros.

All of a feature's state is one record in `parameters`, so it costs one cache miss. A record's slots are the
weights, the rule's states and, when averaging, the sum of the iterates. The last record holds the
intercepts, which are always up to date.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gdkernels.codegen.context import MIN_SCALE, KernelContext, OptimizerStepEmitter, UpdateRange
from gdkernels.microkernels.blocks import BatchSlice, GradientSink, SingleRow
from gdkernels.microkernels.sparse import SparseRow, multiply_row, scatter_row
from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.runtime.buffers import allocate_aligned
from gdkernels.runtime.spec import KernelSpec
from gdkernels.simd import (
    DOUBLE,
    INDEX,
    Index,
    Number,
    Pointer,
    Value,
    add,
    compute_bit_length,
    constant,
    create_lane_indices,
    iterate_set_bits,
    loop,
    minimum,
    when,
    where,
    zeros,
)

BIT_COUNT = 32  # the transition table starts with one matrix per bit of the update index

Entries: TypeAlias = list[list[Value]]  # a small matrix, as rows of entries


def _multiply_entries(matrix: Entries, vectors: list[Value]) -> list[Value]:
    return [reduce(add, (a * b for a, b in zip(row, vectors, strict=True))) for row in matrix]


def _get_matrix_width(spec: KernelSpec) -> int:
    """Return the smallest power of two that is at least the slot count plus one, for the gradient."""
    return 1 << spec.values_per_weight.bit_length()


def allocate_transition_matrices(spec: KernelSpec, window: int) -> NDArray[np.float64]:
    """Return the buffer of a TransitionTable. Its matrix 0 is always the identity."""
    height, width = spec.values_per_weight, _get_matrix_width(spec)
    matrices = allocate_aligned((BIT_COUNT + window) * height * width, np.float64)
    matrices[:] = 0  # trigger the page faults before training is timed
    matrices[: height * width] = np.eye(height, width).ravel()
    return matrices


class TransitionTable:
    """The effect of any range of recent updates on the slots of a feature that had no gradient in them.

    Under a linear rule, an update is a small matrix that depends on the step size. As in a disjoint sparse
    table, the range `start:stop` is split where the highest differing bit becomes 1. The product up to the
    split is stored per `start`, and the product after it per bit. So a query is two lookups, and no matrix
    is inverted: momentum's inverse would overflow. Update indices are modulo `window`.
    """

    def __init__(self, context: KernelContext) -> None:
        self._height, self.width = context.spec.values_per_weight, _get_matrix_width(context.spec)
        self._matrices: Pointer = context.scratch.transition_matrices
        self.window: Value = context.data.shape_table[0]  # a power of two; all features catch up at its end

    def _get_matrix(self, index: Index) -> Pointer:
        return self._matrices + index * (self._height * self.width)

    def _load_entries(self, index: Value, column_count: int) -> Entries:
        matrix = self._get_matrix(index)
        return [[matrix[i * self.width + k] for k in range(column_count)] for i in range(self._height)]

    def load_transitions(self, start: Value, stop: Value) -> tuple[Entries, Entries]:
        """Return two matrices to apply in order. The first also takes the gradient of update `start`."""
        before_split = self._load_entries(where(start == stop, 0, start + BIT_COUNT), self._height + 1)
        return before_split, self._load_entries(compute_bit_length(start ^ stop), self._height)

    def _store_matrix(self, index: Index, rows: list[Value]) -> None:
        for i, row in enumerate(rows):
            self._get_matrix(index)[i * self.width] = row

    def _left_multiply(self, index: Value, factor: Entries) -> None:
        rows = [self._get_matrix(index).load(i * self.width, self.width) for i in range(self._height)]
        self._store_matrix(index, _multiply_entries(factor, rows))

    def append_update(self, rows: list[Value], update: Value) -> None:
        """Add the transition matrix of `update`, as one vector per row."""
        entries = [[row.shuffle_lanes([k] * self.width) for k in range(self._height)] for row in rows]
        for bit in iterate_set_bits(update):
            self._left_multiply(bit + 1, entries)
        self._store_matrix(update + BIT_COUNT, rows)
        # Incrementing sets the lowest zero bit, which moves the split of starts with the same higher bits.
        for start in loop(update & (update + 1), update):
            index = start + BIT_COUNT
            self._left_multiply(index, self._load_entries(compute_bit_length(start ^ update), self._height))
        lanes, index = create_lane_indices(DOUBLE, self.width), compute_bit_length(update ^ (update + 1))
        self._store_matrix(index, [(lanes == i).astype(DOUBLE) for i in range(self._height)])


class FeatureRecords(ABC):
    """The records of all features, and the operations that both lazy update schemes share."""

    def __init__(self, context: KernelContext) -> None:
        self.context, self.spec, self.data = context, context.spec, context.data
        self.slot_offsets = [slot * self.spec.padded_outputs for slot in range(self.spec.values_per_weight)]
        self.intercepts = self.get_record(self.data.feature_count)
        self.zero = zeros(DOUBLE, self.spec.output_lanes)

    @abstractmethod
    def emit_updates(self, updates: UpdateRange) -> None:
        """Emit `updates`, accessing only the records of their rows' features."""

    @abstractmethod
    def iterate_current_slots(self, feature: Value, update: Value) -> Iterator[tuple[Value, list[Value]]]:
        """Yield each vector's start output index and up-to-date slots, without modifying the record."""

    def get_record(self, feature: Value) -> Pointer:
        record: Pointer = self.context.state.parameters + feature * self.spec.feature_stride
        return record

    def iterate_outputs(self) -> Iterator[Value]:
        """Yield the start output index of each vector."""
        return loop(0, self.spec.padded_outputs, self.spec.output_lanes)

    def load_slots(self, record: Pointer, output: Value) -> list[Value]:
        return [record.load(output + offset, self.spec.output_lanes) for offset in self.slot_offsets]

    def store_slots(self, record: Pointer, output: Value, slots: list[Value]) -> None:
        for offset, vector in zip(self.slot_offsets, slots, strict=True):
            record[output + offset] = vector

    def _update_slots(
        self, optimizer: OptimizerStepEmitter, slots: list[Value], gradient_sum: Value, penalized: bool
    ) -> list[Value]:
        old_weights, *states = slots[: 1 + self.spec.rule.state_count]
        weights, *states = optimizer.compute_update(gradient_sum, old_weights, states, penalized, mask=None)
        if not penalized:
            weights = where(self.context.params.intercept > 0, weights, old_weights)
        return [weights, *states, slots[-1] + weights] if self.spec.average else [weights, *states]

    def compute_transition(self, optimizer: OptimizerStepEmitter, width: int) -> list[Value]:
        """Return the rows of an update's matrix, by applying the linear rule to the unit vectors.

        A row has one lane per slot, and then one for the gradient.
        """
        lanes = create_lane_indices(DOUBLE, width)
        *slots, gradient = ((lanes == lane).astype(DOUBLE) for lane in range(len(self.slot_offsets) + 1))
        return self._update_slots(optimizer, slots, gradient, penalized=True)

    def update_intercepts(self, optimizer: OptimizerStepEmitter, gradient: Pointer) -> None:
        """Apply `gradient` to the intercepts, and zero it."""
        for output in self.iterate_outputs():
            slots = self.load_slots(self.intercepts, output)
            slots = self._update_slots(optimizer, slots, gradient.load(output, self.spec.output_lanes), False)
            self.store_slots(self.intercepts, output, slots)
            gradient[output] = self.zero

    def store_full_gradient(self) -> None:
        """Emit SVRG's full pass, which stores all residuals and their mean gradient. Catch up before it."""
        context, data, state = self.context, self.data, self.context.state
        for feature in loop(0, data.feature_count + 1):
            for output in self.iterate_outputs():
                self.get_record(feature)[self.slot_offsets[1] + output] = self.zero
        spec = replace(self.spec, per_sample=False)
        batch = BatchSlice(spec, data, context.scratch, context.thread, constant(0), data.row_count)
        for position in batch.iterate_positions():
            row = SparseRow(batch, position, state.parameters)
            row.compute_residuals()
            row.apply_variance_reduction(state.residuals, subtract=False, store=True)
            for scores, _, _ in row.iterate_scores():
                scores.update(lambda residual, _: residual * (1 / data.row_count.astype(DOUBLE)))
            row.add_gradient(state.parameters + self.slot_offsets[1])

    def emit_snapshot(self, update: Value, snapshot: Pointer) -> None:
        """Write the weights after `update` updates to `snapshot`, as (features + 1, padded outputs)."""

        def store_weights(feature: Value, output: Value, slots: list[Value]) -> None:
            weights = where(update > 0, slots[-1] / update, slots[0]) if self.spec.average else slots[0]
            snapshot[feature * self.spec.padded_outputs + output] = weights

        for feature in loop(0, self.data.feature_count):
            for output, slots in self.iterate_current_slots(feature, update):
                store_weights(feature, output, slots)
        for output in self.iterate_outputs():
            store_weights(self.data.feature_count, output, self.load_slots(self.intercepts, output))


class TimestampedRecords(FeatureRecords):
    """For any linear rule: a record catches up with the updates that it skipped when it is read.

    After its slots, a record holds its pending gradient and a timestamp: the update that it has reached.
    """

    def __init__(self, context: KernelContext) -> None:
        super().__init__(context)
        self._table = TransitionTable(context)
        self._gradient_offset = self.spec.values_per_weight * self.spec.padded_outputs
        self._timestamp_offset = self._gradient_offset + self.spec.padded_outputs

    def _apply_transitions(self, record: Pointer, now: Value) -> Iterator[tuple[Value, list[Value], Value]]:
        """Yield each vector's start output index, slots and pending gradient at the update `now`."""
        timestamp = record[self._timestamp_offset].reinterpret(INDEX)
        matrices = self._table.load_transitions(timestamp, now)
        for output in self.iterate_outputs():
            gradient = record.load(self._gradient_offset + output, self.spec.output_lanes)
            slots = [*self.load_slots(record, output), gradient]
            for matrix in matrices:
                slots = _multiply_entries(matrix, slots)
            yield output, slots, where(timestamp == now, gradient, 0)

    def iterate_current_slots(self, feature: Value, update: Value) -> Iterator[tuple[Value, list[Value]]]:
        record = self.get_record(feature)
        for output, slots, _ in self._apply_transitions(record, update & (self._table.window - 1)):
            yield output, slots

    def catch_up_record(
        self, record: Pointer, now: Value, timestamp: Value, on_weights: GradientSink | None = None
    ) -> None:
        """Advance `record` to `now`, and set its `timestamp`. `on_weights` receives each weight vector."""
        for output, slots, gradient in self._apply_transitions(record, now):
            self.store_slots(record, output, slots)
            record[self._gradient_offset + output] = gradient
            if on_weights:
                on_weights(output, slots[0])
        record[self._timestamp_offset] = timestamp.reinterpret(DOUBLE)

    def _catch_up_all_records(self, now: Value, timestamp: Value) -> None:
        for feature in loop(0, self.data.feature_count):
            self.catch_up_record(self.get_record(feature), now, timestamp)

    def emit_updates(self, updates: UpdateRange) -> None:
        context, storage, window = self.context, self.spec.rule.residual_storage, self._table.window
        if storage is ResidualStorage.PER_EPOCH:
            with when(updates.batch_index == 0):
                now = updates.start & (window - 1)
                self._catch_up_all_records(now, now)
                self.store_full_gradient()
        for update, start, stop in context.iterate_batches(updates):
            now, batch = update & (window - 1), context.slice_rows(start, stop)
            optimizer = OptimizerStepEmitter(context, update)
            for position in batch.iterate_positions():
                row = _TimestampedRow(self, batch, position, now)
                row.compute_residuals()
                if storage is not ResidualStorage.NEVER:
                    store = storage is ResidualStorage.PER_UPDATE
                    row.apply_variance_reduction(context.state.residuals, subtract=True, store=store)
                row.add_gradient(context.state.parameters + self._gradient_offset)
            self.update_intercepts(optimizer, self.intercepts + self._gradient_offset)
            self._table.append_update(self.compute_transition(optimizer, self._table.width), now)
            with when(now + 1 == window):
                self._catch_up_all_records(window, constant(0))


class _TimestampedRow(SingleRow):
    """A row whose records catch up as it is scored, while the next row's records are prefetched."""

    def __init__(self, records: TimestampedRecords, batch: BatchSlice, position: Value, now: Value) -> None:
        data, scores, row = batch.data, batch.scratch.scores, batch.get_row(position)
        for output in records.iterate_outputs():
            scores[output] = records.zero
        start, last_entry = data.row_pointers[row], data.row_pointers[data.row_count] - 1
        distance = data.row_pointers[batch.get_lookahead_row(position + 1)] - start
        for entry in loop(start, data.row_pointers[row + 1]):
            records.get_record(data.column_indices[minimum(entry + distance, last_entry)]).prefetch()
            record, value = records.get_record(data.column_indices[entry]), data.values[entry]
            records.catch_up_record(record, now, now, lambda k, vector: scores.accumulate(k, vector * value))
        super().__init__(batch, position, records.context.state.parameters)

    def add_coefficient_gradient(self, sink: GradientSink) -> None:
        scatter_row(self.batch, self.position, self.batch.scratch.scores, sink, prefetching=True)


class LazySagaRecords(FeatureRecords):
    """For SAGA and SVRG, without catching up: a record is (u, mean), and weights = scale · u + drift · mean.

    A feature's mean gradient is constant between the rows that contain it, so for all features outside the
    batch an update changes only the two scalars. The sparse micro-kernels treat a record as 2 × outputs.
    """

    def compute_weights(self, record: Pointer, output: Value) -> Value:
        scale, drift = self.context.state.scale[0], self.context.state.scale[1]
        u, mean = self.load_slots(record, output)
        weights: Value = scale * u + drift * mean
        return weights

    def iterate_current_slots(self, feature: Value, update: Value) -> Iterator[tuple[Value, list[Value]]]:
        for output in self.iterate_outputs():
            yield output, [self.compute_weights(self.get_record(feature), output)]

    def _store_factors(self, scale: Number, drift: Number) -> None:
        self.context.state.scale[0], self.context.state.scale[1] = scale, drift

    def _materialize_weights(self) -> None:
        """Set u to the weights, and reset the scale and the drift."""
        for feature in loop(0, self.data.feature_count):
            for output in self.iterate_outputs():
                self.get_record(feature)[output] = self.compute_weights(self.get_record(feature), output)
        self._store_factors(1, 0)

    def emit_updates(self, updates: UpdateRange) -> None:
        context, state, storage = self.context, self.context.state, self.spec.rule.residual_storage
        intercept_gradient, store = context.scratch.scores, storage is ResidualStorage.PER_UPDATE
        if storage is ResidualStorage.PER_EPOCH:
            with when(updates.batch_index == 0):
                self._materialize_weights()
                self.store_full_gradient()
        for output in self.iterate_outputs():
            intercept_gradient[output] = self.zero
        for update, start, stop in context.iterate_batches(updates):
            batch, optimizer = context.slice_rows(start, stop), OptimizerStepEmitter(context, update)
            for position in loop(start, stop):
                row = _LazySagaRow(batch, position)
                row.compute_scores(self)
                row.compute_residuals()
                row.apply_variance_reduction(state.residuals, subtract=True, store=store)
            (decay, mean_to_weights, gradient_to_weights), (_, _, gradient_to_mean) = (
                [vector.shuffle_lanes([lane]).get_first_lane() for lane in range(3)]
                for vector in self.compute_transition(optimizer, 4)
            )
            scale, drift = state.scale[0], state.scale[1]
            scale, drift = decay * scale, decay * drift + mean_to_weights
            self._store_factors(scale, drift)
            gradient_to_u = (gradient_to_weights - drift * gradient_to_mean) / scale
            for position in loop(start, stop):
                row = _LazySagaRow(batch, position)
                for output in self.iterate_outputs():
                    residual = row.scores.load(output, self.spec.output_lanes)
                    intercept_gradient.accumulate(output, residual)
                    factors = [residual * gradient_to_u, residual * gradient_to_mean]
                    self.store_slots(row.scores, output, factors)
                row.add_coefficient_gradient(state.parameters.accumulate)
            self.update_intercepts(optimizer, intercept_gradient)
            with when(scale < MIN_SCALE):
                self._materialize_weights()


class _LazySagaRow(SingleRow):
    """A row with a separate score buffer, shaped like a record, that lives until its batch's update."""

    def __init__(self, batch: BatchSlice, position: Value) -> None:
        spec, self.position = batch.spec, position
        self.scores = batch.scratch.scores + (position - batch.start + 1) * spec.feature_stride
        self.batch = replace(batch, scratch=batch.scratch._replace(scores=self.scores))
        record_spec = replace(spec, output_count=spec.feature_stride, deferred=False)
        self._record_batch = replace(batch, spec=record_spec)

    def compute_scores(self, records: LazySagaRecords) -> None:
        parameters = records.context.state.parameters
        multiply_row(self._record_batch, self.position, parameters, self.scores)
        for output in records.iterate_outputs():
            self.scores[output] = records.compute_weights(self.scores, output)
        super().__init__(self.batch, self.position, parameters)

    def add_coefficient_gradient(self, sink: GradientSink) -> None:
        scatter_row(self._record_batch, self.position, self.scores, sink)


def create_records(context: KernelContext) -> FeatureRecords:
    return LazySagaRecords(context) if context.spec.lazy_saga else TimestampedRecords(context)
