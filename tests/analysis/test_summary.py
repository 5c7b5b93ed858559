import math

import pandas as pd
import pytest

import table_factories as factories
from gdbench.experiments import STUDY_TYPES

compute_findings = STUDY_TYPES["compare"].compute_findings


def compute_summary(tables):
    return compute_findings(tables).summary


def test_summary_lists_every_variant_best_first():
    results = {
        "unstable": [0.1, "diverged", "diverged"],
        "slow": [1, 4, 16],
        "failing": ["failed"] * 3,
        "quick": [1, 1, 1],
    }
    summary = compute_summary(
        factories.create_comparison_from_seconds(results, variants=[*results, "pending"])
    ).set_index("variant")
    assert list(summary.index) == ["quick", "slow", "pending", "unstable", "failing"]
    assert summary.loc["slow", "seconds_to_target"] == pytest.approx(4)
    assert summary.loc["slow", "seconds_high"] == pytest.approx(4 * 4 ** (4.302653 / math.sqrt(3)))
    assert summary.loc["slow", "updates_to_target"] == 574
    assert list(summary["seeds"]) == [3, 3, 0, 3, 3]
    assert summary.loc["unstable", "reached"] == pytest.approx(1 / 3)
    assert summary.loc["unstable", "status"] == "2 diverged, 1 converged"
    assert summary.loc["failing", "failed"] == 3


def test_cost_to_target_is_null_unless_every_seed_reached_it():
    row = compute_summary(factories.create_comparison_from_seconds({"a": [0.1, "failed", "failed"]})).iloc[0]
    assert row[["seconds_to_target", "updates_to_target", "test_error", "gap"]].isna().all()


def test_headline_omits_the_step_size_of_a_custom_solver_without_one():
    findings = compute_findings(
        factories.create_comparison(
            [factories.create_run_row("custom", seed, batch_size=None, step=math.nan) for seed in (0, 1)]
        )
    )
    assert findings.summary["batch_size"][0] is pd.NA
    assert findings.headline == "custom is the only variant, and takes 1 s."
    assert findings.settings is None


def test_each_cost_metric_has_a_ranking():
    rows = [
        factories.create_run_row("small", 0, 1.0, 32, passes=8),
        factories.create_run_row("tiny", 0, 2.0, 1, passes=7),
        factories.create_run_row("full", 0, 3.0, factories.ROW_COUNT, passes=12),
    ]
    assert compute_findings(factories.create_comparison(rows)).rankings == {
        "seconds": ["small", "tiny", "full"],
        "updates": ["full", "small", "tiny"],
        "passes": ["tiny", "small", "full"],
    }


def test_tuning_cost_sums_the_trials():
    trials = [factories.create_run_row("a", -1, "budget", dropped=dropped) for dropped in (True, True, False)]
    tuning = {"a": {"step": 0.5, "fixed": False, "at_edge": True}}
    findings = compute_findings(
        factories.create_comparison([factories.create_run_row("a")], trials, tuning=tuning)
    )
    assert "90.3 s" in findings.tuning_note
    assert "3 trials (2 dropped early) and 900 passes" in findings.tuning_note
    assert findings.summary["tuning_seconds"][0] == pytest.approx(90.3)
    assert any("edge of the search for a" in note for note in findings.notes)
