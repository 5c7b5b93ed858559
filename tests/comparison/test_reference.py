"""The reference costs are correct, in the label's units, and detect uninformative features."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import PoissonRegressor

import gdbench
from gdbench.comparison import optimum, reference
from gdbench.config import DataSpec
from gdbench.data import prepare_arrays

SHORT_STUDY = {"seeds": 1, "epochs": 4, "batch_sizes": "full"}


def get_coefficients(results, variant):
    return results.coefficients.query("variant == @variant")["coefficient"].to_numpy()


def test_the_optimum_is_the_ridge_solution_and_runs_start_at_the_mean(problem):
    results = gdbench.compare(problem.X, problem.y, seeds=1, l2=0.1)
    data = prepare_arrays(problem.X, problem.y, DataSpec(), "float32")
    X, y = np.column_stack([data.X, np.ones(len(data.y))]), data.y.astype(float)
    best = np.linalg.solve(2 * X.T @ X / len(y) + np.diag([0.1] * 8 + [0]), 2 * X.T @ y / len(y))
    cost = np.mean((X @ best - y) ** 2) + 0.05 * best[:-1] @ best[:-1]
    assert results.meta["optimum"]["train_cost"] == pytest.approx(cost, rel=1e-8)
    assert results.meta["start_cost"] == pytest.approx(y.var())
    in_label_units = best * data.label_scale + np.eye(9)[-1] * data.label_mean
    np.testing.assert_allclose(get_coefficients(results, "(optimum)"), in_label_units, atol=1e-4)
    np.testing.assert_allclose(
        results.traces["gap"], (results.traces["train_cost"] - cost) / (y.var() - cost), atol=1e-7
    )


def test_a_shifted_label_changes_neither_the_ranking_nor_the_error(problem):
    plain, shifted = (gdbench.compare(problem.X, problem.y + shift, seeds=2) for shift in (0, 100_000))
    assert shifted.runs["reached"].all()
    np.testing.assert_allclose(shifted.runs["epochs_to_target"], plain.runs["epochs_to_target"], rtol=0.06)
    np.testing.assert_allclose(shifted.runs["test_error"], plain.runs["test_error"], rtol=0.01)
    assert 0.8 < shifted.meta["optimum"]["test_error"] < 1.2
    assert get_coefficients(shifted, "sgd full")[-1] == pytest.approx(100_000 + problem.y.mean(), abs=0.5)


@pytest.mark.parametrize(("row_count", "feature_count"), [(2_000, 8), (60, 8), (200, 100), (100, 400)])
@pytest.mark.parametrize("is_classification", [False, True])
def test_pure_noise_gives_no_winner(row_count, feature_count, is_classification):
    rng = np.random.default_rng(row_count)
    X, y = rng.normal(size=(row_count, feature_count)), rng.normal(size=row_count)
    results = gdbench.compare(
        X, y > 0 if is_classification else y, seeds=2, epochs=10, batch_sizes=[32, "full"]
    )
    assert not results.meta["informative"]
    assert "no winner" in results.headline.lower()


def test_more_weights_than_rows_can_still_be_informative():
    rng = np.random.default_rng(0)
    y = rng.random(300) > 0.5
    X = rng.normal(size=(300, 400)) + 0.5 * y[:, None]
    assert gdbench.compare(X, y, seeds=1, epochs=10, batch_sizes="full").meta["informative"]


def test_features_that_are_constant_give_no_winner_and_no_error(problem):
    results = gdbench.compare(np.ones((600, 2)), problem.y, seeds=2, epochs=5)
    assert not results.meta["informative"]
    assert "failed" not in set(results.runs["status"])


def test_each_call_gets_the_optimum_in_its_own_units(problem, tmp_path):
    errors = []
    for unit in (1, 1024):  # a power of two gives the very same standardised label
        np.savez(tmp_path / "rows.npz", X=problem.X, y=unit * problem.y)
        errors.append(gdbench.compare(tmp_path / "rows.npz", **SHORT_STUDY).meta["optimum"]["test_error"])
    assert errors[1] == pytest.approx(1024 * errors[0])


def test_arrays_leave_no_weights_in_the_cache(problem, monkeypatch):
    stored = []
    monkeypatch.setattr(type(reference.REFERENCE_CACHE), "store", lambda cache, *_: stored.append(cache))
    gdbench.compare(problem.X, problem.y, **SHORT_STUDY)
    assert reference.REFERENCE_CACHE not in stored


@pytest.fixture
def ill_conditioned_data():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(size, 60)))[0] for size in (500, 60))
    return left * np.geomspace(1, 1e-5, 60) @ right, left @ rng.normal(size=60) + 0.002 * rng.normal(size=500)


def test_an_ill_conditioned_optimum_is_found(ill_conditioned_data):
    data = prepare_arrays(*ill_conditioned_data, DataSpec(), "float32")
    (squares,) = np.linalg.lstsq(np.column_stack([data.X, np.ones(len(data.y))]), data.y.astype(float))[1]
    optimum_cost = gdbench.compare(*ill_conditioned_data, l2=0, **SHORT_STUDY).meta["optimum"]["train_cost"]
    assert optimum_cost == pytest.approx(squares / len(data.y), rel=1e-6)


def test_unconverged_optimum_raises_input_error(ill_conditioned_data, monkeypatch):
    monkeypatch.setattr(optimum, "MAX_WHITENED_FEATURES", 0)
    monkeypatch.setattr(optimum, "MAX_ITERATIONS", 100)
    with pytest.raises(gdbench.InputError, match="did not converge"):
        gdbench.compare(*ill_conditioned_data, l2=0, **SHORT_STUDY)


def test_a_poisson_race_has_scikit_learns_optimum(problem):
    counts = np.random.default_rng(0).poisson(np.exp(0.3 * problem.y / problem.y.std() + 2))
    results = gdbench.compare(problem.X, counts, loss="poisson", l2=0.01, seeds=1, batch_sizes="full")
    data = prepare_arrays(problem.X, counts, DataSpec(loss="poisson"), "float32")
    peer = PoissonRegressor(alpha=0.01, tol=1e-10).fit(data.X.astype(float), data.y)
    np.testing.assert_allclose(
        get_coefficients(results, "(optimum)"), [*peer.coef_, peer.intercept_], atol=1e-5
    )
    assert results.runs["reached"].all()


def test_run_below_the_optimum_recomputes_it(problem, monkeypatch, assert_same_results):
    baseline, optima = gdbench.compare(problem.X, problem.y, seeds=1), []

    def find_inexact_optimum_once(problem, objective, initial_weights, tolerance, *options):
        best = optimum.find_optimum(problem, objective, initial_weights, tolerance, *options)
        optima.append(best if optima else 0.7 * best)
        return optima[-1]

    monkeypatch.setattr(reference, "find_optimum", find_inexact_optimum_once)
    results = gdbench.compare(problem.X, problem.y, seeds=1)
    assert len(optima) == 2
    assert results.meta["optimum"]["train_cost"] == pytest.approx(baseline.meta["optimum"]["train_cost"])
    assert min(results.traces["gap"].min(), results.trials["gap"].min()) > -1e-5


def test_a_strong_signal_counts_however_few_the_test_rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(45, 18))).add_prefix("x")
    table["target"] = table.sum(axis=1) + 0.3 * rng.normal(size=45)
    assert gdbench.compare(table, **SHORT_STUDY).meta["informative"]


def test_a_network_races_to_a_frozen_reference_that_it_may_pass():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    y = np.digitize(X[:, 0] * X[:, 1], np.quantile(X[:, 0] * X[:, 1], np.arange(1, 10) / 10))
    study = {"hidden": [12], "rules": "adam", "batch_sizes": [32, "full"], "seeds": 2, "gap": 0.1}
    results = gdbench.compare(X, y, **study)
    assert results.meta["start_cost"] == pytest.approx(np.log(10), rel=1e-3)
    assert results.meta["informative"]
    assert results.runs["reached"].any()
    starts = results.traces[results.traces["update"] == 0].merge(results.runs[["run", "seed"]])
    assert starts.groupby("seed")["train_cost"].nunique().tolist() == [1, 1]
    assert starts["train_cost"].nunique() == 2
    assert results.settings["hidden"] == [12]


@pytest.mark.parametrize(
    ("options", "cause"), [({"rules": "saga"}, "saga"), ({"hidden": [10**7] * 2}, "memory")]
)
def test_unsupported_network_raises_input_error(problem, options, cause):
    with pytest.raises(gdbench.InputError, match=cause):
        gdbench.compare(problem.X, problem.y, **{"hidden": [4]} | options)


@pytest.mark.parametrize(("row_count", "options"), [(20, {}), (40, {"hidden": [8]})])
def test_few_rows_are_no_evidence_against_a_signal(row_count, options):
    X = np.random.default_rng(0).normal(size=(row_count, 5))
    assert gdbench.compare(X, X[:, 0] > 0, **SHORT_STUDY | options).meta["informative"]


def test_many_ordered_classes_are_informative():
    X = np.random.default_rng(0).normal(size=(120, 2))
    grades = np.digitize(X[:, 0], np.quantile(X[:, 0], np.arange(1, 15) / 15))
    assert gdbench.compare(X, [f"grade {grade}" for grade in grades], **SHORT_STUDY).meta["informative"]
