"""The tuning table of one variant: a score for each grid point and seed, and the choice of what to add."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdbench.config import CostMetric
from gdbench.execution.trials import FAILURE_SCORE
from gdbench.execution.variants import Hyperparameters, VariantPlan
from gdbench.storage.journal import Reference, TrialRecord
from gdbench.training.crossing import TREND_WINDOW

OCTAVE = 16
"""Grid points to a doubling of the step size or the horizon."""
MAX_OCTAVES = 20
"""From the initial step size: a factor of about a million."""
GRADIENT_NOISE_FACTOR = 8
"""The best step sizes are about this far below the stability limit that a single row's curvature sets."""


class GridPoint(NamedTuple):
    combination: int
    """An index into the combinations of the variant's `tune` lists."""
    horizon_exponent: int
    step_exponent: int


def estimate_initial_step_size(plan: VariantPlan, reference: Reference) -> float:
    curvature = reference.curvature + GRADIENT_NOISE_FACTOR * reference.row_curvature / plan.batch_size
    if plan.solver is None and plan.rule.initial_step_size:
        return plan.rule.initial_step_size
    if plan.solver is None and plan.rule.is_adaptive:
        # These rules move each weight by about the step size, whatever the gradient's magnitude.
        return max(reference.adaptive_step_scale, 1e-6) * math.sqrt(reference.curvature / curvature)
    return 1 / curvature


