"""A resumable training run: allocates its state, compiles the training kernel and calls it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gdkernels.codegen.tensor_step import Workspace
from gdkernels.codegen.training_loop import TrainingSegment, train_segment
from gdkernels.dispatch import get_unsupported_reason, select_training_kernel, update_seconds
from gdkernels.method import Method
from gdkernels.models import Model, Weights
from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.problem import Problem
from gdkernels.runtime.buffers import (
    PADDING,
    RuntimeParams,
    TrainingState,
    WeightLayout,
    allocate_aligned,
    compute_weight_offsets,
)
from gdkernels.runtime.cpu import limit_blas_threads
from gdkernels.runtime.spec import KernelSpec
from gdkernels.runtime.threads import ThreadTeam
from gdkernels.schedules import SCHEDULES

WORK_PER_SECOND = 4e10  # multiply-adds on a nominal core
_NO_TIMER = nullcontext()


@lru_cache(maxsize=1024)
def _derive_rng_state(seed: int) -> np.uint64:
    return np.uint64(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


class _PartitionState:
    """The training state of one feature partition. There is one partition unless `spec.split_features`."""

    def __init__(self, model: Model, spec: KernelSpec, layout: WeightLayout, thread_count: int) -> None:
        size, row_count, dtype = layout.data.parameter_count, layout.data.row_count, spec.precision
        self._weight_indices, self._initial_parameters = layout.weight_indices, np.zeros(size, dtype)
        self._initial_scale = np.ones(spec.lanes) if spec.grid else np.array([1.0, 0.0])
        state_size = 0 if spec.deferred else size  # deferred kernels keep this state within `parameters`
        stores_residuals = spec.rule.residual_storage is not ResidualStorage.NEVER
        mean_dtype = "float64" if spec.float64_mean else dtype
        gradient_dtype = "float64" if spec.float64_gradient else dtype
        needs_mask = spec.rule.is_elementwise and not spec.rule.preserves_zeros
        mask_dtype = f"i{self._initial_parameters.itemsize}"
        self._spec, self._workspace = spec, None if spec.rule.is_elementwise else Workspace(spec)
        self.state = state = TrainingState(
            parameters=allocate_aligned(size, dtype),
            scale=allocate_aligned(spec.lanes if spec.grid else 2, np.float64),
            rule_states=allocate_aligned(state_size * spec.rule.state_count, mean_dtype),
            iterate_sum=allocate_aligned(state_size if spec.average else 0, np.float64),
            residuals=allocate_aligned(row_count * spec.output_count if stores_residuals else 0, dtype),
            gradients=allocate_aligned(0 if spec.lazy_l2 else state_size * thread_count, gradient_dtype),
            trainable_mask=allocate_aligned(state_size if needs_mask else 0, mask_dtype),
            row_order=np.empty(0 if spec.sequential else row_count, np.int32),
            rng_state=allocate_aligned(1, np.uint64),
            scalars=allocate_aligned(thread_count * spec.scalar_stride, np.float64),
            workspace=self._workspace.buffer if self._workspace else np.zeros(0, dtype),
            vector_offsets=_list_vector_offsets(model, spec, layout) if self._workspace else (),
            callback_address=self._workspace.callback_address if self._workspace else 0,
        )
        state.gradients[:] = 0  # trigger the page faults before training is timed
        if len(state.trainable_mask):
            trainable_count = model.size if model.intercept else model.penalized_count
            is_trainable = (layout.weight_indices != PADDING) & (layout.weight_indices < trainable_count)
            state.trainable_mask[:] = np.where(is_trainable, -1, 0)
        accumulators = state.rule_states, state.iterate_sum, state.residuals
        self._accumulators = [array for array in accumulators if len(array)]

    def set_initial_weights(self, padded_weights: Weights) -> None:
        self._initial_parameters[:] = padded_weights[self._weight_indices]

    def reset_state(self, rng_state: np.uint64) -> None:
        state = self.state
        state.parameters[:], state.rng_state[0] = self._initial_parameters, rng_state
        state.scale[:] = self._initial_scale
        for array in self._accumulators:
            array.fill(0)
        state.row_order[:] = np.arange(len(state.row_order), dtype=np.int32)

    def set_initial_states(self, model: Model, states: list[list[Any]]) -> None:
        """Write the rule's `states`, which are indexed by tensor and then as in its signature."""
        graph, state = self._spec.rule, self.state
        padded_states = np.zeros((graph.state_count, model.size + 1))
        tensors = model.list_tensors(padded_states[:, :-1])
        targets = [index for index, _ in graph.results if graph.operations[index].name != "weights"]
        for index, value in zip(targets, chain(*states), strict=False):
            name, _, _, shape, _ = graph.operations[index]
            if not shape:
                state.scalars[graph.scalar_slots.index(index) :: self._spec.scalar_stride] = value
            elif name == "extra_state" and self._workspace:
                self._workspace.views[index].flat = value
        full_indices = [
            k for k, index in enumerate(targets[: len(states[0])]) if graph.operations[index].name == "state"
        ]
        for tensor, values in zip(tensors, states, strict=True):
            for slot, k in enumerate(full_indices):
                tensor[slot] = values[k]
        state.rule_states[:] = padded_states[:, self._weight_indices].ravel()


