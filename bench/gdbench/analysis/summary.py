"""Per-variant summaries of the runs: the table behind summary.csv, costs to target and batch-size sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.special import bdtr

from gdbench.analysis.intervals import CONFIDENCE_LEVEL, ConfidenceInterval, estimate_geometric_mean
from gdbench.analysis.time_to_target import (
    FAILURE_STATUSES,
    TO_TARGET_COLUMNS,
    CostSample,
    compute_cost_to_target,
)
from gdbench.analysis.verdict import Standing
from gdbench.config.study import CostMetric
from gdbench.storage.tables import ResultTables

OPTIMIZER_COLUMNS = ["rule", "schedule", "average", "replacement", "warmup", "options", "step"]
TEST_COLUMNS = ("test_cost", "test_error", "test_auc")
MIN_SCALING_EXPONENT = 0.25
"""A k times larger batch saves updates if it needs k ** this times fewer: half as many at k = 16."""


def summarize_runs(tables: ResultTables, *extra_score_columns: str) -> pd.DataFrame:
    """Return one row per variant, also if it has not run: its settings and its medians over seeds."""
    runs, names = tables.runs, pd.Index(tables.meta.variants, name="variant", dtype="str")
    groups = runs.groupby("variant")
    summary = groups[["batch_size", *OPTIMIZER_COLUMNS]].first()
    summary = summary.astype({"average": "boolean", "replacement": "boolean"}).reindex(names)
    summary["seeds"] = groups.size().reindex(names, fill_value=0)
    summary["status"] = groups["status"].agg(_aggregate_statuses).astype("str")
    for status in FAILURE_STATUSES:
        counts = runs["status"].eq(status).groupby(runs["variant"]).sum()
        summary[status] = counts.reindex(names, fill_value=0)
    cost_columns = ["updates", "epochs", "train_seconds", "eval_seconds"]
    summary[cost_columns] = groups[cost_columns].median()
    score_columns = ["train_cost", *TEST_COLUMNS, *extra_score_columns]
    # A run without a score counts as the worst, where a plain median would skip it.
    medians = runs[score_columns].fillna(np.inf).groupby(runs["variant"]).median()
    summary[score_columns] = medians.where(np.isfinite(medians))
    return summary.reset_index()


def _aggregate_statuses(statuses: "pd.Series[str]") -> str:
    counts = statuses.value_counts()
    if len(counts) == 1:
        return str(counts.index[0])
    return ", ".join(f"{run_count} {status}" for status, run_count in counts.items())


def summarize_comparison(tables: ResultTables, standings: Sequence[Standing]) -> pd.DataFrame:
    """Return `summarize_runs` in the order of `standings`, with columns for the target and for tuning.

    The `_to_target` columns are geometric means. They are null unless every seed reached the target, since
    a mean over the successful seeds alone would be biased.
    """
    runs = tables.runs
    summary = summarize_runs(tables, *dict.fromkeys(["gap", tables.meta.target_column])).set_index("variant")
    reached = runs.groupby("variant")["reached"]
    summary["reached"] = reached.mean()
    always_reached = runs[reached.transform("all")].groupby("variant")
    columns: dict[str, dict[object, object]] = {}
    for column in TO_TARGET_COLUMNS.values():
        means = {
            name: estimate_geometric_mean(values).add_log_error(tables.meta.get_tuning_error(str(name)))
            for name, values in always_reached[column]
        }
        stem = column.removesuffix("_to_target")
        for title, part in ((column, "value"), (f"{stem}_low", "low"), (f"{stem}_high", "high")):
            # Rounding restores integer counts after the round trip through logarithms.
            columns[title] = {name: float(f"{getattr(mean, part):.12g}") for name, mean in means.items()}
    summary = summary.join(pd.DataFrame(columns, dtype=float))
    summary = summary.loc[[standing.variant for standing in standings]].assign(
        standing=[standing.status for standing in standings],
        effort=[standing.cost_to_target.value for standing in standings],
        lag=[standing.ratio_to_best.value for standing in standings],
        lag_low=[standing.ratio_to_best.low for standing in standings],
        lag_high=[standing.ratio_to_best.high for standing in standings],
        lag_at_least=[standing.is_censored for standing in standings],
    )
    summary = summary.join(summarize_tuning(tables))
    for column in TEST_COLUMNS:
        bounds = runs.groupby("variant")[column].agg([_find_median_low, _find_median_high])
        summary[[f"{column}_low", f"{column}_high"]] = bounds
    summary["hosts"] = runs.groupby("variant")["host"].nunique().reindex(summary.index, fill_value=0)
    return summary.reset_index()


def _find_median_low(values: "pd.Series[float]") -> float:
    """Return the order statistic that bounds the median from below, or the minimum of under six values."""
    ordered = np.sort(values.dropna().to_numpy())
    tail_probabilities = bdtr(np.arange(len(ordered)), len(ordered), 0.5)
    index = int(np.searchsorted(tail_probabilities, (1 - CONFIDENCE_LEVEL) / 2)) - 1
    return float(ordered[max(index, 0)]) if len(ordered) > 1 else np.nan


def _find_median_high(values: "pd.Series[float]") -> float:
    return -_find_median_low(-values)


def summarize_tuning(tables: ResultTables) -> pd.DataFrame:
    """Return the trials, passes and seconds that tuning spent, indexed by variant."""
    trials = tables.trials
    spent = {
        "trials": 1,
        "epochs": trials["epochs"],
        "seconds": trials["train_seconds"] + trials["eval_seconds"],
    }
    totals = pd.DataFrame(spent).groupby(trials["variant"]).sum()
    return totals.reindex(tables.meta.variants, fill_value=0).add_prefix("tuning_")


def rank_variants(summary: pd.DataFrame) -> dict[str, list[str]]:
    """Return, for each cost metric, the variants that reached the target on every seed, best first."""
    rows = summary[summary["reached"] == 1]
    if rows.empty:
        return {}
    return {metric: list(rows.sort_values(column)["variant"]) for metric, column in TO_TARGET_COLUMNS.items()}


@dataclass(frozen=True)
class CostToTargetSummary:
    """One variant's cost to target in one metric, as tables and figures show it."""

    mean: ConfidenceInterval = field(default_factory=ConfidenceInterval)
    """NaN if the variant has not run, or its standing is `broken`."""
    is_censored: bool = False
    reached_costs: Sequence[float] = ()
    """The cost of each run that reached the target."""


