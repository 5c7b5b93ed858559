"""Benchmark epochs of ReLU networks against the peers and the multiply-add bound, in microseconds per row."""

import tempfile
from functools import partial
from itertools import pairwise, product

import numpy as np
import pandas as pd

import gdbench
import gdkernels as gk
from gdbench.config import DataSpec
from gdbench.data import datasets, prepare_dataset
from gdbench.tracking.workloads import generate_dataset
from peers.comparison import create_result_row, time_alternating, time_peer_epoch
from peers.network_peers import STEP_SIZE, NetworkJob, create_jax_epoch, create_network_peers
from peers.roofline import measure_multiply_add_rate
from peers.timing import time_python

ROW_COUNT, PER_SAMPLE_ROW_COUNT = 16_000, 1_000


def count_multiply_adds(widths):
    """Return the count per row: forward and weight gradient in every layer, backward in all but the first."""
    sizes = [inputs * outputs for inputs, outputs in pairwise(widths)]
    return 3 * sum(sizes) - sizes[0]


def create_initial_layers(widths):
    model = gk.Model(widths[0], widths[-1], widths[1:-1])
    return model.layers(model.initialize_weights(0, seed=0).astype(np.float32))


def fit_network(job, epochs, **options):
    options |= {"hidden": job.hidden, "start": job.layers, "rule": job.rule, "l2": 0, "trace": False}
    return gdbench.fit(job.X, job.y, "softmax", job.batch_size, STEP_SIZE, epochs, **options)


def compare_network_peers(job, thread_count, round_count):
    """Return the result row of `job`. Weights are compared by norm, since rounding flips some ReLU units."""
    row_count, initial_weights, timers = len(job.X), job.layers[0][0], {}
    train = partial(fit_network, job, threads=thread_count)
    expected = train(1, shuffle=False).layers[0][0]
    for name, run_epoch in create_network_peers(job).items():
        actual = run_epoch(np.arange(row_count))
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected - initial_weights)
        assert error < 0.2, f"the weight change of {name} differs from gdbench's by {error:.0%}"
        timers[name] = partial(time_peer_epoch, run_epoch, row_count, job.batch_size)
    row = time_alternating(train, timers, thread_count, round_count, extra_epochs=4)
    del row["first call"]
    return {
        key: value if key in ("peer", "speed-up") else value / row_count * 1e6 for key, value in row.items()
    }


def measure_network(X, y, hidden, thread_count, round_count):
    """Yield a result row for each rule and batch size."""
    widths = (X.shape[1], *hidden, y.max() + 1)
    layers, shape = create_initial_layers(widths), "-".join(map(str, widths))
    lower_bound = count_multiply_adds(widths) / (thread_count * measure_multiply_add_rate("float32")) * 1e6
    for rule, batch_size in product(("sgd", "adam"), (1, 32, 500, len(X))):
        row_count = PER_SAMPLE_ROW_COUNT if batch_size == 1 else len(X)
        job = NetworkJob(X[:row_count], y[:row_count], layers, batch_size, rule)
        row = {"shape": shape, "rule": rule, "batch": "full" if batch_size == len(X) else str(batch_size)}
        yield row | compare_network_peers(job, thread_count, round_count) | {"lower bound": lower_bound}


def benchmark_mnist(thread_count):
    """Yield rows for MNIST. The lower bound includes the zero pixels, which gdbench skips."""
    digits = datasets.read_image_dataset("mnist").train
    X = digits.X[:ROW_COUNT].reshape(ROW_COUNT, -1) / np.float32(255)
    yield from measure_network(X, digits.y[:ROW_COUNT].astype(np.int64), (128,), thread_count, 3)


def benchmark_small(thread_count):
    yield from measure_network(*generate_dataset(ROW_COUNT, 30, 3, "softmax"), (64, 64), thread_count, 5)


def benchmark_dense(thread_count):
    yield from measure_network(*generate_dataset(ROW_COUNT, 784, 10, "softmax"), (128,), thread_count, 3)


def benchmark_fresh(thread_count):
    """Yield rows for unseeded random widths and depths, which the kernels were not tuned for."""
    rng = np.random.default_rng()
    for _ in range(3):
        feature_count, output_count = int(2 ** rng.uniform(2, 10)), int(2 ** rng.uniform(1.6, 5))
        hidden = tuple(int(2 ** rng.uniform(2, 9)) for _ in range(rng.integers(1, 5)))
        X, y = generate_dataset(4_000, feature_count, output_count, "softmax")
        y[:output_count] = range(output_count)  # each class must occur, also among the per-sample rows
        yield from measure_network(X, y, hidden, thread_count, 1)


def benchmark_compare(thread_count):
    """Yield the seconds of a warm `compare`, against JAX's for only the updates of its trials and runs."""
    command = "-m", "gdbench", "compare", "mnist-5k", "--hidden", 128, "--rules", "sgd,adam"
    for _ in ("cold", "warm"):
        with tempfile.TemporaryDirectory() as directory:
            seconds, _ = time_python(*command, "--out", directory)
            results = gdbench.load(directory)
    dataset, jax_seconds = prepare_dataset(DataSpec(source="mnist-5k"), "float32"), 0
    layers, row_count = create_initial_layers((784, 128, 10)), len(dataset.X)
    runs = pd.concat([results.trials, results.runs]).fillna({"batch_size": row_count})
    for (rule, batch_size), updates in runs.groupby(["rule", "batch_size"]).updates.sum().items():
        job = NetworkJob(dataset.X, dataset.y.astype(np.int64), layers, int(batch_size), rule)
        run_epoch = create_jax_epoch(job)
        run_epoch(np.arange(row_count))
        jax_seconds += updates * batch_size / row_count * time_peer_epoch(run_epoch, row_count, batch_size)
    row = {"measurement": "compare, total", "outcome": results.verdict.outcome, "passes": runs.epochs.sum()}
    yield row | create_result_row(seconds, "JAX", jax_seconds)
