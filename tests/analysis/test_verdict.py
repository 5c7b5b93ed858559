import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import table_factories as factories
from gdbench.analysis.verdict import compute_standings, decide_verdict
from gdbench.experiments import STUDY_TYPES

compute_findings = STUDY_TYPES["compare"].compute_findings
FAST = [1.0, 1.02, 0.97, 1.01, 0.99]
SLOW = [2.1, 1.9, 2.0, 2.05, 1.95]


def compute_verdict(results, **overrides):
    return compute_findings(factories.create_comparison_from_seconds(results, **overrides)).verdict


def test_headline_names_the_winner_its_ratio_and_its_step_size():
    findings = compute_findings(factories.create_comparison_from_seconds({"slow": SLOW, "fast": FAST}))
    paired = np.exp(stats.ttest_rel(np.log(SLOW), np.log(FAST)).confidence_interval())
    assert (findings.verdict.lead.low, findings.verdict.lead.high) == pytest.approx(tuple(paired))
    assert findings.headline == "fast wins: it is 2.0× as fast as slow, the next best. Use step 0.5."
    assert (
        f"998 ms. slow needs 2.0× as long (95% interval {paired[0]:.3g}–{paired[1]:.3g}×)."
        in findings.details[0]
    )


def test_interval_is_corrected_for_interim_analyses():
    lead = compute_verdict({"fast": FAST, "slow": SLOW}, looks=6).lead
    paired = stats.ttest_rel(np.log(SLOW), np.log(FAST)).confidence_interval(1 - 0.05 / 6)
    assert (lead.low, lead.high) == pytest.approx(tuple(np.exp(paired)))


def test_unequal_seed_counts_use_welchs_interval():
    lead = compute_verdict({"fast": FAST * 3, "slow": SLOW}).lead
    welch = stats.ttest_ind(np.log(SLOW), np.log(FAST * 3), equal_var=False).confidence_interval()
    assert (lead.low, lead.high) == pytest.approx(tuple(np.exp(welch)))


@pytest.mark.parametrize(("factor", "outcome"), [(1.0, "tie"), (1.12, "tie"), (1.17, "winner")])
def test_tie_requires_an_interval_within_the_margin(factor, outcome):
    assert compute_verdict({"a": FAST, "b": [factor * time for time in FAST], "c": SLOW}).outcome == outcome


def test_wide_interval_is_undecided_and_suggests_more_seeds():
    findings = compute_findings(
        factories.create_comparison_from_seconds({"a": FAST, "b": SLOW, "c": [0.9, 9, 1, 8, 7]})
    )
    assert (findings.verdict.outcome, findings.verdict.leaders) == ("undecided", ("a", "c"))
    assert "--seeds" in findings.details[-1]


def test_two_seeds_with_high_variance_are_not_a_tie():
    assert compute_verdict({"a": [2e-4, 3e-4], "b": [0.2, 0.04]}).outcome == "undecided"


@pytest.mark.parametrize(("variant_count", "trial_count", "max_rate"), [(2, 150, 0.08), (10, 40, 0.025)])
def test_identical_variants_rarely_give_a_winner(variant_count, trial_count, max_rate):
    """With one analysis, two variants have a nominal rate of 5%, and more variants have less."""
    rng, winner_count = np.random.default_rng(variant_count), 0
    tables = factories.create_comparison_from_seconds(
        {f"v{index}": [1.0] * 5 for index in range(variant_count)}, with_traces=False
    )
    for _ in range(trial_count):
        seconds = rng.lognormal(0, 0.2, (variant_count, 5)) * rng.lognormal(0, 0.5, 5)
        sampled = replace(tables, runs=tables.runs.assign(seconds_to_target=seconds.ravel()))
        winner_count += (
            decide_verdict(sampled.meta, compute_standings(sampled), sampled.meta.target).outcome == "winner"
        )
    assert winner_count <= max_rate * trial_count


def test_divergence_on_one_of_few_seeds_is_undecided():
    findings = compute_findings(
        factories.create_comparison_from_seconds({"risky": [0.1, 0.1, "diverged", 0.1, 0.1], "safe": FAST})
    )
    assert (findings.verdict.outcome, findings.verdict.leaders) == ("undecided", ("safe", "risky"))
    assert "1 of 5 seeds" in findings.details[-1]
    assert findings.rankings["seconds"] == ["safe"]
    assert "Diverged: risky on 1 of 5 seeds." in findings.notes


def test_rare_miss_is_included_in_the_mean_and_noted():
    findings = compute_findings(
        factories.create_comparison_from_seconds({"a": [*FAST * 16, "budget"], "b": [*SLOW * 16, 2]})
    )
    assert (findings.verdict.outcome, findings.verdict.leaders) == ("winner", ("a",))
    assert findings.standings[0].cost_to_target.value == pytest.approx(stats.gmean([*FAST * 16, 30]))
    assert "a missed the target on 1 of 81 seeds." in findings.notes


def test_one_censored_seed_does_not_decide_between_equal_variants():
    assert compute_verdict({"a": FAST, "b": [1.01, 0.99, "budget", 1.0, 0.98]}).outcome == "undecided"