class TuningTable:
    """All points share their seeds, so two points are compared by their paired differences."""

    def __init__(self, plan: VariantPlan, reference: Reference, metric: CostMetric, offset: int = 0) -> None:
        self.plan, self._combinations, self._metric = plan, plan.list_combinations(), metric
        is_horizon_free = plan.config.schedule != "constant" and plan.config.horizon is None
        self.tunes_horizon = is_horizon_free and plan.tunes_step and plan.stops_at_target
        self._origin = offset + OCTAVE * round(math.log2(estimate_initial_step_size(plan, reference)))
        self.active = [GridPoint(index, 0, self._origin) for index in range(len(self._combinations))]
        """The points that get more seeds, the best first."""
        self.records: dict[GridPoint, list[TrialRecord]] = {}
        self.seed_count, self.update_cost = 1, plan.cost_per_update[metric]
        self.budget = 0.0
        """The updates of a trial while no point has reached the target."""
        self.score, self.score_std = math.log(plan.updates_per_epoch), 0.0
        """The best point's mean score, which outlasts a restart, and its standard deviation over seeds."""
        self.expected_updates: float | None = None
        """The best point's updates to the target, if it reached it on most seeds."""
        self._final_ratios = [math.inf, math.inf]
        """The score less the log budget, of each earlier round of the pilot."""

    @property
    def best(self) -> GridPoint:
        return self.active[0]

    @property
    def cost(self) -> float:
        """To the target, in the deciding metric: measured, or else extrapolated."""
        return (self.expected_updates or math.exp(self.score)) * self.update_cost

    @property
    def standard_error(self) -> float:
        return self.score_std / math.sqrt(self.seed_count)

    @property
    def has_failed(self) -> bool:
        return self.score > FAILURE_SCORE / 3

    @property
    def has_stalled(self) -> bool:
        """Whether the metric has not fallen over the last two increases of the budget."""
        return self.score - math.log(self.budget or 1) > self._final_ratios[-2] - 0.01

    @property
    def may_improve(self) -> bool:
        """Whether a larger budget could take it to the target."""
        return not (self.expected_updates or self.has_failed or self.has_stalled)

    @property
    def is_at_boundary(self) -> bool:
        return abs(self.best.step_exponent - self._origin) > (MAX_OCTAVES - 1) * OCTAVE

    def decode_point(self, point: GridPoint) -> Hyperparameters:
        """Return the hyperparameters at `point`, to three digits, so that the printed values are exact."""
        horizon, step_size = (float(f"{2 ** (exponent / OCTAVE):.3g}") for exponent in point[1:])
        options = self._combinations[point.combination]
        if self.tunes_horizon:
            return Hyperparameters(step_size, horizon, options)
        return self.plan.create_hyperparameters(
            step_size if self.plan.tunes_step else self.plan.config.step, options
        )

    def restart_search(self, budget: float | None = None) -> None:
        """Forget all scores, and keep each combination's best point. A new `budget` also sets the horizon."""
        points = self._select_combination_leaders()
        if budget is not None:
            self._final_ratios.append(self.score - math.log(self.budget) if self.budget else math.inf)
            self.budget = self.plan.checkpoint_updates[self.plan.find_checkpoint_index(1.06 * budget)]
        if budget is not None and self.tunes_horizon:  # the schedule ends where the trend is last read
            octaves = math.log2(budget * self.plan.cost_per_update["passes"] / TREND_WINDOW)
            points = [
                point._replace(horizon_exponent=OCTAVE // 2 * math.floor(2 * octaves)) for point in points
            ]
        self.records, self.active = {point: [] for point in points}, points

    def add_points(self, points: list[GridPoint]) -> None:
        for point in points if self.plan.tunes_step else ():
            is_in_range = abs(point.step_exponent - self._origin) <= MAX_OCTAVES * OCTAVE
            if point not in self.records and is_in_range and point.horizon_exponent >= -MAX_OCTAVES * OCTAVE:
                self.records[point] = []
                self.active.append(point)

    def add_sensitivity_curve(self, span: float) -> None:
        """Add every doubling of the step size over a factor of `span` around the best, and its midpoints."""
        radius, best = math.ceil(math.log2(span) / 2), self.best
        offsets = [-OCTAVE // 2, OCTAVE // 2, *range(-radius * OCTAVE, (radius + 1) * OCTAVE, OCTAVE)]
        self.add_points([best._replace(step_exponent=best.step_exponent + offset) for offset in offsets])

    def list_missing_cells(self) -> list[tuple[GridPoint, int]]:
        """Return the point and seed index of each trial that the table lacks."""
        return [(p, index) for p in self.active for index in range(len(self.records[p]), self.seed_count)]

    def rank_points(self) -> None:
        """Sort the active points by mean score, and update the statistics of the best."""
        self.active.sort(key=lambda point: fmean(record.score for record in self.records[point]))
        scores = [record.score for record in self.records[self.best]]
        self.score, self.score_std = fmean(scores), min(float(np.std(scores, ddof=len(scores) > 1)), 1)
        reached = [record.row for record in self.records[self.best] if record.row.reached]
        self.expected_updates = None
        if 2 * len(reached) >= len(scores) and not self.has_failed:
            self.expected_updates = min(
                math.exp(self.score), 2 * max(row.updates_to_target for row in reached)
            )
            if self._metric == "passes" and self.plan.solver:  # it may read any number of rows in an update
                self.update_cost = fmean(row.epochs_to_target / row.updates_to_target for row in reached)

    def prune_points(self) -> None:
        """Deactivate the points that are significantly worse than the best, as in F-Race."""
        differences = {point: self._subtract_scores(point, self.best) for point in self.active}
        self.active = [
            point
            for point, values in differences.items()
            if values.mean() <= (1.5 * min(values.std(), 1) + 0.1) / math.sqrt(len(values))
        ]

    def extend_search(self, tolerance: float | None, tries_larger_steps: bool = True) -> None:
        """Bracket each combination's best point, and bisect where more than `tolerance` may be gained."""
        for center in self._select_combination_leaders():
            smaller, larger = self._find_neighbors(center)
            has_diverged = any(record.score >= FAILURE_SCORE for record in self.records[center])
            if has_diverged and smaller and smaller not in self.active:  # it was pruned on fewer seeds
                self.active.append(smaller)
            offsets = [-OCTAVE] * (smaller is None) + [OCTAVE // 2] * (larger is None and tries_larger_steps)
            if tolerance is not None:
                offsets += [offset // 2 for offset, gain in self._estimate_gains(center) if gain > tolerance]
            self.add_points(
                [center._replace(step_exponent=center.step_exponent + offset) for offset in offsets]
            )
            if self.tunes_horizon and tolerance is not None and not offsets and self.seed_count <= 4:
                # A shorter schedule tolerates a larger step size.
                moves = (OCTAVE // 2 * np.array([(0, -1, 0), (0, 1, 0), (0, -1, 1), (0, 1, -1)])) + center
                self.add_points([GridPoint(*move) for move in moves.tolist()])

    def bisect_search(self, point_count: int) -> None:
        """Add a point beside each combination's best one, until there are `point_count` in all."""
        for center in self._select_combination_leaders()[: max(point_count - len(self.records), 0)]:
            smaller, larger = self._find_neighbors(center)
            exponents = sorted(point.step_exponent for point in self.records if point[:2] == center[:2])
            gaps = [
                (center.step_exponent in gap, gap[1] - gap[0], sum(gap) // 2) for gap in pairwise(exponents)
            ]
            *_, exponent = max((gap for gap in gaps if gap[1] > 1), default=(center.step_exponent,))
            if smaller is None or larger is None:
                exponent = center.step_exponent + 2 * OCTAVE * (-1 if smaller is None else 1)
            self.add_points([center._replace(step_exponent=exponent)])

    def estimate_tuning_error(self) -> float:
        """Return the standard deviation of the selected point's score, over other seeds and finer grids.

        A Gaussian multiplier bootstrap resamples the seeds, and selects the best point in each resample.
        """
        if not self.expected_updates:
            return 0.0
        rows = ([record.score for record in records] for records in self.records.values())
        scores = np.array(
            [row for row in rows if len(row) == self.seed_count and fmean(row) < self.score + 1]
        )
        means, count = scores.mean(axis=1), self.seed_count
        multipliers = np.random.default_rng(0).standard_normal((count, 500)) / math.sqrt(
            count * (count - 1) or 1
        )
        selected = (means[:, None] + (scores - means[:, None]) @ multipliers).argmin(axis=0)
        grid_error = max((gain for _, gain in self._estimate_gains(self.best)), default=0)
        return math.sqrt(means[selected].var() + grid_error**2 / 4)

    def _select_combination_leaders(self) -> list[GridPoint]:
        leaders: dict[int, GridPoint] = {}
        for point in self.active:
            leaders.setdefault(point.combination, point)
        return list(leaders.values())

    def _subtract_scores(self, point: GridPoint, other: GridPoint) -> NDArray[np.float64]:
        pairs = zip(self.records[point], self.records[other], strict=False)
        return np.array([record.score - other_record.score for record, other_record in pairs])

    def _find_neighbors(self, center: GridPoint) -> tuple[GridPoint | None, GridPoint | None]:
        """Return the nearest tried points with a smaller and a larger step size, and all else equal."""
        line = [point for point, records in self.records.items() if point[:2] == center[:2] and records]
        return max((p for p in line if p < center), default=None), min(
            (p for p in line if p > center), default=None
        )

    def _estimate_gains(self, center: GridPoint) -> Iterator[tuple[int, float]]:
        """Yield the offset to each neighbor, and half the most that a step size in between could gain.

        The bounds assume that the score is convex in the log step size, and falls with a slope of at most 1.
        """
        smaller, larger = self._find_neighbors(center)
        if smaller is None or larger is None:
            return
        offsets = [point.step_exponent - center.step_exponent for point in (smaller, larger)]
        left_width, right_width = (abs(offset) * math.log(2) / OCTAVE for offset in offsets)
        left_rise, right_rise = (max(self._subtract_scores(p, center).mean(), 0) for p in (smaller, larger))
        yield offsets[0], max(min(right_rise / right_width * left_width, left_width - left_rise), 0) / 2
        yield offsets[1], min(left_rise / left_width, 1) * right_width / 2
