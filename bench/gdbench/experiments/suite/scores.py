"""Performance ratios, scores and standings across the data sets of a suite.

A performance profile gives, for each factor, the fraction of data sets on which a variant's cost to target is
within that factor of the best. As in AlgoPerf, the score is the profile's mean over the factors 1 to 4.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from gdbench.analysis.intervals import ConfidenceInterval
from gdbench.analysis.verdict import TIE_MARGIN, Standing, StandingStatus, compute_standings
from gdbench.config.study import MAX_SCORED_RATIO, CostMetric
from gdbench.report.comparison.findings import create_comparison_findings
from gdbench.report.findings import Findings
from gdbench.storage.tables import ResultTables

# The reasons for which a data set is excluded.
UNINFORMATIVE = "its features explain almost nothing"
ALL_FAILED = "every variant diverged or failed"
NO_LEADER = "no variant gets near the target on every seed"
UNFINISHED = "it has not finished"


@dataclass(frozen=True, eq=False)
class RatioToBest:
    """A variant's cost to target divided by the best: infinite if it cannot reach it, NaN if it raised."""

    interval: ConfidenceInterval
    is_censored: bool = False
    """A run was stopped before the target, so the ratio is a lower bound."""

    @property
    def is_measured(self) -> bool:
        return not math.isnan(self.interval.value)

    def get_bounds(self, *, with_sampling_error: bool) -> tuple[float, float]:
        """Return the lower and the upper bound of the ratio."""
        value = self.interval.value
        if not math.isfinite(value):
            return math.inf, math.inf
        low, high = (self.interval.low, self.interval.high) if with_sampling_error else (value, value)
        if math.isnan(low):  # one seed
            return 0, math.inf
        return low, math.inf if self.is_censored else high


@dataclass(frozen=True)
class SuiteRatios:
    metric: CostMetric
    variants: list[str]
    ratios: dict[str, dict[str, RatioToBest]]
    """By included data set and variant. Duplicate variants, which share their runs, share one object."""
    findings: dict[str, Findings]
    """By included data set."""
    exclusion_reasons: dict[str, str]
    dataset_count: int
    """The number of data sets in the study. After Ctrl-C, some may be missing from the tables."""


class ScoreRange(NamedTuple):
    low: float
    high: float
    """The score if every censored run had reached the target when it was stopped."""


class ScoreLead(NamedTuple):
    value: float
    """The difference of two scores, with every censored run resolved in the rival's favor."""
    low: float
    """`value` minus its sampling error."""


def compute_suite_ratios(tables: ResultTables) -> SuiteRatios:
    """Select the data sets that can be scored, and return every variant's ratio to the best on each."""
    meta, included, exclusion_reasons = tables.meta, {}, {}
    for name in dict.fromkeys([*meta.parts, *tables.parts, *meta.failed_parts]):
        part = tables.parts.get(name)
        if name in meta.failed_parts:
            exclusion_reasons[name] = meta.failed_parts[name]
        elif part is None or part.meta.partial or part.runs.empty:
            exclusion_reasons[name] = UNFINISHED
        elif reason := _get_exclusion_reason(findings := create_comparison_findings(part)):
            exclusion_reasons[name] = reason
        else:
            included[name] = findings
    parts = {name: tables.parts[name] for name in included}
    # If passes cannot be counted on one data set, all use seconds, which every solver has.
    metrics = {part.meta.by for part in parts.values()} or {meta.by}
    metric = metrics.pop() if len(metrics) == 1 else "seconds"
    variant_lists = sorted((part.meta.variants for part in parts.values()), key=len, reverse=True)
    variants = list(dict.fromkeys(name for names in variant_lists for name in names))
    ratios = {}
    for name, part in parts.items():
        standings = included[name].standings if part.meta.by == metric else compute_standings(part, metric)
        measured = {standing.variant: _create_ratio(standing, part) for standing in standings}
        duplicates = part.meta.duplicate_variants
        ratios[name] = {
            variant: measured.get(duplicates.get(variant, variant), RatioToBest(ConfidenceInterval()))
            for variant in variants
        }
    dataset_count = max(len(parts) + len(exclusion_reasons), len(meta.study.get("sets", ())))
    return SuiteRatios(metric, variants, ratios, included, exclusion_reasons, dataset_count)


def _get_exclusion_reason(findings: Findings) -> str | None:
    assert findings.verdict is not None
    if not findings.verdict.leaders:
        return UNINFORMATIVE if findings.verdict.outcome == "uninformative" else ALL_FAILED
    return None if findings.standings[0].status == "leader" else NO_LEADER


def _create_ratio(standing: Standing, part: ResultTables) -> RatioToBest:
    if standing.status != "broken":
        return RatioToBest(standing.ratio_to_best, standing.is_censored)
    statuses = part.runs.loc[part.runs["variant"] == standing.variant, "status"]
    return RatioToBest(ConfidenceInterval() if statuses.eq("failed").any() else ConfidenceInterval(math.inf))


