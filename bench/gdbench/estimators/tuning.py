"""What `fit` does without a `step`: standardize the data, search for a step size, and test convergence."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from scipy.sparse import csr_array

import gdkernels as gk
from gdbench.data.dataset import Array, is_sparse
from gdbench.data.limits import require_memory
from gdbench.data.preprocessing import PreprocessingOptions, fit_preprocessor
from gdbench.estimators.model import Layers

MIN_TRIAL_UPDATES, MIN_TRIAL_ROWS, FULL_BATCH_TRIAL_UPDATES = 40, 30_000, 60
"""The length of a trial, unless the full run is shorter."""
COST_FLOOR_FRACTION = 0.03
"""Of the best constant model's cost. On separable classes, larger step sizes only inflate the weights."""
MAX_DOUBLINGS = 120
ADAPTIVE_INITIAL_STEP_SIZE = 2**-7
SAMPLE_VALUE_COUNT, MIN_SAMPLE_ROWS = 1_000_000, 5_000
MAX_STANDARDIZED_VALUE = 8
"""A feature's scale is raised until no value exceeds this, so that a rare value does not become huge."""
MAX_SPARSE_DENSITY = 0.1
MAX_WHITENED_FEATURES = 500
MAX_CHECK_EVALUATIONS = 6


@dataclass(frozen=True)
class Standardizer:
    """Training sees `((X - offset) * factor) @ components - shift` and `(y - label_mean) / label_scale`."""

    offset: Array
    factor: Array
    components: Array | None = None
    shift: Array | float = 0.0
    label_mean: float = 0.0
    label_scale: float = 1.0

    def fit_label(self, y: Array, sample_weight: Array, has_intercept: bool) -> "Standardizer":
        y = y.astype(np.float64)
        mean = float(np.clip(np.average(y, weights=sample_weight), y.min(), y.max())) if has_intercept else 0
        extent = float(abs(y - mean).max()) or 1.0  # prevents overflow of the squares
        deviation = extent * math.sqrt(np.average(((y - mean) / extent) ** 2, weights=sample_weight))
        return replace(self, label_mean=mean, label_scale=deviation or 1.0)

    def scale_weights(self, model: gk.Model, layers: Layers) -> gk.Weights:
        """Return the flat weights of `model`, which takes standardized data, that predict as `layers` do."""
        *layers, (matrix, bias) = layers
        layers.append((matrix / self.label_scale, (bias - self.label_mean) / self.label_scale))
        matrix, bias = layers[0]
        bias = bias + (matrix * self.offset).sum(1)
        matrix = matrix / np.where(self.factor, self.factor, np.inf)
        if self.components is not None:
            matrix = matrix @ np.linalg.pinv(self.components).T
        return model.flatten_layers([(matrix, bias + (matrix * self.shift).sum(1)), *layers[1:]])

    @np.errstate(over="ignore", invalid="ignore")  # the run may have diverged
    def unscale_weights(self, model: gk.Model, weights: gk.Weights, dtype: Any) -> Array:
        """Return the flat weights that give the same predictions in the original units."""
        (matrix, bias), *other_layers = model.layers(weights)
        bias = bias - (matrix * self.shift).sum(1)
        matrix = (matrix if self.components is None else matrix @ self.components.T) * self.factor
        *layers, (matrix, bias) = (matrix, bias - (matrix * self.offset).sum(1)), *other_layers
        last_layer = matrix * self.label_scale, bias * self.label_scale + self.label_mean
        matrices, biases = zip(*layers, last_layer, strict=True)
        return np.concatenate([*matrices, *biases], axis=None, dtype=dtype)


