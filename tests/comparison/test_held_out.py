"""Validation targets, test metrics and baselines."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score

import gdbench
from gdbench.config import DataSpec
from gdbench.data import prepare_arrays

SHORT_STUDY = {"batch_sizes": 32, "epochs": 5, "seeds": 3}


@pytest.fixture
def noisy_classes():
    """A network overfits these within a few passes."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1_000, 8))
    return X, 2 * X[:, 0] * X[:, 1] + X[:, 2] + rng.logistic(size=len(X)) > 0.5


def test_default_network_stops_before_it_overfits(noisy_classes):
    X, y = noisy_classes
    options = {"hidden": [32], "rules": "adam", "batch_sizes": 32, "seeds": 3, "test": (X[700:], y[700:])}
    default, overfitted = (gdbench.compare(X[:700], y[:700], **options, gap=gap) for gap in (None, 0.01))
    assert (default.meta["validation_gap"], overfitted.meta["validation_gap"]) == (True, False)
    linear_cost = default.meta["baselines"]["linear optimum"]["test_cost"][0]
    assert default.summary["test_cost"].item() < min(linear_cost, overfitted.summary["test_cost"].item())
    model = gdbench.fit(X[:700], y[:700], **default.settings)
    assert log_loss(y[700:], model.predict_proba(X[700:])) < linear_cost


@pytest.mark.parametrize("metric", ["time-to-target", "test-cost", "test-error", "test-auc"])
def test_shuffled_test_labels_change_no_choice(noisy_classes, metric):
    X, y = noisy_classes
    options = SHORT_STUDY | {"hidden": [4], "rules": "momentum", "tune": {"momentum": [0.5, 0.9]}}
    original, shuffled = (
        gdbench.compare(X[:700], y[:700], test=(X[700:], labels), metric=metric, **options)
        for labels in (y[700:], np.random.default_rng(0).permutation(y[700:]))
    )
    choices = ["seed", "step", "options", "updates", "train_cost"]
    assert original.runs[choices].equals(shuffled.runs[choices])
    assert original.trials[choices].equals(shuffled.trials[choices])
    assert original.summary["test_auc"].item() > shuffled.summary["test_auc"].item()
    assert original.verdict.metric == metric


def test_scores_and_baselines_equal_scikit_learn(noisy_classes):
    results = gdbench.compare(*noisy_classes, **SHORT_STUDY)
    data = prepare_arrays(*noisy_classes, DataSpec(), "float32")
    constant, optimum = results.meta["baselines"].values()
    assert constant["test_cost"] == pytest.approx(
        [log_loss(data.y_test, np.full(200, data.y.mean()))], rel=1e-5
    )
    for variant, auc in (
        ("(optimum)", optimum["test_auc"][0]),
        ("sgd batch 32", results.runs["test_auc"][0]),
    ):
        weights = results.coefficients.loc[
            results.coefficients["variant"] == variant, "coefficient"
        ].to_numpy()
        assert auc == pytest.approx(roc_auc_score(data.y_test, data.X_test @ weights[:-1]))
    assert constant["test_auc"] == [0.5]


@pytest.mark.parametrize(("by", "column"), [("passes", "epochs"), ("updates", "updates")])
def test_variants_get_equal_budgets_and_trials_on_each_new_split(problem, by, column):
    options = SHORT_STUDY | {
        "batch_sizes": [8, 32],
        "rules": "sgd,momentum",
        "tune": {"momentum": [0.5, 0.9]},
    }
    results = gdbench.compare(problem.X, problem.y, metric="test-cost", by=by, **options)
    assert results.trials.groupby(["variant", "seed"]).size().tolist() == [16] * 12
    assert results.trials[column].max() <= {"epochs": 5, "updates": 60}[column]
    budgets = [settings["budget_updates"] for settings in results.meta["tuning"].values()]
    assert budgets == ([240, 60] * 2 if by == "passes" else [60] * 4)
    assert len(set(results.meta["baselines"]["constant model"]["test_cost"])) == 3


