from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import table_factories as factories
from gdbench.experiments.classic.findings import find_turning_points
from gdbench.results import Results


def get_findings(tables):
    return Results(tables).findings


def get_verdicts(tables):
    return [claim.holds for claim in get_findings(tables).claims]


def test_four_claims_hold_with_evidence_from_the_runs():
    tables = factories.create_classic_experiment()
    findings = get_findings(tables)
    assert get_verdicts(tables) == [True] * 4
    assert "held on digits: all four claims hold" in findings.headline
    costs = {run: trace["test_cost"].to_numpy() for run, trace in tables.traces.groupby("run")}
    target = 1.1 * max(costs["full/0"][-1], costs["mini-batch/0"][-1])
    full, mini = (np.argmax(costs[run] <= target) for run in ("full/0", "mini-batch/0"))
    assert f"full needs {full} updates and mini-batch {mini:,}." in findings.claims[0].evidence
    assert "1.5 s and mini-batch for 500 ms" in findings.claims[1].evidence


@pytest.mark.parametrize(
    ("overrides", "failing"),
    [
        ({"full_rate": 0.004}, 1),
        ({"full_seconds": 0.4}, 2),
        ({"stochastic_rate": 1e-3}, 3),
        ({"jitter": 0}, 4),
    ],
)
def test_failed_claim_is_reported_in_headline(overrides, failing):
    tables = factories.create_classic_experiment(**overrides)
    assert get_verdicts(tables) == [number != failing for number in (1, 2, 3, 4)]
    assert f"claim {failing} does not hold" in get_findings(tables).headline
    assert ("did not hold" in get_findings(tables).headline) == (failing <= 2)
    assert ("converges faster but runs slower" in get_findings(tables).headline) == (failing > 2)


def test_diverged_full_descent_fails_claims_1_and_4():
    assert get_verdicts(factories.create_classic_experiment(statuses={"full": "diverged"})) == [
        False,
        True,
        True,
        False,
    ]


def test_claim_without_required_runs_is_undecided():
    tables = factories.create_classic_experiment(statuses={"stochastic": "failed"})
    assert get_verdicts(tables) == [True, True, None, None]
    assert "could not be judged" in get_findings(replace(tables, runs=tables.runs[:1])).headline


def test_claim_must_hold_on_every_seed():
    passing, failing = (
        factories.create_classic_experiment(),
        factories.create_classic_experiment(full_seconds=0.4),
    )
    runs = pd.concat(
        [passing.runs, failing.runs.assign(seed=1, run=failing.runs["run"] + "b")], ignore_index=True
    )
    traces = pd.concat(
        [passing.traces, failing.traces.assign(run=failing.traces["run"] + "b")], ignore_index=True
    )
    claim = get_findings(replace(passing, runs=runs, traces=traces)).claims[1]
    assert claim.holds is False
    assert "1 of 2 seeds" in claim.evidence
    assert "400 ms" in claim.evidence


@pytest.mark.parametrize(
    ("costs", "expected_indices"),
    [([3, 2, 2, 1], []), ([3, 2, 2, 3, 1], [2, 3]), ([1, 2, np.inf, np.inf], []), ([1], [])],
)
def test_find_turning_points(costs, expected_indices):
    assert list(find_turning_points(costs)) == expected_indices


def create_tables_with_costs(**curves):
    """Return synthetic classic tables whose test costs interpolate `curves`, evenly spaced over each run."""
    tables = factories.create_classic_experiment()
    for name, values in curves.items():
        mask = tables.traces["run"] == f"{'full' if name == 'full' else 'mini-batch'}/0"
        fractions = np.linspace(0, 1, mask.sum())
        tables.traces.loc[mask, "test_cost"] = np.interp(fractions, np.linspace(0, 1, len(values)), values)
    return tables


@pytest.mark.parametrize(
    ("curves", "holds", "evidence"),
    [
        ({"full": [2.5, 1.25, 1.4, 1.57], "mini": [2.5, 0.6, 0.9]}, False, "increased from 1.25"),
        ({"full": [2.5, 0.5, 0.9], "mini": [2.5, 1.5, 1.0]}, False, "increased"),
        ({"full": [2.5, 1.3, 1.3]}, False, "well above mini-batch's"),
        ({"mini": [2.5, 0.5, 2.0]}, None, "Mini-batch descent did not converge"),
        ({"full": [2.5, 2.4], "mini": [2.5, 2.45]}, None, "too little to decide"),
        ({"full": [2.5, 0.3, 0.31]}, True, "To reach a test cost"),
    ],
)
def test_claim_1_requires_two_converged_runs(curves, holds, evidence):
    claim = get_findings(create_tables_with_costs(**curves)).claims[0]
    assert claim.holds is holds
    assert evidence in claim.evidence


def test_claim_2_is_undecided_after_overflow():
    tables = factories.create_classic_experiment(full_seconds=0.01, statuses={"full": "diverged"})
    tables.traces.loc[200, "test_cost"] = np.inf
    assert get_verdicts(tables)[:2] == [False, None]


def test_failed_claim_is_negated_and_undecided_claim_is_a_question():
    claim = get_findings(factories.create_classic_experiment(full_seconds=0.4)).claims[1]
    assert f"{claim.heading}: {claim.sentence}" == (
        "Claim 2 does not hold: Full descent did not run slower than mini-batch descent."
    )
    assert (
        get_findings(factories.create_classic_experiment(statuses={"stochastic": "failed"}))
        .claims[3]
        .sentence.endswith("?")
    )
