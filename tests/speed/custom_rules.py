"""Time the example rules against the built-in Adam, and compare their weights with optax's and PyTorch's."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import gdkernels as gk
from gdbench.tracking.workloads import generate_dataset
from peers.timing import time_minimum

EXAMPLES = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "rules.py"))
LION, ADAMW = gk.Rule.from_function(EXAMPLES["lion"]), gk.Rule.from_function(EXAMPLES["adamw"])
UPDATE_COUNT, STEP_SIZE = 50, 0.01


def create_problem(row_count, feature_count, dtype):
    X, y = generate_dataset(row_count, feature_count, 10, "softmax", dtype)
    return gk.Problem(X, y, gk.LOSSES["softmax"], gk.Model(feature_count, 10), 1e-4)


def time_epoch(problem, batch_size, rule):
    descent = gk.Descent(problem, gk.Method(batch_size, 1e-4, rule))
    return time_minimum(lambda: descent.train_until(descent.update_count + descent.updates_per_epoch), 9)


def train_optax_lion(objective, weights):
    import jax
    import optax

    jax.config.update("jax_enable_x64", True)
    lion = optax.lion(STEP_SIZE, b1=0.9, b2=0.99, weight_decay=0)
    state = lion.init(weights)
    for _ in range(UPDATE_COUNT):
        updates, state = lion.update(objective(weights)[1], state, weights)
        weights = weights + np.asarray(updates)
    return weights


def train_torch_adamw(objective, weights):
    import torch

    tensor = torch.tensor(weights)
    adamw = torch.optim.AdamW([tensor], STEP_SIZE, weight_decay=0.01)
    for _ in range(UPDATE_COUNT):
        tensor.grad = torch.tensor(objective(tensor.numpy())[1])
        adamw.step()
    return tensor.numpy()


if __name__ == "__main__":
    large, small = create_problem(10_000, 300, "float32"), create_problem(501, 20, "float64")
    for batch_size in (1, 32, 500, large.row_count):
        ratio = time_epoch(large, batch_size, LION) / time_epoch(large, batch_size, gk.RULES["adam"])
        print(f"Lion's epoch at batch {batch_size:,}: {ratio:.2f} times Adam's")
    for rule, library, train_peer in ((LION, "optax", train_optax_lion), (ADAMW, "torch", train_torch_adamw)):
        if find_spec(library):
            actual = gk.Descent(small, gk.Method(small.row_count, STEP_SIZE, rule)).snapshots([UPDATE_COUNT])[
                0
            ]
            expected = train_peer(gk.Objective(small), np.zeros(small.model.size))
            print(f"{rule.name} differs from {library}'s by at most {abs(actual - expected).max():.1e}")
