"""The tuning table's statistics and search, on given scores."""

import math
from types import SimpleNamespace

import pytest

from gdbench.comparison.tuning import OCTAVE, TuningTable
from gdbench.execution.trials import FAILURE_SCORE


def create_record(updates):
    """Return a trial that reached the target in `updates`, or that diverged if it is None."""
    row = SimpleNamespace(reached=updates is not None, updates_to_target=updates)
    return SimpleNamespace(score=math.log(updates) if updates else FAILURE_SCORE, row=row)


@pytest.fixture
def table():
    """Two seeds pruned the smaller step size, and the best one then diverged on one of eight."""
    plan = SimpleNamespace(
        list_combinations=lambda: [{}],
        config=SimpleNamespace(schedule="constant"),
        rule=SimpleNamespace(initial_step_size=1.0),
        cost_per_update={"updates": 1},
        batch_size=1,
        updates_per_epoch=10,
        solver=None,
        tunes_step=True,
    )
    table = TuningTable(plan, SimpleNamespace(curvature=1, row_curvature=1), "updates")
    table.seed_count = 8
    table.records = {
        table.best: [create_record(updates) for updates in [100] * 7 + [None]],
        table.best._replace(step_exponent=-OCTAVE): [create_record(200)] * 2,
    }
    table.rank_points()
    return table


def test_one_diverged_seed_does_not_inflate_the_cost_that_caps_rivals(table):
    assert table.cost <= 200


def test_divergence_reactivates_the_smaller_step_size(table):
    table.extend_search(0.025)
    assert -OCTAVE in [point.step_exponent for point, _ in table.list_missing_cells()]
