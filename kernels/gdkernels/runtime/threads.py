"""Thread teams that run one kernel, with spin barriers, all-reduce and cancellation on Ctrl-C.

Numba's thread pools need microseconds to start a parallel loop, which is as long as a mini-batch takes.
They also kill forked children, or abort when two threads use them concurrently.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from gdkernels.runtime.buffers import Array, Scalar, allocate_aligned
from gdkernels.runtime.cpu import WORKER_THREAD_NAME
from gdkernels.runtime.spec import ceil_divide
from gdkernels.simd import (
    Index,
    Pointer,
    Register,
    Value,
    call_address,
    constant,
    loop,
    minimum,
    when,
    while_loop,
)

COUNTER_STRIDE = 16  # keeps the counters on separate cache lines
BARRIER_COUNTER_OFFSET, STOP_FLAG_OFFSET, REDUCE_COUNTERS_OFFSET = 0, COUNTER_STRIDE, 2 * COUNTER_STRIDE
SPINS_BEFORE_YIELDING = 40_000  # about 20 µs; on a busy machine a yield can cost a full time slice
MIN_PASS_WORK_PER_THREAD = 2_500_000
MAX_UNINTERRUPTIBLE_WORK = 300_000_000  # multiply-adds that take well under a second


class ThreadContext(NamedTuple):
    """One thread's position in a team, which splits either rows, by `rank`, or features, by `partition`."""

    rank: Scalar
    group_size: Scalar
    partition: Scalar
    partition_count: Scalar
    sync_counters: Array  # indexed by the *_OFFSET constants
    reduce_buffer: Array  # (2, partition_count, reduce_capacity): the partial sums of an all-reduce
    reduce_capacity: Scalar
    yield_address: Scalar  # of sched_yield or SwitchToThread


def is_running(thread: ThreadContext) -> Value:
    stop_flag: Value = (thread.sync_counters + STOP_FLAG_OFFSET).atomic_load()
    return stop_flag == 0


