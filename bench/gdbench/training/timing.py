"""Wall-clock timing. Measured times are only stored, and never affect a step size or a stopping rule."""

import statistics
from collections.abc import Callable, Sequence
from time import perf_counter, process_time
from typing import Self

import numpy as np
from numpy.typing import NDArray

MAX_REPEATS, MAX_RETRIES = 9, 4
PREEMPTION_SENSITIVE_SECONDS = 0.05
"""A shorter replay is invalid if it was preempted. In a longer one, preemptions average out."""


class Timer:
    """A context manager that accumulates in `seconds` the time spent inside its `with` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def read_clock(self) -> float:
        return perf_counter()

    def __enter__(self) -> Self:
        self._start_time = self.read_clock()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += self.read_clock() - self._start_time


def time_replays(
    time_replay: Callable[[list[int]], list[float]], checkpoint_updates: list[int], min_seconds: float
) -> list[float]:
    """Return the median seconds to each checkpoint, over replays that total at least `min_seconds`."""
    retries = iter(range(MAX_RETRIES))

    def time_without_preemption() -> list[float]:
        while True:
            cpu_start = process_time()
            times = time_replay(checkpoint_updates)
            cpu_seconds = process_time() - cpu_start
            is_valid = times[-1] < 1.1 * cpu_seconds or cpu_seconds > PREEMPTION_SENSITIVE_SECONDS
            if is_valid or next(retries, None) is None:
                return times

    repeats = [time_without_preemption()]
    # The fastest replay sets the count, so that one stall does not reduce the number of repeats.
    while len(repeats) < MAX_REPEATS and len(repeats) * min(times[-1] for times in repeats) < min_seconds:
        repeats.append(time_without_preemption())
    return [statistics.median_low(times) for times in zip(*repeats, strict=True)]


def interpolate_seconds(
    progress: Sequence[float], timed_progress: Sequence[float], timed_seconds: Sequence[float]
) -> NDArray[np.float64]:
    """Return the seconds at each `progress`, linear between and beyond the ascending timed points."""
    work, timed_work = np.asarray(progress, np.float64), np.array([0, *timed_progress])
    times = np.maximum.accumulate([0, *timed_seconds])
    seconds = np.interp(work, timed_work, times)
    if timed_work[-1]:
        seconds += np.maximum(work - timed_work[-1], 0) * (times[-1] / timed_work[-1])
    return np.asarray(seconds)
