"""The interface that a model type implements, with the generic update that works for any rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from gdkernels.codegen.context import KernelContext, OptimizerStepEmitter, UpdateRange
from gdkernels.codegen.tensor_step import TensorStepEmitter
from gdkernels.method import Method
from gdkernels.microkernels.blocks import BatchSlice, GradientSink, RowBlock, fill_zeros
from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.problem import Problem
from gdkernels.runtime.buffers import WeightLayout
from gdkernels.runtime.spec import KernelSpec
from gdkernels.runtime.threads import partition_range, wait_at_barrier
from gdkernels.simd import DOUBLE, Pointer, Register, Value, constant, loop, maximum, minimum, when, where

MAX_PARTITIONS = 8  # of the features; each partition reads the partial scores of all others
MAX_FLOAT32_TERMS = 2**13  # a float32 sum of this many similar terms is still accurate to four digits


@dataclass(frozen=True)
class ModelBackend(ABC):
    """A model type's kernel selection, memory layout, gradient code and cost model.

    It is stateless, and a field of KernelSpec. Rules, schedules, averaging, threads and epochs are shared.
    """

    @abstractmethod
    def select_training_kernel(
        self, problem: Problem, method: Method, spec: KernelSpec, max_threads: int
    ) -> tuple[KernelSpec, int]:
        """Return the specialized spec and thread count. Use shapes, not timings, so runs are reproducible.

        `spec` has `rule`, `average` and `sequential` set. The result may depend on the step size only through
        `method.supports_lazy_l2_scaling`, and not on the schedule or the rule's options.
        """

    def select_evaluation_kernel(self, problem: Problem, spec: KernelSpec) -> KernelSpec:
        return spec

    def get_unsupported_reason(self, method: Method) -> str | None:
        """Return why this model type cannot be trained with `method`, or None if it can."""
        return None

    @abstractmethod
    def create_layout(
        self, problem: Problem, spec: KernelSpec, batch_size: int, partition: int, partition_count: int
    ) -> WeightLayout:
        """Return the layout of one feature partition, for batches of at most `batch_size` rows."""

    @abstractmethod
    def estimate_row_work(self, problem: Problem) -> float:
        """Return the approximate cost of scoring one row, in multiply-adds."""

    @abstractmethod
    def estimate_update_seconds(self, problem: Problem, method: Method, spec: KernelSpec) -> float:
        """Return the seconds of one update on a nominal core, estimated from shapes."""

    @abstractmethod
    def estimate_evaluation_seconds(self, problem: Problem) -> float:
        """Return the seconds of evaluating one weight vector on a nominal core, estimated from shapes."""

    def estimate_memory_bytes(self, problem: Problem, spec: KernelSpec, bytes_per_weight: int) -> int:
        """Return the memory of a training run, without allocating any of it."""
        return problem.model.size * bytes_per_weight

    @abstractmethod
    def score_blocks(self, batch: BatchSlice, parameters: Pointer, with_gradient: bool) -> Iterator[RowBlock]:
        """Emit the forward pass, and yield each block. Set `with_gradient` if its gradient will follow."""

    def emit_updates(self, context: KernelContext, updates: UpdateRange) -> None:
        """Emit `updates`. Threads partition the batch for the gradient, then the parameters for the step."""
        spec, data, storage = context.spec, context.data, context.spec.rule.residual_storage
        if storage is ResidualStorage.PER_EPOCH:
            with when(updates.batch_index == 0):
                _store_full_gradient(context)
        for update, start, stop in context.iterate_batches(updates):
            emitter_type = OptimizerStepEmitter if spec.rule.is_elementwise else TensorStepEmitter
            optimizer = emitter_type(context, update)
            batch_size = stop - start
            if not spec.fused_update:
                start, stop = partition_range(context.thread, start, stop, spec.tile_rows)
            batch = context.slice_rows(start, stop, gap=batch_size - (stop - start))
            subtract, store = storage is not ResidualStorage.NEVER, storage is ResidualStorage.PER_UPDATE
            sink = optimizer.update_parameters if spec.fused_update else None
            _sum_gradient(context, batch, subtract, store, sink)
            wait_at_barrier(context.thread)
            if isinstance(optimizer, TensorStepEmitter):
                _apply_tensor_step(context, optimizer)
                continue
            if not spec.fused_update:
                _reduce_gradient(context, constant(0), data.intercept_offset, optimizer.update_parameters)
            update_intercepts = partial(optimizer.update_parameters, penalized=False)
            _reduce_gradient(context, data.intercept_offset, data.parameter_count, update_intercepts)
            wait_at_barrier(context.thread)

    def emit_snapshot(self, context: KernelContext, update: Value, snapshot: Pointer) -> None:
        """Copy the weights after `update` updates. Each thread copies its partition, without a barrier."""
        spec, state, scale = context.spec, context.state, context.load_lazy_scale()
        for offset in loop(*context.partition_parameters(), spec.lanes):
            weights = context.load_evaluated(offset)
            if spec.average:
                weights = where(update > 0, state.iterate_sum.load(offset, spec.lanes) / update, weights)
            elif spec.lazy_l2:
                weights = weights * where(offset < context.data.intercept_offset, scale, 1)
            if spec.rule.evaluated_state is not None:
                is_trained = (offset < context.data.intercept_offset) | (context.params.intercept > 0)
                weights = where(is_trained, weights, state.parameters.load(offset, spec.lanes))
            snapshot[offset] = weights


def _apply_tensor_step(context: KernelContext, optimizer: TensorStepEmitter) -> None:
    with when(context.thread.group_size > 1):
        _reduce_gradient(
            context, constant(0), context.data.parameter_count, context.state.gradients.__setitem__
        )
        wait_at_barrier(context.thread)
    optimizer.emit_stages()
    if context.spec.average:
        for offset in loop(*context.partition_parameters(), context.spec.lanes):
            context.state.iterate_sum.accumulate(offset, context.load_evaluated(offset))


def _sum_gradient(
    context: KernelContext, batch: BatchSlice, subtract: bool, store: bool, sink: GradientSink | None = None
) -> None:
    """Sum the gradient of `batch` in this thread's buffer, or pass its coefficient part to `sink`."""
    data, state = context.data, context.state
    gradient = state.gradients + context.thread.rank * data.parameter_count
    fill_zeros(context.spec, gradient, data.intercept_offset if sink else 0, data.parameter_count)
    for block in batch.spec.backend.score_blocks(batch, state.parameters, with_gradient=True):
        block.compute_residuals()
        if subtract or store:
            block.apply_variance_reduction(state.residuals, subtract, store)
        block.add_gradient(gradient, sink)


