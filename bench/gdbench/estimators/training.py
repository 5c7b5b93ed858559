"""`fit`: one run of gradient descent on the caller's arrays."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

import gdkernels as gk
from gdbench.data.arrays import require_finite, validate_array, validate_matrix
from gdbench.data.dataset import Array
from gdbench.data.limits import require_memory
from gdbench.data.preprocessing import PreprocessingOptions
from gdbench.data.scaling import ScaleMode
from gdbench.errors import InputError
from gdbench.estimators import tuning
from gdbench.estimators.model import FittedModel, Layers
from gdbench.estimators.tuning import Standardizer
from gdbench.estimators.validation import FitArguments, encode_labels, get_column_names, validate_label_series
from gdbench.training.checkpoints import Checkpoint, CheckpointEvaluator, create_uniform_grid
from gdbench.training.loop import TrainingRun, TrialResult
from gdbench.training.runners import KernelRunner
from gdbench.training.stopping import ToleranceStopping

MAX_ATTEMPTS, BACKOFF_FACTOR = 8, 4
"""A searched step size is divided by `BACKOFF_FACTOR` until the run ends at or below its initial cost."""
MAX_NETWORK_COST_GROWTH, MAX_DEAD_WEIGHT_GROWTH = 1e4, 2
MIN_STALLED_EPOCHS, MIN_STALLED_UPDATES = 10, 200
MIN_IMPROVEMENT = 1e-3
"""Of the initial cost. A smaller improvement counts as a stall."""
FIRST_LAYER_SCALE = 0.25
"""Of He's initialization. Random features of the full size add noise that a small table cannot remove."""
MAX_ADAPTIVE_STEP_SIZE = 2**-8  # under early stopping
MAX_RELATIVE_GAP = 0.05
"""Of the constant model's cost. A default linear fit that ends further above the optimum warns."""


