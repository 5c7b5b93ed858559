import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gdbench.training import checkpoints
from gdbench.training.checkpoints import Checkpoint
from gdbench.training.crossing import compute_trend, get_window
from gdbench.training.loop import TrainingRun
from gdbench.training.runners import Snapshots
from gdbench.training.stopping import TargetStopping, ToleranceStopping

GRID = checkpoints.create_geometric_grid(10**6)


class CountingRunner:
    """A runner whose one weight is its number of updates."""

    can_pause = True

    def restart(self):
        pass

    def take_snapshots(self, grid):
        return Snapshots(grid, grid, grid, np.array(grid, float)[:, None])


def create_run(cost, grid):
    def evaluate_snapshots(snapshots):
        return [Checkpoint(*costs, cost(costs[0])) for costs in zip(*snapshots[:3], strict=True)]

    return TrainingRun(CountingRunner(), grid, np.zeros(1), evaluate_snapshots)


def run_to_target(get_ratio, budget_index=100, initial_index=1):
    """Return the result of a run whose cost, relative to the target, is `get_ratio(update)`."""
    stopping = TargetStopping(lambda point: point.train_cost, budget_index, initial_index)
    return create_run(get_ratio, GRID).run_until_stopped(stopping, start_cost=1e9)


@given(st.integers(5, 60), st.integers(0, 2**32))
def test_trend_is_a_least_squares_line_plus_its_residual_scatter(index, seed):
    ratios = np.random.default_rng(seed).lognormal(1, 0.3, len(GRID)) + 0.3
    window = get_window(GRID, index)
    ratios[window[-1]] = ratios[window].max() + 0.1  # not monotone
    x, y = np.log(np.array(GRID)[window]), np.log(ratios[window])
    line = np.polynomial.Polynomial.fit(x, y, 1)
    expected = max(line(np.log(GRID[index])), line(x[-1])) + np.std(y - line(x))
    assert compute_trend(GRID, index, ratios.__getitem__) == pytest.approx(expected, abs=1e-6)


@given(st.integers(1, 30_000), st.integers(1, 90), st.sampled_from([0.5, 1, 3]))
def test_monotone_crossing_is_exact_from_any_start_and_needs_few_evaluations(crossing, initial_index, power):
    result = run_to_target(lambda update: (crossing / max(update, 1e-3)) ** power, 100, initial_index)
    assert result.target_checkpoint.update == pytest.approx(crossing, rel=0.01, abs=1)
    assert len(result.checkpoints) <= 45
    if GRID[initial_index] <= crossing:
        assert 1.3 * crossing <= result.checkpoints[-1].update <= 1.7 * crossing + 2


def test_run_above_the_target_stops_at_its_budget():
    result = run_to_target(lambda update: 2.0, budget_index=40)
    assert (result.status, result.target_checkpoint, result.checkpoints[-1].update) == (
        "budget",
        None,
        GRID[40],
    )


def test_noise_is_not_rewarded_and_one_spike_does_not_restart_the_run():
    def find_crossing(get_noise):
        return run_to_target(
            lambda update: 1_000 / max(update, 1) * get_noise(update)
        ).target_checkpoint.update

    noisy = [find_crossing(lambda t, s=s: np.random.default_rng([s, t]).lognormal(0, 0.5)) for s in range(40)]
    assert np.exp(np.log(noisy).mean()) > 1.2 * find_crossing(lambda update: 1)
    assert find_crossing(lambda update: 2 if 1_200 < update < 1_300 else 1) < 1_500


def test_brief_dip_below_the_target_does_not_count():
    assert run_to_target(lambda update: 0.5 if 95 < update < 120 else 3).target_checkpoint is None


def test_constant_cost_converges_unless_it_has_diverged():
    falling = create_run(lambda update: 0.5**update, range(100)).run_until_stopped(ToleranceStopping(0.01))
    risen = create_run(lambda update: 1 + 9 * min(update, 1), range(100)).run_until_stopped(
        ToleranceStopping(0.01)
    )
    assert (falling.status, falling.weights[0], risen.status) == ("converged", 7, "diverged")


def test_an_overflow_ends_a_run_where_it_is_seen():
    result = create_run(lambda update: math.inf if update >= 3 else 1, range(100)).run_until_stopped(
        ToleranceStopping()
    )
    assert (result.status, [point.update for point in result.checkpoints]) == ("diverged", [0, 1, 2, 3])
