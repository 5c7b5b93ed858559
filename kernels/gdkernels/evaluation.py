"""Evaluation of the cost, the error and the full gradient at fixed weights."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdkernels.dispatch import create_spec, score_seconds
from gdkernels.grid import estimate_grid_seconds
from gdkernels.jit import Kernel, register_emitter
from gdkernels.method import Method
from gdkernels.microkernels.blocks import BatchSlice, fill_zeros
from gdkernels.models import Weights
from gdkernels.problem import Problem
from gdkernels.runtime.buffers import Array, Scalar, allocate_aligned, compute_weight_offsets
from gdkernels.runtime.spec import MAX_BLOCK_ROWS, KernelSpec, round_up
from gdkernels.runtime.threads import ThreadTeam, choose_thread_count, loop_until_stopped, partition_range
from gdkernels.simd import (
    DOUBLE,
    Pointer,
    Register,
    Value,
    flush_denormals,
    loop,
    maximum,
    minimum,
    sum_lanes,
    when,
    where,
    zeros,
)

ROW_CHUNK_BYTES = 130_000  # of rows that stay in the L2 cache while several weight vectors are evaluated
MAX_PACKED_BYTES, MAX_PACKED_COUNT = 2_000_000, 64  # limits on those weight vectors
MIN_GRID_SAVING_SECONDS = 1e-4  # per call, to amortize compiling the kernel with one vector per lane


class Evaluation(NamedTuple):
    """Metrics with one value per weight vector."""

    loss: NDArray[np.float64]  # the mean, without the penalty
    cost: NDArray[np.float64]
    error: NDArray[np.float64]  # the misclassification rate, or the RMSE


class EvaluationBuffers(NamedTuple):
    """One thread's settings and buffers for the evaluation kernel."""

    weight_indices: Array  # as in WeightLayout
    weight_count: Scalar
    penalized_count: Scalar
    l2: Scalar
    chunk_rows: Scalar
    capacity: Scalar  # the number of parameter vectors in `packed`
    packed: Array
    gradient: Array


def _pack_weights(buffers: EvaluationBuffers, size: Value, weights: Pointer, parameters: Pointer) -> Value:
    """Copy `weights` into the kernel's layout of `size` parameters, and return their L2 penalty."""
    squares = [Register(zeros(DOUBLE, 1)) for _ in range(2)]
    for offset in loop(0, size, len(squares)):
        for slot, total in enumerate(squares):
            index = buffers.weight_indices[offset + slot]
            parameters[offset + slot] = weight = where(index < 0, 0, weights[maximum(index, 0)])
            total.add(where(index < buffers.penalized_count, weight * weight, 0))
    return where(buffers.l2 > 0, (squares[0].get() + squares[1].get()).get_first_lane() * buffers.l2 / 2, 0)


def _sum_metrics(batch: BatchSlice, parameters: Pointer, gradient: Pointer) -> list[Value]:
    """Return the loss and the error summed over `batch`. Add to `gradient` if `spec.with_gradient`."""
    spec = batch.spec
    width = spec.lanes if spec.grid else 1
    totals = [
        (metric, Register(zeros(DOUBLE, width))) for metric in (spec.loss.value, spec.loss.compute_error)
    ]
    for block in spec.backend.score_blocks(batch, parameters, spec.with_gradient):
        for scores, labels, row_mask in block.iterate_scores():
            for metric, total in totals:
                terms = labels.apply_weight(metric(scores, labels.values))
                total.add(terms if spec.grid else sum_lanes([where(row_mask, terms, 0).astype(DOUBLE)]))
        if spec.with_gradient:
            block.compute_residuals()
            block.add_gradient(gradient)
    return [total.get() if spec.grid else total.get().get_first_lane() for _, total in totals]