def fit(
    X: Any,
    y: Any,
    loss: str | None = None,
    batch_size: int | Literal["full"] | None = 500,
    step: float | None = None,
    epochs: int | None = None,
    *,
    hidden: Sequence[int] = (),
    start: Layers | Literal["constant"] | None = None,
    l2: float = 0.0,
    intercept: bool = True,
    rule: str | Callable[..., Any] | None = None,
    options: Mapping[str, float] | None = None,
    momentum: float | None = None,
    decay: float | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    ema: float | None = None,
    schedule: str | None = None,
    horizon: float | None = None,
    warmup: float = 0.0,
    average: bool = False,
    shuffle: bool = True,
    replacement: bool = False,
    seed: int = 0,
    tol: float | None = None,
    threads: int | None = None,
    trace: bool | Literal["weights"] = True,
    trace_every: int | None = None,
    scale: ScaleMode | None = None,
    pca: int | None = None,
    standardise_label: bool | None = None,
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
    early_stopping: bool | None = None,
    validation_fraction: float = 0.1,
    sample_weight: Any = None,
) -> FittedModel:
    """Minimize the mean loss plus `l2 / 2 · ‖matrices‖²`, and return the fitted model.

    The model is linear, or a network with the layer widths in `hidden`.
    X is an array, a DataFrame or a sparse matrix; float32 is kept and other dtypes become float64.
    `loss` defaults to softmax, and must be set for regression. `batch_size=None` is full batch.
    `step` is the step size (learning rate), for 10 `epochs` by default. If it is None, short trials select it
    on standardized data. `scale`, `pca` and `standardise_label` preprocess as `compare` does.
    Either way, the returned weights apply to the original X and y.
    `early_stopping` returns the best weights on `validation_fraction` of the rows. It is the default for a
    network without `step` and `epochs`. `sample_weight` and `class_weight` weight the mean loss.
    `horizon` and `warmup` are in epochs. `tol` stops when an epoch changes the cost by less than it.
    The trace has one row per epoch, or per `trace_every` updates; `trace="weights"` also records `path`.
    """
    arguments = FitArguments.from_keywords(locals())
    loss_function, original_X, X = arguments.get_loss(), X, validate_matrix(X)
    row_count, feature_count = X.shape
    if not row_count or not feature_count:
        raise InputError(f"X has no {'features' if row_count else 'rows'}.")
    with _translate_value_errors():
        labels, classes = encode_labels(y, X, loss_function, is_default_loss=loss is None)
        validate_label_series(original_X, y)
        output_count = loss_function.count_outputs(0 if classes is None else len(classes))
        model = gk.Model(feature_count, output_count, arguments.hidden, arguments.intercept)
        if step is None or any([arguments.hidden, scale, pca, early_stopping, sample_weight is not None]):
            require_finite(X, "X")  # otherwise, the initial cost reveals NaN without a scan
        row_weights = arguments.compute_row_weights(sample_weight, labels, classes)
        standardizer, problem, validation = _create_problems(X, labels, row_weights, model, arguments)
        if reason := gk.get_unsupported_reason(problem, arguments.create_method(problem)[0]):
            raise InputError(reason)
        initial_weights = _create_initial_weights(start, problem, model, standardizer, arguments)
        cost_scale = standardizer.label_scale * standardizer.label_scale
        tolerance = arguments.tol and arguments.tol / cost_scale
        with gk.claim_threads(arguments.threads) as thread_count:
            arguments = arguments.model_copy(update={"tol": tolerance, "threads": thread_count})
            result, step_size = _train_model(problem, validation, initial_weights, arguments)

    def restore_units(weights: Any) -> Any:
        return None if weights is None else standardizer.unscale_weights(problem.model, weights, X.dtype)

    checkpoints = [
        checkpoint._replace(
            train_cost=checkpoint.train_cost * cost_scale,
            validation_cost=checkpoint.validation_cost * cost_scale,
            train_error=checkpoint.train_error * standardizer.label_scale,
            weights=restore_units(checkpoint.weights),
        )
        for checkpoint in result.checkpoints
    ]
    weights = restore_units(result.weights)
    if result.weights is initial_weights and start is None and step is None and model.intercept:
        # No epoch improved on the constant model, which may now use the validation rows too.
        weights[-output_count:] = loss_function.fit_constant(labels, output_count, row_weights)
    if result.status == "diverged":
        message = (
            f"The fit diverged: its cost went from {checkpoints[0].train_cost:.3g} "
            f"to {checkpoints[-1].train_cost:.3g}. Use a step size below {step_size:g}"
        )
        warnings.warn(message + (", or step=None." if step else "."), RuntimeWarning, stacklevel=2)
    return FittedModel(
        loss=loss_function.name,
        status=result.status,
        updates=checkpoints[-1].update,
        seconds=checkpoints[-1].seconds,
        step=step_size,
        standardised=bool(pca or (scale != "none" if scale else step is None)),
        classes=classes,
        feature_names=get_column_names(original_X),
        checkpoints=checkpoints,
        _model=model,
        _weights=weights,
    )


def _create_problems(
    X: Any, y: Array, row_weights: Array, model: gk.Model, arguments: FitArguments
) -> tuple[Standardizer, gk.Problem, gk.Problem | None]:
    """Return the standardizer, and the standardized problems of the training and the validation rows."""
    loss, has_step = arguments.get_loss(), arguments.step is not None
    if not (is_used := row_weights > 0).all():
        X, y, row_weights = X[is_used], y[is_used], row_weights[is_used]
    is_held_out = arguments.select_validation_rows(y if loss.is_classification else np.zeros(len(y)))
    training_rows = ~is_held_out if is_held_out.any() else slice(None)

    standardizer = Standardizer(np.zeros(()), np.ones(()))
    if arguments.scale or arguments.pca:
        options = PreprocessingOptions(arguments.scale or "standard", arguments.pca, False, X.dtype.name)
        standardizer, X = tuning.preprocess_features(X, options)
    elif not has_step:
        standardizer, X = tuning.standardize_features(X, row_weights, model, arguments.l2)
    scales_label = not has_step if arguments.standardise_label is None else arguments.standardise_label
    if scales_label and loss.scales_label:
        standardizer = standardizer.fit_label(y[training_rows], row_weights[training_rows], model.intercept)
        y = (y - standardizer.label_mean) / standardizer.label_scale

    def create_problem(rows: Any) -> gk.Problem:
        weights = row_weights[rows] if np.ptp(row_weights) else None
        features = X if isinstance(rows, slice) else X[rows]
        return gk.Problem(features, y[rows], loss, replace(model, features=X.shape[1]), arguments.l2, weights)

    validation = create_problem(is_held_out) if is_held_out.any() else None
    return standardizer, create_problem(training_rows), validation


