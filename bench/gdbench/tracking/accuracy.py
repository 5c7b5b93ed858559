"""The accuracy metrics of a workload, as workers exchange them and the baseline stores them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean, stdev
from typing import Any, Self

SEEDS = (0, 1, 2)
METRIC_COLUMNS = {"train_cost": "cost", "test_error": "error", "updates_to_target": "updates"}
"""The fields of `Accuracy` for which lower is better, and their column headers."""
AccuracyRow = Sequence[float | None]
"""The fields of an `Accuracy` in order. Revisions exchange this, so new fields go last, with defaults."""


@dataclass(frozen=True)
class Accuracy:
    """The metrics of a short float64 run, or their mean over `SEEDS`.

    Lower is better. Infinity means that the run diverged or never reached the target.
    """

    train_cost: float
    test_error: float
    updates_to_target: float
    step: float | None = None
    tuned_step: float | None = None
    """The step size that `gdbench run` would select, for a variant without a fixed one."""
    tuned_cost: float | None = None
    standard_errors: dict[str, float] | None = None
    """Of each mean in `METRIC_COLUMNS`. A single run and a baseline of version 0.2 have none."""

    @classmethod
    def from_rows(cls, rows: Sequence[AccuracyRow]) -> Self:
        """Return the mean of one row per seed. An older revision's rows may have fewer fields."""
        columns: dict[str, Any] = dict(
            zip((field.name for field in fields(cls)), zip(*rows, strict=True), strict=False)
        )
        means: dict[str, Any] = {
            name: fmean(values) for name, values in columns.items() if None not in values
        }
        return cls(
            **means, standard_errors={name: _compute_standard_error(columns[name]) for name in METRIC_COLUMNS}
        )


def _compute_standard_error(values: Sequence[float]) -> float:
    """Return the standard error of the mean, which is infinite if only some of `values` are."""
    if len(set(values)) == 1:
        return 0.0
    return stdev(values) / math.sqrt(len(values)) if all(map(math.isfinite, values)) else math.inf


DIVERGED = Accuracy(math.inf, math.inf, math.inf)
