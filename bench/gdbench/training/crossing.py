"""The definition of reaching a target: the trend of a run's metric falls below it.

A first crossing would reward a noisy step size, and one noisy checkpoint would postpone a last crossing.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import mul
from statistics import fmean

TREND_WINDOW = 1.4
"""The trend at an update count uses the checkpoints within this factor of it."""
MIN_RATIO = 0.25
"""Of the metric to the target. Lower values, such as negative gaps, are clipped before the logarithm."""


def get_window(grid: Sequence[float], index: int) -> range:
    """Return the indices that the trend at `index` uses. It ends beyond `grid` if the run is too short."""
    stop = bisect_left(grid, grid[index] * TREND_WINDOW, index + 1) + 1
    return range(max(1, bisect_left(grid, grid[index] / TREND_WINDOW / 1.05)), stop)


def compute_trend(grid: Sequence[float], index: int, get_ratio: Callable[[int], float]) -> float:
    """Return the log of the smoothed ratio of the metric to the target, after `grid[index]` updates.

    A monotone curve is not smoothed. Otherwise this is a least-squares line on log-log axes, at `index` or
    at the end of the window if that is higher, plus the root mean square of its residuals. It is
    infinite at the start, and if the grid ends within the window.
    """
    window = get_window(grid, index)
    if not index or window.stop > len(grid):
        return math.inf
    y = [math.log(max(get_ratio(neighbor), MIN_RATIO)) for neighbor in window]
    if grid[index] == grid[window[-1]] or y == sorted(y, reverse=True):
        return y[index - window.start]
    x, mean_x, sum_of_squares = _center_log_updates(tuple(grid[window.start : window.stop]))
    mean, slope = sum(y) / len(y), sum(map(mul, x, y)) / sum_of_squares
    scatter = math.sqrt(max(sum(map(mul, y, y)) - len(y) * mean**2 - slope**2 * sum_of_squares, 0) / len(y))
    return mean + max(slope * (math.log(grid[index]) - mean_x), slope * x[-1]) + scatter


@lru_cache(maxsize=256)
def _center_log_updates(updates: tuple[float, ...]) -> tuple[list[float], float, float]:
    """Return the centered logs of `updates`, the mean of the logs, and the centered sum of squares."""
    mean = fmean(map(math.log, updates))
    x = [math.log(update) - mean for update in updates]
    return x, mean, sum(map(mul, x, x))


def interpolate_crossing(index: int, trend_before: float, trend: float) -> float:
    """Return the fractional index at which the trend is 0, between `index - 1` and `index`."""
    return index - trend / (trend - trend_before) if 0 < trend_before < math.inf else index