def test_censored_variant_loses_if_its_bound_exceeds_the_leaders_cost():
    findings = compute_findings(
        factories.create_comparison_from_seconds({"b": ["budget"] * 5, "a": FAST, "c": ["failed"] * 5})
    )
    assert (findings.verdict.outcome, findings.verdict.leaders) == ("winner", ("a",))
    assert "at least 30.1× as fast" in findings.headline


def test_censored_variant_is_ranked_by_its_lower_bound():
    results = {"a": [100, 101], "b": ["budget"] * 2}
    assert (compute_verdict(results).outcome, compute_verdict(results).leaders) == ("undecided", ("a", "b"))
    assert compute_verdict(results, by="passes").outcome == "winner"
    order = compute_findings(
        factories.create_comparison_from_seconds({"a": FAST, "slow": [50] * 5, "stopped": ["budget"] * 5})
    ).summary["variant"]
    assert list(order) == ["a", "stopped", "slow"]


def test_unconfirmed_run_is_censored_at_its_crossing():
    rows = [factories.create_run_row("a", seed, 25.0) for seed in (0, 1)]
    rows += [factories.create_run_row("late", seed, "budget", gap=0.007) for seed in (0, 1)]
    findings = compute_findings(factories.create_comparison(rows))
    assert findings.standings[1].cost_to_target.value < 25
    assert findings.verdict.outcome == "undecided"


def test_effective_target_is_the_tightest_sustained_gap():
    final_gaps = {"far": 0.3, "near": 0.02}
    rows = [
        factories.create_run_row(name, seed, "budget", gap=gap)
        for name, gap in final_gaps.items()
        for seed in (0, 1)
    ]
    findings = compute_findings(
        factories.create_comparison([factories.create_run_row("unstable", 0, "diverged"), *rows])
    )
    assert findings.headline.startswith(
        "No variant reached a gap of 0.01 on every seed, so this is judged at"
    )
    assert 0.02 < findings.effective_target < 0.06
    assert (findings.verdict.outcome, findings.verdict.leaders, findings.rankings) == (
        "winner",
        ("near",),
        {},
    )


@pytest.mark.parametrize(
    ("results", "overrides", "outcome", "expected_text"),
    [
        ({"a": [1], "b": [9]}, {}, "undecided", "two seeds"),
        ({"a": FAST}, {}, "undecided", "the only variant"),
        ({"a": FAST, "b": SLOW}, {"variants": ["a", "b", "c"]}, "undecided", "every variant"),
        ({"a": FAST, "b": SLOW}, {"informative": False}, "uninformative", "explain almost nothing"),
        ({"a": ["failed"] * 2, "b": ["diverged"] * 2}, {}, "broken", "diverged or failed"),
    ],
)
def test_insufficient_evidence_gives_no_winner(results, overrides, outcome, expected_text):
    findings = compute_findings(factories.create_comparison_from_seconds(results, **overrides))
    assert findings.verdict.outcome == outcome
    assert expected_text in " ".join([findings.headline, *findings.details])
    assert "wins" not in findings.headline


def test_seeds_on_different_hosts_are_paired_and_noted():
    speeds = [1, 10, 1, 10, 1]
    rows = [
        factories.create_run_row(
            name, seed, times[seed] * speeds[seed], host=f"host{speeds[seed]}", shared_host=seed == 0
        )
        for name, times in (("a", FAST), ("b", SLOW))
        for seed in range(5)
    ]
    findings = compute_findings(factories.create_comparison(rows))
    assert findings.verdict.lead.low == pytest.approx(compute_verdict({"a": FAST, "b": SLOW}).lead.low)
    assert any("2 machines" in note for note in findings.notes)
    assert any("2 runs of 10 shared" in note for note in findings.notes)


def test_unbalanced_runs_on_a_slow_host_do_not_change_the_leader():
    rows = [
        factories.create_run_row(name, seed, times[seed])
        for name, times in (("a", FAST), ("b", SLOW))
        for seed in range(5)
    ]
    rows += [
        factories.create_run_row("a", 5 + seed, 10 * time, host="slow") for seed, time in enumerate(FAST)
    ]
    verdict = compute_findings(factories.create_comparison(rows)).verdict
    assert (verdict.outcome, verdict.leaders) == ("winner", ("a",))
    assert verdict.lead.value == pytest.approx(2, rel=0.01)


def test_runs_of_one_seed_on_two_hosts_are_not_paired():
    rows = [
        factories.create_run_row(name, index, times[index], host=name)
        for name, times in (("a", FAST), ("b", SLOW))
        for index in range(5)
    ]
    findings = compute_findings(factories.create_comparison(rows))
    assert (findings.verdict.outcome, math.isnan(findings.standings[1].ratio_to_best.value)) == (
        "undecided",
        True,
    )


def test_partial_result_is_labeled_and_gives_the_resume_command():
    findings = compute_findings(
        factories.create_comparison_from_seconds(
            {"a": FAST, "b": SLOW[:3]}, partial=True, resume_command="gdbench run s.toml"
        )
    )
    assert findings.headline.startswith("Partial result. a wins")
    assert findings.notes[0].endswith("gdbench run s.toml")
    assert compute_findings(factories.create_comparison([], variants=["a"], partial=True)).headline.endswith(
        "No run has finished."
    )
