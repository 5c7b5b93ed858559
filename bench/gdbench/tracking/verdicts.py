"""Classify the changes in a workload's speed and accuracy as verdicts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from gdbench.analysis.intervals import ConfidenceInterval
from gdbench.config import Thresholds
from gdbench.tracking.accuracy import METRIC_COLUMNS, Accuracy

EXIT_REGRESSION, EXIT_INCONCLUSIVE = 1, 125
ABSOLUTE_TOLERANCE = 1e-12
NOISE_STANDARD_ERRORS = 4
"""With three seeds on each side, reseeding raises a mean by more than this in about 1% of checks."""
CHECKPOINT_SPACING = 0.1
"""Updates to target are read at checkpoints, which are at most this fraction or one update apart."""


class Verdict(StrEnum):
    """A workload's verdict, in increasing order of severity."""

    SAME = "same"
    FASTER = "faster"
    INCONCLUSIVE = "inconclusive"
    CHANGED = "changed"
    """The results differ but are no worse. Only the verdicts after this one are regressions."""
    REMOVED = "removed"
    SLOWER = "slower"
    LESS_ACCURATE = "less accurate"
    CRASHED = "crashed"

    @property
    def exit_code(self) -> int:
        return {"same": 0, "faster": 0, "inconclusive": EXIT_INCONCLUSIVE}.get(self.value, EXIT_REGRESSION)


@dataclass
class WorkloadResult:
    """The measurements and the verdict of one workload."""

    workload: str
    verdict: Verdict | None = None
    """None if there is no reference to compare with."""
    note: str = ""
    seconds: float | None = None
    ratio: ConfidenceInterval | None = None
    """The working tree's time divided by the revision's."""
    before: Accuracy | None = None
    after: Accuracy | None = None

    @property
    def crashed(self) -> bool:
        return self.verdict == Verdict.CRASHED

    def add_verdict(self, verdict: Verdict, note: str = "") -> None:
        """Keep the more severe of `verdict` and the current one, and append `note`."""
        self.verdict = get_worst_verdict([self.verdict, verdict])
        self.note = "; ".join(filter(None, [self.note, note]))


def get_worst_verdict(verdicts: Iterable[Verdict | None]) -> Verdict:
    """Return the most severe verdict, or INCONCLUSIVE if nothing was compared."""
    return max(filter(None, verdicts), key=list(Verdict).index, default=Verdict.INCONCLUSIVE)


def classify_speed(ratio: ConfidenceInterval, thresholds: Thresholds) -> Verdict:
    """Return the verdict for a time ratio.

    A change must be significant and exceed half of `thresholds.slowdown`. SAME must exclude that slowdown.
    """
    min_ratio = 1 + thresholds.slowdown / 2
    if ratio.exceeds_threshold(min_ratio):
        return Verdict.SLOWER
    if ratio.high < 1 and ratio.value < 1 / min_ratio:
        return Verdict.FASTER
    return Verdict.SAME if ratio.high < 1 + thresholds.slowdown else Verdict.INCONCLUSIVE


def is_within_tolerance(before: float, after: float, thresholds: Thresholds) -> bool:
    return math.isclose(before, after, rel_tol=thresholds.tolerance, abs_tol=ABSOLUTE_TOLERANCE)


def classify_accuracy(before: Accuracy, after: Accuracy, thresholds: Thresholds) -> Verdict:
    """Return LESS_ACCURATE if a metric is significantly worse, unless the cost is significantly better."""
    if all(
        is_within_tolerance(getattr(before, name), getattr(after, name), thresholds)
        for name in METRIC_COLUMNS
    ):
        return Verdict.CHANGED if describe_tuned_change(before, after, thresholds) else Verdict.SAME
    is_better = _is_significantly_worse(after, before, "train_cost", thresholds)
    is_worse = any(_is_significantly_worse(before, after, name, thresholds) for name in METRIC_COLUMNS)
    return Verdict.LESS_ACCURATE if is_worse and not is_better else Verdict.CHANGED


def _is_significantly_worse(before: Accuracy, after: Accuracy, metric: str, thresholds: Thresholds) -> bool:
    """Return whether `metric` rose by more than rounding and the seeds' noise."""
    old, new = getattr(before, metric), getattr(after, metric)
    if metric == "train_cost" and not math.isfinite(new):  # one diverged seed is enough
        return math.isfinite(old)
    errors = [side.standard_errors[metric] for side in (before, after) if side.standard_errors] or [0.0]
    noise = NOISE_STANDARD_ERRORS * math.hypot(errors[0], errors[-1])
    if metric == "updates_to_target":
        noise = max(noise, 1, CHECKPOINT_SPACING * old)
    return new - old > noise and not is_within_tolerance(old, new, thresholds)


def describe_tuned_change(before: Accuracy, after: Accuracy, thresholds: Thresholds) -> str:
    """Return a note if both were tuned and the tuned step size or its cost differs, or else ""."""
    if before.tuned_cost is None or after.tuned_cost is None:
        return ""
    old, new = before.tuned_step or 0, after.tuned_step or 0
    if not is_within_tolerance(old, new, thresholds):
        return f"the tuned step size changed from {old:.3g} to {new:.3g}"
    old, new = before.tuned_cost, after.tuned_cost
    if not is_within_tolerance(old, new, thresholds):
        return f"the mean cost at the tuned step size changed from {old:.9g} to {new:.9g}"
    return ""
