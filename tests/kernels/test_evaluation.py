"""Costs, errors and gradients against the NumPy reference and finite differences."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

import gdkernels as gk
import reference
from kernels.checks import LOSS_CASES, create_linear_problem

PARAMETRIZE_LOSSES = pytest.mark.parametrize(("loss", "output_count"), LOSS_CASES)
PARAMETRIZE_STORAGE = pytest.mark.parametrize("to_storage", [np.asarray, csr_array])


def flatten_weights(W):
    return np.concatenate([W[..., :-1].reshape(*W.shape[:-2], -1), W[..., -1]], axis=-1)


@PARAMETRIZE_LOSSES
@PARAMETRIZE_STORAGE
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-13)])
@settings(max_examples=20)
@given(row_count=st.integers(1, 150), feature_count=st.integers(1, 70), scale=st.sampled_from([0.1, 1, 1000]))
def test_evaluator_matches_reference(
    loss, output_count, to_storage, dtype, tolerance, row_count, feature_count, scale
):
    X, y = reference.generate_data(row_count, feature_count, output_count, loss, dtype)
    if not gk.LOSSES[loss].is_classification and not gk.LOSSES[loss].scales_label:
        scale = min(scale, 0.2)  # its predictions may grow exponentially
    weights = np.random.default_rng(1).normal(0, scale, (3, output_count, feature_count + 1))
    weights[0] = 0  # every class ties
    scores = gk.Evaluator(create_linear_problem(to_storage(X), y, loss, output_count, l2=0.3))(
        flatten_weights(weights)
    )
    tolerances = {"rtol": 5 * tolerance, "atol": 5 * tolerance * scale}
    np.testing.assert_allclose(
        scores.loss, [reference.compute_mean_loss(W, X, y, loss) for W in weights], **tolerances
    )
    np.testing.assert_allclose(
        scores.cost, [reference.compute_cost(W, X, y, loss, 0.3) for W in weights], **tolerances
    )
    np.testing.assert_allclose(
        scores.error, [reference.compute_error(W, X, y, loss) for W in weights], rtol=5 * tolerance
    )


@PARAMETRIZE_LOSSES
@PARAMETRIZE_STORAGE
def test_float64_gradient_of_float32_data_matches_finite_differences(loss, output_count, to_storage):
    X, y = reference.generate_data(77, 9, output_count, loss, np.float32)
    W = np.random.default_rng(1).normal(0, 0.5, (output_count, 10))
    cost, gradient = gk.Objective(create_linear_problem(to_storage(X), y, loss, output_count, l2=0.3))(
        flatten_weights(W)
    )
    perturbations = 1e-5 * np.eye(W.size).reshape(-1, *W.shape)
    costs = np.array(
        [[reference.compute_cost(W + sign * h, X, y, loss, 0.3) for sign in (1, -1)] for h in perturbations]
    )
    assert cost == pytest.approx(reference.compute_cost(W, X, y, loss, 0.3), rel=1e-13)
    np.testing.assert_allclose(
        gradient, flatten_weights((costs[:, 0] - costs[:, 1]).reshape(W.shape)) / 2e-5, atol=1e-8
    )


@pytest.mark.parametrize("offset", [-1000, 1000])
def test_extreme_scores_give_probabilities_that_sum_to_one(offset):
    W = np.column_stack([np.zeros(10), offset - np.arange(10.0)])
    cost, gradient = gk.Objective(create_linear_problem(np.ones((1, 1), np.float32), [0], "softmax", 10))(
        flatten_weights(W)
    )
    odds = np.exp(-np.arange(10.0))
    np.testing.assert_allclose(gradient[10:] + np.eye(10)[0], odds / odds.sum(), rtol=1e-12)
    assert cost == pytest.approx(np.log(odds.sum()))


@PARAMETRIZE_LOSSES
@PARAMETRIZE_STORAGE
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_nonfinite_weight_gives_nonfinite_cost(loss, output_count, to_storage, nonfinite_value):
    X, y = reference.generate_data(20, 5, output_count, loss, np.float32)
    W = np.zeros((1, output_count, 6))
    W[0, -1, 2] = nonfinite_value
    assert not np.isfinite(
        gk.Evaluator(create_linear_problem(to_storage(X), y * 0, loss, output_count))(
            flatten_weights(W)
        ).cost[0]
    )


def test_multithreaded_objective_matches_single_thread():
    X, y = reference.generate_data(5_001, 100, 10, "softmax", np.float32)
    problem, W = create_linear_problem(X, y, "softmax", 10), np.random.default_rng(0).normal(0, 0.1, 1010)
    for serial, parallel in zip(gk.Objective(problem, 1)(W), gk.Objective(problem, 3)(W), strict=True):
        np.testing.assert_allclose(parallel, serial, rtol=0, atol=1e-13)


@PARAMETRIZE_STORAGE
def test_batched_and_concurrent_evaluations_are_identical(to_storage):
    X, y = reference.generate_data(3_001, 60, 10, "softmax", np.float32)
    evaluator = gk.Evaluator(create_linear_problem(to_storage(X), y, "softmax", 10, l2=0.1), thread_count=2)
    weights = np.random.default_rng(0).normal(0, 0.1, (70, 10, 61))
    batched_costs = evaluator(flatten_weights(weights)).cost
    with ThreadPoolExecutor(3) as pool:
        single_costs = [
            evaluation.cost[0] for evaluation in pool.map(evaluator, flatten_weights(weights)[:, None])
        ]
    np.testing.assert_array_equal(batched_costs, single_costs)
    assert batched_costs[-1] == pytest.approx(
        reference.compute_cost(weights[-1], X, y, "softmax", 0.1), rel=1e-6
    )
