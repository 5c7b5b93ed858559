"""Ratios, scores and the verdict across data sets, on synthetic comparisons with known results."""

import math
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import table_factories as factories
from gdbench import report
from gdbench.analysis.intervals import ConfidenceInterval
from gdbench.experiments.suite import scores
from gdbench.experiments.suite.scores import RatioToBest, SuiteRatios
from gdbench.results import Results
from gdbench.storage.tables import ResultTables, create_trace_table

NOISE = np.array([1, 1.01, 0.99, 1.005, 0.995])


def create_comparison(seconds, **overrides):
    """Return tables. A value of `seconds` is a time, a list of times, a status or ("stopped", time)."""
    rows = []
    for index, (name, result) in enumerate(seconds.items()):
        if isinstance(result, tuple):
            rows += [
                factories.create_run_row(name, seed, "budget", train_seconds=result[1]) for seed in range(5)
            ]
            continue
        if isinstance(result, str):
            result = [result for _ in NOISE]
        elif not isinstance(result, list):
            result = result * np.roll(NOISE, index)
        rows += [factories.create_run_row(name, seed, value) for seed, value in enumerate(result)]
    return factories.create_comparison(rows, **overrides)


def create_suite(parts, **overrides):
    for name, part in parts.items():
        if part.meta.name == "compare":
            parts[name] = replace(part, meta=part.meta.model_copy(update={"name": name}))
    meta = factories.create_metadata("suite", [], **{"parts": list(parts)} | overrides)
    return Results(
        ResultTables(
            meta,
            factories.create_run_table([]),
            create_trace_table({}),
            factories.create_run_table([]),
            parts=parts,
        )
    )


@pytest.fixture(scope="module")
def three_datasets():
    return create_suite(
        {
            "one": create_comparison({"a": 1, "b": 2.5, "c": ("stopped", 6.789), "d": "diverged"}),
            "two": create_comparison({"a": 1.3, "b": 1, "c": 1.6, "d": 8}),
            "50-R-D": create_comparison({"a": 2, "b": 8, "c": ("stopped", 5), "d": "failed"}, name="50%_R&D"),
        }
    )


def test_summary_holds_ratios_bounds_and_scores(three_datasets):
    summary = three_datasets.summary.set_index("variant")
    assert list(summary.index) == ["a", "b", "c", "d"]
    np.testing.assert_allclose(summary["ratio_one"], [1, 2.5, 6.789, math.inf], rtol=1e-4)
    assert summary["at_least_one"].tolist() == [False, False, True, False]
    assert summary["high_one"]["c"] == math.inf
    assert summary["low_one"]["b"] < 2.5 < summary["high_one"]["b"] < 2.6
    np.testing.assert_allclose(summary["score"], [2.9 / 3, 1.5 / 3, 0.8 / 3, 0], atol=1e-4)
    np.testing.assert_allclose(summary["score_at_most"]["c"], 1.3 / 3, atol=1e-4)
    assert summary["mean_ratio"]["b"] == pytest.approx(10 ** (1 / 3))
    verdict = three_datasets.verdict
    assert (verdict.outcome, verdict.leaders, verdict.data_sets) == (
        "winner",
        ("a",),
        (*three_datasets.parts,),
    )
    assert three_datasets.headline.startswith("On 3 data sets, a wins: it scores 0.97, against 0.50 for b")


def test_report_files_show_censored_ratios_as_lower_bounds(three_datasets, tmp_path):
    report.write_report(
        three_datasets.tables, three_datasets.findings, three_datasets.build_outline(), tmp_path
    )
    assert pd.read_csv(tmp_path / "summary.csv")["at_least_one"].tolist() == [False, False, True, False]
    table = (tmp_path / "summary.tex").read_text()
    assert r"c & $\geq$ 6.78 & 1.60 & $\geq$ 2.50 & $\geq$ 3.00 & 0.27--0.43" in table
    assert "d & never & 8.00 & failed & -- & 0.00" in table
    assert r"50\%\_R\&D" in table
    assert "Performance profile on 3 data sets" in (tmp_path / "figures" / "profile.svg").read_text()
    if shutil.which("pdflatex"):
        document = (
            r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{summary}\end{document}"
        )
        subprocess.run(
            ["pdflatex", "-halt-on-error", document], cwd=tmp_path, check=True, capture_output=True
        )


@pytest.mark.parametrize(
    ("first_seconds", "second_seconds", "outcome", "expected_text"),
    [
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}, "tie", "within 0.05"),
        ({"a": 1, "b": ("stopped", 5)}, {"a": 2, "b": 1}, "winner", "0.83, against 0.50"),
        ({"a": 1, "b": ("stopped", 1.5)}, {"a": 2, "b": 1}, "undecided", "b was stopped too early on one"),
        ({"a": 1, "b": ("stopped", 0.2)}, {"a": 1, "b": 3}, "undecided", "`epochs`"),
        ({"a": 1, "b": [0.5, 1, 2, 4, 1.5]}, {"a": 1, "b": 1.1}, "undecided", "on one, with 5 seeds"),
        ({"a": [1.0], "b": [9.0]}, {"a": [1.0], "b": [9.0]}, "undecided", "`seeds`"),
        ({"a": 1, "b": "diverged"}, {"a": 2, "b": 1}, "winner", "0.83, against 0.50"),
        ({"a": 1, "b": "failed"}, {"a": 2, "b": 1}, "undecided", "b failed on one"),
        ({"a": 1, "b": "failed"}, {"a": 1, "b": "failed"}, "winner", "no other variant reaches the target"),
        ({"a": 1}, {"a": 1}, "undecided", "the only variant"),
    ],
)
def test_verdict_requires_significant_score_lead(first_seconds, second_seconds, outcome, expected_text):
    findings = create_suite(
        {"one": create_comparison(first_seconds), "two": create_comparison(second_seconds)}
    ).findings
    assert findings.verdict.outcome == outcome
    assert findings.verdict.leaders == (("a",) if outcome == "winner" else tuple(findings.summary["variant"]))
    assert expected_text in " ".join([findings.headline, *findings.details])


