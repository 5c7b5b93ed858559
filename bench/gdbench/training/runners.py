"""The `Runner` protocol, which kernels and custom solvers implement, and the runner of the kernels."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

import gdkernels as gk
from gdbench.training.timing import Timer


class Snapshots(NamedTuple):
    """A run at several checkpoints. The costs count from its start; `weights` is (checkpoints, size)."""

    updates: Sequence[int]
    passes: Sequence[float]
    seconds: Sequence[float]
    weights: gk.Weights


class SnapshotSource(Protocol):
    can_pause: bool
    """False if it must restart for every checkpoint. It is then asked for one checkpoint at a time."""

    def restart(self) -> None:
        """Return to the initial weights, with the same seed."""

    def take_snapshots(self, checkpoint_updates: Sequence[int]) -> Snapshots:
        """Continue training through these ascending update counts, and return the state at each."""


class Runner(SnapshotSource, Protocol):
    def time_replay(self, checkpoint_updates: list[int]) -> list[float]:
        """Train from the start without copying weights, and return the seconds to each update count."""


class KernelRunner:
    """Runs a compiled descent. `poll` is called, untimed, at least every `poll_interval` updates."""

    can_pause = True

    def __init__(
        self, descent: gk.Descent, poll_interval: int = 2**62, poll: Callable[[], None] = lambda: None
    ) -> None:
        self._descent, self._poll_interval, self._poll = descent, poll_interval, poll
        self._timer = Timer()

    def restart(self) -> None:
        self._descent.reset_state()
        self._timer = Timer()

    def take_snapshots(self, checkpoint_updates: Sequence[int]) -> Snapshots:
        descent, chunks, start = self._descent, [], 0
        start_seconds = self._timer.seconds
        passes = descent.count_passes(np.array([descent.update_count, *checkpoint_updates]))
        while start < len(checkpoint_updates):
            self._train_until_near(checkpoint_updates[start])
            end = bisect_right(checkpoint_updates, descent.update_count + self._poll_interval, start + 1)
            chunks.append(descent.snapshots(checkpoint_updates[start:end], timer=self._timer))
            start = end
            self._poll()
        # A call costs more than a small update, so one call serves many checkpoints, which divide its time.
        fractions = (passes[1:] - passes[0]) / (passes[-1] - passes[0])
        seconds = start_seconds + (self._timer.seconds - start_seconds) * fractions
        weights = np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
        return Snapshots(checkpoint_updates, passes[1:].tolist(), seconds.tolist(), weights)

    def time_replay(self, checkpoint_updates: list[int]) -> list[float]:
        self.restart()
        seconds = []
        for update in checkpoint_updates:
            self._train_until_near(update)
            with self._timer:
                self._descent.train_until(update)
            seconds.append(self._timer.seconds)
        return seconds

    def _train_until_near(self, update: int) -> None:
        """Train until `update` is at most one poll interval away."""
        while update - self._descent.update_count > self._poll_interval:
            with self._timer:
                self._descent.train_until(self._descent.update_count + self._poll_interval)
            self._poll()


class GridRunner:
    """Trains several step sizes in one kernel, and serves the cached snapshots of the one at `step_index`."""

    can_pause = True

    def __init__(
        self,
        create_descent: Callable[[], gk.GridDescent],
        count_passes: Callable[[int], float],
        poll_interval: int,
        poll: Callable[[], None],
    ) -> None:
        self._create_descent, self._count_passes = create_descent, count_passes
        self._poll_interval, self._poll = poll_interval, poll
        self._descent, self._timer, self.step_index = create_descent(), Timer(), 0
        self._snapshots: dict[int, tuple[float, gk.Weights]] = {}

    def restart(self) -> None:
        """Do nothing: `take_snapshots` restarts only for a snapshot that is not cached."""

    def take_snapshots(self, checkpoint_updates: Sequence[int]) -> Snapshots:
        for update in (update for update in checkpoint_updates if update not in self._snapshots):
            if update < self._descent.update_count:
                self._descent, self._timer = self._create_descent(), Timer()
            for stop in [*range(self._descent.update_count, update, self._poll_interval)[1:], update]:
                with self._timer:
                    weights = self._descent.snapshots([stop])[0]
                self._poll()
            self._snapshots[update] = self._timer.seconds / len(weights), weights
        seconds, grids = zip(*map(self._snapshots.__getitem__, checkpoint_updates), strict=True)
        passes, weights = (
            list(map(self._count_passes, checkpoint_updates)),
            [g[self.step_index] for g in grids],
        )
        return Snapshots(checkpoint_updates, passes, seconds, np.array(weights))


class PollingRunner:
    """Wraps another runner, and calls `poll`, untimed, after each of its checkpoints."""

    def __init__(self, runner: Runner, poll: Callable[[], None]) -> None:
        self._runner, self._poll, self.can_pause = runner, poll, runner.can_pause

    def restart(self) -> None:
        self._runner.restart()

    def take_snapshots(self, checkpoint_updates: Sequence[int]) -> Snapshots:
        rows = []
        for update in checkpoint_updates:
            rows.append([field[0] for field in self._runner.take_snapshots([update])])
            self._poll()
        updates, passes, seconds, weights = zip(*rows, strict=True)
        return Snapshots(updates, passes, seconds, np.array(weights))

    def time_replay(self, checkpoint_updates: list[int]) -> list[float]:
        return self._runner.time_replay(checkpoint_updates)