def _list_vector_offsets(
    model: Model, spec: KernelSpec, layout: WeightLayout
) -> tuple[NDArray[np.uint32], ...]:
    tensors = model.list_tensors(compute_weight_offsets([layout], model.size))
    rows = [tensor.T if spec.rule.is_column_major else tensor for tensor in tensors]
    return tuple(tensor[..., :: spec.lanes].astype(np.uint32).ravel() for tensor in rows)


class Descent:
    """One gradient descent run. Construction allocates and compiles; training only shuffles and updates."""

    def __init__(
        self,
        problem: Problem,
        method: Method,
        initial_weights: Weights | None = None,
        seed: int = 0,
        thread_count: int = 1,
    ) -> None:
        self.problem, self._seed, self._max_threads = problem, seed, thread_count
        self._prepare_kernel(method)
        self._padded_weights = np.zeros(problem.model.size + 1)  # the index PADDING reads the final zero
        self.reset_state(initial_weights)

    def reset_state(
        self, initial_weights: Weights | None = None, seed: int | None = None, method: Method | None = None
    ) -> None:
        """Return to update 0. Omitted arguments keep their values, and buffers are reused if possible."""
        needs_weights = initial_weights is not None
        if initial_weights is not None:
            shape, expected_shape = np.shape(initial_weights), (self.problem.model.size,)
            if shape != expected_shape:
                raise ValueError(f"initial_weights has shape {shape}, expected {expected_shape}.")
            self._padded_weights[:-1] = initial_weights
        if method is not None and self._get_kernel_key(method) == self._kernel_key:
            self._set_runtime_params(method)
        elif method is not None:
            self._prepare_kernel(method)
            needs_weights = True
        self._seed, self.update_count = self._seed if seed is None else seed, 0
        for partition in self._partitions:
            if needs_weights:
                partition.set_initial_weights(self._padded_weights)
            partition.reset_state(_derive_rng_state(self._seed))
        if not self.spec.rule.starts_at_zero:
            model, weights = self.problem.model, self._padded_weights[:-1]
            states = [self.method.rule.create_states(tensor) for tensor in model.list_tensors(weights)]
            for partition in self._partitions:
                partition.set_initial_states(model, states)

    def train_until(self, update_count: int) -> None:
        """Train until the total number of updates is `update_count`."""
        self._final_update[0] = update_count
        segment = TrainingSegment(self.update_count, self._final_update, 1, self._no_snapshots, 0)
        with self._limit_threads():
            self._run_segment(segment, max(int(update_count), self.update_count))

    def snapshots(
        self, checkpoint_updates: ArrayLike, timer: AbstractContextManager[Any] | None = None
    ) -> Weights:
        """Train to each of `checkpoint_updates`, and return the weights there, as (checkpoints, model.size).

        `timer` encloses only the training, not the allocation and conversion of the result.
        """
        checkpoints, stride = np.array(checkpoint_updates, np.int64), self._snapshot_stride
        updates = [self.update_count, *checkpoints.tolist()]
        if updates != sorted(updates):
            raise ValueError(f"checkpoint_updates must be non-decreasing and at least {self.update_count}.")
        snapshots = np.empty(len(checkpoints) * stride, self.spec.precision)
        snapshots.fill(0)  # trigger the page faults before training is timed
        segment = TrainingSegment(self.update_count, checkpoints, len(checkpoints), snapshots, stride)
        with self._limit_threads(), timer or _NO_TIMER:
            self._run_segment(segment, updates[-1])
        return snapshots.reshape(-1, stride).take(self._weight_offsets, axis=1).astype(np.float64, copy=False)

    @property
    def weights(self) -> Weights:
        """The current weights, or the mean of the iterates if `method.average`."""
        weights: Weights = self.snapshots([self.update_count])[0]
        return weights

    @property
    def row_order(self) -> NDArray[np.int32]:
        """The row indices of the epoch that contains the last update."""
        if self.spec.sequential:
            return np.arange(self.problem.row_count, dtype=np.int32)
        return np.array(self._partitions[0].state.row_order)

    def count_passes(self, update_count: Any) -> Any:
        """Return the gradient evaluations in `update_count` updates, in passes over the data."""
        return self.method.count_passes(self.problem.row_count, update_count)

    def _get_kernel_key(self, method: Method) -> tuple[object, ...]:
        """Return the properties of `method` that kernel selection depends on."""
        lazy_l2 = method.supports_lazy_l2_scaling(self.problem.l2)
        sampling = method.shuffle, method.replacement
        graph = method.rule.trace(self.problem.model, self.problem.is_sparse)
        return method.batch_size, graph, method.average, sampling, lazy_l2

    def _prepare_kernel(self, method: Method) -> None:
        """Select and compile the kernel for `method`, and allocate its buffers and threads."""
        problem, model = self.problem, self.problem.model
        if reason := get_unsupported_reason(problem, method):
            raise ValueError(reason)
        self._kernel_key = self._get_kernel_key(method)
        self._batches = method.partition_rows(problem.row_count)
        self.updates_per_epoch: int = self._batches.per_epoch
        self._needs_full_gradient = method.rule.residual_storage is ResidualStorage.PER_EPOCH
        spec, thread_count = select_training_kernel(problem, method, self._max_threads)
        self.spec, self.thread_count, batch_size = spec, thread_count, self._batches.max_size
        optimizer_work = 10 * model.size if spec.updates_all_weights else 0
        self._update_work = 2 * batch_size * spec.backend.estimate_row_work(problem) + optimizer_work
        self._limit_threads: Callable[[], AbstractContextManager[Any]] = nullcontext
        if not spec.rule.is_elementwise:
            self._update_work = update_seconds(problem, method) * WORK_PER_SECOND
            if any(operation.name == "factor" for operation in spec.rule.operations):
                # LAPACK's callback would swallow Ctrl-C on the main thread. Long work runs on another.
                self._update_work, self._limit_threads = math.inf, limit_blas_threads

        group_size, partition_count = (1, thread_count) if spec.split_features else (thread_count, 1)
        layouts = [
            spec.backend.create_layout(problem, spec, batch_size, partition, partition_count)
            for partition in range(partition_count)
        ]
        self._partitions = [_PartitionState(model, spec, layout, group_size) for layout in layouts]
        snapshot_sizes = (len(layout.snapshot_indices) for layout in layouts)
        *snapshot_offsets, self._snapshot_stride = accumulate(snapshot_sizes, initial=0)
        self._weight_offsets = compute_weight_offsets(layouts, model.size)
        scratches = [layouts[index % partition_count].create_scratch() for index in range(thread_count)]
        reduce_capacity = len(scratches[0].scores) if spec.split_features else 0
        self._team = ThreadTeam(spec.precision, group_size, partition_count, reduce_capacity)
        self._thread_args = []
        for thread, scratch in zip(self._team.contexts, scratches, strict=True):
            data, state = layouts[thread.partition].data, self._partitions[thread.partition].state
            self._thread_args.append((data, state, scratch, thread, snapshot_offsets[thread.partition]))
        self._set_runtime_params(method)
        self._final_update, self._no_snapshots = np.zeros(1, np.int64), np.zeros(0, spec.precision)
        empty_segment = TrainingSegment(0, self._final_update, 0, self._no_snapshots, 0)
        self._kernel = train_segment.compile(spec, self._thread_args[0], self._params, empty_segment)

    def _set_runtime_params(self, method: Method) -> None:
        problem, self.method = self.problem, method
        self._params = RuntimeParams(
            batches=self._batches,
            row_weight=self.updates_per_epoch / problem.row_count,
            shuffle=int(method.shuffles_rows(problem.row_count)),
            replacement=int(method.replacement),
            intercept=float(problem.model.intercept),
            l2=problem.l2,
            step_size=float(method.step),
            is_scheduled=int(method.schedule != "constant" or method.warmup > 0),
            schedule_index=list(SCHEDULES).index(method.schedule),
            horizon=float(method.horizon),
            warmup=float(method.warmup),
            options=method.option_values,
        )

    def _run_segment(self, segment: TrainingSegment, final_update: int) -> None:
        calls = [(self.spec, thread_args, self._params, segment) for thread_args in self._thread_args]
        if final_update == self.update_count:  # a snapshot alone needs no worker threads
            for call in calls:
                self._kernel(*call)
        else:
            full_gradient_updates = self.updates_per_epoch if self._needs_full_gradient else 0
            work = (final_update - self.update_count + full_gradient_updates) * self._update_work
            self._team.run_kernel(self._kernel, calls, work)
        self.update_count = final_update
