"""What the update emitters share: one thread's kernel arguments, and the optimizer step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gdkernels.microkernels.blocks import BatchSlice
from gdkernels.optimizers.graph import ELEMENTWISE, Operation
from gdkernels.runtime.buffers import KernelData, RuntimeParams, ScratchBuffers, TrainingState
from gdkernels.runtime.cpu import CACHE_LINE_BYTES
from gdkernels.runtime.spec import KernelSpec
from gdkernels.runtime.threads import ThreadContext, loop_until_stopped, partition_range
from gdkernels.schedules import SCHEDULES, compute_warmup_factor
from gdkernels.simd import (
    DOUBLE,
    EXACT_UFUNCS,
    Index,
    Number,
    Pointer,
    Register,
    Value,
    compute_nonzero_mask,
    constant,
    loop,
    when,
    where,
)

MIN_SCALE = 1e-9  # a smaller lazy scale factor is multiplied into the parameters


class UpdateRange(NamedTuple):
    """Consecutive updates within one epoch."""

    start: Value  # the index of the first update within the run
    batch_index: Value  # the index of its batch within the epoch
    length: Value


@dataclass(frozen=True)
class KernelContext:
    """One thread's arguments of the training kernel, as SIMD values."""

    spec: KernelSpec
    data: KernelData
    state: TrainingState
    params: RuntimeParams
    scratch: ScratchBuffers
    thread: ThreadContext

    def compute_step_size(self, update: Value) -> Value:
        """Return the step size of `update`. A run-time branch on the schedule avoids a kernel for each."""
        params = self.params
        base_step_size = params.step_size.load(0, self.spec.lanes) if self.spec.grid else params.step_size
        step_size = Register(base_step_size)
        with when(params.is_scheduled != 0):
            for index, schedule in enumerate(SCHEDULES.values()):
                with when(params.schedule_index == index):
                    step_size.set(base_step_size * schedule(update / params.horizon))
            with when(update < params.warmup):
                step_size.set(step_size.get() * compute_warmup_factor(update, params.warmup))
        return step_size.get()

    def slice_rows(self, start: Value, stop: Value, gap: Index = 0) -> BatchSlice:
        """Return the positions `start:stop` of the epoch's row order."""
        row_order = None if self.spec.sequential else self.state.row_order
        return BatchSlice(self.spec, self.data, self.scratch, self.thread, start, stop, row_order, gap)

    def iterate_batches(self, updates: UpdateRange) -> Iterator[tuple[Value, Value, Value]]:
        """Yield the index of each update, and the start and stop of its batch in the row order."""
        batches = self.params.batches
        for index in loop_until_stopped(self.thread, 0, updates.length):
            update, start = updates.start + index, batches.compute_start(updates.batch_index + index)
            yield update, start, batches.compute_start(updates.batch_index + index + 1)

    def partition_parameters(self) -> tuple[Value, Value]:
        """Return the start and stop of the parameters that this thread writes, in full cache lines."""
        alignment = CACHE_LINE_BYTES // self.state.parameters.itemsize
        return partition_range(self.thread, 0, self.data.parameter_count, alignment)

    def load_evaluated(self, offset: Value) -> Value:
        """Return a vector of the weights, or of the state that the rule evaluates instead."""
        state, index = self.state, self.spec.rule.evaluated_state
        source: Pointer = (
            state.parameters if index is None else state.rule_states + self.data.parameter_count * index
        )
        return source.load(offset, self.spec.lanes).astype(self.spec.float_type)

    def load_lazy_scale(self) -> Value:
        scale: Pointer = self.state.scale
        return scale.load(0, self.spec.lanes) if self.spec.grid else scale[0]

    @contextmanager
    def open_lazy_scale(self) -> Iterator[Register]:
        """Yield the pending factor of the penalized parameters under `spec.lazy_l2`, and store it on exit."""
        spec, parameters, scale = self.spec, self.state.parameters, Register(self.load_lazy_scale())
        yield scale
        is_small = scale.get() < MIN_SCALE
        with when(compute_nonzero_mask(is_small) != 0 if spec.grid else is_small):
            factor = where(is_small, scale.get(), 1).astype(spec.float_type)
            for offset in loop(0, self.data.intercept_offset, spec.lanes):
                parameters[offset] = parameters.load(offset, spec.lanes) * factor
            scale.set(where(is_small, 1, scale.get()))
        self.state.scale[0] = scale.get()