def _create_initial_weights(
    start: Any, problem: gk.Problem, model: gk.Model, standardizer: Standardizer, arguments: FitArguments
) -> gk.Weights:
    """Return the flat weights of `problem` for the `start` keyword, which holds layers of `model`."""
    if start is None:
        weights = problem.model.initialize_weights(np.zeros(model.outputs), arguments.seed)
        if arguments.step is None:  # start exactly at the constant model
            layers = problem.model.layers(weights)
            layers[0][0][:] *= FIRST_LAYER_SCALE
            layers[-1][0][:], layers[-1][1][:] = 0, _fit_constant_scores(problem)
        return weights
    if isinstance(start, str) and start == "constant":
        if not model.intercept:
            raise InputError('start="constant" requires intercept=True.')
        return problem.model.initialize_weights(_fit_constant_scores(problem), arguments.seed)
    try:
        pairs = [(matrix, bias) for matrix, bias in start]
    except (TypeError, ValueError):
        raise InputError('start must be "constant", or a list of (W, b) like a model\'s `layers`.') from None
    layers = [(validate_array(matrix, "start"), validate_array(bias, "start")) for matrix, bias in pairs]
    try:
        weights = model.flatten_layers(layers)
    except ValueError as error:
        raise InputError(f"start does not match the model. {error}") from None
    if not np.isfinite(weights).all():
        raise InputError("start contains NaN or infinity.")
    if not model.intercept and any(bias.any() for _, bias in layers):
        raise InputError("With intercept=False, the biases in start must be zero.")
    return standardizer.scale_weights(problem.model, model.layers(weights))


def _fit_constant_scores(problem: gk.Problem) -> Array:
    scores = problem.loss.fit_constant(problem.y, problem.output_count, problem.sample_weight)
    return scores if problem.model.intercept else np.zeros_like(scores)


@dataclass
class _EarlyStopping:
    """Keep the weights with the best validation score, and stop once that has stalled."""

    period: int
    tolerance: float | None
    validation_row_count: int
    best_weights: gk.Weights | None = None

    def __call__(self, run: TrainingRun) -> tuple[int, int | None]:
        initial = best = improved = previous = run.read_checkpoint(0)
        self.best_weights = run.get_weights(0)
        for index in range(1, len(run.checkpoint_updates)):
            checkpoint = run.read_checkpoint(index)
            if index % self.period:
                continue
            has_descended = checkpoint.train_cost < (1 - MIN_IMPROVEMENT) * initial.train_cost
            if has_descended and self._score(checkpoint) < self._score(best):
                best, self.best_weights = checkpoint, run.get_weights(index)
            if self._score(improved) - self._score(best) > MIN_IMPROVEMENT * initial.validation_cost:
                improved = best
            min_updates = max(MIN_STALLED_UPDATES, MIN_STALLED_EPOCHS * run.checkpoint_updates[self.period])
            has_stalled = checkpoint.update - improved.update >= max(min_updates, improved.update / 2)
            if has_stalled or abs(checkpoint.train_cost - previous.train_cost) < (self.tolerance or 0):
                return index, index
            previous = checkpoint
        return index, None

    def _score(self, checkpoint: Checkpoint) -> float:
        """Return the validation cost, plus a share of the training cost that decides within its noise."""
        return checkpoint.validation_cost + checkpoint.train_cost / math.sqrt(self.validation_row_count)


