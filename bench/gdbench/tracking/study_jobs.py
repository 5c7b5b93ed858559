"""Measure the variants of a study, with one revision's code and the working tree's data."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np

from gdbench.comparison.reference import OptimumInvalidated, find_reference
from gdbench.comparison.tuning import estimate_initial_step_size
from gdbench.config import Study, Thresholds, read_study
from gdbench.config.files import map_paths
from gdbench.config.variant import FunctionSource
from gdbench.data import prepare_dataset
from gdbench.errors import InputError
from gdbench.execution.context import ExecutionContext
from gdbench.execution.procedure import TrialScheduler
from gdbench.execution.tables import create_metadata
from gdbench.execution.trials import Trial
from gdbench.execution.variants import (
    Hyperparameters,
    ResolvedVariant,
    find_full_batch_duplicates,
    resolve_variants,
)
from gdbench.experiments import STUDY_TYPES
from gdbench.progress import ProgressListener
from gdbench.storage.journal import Journal
from gdbench.tracking.accuracy import DIVERGED, SEEDS, Accuracy, AccuracyRow
from gdbench.training.timing import Timer

BACKOFF_FACTORS = [4.0**-exponent for exponent in range(6)]
PERTURBATION_EPSILON = 1e-13
"""About the size of a rounding error. If it is amplified, so is a harmless change in summation order."""


class StudyContexts:
    """The execution contexts that the jobs of one study have in common."""

    def __init__(self, study: Study) -> None:
        procedure = STUDY_TYPES[study.kind].create_procedure()
        assert procedure is not None
        self.study, self.procedure, thresholds = study, procedure, study.track or Thresholds()
        self.max_epochs = thresholds.epochs
        limits = {"epochs": min(study.epochs or math.inf, thresholds.epochs), "gap": thresholds.gap}
        short_study = study.model_copy(
            update=limits | {"metric": "time-to-target", "target_error": None, "stop_at_target": False}
        )
        self.speed = self._create_context(short_study.model_copy(update={"precision": study.dtype}))

    @cached_property
    def accuracy(self) -> ExecutionContext:
        """The context of the short float64 runs whose metrics are compared."""
        return self._create_context(self.speed.study.model_copy(update={"precision": "float64"}))

    @cached_property
    def tuning(self) -> ExecutionContext:
        """A float64 context with the study's original target and budgets."""
        return self._create_context(self.study.model_copy(update={"precision": "float64", "seeds": 1}))

    def _create_context(self, study: Study) -> ExecutionContext:
        dataset = prepare_dataset(self.study.data_spec, study.dtype)
        return ExecutionContext(study, dataset, self.procedure.has_intercept)