@register_emitter
@flush_denormals()
def _emit_evaluation(spec: KernelSpec, args: Any, weights: Pointer, count: Value, results: Pointer) -> None:
    """Write this thread's terms of the mean loss, cost and error to `results`, of shape (3, count)."""
    data, scratch, thread, buffers = args
    width = spec.lanes if spec.grid else 1  # results per weight vector
    losses, costs, errors = (results + row * count * width for row in range(3))
    start, stop = partition_range(thread, 0, data.row_count, spec.tile_rows)
    size = data.parameter_count
    if spec.with_gradient:
        fill_zeros(spec, buffers.gradient, 0, size)
    for start_index in loop_until_stopped(thread, 0, count, buffers.capacity):
        stop_index = minimum(start_index + buffers.capacity, count)
        for index in loop(start_index, stop_index):
            parameters = buffers.packed + (index - start_index) * size
            penalty = _pack_weights(buffers, size, weights + index * buffers.weight_count, parameters)
            with when(thread.rank == 0):
                costs[index * width] = penalty
        for row in loop_until_stopped(thread, start, stop, buffers.chunk_rows):
            batch = BatchSlice(spec, data, scratch, thread, row, minimum(row + buffers.chunk_rows, stop))
            for index in loop(start_index, stop_index):
                parameters = buffers.packed + (index - start_index) * size
                loss, error = _sum_metrics(batch, parameters, buffers.gradient)
                losses.accumulate(index * width, loss)
                errors.accumulate(index * width, error)
        for index in loop(start_index * width, stop_index * width):
            losses[index], errors[index] = losses[index] / data.row_count, errors[index] / data.row_count
            costs.accumulate(index, losses[index])


@Kernel
def evaluate_weights(spec: KernelSpec, args: Any, weights: Array, count: int, results: Array) -> None:
    _emit_evaluation(spec, args, weights, count, results)


