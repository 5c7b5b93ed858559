"""Decide a comparison: each variant's standing relative to the leader, and the resulting verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gdbench.analysis.intervals import ConfidenceInterval
from gdbench.analysis.time_to_target import (
    CostSample,
    compute_cost_to_target,
    is_reliable,
    select_effective_target,
)
from gdbench.config.study import CostMetric, RankingMetric
from gdbench.storage.tables import Metadata, RaceSettings, ResultTables

Outcome: TypeAlias = Literal["winner", "tie", "undecided", "uninformative", "broken"]
StandingStatus: TypeAlias = Literal["leader", "tied", "open", "beaten", "broken"]

CONTENDING_STATUSES: tuple[StandingStatus, ...] = ("leader", "tied", "open")
TIE_MARGIN = RaceSettings().tie_margin
"""A rival ties if the interval of its ratio lies within this factor, and is beaten if it lies beyond it."""
MAX_VERDICT_GAP = 0.9
"""A larger gap is too close to the initial cost to support a verdict."""


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    leaders: tuple[str, ...] = ()
    """The best variant, followed by those that are not significantly worse."""
    by: CostMetric = "seconds"
    lead: ConfidenceInterval | None = None
    """The runner-up's cost to target divided by the leader's."""
    data_sets: tuple[str, ...] = ()
    """In a suite, the data sets that the verdict is based on."""
    target_reached: bool = True
    """False if no variant reached the study's target, so that the outcome refers to a looser one."""
    metric: RankingMetric = "time-to-target"


@dataclass(frozen=True)
class Standing:
    """One variant relative to the leader, in one cost metric."""

    variant: str
    status: StandingStatus
    cost_to_target: ConfidenceInterval
    ratio_to_best: ConfidenceInterval
    is_censored: bool
    """A run was stopped before it reached the target, so the cost and the ratio are lower bounds."""
    seed_count: int
    failed_seed_count: int


def decide_outcome(statuses: Sequence[StandingStatus], seed_count: int) -> Outcome:
    """Return the outcome of these standings, the best first. `seed_count` is the best variant's."""
    if set(statuses) == {"broken"}:
        return "broken"
    if statuses[0] != "leader" or "open" in statuses or len(statuses) == 1 or seed_count < 2:
        return "undecided"
    return "tie" if "tied" in statuses else "winner"


def decide_verdict(meta: Metadata, standings: Sequence[Standing], target: float) -> Verdict:
    """Return the verdict that follows from the `standings` at `target`, in the metric `meta.by`."""
    if not meta.informative:
        return Verdict("uninformative", by=meta.by, target_reached=False)
    best, *rivals = standings
    outcome = decide_outcome([standing.status for standing in standings], best.seed_count)
    leaders = tuple(s.variant for s in standings if s.status in CONTENDING_STATUSES and s.seed_count)
    ratios = [rival.ratio_to_best for rival in rivals if math.isfinite(rival.ratio_to_best.value)]
    lead = min(ratios, key=lambda ratio: ratio.value, default=None)
    target_reached = target == meta.target and best.status == "leader"
    return Verdict(outcome, leaders, meta.by, lead, target_reached=target_reached)


def compute_standings(
    tables: ResultTables, metric: CostMetric | None = None, target: float | None = None
) -> tuple[Standing, ...]:
    """Return the leader, then the variants that it has not beaten, then the rest, each group sorted by cost.

    The leader has the lowest cost among the variants that reliably reached the target. `metric` defaults to
    the ranking metric, and `target` to the effective target.
    """
    meta = tables.meta
    target = select_effective_target(tables) if target is None else target
    cost_table = compute_cost_to_target(tables, target)
    samples = {
        name: CostSample.from_table(cost_table, meta, name, metric or meta.by) for name in meta.variants
    }
    leader = None
    if not meta.is_target_too_loose(target, MAX_VERDICT_GAP):
        for sample in samples.values():
            if is_reliable(sample.reached) and (leader is None or sample.estimate_ratio_to(leader).value < 1):
                leader = sample
    standings = [_create_standing(name, sample, leader, meta) for name, sample in samples.items()]
    final_values = tables.runs.groupby("variant")[meta.target_column].median()

    def get_sort_key(standing: Standing) -> tuple[bool, bool, float]:
        score = (
            final_values.get(standing.variant, math.nan) if leader is None else standing.ratio_to_best.value
        )
        status = standing.status
        return status != "leader", status not in CONTENDING_STATUSES, np.nan_to_num(score, nan=math.inf)

    return tuple(sorted(standings, key=get_sort_key))


def estimate_required_seed_count(leader: Standing, rival: Standing) -> int:
    """Return about how many seeds make the rival's interval exclude the tie margin."""
    seed_count, ratio = min(leader.seed_count, rival.seed_count), rival.ratio_to_best
    log_ratio, half_width = abs(math.log(ratio.value)), math.log(ratio.high / ratio.low) / 2
    max_half_width = max(abs(log_ratio - math.log(TIE_MARGIN)), 1e-3)
    # The width of the interval is proportional to 1 / sqrt(seed_count).
    required = max(
        2 * seed_count, min(seed_count * (half_width / max_half_width) ** 2, 10 * seed_count, 10_000)
    )
    return int(float(f"{required:.1g}"))


def _create_standing(name: str, sample: CostSample, leader: CostSample | None, meta: Metadata) -> Standing:
    seed_count, failed_count, undefined = len(sample.reached), sample.failed_seed_count, ConfidenceInterval()
    if failed_count and 2 * failed_count >= seed_count:
        return Standing(name, "broken", undefined, undefined, False, seed_count, failed_count)
    # A winner must beat every rival (an intersection-union test), so their number needs no correction.
    ratio = undefined if leader is None else sample.estimate_ratio_to(leader, meta.interim_analysis_count)
    status: StandingStatus = "open"
    if sample is leader:
        status, ratio = "leader", ConfidenceInterval(1, 1, 1)
    elif ratio.is_within_margin(TIE_MARGIN) and is_reliable(sample.reached):
        status = "tied"
    elif ratio.low > max(TIE_MARGIN, meta.checkpoint_spacing):
        status = "beaten"
    is_censored = not is_reliable(sample.reached) and int(sample.reached.sum()) + failed_count < seed_count
    return Standing(name, status, sample.estimate_mean(), ratio, is_censored, seed_count, failed_count)
