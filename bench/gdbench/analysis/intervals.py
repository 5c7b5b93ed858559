"""Geometric means with t intervals. Timing noise is multiplicative, so the statistics use logarithms."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

CONFIDENCE_LEVEL = 0.95
LOG_FLOOR = 1e-9
"""Replaces zero under a logarithm: a run that starts at the target takes no time."""


@dataclass(frozen=True)
class ConfidenceInterval:
    """An estimate and its bounds. The bounds are NaN for one sample, and all fields for none."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def exceeds_threshold(self, threshold: float) -> bool:
        """Return whether this ratio is above `threshold`, and significantly above its square root."""
        return self.low > math.sqrt(threshold) and self.value > threshold

    def is_within_margin(self, margin: float) -> bool:
        return 1 / margin < self.low and self.high < margin

    def add_log_error(self, standard_error: float) -> "ConfidenceInterval":
        """Return the interval widened for an independent normal error in the log of the value."""
        if not standard_error or not self.low > 0:
            return self
        half_width = math.hypot(
            math.log(self.value / self.low), ndtri(0.5 + CONFIDENCE_LEVEL / 2) * standard_error
        )
        return ConfidenceInterval(
            self.value, self.value / math.exp(half_width), self.value * math.exp(half_width)
        )

    def invert_ratio(self) -> "ConfidenceInterval":
        return ConfidenceInterval(1 / self.value, 1 / self.high, 1 / self.low)


def estimate_geometric_mean(values: ArrayLike, test_count: int = 1) -> ConfidenceInterval:
    """Return the geometric mean of `values` and its t interval, Bonferroni-corrected for `test_count`."""
    logs = _compute_logs(values)
    if len(logs) < 2:
        return ConfidenceInterval(*np.exp(logs).tolist())
    return _compute_t_interval(logs.mean(), logs.var(ddof=1) / len(logs), len(logs) - 1, test_count)


def estimate_mean(values: ArrayLike, overlap: float) -> ConfidenceInterval:
    """Return the mean over overlapping splits, and the t interval of Nadeau and Bengio (2003).

    `overlap` is the number of test rows divided by the number of training rows.
    """
    scores = np.asarray(values, float)
    if len(scores) < 2:
        return ConfidenceInterval(*scores.tolist())
    mean, variance = float(scores.mean()), (1 / len(scores) + overlap) * scores.var(ddof=1)
    half_width = float(stdtrit(len(scores) - 1, 0.5 + CONFIDENCE_LEVEL / 2) * math.sqrt(variance))
    return ConfidenceInterval(mean, mean - half_width, mean + half_width)


def estimate_ratio(numerators: ArrayLike, denominators: ArrayLike, test_count: int = 1) -> ConfidenceInterval:
    """Return the ratio of the geometric means of two unpaired samples, with Welch's interval."""
    samples = _compute_logs(numerators), _compute_logs(denominators)
    if min(map(len, samples)) < 2:
        ratio = estimate_geometric_mean(numerators).value / estimate_geometric_mean(denominators).value
        return ConfidenceInterval(ratio)
    variances = [logs.var(ddof=1) / len(logs) for logs in samples]
    divisor = sum(variance**2 / (len(logs) - 1) for variance, logs in zip(variances, samples, strict=True))
    dof = sum(variances) ** 2 / divisor if divisor else 1
    return _compute_t_interval(samples[0].mean() - samples[1].mean(), sum(variances), dof, test_count)


def _compute_logs(values: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(np.log(np.maximum(np.asarray(values, float), LOG_FLOOR)))


def _compute_t_interval(log_mean: float, variance: float, dof: float, test_count: int) -> ConfidenceInterval:
    half_width = stdtrit(dof, 1 - (1 - CONFIDENCE_LEVEL) / (2 * test_count)) * math.sqrt(variance)
    # With two seeds and many tests, an unclipped bound overflows a float.
    log_bounds = np.clip(log_mean + np.array([0, -half_width, half_width]), -700, 700)
    return ConfidenceInterval(*np.exp(log_bounds).tolist())
