"""A cancellable thread pool that spreads untimed work over this machine's cores."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MIN_PARALLEL_SECONDS = 1e-3
"""Estimated seconds of training in one run, below which threads would only contend for the GIL."""
HEARTBEAT_SECONDS = 0.1


class _Cancelled(BaseException):
    """Another thread has failed, or the user has pressed Ctrl-C."""


class ThreadPool:
    """`heartbeat` receives `current_variant` periodically, always on the thread that submits the work."""

    def __init__(self, thread_count: int = 1, heartbeat: Callable[[str], None] = lambda name: None) -> None:
        self.thread_count, self._heartbeat = thread_count, heartbeat
        self._is_mapping = self._is_cancelled = False
        self.current_variant = ""
        """The name of the variant whose run started last."""

    def poll(self) -> None:
        """Report progress, or raise if cancelled. Long-running work calls this between its chunks."""
        if self._is_cancelled:
            raise _Cancelled
        if not self._is_mapping:
            self._heartbeat(self.current_variant)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], seconds: float) -> list[Result]:
        """Return `function` of each item. `seconds` is the estimated training time of the longest run."""
        is_parallel = self.thread_count > 1 and len(items) > 1 and seconds >= MIN_PARALLEL_SECONDS
        # Python starts no new threads once the main thread has ended.
        if not is_parallel or self._is_mapping or not threading.main_thread().is_alive():
            return list(map(function, items))
        self._is_mapping, executor = True, ThreadPoolExecutor(self.thread_count)
        try:
            futures = [executor.submit(function, item) for item in items]
            while True:
                done, pending = wait(futures, HEARTBEAT_SECONDS, FIRST_EXCEPTION)
                results = [future.result() for future in futures if future in done]
                if not pending:
                    return results
                self._heartbeat(self.current_variant)
        finally:
            self._is_cancelled = True
            executor.shutdown(cancel_futures=True)
            self._is_mapping = self._is_cancelled = False
