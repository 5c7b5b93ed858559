"""A comparison by a test metric: on each of several splits, tune at an equal budget and score the test rows.

Every split is tuned from the start, on its own validation rows, so the spread over splits includes tuning.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import gdkernels as gk
from gdbench.comparison.reference import load_reference
from gdbench.comparison.tuning import OCTAVE, GridPoint, TuningTable
from gdbench.config.study import DEFAULT_EPOCHS
from gdbench.execution.context import ExecutionContext
from gdbench.execution.procedure import TrialScheduler
from gdbench.execution.trials import FAILURE_SCORE, Trial
from gdbench.execution.variants import VariantPlan
from gdbench.storage.journal import compute_digest
from gdbench.storage.tables import TunedSettings
from gdbench.training.checkpoints import Checkpoint
from gdbench.training.loop import TrainingRun, TrialResult
from gdbench.training.runners import SnapshotSource
from gdbench.training.stopping import ToleranceStopping

MIN_EPOCHS, MAX_CHECKPOINTS, TRIAL_OVERHEAD_SECONDS = 10, 30, 0.002
MIN_SPLITS, MAX_SPLITS = 5, 20
"""The correction for overlapping splits leaves little to gain from more."""


@dataclass(frozen=True)
class HeldOutTrial(Trial):
    """A run that ends at its best validation score. Tuning finds `stop_update`, and a timed run uses it."""

    dataset_digest: str
    max_passes: float
    """Limits a custom solver that reads more than one batch in an update."""
    stop_update: int | None = None

    def estimate_training_seconds(self) -> float:
        return (self.stop_update or self.plan.run_updates) * self.plan.update_seconds

    def train(
        self, context: ExecutionContext, runner: SnapshotSource, initial_weights: gk.Weights
    ) -> TrialResult:
        grid = self.plan.checkpoint_updates
        grid = grid[: bisect_left(grid, self.stop_update or grid[-1]) + 1]
        if not self.plan.evaluates_every_epoch:
            grid = [0, *reversed(grid[:0:-2][:MAX_CHECKPOINTS])]
        if self.stop_update is None:
            run = TrainingRun(runner, grid, initial_weights, context.tuning_evaluator)
            result = run.run_until_stopped(partial(self._find_best_checkpoint, context))
        else:
            run = TrainingRun(runner, grid, initial_weights, context.evaluator)
            run.evaluate_checkpoints(range(len(grid)))
            result = run.run_until_stopped(ToleranceStopping())
        score = _score_validation(context, result.checkpoints[-1], lambda: result.weights)
        has_stopped = result.status == "budget" and result.checkpoints[-1].update < self.plan.run_updates
        columns = {"validation_cost": [point.validation_cost for point in result.checkpoints]}
        return replace(
            result, status="converged" if has_stopped else result.status, extra_columns=columns, score=score
        )

    def _find_best_checkpoint(self, context: ExecutionContext, run: TrainingRun) -> tuple[int, None]:
        indices = range(1, len(run.checkpoint_updates))
        run.evaluate_checkpoints(indices, replace(context.tuning_evaluator, training=None))
        affordable = [index for index in indices if run.read_checkpoint(index).epoch <= self.max_passes]
        scores = {
            i: _score_validation(context, run.read_checkpoint(i), partial(run.get_weights, i))
            for i in affordable
        }
        return min(scores, key=scores.__getitem__, default=1), None


def _score_validation(context: ExecutionContext, point: Checkpoint, get_weights: Callable[[], Any]) -> float:
    """Return the study's metric on the validation rows; lower is better. The cost breaks ties."""
    dataset = context.dataset
    score = {"test-cost": point.validation_cost, "test-error": point.validation_error / dataset.label_scale}
    if context.study.metric == "test-auc":
        score["test-auc"] = 1 - context.compute_auc(get_weights(), dataset.X_validation, dataset.y_validation)
    value = math.log(max(np.nan_to_num(score[context.study.metric]) + 1e-6 * point.validation_cost, 1e-300))
    return value if value < FAILURE_SCORE else FAILURE_SCORE