def preprocess_features(X: Any, options: PreprocessingOptions) -> tuple[Standardizer, Any]:
    """Return the preprocessing of `compare`, fitted on X, and the features that it gives."""
    if options.scale == "pixels" and X.max() <= 1:  # a Preparer has already divided them
        options = replace(options, scale="none")
    rows = np.arange(X.shape[0])
    preprocessor, _ = fit_preprocessor(X, rows, "X", options, {}, ())
    standardizer = Standardizer(preprocessor.scaler.offset, preprocessor.scaler.scale)
    if projection := preprocessor.projection:
        standardizer = replace(standardizer, components=projection.components, shift=projection.offset)
    return standardizer, preprocessor.transform(X, rows, "X")


def standardize_features(
    X: Any, sample_weight: Array, model: gk.Model, l2: float
) -> tuple[Standardizer, Any]:
    """Return a standardizer and well-conditioned features, neither of which depends on how X is stored.

    A linear model keeps its optimum: its features are also decorrelated, but with `l2` only centered.
    """
    (row_count, feature_count), nonzero_count = X.shape, np.count_nonzero(X.data if is_sparse(X) else X)
    is_dense = row_count * feature_count <= max(SAMPLE_VALUE_COUNT, nonzero_count / MAX_SPARSE_DENSITY)
    stored_count = row_count * feature_count if is_dense else nonzero_count
    require_memory((2 if is_dense else 6) * stored_count * X.dtype.itemsize, "Standardizing X (step=None)")
    X = _convert_to_array(X) if is_dense else csr_array(X, copy=True)
    sample_size = min(row_count, max(MIN_SAMPLE_ROWS, SAMPLE_VALUE_COUNT * row_count // max(stored_count, 1)))
    rows = np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False))
    sample, row_weights = X[rows], sample_weight[rows] / sample_weight[rows].sum()

    low, high = (_convert_to_array(bound).ravel() for bound in (X.min(axis=0), X.max(axis=0)))
    # Centering a sparse column would fill in its zeros.
    is_centered = model.intercept and (is_dense or row_weights @ (sample != 0) > 0.5)
    offset = np.where(is_centered, np.clip(row_weights @ sample, low, high), 0).astype(X.dtype)
    if l2 and model.is_convex:
        factor = np.ones(feature_count)
        return Standardizer(offset, factor), _scale_columns(X, offset, factor)
    extent = np.maximum(high - offset, offset - low).astype(np.float64)
    extent[extent <= 2 * np.spacing(abs(offset))] = np.inf  # constant, up to rounding error
    sample = _scale_columns(sample.astype(np.float64), offset, 1 / extent)
    deviation = np.maximum(np.sqrt(row_weights @ sample**2), 1 / MAX_STANDARDIZED_VALUE)
    standardizer = Standardizer(offset, 1 / extent / deviation)
    X = _scale_columns(X, offset, standardizer.factor)
    if not (model.is_convex and is_dense and feature_count <= MAX_WHITENED_FEATURES):
        return standardizer, X
    sample = sample / deviation * np.sqrt(row_weights)[:, None]
    variances, axes = np.linalg.eigh(sample.T @ sample)
    is_significant = variances > max(1e-12, np.finfo(X.dtype).eps / 100) * variances[-1]
    components = axes / np.sqrt(np.where(is_significant, variances, 1)) @ axes.T
    return replace(standardizer, components=components), X @ components.astype(X.dtype)


def _scale_columns(X: Any, offset: Array, factor: Array) -> Any:
    if is_sparse(X):
        offsets = csr_array(np.ones((X.shape[0], 1), X.dtype)) @ csr_array(offset[None])
        return (X - offsets).multiply(factor.astype(X.dtype)).tocsr()
    X = X - offset
    return np.multiply(X, factor.astype(X.dtype), out=X)


def _convert_to_array(X: Any) -> Any:
    return X.toarray() if is_sparse(X) else X


