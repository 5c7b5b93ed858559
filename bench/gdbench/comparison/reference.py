"""The two ends of the optimality gap: the best constant model, and the optimum or a network's reference."""

import math
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from scipy.special import fdtrc

import gdkernels as gk
from gdbench.comparison.optimum import find_optimum, sum_column_squares
from gdbench.config import Study
from gdbench.config.study import IN_MEMORY_SOURCE
from gdbench.errors import InputError
from gdbench.execution.context import POLL_SECONDS, ExecutionContext
from gdbench.execution.environment import compute_code_digest
from gdbench.execution.procedure import TrialScheduler
from gdbench.execution.trials import RestartStudy
from gdbench.progress import ProgressListener
from gdbench.storage.journal import Reference, ReferenceRecord, compute_digest, encode_array
from gdbench.training.checkpoints import create_geometric_grid
from gdbench.training.runners import KernelRunner
from gdbench.training.timing import Timer
from gdkernels.cache import Cache

REFERENCE_CACHE = Cache[ReferenceRecord]("references", max_bytes=500_000_000)

ADAM_STEP_SIZES, ADAM_BATCH_SIZE, ADAM_PASSES, ADAM_MIN_UPDATES = (1e-3, 3e-3, 1e-2), 100, 100, 2_000
REFERENCE_SEED = -1_000
"""Distinct from the seeds of runs and of tuning."""
NETWORK_STEP_FRACTION = 0.1
"""A network's weights move far, but in steps that are a small fraction of that distance."""
DEFAULT_ADAPTIVE_STEP, MIN_VALIDATION_COST, HESSIAN_PROBE_COUNT = 0.01, 1e-3, 5
MIN_COST_REDUCTION = 0.01
"""The fraction of the initial cost that informative features remove."""
SIGNIFICANCE_LEVEL = 0.005
"""The probability that each F test takes pure noise for a signal."""
MIN_TESTED_ROWS, MAX_TESTED_ROWS = 40, 100_000
"""Fewer rows are no evidence against a signal. The maximum detects any that removes MIN_COST_REDUCTION."""


class OptimumInvalidated(RestartStudy):
    """A run found weights, `args[0]`, that cost less than the optimum by more than its tolerance."""


def get_optimum_tolerance(study: Study) -> float:
    """Return the gap to which the optimum is solved, at least."""
    return 0.01 * study.training_gap


def compute_reference_key(context: ExecutionContext) -> str:
    study, dataset = context.study, context.dataset
    settings = (
        dataset.digest,
        dataset.loss,
        study.class_weight,
        study.hidden,
        study.l2,
        get_optimum_tolerance(study),
    )
    target = study.metric == "time-to-target", study.uses_validation_gap, dataset.label_scale
    return compute_digest("reference", *settings, target, compute_code_digest())


def find_reference(
    context: ExecutionContext, listener: ProgressListener, better_weights: gk.Weights | None = None
) -> ReferenceRecord:
    """Return the reference, from the cache unless `better_weights` refute it. Arrays are never cached."""
    key, is_cacheable = compute_reference_key(context), context.study.data.source != IN_MEMORY_SOURCE
    if is_cacheable and better_weights is None and (cached := REFERENCE_CACHE.load(key)):
        return cached
    with Timer() as timer:
        reference, weights = _compute_reference(context, listener, better_weights)
    record = ReferenceRecord(
        key=key, reference=reference, weights=encode_array(weights), seconds=timer.seconds
    )
    if is_cacheable:
        REFERENCE_CACHE.store(key, record)
    return record


def load_reference(scheduler: TrialScheduler, better_weights: gk.Weights | None = None) -> Reference:
    """Return the current split's reference, through the journal, and add its baselines to the metadata."""
    record = scheduler.journal.get_succeeded_record(compute_reference_key(scheduler.context), ReferenceRecord)
    if record is None or better_weights is not None:
        record = find_reference(scheduler.context, scheduler.listener, better_weights)
        scheduler.journal.append_record(record)
    scheduler.reference_record = scheduler.reference_record or record
    for name, scores in record.reference.baselines.items():
        for column, score in scores.items():
            scheduler.meta.baselines.setdefault(name, {}).setdefault(column, []).append(score)
    return record.reference


