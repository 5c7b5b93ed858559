import numpy as np
import pytest

from gdbench.experiments.quadratic import QuadraticObjective


@pytest.mark.parametrize("seed", range(6))
def test_cost_and_stability_limit_match_numpy_reference(seed):
    rng, feature_count, l2 = np.random.default_rng(seed), 1 + seed % 2, seed % 3
    X, y = rng.normal(size=(30, feature_count)) * rng.uniform(1, 5, feature_count), rng.normal(size=30)
    objective, weights = QuadraticObjective(X, y, l2), rng.normal(size=(7, feature_count))
    expected = np.mean((weights @ X.T - y) ** 2, axis=1) + l2 / 2 * (weights**2).sum(axis=1)
    np.testing.assert_allclose(objective.compute_cost(weights), expected)
    assert objective.min_cost + objective.initial_suboptimality == pytest.approx(np.mean(y**2))

    def compute_final_distance(step_size):
        w = weights[0]
        for _ in range(1000):
            w = w - step_size * (2 * X.T @ (X @ w - y) / 30 + l2 * w)
        return np.linalg.norm(w - objective.minimizer)

    assert compute_final_distance(0.98 * objective.max_stable_step_size) < 1e-9
    assert compute_final_distance(1.02 * objective.max_stable_step_size) > 1e9
