"""The classic experiment against a NumPy reference, and its tuned part."""

import numpy as np
import pytest

import gdbench
from gdbench.config.presets import create_experiment_study
from gdbench.data import prepare_arrays, prepare_dataset
from gdbench.experiments import STUDY_TYPES
from gdbench.experiments.classic.figures import find_noisiest_window
from gdbench.runner import ExecutionOptions, run_study


@pytest.fixture
def digits(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=1_820)
    np.savez(tmp_path / "digits.npz", X=rng.normal(size=(10, 12))[y] + rng.normal(size=(len(y), 12)), y=y)
    return tmp_path / "digits.npz"


def test_classic_sums_the_gradient_and_evaluates_every_update(digits):
    results = gdbench.reproduce("classic", data=digits, seed=3)
    data = prepare_dataset(create_experiment_study("classic", data=str(digits), seed=3).data, "float32")
    X, targets = data.X.astype(float), np.eye(10)[data.y.astype(int)]
    random_weights = np.random.default_rng(3).normal(0, 1 / 28, (10, X.shape[1] - 1))
    W, costs = np.column_stack([random_weights, np.zeros(10)]), []

    def predict_probabilities(rows):
        exponentials = np.exp(rows @ W.T)
        return exponentials / exponentials.sum(1, keepdims=True)

    for _ in range(201):
        costs.append(
            -np.log(
                predict_probabilities(data.X_test)[np.arange(len(data.y_test)), data.y_test.astype(int)]
            ).mean()
        )
        W = W - 1e-4 * ((predict_probabilities(X) - targets).T @ X + 0.01 * W)

    traces = dict(list(results.traces.groupby("run", sort=False)))
    full, mini, stochastic = (traces[run] for run in results.runs["run"])
    np.testing.assert_allclose(full["test_cost"], costs, rtol=1e-4)
    assert results.runs["variant"].tolist() == ["full", "mini-batch", "stochastic"]
    assert results.runs["epochs"].tolist()[:2] == [200, 50]
    assert stochastic["update"].tolist() == list(range(501))
    assert full["test_cost"].iloc[0] == mini["test_cost"].iloc[0] == stochastic["test_cost"].iloc[0]
    np.testing.assert_allclose(results.runs["step"], 1e-4 * results.runs["batch_size"].astype(float))
    assert mini["train_cost"].notna().sum() == 2


@pytest.fixture(scope="module")
def classic():
    return gdbench.reproduce("classic")


def test_timing_independent_claims_hold_on_default_data(classic):
    assert [claim.holds for claim in classic.findings.claims if claim.number != 2] == [True] * 3


def test_zoom_window_shows_cost_increases_on_default_data(classic):
    increase_counts = []
    for run in classic.runs["run"]:
        costs = classic.traces.loc[classic.traces["run"] == run, "test_cost"].to_numpy()
        increase_counts.append((np.diff(costs[find_noisiest_window(costs)]) > 0).sum())
    assert increase_counts[0] <= 1
    assert min(increase_counts[1:]) >= 4


def test_stochastic_descent_learns_with_tuned_step_size(classic):
    recipe, tuned = (results.summary.set_index("variant") for results in (classic, classic.parts["tuned"]))
    assert tuned["epochs"].tolist() == [5] * 3
    assert tuned["batch_size"].to_dict() == recipe["batch_size"].to_dict()
    assert classic.parts["tuned"].meta["data"]["digest"] == classic.meta["data"]["digest"]
    assert tuned["test_error"].max() < 0.2 < 0.8 < recipe["test_error"]["stochastic"]
    assert f"{tuned['test_error']['stochastic']:.1%} for stochastic" in classic.findings.details[-1]


def test_tuned_step_sizes_stay_stable_with_outliers():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 5))
    X[0, 4] = 1e3
    y = X[:, :4].sum(axis=1) + rng.normal(size=20_000) / 10
    part = STUDY_TYPES["classic"].create_parts(create_experiment_study("classic"))["tuned"]
    results = run_study(part, ExecutionOptions(), lambda spec: prepare_arrays(X, y, spec, "float32"))
    assert results.runs["gap"].max() < 0.01


def test_claim_1_fails_when_full_batch_cost_increases():
    results = gdbench.reproduce("classic", step=0.01)
    assert results.summary.set_index("variant")["test_cost"].idxmax() == "full"
    assert results.findings.claims[0].holds is False
    assert "converges faster" not in results.headline + results.findings.claims[0].sentence
