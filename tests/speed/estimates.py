"""Print measured seconds divided by estimated seconds. The ratios should be between 0.5 and 2."""

import numpy as np

import gdkernels as gk
from gdbench.tracking.workloads import generate_dataset
from peers.timing import time_minimum

SHAPES = [  # rows, features, outputs, loss, non-zeros per row if sparse
    (400, 13, 1, "logistic", None),
    (40_000, 26, 1, "logistic", None),
    (8_000, 120, 10, "softmax", None),
    (5_000, 784, 10, "softmax", None),
    (8_000, 30_000, 1, "logistic", 30),
]


def measure_update_ratio(problem, method):
    """Return measured / estimated seconds per update, over full epochs of at least 2 estimated ms."""
    descent = gk.Descent(problem, method)
    estimated_seconds = gk.update_seconds(problem, method)
    updates = descent.updates_per_epoch * int(np.ceil(0.002 / estimated_seconds / descent.updates_per_epoch))
    seconds = time_minimum(lambda: descent.train_until(descent.update_count + updates))
    return seconds / updates / estimated_seconds


def report_ratios(row_count, feature_count, output_count, loss, nonzeros_per_row):
    X, y = generate_dataset(row_count, feature_count, output_count, loss, nonzeros_per_row=nonzeros_per_row)
    problem = gk.Problem(X, y, gk.LOSSES[loss], gk.Model(feature_count, output_count), 1e-4)
    evaluator, weights = gk.Evaluator(problem), np.zeros((16, problem.model.size))
    ratio = time_minimum(lambda: evaluator(weights)) / len(weights) / gk.score_seconds(problem)
    print(f"{row_count:,} × {feature_count:,} × {output_count}: evaluation {ratio:.2f}", end="")
    for rule in ("sgd", "adam", "saga"):
        methods = (gk.Method(batch_size, 1e-4, gk.RULES[rule]) for batch_size in (1, 32, 500, row_count))
        print(f"; {rule}", *(f"{measure_update_ratio(problem, method):.2f}" for method in methods), end="")
    print()


if __name__ == "__main__":
    print("Each rule at batch size 1, 32, 500 and full.")
    for shape in SHAPES:
        report_ratios(*shape)
