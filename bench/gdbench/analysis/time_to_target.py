"""The cost, in seconds, updates and passes, at which each run reaches a target."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gdbench.analysis.intervals import LOG_FLOOR, ConfidenceInterval, estimate_geometric_mean, estimate_ratio
from gdbench.config.study import DEFAULT_EPOCHS, CostMetric
from gdbench.storage.tables import Metadata, ResultTables
from gdbench.training.crossing import compute_trend, interpolate_crossing

FAILURE_STATUSES = ("diverged", "failed")
TO_TARGET_COLUMNS: dict[CostMetric, str] = {
    "seconds": "seconds_to_target",
    "updates": "updates_to_target",
    "passes": "epochs_to_target",
}
METRIC_TRACE_COLUMNS: dict[CostMetric, str] = {"seconds": "seconds", "updates": "update", "passes": "epoch"}
MAX_MISS_RATE = 0.1
"""A miss counts with its whole budget, which is many times the cost of a typical run."""


def is_reliable(reached: "pd.Series[bool] | NDArray[np.bool_]") -> bool:
    """Return whether a variant reached the target on all but MAX_MISS_RATE of its seeds."""
    return bool(len(reached) and (~reached).sum() <= MAX_MISS_RATE * len(reached))


def compute_cost_to_target(tables: ResultTables, target: float) -> pd.DataFrame:
    """Return one row per run: `variant`, `seed`, `host`, `reached`, and a column for each cost metric.

    The cost of a censored run is a lower bound. It is infinite for a run that diverged, failed or stalled
    above `target`. A target other than the study's is interpolated from the traces.
    """
    runs, is_study_target = tables.runs, target == tables.meta.target
    reached = runs["reached"].to_numpy() & is_study_target
    costs = np.where(reached[:, None], runs[list(TO_TARGET_COLUMNS.values())], math.inf)
    for index, trace in _iter_traces(tables, ~reached):
        crossing = None if is_study_target else _find_crossing(trace, target, tables.meta.target)
        last_above = int(np.flatnonzero(~(trace.values <= target)).max(initial=0))
        if crossing is not None:
            reached[index], costs[index] = True, crossing
        elif not trace.is_stalled or last_above + 1 < len(trace.values):
            costs[index] = trace.costs[last_above]
    cost_columns = dict(zip(TO_TARGET_COLUMNS, costs.T, strict=True))
    return runs[["variant", "seed", "host"]].assign(reached=reached, **cost_columns)


def compute_tightest_targets(tables: ResultTables) -> "pd.Series[float]":
    """Return, for each run, the tightest target that it reached, but none tighter than the study's."""
    runs, target = tables.runs, max(tables.meta.target, LOG_FLOOR)
    tightest = np.where(runs["reached"], tables.meta.target, math.inf)
    for index, trace in _iter_traces(tables, ~runs["reached"].to_numpy()):
        tightest[index] = target * math.exp(max(min(_compute_trends(trace, target)), 1e-9))
    return pd.Series(tightest, runs.index)


def select_effective_target(tables: ResultTables) -> float:
    """Return the study's target if a variant reliably reached it, else the tightest that one sustained."""
    runs, target = tables.runs, tables.meta.target
    if runs.empty or runs.groupby("variant")["reached"].agg(is_reliable).any():
        return target
    tightest = compute_tightest_targets(tables).groupby(runs["variant"]).max().min()
    return round_target_up(tightest) if target < tightest < math.inf else target


def round_target_up(target: float) -> float:
    """Return `target` rounded up to three significant digits, so that it is printed exactly."""
    unit = 10.0 ** (math.floor(math.log10(target)) - 2)
    return float(f"{math.ceil(target / unit + 1e-6) * unit:.3g}")