def run_splits(scheduler: TrialScheduler) -> None:
    """Tune and run every variant on each split, and fill in the metadata."""
    study, meta, settings = scheduler.study, scheduler.meta, scheduler.meta.race
    plans = _equalize_budgets(scheduler)
    trial_count = settings.trials_per_split * max(len(plan.list_combinations()) for plan in plans)
    seconds = {
        plan.name: TRIAL_OVERHEAD_SECONDS
        + plan.run_updates * plan.update_seconds * plan.retraining_factor
        + MAX_CHECKPOINTS * plan.evaluation_seconds / 4
        for plan in plans
    }
    split_seconds = (trial_count + 1) * sum(seconds.values())
    split_count = study.seeds or int(
        np.clip(settings.split_seconds * len(plans) / split_seconds, MIN_SPLITS, MAX_SPLITS)
    )
    keys = sorted(plan.key for plan in plans)
    meta.config_hash = compute_digest(
        scheduler.settings_digest, study.first_seed, trial_count, keys, meta.budget_epochs
    )
    selections: dict[str, list[HeldOutTrial]] = {plan.name: [] for plan in plans}
    for index, seed in enumerate(range(study.first_seed, study.first_seed + split_count)):
        if index:
            scheduler.load_split(study.data.seed + index)
        scheduler.start_phase(
            "Tuning and testing", (split_count - index) * split_seconds, f"split {index + 1}"
        )
        trials = _tune_split(scheduler, plans, seed, trial_count, seconds)
        scheduler.run_seeds({seed: trials}, 0.001, seconds, phase=None)
        for trial in trials:
            selections[trial.plan.name].append(trial)
            ordered = sorted(
                selections[trial.plan.name], key=lambda trial: trial.hyperparameters.step_size or 0
            )
            median = ordered[len(ordered) // 2].hyperparameters
            meta.tuning[trial.plan.name] = TunedSettings(
                step=median.step_size,
                horizon=median.horizon,
                options=median.tuned_options,
                fixed=not trial.plan.tunes_step,
                budget_updates=trial.plan.run_updates,
            )


def _equalize_budgets(scheduler: TrialScheduler) -> list[VariantPlan]:
    """Return plans that all cost as much as `epochs` passes of the variant with the cheapest passes."""
    meta, costs = scheduler.meta, [plan.cost_per_update for plan in scheduler.plans]
    pass_costs = [cost[meta.by] / cost["passes"] for cost in costs]
    if meta.budget_epochs is None:
        # The seconds of the slowest variant, for each pass of the cheapest one.
        seconds = min(pass_costs) * max(cost["seconds"] / cost[meta.by] for cost in costs)
        meta.budget_epochs = float(
            np.clip(round(meta.race.trial_seconds / seconds), MIN_EPOCHS, DEFAULT_EPOCHS)
        )
    return [
        replace(plan, study_epochs=meta.budget_epochs * min(pass_costs) / cost, stops_at_target=False)
        for plan, cost in zip(scheduler.plans, pass_costs, strict=True)
    ]


def _tune_split(
    scheduler: TrialScheduler,
    plans: list[VariantPlan],
    seed: int,
    trial_count: int,
    seconds: dict[str, float],
) -> list[HeldOutTrial]:
    """Return each variant's best trial of `trial_count`, on a grid with a random offset."""
    reference, offset = load_reference(scheduler), int(np.random.default_rng(seed).integers(OCTAVE))
    tables = [TuningTable(plan, reference, scheduler.meta.by, offset) for plan in plans]

    def create_trial(table: TuningTable, point: GridPoint) -> HeldOutTrial:
        plan = table.plan
        max_passes = 1.01 * plan.count_passes(plan.run_updates) if scheduler.meta.by == "passes" else math.inf
        return HeldOutTrial(
            plan, table.decode_point(point), seed, scheduler.context.dataset.digest, max_passes
        )

    for table in tables:
        table.restart_search()
        table.add_points(
            [p._replace(step_exponent=p.step_exponent + s * OCTAVE) for p in table.active for s in (-2, 2)]
        )
    while cells := [(table, point) for table in tables for point, _ in table.list_missing_cells()]:
        records = scheduler.run_untimed([create_trial(*cell) for cell in cells], seconds)
        for (table, point), record in zip(cells, records, strict=True):
            table.records[point].append(record)
        for table in tables:
            table.rank_points()
            table.bisect_search(trial_count)
    return [
        replace(create_trial(t, t.best), stop_update=t.records[t.best][0].row.updates or 1) for t in tables
    ]
