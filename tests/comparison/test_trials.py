"""The runs of a comparison are fair and reproducible."""

import os
import time

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gdbench
import gdkernels as gk
from gdbench.config import DataSpec
from gdbench.data import prepare_arrays
from gdbench.execution.procedure import TrialScheduler
from gdbench.training import timing


def test_run_stops_soon_after_its_trend_has_crossed_the_target(problem):
    results = gdbench.compare(problem.X, problem.y, seeds=3)
    assert results.runs["reached"].all()
    for run in results.runs.itertuples():
        trace = results.traces[results.traces["run"] == run.run].set_index("update")
        assert trace.loc[run.updates_to_target :, "gap"].median() <= 0.01
        assert 1.3 * run.updates_to_target <= run.updates == trace.index[-1]
        assert np.interp(run.updates_to_target, trace.index, trace["seconds"]) == pytest.approx(
            run.seconds_to_target, rel=0.01
        )
        assert trace["seconds"].is_monotonic_increasing
        assert (trace.index[0], trace["seconds"].iloc[-1]) == (0, run.train_seconds)


def test_grid_kernel_selects_the_step_sizes_of_separate_trials(problem, monkeypatch):
    options = {"batch_sizes": [32, "full"], "seeds": 2, "precision": "float64"}
    separate, calls = gdbench.compare(problem.X, problem.y, **options), []
    monkeypatch.setattr(TrialScheduler, "_is_grid_faster", lambda *_: calls.append(1) or True)
    shared = gdbench.compare(problem.X, problem.y, **options)
    assert calls
    for name in ("runs", "trials"):
        tables = (getattr(results, name).query("status != 'diverged'") for results in (shared, separate))
        pd.testing.assert_frame_equal(*(table[["step", "updates_to_target", "gap"]] for table in tables))


def test_measured_time_steers_nothing(problem, monkeypatch, assert_same_results):
    baseline = gdbench.compare(problem.X, problem.y)
    rng = np.random.default_rng(0)
    ticks = iter(np.cumsum(rng.exponential(size=300_000) ** 5))
    monkeypatch.setattr(timing, "perf_counter", lambda: next(ticks))
    assert_same_results(baseline, gdbench.compare(problem.X, problem.y))


def test_evaluation_is_excluded_from_training_time(problem, monkeypatch):
    evaluate, now, calls = gk.Evaluator.__call__, time.perf_counter, []
    monkeypatch.setattr(gk.Evaluator, "__call__", lambda *arguments: calls.append(1) or evaluate(*arguments))
    monkeypatch.setattr(timing, "perf_counter", lambda: now() + 1e4 * len(calls))
    runs = gdbench.compare(problem.X, problem.y, seeds=1).runs
    assert runs["train_seconds"].max() < 1e4 < runs["eval_seconds"].min()


def test_other_variants_and_seeds_change_no_run(problem):
    few = gdbench.compare(problem.X, problem.y, batch_sizes=[32], step=0.05, seeds=2).runs
    many = gdbench.compare(problem.X, problem.y, batch_sizes=[8, 32, "full"], step=0.05, seeds=3).runs
    assert few["train_cost"].tolist() == many.set_index("run").loc[few["run"], "train_cost"].tolist()
    assert few["train_cost"].is_unique


def test_few_snapshots_give_the_same_answer(problem, monkeypatch, assert_same_results):
    baseline = gdbench.compare(problem.X, problem.y, seeds=1, batch_sizes=[32, "full"])
    monkeypatch.setattr("gdbench.training.loop.MAX_SNAPSHOT_BYTES", 0)
    assert_same_results(baseline, gdbench.compare(problem.X, problem.y, seeds=1, batch_sizes=[32, "full"]))


def test_a_fixed_step_is_not_tuned_and_a_bad_one_counts_against_its_variant(problem):
    results = gdbench.compare(
        problem.X, problem.y, batch_sizes="full", step=[1e-5, 0.1, 50], seeds=2, epochs=300
    )
    assert results.trials.empty
    assert results.runs["status"].tolist() == ["budget"] * 2 + ["converged"] * 2 + ["diverged"] * 2
    assert results.runs["epochs"].max() == 300
    assert results.runs["seconds_to_target"].notna().tolist() == results.runs["reached"].tolist()


def test_a_crossing_too_late_to_confirm_is_explained(problem):
    options = {"batch_sizes": "full", "step": 0.02, "seeds": 1}
    crossing_epochs = gdbench.compare(problem.X, problem.y, **options).runs["epochs_to_target"].item()
    (run,) = gdbench.compare(problem.X, problem.y, epochs=1.2 * crossing_epochs, **options).runs.itertuples()
    assert (run.status, run.reached, run.gap < 0.01) == ("budget", False, True)
    assert "budget" in run.message


def test_a_fixed_length_study_is_scored_each_epoch(data_file):
    sweep = {"batch_sizes": [1, 100, "full"], "steps": [0.01]}
    study = {"data": {"source": str(data_file)}, "sweep": sweep, "epochs": 20}
    results = gdbench.run(study | {"stop_at_target": False, "checkpoints": "epoch", "seeds": 5})
    assert results.runs["epochs"].tolist() == [20] * 15
    assert results.traces["epoch"].tolist() == list(range(21)) * 15
    assert results.traces.notna().all(axis=None)


def test_passes_count_the_snapshots_of_svrg_and_stay_in_the_budget(problem):
    (run,) = gdbench.compare(
        problem.X, problem.y, rules="svrg", batch_sizes=48, step=1e-6, seeds=1, epochs=6
    ).runs.itertuples()
    assert (run.updates, run.epochs) == (30, 6)