def search_step_size(
    descent: gk.Descent, evaluator: gk.Evaluator, method: gk.Method, update_count: int, constant_cost: float
) -> float:
    """Return the best step size in short trials of `method`, times a safety factor for the full run.

    Trials suit any loss and rule. The caller must reset `descent` afterwards.
    """
    problem = descent.problem
    is_full_batch = method.batch_size >= problem.row_count
    trial_updates = FULL_BATCH_TRIAL_UPDATES if is_full_batch else MIN_TRIAL_ROWS // method.batch_size
    trial_updates = min(update_count, max(MIN_TRIAL_UPDATES, trial_updates))
    fraction = trial_updates / update_count
    trial_method = replace(method, horizon=method.horizon * fraction, warmup=method.warmup * fraction)
    # Two checkpoints, because one may sample an oscillating or noisy cost at a minimum.
    checkpoint_updates = np.array([math.ceil(trial_updates * 0.75), trial_updates])
    cost_floor = COST_FLOOR_FRACTION * constant_cost if problem.loss.is_classification else 0.0
    initial_step_size = method.rule.initial_step_size or ADAPTIVE_INITIAL_STEP_SIZE
    if not method.rule.is_adaptive:  # the inverse curvature, whose unit is that of the cost
        row_weights = problem.sample_weight if is_full_batch else None
        sample = problem.X if is_full_batch else problem.X[:: math.ceil(problem.row_count / 100)]
        squared_norm = np.average((sample.astype(np.float64) ** 2).sum(axis=1), weights=row_weights)
        initial_step_size = 1 / ((constant_cost or 1) * math.sqrt(squared_norm + 1) + problem.l2)

    @cache
    def compute_cost(exponent: int) -> float:
        descent.reset_state(method=replace(trial_method, step=initial_step_size * 2.0**exponent))
        costs = evaluator(descent.snapshots(checkpoint_updates)).cost
        return max(float(costs.max()), cost_floor) if np.isfinite(costs).all() else math.inf

    exponent = 0
    # Far below the best step size the cost is constant, and far above it the cost is infinite.
    while exponent < MAX_DOUBLINGS and cost_floor < compute_cost(exponent) < math.inf:
        if compute_cost(exponent + 2) > compute_cost(exponent):
            break
        exponent += 2
    if compute_cost(exponent) >= compute_cost(0):  # no larger step size reduces the cost
        exponent = 0
    while exponent > -MAX_DOUBLINGS:
        if compute_cost(exponent) < math.inf and compute_cost(exponent - 2) >= compute_cost(exponent):
            break
        exponent -= 2
    exponent = min((exponent, exponent - 1, exponent + 1), key=compute_cost)
    # A longer run can afford a smaller step size, which leaves less gradient noise. Full batch has none.
    safety_factor = 1.0 if is_full_batch else max(fraction**0.25, 0.25)
    if not problem.model.is_convex and not method.rule.is_adaptive:
        safety_factor = math.sqrt(safety_factor)  # a network's gradients shrink as it fits the data
    return float(initial_step_size * 2.0**exponent * safety_factor)


def estimate_cost_gap(problem: gk.Problem, weights: gk.Weights, thread_count: int) -> float:
    """Return a lower bound on a linear model's cost above the optimum: the gain of a few L-BFGS steps."""
    from scipy.optimize import minimize

    objective, costs = gk.Objective(problem, thread_count), []
    sample = problem.X[:: math.ceil(problem.row_count / MIN_SAMPLE_ROWS)].astype(np.float64)
    curvatures = (sample**2).mean(axis=0) + problem.l2 + 1e-12
    scale = np.r_[np.tile(curvatures**-0.5, problem.output_count), np.ones(problem.output_count)]

    def evaluate_objective(offsets: Array) -> tuple[float, Array]:
        cost, gradient = objective(weights + scale * offsets)
        costs.append(cost)
        return cost, scale * gradient

    options: Any = {"maxfun": MAX_CHECK_EVALUATIONS, "maxcor": 3}
    minimize(evaluate_objective, np.zeros_like(weights), jac=True, method="L-BFGS-B", options=options)
    return float(costs[0] - np.nanmin(costs))
