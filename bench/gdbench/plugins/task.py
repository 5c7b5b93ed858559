"""The argument of a custom solver: data, initial weights, batches, schedule, cost and gradient."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import gdkernels as gk

RowIndices: TypeAlias = NDArray[np.intp]


class TaskUsage(NamedTuple):
    """The parts of its task that a solver has used."""

    gradients: bool
    """Also true if the solver has added the rows of gradients that it computed to `rows_read`."""
    batches: bool
    schedule: bool
    sample_weight: bool


class Task:
    """The cost is the mean loss plus `l2 / 2` times the squares of all weights but the biases.

    Weights may be NumPy, PyTorch or JAX arrays, shaped like `weights`.
    """

    def __init__(
        self, problem: gk.Problem, method: gk.Method, initial_weights: gk.Weights, seed: int, budget: int
    ) -> None:
        self._problem, self._model, self._method = problem, problem.model, replace(method, step=1)
        self.X = _create_read_only_view(problem.X)
        self.y = _create_read_only_view(problem.y)
        """The class index or the target of each row, in X's dtype."""
        self.loss = problem.loss.name
        self.l2 = problem.l2
        self.weights = problem.model.to_solver_format(initial_weights).astype(problem.precision)
        """The initial weights: flat for a network, else (outputs, features + 1) with the intercept last."""
        self.batch_size = min(method.batch_size, problem.row_count)
        self._batch_bounds = gk.compute_batch_bounds(problem.row_count, method.batch_size)
        self.updates_per_epoch = len(self._batch_bounds) - 1
        self.budget = budget
        """In updates. Under adaptive capping, the run may be stopped earlier or later."""
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        self.rows_read = 0
        """The rows processed so far. A solver that computes gradients itself may add to it."""
        self._weight_shape = self.weights.shape
        self._all_rows = np.arange(problem.row_count)
        self._last_call: tuple[bytes, object, bool] = b"", None, False
        self._cost_rows_read = 0
        self._used_gradient = self._used_batches = self._used_schedule = self._used_sample_weight = False

    @property
    def sample_weight(self) -> NDArray[Any] | None:
        """The factor of each row's loss, with a mean of 1. None unless the study sets `class_weight`."""
        self._used_sample_weight, weights = True, self._problem.sample_weight
        return None if weights is None else _create_read_only_view(weights)

    def batches(self) -> Iterator[RowIndices]:
        """Return an infinite iterator over the row indices of each batch, resampled every epoch."""
        self._used_batches = True
        if self.updates_per_epoch == 1:
            return itertools.repeat(self._all_rows)
        orders = self._generate_row_orders()
        return (order[start:end] for order in orders for start, end in itertools.pairwise(self._batch_bounds))

    def schedule(self, update: int) -> float:
        """Return the step-size multiplier after `update` updates, from the variant's schedule and warm-up."""
        self._used_schedule = True
        return self._method.compute_step_size(update)

    def cost(self, weights: Any, rows: Any = None) -> float:
        """Return the cost over `rows`, or over all rows."""
        weights, X, y = self._read_batch(weights, rows, is_gradient=False)
        flat_weights = self._model.from_solver_format(weights)
        losses = self._problem.loss.compute_losses(self._model.compute_scores(flat_weights, X), y)
        losses = self._weight_rows(losses[:, None], rows)
        return float(losses.mean(dtype=np.float64) + self.l2 * self._model.compute_penalty(flat_weights))

    def gradient(self, weights: Any, rows: Any = None) -> NDArray[Any]:
        """Return the gradient of the cost over `rows`, or over all rows, as a NumPy array in X's dtype."""
        weights, X, y = self._read_batch(weights, rows, is_gradient=True)
        layers, gradient, loss = (
            self.layers(weights),
            np.empty(self._weight_shape, y.dtype),
            self._problem.loss,
        )
        loss_gradients = self._model.compute_gradient(
            layers, X, lambda scores: self._weight_rows(loss.compute_residuals(scores, y), rows)
        )
        for (matrix, _), (matrix_gradient, bias_gradient), (matrix_output, bias_output) in zip(
            layers, loss_gradients, self.layers(gradient), strict=True
        ):
            np.add(matrix_gradient, self.l2 * matrix, out=matrix_output)
            bias_output[:] = bias_gradient
        return gradient

    def layers(self, weights: Any) -> list[tuple[Any, Any]]:
        """Return views of each (outputs, inputs) matrix and its biases, differentiable in PyTorch and JAX."""
        return [(weights[:, :-1], weights[:, -1])] if self._model.is_convex else self._model.layers(weights)

    @property
    def usage(self) -> TaskUsage:
        used_gradients = self._used_gradient or self.rows_read > self._cost_rows_read
        return TaskUsage(used_gradients, self._used_batches, self._used_schedule, self._used_sample_weight)

    def count_passes(self, update_count: int) -> float:
        """Return the passes over the data: from `rows_read`, but at least one batch per update."""
        epochs, remainder = divmod(update_count, self.updates_per_epoch)
        row_count = self._problem.row_count
        return max(epochs + int(self._batch_bounds[remainder]) / row_count, self.rows_read / row_count)

    def flatten_weights(self, weights: Any) -> gk.Weights:
        """Return a copy of a solver's weights or list of layers, as the model's flat vector."""
        weights = _convert_to_numpy(weights)
        if isinstance(weights, list) and weights and isinstance(weights[0], tuple):
            return self._model.flatten_layers(weights)
        return self._model.from_solver_format(weights)

    def _weight_rows(self, terms: NDArray[Any], rows: Any) -> Any:
        if (weights := self.sample_weight) is None:
            return terms
        return terms * (weights if rows is None else weights[_convert_to_numpy(rows)])[:, None]

    def _generate_row_orders(self) -> Iterator[RowIndices]:
        row_count = self._problem.row_count
        while True:
            if self._method.replacement:
                yield self.rng.integers(row_count, size=row_count, dtype=np.intp)
            else:
                yield self.rng.permutation(row_count) if self._method.shuffle else self._all_rows

    def _read_batch(
        self, weights: Any, rows: Any, is_gradient: bool
    ) -> tuple[NDArray[Any], Any, NDArray[Any]]:
        """Return `weights` in NumPy with X and y at `rows`, and add to `rows_read`.

        A gradient computes the scores anyway, so a cost at the same weights and rows is free.
        """
        X, y = self._problem.X, self._problem.y
        if getattr(weights, "shape", None) != self._weight_shape:
            weights = self._model.to_solver_format(self.flatten_weights(weights))
        weights = np.asarray(_convert_to_numpy(weights), y.dtype)
        if rows is self._all_rows:  # indexing with every row would copy the data
            rows = None
        if rows is not None:
            indices = _convert_to_numpy(rows)
            X, y = X[indices], y[indices]
        weight_bytes, (last_weight_bytes, last_rows, had_gradient) = weights.tobytes(), self._last_call
        is_same_input = rows is last_rows and weight_bytes == last_weight_bytes
        if not is_same_input or (is_gradient and had_gradient):
            self.rows_read += len(y)
            self._cost_rows_read += 0 if is_gradient else len(y)
        self._last_call = weight_bytes, rows, is_gradient or (is_same_input and had_gradient)
        self._used_gradient |= is_gradient
        return weights, X, y


class JitWarmupTask(Task):
    """A task that starts with one batch of each length, so that a few updates compile every shape."""

    def batches(self) -> Iterator[RowIndices]:
        sizes = np.unique(np.diff(self._batch_bounds))
        return itertools.chain((np.arange(size) for size in sizes[:-1]), super().batches())


def _convert_to_numpy(value: Any) -> Any:
    """Return `value` with its PyTorch tensors detached as arrays. NumPy reads JAX arrays directly."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, tuple):
        return tuple(map(_convert_to_numpy, value))
    if isinstance(value, list):
        return list(map(_convert_to_numpy, value))
    return value.detach().numpy() if hasattr(value, "detach") else value


def _create_read_only_view(array: Any) -> Any:
    """Return a view of an array or CSR matrix through which a solver cannot modify the shared data."""
    if isinstance(array, np.ndarray):
        view = array.view()
        view.flags.writeable = False
        return view
    matrix = copy.copy(array)
    for name in ("data", "indices", "indptr"):
        setattr(matrix, name, _create_read_only_view(getattr(array, name)))
    return matrix