@dataclass(frozen=True, eq=False)
class CostSample:
    """One variant's cost to target in one metric. The arrays have one element per seed, in seed order."""

    costs: NDArray[np.float64]
    reached: NDArray[np.bool_]
    seeds: NDArray[np.int64]
    hosts: NDArray[Any]
    failed_seed_count: int
    """Seeds on which it diverged, failed or stalled above the target."""
    tuning_error: float

    @classmethod
    def from_table(
        cls, cost_table: pd.DataFrame, meta: Metadata, variant: str, metric: CostMetric
    ) -> "CostSample":
        """Return the sample of `variant` in a table from `compute_cost_to_target`."""
        rows = cost_table[cost_table["variant"] == variant].sort_values("seed")
        costs = np.maximum(rows[metric].to_numpy(float), LOG_FLOOR)
        is_finite = costs < math.inf
        # One failed seed does not prove that a variant is slower, so it is imputed with the largest cost.
        costs[~is_finite] = costs[is_finite].max(initial=LOG_FLOOR)
        reached, seeds, hosts = (rows[name].to_numpy() for name in ("reached", "seed", "host"))
        return cls(costs, reached, seeds, hosts, int((~is_finite).sum()), meta.get_tuning_error(variant))

    def estimate_mean(self) -> ConfidenceInterval:
        return estimate_geometric_mean(self.costs).add_log_error(self.tuning_error)

    def estimate_ratio_to(self, other: "CostSample", test_count: int = 1) -> ConfidenceInterval:
        """Return the cost ratio to `other`: paired if seeds and hosts match, else normalized by host."""
        error = math.hypot(self.tuning_error, other.tuning_error)
        if np.array_equal(self.seeds, other.seeds) and np.array_equal(self.hosts, other.hosts):
            return estimate_geometric_mean(self.costs / other.costs, test_count).add_log_error(error)
        numerators: list[float] = []
        denominators: list[float] = []
        for host in sorted(set(self.hosts) & set(other.hosts)):
            host_scale = estimate_geometric_mean(other.costs[other.hosts == host]).value
            numerators.extend(self.costs[self.hosts == host] / host_scale)
            denominators.extend(other.costs[other.hosts == host] / host_scale)
        return estimate_ratio(numerators, denominators, test_count).add_log_error(error)


class _Trace(NamedTuple):
    costs: NDArray[np.float64]
    """Shape (checkpoints, 3): seconds, updates and passes."""
    values: NDArray[np.float64]
    """The target column at each checkpoint."""
    is_stalled: bool
    """The training cost has stopped changing: a solver has returned, or a schedule has ended."""


def _iter_traces(tables: ResultTables, run_mask: NDArray[np.bool_]) -> Iterator[tuple[int, _Trace]]:
    """Yield the row index and the trace of each run in `run_mask` that did not diverge or fail."""
    run_indices = np.flatnonzero(run_mask & ~tables.runs["status"].isin(FAILURE_STATUSES).to_numpy())
    if not len(run_indices):
        return
    traces, run_names = tables.traces, tables.runs["run"].to_numpy()
    rows_by_run = traces.groupby("run").indices
    costs = traces[list(METRIC_TRACE_COLUMNS.values())].to_numpy(float)
    values, train_costs = (traces[name].to_numpy(float) for name in (tables.meta.target_column, "train_cost"))
    run_epochs = tables.runs[["horizon", "epochs"]].min(axis=1).to_numpy()
    for index in run_indices.tolist():
        rows = np.asarray(rows_by_run[run_names[index]])
        is_stalled = len(rows) > 2 and train_costs[rows[-1]] == train_costs[rows[-2]]
        if is_stalled and tables.meta.budget_epochs is None and round(run_epochs[index]) == DEFAULT_EPOCHS:
            # Only the default epoch limit ended it, so it is censored: a longer run might reach the target.
            rows, is_stalled = rows[costs[rows, 2] <= DEFAULT_EPOCHS], False
        yield index, _Trace(costs[rows], values[rows], is_stalled)


def _compute_trends(trace: _Trace, target: float) -> list[float]:
    """Return the trend at each checkpoint: infinite at the start, and where the trace ends too soon."""
    grid, ratios = trace.costs[:, 1].tolist(), np.nan_to_num(trace.values / target, nan=1e300).tolist()
    if trace.is_stalled:  # it would stay where it is
        grid, ratios = [*grid, 2 * grid[-1]], [*ratios, ratios[-1]]
    return [
        compute_trend(grid, index, ratios.__getitem__) if grid[index] else math.inf
        for index in range(len(trace.values))
    ]


def _find_crossing(trace: _Trace, target: float, study_target: float) -> NDArray[np.float64] | None:
    """Return the costs at the first whole update at which the trend is below `target`, if there is one."""
    unit = max(study_target, LOG_FLOOR)  # the trend clips values relative to this
    trends = [trend - math.log(target / unit) for trend in _compute_trends(trace, unit)]
    index = next((index for index, trend in enumerate(trends) if trend <= 0), None)
    if index is None:
        return None
    before, after = trace.costs[index - 1 : index + 1]
    fraction = interpolate_crossing(index, trends[index - 1], trends[index]) - (index - 1)
    update = math.ceil(before[1] * (after[1] / max(before[1], 1)) ** fraction) or after[1]
    return np.asarray(before + (after - before) * min((update - before[1]) / max(after[1] - before[1], 1), 1))
