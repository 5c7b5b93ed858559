"""The optimum of a linear model, by L-BFGS in float64 on whitened features."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import gdkernels as gk
from gdbench.data.limits import require_memory
from gdbench.errors import InputError

MAX_ITERATIONS = 5_000
LBFGS_ARRAY_COUNT = 40
"""Arrays the size of the weights that L-BFGS allocates."""
EXTRA_PRECISION_SECONDS, EXTRA_PRECISION_TOLERANCE = 0.25, 1e-12
"""For this many estimated seconds, the search continues beyond the requested tolerance, towards this one."""
MAX_WHITENED_FEATURES = 2_500
"""With more features, the preconditioner is diagonal."""
MAX_GRAM_MULTIPLY_ADDS = 1e10
"""Beyond this, the Gram matrix comes from a sample of the rows."""
CHUNK_VALUE_COUNT = 2_000_000


def find_optimum(
    problem: gk.Problem,
    objective: gk.Objective,
    initial_weights: gk.Weights,
    tolerance: float,
    on_iteration: Callable[[], None],
    adds_precision: bool = True,
) -> gk.Weights:
    """Return the weights at which the last third of the iterations gained under `tolerance` of the total."""
    from scipy.optimize import minimize

    model = problem.model
    require_memory(LBFGS_ARRAY_COUNT * 8 * model.size, "Finding the optimum")
    preconditioner = _Preconditioner(problem, initial_weights)
    costs = [objective(initial_weights)[0]]
    extra_precision_iterations = EXTRA_PRECISION_SECONDS / (4 * gk.score_seconds(problem) + 2e-4)

    def convert_to_weights(whitened: Any) -> gk.Weights:
        offsets = preconditioner.unwhiten_weights(whitened.reshape(model.outputs, -1))
        return initial_weights + model.flatten_layers([(offsets[:, :-1], offsets[:, -1])])

    def evaluate_objective(whitened: Any) -> tuple[float, Any]:
        cost, gradient = objective(convert_to_weights(whitened))
        if not math.isfinite(cost):  # the line search needs a finite value to backtrack from
            return 1e10 * costs[0], np.zeros_like(whitened)
        return cost, preconditioner.whiten_gradient(np.column_stack(model.layers(gradient)[0])).ravel()

    def has_converged(fraction: float) -> bool:
        return len(costs) > 12 and costs[2 * len(costs) // 3] - costs[-1] <= fraction * (costs[0] - costs[-1])

    def check_convergence(intermediate_result: Any) -> None:
        on_iteration()
        costs.append(intermediate_result.fun)
        is_cheap = adds_precision and len(costs) < extra_precision_iterations
        if has_converged(min(tolerance, EXTRA_PRECISION_TOLERANCE) if is_cheap else tolerance):
            raise StopIteration

    # More BLAS threads would spin against the objective's threads, and on into the first timed run.
    with threadpool_limits(1, "blas"):
        options: Any = {"maxiter": MAX_ITERATIONS, "maxfun": 10 * MAX_ITERATIONS, "ftol": 0, "gtol": 1e-14}
        origin = np.zeros(model.size)
        solution = minimize(
            evaluate_objective,
            origin,
            jac=True,
            method="L-BFGS-B",
            callback=check_convergence,
            options=options,
        )
    if len(costs) > MAX_ITERATIONS and not has_converged(tolerance):
        raise InputError(
            f"L-BFGS did not converge in {MAX_ITERATIONS:,} iterations (l2={problem.l2:g}), so the "
            "optimality gap is undefined. Increase --l2, or reduce the features with --pca."
        )
    return convert_to_weights(solution.x)


class _Preconditioner:
    """A change of coordinates in which the Hessian is near the identity, however the features correlate."""

    def __init__(self, problem: gk.Problem, initial_weights: gk.Weights) -> None:
        X, (row_count, feature_count) = problem.X, problem.X.shape
        curvature = _estimate_loss_curvature(problem, initial_weights)
        mean_squares = np.r_[sum_column_squares(X) / row_count, 1]
        ridge = 1e-14 * curvature * np.maximum(mean_squares, mean_squares.mean())
        diagonal = np.r_[np.full(feature_count, problem.l2), 0] + ridge
        self._root: Any = 1 / np.sqrt(curvature * mean_squares + diagonal)
        if feature_count <= min(MAX_WHITENED_FEATURES, 10 * row_count):
            sample_size = max(10 * feature_count, MAX_GRAM_MULTIPLY_ADDS / feature_count**2)
            gram = _compute_gram_matrix(X[:: math.ceil(row_count / sample_size)])
            # A rare feature may be missing from the sample.
            diagonal += curvature * np.maximum(mean_squares - gram.diagonal(), 0)
            scaled = self._root[:, None] * (curvature * gram + np.diag(diagonal)) * self._root
            self._root = self._root[:, None] * _compute_inverse_root(scaled)

    def unwhiten_weights(self, whitened: Any) -> Any:
        return whitened @ self._root.T if self._root.ndim == 2 else whitened * self._root

    def whiten_gradient(self, gradient: Any) -> Any:
        return gradient @ self._root if self._root.ndim == 2 else gradient * self._root


def _estimate_loss_curvature(problem: gk.Problem, initial_weights: gk.Weights) -> float:
    """Return the loss's second derivative by a score. A classifier's is lower near the optimum."""
    y = np.asarray(problem.y[:1_000], np.float64)
    scores = np.tile(problem.model.layers(initial_weights)[0][1], (len(y), 1))
    perturbation = np.random.default_rng(0).choice([-1e-4, 1e-4], scores.shape)
    change = problem.loss.compute_residuals(scores + perturbation, y) - problem.loss.compute_residuals(
        scores, y
    )
    return max(float(np.mean(change / perturbation)), 1e-6) * (0.25 if problem.loss.is_classification else 1)


def sum_column_squares(X: Any) -> Any:
    if isinstance(X, np.ndarray):
        return np.einsum("ij,ij->j", X, X, dtype=np.float64)
    return np.bincount(X.indices, np.square(X.data, dtype=np.float64), X.shape[1])


def _compute_gram_matrix(X: Any) -> Any:
    """Return the mean product of each pair of features, with a constant 1 as the last feature."""
    row_count, feature_count = X.shape
    gram = np.zeros((feature_count + 1, feature_count + 1))
    chunk_rows = max(1, CHUNK_VALUE_COUNT // feature_count)
    for start in range(0, row_count, chunk_rows):
        chunk = X[start : start + chunk_rows]
        dense = np.ones((chunk.shape[0], feature_count + 1))
        dense[:, :-1] = chunk if isinstance(chunk, np.ndarray) else chunk.toarray()
        gram += dense.T @ dense
    return gram / row_count


def _compute_inverse_root(matrix: Any) -> Any:
    """Return R with RᵀMR = I, for M with a diagonal near 1. The ridge outweighs Cholesky's rounding."""
    from scipy.linalg import cholesky, solve_triangular

    identity = np.eye(len(matrix))
    return solve_triangular(cholesky(matrix + 1e-15 * len(matrix) * identity), identity)