@dataclass
class VariantJob:
    """The `jobs.Job` that measures one variant, through the same code as `gdbench run`."""

    contexts: StudyContexts
    variant: ResolvedVariant

    def run(self, timer: Timer) -> None:
        context, trial = self.contexts.speed, self._initial_trial
        with trial.open_runner(context, trial.create_initial_weights(context)) as runner, timer:
            runner.time_replay([trial.plan.run_updates])

    def results(self) -> list[AccuracyRow]:
        step_size = self._initial_step_size
        if step_size and self.variant.tunes_step:
            candidates = [step_size * factor for factor in BACKOFF_FACTORS]
            step_size = next(filter(self._is_stable, candidates), candidates[-1])
        accuracies = [self._measure_accuracy(step_size, seed) for seed in SEEDS]
        tuned_step = tuned_cost = None
        if self.variant.is_tuned:
            tuned = self._tune_hyperparameters()
            tuned_step, tuned_cost = tuned.step_size, self._compute_stable_cost(tuned)
        return [
            astuple(replace(accuracy, step=step_size, tuned_step=tuned_step, tuned_cost=tuned_cost))
            for accuracy in accuracies
        ]

    @cached_property
    def _short_variant(self) -> ResolvedVariant:
        config = self.variant.config
        epochs = config.epochs and min(config.epochs, self.contexts.max_epochs)
        return replace(self.variant, config=config.model_copy(update={"epochs": epochs}))

    @cached_property
    def _initial_step_size(self) -> float | None:
        """The configured step size, or tuning's initial one as a power of two, which hides rounding."""
        if not self.variant.tunes_step:
            return self.variant.config.step
        context = self.contexts.accuracy
        plan = context.plan_variant(self._short_variant)
        step_size = estimate_initial_step_size(plan, find_reference(context, ProgressListener()).reference)
        return float(2.0 ** math.floor(math.log2(step_size)))

    @cached_property
    def _initial_trial(self) -> Trial:
        return self._create_trial(self._initial_step_size, SEEDS[0])

    def _create_trial(self, step_size: float | None, seed: int) -> Trial:
        context = self.contexts.accuracy
        plan = context.plan_variant(self._short_variant)
        return self.contexts.procedure.create_untuned_trial(context, plan, step_size, seed)

    def _is_stable(self, step_size: float) -> bool:
        """Return whether a quarter of `step_size` is no better, and a perturbation is not amplified."""
        cost, smaller_step_cost, perturbed_cost = (
            self._measure_accuracy(step_size * factor, SEEDS[0]).train_cost
            for factor in (1, 1 / 4, 1 + PERTURBATION_EPSILON)
        )
        return cost <= smaller_step_cost and _are_costs_close(cost, perturbed_cost)

    def _measure_accuracy(self, step_size: float | None, seed: int) -> Accuracy:
        context, trial = self.contexts.accuracy, self._create_trial(step_size, seed)
        try:
            result = trial.execute(context)
        except OptimumInvalidated as error:
            find_reference(context, ProgressListener(), error.args[0])  # replaces the cached reference
            trial = self._create_trial(step_size, seed)
            result = trial.execute(context)
        if result.status == "failed":
            raise RuntimeError(result.message)
        if result.status == "diverged":
            return DIVERGED
        final = result.checkpoints[-1]
        updates = trial.create_row_fields(context, result).get("updates_to_target")
        return Accuracy(final.train_cost, final.test_error, math.inf if updates is None else updates)

    def _tune_hyperparameters(self) -> Hyperparameters:
        """Return the result of tuning this variant alone, so that a change to another cannot affect it."""
        context = self.contexts.tuning
        meta = create_metadata(context.study)
        scheduler = TrialScheduler(context, [self.variant], meta, Journal(), ProgressListener())
        self.contexts.procedure.run_trials(scheduler)
        tuned = scheduler.meta.tuning[self.variant.name]
        return Hyperparameters(tuned.step, tuned.horizon, tuned.options)

    def _compute_stable_cost(self, hyperparameters: Hyperparameters) -> float:
        """Return the mean cost after 1, 2, 4, ... updates, until a perturbed run deviates from the original.

        A tuned step size is close to instability, where rounding errors grow.
        """
        context, trial = self.contexts.accuracy, replace(self._initial_trial, hyperparameters=hyperparameters)
        initial_weights, evaluate = trial.create_initial_weights(context), context.evaluator.training
        assert evaluate is not None
        checkpoint_updates = [2**exponent for exponent in range(trial.plan.run_updates.bit_length())]
        perturbation = PERTURBATION_EPSILON * np.random.default_rng(0).standard_normal(len(initial_weights))
        curves = []
        for weights in (initial_weights, initial_weights + perturbation):
            with trial.open_runner(context, weights) as runner:
                snapshots = (runner.take_snapshots([update]) for update in checkpoint_updates)
                curves.append([float(evaluate(snapshot.weights).cost[0]) for snapshot in snapshots])
        is_close = list(map(_are_costs_close, *curves))
        costs = curves[0] if all(is_close) else curves[0][: max(is_close.index(False), 1)]
        return fmean(costs) if np.isfinite(costs).all() else math.inf


def _are_costs_close(cost: float, perturbed_cost: float) -> bool:
    return abs(perturbed_cost - cost) <= 1_000 * PERTURBATION_EPSILON * max(cost, 1e-3)


def create_study_jobs(root: Path, working_tree: Path, path: Path, thread_count: int) -> dict[str, VariantJob]:
    """Return the jobs of the study at `root / path` by name: `set: variant` if it has several data sets."""
    if not (root / path).exists():
        return {}
    study = _redirect_paths(read_study(root / path), root, working_tree)
    study = study.model_copy(update={"threads": thread_count})
    parts = {f"{name}: ": part for name, part in study.split_by_dataset().items()} or {"": study}
    return {prefix + job.variant.name: job for prefix, part in parts.items() for job in _create_jobs(part)}


def _create_jobs(study: Study) -> Iterator[VariantJob]:
    try:
        variants = resolve_variants(study)
    except InputError as error:  # custom solvers and rules are the code under test, not input
        raise ImportError(error) from error
    contexts = StudyContexts(study)
    duplicates = find_full_batch_duplicates(variants, contexts.speed.problem.row_count)
    return (VariantJob(contexts, variant) for variant in variants if variant.name not in duplicates)


def _redirect_paths(study: Study, root: Path, working_tree: Path) -> Study:
    """Return `study` with its data paths in `working_tree` and its code paths in `root`."""
    data_paths = {path for data in (study.data, *study.sets) for path in (data.source, data.test)}

    def redirect_source(source: FunctionSource) -> FunctionSource:
        if source in data_paths:
            # The data may not be in git, so both workers read the working tree's.
            path = Path(str(source))
            redirected = working_tree / path.relative_to(root) if path.is_relative_to(root) else path
            return str(redirected.resolve() if redirected.exists() else path)
        file_name, _, function_name = str(source).rpartition(":")
        if not file_name:
            return source
        # An absolute path or a symlink could point the revision at the working tree's code.
        path = Path(file_name).resolve()
        if path.is_relative_to(working_tree) and not path.is_relative_to(root):
            path = root / path.relative_to(working_tree)
        return f"{path}:{function_name}"

    return map_paths(study, redirect_source)
