"""The solvers in examples/ find the minimum. Those that need PyTorch or optax skip without them."""

from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize

import gdkernels as gk
from gdbench.plugins import Solver
from gdbench.plugins.task import Task

EXAMPLES = Path(__file__).parents[2] / "examples"


def compute_remaining_gap(reference, problem, initial_weights, method, updates):
    """Return the solver's final optimality gap, relative to the initial one, at the nearest local minimum."""
    with Solver.from_source(f"{EXAMPLES}/{reference}").open_runner(
        problem, method, initial_weights, 0, updates, 1
    ) as runner:
        (final_weights,) = runner.take_snapshots([updates]).weights
    task = Task(problem, method, initial_weights, 0, 1)

    def compute_cost(flat_weights):
        return task.cost(problem.model.to_solver_format(flat_weights))

    min_cost = minimize(compute_cost, final_weights).fun
    return (compute_cost(final_weights) - min_cost) / (compute_cost(initial_weights) - min_cost)


@pytest.mark.parametrize("hidden", [(), (3,)])
@pytest.mark.parametrize(
    ("reference", "library"),
    [("solvers.py:polyak", "numpy"), ("with_torch.py:radam", "torch"), ("with_optax.py:adabelief", "optax")],
)
def test_example_optimizer_trains_both_models_with_schedule(create_problem, reference, library, hidden):
    pytest.importorskip(library)
    method = gk.Method(25, 0.2, schedule="cosine", horizon=300, warmup=5)
    assert compute_remaining_gap(reference, *create_problem("softmax", hidden), method, 300) < 0.01


@pytest.mark.parametrize("loss", ["squared", "logistic", "softmax"])
@pytest.mark.parametrize("reference", ["solvers.py:scikit_learn", "solvers.py:signum"])
def test_example_solver_finds_linear_model_minimum(create_problem, reference, loss):
    assert compute_remaining_gap(reference, *create_problem(loss), gk.Method(50, 0.1), 300) < 0.01


def test_torch_and_jax_differentiate_through_layers(create_problem):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    problem, initial_weights = create_problem(hidden=(3,), dtype=np.float32)
    task = Task(problem, gk.Method(50, 0.1), initial_weights, 0, 1)

    def compute_cost(weights, X, y):
        (hidden_matrix, biases), (output_matrix, intercept) = task.layers(weights)
        errors = ((X @ hidden_matrix.T + biases).clip(min=0) @ output_matrix.T + intercept)[:, 0] - y
        return (errors**2).mean() + task.l2 / 2 * ((hidden_matrix**2).sum() + (output_matrix**2).sum())

    weights = torch.tensor(task.weights, requires_grad=True)
    compute_cost(weights, torch.tensor(task.X), torch.tensor(task.y)).backward()
    np.testing.assert_allclose(weights.grad, task.gradient(weights, torch.arange(50)), atol=1e-5)
    weights = jax.numpy.asarray(task.weights)
    jax_gradient = jax.jit(jax.grad(compute_cost))(weights, task.X, task.y)
    np.testing.assert_allclose(jax_gradient, task.gradient(weights), atol=1e-5)
