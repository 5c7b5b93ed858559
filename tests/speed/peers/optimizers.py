"""Benchmark the optimizers against optax on ReLU networks, in microseconds per update."""

from functools import partial
from itertools import product

import jax
import numpy as np
import optax

import gdkernels as gk
from gdbench.data import datasets
from gdbench.tracking.workloads import generate_dataset
from peers.optax_reference import create_optimizer
from peers.timing import time_call

ROW_COUNT, ROUND_COUNT, WEIGHT_DECAY = 3200, 7, 0.01
CASES = {name: (name, {}) for name in ("adamw", "lion", "lamb", "prodigy", "schedule-free-adamw", "muon")}
CASES["adamw, clipped"] = "adamw", {"clip_norm": 0.1}


def compute_loss(tensors, X, y):
    for W, b in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
        X = jax.nn.relu(X @ W + b)
    return optax.softmax_cross_entropy_with_integer_labels(X @ tensors[-2] + tensors[-1], y).mean()


@partial(jax.jit, static_argnums=(0, 1))
def run_optax_epoch(optimizer, evaluate, tensors, X, y, batches):
    def apply_update(carry, rows):
        tensors, state = carry
        changes, state = optimizer.update(jax.grad(compute_loss)(tensors, X[rows], y[rows]), state, tensors)
        return (optax.apply_updates(tensors, changes), state), None

    (tensors, state), _ = jax.lax.scan(apply_update, (tensors, optimizer.init(tensors)), batches)
    return evaluate(state, tensors)


def measure_case(problem, case, batch_size, thread_count):
    """Return the fastest of alternating epochs. Both sides use the same batches and initial weights."""
    (name, options), model = CASES[case], problem.model
    step_size, options = gk.RULES[name].initial_step_size or 1e-4, options | {"weight_decay": WEIGHT_DECAY}
    weights = model.initialize_weights(0, seed=0)
    descent = gk.Descent(
        problem, gk.Method(batch_size, step_size, gk.RULES[name], options), weights, 0, thread_count
    )
    update_count = descent.updates_per_epoch
    trained = descent.snapshots([update_count])[0]
    tensors = [tensor.T.astype(np.float32) for tensor in model.list_tensors(weights)]
    arrays = jax.device_put(
        (tensors, problem.X, problem.y.astype(np.int32), descent.row_order.reshape(-1, batch_size))
    )
    run_peer = partial(run_optax_epoch, *create_optimizer(name, step_size, **options), *arrays)
    expected = np.asarray(run_peer()[0]).T
    error = np.linalg.norm(model.layers(trained)[0][0] - expected) / np.linalg.norm(expected - tensors[0].T)
    assert error < 0.2, f"the weight change of {case} differs from optax's by {error:.0%}"
    times = []
    for _ in range(ROUND_COUNT):
        descent.reset_state()
        seconds, _ = time_call(descent.train_until, update_count)
        times.append((seconds, time_call(lambda: jax.block_until_ready(run_peer()))[0]))
    ours, peer = np.min(times, axis=0) / update_count * 1e6
    estimate = gk.update_seconds(problem, descent.method) * 1e6
    return {
        "gdbench": ours,
        "estimate": estimate,
        "peer": "optax",
        "peer time": peer,
        "speed-up": peer / ours,
    }


def create_problems():
    digits = datasets.read_image_dataset("mnist").train
    pixels = digits.X[:ROW_COUNT].reshape(ROW_COUNT, -1) / np.float32(255)
    yield gk.Problem(pixels, digits.y[:ROW_COUNT], gk.LOSSES["softmax"], gk.Model(784, 10, (128,)))
    yield gk.Problem(
        *generate_dataset(ROW_COUNT, 30, 3, "softmax"), gk.LOSSES["softmax"], gk.Model(30, 3, (64, 64))
    )


def benchmark_optimizers(thread_count):
    for problem, case, batch_size in product(create_problems(), CASES, (32, 400)):
        shape = "-".join(map(str, (problem.feature_count, *problem.model.hidden, problem.output_count)))
        yield {"shape": shape, "rule": case, "batch": str(batch_size)} | measure_case(
            problem, case, batch_size, thread_count
        )
