"""The trials of a comparison: each runs until its trend has crossed the target, or to its budget."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import gdkernels as gk
from gdbench.comparison.reference import OptimumInvalidated, get_optimum_tolerance
from gdbench.execution.context import ExecutionContext
from gdbench.execution.trials import Trial
from gdbench.storage.journal import Reference
from gdbench.storage.tables import PLOTTED_SEED_COUNT
from gdbench.training.checkpoints import Checkpoint
from gdbench.training.crossing import TREND_WINDOW
from gdbench.training.loop import TrainingRun, TrialResult
from gdbench.training.runners import SnapshotSource
from gdbench.training.stopping import TargetStopping

UNCONFIRMED_MESSAGE = "It ended below the target, but its budget was too short to show that it stays there."
CALL_OVERHEAD_SECONDS = 4e-5
"""Python's time for one evaluation call. Cheaper checkpoints are evaluated in advance, in one call."""
MISS_PENALTY = math.log(3)


@dataclass(frozen=True)
class Target:
    """A gap in the training cost or in the log of the validation cost, or else a validation error."""

    reference: Reference
    gap: float
    validation_error: float | None

    def __repr__(self) -> str:
        return f"Target({self.reference.cost!r}, {self.gap!r}, {self.validation_error!r})"

    @property
    def is_held_out(self) -> bool:
        return self.validation_error is not None or self.reference.validation_costs is not None

    def compute_gap(self, checkpoint: Checkpoint) -> float:
        if (validation_costs := self.reference.validation_costs) is None:
            return (checkpoint.train_cost - self.reference.cost) / self.reference.cost_range
        constant_cost, best_cost = validation_costs
        return math.log(max(checkpoint.validation_cost, 1e-30) / best_cost) / math.log(
            constant_cost / best_cost
        )

    def compute_ratio(self, checkpoint: Checkpoint) -> float:
        """Return the metric divided by the target."""
        if self.validation_error is None:
            return self.compute_gap(checkpoint) / self.gap
        return checkpoint.validation_error / max(self.validation_error, 1e-12)


@dataclass(frozen=True)
class TargetTrial(Trial):
    """A timed run or, on a negative seed, a tuning trial, which has no trace and no test metrics."""

    target: Target
    budget_index: int
    """The checkpoint at which it stops if it is above the target."""
    expected_updates: float | None = None
    """The updates in which earlier trials reached the target, if they did."""
    max_final_ratio: float = math.inf
    """Tuning counts it as a miss if it ends above this multiple of the target."""

    def estimate_training_seconds(self) -> float:
        updates: float = self.plan.checkpoint_updates[self.budget_index]
        if self.expected_updates and self.plan.stops_at_target:
            updates = min(updates, TREND_WINDOW * self.expected_updates)
        return updates * self.plan.update_seconds

    def train(
        self, context: ExecutionContext, runner: SnapshotSource, initial_weights: gk.Weights
    ) -> TrialResult:
        plan, target, grid = self.plan, self.target, self.plan.checkpoint_updates
        evaluator = context.tuning_evaluator if self.seed < 0 else context.evaluator
        run = TrainingRun(runner, grid, initial_weights, evaluator)
        expected = min(self.expected_updates or math.inf, grid[self.budget_index])
        # A validation metric rises again, so the search for its crossing starts earlier.
        is_held_out = target.is_held_out
        initial_index = plan.find_checkpoint_index(expected / TREND_WINDOW ** (3 if is_held_out else 1))
        if is_held_out and self.seed < 0:
            run.intermediate_evaluator = replace(evaluator, training=None)
        run.dense_from_index = plan.find_checkpoint_index(expected / TREND_WINDOW**3)
        trace = self._select_trace_indices(context, initial_index)
        if self.expected_updates and plan.evaluation_seconds < CALL_OVERHEAD_SECONDS and not plan.solver:
            last_index = plan.find_checkpoint_index(expected * TREND_WINDOW**1.5)
            run.evaluate_checkpoints(
                sorted({*trace[:last_index], *range(run.dense_from_index, last_index + 1)})
            )
        stopping = TargetStopping(
            target.compute_ratio, self.budget_index, initial_index, trace, not plan.stops_at_target
        )
        start_cost = target.reference.start_cost if plan.is_convex else None
        result = run.run_until_stopped(stopping, start_cost)
        if plan.is_convex:
            self._check_optimum(
                context, run, min(reversed(result.checkpoints), key=lambda point: point.train_cost)
            )
        columns = {"gap": list(map(target.compute_gap, result.checkpoints))}
        for name in ("validation_cost", "validation_error") if is_held_out else ():
            columns[name] = [getattr(point, name) for point in result.checkpoints]
        is_unconfirmed = result.status == "budget" and target.compute_ratio(result.checkpoints[-1]) <= 1
        message = UNCONFIRMED_MESSAGE if is_unconfirmed else ""
        return replace(result, message=message, extra_columns=columns, score=self._compute_score(result))

    def _compute_score(self, result: TrialResult) -> float:
        """Return the log of the updates to the target. A miss is extrapolated, as if the gap fell as 1/t."""
        last = result.checkpoints[-1]
        if result.target_checkpoint and self.target.compute_ratio(last) <= self.max_final_ratio:
            return math.log(max(result.target_checkpoint.update, 1))
        tail = (point for point in result.checkpoints if 1.2 * TREND_WINDOW * point.update >= last.update)
        budget = self.plan.checkpoint_updates[self.budget_index]
        return math.log(budget * max(1, *map(self.target.compute_ratio, tail))) + MISS_PENALTY

    def create_row_fields(self, context: ExecutionContext, result: TrialResult) -> dict[str, Any]:
        row = super().create_row_fields(context, result)
        if crossing := result.target_checkpoint:
            row |= {"reached": True, "seconds_to_target": crossing.seconds}
            row |= {"updates_to_target": crossing.update, "epochs_to_target": crossing.epoch}
        elif self.seed < 0 and result.status != "failed":
            row["dropped"] = row["updates"] < self.plan.checkpoint_updates[-1]
        return row

    def _select_trace_indices(self, context: ExecutionContext, initial_index: int) -> list[int]:
        """Return the checkpoints that only the figures need: few, if evaluation is expensive."""
        if self.seed < 0:
            return []
        if self.plan.evaluates_every_epoch:
            return [*range(self.budget_index + 1)]
        if self.seed - context.study.first_seed >= PLOTTED_SEED_COUNT:
            return [0]
        stride = 2 if self.plan.evaluation_seconds < 5 * CALL_OVERHEAD_SECONDS else 9
        return [0, *reversed(range(initial_index - min(stride, 6), 0, -stride))]

    def _check_optimum(self, context: ExecutionContext, run: TrainingRun, lowest: Checkpoint) -> None:
        """Raise OptimumInvalidated if `lowest` is below the optimum's cost, also in float64."""
        reference, study = self.target.reference, context.study
        if not lowest.train_cost < reference.cost:
            return
        rounding = 16 * float(np.finfo(study.dtype).eps) * reference.start_cost
        lower_bound = reference.cost - rounding - 2 * get_optimum_tolerance(study) * reference.cost_range
        if lowest.train_cost < lower_bound:
            weights = run.get_weights(bisect_left(run.checkpoint_updates, lowest.update))
            if gk.Objective(context.problem, study.threads)(weights)[0] < lower_bound:
                raise OptimumInvalidated(weights)
