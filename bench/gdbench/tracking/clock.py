"""Time a round of a speed check: wall time minus the time that other processes occupied the CPU.

The worker of any revision imports `time_round` from this module, so its path and signature are fixed.
"""

import random
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, process_time, thread_time
from typing import Self

from gdbench.training.timing import Timer

SCHEDULER_STATISTICS = Path("/proc/thread-self/schedstat")
"""Linux only. The second field is the nanoseconds that the thread has waited in the run queue."""


class RoundTimer(Timer):
    """A timer that subtracts run-queue delay. Unlike CPU time, it includes sleeps and waits for I/O."""

    def __init__(self, thread_count: int) -> None:
        super().__init__()
        # With several threads, one thread's run-queue delay says little about the total delay.
        self._subtracts_delay = thread_count == 1 and SCHEDULER_STATISTICS.exists()

    def __enter__(self) -> Self:
        self._statistics = SCHEDULER_STATISTICS.open("rb", buffering=0) if self._subtracts_delay else None
        self._start_times = self._read_times()
        return self

    def __exit__(self, *_: object) -> None:
        elapsed, thread_cpu, process_cpu, queued = (
            end - start for start, end in zip(self._start_times, self._read_times(), strict=True)
        )
        if self._statistics is not None:
            self._statistics.close()
            # The delay of other threads is not measured. If they did the work, CPU time is the best estimate.
            used_other_threads = process_cpu - thread_cpu > (elapsed - queued - thread_cpu) / 20
            elapsed = min(elapsed, process_cpu if used_other_threads else max(process_cpu, elapsed - queued))
        self.seconds += elapsed

    def _read_times(self) -> tuple[float, float, float, float]:
        """Return wall time, thread CPU time, process CPU time and run-queue delay, in seconds."""
        if self._statistics is None:
            return perf_counter(), 0, 0, 0
        # Reading CPU time often triggers preemption, so it must not come between the other two readings.
        thread_cpu, process_cpu = thread_time(), process_time()
        self._statistics.seek(0)
        queued = int(self._statistics.read(100).split()[1]) / 1e9
        return perf_counter(), thread_cpu, process_cpu, queued


def time_round(run: Callable[[Timer], None], repeat_count: int, thread_count: int) -> float:
    """Return the mean seconds of `repeat_count` calls of `run`."""
    # Randomize heap offsets, or the alignment of the weights could favor one revision in every round.
    _padding = [bytearray(random.SystemRandom().randrange(1 << bits)) for bits in (10, 13, 16)]
    timer = RoundTimer(thread_count)
    for _ in range(repeat_count):
        run(timer)
    return timer.seconds / repeat_count