def test_intervals_are_corrected_for_overlapping_splits(problem):
    results = gdbench.compare(
        problem.X, problem.y, metric="test-cost", **SHORT_STUDY | {"batch_sizes": [8, 32]}
    )
    costs = results.runs.pivot(index="seed", columns="variant", values="test_cost")
    leader, rival = results.summary.itertuples()
    factor = stats.t.ppf(0.975, 2) * np.sqrt(1 / 3 + 120 / 384)
    differences = costs[rival.variant] - costs[leader.variant]
    assert leader.test_cost_high == pytest.approx(
        costs[leader.variant].mean() + factor * costs[leader.variant].std()
    )
    assert rival.difference_low == pytest.approx(differences.mean() - factor * differences.std())


@pytest.mark.parametrize(("step_size", "standing"), [(1e-6, "beaten"), (1e3, "broken")])
def test_crippled_step_size_loses_and_identical_variants_get_no_winner(problem, step_size, standing):
    variants = [{"name": name, "batch_size": 32} for name in "ab"] + [{"batch_size": 32, "step": step_size}]
    results = gdbench.compare(
        problem.X, problem.y, variants=variants, metric="test-error", epochs=20, seeds=8
    )
    assert results.summary["standing"].iloc[-1] == standing
    assert set(results.verdict.leaders) == {"a", "b"}
    assert (results.summary["test_error_low"] >= 0).all()


def test_extended_and_distributed_studies_equal_a_serial_one(
    data_file, tmp_path, no_figures, assert_same_results
):
    pytest.importorskip("distributed")
    options = SHORT_STUDY | {"metric": "test-cost"}
    gdbench.compare(data_file, **options | {"seeds": 1}, out=tmp_path / "out")
    extended = gdbench.compare(data_file, **options, out=tmp_path / "out", workers=1)
    assert_same_results(extended, gdbench.compare(data_file, **options))
    assert gdbench.load(tmp_path / "out").summary.equals(extended.summary)


def test_custom_solver_stays_within_its_passes(problem):
    def run_two_gradients(task, step):
        for rows in task.batches():
            task.gradient(task.weights + 1, rows)
            task.weights -= step * task.gradient(task.weights, rows)
            yield task.weights

    results = gdbench.compare(
        problem.X, problem.y, solvers=[run_two_gradients], metric="test-cost", **SHORT_STUDY
    )
    assert results.verdict.by == "passes"
    assert results.runs["epochs"].max() <= 5.05
    assert results.runs["test_cost"].max() < 0.5


def test_suite_counts_wins_ties_and_losses_also_in_latex(data_file, tmp_path):
    variants = [{"name": "tuned", "batch_size": 32}, {"name": "crippled", "batch_size": 32, "step": 1e-6}]
    data = [{"source": str(data_file), "name": name, "seed": seed} for name, seed in (("one", 0), ("two", 9))]
    study = {"data": data, "variants": variants, "metric": "test-cost", "epochs": 5, "seeds": 4}
    results = gdbench.run(study, out=tmp_path / "out")
    assert results.summary[["variant", "wins", "ties", "losses"]].to_numpy().tolist() == [
        ["tuned", 2, 0, 0],
        ["crippled", 0, 0, 2],
    ]
    assert (results.verdict.outcome, results.verdict.leaders) == ("winner", ("tuned",))
    assert results.summary["score_one"][0] == results.parts["one"].summary["test_cost"][0]
    assert "2, 0, 0" in (tmp_path / "out" / "summary.tex").read_text()
    assert "(constant model)" in (tmp_path / "out" / "one" / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "test-auc"}, "two classes"),
        ({"metric": "test-cost", "gap": 0.1}, "no `gap`"),
        ({"metric": "auc"}, "test-auc"),
    ],
)
def test_invalid_metric_raises_input_error(problem, options, message):
    with pytest.raises(gdbench.InputError, match=message):
        gdbench.compare(problem.X, problem.y, **options)
