"""The training loop of `fit`, experiments and comparisons: train to a checkpoint, pause, and evaluate."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

import gdkernels as gk
from gdbench.training.checkpoints import CHECKPOINTS_PER_DOUBLING, Checkpoint, CheckpointEvaluator
from gdbench.training.runners import Snapshots, SnapshotSource
from gdbench.training.timing import Timer

DIVERGENCE_FACTOR = 2
"""A run has diverged if its final cost exceeds this multiple of its initial cost."""
MAX_SNAPSHOT_BYTES = 64_000_000
"""Older snapshots are evicted, and recomputed by training again if they are needed."""
EVALUATION_BATCH_SIZE = 64
"""Snapshots evaluated in one call: enough to amortize it, and few enough to stay in the CPU cache."""

StoppingRule: TypeAlias = Callable[["TrainingRun"], tuple[int, float | None]]
"""Returns the checkpoint indices at which the run ends and at which it converged: fractional, or None."""


@dataclass(frozen=True)
class TrialResult:
    """The outcome of one run. A failed run has only a `message`."""

    status: Literal["converged", "budget", "diverged", "failed"]
    checkpoints: Sequence[Checkpoint] = ()
    """Those that the stopping rule read, in order."""
    target_checkpoint: Checkpoint | None = None
    """Where it met its target or tolerance."""
    weights: gk.Weights | None = None
    eval_seconds: float = 0.0
    message: str = ""
    extra_columns: Mapping[str, list[float]] = field(default_factory=dict)
    """Trace columns that this type of trial adds, with one value a checkpoint."""
    score: float = math.nan
    """The number by which tuning ranks it; lower is better."""


class _Snapshot(NamedTuple):
    update: int
    passes: float
    seconds: float
    weights: gk.Weights


class _CostOverflowError(Exception):
    """The cost overflowed at the checkpoint index in `args[0]`, so no later checkpoint can recover."""


class TrainingRun:
    """Trains and evaluates lazily, as checkpoints are requested by index, in any order."""

    def __init__(
        self,
        runner: SnapshotSource,
        checkpoint_updates: Sequence[int],
        initial_weights: gk.Weights,
        evaluator: CheckpointEvaluator,
        allows_lookback: bool = True,
    ) -> None:
        self.checkpoint_updates, self._evaluator = checkpoint_updates, evaluator
        self.intermediate_evaluator, self.evaluation_timer = evaluator, Timer()
        """It may skip the training rows, which are then evaluated only at the start and the end."""
        self.dense_from_index = 0
        """From this index on, a snapshot is cached at every checkpoint that training passes."""
        self._runner, self._runner_index = runner, 0
        min_capacity = 2 * CHECKPOINTS_PER_DOUBLING if allows_lookback else 1
        self._capacity = max(min_capacity, MAX_SNAPSHOT_BYTES // initial_weights.nbytes)
        self._initial_snapshot = _Snapshot(0, 0.0, 0.0, initial_weights)
        self._snapshots: dict[int, _Snapshot] = {}
        self._checkpoints: dict[int, Checkpoint] = {}
        self._read_indices: set[int] = set()

    def run_until_stopped(self, stopping_rule: StoppingRule, start_cost: float | None = None) -> TrialResult:
        """Train until `stopping_rule` returns. A known `start_cost` saves evaluating the initial weights."""
        try:
            end_index, converged_index = stopping_rule(self)
            self.read_checkpoint(end_index)
        except _CostOverflowError as overflow:
            end_index, converged_index = overflow.args[0], None
        for index in (end_index,) if start_cost is not None else (0, end_index):
            if index not in self._checkpoints or math.isnan(self._checkpoints[index].train_cost):
                self.evaluate_checkpoints([index], self._evaluator, force=True)
            self._read_indices.add(index)
        start_cost = self._checkpoints[0].train_cost if start_cost is None else start_cost
        checkpoints = [self._checkpoints[index] for index in sorted(self._read_indices) if index <= end_index]
        weights, seconds = self.get_weights(end_index), self.evaluation_timer.seconds
        # Divergence is tested first, because a cost that has exploded can also be constant.
        if not checkpoints[-1].train_cost <= DIVERGENCE_FACTOR * start_cost < math.inf:
            return TrialResult("diverged", checkpoints, None, weights, seconds)
        if converged_index is None:
            return TrialResult("budget", checkpoints, None, weights, seconds)
        return TrialResult(
            "converged", checkpoints, self._interpolate_checkpoint(converged_index), weights, seconds
        )

    def _interpolate_checkpoint(self, index: float) -> Checkpoint:
        """Return the first whole update from a fractional `index` on, with the next checkpoint's metrics."""
        before, after = self._checkpoints[math.floor(index)], self._checkpoints[math.ceil(index)]
        if before.update == after.update:
            return after
        update = math.ceil(before.update + index % 1 * (after.update - before.update))
        fraction = (update - before.update) / (after.update - before.update)
        epoch, seconds = (a + fraction * (b - a) for a, b in zip(before[1:3], after[1:3], strict=True))
        return after._replace(update=update, epoch=epoch, seconds=seconds)

    def read_checkpoint(self, index: int) -> Checkpoint:
        """Return the checkpoint, evaluating it if necessary, and include it in the result."""
        if index not in self._checkpoints:
            self.evaluate_checkpoints([index])
        self._read_indices.add(index)
        checkpoint = self._checkpoints[index]
        if checkpoint.train_cost == math.inf:
            raise _CostOverflowError(index)
        return checkpoint

    def evaluate_checkpoints(
        self, indices: Sequence[int], evaluator: CheckpointEvaluator | None = None, force: bool = False
    ) -> None:
        """Evaluate these ascending indices in batches. `force` also repeats those already evaluated."""
        missing = [index for index in indices if force or index not in self._checkpoints]
        batch_size, evaluator = (
            min(EVALUATION_BATCH_SIZE, self._capacity),
            evaluator or self.intermediate_evaluator,
        )
        for start in range(0, len(missing), batch_size):
            batch = missing[start : start + batch_size]
            updates, passes, seconds, weights = zip(*self._get_snapshots(batch), strict=True)
            with self.evaluation_timer:
                checkpoints = evaluator(Snapshots(updates, passes, seconds, np.array(weights)))
            self._checkpoints.update(zip(batch, checkpoints, strict=True))

    def is_evaluated(self, index: int) -> bool:
        return index in self._checkpoints

    def get_weights(self, index: int) -> gk.Weights:
        return self._get_snapshots([index])[0].weights

    def _get_snapshots(self, indices: Sequence[int]) -> list[_Snapshot]:
        snapshots = []
        for offset, index in enumerate(indices):
            while index and index not in self._snapshots:
                self._cache_snapshots(indices[offset:])
            snapshots.append(self._snapshots[index] if index else self._initial_snapshot)
        return snapshots

    def _cache_snapshots(self, indices: Sequence[int]) -> None:
        """Train to `indices[0]`, and on to as many of the later indices as the cache can hold."""
        if indices[0] <= self._runner_index:
            self._runner.restart()
            self._runner_index = 0
        if not self._runner.can_pause:
            indices = indices[:1]
            visited: Sequence[int] = indices
        else:
            indices = indices[: bisect_right(indices, indices[0] + self._capacity - 1)]
            dense_start = max(self._runner_index + 1, self.dense_from_index, indices[-1] - self._capacity + 1)
            visited = [*indices[: bisect_left(indices, dense_start)], *range(dense_start, indices[-1] + 1)]
        snapshots = self._runner.take_snapshots([self.checkpoint_updates[index] for index in visited])
        self._snapshots.update(zip(visited, map(_Snapshot._make, zip(*snapshots, strict=True)), strict=True))
        self._runner_index = indices[-1]
        if len(self._snapshots) > self._capacity:
            by_distance = sorted(self._snapshots, key=lambda index: abs(self._runner_index - index))
            for index in by_distance[self._capacity :]:
                del self._snapshots[index]
