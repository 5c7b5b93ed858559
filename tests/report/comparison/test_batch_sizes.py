import numpy as np
import pytest

import table_factories as factories
from gdbench.experiments import STUDY_TYPES
from gdbench.report.comparison.outline import describe_batch_sweep

compute_findings = STUDY_TYPES["compare"].compute_findings
FULL_BATCH = factories.ROW_COUNT


def compare_batch_sizes(results):
    """Return the findings for {batch size: (seconds or status, passes)}, on three seeds with 1% noise."""
    rows = [
        factories.create_run_row(
            f"batch {size}", seed, result if isinstance(result, str) else result * noise, size, passes
        )
        for size, (result, passes) in results.items()
        for seed, noise in enumerate(np.random.default_rng(size).uniform(0.99, 1.01, 3))
    ]
    return compute_findings(factories.create_comparison(rows))


@pytest.mark.parametrize(
    ("full", "expected"), [((3, 12), [True, True]), ((0.3, 900), [False, False]), ((1, 574), [None, None])]
)
def test_claims_compare_full_batch_with_the_classic_mini_batch(full, expected):
    claims = compare_batch_sizes({1: (9, 7), 32: (5, 7), 500: (1, 7), FULL_BATCH: full}).claims
    assert [claim.holds for claim in claims] == expected
    assert all("batch 500 takes" in claim.evidence for claim in claims)


def test_claims_use_a_looser_gap_if_full_batch_misses_the_target():
    claims = compare_batch_sizes({500: (1, 1), FULL_BATCH: ("budget", 0)}).claims
    assert [claim.holds for claim in claims] == [False, True]
    assert "a gap of 0.067" in claims[0].evidence
    assert [
        claim.holds for claim in compare_batch_sizes({500: (1, 1), FULL_BATCH: ("diverged", 0)}).claims
    ] == [None, None]


@pytest.mark.parametrize(
    ("middle", "full", "critical_size"),
    [
        ((1, 7), (1, 12), None),
        ((1, 7), (1, 280), 500),
        ((1, 100), ("budget", 0), None),  # 300 updates are no useful bound against 8,200
        ((1, 3), ("budget", 0), 500),
        ((1, 100), (1, 8000), 32),
    ],
)
def test_critical_batch_size_is_where_updates_stop_falling(middle, full, critical_size):
    (sweep,) = compare_batch_sizes({1: (1, 7), 32: (1, 7), 500: middle, FULL_BATCH: full}).batch_sweeps
    assert sweep.critical_batch_size == critical_size
    assert ("keep falling" in describe_batch_sweep(sweep)) == (critical_size is None)


def test_outlier_seed_does_not_loosen_the_gap_of_the_claims():
    rows = [factories.create_run_row("full", seed, 3.0, FULL_BATCH, 12) for seed in range(9)]
    rows += [factories.create_run_row("mini", seed, 1.0) for seed in range(8)] + [
        factories.create_run_row("mini", 8, "budget", gap=0.95)
    ]
    claims = compute_findings(factories.create_comparison(rows)).claims
    assert all("a gap of 0.01," in claim.evidence for claim in claims)
    assert claims[0].holds


def test_claims_are_undecided_near_the_initial_cost():
    rows = [factories.create_run_row(name, seed, 1.0) for name in ("mini",) for seed in range(3)]
    rows += [factories.create_run_row("full", seed, "budget", FULL_BATCH, gap=0.9) for seed in range(3)]
    assert [claim.holds for claim in compute_findings(factories.create_comparison(rows)).claims] == [
        None,
        None,
    ]
