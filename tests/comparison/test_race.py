"""Adaptive capping and the allocation of seeds, on a simulated clock that is independent of the machine."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss

import gdbench
import gdkernels as gk
from gdbench.config import create_study
from gdbench.execution import procedure
from gdbench.progress import ProgressListener
from gdbench.runner import ExecutionOptions, run_study
from gdbench.storage.tables import RaceSettings


@pytest.fixture(autouse=True)
def simulated_clock(monkeypatch):
    """Training takes its estimated seconds, with 5% noise."""
    rng, now, train_until = np.random.default_rng(0), [0.0], gk.Descent.train_until

    def train_and_advance_clock(descent, updates):
        update_seconds = gk.update_seconds(descent.problem, descent.method)
        now[0] += (updates - descent.update_count) * update_seconds * rng.lognormal(0, 0.05)
        train_until(descent, updates)

    monkeypatch.setattr(gk.Descent, "train_until", train_and_advance_clock)
    monkeypatch.setattr("gdbench.training.timing.perf_counter", lambda: now[0])


@pytest.fixture
def correlated_data():
    """Full descent needs several hundred passes here, and is still the fastest."""
    rng = np.random.default_rng(0)
    X = 0.25 * rng.normal(size=(300, 8)) + rng.normal(size=(300, 1))
    return X, (X - X.mean(axis=1, keepdims=True)) @ rng.normal(size=8) + 0.8 * rng.normal(size=300)


def test_full_descent_wins_where_it_needs_many_cheap_passes(correlated_data):
    results = gdbench.compare(*correlated_data, batch_sizes=[1, "full"], gap=1e-4)
    assert (results.verdict.outcome, results.verdict.leaders, results.verdict.by) == (
        "winner",
        ("sgd full",),
        "seconds",
    )
    assert results.summary["epochs_to_target"][0] > 150
    assert results.headline.startswith("Full batch wins")


def test_slow_variant_is_capped_at_a_multiple_of_the_leader_cost(problem):
    results = gdbench.compare(problem.X, problem.y, batch_sizes="full", step=[1e-6, 0.1], by="passes")
    slow = results.summary.iloc[1]
    assert (results.verdict.outcome, slow["lag_at_least"], slow["reached"]) == ("winner", True, 0)
    assert slow["lag"] >= results.meta["race"]["cap_factor"] / 1.1
    assert "at least" in results.headline


def test_variant_censored_by_a_fixed_budget_is_not_beaten(correlated_data):
    results = gdbench.compare(*correlated_data, batch_sizes=[1, "full"], epochs=30, gap=0.2, seeds=5)
    assert set(results.runs.loc[~results.runs["reached"], "epochs"]) == {30}
    assert (results.verdict.outcome, set(results.verdict.leaders)) == (
        "undecided",
        {"sgd batch 1", "sgd full"},
    )
    assert "--epochs" in results.findings.details[-1]


def test_contenders_get_many_seeds_and_a_clear_loser_few(problem):
    variants = [{"name": name, "batch_size": 32, "step": 0.02} for name in "ab"] + [
        {"batch_size": 1, "step": 1e-5}
    ]
    results = gdbench.compare(problem.X, problem.y, variants=variants)
    seeds = results.summary.set_index("variant")["seeds"]
    assert seeds["a"] == seeds["b"] >= 2 * seeds["sgd batch 1 step 1e-05"]
    assert (results.verdict.outcome, set(results.verdict.leaders)) == ("tie", {"a", "b"})


def test_identical_variants_are_tuned_and_run_on_separate_shuffles(problem):
    twins = [{"name": name, "batch_size": 32} for name in "ab"]
    results = gdbench.compare(problem.X, problem.y, variants=twins, seeds=3)
    costs = results.trials[results.trials["status"] != "diverged"].groupby("variant")["train_cost"].agg(set)
    assert not costs["a"] & costs["b"]
    assert results.runs["train_cost"].is_unique


def test_explicit_seed_count_applies_to_every_variant(problem):
    assert gdbench.compare(problem.X, problem.y, seeds=3).summary["seeds"].tolist() == [3, 3, 3]


def test_deterministic_run_is_evaluated_once_and_timed_on_every_seed(problem):
    runs = gdbench.compare(problem.X, problem.y, batch_sizes="full", seeds=6).runs
    assert (runs["train_cost"].nunique(), runs["seconds_to_target"].nunique()) == (1, 6)


def test_cost_metric_selects_the_winner(problem):
    options = {"batch_sizes": [1, "full"], "seeds": 8}
    leaders = {
        by: gdbench.compare(problem.X, problem.y, by=by, **options).verdict.leaders
        for by in ("passes", "updates")
    }
    assert leaders == {"passes": ("sgd batch 1",), "updates": ("sgd full",)}


def test_unreachable_target_falls_back_to_the_tightest_sustained_one(problem):
    results = gdbench.compare(problem.X, problem.y, batch_sizes="full", step=[1e-7, 3e-6], gap=1e-4, seeds=5)
    assert not results.runs["reached"].any()
    assert results.headline.startswith("No variant reached a gap of 0.0001")
    assert (results.verdict.outcome, results.verdict.leaders) == ("winner", ("sgd full step 3e-06",))
    assert not results.verdict.target_reached


def test_the_leaders_settings_repeat_its_run_in_fit(problem):
    X = (problem.X - problem.X.mean(axis=0)) / problem.X.std(axis=0)
    options = {"rules": "momentum", "batch_sizes": "full", "schedules": "cosine", "tune": {"momentum": [0.5]}}
    results = gdbench.compare(X, problem.y > 0, test=(X, problem.y > 0), seeds=1, **options)
    model = gdbench.fit(X.astype(np.float32), problem.y > 0, **results.settings)
    assert model.trace["train_cost"].iloc[-1] == pytest.approx(results.runs["train_cost"].item(), rel=1e-4)


def test_balanced_class_weight_applies_to_the_optimum_held_out_error_and_settings():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 3))
    X, y = (X - X.mean(axis=0)) / X.std(axis=0), X[:, 0] + rng.standard_normal(400) > 1.5
    options = {"class_weight": "balanced", "l2": 0, "test": (X, y), "batch_sizes": "full", "seeds": 1}
    results = gdbench.compare(X, y, **options)
    expected = LogisticRegression(C=1e12, class_weight="balanced", tol=1e-8).fit(X, y)
    cost = log_loss(y, expected.predict_proba(X), sample_weight=1 / np.bincount(y)[y.astype(int)])
    assert results.tables.meta.optimum.train_cost == pytest.approx(cost, rel=1e-4)
    accuracy = balanced_accuracy_score(y, gdbench.fit(X, y, **results.settings).predict(X))
    assert results.runs["test_error"].median() == pytest.approx(1 - accuracy, abs=0.01)

    def ignore_weights(task):
        while True:
            yield task.weights

    with pytest.raises(gdbench.InputError, match="sample_weight"):
        gdbench.compare(X, y, solvers=[ignore_weights], **options)
    with pytest.raises(gdbench.InputError, match="requires a classification loss"):
        gdbench.compare(X[:, 1:], X[:, 0], class_weight="balanced")


def test_slow_study_warns_before_training(data_file, monkeypatch):
    class InterruptingListener(ProgressListener):
        def show_note(self, text):
            if "hours" in text:
                raise KeyboardInterrupt

    study = {"data": {"source": str(data_file)}, "seeds": 1}
    options = ExecutionOptions(listener=InterruptingListener())
    assert run_study(create_study(study), options).verdict
    monkeypatch.setattr(procedure.TrialScheduler, "_execute_jobs", lambda *_: pytest.fail("work began"))
    with pytest.raises(KeyboardInterrupt):
        run_study(create_study(study | {"epochs": 10**6, "seeds": 1_000, "stop_at_target": False}), options)


def test_an_error_that_no_variant_improves_on_names_no_winner():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2_000, 5))
    results = gdbench.compare(
        X, X[:, 0] + 1.5 * rng.logistic(size=2_000) > 5, target_error=0.02, seeds=3, epochs=10
    )
    assert results.verdict.outcome == "undecided"
    assert {claim.holds for claim in results.findings.claims} == {None}


def test_schedule_is_tuned_for_its_tail_maximum_if_the_target_is_missed(correlated_data):
    results = gdbench.compare(
        *correlated_data, batch_sizes=[8, "full"], schedules="cosine", epochs=8, seeds=3, gap=1e-3
    )
    assert results.findings.standings[0].status == "leader"
    # The trend can confirm no gap after 8 / 1.4 passes.
    tail = results.traces.merge(results.runs.query("batch_size == 8")[["run"]]).query("epoch >= 8 / 1.4**2")
    assert results.summary["gap"].min() < results.findings.effective_target < 3 * tail["gap"].max()


def test_a_schedule_that_only_the_default_horizon_ended_is_not_beaten(correlated_data):
    options = {
        "batch_sizes": "full",
        "schedules": "constant,cosine",
        "step": 0.03,
        "seeds": 2,
        "by": "passes",
    }
    results = gdbench.compare(*correlated_data, **options)
    assert results.summary["standing"].tolist() == ["leader", "open"]


def test_unreachable_error_ends_a_stalled_search_and_settings_stop_at_the_judged_target():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2_000, 5))
    options = {"target_error": 0.001, "batch_sizes": [500, "full"]}
    results = gdbench.compare(X, X[:, 0] + 0.2 * rng.logistic(size=2_000) > 0, **options)
    assert not results.verdict.target_reached
    assert results.trials["epochs"].max() < 3_000
    assert results.settings["epochs"] < results.runs["epochs"].max()


def test_metadata_stores_every_setting_of_the_race(problem):
    stored = gdbench.compare(problem.X, problem.y, batch_sizes="full", seeds=1).meta["race"]
    assert stored == RaceSettings().model_dump()
