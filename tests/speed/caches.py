"""Time the cache: twelve variants' kernels with a cold and a warm cache, and verifying 200 MB."""

import os
import tempfile

import numpy as np

from gdkernels.cache import Cache
from peers.timing import time_minimum, time_python

COMPILE_SCRIPT = """
import contextlib, sys, time
import gdbench, gdkernels as gk
from gdbench.tracking.workloads import generate_dataset
X, y = generate_dataset(4_000, 300, 10, "softmax")
start = time.perf_counter()
with gk.compile_in_parallel() if sys.argv[1] == "parallel" else contextlib.nullcontext():
    problem = gk.Problem(X, y, gk.LOSSES["softmax"], gk.Model(300, 10), 1e-4)
    gk.Evaluator(problem), gk.Objective(problem)
    for rule in ("sgd", "adam", "saga"):
        for batch_size in (1, 32, 500, 4_000):
            gk.Descent(problem, gk.Method(batch_size, 0.01, gk.RULES[rule]))
print(f"{time.perf_counter() - start:.2f} s")
"""

if __name__ == "__main__":
    for mode in ("serial", "parallel"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            os.environ["GDBENCH_CACHE"] = directory
            for state in ("cold", "warm"):
                _, stdout = time_python("-c", COMPILE_SCRIPT, mode)
                print(f"twelve variants, {mode}, {state} cache: {stdout.strip()}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        os.environ["GDBENCH_CACHE"] = directory
        cache = Cache("arrays", 10**9)
        cache.store("key", np.random.default_rng(0).random(25_000_000))
        print(f"mapping and verifying 200 MB: {1e3 * time_minimum(lambda: cache.load('key')):.0f} ms")