CostSummaries: TypeAlias = dict[CostMetric, dict[str, CostToTargetSummary]]
"""Indexed by metric, then by variant name."""


def summarize_costs(tables: ResultTables, standings: Sequence[Standing], target: float) -> CostSummaries:
    """Return each variant's cost to `target` in every metric. The ranking metric agrees with `standings`."""
    cost_table = compute_cost_to_target(tables, target)
    reached, rows_by_variant = cost_table["reached"].to_numpy(), cost_table.groupby("variant").indices
    summaries: CostSummaries = {}
    for metric in TO_TARGET_COLUMNS:
        summaries[metric] = dict.fromkeys(tables.meta.variants, CostToTargetSummary())
        for standing in standings:
            if standing.seed_count and standing.status != "broken":
                rows = rows_by_variant[standing.variant]
                costs = cost_table[metric].to_numpy()[rows]
                mean = CostSample.from_table(
                    cost_table, tables.meta, standing.variant, metric
                ).estimate_mean()
                summary = CostToTargetSummary(mean, standing.is_censored, list(costs[reached[rows]]))
                summaries[metric][standing.variant] = summary
    return summaries


@dataclass(frozen=True)
class BatchSweep:
    """The variants of one family, with the summary's best row for each batch size in ascending order."""

    family: str
    rows: pd.DataFrame

    @property
    def updates(self) -> "pd.Series[float]":
        """Updates to target by row. Where the target was missed, the updates made are a lower bound."""
        return self.rows["updates_to_target"].fillna(self.rows["updates"])

    @property
    def critical_batch_size(self) -> int | None:
        """The size beyond which larger batches stop saving updates, if these runs show one."""
        sizes, updates = self.rows["batch_size"].to_numpy(float), self.updates.to_numpy(float)
        for index in np.flatnonzero(self.rows["reached"].to_numpy()[:-1] == 1):
            thresholds = updates[index] / (sizes[index + 1 :] / sizes[index]) ** MIN_SCALING_EXPONENT
            if (updates[index + 1 :] >= thresholds).all():
                return int(sizes[index])
        return None


def get_family_names(summary: pd.DataFrame) -> "pd.Series[str]":
    """Return each row's family: its rule, schedule, averaging and sampling. Null for a solver or no runs."""
    names = [_get_family_name(row) if pd.notna(row["rule"]) else None for _, row in summary.iterrows()]
    return pd.Series(names, index=summary.index, dtype="str")


def _get_family_name(row: "pd.Series[str]") -> str:
    modifiers = {
        row["schedule"]: row["schedule"] != "constant",
        "averaged": row["average"],
        "with replacement": row["replacement"],
    }
    return " ".join([row["rule"], *(modifier for modifier, applies in modifiers.items() if applies)])


def group_batch_sweeps(summary: pd.DataFrame) -> list[BatchSweep]:
    """Return one sweep per family, with the variant of each batch size that needs the fewest updates."""
    # The name breaks a tie in favor of "full" over a batch size that was clipped to the row count.
    columns = ["batch_size", "updates_to_target", "reached", "gap", "variant"]
    ascending = [True, True, False, True, False]
    return [
        BatchSweep(str(family), rows.sort_values(columns, ascending=ascending).drop_duplicates("batch_size"))
        for family, rows in summary.groupby(get_family_names(summary), sort=False)
    ]