@pytest.mark.parametrize("positives", [0.5, 0.003])
def test_separable_and_rare_classes_give_a_ranking(positives):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6_000, 8))
    scores = X @ rng.normal(size=8) + (positives < 0.5) * rng.logistic(size=len(X))
    results = gdbench.compare(X, scores > np.quantile(scores, 1 - positives), seeds=2)
    assert results.meta["informative"]
    assert results.runs["reached"].mean() >= 0.75
    assert results.runs["updates_to_target"].min() > 1
    assert results.runs["updates_to_target"].max() > 10 * results.runs["updates_to_target"].min()


def test_sparse_rows_and_data_frames_are_compared_too(problem):
    frame = pd.DataFrame(problem.X).add_prefix("x").assign(price=problem.y)
    table = gdbench.compare(frame, label="price", seeds=1, batch_sizes=32)
    rows = gdbench.compare(sparse.csr_array(problem.X), problem.y, seeds=1, batch_sizes=32)
    assert table.coefficients["feature"].tolist()[:2] == ["x0", "x1"]
    assert (rows.meta["data"]["sparse"], rows.runs["reached"].item()) == (True, True)
    assert rows.meta["optimum"]["test_error"] == pytest.approx(table.meta["optimum"]["test_error"], rel=1e-3)


@pytest.mark.skipif("GDBENCH_DATA" not in os.environ, reason="needs MNIST")
def test_full_batch_is_competitive_on_whitened_digits_but_not_on_pixels():
    def measure_passes(**data):
        study = {"data": {"source": "mnist", "rows": 4_000, **data}, "sweep": {"batch_sizes": [32, "full"]}}
        runs = gdbench.run(study | {"seeds": 1, "l2": 1e-3, "epochs": 100}).runs
        return runs["epochs_to_target"].fillna(np.inf).tolist()

    (small, full), (small_on_pixels, full_on_pixels) = measure_passes(pca=50), measure_passes()
    assert full < 3 * small
    assert full_on_pixels > 5 * small_on_pixels


def test_parallel_untimed_work_changes_no_result(problem, monkeypatch, assert_same_results):
    options = {"seeds": 2, "batch_sizes": [32, "full"], "rules": "sgd,adam"}
    serial = gdbench.compare(problem.X, problem.y, **options)
    monkeypatch.setattr("gdbench.execution.thread_pool.MIN_PARALLEL_SECONDS", 0)
    monkeypatch.setattr(gk, "count_usable_cores", lambda: 4)
    assert_same_results(serial, gdbench.compare(problem.X, problem.y, **options))


def test_one_more_row_changes_a_mini_batch_little():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4_101, 20))
    y = X @ rng.normal(size=20) / 3 + rng.logistic(size=len(X)) > 0
    summaries = [
        gdbench.compare(X[:count], y[:count], test=(X[-100:], y[-100:]), batch_sizes=500, seeds=16).summary
        for count in (4_000, 4_001)
    ]
    assert summaries[1]["updates_to_target"].item() == pytest.approx(
        summaries[0]["updates_to_target"].item(), rel=0.2
    )


def test_averaging_scores_the_mean_of_the_iterates(problem):
    options = {"batch_sizes": "full", "step": 0.01, "seeds": 1, "epochs": 12, "precision": "float64", "l2": 0}
    (run,) = gdbench.compare(problem.X, problem.y, average=True, **options).runs.itertuples()
    data = prepare_arrays(problem.X, problem.y, DataSpec(), "float64")
    X = np.column_stack([data.X, np.ones(len(data.y))])
    iterates = [np.eye(9)[-1] * data.y.mean()]
    for _ in range(12):
        iterates.append(iterates[-1] - 0.02 * X.T @ (X @ iterates[-1] - data.y) / len(X))
    assert run.train_cost == pytest.approx(np.mean((X @ np.mean(iterates[1:], axis=0) - data.y) ** 2))


def test_warm_up_and_replacement_are_settings_of_a_variant(problem):
    plain = {"batch_size": 32, "step": 0.01, "updates": 8}
    variants = [plain, plain | {"warmup": 2}, plain | {"replacement": True}]
    runs = gdbench.compare(problem.X, problem.y, variants=variants, seeds=1).runs
    assert runs[["warmup", "replacement"]].to_numpy().tolist() == [[0, False], [2, False], [0, True]]
    assert runs["variant"].tolist()[1:] == [
        "sgd batch 32 warmup 2 step 0.01",
        "sgd batch 32 with replacement step 0.01",
    ]
    assert runs["gap"][1] > 1.1 * max(runs["gap"][0], runs["gap"][2])


def test_validation_target_is_independent_of_the_test_rows(problem):
    original, negated = (
        gdbench.compare(
            problem.X[:500],
            problem.y[:500],
            test=(problem.X[500:], sign * problem.y[500:]),
            target_error=1.3,
            seeds=2,
        )
        for sign in (1, -1)
    )
    assert (original.meta["data"]["rows"], original.meta["data"]["validation_rows"]) == (400, 100)
    assert original.runs["reached"].all()
    assert original.runs[["step", "updates"]].equals(negated.runs[["step", "updates"]])
    for run in original.runs.itertuples():
        errors = original.traces[original.traces["run"] == run.run].set_index("update")["validation_error"]
        assert errors.loc[run.updates_to_target :].median() <= 1.3 < errors.iloc[0]


def test_target_met_by_the_constant_model_raises_input_error(problem):
    with pytest.raises(gdbench.InputError, match="needs no training"):
        gdbench.compare(problem.X, problem.y, target_error=100)
