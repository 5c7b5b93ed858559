"""Stopping rules: at a target, or once the cost changes by less than a tolerance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from gdbench.training.checkpoints import Checkpoint, CheckpointEvaluator
from gdbench.training.crossing import compute_trend, get_window, interpolate_crossing
from gdbench.training.loop import EVALUATION_BATCH_SIZE, TrainingRun


@dataclass(frozen=True)
class TargetStopping:
    """Stop once the trend has fallen below the target, or else at the budget.

    To save evaluations, it reads one checkpoint a window until one is below the target.
    """

    get_ratio: Callable[[Checkpoint], float]
    """Returns the metric divided by the target."""
    budget_index: int
    """The checkpoint at which a run above the target ends. One that is below completes its window."""
    initial_index: int = 1
    """The search starts here, and moves back only while the run is below the target."""
    trace_indices: Sequence[int] = ()
    """Checkpoints that are also read on the way, for the figures."""
    uses_full_budget: bool = False
    """Continue to the last checkpoint after reaching the target."""

    def __call__(self, run: TrainingRun) -> tuple[int, float | None]:
        grid, end_index = run.checkpoint_updates, 0

        @cache
        def read_ratio(index: int) -> float:
            nonlocal end_index
            if index > end_index:
                passed = [i for i in self.trace_indices if end_index <= i < index]
                run.evaluate_checkpoints([*passed, index])
                for passed_index in passed:
                    run.read_checkpoint(passed_index)
                end_index = index
            return self.get_ratio(run.read_checkpoint(index))

        @cache
        def read_trend(index: int) -> float:
            if index and (window := get_window(grid, index)).stop <= len(grid):
                run.evaluate_checkpoints(window)
            return compute_trend(grid, index, read_ratio)

        index, crossing = min(self.initial_index, self.budget_index - 1), None
        while index and read_ratio(index) <= 1:
            index = min(index - 1, get_window(grid, index).start)
        while index < self.budget_index and (crossing is None or self.uses_full_budget):
            previous, index = index, min(get_window(grid, index)[-1], self.budget_index)
            if read_ratio(index) <= 1 and crossing is None:
                crossing = next((i for i in range(previous + 1, index + 1) if read_trend(i) <= 0), None)
        if crossing is None:
            return end_index, None
        while read_trend(crossing - 1) <= 0:
            crossing -= 1
        return end_index, interpolate_crossing(crossing, read_trend(crossing - 1), read_trend(crossing))


@dataclass(frozen=True)
class ToleranceStopping:
    """Read every checkpoint, and stop once the cost changes by under `tolerance` over `period` of them."""

    tolerance: float | None = None
    period: int = 1
    intermediate_evaluator: CheckpointEvaluator | None = None
    """Replaces the run's evaluator at the checkpoints that the tolerance test does not read."""

    def __call__(self, run: TrainingRun) -> tuple[int, int | None]:
        last_index, previous_cost = len(run.checkpoint_updates) - 1, run.read_checkpoint(0).train_cost
        period = self.period if self.tolerance or self.intermediate_evaluator is None else last_index
        for start in range(0, last_index, period):
            end = min(start + period, last_index)
            for batch_start in range(start + 1, end, EVALUATION_BATCH_SIZE):
                batch = range(batch_start, min(batch_start + EVALUATION_BATCH_SIZE, end))
                run.evaluate_checkpoints(batch, self.intermediate_evaluator)
                for index in batch:
                    if run.read_checkpoint(index).test_cost == math.inf:
                        return index, None
            cost = run.read_checkpoint(end).train_cost
            if self.tolerance and end - start == period and abs(cost - previous_cost) < self.tolerance:
                return end, end
            previous_cost = cost
        return last_index, None
