"""Timing helpers for all benchmark scripts. Times are in seconds."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

MIN_ROUND_SECONDS = 0.03


def time_call(function, *arguments, **keywords):
    """Return the seconds of one call, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def time_minimum(function, repeat_count=5):
    return min(time_call(function)[0] for _ in range(repeat_count))


def time_median(function):
    """Return the median time of as many calls as take `MIN_ROUND_SECONDS`."""
    times = []
    while sum(times) < MIN_ROUND_SECONDS:
        times.append(time_call(function)[0])
    return median(times)


def time_concurrent_calls(function, calls, repeat_count=7):
    """Return the minimum time to run `function` on all argument tuples in `calls`, one thread for each."""
    function(*calls[0])
    with ThreadPoolExecutor(len(calls)) as pool:

        def run_calls():
            futures = [pool.submit(function, *arguments) for arguments in calls[1:]]
            function(*calls[0])
            for future in futures:
                future.result()

        return time_minimum(run_calls, repeat_count)


def time_marginal_epoch(train, extra_epochs=20):
    """Return the time of one additional epoch of `train(epochs)`, and the time of a 1-epoch call."""
    short_seconds = time_median(partial(train, 1))
    while (long_seconds := time_median(partial(train, 1 + extra_epochs))) < 2 * short_seconds:
        extra_epochs *= 2  # noise would dominate a smaller difference
    return (long_seconds - short_seconds) / extra_epochs, short_seconds


def time_python(*arguments, **keywords):
    """Return the seconds and the stdout of a Python process. `keywords` are passed to `subprocess.run`."""
    command = [sys.executable, *map(str, arguments)]
    return time_call(subprocess.check_output, command, stderr=subprocess.PIPE, text=True, **keywords)