def _train_model(
    problem: gk.Problem, validation: gk.Problem | None, initial_weights: gk.Weights, arguments: FitArguments
) -> tuple[TrialResult, float]:
    """Return the result of the run and its step size, which is searched for if `arguments` sets none."""
    (method, update_count), thread_count = arguments.create_method(problem), arguments.threads or 1
    per_epoch = math.ceil(problem.row_count / method.batch_size)
    interval, period = arguments.compute_checkpoint_intervals(per_epoch, update_count, bool(validation))
    keeps_weights = arguments.trace == "weights"
    if keeps_weights:
        require_memory(2 * initial_weights.nbytes * (update_count // interval), 'trace="weights"')
    descent = gk.Descent(problem, method, initial_weights, arguments.seed, thread_count)
    cost_evaluator = gk.Evaluator(problem, thread_count)
    held_out_evaluator = gk.Evaluator(validation, thread_count) if validation else None
    evaluator = CheckpointEvaluator(cost_evaluator, None, held_out_evaluator, keeps_weights=keeps_weights)
    grid = create_uniform_grid(update_count, interval)

    def run_descent() -> TrialResult:
        run = TrainingRun(KernelRunner(descent), grid, initial_weights, evaluator, allows_lookback=False)
        early_stopping = validation and _EarlyStopping(period, arguments.tol, validation.row_count)
        result = run.run_until_stopped(early_stopping or ToleranceStopping(arguments.tol, period, evaluator))
        if not math.isfinite(result.checkpoints[0].train_cost):
            require_finite(problem.X, "X")
            raise InputError(f"y or start is too large for {problem.precision}: the initial cost overflows.")
        if result.status == "diverged" or _has_network_exploded(problem, initial_weights, result):
            return replace(result, status="diverged")
        return replace(result, weights=early_stopping.best_weights) if early_stopping else result

    if arguments.step is not None:
        return run_descent(), arguments.step
    constant_weights = problem.model.create_constant_weights(_fit_constant_scores(problem))
    constant_cost = float(cost_evaluator(constant_weights[None]).cost[0])
    searched_step_size = tuning.search_step_size(descent, cost_evaluator, method, update_count, constant_cost)
    if validation and not method.rule.initial_step_size:
        # The step size that fits fastest passes the validation minimum between two epochs.
        max_step_size = MAX_ADAPTIVE_STEP_SIZE if method.rule.is_adaptive else searched_step_size / 2
        searched_step_size = min(searched_step_size, max_step_size)
    if arguments.is_automatic and arguments.schedule is None:
        method = replace(method, schedule="cosine")  # removes the gradient noise at the end
    for attempt in range(MAX_ATTEMPTS):
        step_size = searched_step_size / BACKOFF_FACTOR**attempt
        descent.reset_state(method=replace(method, step=step_size))
        result = run_descent()
        has_descended = result.checkpoints[-1].train_cost <= result.checkpoints[0].train_cost
        if has_descended and result.status != "diverged":
            break
    if arguments.is_automatic and result.status == "budget" and not (validation or problem.model.hidden):
        gap = tuning.estimate_cost_gap(problem, np.asarray(result.weights), thread_count)
        if gap > MAX_RELATIVE_GAP * constant_cost > 0:
            from sklearn.exceptions import ConvergenceWarning

            advice = 'scale="standard", since l2 prevents scaling' if problem.l2 else "more epochs"
            message = f"The fit ended far from the optimum after {update_count:,} updates. Set {advice}."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return result, step_size


def _has_network_exploded(problem: gk.Problem, initial_weights: gk.Weights, result: TrialResult) -> bool:
    """Return whether a network blew up on the way. Its cost is low again once its units have died."""
    model, weights = problem.model, np.asarray(result.weights)
    if model.is_convex or abs(weights).max() <= MAX_DEAD_WEIGHT_GROWTH * abs(initial_weights).max():
        return False
    costs = [checkpoint.train_cost for checkpoint in result.checkpoints]
    sample = problem.X[:: math.ceil(problem.row_count / 1_000)]
    with np.errstate(over="ignore", invalid="ignore"):
        is_dead = not np.ptp(model.compute_scores(weights, sample), axis=0).any()
    # The output is also constant if the rows are equal.
    return max(costs) > MAX_NETWORK_COST_GROWTH * costs[0] or (
        is_dead and (sample[1:] != sample[:-1]).sum() > 0
    )


@contextmanager
def _translate_value_errors() -> Iterator[None]:
    """Turn the `ValueError` with which NumPy and gdkernels reject input into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(str(error)) from error
