import json

import numpy as np
import pytest
from scipy import stats

import gdbench
from gdbench.config import create_study
from gdbench.data import prepare_arrays
from gdbench.runner import ExecutionOptions, run_study


@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_search_finds_the_divergence_boundary_from_any_start(problem, scale):
    def run_scaled_descent(task, step):
        while True:
            task.weights -= scale * step * task.gradient(task.weights)
            yield task.weights

    variants = [{"solver": run_scaled_descent}, {}]
    summary = gdbench.compare(problem.X, problem.y, variants=variants, seeds=1, gap=1e-4).summary
    assert summary["updates_to_target"].max() <= 1.15 * summary["updates_to_target"].min()


def test_contenders_get_a_sensitivity_curve_with_its_spread_over_seeds(problem):
    results = gdbench.compare(problem.X, problem.y, batch_sizes=[8, 32], by="passes")
    for _, trials in results.trials.groupby("variant"):
        seed_counts = trials.groupby("step")["seed"].nunique()
        step_sizes = seed_counts.index[seed_counts >= 2]
        assert step_sizes.max() / step_sizes.min() > 15.9


def test_intervals_include_the_tuning_error_unless_the_step_size_is_fixed(problem):
    variants = [{"name": "tuned", "batch_size": 32}, {"name": "fixed", "batch_size": 32, "step": 0.05}]
    results = gdbench.compare(problem.X, problem.y, variants=variants, seeds=6)
    errors = {name: settings["error"] for name, settings in results.meta["tuning"].items()}
    assert errors["fixed"] == 0 < errors["tuned"]
    for row in results.summary.itertuples():
        logs = np.log(results.runs.loc[results.runs["variant"] == row.variant, "updates_to_target"])
        half_width = np.hypot(stats.t.ppf(0.975, 5) * stats.sem(logs), 1.96 * errors[row.variant])
        assert np.log(row.updates_high / row.updates_to_target) == pytest.approx(half_width, rel=1e-3)


def test_seed_draws_the_split_the_tuning_and_the_runs_and_first_seed_retunes(data_file):
    study = {"data": {"source": str(data_file)}, "sweep": {"batch_sizes": [32]}, "seeds": 2}
    default, reseeded, shifted = (gdbench.run(study | key) for key in ({}, {"seed": 1}, {"first_seed": 2}))
    for other in (reseeded, shifted):
        assert not {*default.trials["seed"], *default.runs["seed"]} & {
            *other.trials["seed"],
            *other.runs["seed"],
        }
    assert reseeded.meta["data"]["digest"] != default.meta["data"]["digest"] == shifted.meta["data"]["digest"]
    options = {"batch_sizes": 32, "seeds": 2, "seed": 1}
    assert gdbench.compare(data_file, **options).runs["train_cost"].equals(reseeded.runs["train_cost"])


def test_recommended_step_size_reaches_the_target_on_fresh_seeds(problem):
    tuned = gdbench.compare(problem.X, problem.y > 0, batch_sizes=8).summary.iloc[0]
    options = {"step": tuned["step"], "epochs": 10 * tuned["epochs_to_target"], "seeds": 40}
    assert gdbench.compare(problem.X, problem.y > 0, batch_sizes=8, **options).runs["reached"].mean() >= 0.95


def test_step_size_at_the_grid_boundary_is_reported(problem):
    def take_tiny_steps(task, step):
        while True:
            task.weights -= 1e-9 * step * task.gradient(task.weights)
            yield task.weights

    options = {"variants": [{"solver": take_tiny_steps}], "seeds": 1, "epochs": 4, "precision": "float64"}
    results = gdbench.compare(problem.X, problem.y, **options)
    assert results.meta["tuning"]["take_tiny_steps"]["at_edge"]
    assert any("edge of the search" in note for note in results.findings.notes)