def _reduce_gradient(context: KernelContext, start: Value, stop: Value, sink: GradientSink) -> None:
    """Sum all threads' gradients over this thread's part of `start:stop`, in rank order for determinism."""
    spec, gradients = context.spec, context.state.gradients
    thread_start, thread_stop = context.partition_parameters()
    for offset in loop(maximum(thread_start, start), minimum(thread_stop, stop), spec.lanes):
        total = Register(gradients.load(offset, spec.lanes))
        for rank in loop(1, 1 if spec.fused_update else context.thread.group_size):
            total.add(gradients.load(rank * context.data.parameter_count + offset, spec.lanes))
        sink(offset, total.get().astype(spec.float_type))


def _store_full_gradient(context: KernelContext) -> None:
    """Emit SVRG's full pass: store every row's residuals, and their mean gradient as the rule's state."""
    data, thread, row_weight = context.data, context.thread, 1 / context.data.row_count.astype(DOUBLE)
    start, stop = partition_range(thread, 0, data.row_count, context.spec.tile_rows)
    batch = BatchSlice(replace(context.spec, per_sample=False), data, context.scratch, thread, start, stop)
    _sum_gradient(context, batch, subtract=False, store=True)
    wait_at_barrier(thread)

    def store_mean(offset: Value, gradient_sum: Value) -> None:
        factor = where(offset < data.intercept_offset, row_weight, row_weight * context.params.intercept)
        context.state.rule_states[offset] = gradient_sum * factor

    _reduce_gradient(context, constant(0), data.parameter_count, store_mean)
    wait_at_barrier(thread)