def _compute_reference(
    context: ExecutionContext, listener: ProgressListener, better_weights: gk.Weights | None
) -> tuple[Reference, gk.Weights]:
    problem, model, study = context.problem, context.model, context.study
    best_weights = initial_weights = context.create_initial_weights(REFERENCE_SEED)
    constant_weights, validation_costs = model.create_constant_weights(context.constant_scores), None
    if has_target := study.metric == "time-to-target":
        listener.start_phase("Finding the optimum" if model.is_convex else "Training the reference")
    baselines = {"constant model": _score_test_rows(context, constant_weights)}
    linear = context
    if not model.is_convex:
        linear = ExecutionContext(
            study.model_copy(update={"hidden": ()}), context.dataset, True, context.thread_pool
        )
    is_required = has_target and model.is_convex
    with nullcontext() if is_required else suppress(InputError):  # a baseline may be omitted
        start = linear.create_initial_weights(REFERENCE_SEED) if better_weights is None else better_weights
        objective = gk.Objective(linear.problem, context.thread_pool.thread_count * study.threads)
        tolerance = get_optimum_tolerance(study)
        optimum = find_optimum(
            linear.problem, objective, start, tolerance, listener.advance_progress, is_required
        )
        baselines["linear optimum"] = _score_test_rows(linear, optimum)
        best_weights = optimum if model.is_convex else best_weights
    if study.uses_validation_gap:
        validation = context.tuning_evaluator.validation
        assert validation is not None
        best_cost, best_weights = _train_reference(context, initial_weights, validation)
        validation_costs = (
            float(validation(constant_weights[None]).cost[0]),
            max(best_cost, MIN_VALIDATION_COST),
        )
        is_useful = validation_costs[1] < (1 - MIN_COST_REDUCTION) * validation_costs[0]
        if not is_useful:
            validation_costs = None
    if has_target and not model.is_convex and validation_costs is None:
        _, best_weights = _train_reference(context, initial_weights, None)
    objective = gk.Objective(problem, context.thread_pool.thread_count * study.threads)
    start_cost, (cost, gradient) = objective(constant_weights)[0], objective(best_weights)
    curvature, row_curvature = _estimate_curvatures(problem, objective, initial_weights)
    distance = float(np.sqrt(np.square(best_weights - initial_weights).mean()))
    informative = start_cost - cost > MIN_COST_REDUCTION * start_cost and _has_signal(context, best_weights)
    if study.uses_validation_gap and validation_costs is None:
        # Too few validation rows are no evidence against a signal, so the training cost is the target.
        informative &= len(context.dataset.y) < 4 * MIN_TESTED_ROWS
    reference = Reference(
        start_cost=start_cost,
        cost=cost,
        gradient_norm=float(np.linalg.norm(gradient)),
        test_error=_score_test_rows(context, best_weights)["test_error"],
        informative=informative or not has_target,
        curvature=curvature,
        row_curvature=row_curvature,
        adaptive_step_scale=distance * (1 if model.is_convex else NETWORK_STEP_FRACTION)
        or DEFAULT_ADAPTIVE_STEP,
        validation_costs=validation_costs,
        baselines=baselines,
    )
    return reference, best_weights


def _score_test_rows(context: ExecutionContext, weights: gk.Weights) -> dict[str, float]:
    dataset, evaluate = context.dataset, context.evaluator.test
    assert evaluate is not None
    evaluation = evaluate(weights[None])
    scores = {
        "test_cost": float(evaluation.loss[0]),
        "test_error": float(evaluation.error[0]) * dataset.label_scale,
    }
    if len(dataset.classes) == 2:
        scores["test_auc"] = context.compute_auc(weights, dataset.X_test, dataset.y_test)
    return scores


def _train_reference(
    context: ExecutionContext, initial_weights: gk.Weights, validation: gk.Evaluator | None
) -> tuple[float, gk.Weights]:
    """Return Adam's lowest cost and its weights: at any checkpoint on `validation`, or else at the end."""
    per_epoch = math.ceil(context.problem.row_count / ADAM_BATCH_SIZE)
    horizon, evaluate = (
        max(ADAM_PASSES * per_epoch, ADAM_MIN_UPDATES),
        validation or context.evaluator.training,
    )

    def train_adam(step_size: float) -> tuple[float, gk.Weights]:
        method = gk.Method(ADAM_BATCH_SIZE, step_size, gk.RULES["adam"], schedule="cosine", horizon=horizon)
        descent = gk.Descent(context.problem, method, initial_weights, 0, context.study.threads)
        poll_interval = math.ceil(POLL_SECONDS / gk.update_seconds(context.problem, method))
        runner, best = (
            KernelRunner(descent, poll_interval, context.thread_pool.poll),
            (math.inf, initial_weights),
        )
        last_update = 10 * per_epoch
        for update in create_geometric_grid(horizon)[:0:-2][::-1] if validation else [horizon]:
            weights = runner.take_snapshots([update]).weights
            if evaluate and (cost := float(evaluate(weights).cost[0])) < best[0]:
                best, last_update = (cost, weights[0]), max(last_update, 3 * update)
            if update > last_update:  # it overfits
                break
        return best

    return min(
        context.thread_pool.map(train_adam, ADAM_STEP_SIZES, seconds=math.inf), key=lambda pair: pair[0]
    )