class _BaseEvaluator:
    def __init__(self, problem: Problem, spec: KernelSpec, max_threads: int) -> None:
        backend, row_count = spec.backend, problem.row_count
        self._problem, self._spec = problem, backend.select_evaluation_kernel(problem, spec)
        self._layout = backend.create_layout(problem, self._spec, row_count, 0, 1)
        self._work = row_count * backend.estimate_row_work(problem) * (2 if spec.with_gradient else 1)
        self._thread_count = choose_thread_count(max_threads, self._work)
        team, thread_args = self._create_team()
        self._idle_teams = [(team, thread_args)]  # a concurrent caller that finds none creates another
        self._kernel = evaluate_weights.compile(self._spec, thread_args[0], np.zeros(0), 0, np.zeros(0))

    def _create_team(self) -> tuple[ThreadTeam, list[Any]]:
        """Return a thread team and the kernel arguments of each of its threads."""
        problem, model, spec, layout = self._problem, self._problem.model, self._spec, self._layout
        size, team = layout.data.parameter_count, ThreadTeam(spec.precision, self._thread_count)
        parameter_bytes = size * np.dtype(spec.precision).itemsize
        capacity = min(max(MAX_PACKED_BYTES // parameter_bytes, 1), MAX_PACKED_COUNT)
        capacity, gradient_size = (1, size) if spec.with_gradient else (capacity, 0)
        row_bytes = problem.values.nbytes / problem.row_count + 8
        chunk_rows = round_up(int(max(ROW_CHUNK_BYTES, 4 * parameter_bytes) / row_bytes) + 1, MAX_BLOCK_ROWS)
        settings = layout.weight_indices, model.size, model.penalized_count, problem.l2, chunk_rows, capacity

        def create_buffers() -> EvaluationBuffers:
            gradient = allocate_aligned(gradient_size, spec.precision)
            return EvaluationBuffers(*settings, allocate_aligned(capacity * size, spec.precision), gradient)

        args = [(layout.data, layout.create_scratch(), thread, create_buffers()) for thread in team.contexts]
        return team, args

    def _evaluate_weights(self, weights: Weights) -> tuple[Evaluation, Any]:
        """Return the metrics, and the gradient summed over rows if `spec.with_gradient`."""
        weights = _validate_weights(weights, self._problem.model.size)
        try:
            team, thread_args = self._idle_teams.pop()
        except IndexError:
            team, thread_args = self._create_team()
        count, flat_weights, gradient = len(weights), weights.ravel(), None
        result_count = count * (self._spec.lanes if self._spec.grid else 1)
        calls = [(self._spec, args, flat_weights, count, np.zeros(3 * result_count)) for args in thread_args]
        team.run_kernel(self._kernel, calls, count * self._work)
        losses, costs, errors = _sum_in_place([call[-1] for call in calls]).reshape(3, -1)
        if self._spec.with_gradient:
            gradient = _sum_in_place([args[-1].gradient.copy() for args in thread_args])
        self._idle_teams.append((team, thread_args))
        return Evaluation(losses, costs, self._problem.loss.finalize_error(errors)), gradient


def _validate_weights(weights: Weights, size: int) -> Weights:
    weights = np.require(weights, np.float64, ["C", "A"])
    if weights.shape[1:] != (size,):
        raise ValueError(f"Each weight vector must have shape {(size,)}, got {weights.shape[1:]}.")
    return weights


def _sum_in_place(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    for array in arrays[1:]:
        with np.errstate(over="ignore", invalid="ignore"):  # divergence is a valid result
            arrays[0] += array
    return arrays[0]


class Evaluator(_BaseEvaluator):
    """Computes metrics in the data's precision, and sums them in float64. It is thread-safe.

    `vector_count`, the typical number of vectors in a call, selects the kernel. The calls themselves do not,
    so a vector's result is independent of the other vectors.
    """

    def __init__(self, problem: Problem, thread_count: int = 1, vector_count: int = 1) -> None:
        self._model = problem.model
        grid_seconds = estimate_grid_seconds(problem, Method(problem.row_count, 1), vector_count) / 2
        saved_seconds = vector_count * score_seconds(problem) - grid_seconds
        if vector_count > 1 and saved_seconds > MIN_GRID_SAVING_SECONDS:
            problem, self._grid_indices = problem.create_grid(create_spec(problem).lanes)
        super().__init__(problem, create_spec(problem), thread_count)

    def __call__(self, weights: Weights) -> Evaluation:
        """Return the metrics of `weights`, of shape (count, model.size). Many vectors share one pass."""
        if not self._spec.grid:
            return self._evaluate_weights(weights)[0]
        count, l2, weights = len(weights), self._problem.l2, _validate_weights(weights, self._model.size)
        padded = np.vstack([weights, np.zeros((-count % self._spec.lanes, self._model.size))])
        groups = padded.reshape(-1, len(self._grid_indices)).take(self._grid_indices, axis=1)
        losses, _, errors = (metric[:count] for metric in self._evaluate_weights(groups)[0])
        penalties = [l2 * self._model.compute_penalty(vector) if l2 else 0 for vector in weights]
        return Evaluation(losses, losses + penalties, errors)


class Objective(_BaseEvaluator):
    """Computes the cost and its gradient in float64. float32 data is converted on load, without a copy."""

    def __init__(self, problem: Problem, thread_count: int = 1) -> None:
        super().__init__(problem, create_spec(problem, "float64", with_gradient=True), thread_count)
        self._weight_offsets = compute_weight_offsets([self._layout], problem.model.size)

    @np.errstate(over="ignore", invalid="ignore")
    def __call__(self, weights: Weights) -> tuple[float, Weights]:
        """Return the cost and its gradient at `weights`, of shape (model.size,)."""
        problem, penalized_count = self._problem, self._problem.model.penalized_count
        evaluation, gradient_sum = self._evaluate_weights(weights[None])
        gradient = gradient_sum[self._weight_offsets] / problem.row_count
        gradient[:penalized_count] += problem.l2 * weights[:penalized_count]
        if not problem.model.intercept:
            gradient[penalized_count:] = 0
        return float(evaluation.cost[0]), gradient
