"""Measure the overhead of `fit`: compilation, call time, extra memory and Ctrl-C latency."""

import contextlib
import os
import signal
import tempfile
import threading
import time
import tracemalloc
from functools import partial

import gdbench
from gdbench.tracking.workloads import generate_dataset
from peers.timing import time_call, time_minimum


def fit_model(X, y, batch_size=32, epochs=1, hidden=()):
    return gdbench.fit(X, y, "softmax", batch_size, 1e-3, epochs, hidden=hidden, trace=False, threads=1)


def measure_peak_bytes(function):
    """Return the peak allocation of a second call, since the first may compile."""
    function()
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def measure_interrupt_latency(function, delay_seconds=0.5):
    """Return the seconds from a SIGINT until `function` exits."""
    threading.Timer(delay_seconds, signal.raise_signal, [signal.SIGINT]).start()
    start = time.perf_counter()
    with contextlib.suppress(KeyboardInterrupt):
        function()
    return time.perf_counter() - start - delay_seconds


def main():
    X, y = generate_dataset(40_000, 300, 10, "softmax")
    print(f"first fit, cold cache: {time_call(fit_model, X, y)[0]:.2f} s")
    for row_count in (40_000, 400_000):
        X, y = generate_dataset(row_count, 300, 10, "softmax")
        call_seconds, copy_seconds = time_minimum(partial(fit_model, X, y)), time_minimum(X.copy)
        epoch_seconds = (time_minimum(partial(fit_model, X, y, epochs=6)) - call_seconds) / 5
        memory_fraction = measure_peak_bytes(partial(fit_model, X, y)) / X.nbytes
        print(
            f"{row_count:,} rows: epoch {1e3 * epoch_seconds:.1f} ms, call {1e3 * call_seconds:.1f} ms,",
            f"copying X {1e3 * copy_seconds:.1f} ms, extra memory {memory_fraction:.1%} of X",
        )
    for batch_size in (32, 500, "full"):
        peak_bytes = measure_peak_bytes(partial(fit_model, X[:40_000], y[:40_000], batch_size, hidden=[128]))
        print(f"128 hidden units, 40,000 rows, batch {batch_size}: extra memory {peak_bytes / 1e6:.1f} MB")
    for batch_size in (1, 500, "full"):
        fit_model(X, y, batch_size)
        latency = measure_interrupt_latency(partial(fit_model, X, y, batch_size, 10_000))
        print(f"Ctrl-C at batch {batch_size}: {latency:.3f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["GDBENCH_CACHE"] = cache
        main()
