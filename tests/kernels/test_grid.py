"""A grid of step sizes equals separate runs."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array

import gdkernels as gk
import reference

STEP_SIZES = [0.01, 0.3, 0.03, 0.1, 0.2]
CHECKPOINTS = [0, 1, 7, 50, 100]


def create_problem(loss, output_count=1, dtype="float32", sparse=False, weighted=False, intercept=True):
    X, y = reference.generate_data(150, 70, output_count, loss, dtype, density=0.3)
    X[3] = 0
    model = gk.Model(70, output_count, (), intercept)
    sample_weight = np.arange(150) % 3 if weighted else None
    return gk.Problem(csr_array(X) if sparse else X, y, gk.LOSSES[loss], model, 0.1, sample_weight)


def create_weights(problem, *shape):
    return np.random.default_rng(1).normal(0, 0.1, (*shape, problem.model.size))


@pytest.mark.parametrize(
    ("problem_options", "method"),
    [
        (("softmax", 3), gk.Method(1, 1, schedule="cosine", horizon=120, warmup=9)),
        (("softmax", 3), gk.Method(32, 1)),
        (("softmax", 3), gk.Method(100, 1, shuffle=False)),
        (("softmax", 3, "float64", False, True), gk.Method(8, 1, gk.RULES["adam"], average=True)),
        (("logistic", 1, "float32", True, False, False), gk.Method(8, 1, gk.RULES["saga"], replacement=True)),
        (("logistic", 1), gk.Method(8, 1, gk.RULES["svrg"])),
    ],
)
def test_each_member_equals_a_separate_run(problem_options, method):
    problem = create_problem(*problem_options)
    weights = create_weights(problem)
    grid = gk.GridDescent(problem, method, STEP_SIZES, weights, seed=5)
    snapshots = np.concatenate([grid.snapshots(CHECKPOINTS[:3]), grid.snapshots(CHECKPOINTS[3:])])
    assert grid.update_count == CHECKPOINTS[-1]
    assert snapshots.shape == (len(CHECKPOINTS), len(STEP_SIZES), problem.model.size)
    for index, step_size in enumerate(STEP_SIZES):
        expected = gk.Descent(problem, replace(method, step=step_size), weights, 5).snapshots(CHECKPOINTS)
        assert abs(expected[-1] - weights).max() > 0.01
        np.testing.assert_allclose(snapshots[:, index], expected, atol=2e-5, rtol=0)


def test_divergence_and_rescaling_of_one_member_leave_the_others_unchanged():
    problem, method = create_problem("squared"), gk.Method(1, 1)
    snapshots = gk.GridDescent(problem, method, [0.001, 4.9, 0.02]).snapshots([12_000])[0]
    assert np.isnan(snapshots[1]).any()
    np.testing.assert_array_equal(
        snapshots[::2], gk.GridDescent(problem, method, [0.001, 0.02]).snapshots([12_000])[0]
    )
    expected = gk.Descent(problem, replace(method, step=0.02)).snapshots([12_000])[0]  # rescaled once
    np.testing.assert_allclose(snapshots[2], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("problem_options", [("softmax", 3), ("squared", 1, "float64", True, True)])
def test_grid_evaluation_equals_separate_evaluation(problem_options, monkeypatch):
    monkeypatch.setattr("gdkernels.evaluation.MIN_GRID_SAVING_SECONDS", -math.inf)
    problem = create_problem(*problem_options)
    weights, evaluator = create_weights(problem, 19), gk.Evaluator(problem, vector_count=7)
    weights[2] = np.nan
    assert evaluator._spec.grid
    metrics = np.array(evaluator(weights))
    np.testing.assert_allclose(metrics, gk.Evaluator(problem)(weights), rtol=1e-6)
    for subset in (slice(5, 6), slice(3, 14), slice(0)):
        np.testing.assert_array_equal(evaluator(weights[subset]), metrics[:, subset])
    with pytest.raises(ValueError, match="shape"):
        evaluator(weights[:, 1:])


def test_networks_and_invalid_step_sizes_are_rejected():
    problem, method = create_problem("squared"), gk.Method(1, 1)
    network = gk.Problem(problem.X, problem.y, problem.loss, gk.Model(70, 1, (4,)))
    assert 0 < gk.estimate_grid_seconds(problem, method, 4) < gk.estimate_grid_seconds(network, method, 4)
    assert gk.estimate_grid_seconds(network, method, 4) == math.inf
    with pytest.raises(ValueError, match="linear model"):
        gk.GridDescent(network, method, [0.1])
    with pytest.raises(ValueError, match="step_sizes"):
        gk.GridDescent(problem, method, [0.1, math.nan])