class OptimizerStepEmitter:
    """Emits the rule's graph for one update. Construction emits its scalar operations, in float64."""

    def __init__(self, context: KernelContext, update: Value) -> None:
        self._context, self._graph, params = context, context.spec.rule, context.params
        self._step_size = context.compute_step_size(update)
        self._row_weight: Number = 1 if context.spec.per_sample else params.row_weight
        inputs = {
            "number": (update + 1).astype(DOUBLE),
            "batch_fraction": 1 / params.batches.per_epoch.astype(DOUBLE),
            "step": self._step_size,
        }
        self._scalars: dict[int, Value] = {}
        for index, operation in enumerate(self._graph.operations):
            if operation.name == "constant":
                self._scalars[index] = constant(operation.number, DOUBLE)
            elif operation.name == "option":
                self._scalars[index] = params.options[int(operation.number)]
            elif operation.name in inputs:
                self._scalars[index] = inputs[operation.name]
            elif operation.name == "extra_state" and not operation.shape:
                self._scalars[index] = self._get_scalar_slot(index, context.thread.rank)[0]
        self._emit_scalars()
        if self._graph.is_elementwise:
            self._store_scalar_states()

    def _get_scalar_slot(self, index: int, rank: Index) -> Pointer:
        scalars: Pointer = self._context.state.scalars
        return scalars + rank * self._context.spec.scalar_stride + self._graph.scalar_slots.index(index)

    def _emit_scalars(self) -> None:
        """Emit each scalar operation whose operands have become available."""
        for index, operation in enumerate(self._graph.operations):
            is_pending = operation.name in ELEMENTWISE and index not in self._scalars
            if is_pending and all(operand in self._scalars for operand in operation.operands):
                self._scalars[index] = emit_operation(operation, self._scalars, constant(0, DOUBLE))

    def _store_scalar_states(self) -> None:
        for state, value in self._graph.results:
            if state in self._scalars:
                self._get_scalar_slot(state, self._context.thread.rank)[0] = self._scalars[value]

    def _compute_inputs(self, gradient_sum: Value, weights: Value, penalized: bool) -> dict[str, Value]:
        params = self._context.params
        row_weight = self._row_weight if penalized else self._row_weight * params.intercept
        loss_gradient = gradient_sum * row_weight
        gradient = loss_gradient + params.l2 * weights if penalized else loss_gradient
        return {"gradient": gradient, "loss_gradient": loss_gradient, "weights": weights}

    def compute_update(
        self, gradient_sum: Value, weights: Value, states: list[Value], penalized: bool, mask: Value | None
    ) -> list[Value]:
        """Return the new weights followed by the new states. Lanes where `mask` is 0 keep their weight."""
        values, inputs = dict(self._scalars), self._compute_inputs(gradient_sum, weights, penalized)
        operations = self._graph.operations
        shape = operations[self._graph.results[0 if penalized else len(self._graph.results) // 2][0]].shape
        for index, operation in enumerate(operations):
            if (
                operation.shape != shape
            ):  # it is a scalar, or belongs to the other of the matrix and the biases
                continue
            if operation.name == "state":
                values[index] = states[int(operation.number)]
            elif operation.name in inputs:
                values[index] = inputs[operation.name]
            else:
                values[index] = emit_operation(operation, values, weights)
        results = [new for old, new in self._graph.results if operations[old].shape == shape]
        direction, *new_states = (broadcast_like(values[index], weights) for index in results)
        if mask is not None:  # LLVM would compile `where` to a masked store, which is slow on AMD
            direction = (direction.reinterpret(mask.element) & mask).reinterpret(weights.element)
        return [weights - self._step_size.astype(direction.element) * direction, *new_states]

    def update_parameters(self, offset: Value, gradient_sum: Value, penalized: bool = True) -> None:
        """Update the vector of parameters at `offset`, and its states, in place."""
        spec, state, size = self._context.spec, self._context.state, self._context.data.parameter_count
        buffers = [state.rule_states + size * index for index in range(self._graph.state_count)]
        weights, *states = (buffer.load(offset, spec.lanes) for buffer in (state.parameters, *buffers))
        # Without the mask, a rule such as g / |g| would fill the padding with NaN.
        mask = None if self._graph.preserves_zeros else state.trainable_mask.load(offset, spec.lanes)
        weights, *new_states = self.compute_update(gradient_sum, weights, states, penalized, mask)
        state.parameters[offset] = weights
        for buffer, old_state, new_state in zip(buffers, states, new_states, strict=True):
            if new_state is not old_state:
                buffer[offset] = new_state
        if spec.average:
            index = self._graph.evaluated_state
            state.iterate_sum.accumulate(offset, weights if index is None else new_states[index])


def broadcast_like(value: Value, template: Value) -> Value:
    """Return `value` as floats with the width of `template`. A float64 state vector stays float64."""
    if value.is_integer or value.is_vector != template.is_vector:
        value = value.astype(template.element)
    return value.broadcast(template.width) if template.is_vector and not value.is_vector else value


def emit_operation(operation: Operation, values: dict[int, Value], template: Value) -> Value:
    operands = [broadcast_like(values[index], template) for index in operation.operands]
    if operation.name == "where":
        condition = values[operation.operands[0]]
        operands[0] = condition if condition.is_integer else condition != 0
    return EXACT_UFUNCS[operation.name](*operands)
