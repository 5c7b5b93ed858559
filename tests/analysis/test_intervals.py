import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gdbench.analysis.intervals import estimate_geometric_mean


@given(st.lists(st.floats(1e-6, 1e3), min_size=2, max_size=9), st.integers(1, 435))
def test_geometric_mean_has_the_t_interval_of_the_logs(values, test_count):
    logs = np.log(values)
    half_width = stats.t.isf(0.025 / test_count, len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs))
    interval = estimate_geometric_mean(values, test_count)
    assert interval.value == pytest.approx(stats.gmean(values))
    if half_width < 100:
        expected = logs.mean() + np.array([-half_width, half_width])
        assert np.log([interval.low, interval.high]) == pytest.approx(expected, abs=1e-6)
