"""Time the overhead of each kernel call on a tiny problem, and batched evaluation on a large one."""

import timeit
from functools import partial

import numpy as np

import gdkernels as gk
from gdbench.tracking.workloads import generate_dataset


def time_microseconds(function, call_count):
    return min(timeit.repeat(function, number=call_count, repeat=7)) / call_count * 1e6


def create_problem(row_count, feature_count):
    X, y = generate_dataset(row_count, feature_count, 1, "logistic")
    return gk.Problem(X, y, gk.LOSSES["logistic"], gk.Model(feature_count, 1), 1e-4)


def report_call_overhead():
    problem, method = create_problem(100, 10), gk.Method(32, 0.01, gk.RULES["adam"])
    descent, evaluator, weights = gk.Descent(problem, method), gk.Evaluator(problem), np.zeros((1, 11))
    for name, function in {
        "Descent(...)": lambda: gk.Descent(problem, method),
        "Evaluator(...)": lambda: gk.Evaluator(problem),
        "reset_state()": descent.reset_state,
        "reset_state(seed=, method=)": lambda: descent.reset_state(seed=3, method=method),
        "train_until": lambda: descent.train_until(descent.update_count + 1),
        "snapshots": lambda: descent.snapshots([descent.update_count + 1]),
        "evaluator(weights)": lambda: evaluator(weights),
    }.items():
        print(f"{name}: {time_microseconds(function, 200):.1f} µs")


def report_batched_evaluation():
    evaluator = gk.Evaluator(create_problem(100_000, 300))
    for count in (1, 8):
        milliseconds = time_microseconds(partial(evaluator, np.zeros((count, 301))), 1) / count / 1e3
        print(f"Evaluating 100,000 × 300, {count} per call: {milliseconds:.1f} ms per weight vector")


if __name__ == "__main__":
    report_call_overhead()
    report_batched_evaluation()