def _estimate_curvatures(
    problem: gk.Problem, objective: gk.Objective, weights: gk.Weights
) -> tuple[float, float]:
    """Estimate the Hessian's largest eigenvalue, for the full cost and for one row's loss."""
    rng = np.random.default_rng(0)
    _, gradient = objective(weights)

    def multiply_hessian(vector: gk.Weights) -> gk.Weights:
        epsilon = 1e-6 / np.linalg.norm(vector)
        return np.asarray((objective(weights + epsilon * vector)[1] - gradient) / epsilon)

    vector = rng.standard_normal(weights.shape)
    for _ in range(HESSIAN_PROBE_COUNT):  # power iteration
        vector = multiply_hessian(vector / np.linalg.norm(vector))
    # A row's Hessian has about rank one for each output, so Hutchinson's trace estimate gives its size.
    probes = (rng.choice([-1.0, 1.0], weights.shape) for _ in range(HESSIAN_PROBE_COUNT))
    trace = np.mean(
        [v @ multiply_hessian(v) - 2 * problem.l2 * problem.model.compute_penalty(v) for v in probes]
    )
    return float(np.linalg.norm(vector)), max(float(trace) / problem.model.outputs, 0.0)


def _has_signal(context: ExecutionContext, weights: gk.Weights) -> bool:
    """Return False only if there are enough rows to test, and no F test finds a signal."""
    model, dataset = context.model, context.dataset
    stride = -(-len(dataset.y) // max(MAX_TESTED_ROWS, 10 * model.features))
    X, y = (dataset.X, dataset.y) if stride == 1 else (dataset.X[::stride], dataset.y[::stride])
    if len(y) < MIN_TESTED_ROWS or _is_any_column_significant(X, y, len(dataset.classes)):
        return True
    if model.is_convex:  # its scores cannot explain the labels better than a regression on its features does
        return _is_any_column_significant(
            model.compute_scores(weights, X), y, len(dataset.classes), model.features
        )
    if (
        dataset.X_validation is None
        or dataset.y_validation is None
        or len(dataset.y_validation) < MIN_TESTED_ROWS
    ):
        return True  # a network's signal may be nonlinear, and it also fits noise
    scores = model.compute_scores(weights, dataset.X_validation)
    return _is_any_column_significant(scores, dataset.y_validation, len(dataset.classes))


def _is_any_column_significant(X: Any, y: Any, class_count: int, fitted_count: int = 1) -> bool:
    """Return whether an F test links a column of X, which had `fitted_count` weights fitted to y, to y."""
    row_count = len(y)
    labels = np.asarray(
        y[:, None] == np.unique(y) if class_count else y[:, None] - y.mean(dtype=float), float
    )
    model_dof = max(labels.shape[1] - 1, 1) + fitted_count - 1
    if (residual_dof := row_count - model_dof - 1) < 1:
        return False
    # The label columns are orthonormal, so a centered column's squared projections are its explained part.
    labels /= np.maximum(np.linalg.norm(labels, axis=0), 1e-300)
    means = np.asarray(X.sum(axis=0, dtype=float)).ravel() / row_count
    explained = np.square(X.T @ labels.astype(X.dtype) - np.outer(means, labels.sum(axis=0))).sum(axis=1)
    squares = sum_column_squares(X)
    total = squares - row_count * means**2
    is_varying = total > 1e-6 * squares
    r_squared = np.clip(explained[is_varying] / total[is_varying], 0, 1 - 1e-12)
    p_values = fdtrc(model_dof, residual_dof, r_squared / model_dof / ((1 - r_squared) / residual_dof))
    return bool(p_values.min(initial=1) * max(len(p_values), 1) < SIGNIFICANCE_LEVEL)
