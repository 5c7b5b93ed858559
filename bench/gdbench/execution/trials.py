"""One trial, from its hyperparameters to its stored row: first trained and evaluated, then timed alone."""

import json
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar

import gdkernels as gk
from gdbench.errors import raise_if_out_of_memory
from gdbench.execution.context import ExecutionContext
from gdbench.execution.environment import derive_shuffle_seed, get_host_id
from gdbench.execution.variants import Hyperparameters, VariantPlan
from gdbench.plugins import format_failure
from gdbench.storage.tables import RunRow
from gdbench.training.checkpoints import Checkpoint
from gdbench.training.loop import TrialResult
from gdbench.training.runners import Runner, SnapshotSource
from gdbench.training.timing import interpolate_seconds, time_replays

FAILURE_SCORE = 100.0
MAX_REPLAY_SECONDS = 0.03
"""Estimated. A longer run of a linear model is timed over as many whole epochs as take this long."""


class RestartStudy(Exception):
    """Raised by a trial that has not failed, but has shown that the study must start again."""


@dataclass(frozen=True)
class Trial(ABC):
    """One variant with fixed hyperparameters on one seed."""

    plan: VariantPlan
    hyperparameters: Hyperparameters
    seed: int

    runs_exclusively: ClassVar[bool] = False
    """It trains with nothing else running, so the times between its checkpoints are valid."""

    @abstractmethod
    def train(
        self, context: ExecutionContext, runner: SnapshotSource, initial_weights: gk.Weights
    ) -> TrialResult:
        """Train and evaluate until the stopping rule ends the trial, and return its result."""

    @abstractmethod
    def estimate_training_seconds(self) -> float:
        """Return the estimated time for which it is likely to train."""

    @property
    def shuffle_seed(self) -> int:
        """Common to the unnamed variants of a seed, which makes their ratios less noisy."""
        return derive_shuffle_seed(self.seed, self.plan.config.name or "")

    @property
    def is_exclusive(self) -> bool:
        """A solver sets its process's thread limits, and may not be thread-safe."""
        return self.runs_exclusively or self.plan.solver is not None

    def get_problem(self, context: ExecutionContext) -> gk.Problem:
        return context.problem

    def create_initial_weights(self, context: ExecutionContext) -> gk.Weights:
        return context.create_initial_weights(self.seed)

    def open_runner(
        self, context: ExecutionContext, initial_weights: gk.Weights
    ) -> AbstractContextManager[Runner]:
        problem = self.get_problem(context)
        return context.open_runner(
            self.plan, self.hyperparameters, problem, initial_weights, self.shuffle_seed
        )

    def execute(self, context: ExecutionContext, grid: SnapshotSource | None = None) -> TrialResult:
        """Return the trial's result. An exception becomes a failed result, so that other trials continue."""
        try:
            initial_weights = self.create_initial_weights(context)
            with nullcontext(grid) if grid else self.open_runner(context, initial_weights) as runner:
                return self.train(context, runner, initial_weights)
        except RestartStudy:
            raise
        except (Exception, SystemExit) as error:
            raise_if_out_of_memory(error)
            return TrialResult("failed", message=format_failure(error))

    def describe_inputs(self) -> str:
        """Return what determines its result, besides its step size and the study's shared settings."""
        values = vars(self) | {
            "plan": self.plan.key,
            "hyperparameters": (self.hyperparameters.horizon, self.hyperparameters.tuned_options),
        }
        return repr(values)

    def score_result(self, result: TrialResult) -> float:
        """Return the result's score. Of two step sizes that diverge or fail, the smaller ranks first."""
        if result.status in ("diverged", "failed") or result.score >= FAILURE_SCORE:
            return FAILURE_SCORE + math.log(self.hyperparameters.step_size or 1) / 100
        return result.score

    def measure_time(self, context: ExecutionContext, result: TrialResult, min_seconds: float) -> TrialResult:
        """Return `result` with seconds from uninterrupted replays, which total at least `min_seconds`."""
        if result.status == "failed" or not (ends := self._select_replay_ends(result, min_seconds)):
            return result
        try:
            with self.open_runner(context, self.create_initial_weights(context)) as runner:
                times = time_replays(runner.time_replay, [point.update for point in ends], min_seconds)
        except (Exception, SystemExit) as error:
            raise_if_out_of_memory(error)
            return TrialResult("failed", message=format_failure(error))
        points = [*result.checkpoints, result.target_checkpoint or result.checkpoints[-1]]
        get_progress = attrgetter("seconds" if self.is_exclusive else "epoch")
        seconds = interpolate_seconds(
            [*map(get_progress, points)], [*map(get_progress, ends)], times
        ).tolist()
        *points, crossing = (
            point._replace(seconds=time) for point, time in zip(points, seconds, strict=True)
        )
        return replace(result, checkpoints=points, target_checkpoint=result.target_checkpoint and crossing)

    def _select_replay_ends(self, result: TrialResult, min_seconds: float) -> list[Checkpoint]:
        """Return the ascending checkpoints to time. The seconds of the others follow in proportion."""
        plan, crossing = self.plan, result.target_checkpoint
        ends = [crossing] if crossing else []
        is_timed = self.is_exclusive and self.estimate_training_seconds() >= min_seconds
        if not is_timed and not (crossing and plan.stops_at_target):
            ends.append(result.checkpoints[-1])
        if plan.is_convex and not self.is_exclusive:  # every epoch of a compiled linear model costs the same
            epochs = math.ceil(MAX_REPLAY_SECONDS / (plan.update_seconds * plan.updates_per_epoch))
            limit = epochs * plan.updates_per_epoch
            ends = [
                end if end.update < limit else Checkpoint(limit, plan.count_passes(limit), 0) for end in ends
            ]
        return list({end.update: end for end in ends if end.update}.values())

    def create_row_fields(self, context: ExecutionContext, result: TrialResult) -> dict[str, Any]:
        """Return the fields of its `RunRow`."""
        plan, hyperparameters = self.plan, self.hyperparameters
        row = {
            "run": f"{plan.name}, seed {self.seed}",
            "variant": plan.name,
            "batch_size": plan.batch_size,
            "rule": plan.rule.name if plan.solver is None else None,
            "schedule": plan.config.schedule,
            "horizon": hyperparameters.horizon or math.nan,
            "warmup": plan.get_warmup_epochs(hyperparameters.tuned_options),
            "average": plan.config.average,
            "replacement": plan.config.replacement,
            "options": json.dumps(plan.merge_options(hyperparameters.tuned_options)),
            "step": hyperparameters.step_size or math.nan,
            "seed": self.seed,
            "status": result.status,
            "message": result.message,
            "eval_seconds": result.eval_seconds,
            "host": get_host_id(),
            "shared_host": context.shares_host,
        }
        if result.status == "failed":
            return row
        last = result.checkpoints[-1]
        row |= {"updates": last.update, "epochs": last.epoch, "train_seconds": last.seconds}
        row |= {name: getattr(last, name) for name in ("train_cost", "test_cost", "test_error")}
        row |= {"validation_error": last.validation_error}
        if math.isfinite(last.test_cost) and len(context.dataset.classes) == 2:
            row["test_auc"] = context.compute_auc(
                result.weights, context.dataset.X_test, context.dataset.y_test
            )
        return row | {name: v[-1] for name, v in result.extra_columns.items() if name in RunRow.model_fields}


def extract_trace(result: TrialResult) -> dict[str, list[float]]:
    """Return the trace columns of a result, with one value a checkpoint; none if it failed."""
    if result.status == "failed":
        return {}
    names = ("update", "epoch", "seconds", "train_cost", "test_cost", "test_error")
    columns = {name: [getattr(point, name) for point in result.checkpoints] for name in names}
    return columns | dict(result.extra_columns)