@pytest.mark.parametrize("batch_size", [32, "full"])
def test_the_tuned_step_is_near_the_best_of_a_fine_grid(problem, batch_size):
    options = {"batch_sizes": batch_size, "seeds": 16, "gap": 1e-4 if batch_size == "full" else 3e-3}
    tuned = gdbench.compare(problem.X, problem.y, **options).summary
    steps = tuned["step"].item() * 2 ** (np.arange(-12, 13) / 8)
    grid = gdbench.compare(problem.X, problem.y, step=steps, epochs=100, **options).summary
    assert tuned["updates_to_target"].item() <= 1.15 * grid["updates_to_target"].min()


def test_lowest_tail_maximum_is_selected_if_the_target_is_missed(problem):
    options = {"batch_sizes": "full", "seeds": 1, "gap": 1e-4, "epochs": 4}
    tuned = gdbench.compare(problem.X, problem.y, **options)
    grid = gdbench.compare(problem.X, problem.y, step=2 ** (np.arange(-16, 4) / 2), **options)
    assert not tuned.runs["reached"].item()
    assert tuned.findings.effective_target <= 1.01 * grid.findings.effective_target


def test_tuning_uses_separate_seeds_and_no_test_rows(problem):
    original, negated = (
        gdbench.compare(
            problem.X[:400], problem.y[:400], test=(problem.X[400:], sign * problem.y[400:]), seeds=1
        )
        for sign in (1, -1)
    )
    assert original.trials[["step", "train_cost"]].equals(negated.trials[["step", "train_cost"]])
    assert original.trials[["test_cost", "test_error"]].isna().all(axis=None)
    assert original.trials["seed"].nunique() > 1
    assert not set(original.trials["seed"]) & set(original.runs["seed"])


def test_an_adaptive_rule_and_each_schedule_reach_the_target(problem):
    schedules = ["constant", "inverse-time", "cosine"]
    results = gdbench.compare(
        problem.X, problem.y, rules="sgd,adam", schedules=schedules, batch_sizes=8, seeds=2, gap=1e-3
    )
    assert results.runs["reached"].all()
    assert results.runs["horizon"].isna().tolist() == (results.runs["schedule"] == "constant").tolist()
    passes = results.runs.groupby("schedule")["epochs_to_target"].mean()
    assert passes["cosine"] < passes["constant"]


def test_trials_show_where_divergence_begins(problem):
    results = gdbench.compare(problem.X, problem.y, seeds=1)
    divergent_steps = results.trials[results.trials["status"] == "diverged"].groupby("variant")["step"].min()
    selected_steps = results.summary.set_index("variant")["step"]
    assert selected_steps["sgd full"] < divergent_steps["sgd full"] < 2.1 * selected_steps["sgd full"]
    assert (divergent_steps > selected_steps[divergent_steps.index]).all()


def test_an_option_is_tuned_with_the_step_and_its_method_stays_one_row(problem):
    options = {"batch_sizes": "full", "seeds": 1, "gap": 1e-4}
    results = gdbench.compare(
        problem.X, problem.y, rules="sgd,momentum", tune="momentum=0.99,0.3,0.95", **options
    )
    fixed = [{"rule": "momentum", "momentum": value} for value in (0.99, 0.3, 0.95)]
    separate = gdbench.compare(problem.X, problem.y, variants=fixed, seeds=1, gap=1e-4, by="updates").summary
    assert sorted(results.summary["variant"]) == ["momentum full", "sgd full"]
    assert (
        results.meta["tuning"]["momentum full"]["options"]
        == json.loads(separate["options"][0])
        == {"momentum": 0.3}
    )
    assert results.trials["options"].nunique() == 4


def test_tuned_step_size_is_stable_over_the_full_budget():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6_000, 5))
    y = X @ rng.normal(size=5) + rng.normal(size=len(X))
    X[0, 0] = 1e3
    study = create_study({"sweep": {"batch_sizes": [32]}, "stop_at_target": False, "epochs": 8, "seeds": 3})
    data = prepare_arrays(X, y, study.data_spec, "float32", (X[-50:], y[-50:]))
    assert run_study(study, ExecutionOptions(), lambda spec: data).runs["gap"].max() < 0.1
