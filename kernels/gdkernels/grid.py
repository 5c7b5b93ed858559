"""Training of a linear model with several step sizes in one pass over the rows, with one per SIMD lane."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gdkernels.backends.linear.backend import NONLINEAR_VECTOR_NS, RULE_VECTOR_NS
from gdkernels.dispatch import create_spec
from gdkernels.method import Method
from gdkernels.models import Weights
from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.problem import Problem
from gdkernels.runtime.spec import ceil_divide
from gdkernels.trainer import Descent

MAX_MODEL_SIZE, MAX_NONZERO_COUNT = 1_000_000, 100_000_000  # limit the memory of the lanes and the CSR copy
ROW_NS, OUTPUT_NS, ENTRY_NS, PRODUCT_NS = 12, 6, 0.3, 0.75  # an entry has one product per output


def _is_supported(problem: Problem, method: Method) -> bool:
    """Return whether the lanes stay independent, and the rule's scalars are the same for every step size."""
    graph = method.rule.graph
    operands = [index for operation in graph.operations for index in operation.operands]
    reads_step = any(
        graph.operations[index].name == "step" for index in [*operands, *dict(graph.results).values()]
    )
    return problem.model.is_convex and graph.is_elementwise and graph.starts_at_zero and not reads_step


def estimate_grid_seconds(problem: Problem, method: Method, step_count: int) -> float:
    """Return the estimated seconds of one update of `step_count` step sizes, or inf if unsupported."""
    row_entries = problem.values_per_row * (1 if problem.is_sparse else problem.density)
    is_too_large = problem.model.size > MAX_MODEL_SIZE or row_entries * problem.row_count > MAX_NONZERO_COUNT
    if is_too_large or not _is_supported(problem, method):
        return math.inf
    rule = method.rule.graph
    batch_size = problem.row_count / method.partition_rows(problem.row_count).per_epoch
    row_ns = ROW_NS + ENTRY_NS * row_entries + (OUTPUT_NS + PRODUCT_NS * row_entries) * problem.output_count
    update_ns = batch_size * row_ns * (2 if rule.residual_storage is ResidualStorage.PER_EPOCH else 1)
    if not method.supports_lazy_sgd(problem.l2) or batch_size * row_entries >= 2 * problem.feature_count:
        vector_ns = RULE_VECTOR_NS * (1 + rule.state_count + method.average)
        update_ns += problem.model.size * (vector_ns + (0 if rule.is_linear else NONLINEAR_VECTOR_NS))
    return float(1e-9 * update_ns * ceil_divide(step_count, create_spec(problem).lanes))


class _LaneDescent(Descent):
    """A run on a grid problem, with one of `step_sizes` in each lane."""

    def __init__(
        self, problem: Problem, method: Method, step_sizes: Weights, initial_weights: Weights, seed: int
    ) -> None:
        self._step_sizes, lanes = step_sizes, len(step_sizes)
        grid_problem, indices = problem.create_grid(lanes)
        weights = np.broadcast_to(initial_weights, (lanes, problem.model.size)).take(indices)
        super().__init__(grid_problem, replace(method, step=step_sizes.max()), weights, seed)
        self._weight_offsets = self._weight_offsets[indices.argsort(kind="stable")].reshape(lanes, -1)

    def _set_runtime_params(self, method: Method) -> None:
        super()._set_runtime_params(method)
        self._params = self._params._replace(step_size=self._step_sizes)


class GridDescent:
    """The runs of `Descent` with each of `step_sizes` instead of `method.step`, equal up to rounding."""

    def __init__(
        self,
        problem: Problem,
        method: Method,
        step_sizes: Sequence[float],
        initial_weights: Weights | None = None,
        seed: int = 0,
    ) -> None:
        if not _is_supported(problem, method):
            raise ValueError("GridDescent requires a linear model and an element-wise rule.")
        if not len(step_sizes) or not all(0 < step_size < math.inf for step_size in step_sizes):
            raise ValueError(f"step_sizes must be non-empty, positive and finite, got {step_sizes}.")
        self._step_count, lanes = len(step_sizes), create_spec(problem).lanes
        groups = np.pad(np.array(step_sizes, float), (0, -len(step_sizes) % lanes), "edge").reshape(-1, lanes)
        weights = np.zeros(problem.model.size) if initial_weights is None else np.asarray(initial_weights)
        self._descents = [_LaneDescent(problem, method, group, weights, seed) for group in groups]

    @property
    def update_count(self) -> int:
        return self._descents[0].update_count

    def snapshots(self, checkpoint_updates: ArrayLike) -> Weights:
        """Train to each checkpoint, and return the weights, as (checkpoints, step sizes, model.size)."""
        groups = [descent.snapshots(checkpoint_updates) for descent in self._descents]
        return np.concatenate(groups, axis=1)[:, : self._step_count]