def loop_until_stopped(thread: ThreadContext, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Yield the index of a run-time loop over `range(start, stop, step)` that exits on the stop flag."""
    index = Register(constant(start))
    with while_loop(lambda: (index.get() < stop) & is_running(thread)):
        yield index.get()
        index.add(step)


def partition_range(thread: ThreadContext, start: Index, stop: Index, multiple: int) -> tuple[Value, Value]:
    """Return this rank's (start, stop) in a range that is split into chunks of a multiple of `multiple`."""
    chunk_size = ceil_divide(constant(stop) - start, thread.group_size * multiple) * multiple
    chunk_start = minimum(chunk_size * thread.rank + start, stop)
    return chunk_start, minimum(chunk_start + chunk_size, stop)


def _spin_until(thread: ThreadContext, counter: Pointer, target: Value) -> None:
    """Emit a wait for `counter >= target`. It yields, so a team finishes on fewer cores than threads."""
    spin_count = Register(constant(0))
    with while_loop(lambda: (counter.atomic_load() < target) & is_running(thread)):
        spin_count.add(1)
        with when(spin_count.get() > SPINS_BEFORE_YIELDING):
            call_address(thread.yield_address)


def wait_at_barrier(thread: ThreadContext) -> None:
    """Emit a spin barrier for the `thread.group_size` threads that partition the batch."""
    with when(thread.group_size > 1):
        counter = thread.sync_counters + BARRIER_COUNTER_OFFSET
        generation = counter.atomic_increment() // thread.group_size
        _spin_until(thread, counter, (generation + 1) * thread.group_size)


def all_reduce_sum(
    thread: ThreadContext, buffer: Pointer, iterate_offsets: Callable[[], Iterator[Value]], lanes: int
) -> None:
    """Emit an in-place sum over all partitions. They add in the same order, and so agree bit for bit."""
    counter = thread.sync_counters + REDUCE_COUNTERS_OFFSET + thread.partition * COUNTER_STRIDE
    generation = counter[0] + 1
    # Double buffering: a thread is at most one all-reduce ahead of the others.
    slots = thread.reduce_buffer + (generation & 1) * thread.partition_count * thread.reduce_capacity

    def iterate_slots() -> Iterator[tuple[Value, Pointer]]:
        slot_offset = Register(constant(0))
        for offset in iterate_offsets():
            yield offset, slots + slot_offset.get()
            slot_offset.add(lanes)

    for offset, slot in iterate_slots():
        slot[thread.partition * thread.reduce_capacity] = buffer.load(offset, lanes)
    counter.atomic_store(generation)
    for partition in loop(0, thread.partition_count):
        peer_counter = thread.sync_counters + REDUCE_COUNTERS_OFFSET + partition * COUNTER_STRIDE
        _spin_until(thread, peer_counter, generation)
    for offset, slot in iterate_slots():
        total = Register(slot.load(0, lanes))
        for partition in loop(1, thread.partition_count):
            total.add(slot.load(partition * thread.reduce_capacity, lanes))
        buffer[offset] = total.get()


@cache
def _get_yield_address() -> int | None:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value


def choose_thread_count(max_threads: int, pass_work: float) -> int:
    """Return the number of threads whose start-up a pass of `pass_work` multiply-adds amortizes."""
    return max(1, min(max_threads, int(pass_work // MIN_PASS_WORK_PER_THREAD)))


class _Worker:
    """A thread that runs one call at a time. ThreadPoolExecutor rejects work once the main thread exits."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Callable[..., None], tuple[Any, ...]] | None] = SimpleQueue()
        self._results: SimpleQueue[Exception | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run_calls, name=WORKER_THREAD_NAME, daemon=True)
        self.thread.start()

    def _run_calls(self) -> None:
        for kernel, arguments in iter(self.calls.get, None):
            try:
                self._results.put(kernel(*arguments))
            except Exception as error:
                self._results.put(error)

    def wait_for_result(self) -> None:
        while True:
            with suppress(Empty):
                if error := self._results.get(timeout=0.1):  # on Windows, Ctrl-C needs the timeout
                    raise error
                return


def _stop_workers(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.calls.put(None)


class ThreadTeam:
    """`group_size * partition_count` threads, their contexts and their synchronization buffers."""

    def __init__(
        self, precision: str, group_size: int = 1, partition_count: int = 1, reduce_capacity: int = 0
    ) -> None:
        self._counters = allocate_aligned(REDUCE_COUNTERS_OFFSET + partition_count * COUNTER_STRIDE, np.int64)
        reduce_buffer = allocate_aligned(2 * partition_count * reduce_capacity, precision)
        shared_fields = self._counters, reduce_buffer, reduce_capacity, _get_yield_address()
        self.contexts = [
            ThreadContext(rank, group_size, partition, partition_count, *shared_fields)
            for rank in range(group_size)
            for partition in range(partition_count)
        ]
        self._workers: list[_Worker] = []  # started lazily
        weakref.finalize(self, _stop_workers, self._workers).atexit = False

    def run_kernel(self, kernel: Callable[..., None], calls: Sequence[tuple[Any, ...]], work: float) -> None:
        """Call `kernel` concurrently with each argument tuple in `calls`, for `work` multiply-adds.

        Python handles Ctrl-C only outside a kernel, so the calling thread takes part only in short work.
        """
        inline_count = 1 if work < MAX_UNINTERRUPTIBLE_WORK else 0
        if inline_count == len(calls):
            kernel(*calls[0])
            return
        workers, worker_calls = self._workers, calls[inline_count:]
        try:
            workers[:] = [worker for worker in workers if worker.thread.is_alive()]  # none survives a fork
            while len(workers) < len(worker_calls):
                workers.append(_Worker())
            for worker, arguments in zip(workers, worker_calls, strict=False):
                worker.calls.put((kernel, arguments))
            if inline_count:
                kernel(*calls[0])
            for worker in workers[: len(worker_calls)]:
                worker.wait_for_result()
        except BaseException:
            self._counters[STOP_FLAG_OFFSET] = 1
            _stop_workers(workers)
            while workers:
                workers.pop().thread.join()
            self._counters[:] = 0
            raise