def score_ratio(ratio: float) -> float:
    """Return the score on one data set: linear from 1 at `ratio` 1 to 0 at `MAX_SCORED_RATIO`."""
    return min(max((MAX_SCORED_RATIO - ratio) / (MAX_SCORED_RATIO - 1), 0), 1)


SCORE_MARGIN = 1 - score_ratio(TIE_MARGIN)
"""The score lost by a ratio of `TIE_MARGIN` on every data set."""


def compute_score(suite: SuiteRatios, variant: str) -> ScoreRange:
    bounds = [ratios[variant].get_bounds(with_sampling_error=False) for ratios in suite.ratios.values()]
    min_ratios, max_ratios = zip(*bounds, strict=True)
    return ScoreRange(fmean(map(score_ratio, max_ratios)), fmean(map(score_ratio, min_ratios)))


def compute_mean_ratio(suite: SuiteRatios, variant: str) -> float:
    """Return the geometric mean of the variant's ratios over the data sets."""
    return math.exp(fmean(math.log(ratios[variant].interval.value) for ratios in suite.ratios.values()))


def rank_variants(suite: SuiteRatios) -> dict[str, StandingStatus]:
    """Return each variant's status, by descending score. One margin separates a win from a tie."""
    leader, *rivals = sorted(suite.variants, key=lambda name: _compute_sort_key(suite, name))
    statuses: dict[str, StandingStatus] = {leader: "leader"}
    for rival in rivals:
        if not any(math.isfinite(ratios[rival].interval.value) for ratios in suite.ratios.values()):
            statuses[rival] = "broken"
            continue
        lead, rival_lead = compute_min_lead(suite, leader, rival), compute_min_lead(suite, rival, leader)
        if min(lead.low, rival_lead.low) > -SCORE_MARGIN:
            statuses[rival] = "tied"
        elif lead.low > SCORE_MARGIN:
            statuses[rival] = "beaten"
        else:
            statuses[rival] = "open"
    return statuses


def _compute_sort_key(suite: SuiteRatios, variant: str) -> tuple[float, float, float]:
    score, mean_ratio = compute_score(suite, variant), compute_mean_ratio(suite, variant)
    return -score.low, -score.high, math.inf if math.isnan(mean_ratio) else mean_ratio


def compute_min_lead(suite: SuiteRatios, variant: str, rival: str) -> ScoreLead:
    """Return the score of `variant` minus that of `rival`, over the data sets where `rival` did not raise.

    Data sets and variants are measured independently, so their sampling errors add in quadrature.
    """
    datasets = [ratios for ratios in suite.ratios.values() if ratios[rival].is_measured]
    lead = fmean(_compute_dataset_lead(ratios, variant, rival) for ratios in datasets)
    error = math.hypot(*(compute_lead_error(ratios, variant, rival) for ratios in datasets))
    return ScoreLead(lead, lead - error / len(datasets))


def compute_lead_error(ratios: Mapping[str, RatioToBest], variant: str, rival: str) -> float:
    """Return by how much sampling error can reduce the lead of `variant` over `rival` on one data set."""
    lead = _compute_dataset_lead(ratios, variant, rival)
    groups = ({variant}, {rival}, ratios.keys() - {variant, rival})
    return math.hypot(*(lead - _compute_dataset_lead(ratios, variant, rival, group) for group in groups))


def _compute_dataset_lead(
    ratios: Mapping[str, RatioToBest], variant: str, rival: str, uncertain: Collection[str] = ()
) -> float:
    """Return the worst-case lead on one data set, with `uncertain` variants anywhere in their intervals."""
    if ratios[variant] is ratios[rival]:
        return 0
    bounds = {name: ratios[name].get_bounds(with_sampling_error=name in uncertain) for name in ratios}
    cost, rival_cost = bounds[variant][1], bounds[rival][0]
    others = [bounds[name] for name in ratios if ratios[name] not in (ratios[variant], ratios[rival])]
    # Both scores depend on the best cost of all variants, which lies between these two values.
    min_best = min([cost, rival_cost, *(low for low, _ in others)])
    max_best = min([cost, rival_cost, *(high for _, high in others)])
    # The lead is monotone in the best cost, except at the breakpoints where a score reaches 0.
    breakpoints = (cost / MAX_SCORED_RATIO, rival_cost / MAX_SCORED_RATIO)
    candidates = (min_best, max_best, *(point for point in breakpoints if min_best < point < max_best))
    return min(_score_cost(cost, best) - _score_cost(rival_cost, best) for best in candidates)


def _score_cost(cost: float, best_cost: float) -> float:
    if cost <= best_cost:
        return 1
    return score_ratio(cost / best_cost) if best_cost else 0
