"""Benchmark time to target on the classic data: the best tuned variant against scikit-learn's solvers."""

import warnings
from statistics import median

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import gdbench
import gdkernels as gk
from gdbench.config import DataSpec
from gdbench.data import prepare_dataset
from peers.comparison import create_result_row
from peers.timing import time_call

DATA = {"source": "mnist", "rows": 42_000, "test_rows": 1_000, "pca": 300}
SWEEP = {"batch_sizes": [32, 500], "rules": ["sgd", "saga"], "schedules": ["constant", "cosine"]}
L2 = 1e-4
MAX_ITERATIONS = {"lbfgs": 512, "newton-cg": 32, "saga": 8, "sag": 8}


def time_sklearn_solver(data, solver, target):
    """Return the seconds of the fewest iterations that reach `target`. The cost need not stay below it."""
    linear = gk.Model(data.X.shape[1], data.output_count)
    evaluator = gk.Evaluator(gk.Problem(data.X, data.y, gk.LOSSES[data.loss], linear, L2))
    X = np.array(data.X)

    def run_solver(iterations):
        model = LogisticRegression(C=1 / (L2 * len(X)), solver=solver, max_iter=iterations, tol=1e-12)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            seconds, _ = time_call(model.fit, X, data.y)
        return seconds, evaluator(linear.flatten_layers([(model.coef_, model.intercept_)])[None]).cost[
            0
        ] <= target

    low, high = 0, 4
    while not run_solver(high)[1]:
        low, high = high, 2 * high
        if high > MAX_ITERATIONS[solver]:
            return np.inf
    while high - low > 1:
        middle = (high + low) // 2
        low, high = (low, middle) if run_solver(middle)[1] else (middle, high)
    return median(run_solver(high)[0] for _ in range(3))


def benchmark_solutions(thread_count):
    data = prepare_dataset(DataSpec(**DATA), "float32")
    for gap in (1e-2, 1e-4):
        study = {"data": DATA, "sweep": SWEEP, "gap": gap, "seeds": 3, "epochs": 200}
        results = gdbench.run(study, threads=thread_count)
        best, meta = results.summary.sort_values("seconds_to_target").iloc[0], results.meta
        optimum = meta["optimum"]["train_cost"]
        target = optimum + gap * (meta["start_cost"] - optimum)
        peer_times = {solver: time_sklearn_solver(data, solver, target) for solver in MAX_ITERATIONS}
        peer = min(peer_times, key=peer_times.get)
        row = {"gap": gap, "variant": best.variant, "tuning": meta["seconds"]["tuning"]}
        yield row | create_result_row(best.seconds_to_target, peer, peer_times[peer]) | peer_times
