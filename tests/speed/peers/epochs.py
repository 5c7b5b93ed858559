"""Benchmark epochs of plain SGD against the peers and the lower bounds, on dense and sparse rows."""

from functools import partial
from itertools import product

import numpy as np

from gdbench.tracking.workloads import generate_dataset
from peers.comparison import compare_linear_peers, fit_job
from peers.linear_peers import Job, create_linear_peers
from peers.roofline import measure_multiply_add_rate, measure_read_seconds, measure_update_latency
from peers.timing import time_marginal_epoch

HEADLINE_SHAPE = (40_000, 300, 10)  # rows, features, outputs
OTHER_SHAPES = [
    (60_000, 784, 10),
    (40_000, 300, 1),
    (200_000, 20, 3),
    (20_000, 784, 47),
    (2_000, 5_000, 1),
    (1_000, 30, 1),
    (1_000_000, 100, 1),
]


def select_batch_sizes(row_count):
    """Return {label: the nearest batch size that divides `row_count`}, as JAX's scan requires."""
    divisors = np.array([size for size in range(1, 1_001) if row_count % size == 0])
    nearest = {str(size): int(divisors[abs(np.log(divisors / size)).argmin()]) for size in (1, 32, 500)}
    return nearest | {"full": row_count}


def compute_lower_bound(job, thread_count, read_seconds):
    """Return an epoch's lower bound in seconds and its bottleneck. `read_seconds` is keyed by shuffling."""
    row_count, feature_count = job.X.shape
    multiply_adds = 2 * row_count * feature_count * job.output_count
    bounds = {
        "multiply-adds": multiply_adds / (thread_count * measure_multiply_add_rate(job.X.dtype)),
        "memory": read_seconds[job.batch_size < row_count],
    }
    if job.batch_size == 1:
        bounds["latency"] = row_count * measure_update_latency(job.loss, job.output_count, job.X.dtype)
    return {"lower bound": max(bounds.values()), "bottleneck": max(bounds, key=bounds.get)}


def measure_shape(shape, loss, dtype, thread_count, round_count=3):
    """Yield a result row for each batch size. `shape` is (rows, features, outputs)."""
    X, y = generate_dataset(*shape, loss, dtype)
    y[: shape[2]] = range(shape[2])  # with few features, some class might not occur
    read_seconds = {shuffled: measure_read_seconds(X, shuffled, thread_count) for shuffled in (False, True)}
    for label, batch_size in select_batch_sizes(len(X)).items():
        job = Job(X, y, loss, shape[2], batch_size, step_size=min(1e-3, 0.1 / shape[1]))
        row = {"shape": " × ".join(f"{n:,}" for n in shape), "loss": loss, "dtype": dtype, "batch": label}
        row |= compare_linear_peers(job, create_linear_peers(job), thread_count, round_count)
        row |= compute_lower_bound(job, thread_count, read_seconds)
        if shape == HEADLINE_SHAPE:
            train = partial(fit_job, job, threads=thread_count, intercept=True)
            row["with intercept"] = np.median([time_marginal_epoch(train)[0] for _ in range(3)])
        yield row


def benchmark_headline(thread_count):
    yield from measure_shape(HEADLINE_SHAPE, "softmax", "float32", thread_count, round_count=9)


def benchmark_grid(thread_count):
    yield from measure_shape(HEADLINE_SHAPE, "softmax", "float64", thread_count)
    for shape, dtype in product(OTHER_SHAPES, ("float32", "float64")):
        for loss in ("softmax",) if shape[2] > 1 else ("logistic", "squared"):
            yield from measure_shape(shape, loss, dtype, thread_count, 1 if np.prod(shape) >= 1e8 else 3)


def benchmark_fresh(thread_count):
    """Yield rows for unseeded random shapes, which the kernels were not tuned for."""
    rng = np.random.default_rng()
    for _ in range(8):
        feature_count, output_count = int(2 ** rng.uniform(1, 11)), int(2 ** rng.uniform(0, 6))
        multiply_adds = 2 ** rng.uniform(21, 26)
        row_count = 4_000 * int(np.clip(multiply_adds / (4_000 * feature_count * output_count), 1, 50))
        loss = "softmax" if output_count > 1 else str(rng.choice(["logistic", "squared"]))
        dtype = str(rng.choice(["float32", "float64"]))
        yield from measure_shape((row_count, feature_count, output_count), loss, dtype, thread_count)


def benchmark_classes(thread_count):
    """Yield rows for many classes on few features."""
    for dtype in ("float32", "float64"):
        yield from measure_shape((108_000, 9, 42), "softmax", dtype, thread_count)


def benchmark_sparse(thread_count):
    for dtype in ("float32", "float64"):
        X, y = generate_dataset(200_000, 47_000, 1, "logistic", dtype, nonzeros_per_row=75)
        yield {"dtype": dtype} | compare_linear_peers(Job(X, y, "logistic", 1, 1, 1e-2), {}, thread_count, 3)
