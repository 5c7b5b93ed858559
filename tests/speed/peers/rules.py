"""Check each update rule against torch.optim, and time it against the same rule in JAX."""

import jax
import jax.numpy as jnp
import numpy as np

import gdkernels as gk
from gdbench.tracking.workloads import generate_dataset
from peers.comparison import compare_linear_peers, fit_job
from peers.epochs import HEADLINE_SHAPE, select_batch_sizes
from peers.linear_peers import HAS_TORCH, L2, Job, compute_jax_residuals

TORCH_RULES = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adagrad": ("Adagrad", {}),
    "rmsprop": ("RMSprop", {}),
    "adam": ("Adam", {}),
}


def measure_difference_from_torch(rule):
    """Return the largest difference in a weight after each of 30 epochs of 7 updates, in float64."""
    import torch

    name, options = TORCH_RULES[rule]
    job = Job(*generate_dataset(224, 13, 10, "softmax", "float64"), "softmax", 10, 32, step_size=0.01)
    W = torch.zeros(10, 13, dtype=torch.float64, requires_grad=True)
    optimizer = getattr(torch.optim, name)([W], lr=job.step_size, weight_decay=L2, **options)
    max_difference = 0.0
    for epoch in range(1, 31):
        for x, t in zip(*(torch.from_numpy(array).split(32) for array in (job.X, job.y)), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(x @ W.T, t).backward()
            optimizer.step()
        coef = fit_job(job, epoch, 1, rule=rule, shuffle=False).coef
        max_difference = max(max_difference, abs(coef - W.detach().numpy()).max())
    assert max_difference < 1e-9, f"{rule} differs from torch.optim by {max_difference}"
    return max_difference


def compute_direction(rule, g, m, v, t):
    if rule in ("momentum", "nesterov"):
        m = 0.9 * m + g
        return m if rule == "momentum" else g + 0.9 * m, m, v
    if rule == "adagrad":
        v = v + g * g
        return g / (jnp.sqrt(v) + 1e-10), m, v
    if rule == "rmsprop":
        v = 0.99 * v + 0.01 * g * g
        return g / (jnp.sqrt(v) + 1e-8), m, v
    if rule == "adam":
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v
    return g + m if rule in ("svrg", "saga") else g, m, v


def create_jax_epoch(job, rule):
    """Return `run_epoch(order)`. SVRG and SAGA store residuals, as gdbench does."""
    jax.config.update("jax_enable_x64", False)
    row_count = len(job.X)

    @jax.jit
    def run_updates(W, X, y, table, order):
        # An epoch visits each row once, so the table can be read before the scan and written after it.
        def apply_update(state, batch):
            (W, m, v, t), (rows, stored) = state, batch
            x = X[rows]
            residuals = compute_jax_residuals(job, W, x, y[rows])
            gradient_sum = (residuals if stored is None else residuals - stored).T @ x
            direction, m, v = compute_direction(rule, gradient_sum / job.batch_size + L2 * W, m, v, t)
            if rule == "saga":
                m = m + gradient_sum / row_count
            return (W - job.step_size * direction, m, v, t + 1), residuals if rule == "saga" else None

        table, m = table if rule == "saga" else None, jnp.zeros_like(W)
        if rule == "svrg":
            table = compute_jax_residuals(job, W, X, y)
            m = table.T @ X / row_count
        state, batches = (W, m, jnp.zeros_like(W), 1.0), order.reshape(-1, job.batch_size)
        if job.batch_size == row_count:
            return apply_update(state, (slice(None), table))
        stored = None if table is None else table[batches]
        state, residuals = jax.lax.scan(apply_update, state, (batches, stored))
        return state, None if residuals is None else table.at[batches].set(residuals)

    weights, table = jnp.array(job.create_zero_weights()), jnp.zeros((row_count, job.output_count))
    data = weights, jnp.array(job.X), jnp.array(job.y), table
    return lambda order: np.asarray(run_updates(*data, order)[0][0])


def benchmark_rules(thread_count):
    X, y = generate_dataset(*HEADLINE_SHAPE, "softmax", "float32")
    for rule in gk.RULES:
        difference = {}
        if HAS_TORCH and rule in TORCH_RULES:
            difference["from torch.optim"] = measure_difference_from_torch(rule)
        for label, batch_size in select_batch_sizes(len(X)).items():
            job = Job(X, y, "softmax", HEADLINE_SHAPE[2], batch_size, step_size=1e-4)
            peers, round_count = {"JAX": create_jax_epoch(job, rule)}, 3 if batch_size > 1 else 1
            row = compare_linear_peers(job, peers, thread_count, round_count, rule=rule)
            yield {"rule": rule, "batch": label} | row | difference