def test_unscorable_datasets_are_excluded_with_a_note():
    parts = {
        "good": create_comparison({"a": 1, "b": 2}),
        "noise": create_comparison({"a": 9, "b": 1}, informative=False),
        "diverged": create_comparison({"a": "diverged", "b": "diverged"}),
        "partial": create_comparison({"a": 9, "b": 1}, partial=True),
    }
    results = create_suite(parts, failed_parts={"missing": "No such file."}, study={"sets": list("123456")})
    assert results.headline.startswith("On 1 of 6 data sets, a wins")
    assert results.verdict.data_sets == ("good",)
    assert [note.split()[0] for note in results.findings.notes] == ["noise", "diverged", "partial", "missing"]
    assert results.findings.notes[-1] == "missing is excluded: No such file."
    assert results.study_type.has_succeeded(results.tables)


def test_suite_without_scorable_dataset_has_no_winner(tmp_path):
    noise = create_suite({"noise": create_comparison({"a": 9, "b": 1}, informative=False)})
    missing = create_suite({}, failed_parts={"missing": "No such file."})
    assert (noise.verdict.outcome, missing.verdict.outcome) == ("uninformative", "broken")
    assert not missing.study_type.has_succeeded(missing.tables)
    Results(missing.tables, tmp_path).write_report()
    assert "No such file" in (tmp_path / "report.html").read_text()


def test_duplicate_of_full_batch_has_its_ratio():
    small = create_comparison({"sgd full": 1, "sgd batch 1": 3}, left_out={"sgd batch 500": "sgd full"})
    results = create_suite(
        {"small": small, "large": create_comparison({"sgd full": 3, "sgd batch 1": 2, "sgd batch 500": 1})}
    )
    assert results.verdict.leaders == ("sgd batch 500",)
    assert results.summary[["ratio_small", "score"]].iloc[0].tolist() == [1, 1]


def test_all_datasets_use_one_metric():
    rows = [
        factories.create_run_row("a", seed, 1.0 * noise, passes=9 * noise) for seed, noise in enumerate(NOISE)
    ]
    rows += [
        factories.create_run_row("b", seed, 2.0 * noise, passes=3 * noise) for seed, noise in enumerate(NOISE)
    ]
    by_passes, by_seconds = factories.create_comparison(rows, by="passes"), factories.create_comparison(rows)
    same, mixed = (
        create_suite({"one": by_passes, "two": other}).verdict for other in (by_passes, by_seconds)
    )
    assert (same.by, same.leaders, mixed.by, mixed.leaders) == ("passes", ("b",), "seconds", ("a",))


def test_wide_table_is_transposed_and_common_settings_move_to_caption():
    results = create_suite(dict.fromkeys("1234567", create_comparison({"a batch 32": 1, "b batch 32": 2})))
    table = results.build_outline()[0].blocks[0]
    assert (table.header, table.rows[0]) == (("data set", "a", "b"), ("1", "1.00", "2.00"))
    assert table.rows[-1] == ("score", "1.00", "0.67")
    assert table.caption.endswith("All run with: batch 32.")


def integrate_profile(costs):
    """Return value variant's score by numerical integration. `costs` has shape (data sets, variants)."""
    ratios = costs / costs.min(axis=1, keepdims=True)
    return (ratios <= np.linspace(1, 4, 3001)[:, None, None]).mean(axis=(0, 1))


@settings(max_examples=60)
@given(st.integers(0, 2**32 - 1))
def test_scores_match_profile_integral_and_lead_is_a_lower_bound(seed):
    rng = np.random.default_rng(seed)
    true_costs = rng.lognormal(0, 0.8, (3, 4))
    stopped = (rng.random(true_costs.shape) < 0.4) & (np.arange(4) != rng.integers(4, size=(3, 1)))

    def create_ratios(observed_costs, censored_mask):
        values = observed_costs / np.where(censored_mask, np.inf, observed_costs).min(axis=1, keepdims=True)
        ratios = {
            str(row): {
                name: RatioToBest(ConfidenceInterval(value, value, value), is_censored)
                for name, value, is_censored in zip("abcd", values[row], censored_mask[row], strict=True)
            }
            for row in range(3)
        }
        return SuiteRatios("seconds", list("abcd"), ratios, {}, {}, 3)

    expected, uncensored = integrate_profile(true_costs), create_ratios(true_costs, np.zeros_like(stopped))
    np.testing.assert_allclose(
        [scores.compute_score(uncensored, name).low for name in "abcd"], expected, atol=1e-3
    )
    assert scores.compute_min_lead(uncensored, "a", "b").low == pytest.approx(
        expected[0] - expected[1], abs=1e-3
    )
    censored = create_ratios(
        np.where(stopped, true_costs * rng.random(true_costs.shape), true_costs), stopped
    )
    assert scores.compute_min_lead(censored, "a", "b").low <= expected[0] - expected[1] + 1e-3
