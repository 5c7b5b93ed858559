"""Benchmark the classic experiment on MNIST against the same training in plain NumPy, without figures."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from peers.timing import time_python

RATE, PENALTY = 1e-4, 0.01
VARIANTS = ((41_000, 200), (500, 50 * 82), (1, 500))  # batch size, updates


def compute_softmax(X, W, b):
    e = np.exp(X @ W + b)
    return e / e.sum(1, keepdims=True)


def train_with_numpy(images, labels):
    """Return the seconds of training and evaluation."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(images))[:42_000]
    X, y = images.reshape(-1, 784)[rows].astype(float), labels[rows]
    X -= X[:-1000].mean(0)
    X = X @ np.linalg.eigh(X[:-1000].T @ X[:-1000])[1][:, :-301:-1]
    X /= X[:-1000].std(0)
    X, T, X_test, y_test = X[:-1000], np.eye(10)[y[:-1000]], X[-1000:], y[-1000:]
    initial_weights, costs, start_time = rng.standard_normal((300, 10)) / 28, [], time.perf_counter()
    for batch_size, updates in VARIANTS:
        W, b = initial_weights.copy(), np.zeros(10)
        for update in range(updates):
            offset = update % (len(X) // batch_size) * batch_size
            if offset == 0 and batch_size < len(X):
                order = rng.permutation(len(X))
            rows = order[offset : offset + batch_size] if batch_size < len(X) else slice(None)
            x = X[rows]
            residual = T[rows] - compute_softmax(x, W, b)
            W += RATE * (x.T @ residual - PENALTY * W)
            b += RATE * (residual.sum(0) - PENALTY * b)
            costs.append(-np.log(compute_softmax(X_test, W, b)[np.arange(1000), y_test]).mean())
    return time.perf_counter() - start_time


def benchmark_classic(thread_count):
    # Imported here to keep them out of the NumPy script's start-up time.
    import gdbench
    from gdbench.data import datasets
    from peers.comparison import create_result_row

    mnist = datasets.read_image_dataset("mnist").train

    def time_gdbench(*arguments):
        with tempfile.TemporaryDirectory() as directory:
            total, _ = time_python("-m", "gdbench", *arguments, "--threads", thread_count, "--out", directory)
            runs = gdbench.load(next(Path(directory).glob("**/meta.json")).parent).runs
        return total, runs.train_seconds.sum() + runs.eval_seconds.sum()

    def measure_round():
        with tempfile.TemporaryDirectory() as scratch:
            np.savez(digits := Path(scratch, "digits.npz"), images=mnist.X, labels=mnist.y)
            numpy_total, stdout = time_python("-m", __name__, digits)
        total, training = time_gdbench("reproduce", "classic", "--data", "mnist")
        return numpy_total, float(stdout), total, training, time_gdbench("compare", "mnist", "--pca", 300)[0]

    # The first round may fill the caches, and the median excludes it.
    rounds = [measure_round() for _ in range(3)]
    numpy_total, numpy_training, total, training, comparison = np.median(rounds, axis=0)
    for name, seconds, peer_seconds in (
        ("training and evaluation", training, numpy_training),
        ("reproduce, total", total, numpy_total),
        ("compare, total", comparison, numpy_training),
    ):
        yield {"measurement": name} | create_result_row(seconds, "NumPy", peer_seconds)


if __name__ == "__main__":
    print(train_with_numpy(**np.load(sys.argv[1])))
