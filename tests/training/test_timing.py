import itertools

import numpy as np
import pytest

from gdbench.training import timing


@pytest.fixture
def set_cpu_seconds(monkeypatch):
    """A function that sets the CPU time that every replay takes."""
    return lambda seconds: monkeypatch.setattr(timing, "process_time", itertools.count(0, seconds).__next__)


def test_a_short_run_is_repeated_and_the_median_counts(set_cpu_seconds):
    set_cpu_seconds(0.01)
    readings = iter([[0.003, 0.006], [0.001, 0.002], *[[0.002, 0.004]] * 20])
    assert timing.time_replays(lambda updates: next(readings), [10, 20], min_seconds=0.01) == [0.002, 0.004]


def test_a_long_run_is_replayed_once(set_cpu_seconds):
    set_cpu_seconds(0.5)
    calls = []
    assert timing.time_replays(lambda updates: calls.append(updates) or [1.0], [10], min_seconds=0.01) == [
        1.0
    ]
    assert calls == [[10]]


def test_short_preempted_replay_is_timed_again(set_cpu_seconds):
    set_cpu_seconds(0.002)
    readings = iter([[0.03], [0.02], [0.002]])
    assert timing.time_replays(lambda updates: next(readings), [10], min_seconds=0.001) == [0.002]
    assert timing.time_replays(lambda updates: [0.03], [10], min_seconds=0.001) == [0.03]


def test_seconds_between_and_beyond_the_timed_checkpoints_follow_the_work():
    np.testing.assert_allclose(timing.interpolate_seconds([0, 1, 2, 3], [2], [1.0]), [0, 0.5, 1, 1.5])
    np.testing.assert_allclose(timing.interpolate_seconds([0, 1, 2, 4], [1, 4], [2.0, 5.0]), [0, 2, 3, 5])
