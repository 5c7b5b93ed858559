"""Time the overhead of a custom solver: `task.gradient`, and a JAX function that is jitted inside it."""

import statistics
from importlib.util import find_spec

import numpy as np

import gdkernels as gk
from gdbench.plugins import Solver

ROW_COUNT, UPDATE_COUNT = 4000, 200


def time_solver(solver, feature_count, batch_size):
    """Return the median seconds of `UPDATE_COUNT` updates."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(ROW_COUNT, feature_count)).astype(np.float32), rng.normal(size=ROW_COUNT)
    problem = gk.Problem(X, y, gk.LOSSES["squared"], gk.Model(feature_count, 1))
    weights, method = np.zeros(problem.model.size), gk.Method(batch_size, 1e-4)
    with Solver.from_source(solver).open_runner(problem, method, weights, 0, UPDATE_COUNT, 1) as runner:
        return statistics.median(runner.time_replay([UPDATE_COUNT])[0] for _ in range(7))


def run_sgd(task, step):
    weights = task.weights
    for rows in task.batches():
        weights -= step * task.gradient(weights, rows)
        yield weights


def create_jax_solver(jit_inside):
    import jax

    def jit_update():
        return jax.jit(lambda weights, X, y: weights.at[0, :-1].add(1e-4 * (y - X @ weights[0, :-1]) @ X))

    shared_update = jit_update()

    def run_solver(task):
        update, weights = jit_update() if jit_inside else shared_update, task.weights
        for rows in task.batches():
            weights = update(weights, task.X[rows], task.y[rows])
            yield weights

    return run_solver


if __name__ == "__main__":
    for feature_count, batch_size in ((10, 1), (30, 32), (784, 500)):
        seconds = time_solver(run_sgd, feature_count, batch_size) / UPDATE_COUNT
        print(f"NumPy, {feature_count} features, batch {batch_size}: {seconds * 1e6:.0f} µs per update")
    if find_spec("jax"):
        for location, jit_inside in (("at module level", False), ("inside", True)):
            seconds = time_solver(create_jax_solver(jit_inside), 30, 32)
            print(f"JAX, jitted {location}: {seconds * 1e3:.1f} ms for {UPDATE_COUNT} updates")
