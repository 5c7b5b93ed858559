"""Time `fit`'s default thread count against one thread, with concurrent fits. The target ratio is 1.25."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import joblib

import gdbench
import gdkernels as gk
from gdbench.tracking.workloads import generate_dataset
from peers.timing import time_minimum


@cache
def get_dataset():
    return generate_dataset(20_000, 300, 10, "softmax")


def fit_model(batch_size, thread_count):
    gdbench.fit(*get_dataset(), "softmax", batch_size, 0.01, 30, trace=False, threads=thread_count)


def fit_in_processes(job_count, *arguments):
    from shared_cores import fit_model  # pickled by reference, so each worker keeps its cached data set

    joblib.Parallel(job_count)(joblib.delayed(fit_model)(*arguments) for _ in range(job_count))


def fit_in_threads(job_count, *arguments):
    with ThreadPoolExecutor(job_count) as pool:
        for future in [pool.submit(fit_model, *arguments) for _ in range(job_count)]:
            future.result()


if __name__ == "__main__":
    modes = {
        "single fit": fit_model,
        "joblib.Parallel": partial(fit_in_processes, gk.count_physical_cores()),
        "Python threads": partial(fit_in_threads, gk.count_physical_cores()),
    }
    for name, run_fits in modes.items():
        for batch_size in (32, 500, "full"):
            serial, default = (time_minimum(partial(run_fits, batch_size, count), 3) for count in (1, None))
            print(f"{name}, batch {batch_size}: {default / serial:.2f} of one thread's {serial:.3f} s")
