"""A network's cost, error and gradient."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import gdkernels as gk
import network_reference
import reference

L2 = 0.1


def create_case(loss, hidden, dtype="float64", sparse=False, row_count=150, feature_count=70):
    output_count = reference.LOSSES[loss].outputs
    X, y = reference.generate_data(row_count, feature_count, output_count, loss, dtype, density=0.3)
    model = gk.Model(feature_count, output_count, hidden)
    weights = [
        model.initialize_weights(0, seed) + np.random.default_rng(seed).normal(0, 0.05, model.size)
        for seed in (1, 2)
    ]
    problem = gk.Problem(csr_array(X) if sparse else X, y, gk.LOSSES[loss], model, L2)
    return problem, np.array(weights), ((feature_count, *hidden, output_count), X, y, loss)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("hidden", [(130,), (67, 5, 33)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_cost_and_error_match_the_reference(dtype, tolerance, hidden, thread_count):
    problem, weights, reference_args = create_case("softmax", hidden, dtype, row_count=3_001)
    evaluation = gk.Evaluator(problem, thread_count)(weights)
    np.testing.assert_allclose(
        evaluation.cost, [network_reference.compute_cost(w, *reference_args, L2) for w in weights], tolerance
    )
    np.testing.assert_allclose(
        evaluation.loss, [network_reference.compute_cost(w, *reference_args, 0) for w in weights], tolerance
    )
    np.testing.assert_allclose(
        evaluation.error, [network_reference.compute_error(w, *reference_args) for w in weights], tolerance
    )


@pytest.mark.parametrize(
    ("loss", "dtype", "sparse"), [("softmax", "float32", False), ("logistic", "float64", True)]
)
@pytest.mark.parametrize("hidden", [(13,), (37, 5), (9, 70, 11)])
def test_the_gradient_matches_finite_differences(hidden, loss, dtype, sparse):
    problem, (weights, _), reference_args = create_case(
        loss, hidden, dtype, sparse, row_count=129, feature_count=9
    )
    objective, epsilon = gk.Objective(problem), 1e-7
    cost, gradient = objective(weights)
    assert cost == pytest.approx(network_reference.compute_cost(weights, *reference_args, L2), rel=1e-12)
    differences = [
        objective(weights + d)[0] - objective(weights - d)[0] for d in epsilon * np.eye(len(weights))
    ]
    np.testing.assert_allclose(gradient, np.array(differences) / (2 * epsilon), atol=1e-6)


def test_estimated_seconds_scale_with_batch_size_width_and_density():
    def estimate_seconds(hidden, batch_size=32, density=1):
        X, y = reference.generate_data(400, 500, 10, "softmax", density=density)
        problem = gk.Problem(X, y, gk.LOSSES["softmax"], gk.Model(500, 10, hidden))
        return np.array([gk.update_seconds(problem, gk.Method(batch_size, 0.1)), gk.score_seconds(problem)])

    baseline = estimate_seconds((128,))
    assert (estimate_seconds((512,)) > 3 * baseline).all()
    assert (estimate_seconds((128,), density=0.1) < baseline / 2).all()
    assert estimate_seconds((128,), batch_size=400)[0] > 8 * baseline[0]
