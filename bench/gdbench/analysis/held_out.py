"""The summary and verdict of a comparison by a test metric, from paired differences over splits."""

from dataclasses import astuple

import numpy as np
import pandas as pd

from gdbench.analysis.intervals import ConfidenceInterval, estimate_mean
from gdbench.analysis.summary import TEST_COLUMNS, summarize_runs, summarize_tuning
from gdbench.analysis.time_to_target import FAILURE_STATUSES
from gdbench.analysis.verdict import CONTENDING_STATUSES, StandingStatus, Verdict, decide_outcome
from gdbench.storage.tables import Metadata, ResultTables

RELATIVE_MARGIN, ABSOLUTE_MARGIN = 0.03, 0.01
"""For a cost or an RMSE, as a fraction of the leader's; for an error rate or an AUC."""


def get_metric_column(meta: Metadata) -> str:
    return meta.metric.replace("-", "_")


def is_margin_relative(meta: Metadata) -> bool:
    return meta.metric == "test-cost" or not meta.data.classes


def summarize_held_out(tables: ResultTables) -> tuple[pd.DataFrame, Verdict]:
    """Return the summary, the best variant first, and the verdict. A positive `difference` is worse."""
    meta, runs, column = tables.meta, tables.runs, get_metric_column(tables.meta)
    summary = summarize_runs(tables).set_index("variant").join(summarize_tuning(tables))
    summary["step"] = pd.Series({name: tuned.step for name, tuned in meta.tuning.items()}, dtype=float)
    overlap = meta.data.test_rows / meta.data.rows
    scores = {name: _tabulate_scores(tables, name) for name in TEST_COLUMNS}
    for name, table in scores.items():
        intervals = {variant: estimate_mean(table[variant].dropna(), overlap) for variant in meta.variants}
        is_fraction = name != "test_cost" and bool(meta.data.classes)
        bounded = _tabulate_intervals(name, intervals).clip(0, 1 if is_fraction else None)
        summary = summary.drop(columns=name).join(bounded)
    losses = -scores[column] if column == "test_auc" else scores[column]
    is_broken = runs["status"].isin(FAILURE_STATUSES).groupby(runs["variant"]).mean() >= 0.5
    order = sorted(meta.variants, key=lambda v: (is_broken.get(v, True), np.nan_to_num(losses[v].mean())))
    margin = RELATIVE_MARGIN * losses[order[0]].mean() if is_margin_relative(meta) else ABSOLUTE_MARGIN
    differences = {v: estimate_mean((losses[v] - losses[order[0]]).dropna(), overlap) for v in order}
    statuses: dict[str, StandingStatus] = {}
    for variant, difference in differences.items():
        statuses[variant] = "leader" if variant == order[0] else "open"
        if is_broken.get(variant, False):
            statuses[variant] = "broken"
        elif variant != order[0] and (difference.low > margin or difference.high < margin):
            statuses[variant] = "beaten" if difference.low > margin else "tied"
    summary["standing"] = pd.Series(statuses)
    summary = summary.join(_tabulate_intervals("difference", differences))
    outcome = decide_outcome(list(statuses.values()), losses[order[0]].count())
    leaders = tuple(variant for variant in order if statuses[variant] in CONTENDING_STATUSES)
    return summary.loc[order].reset_index(), Verdict(outcome, leaders, meta.by, metric=meta.metric)


def _tabulate_scores(tables: ResultTables, column: str) -> pd.DataFrame:
    """Return (splits, variants) scores. A run that diverged or failed counts as the constant model."""
    runs, constant_score = tables.runs, np.mean(tables.meta.baselines["constant model"].get(column, np.nan))
    scores = runs.assign(score=runs[column].mask(runs["status"].isin(FAILURE_STATUSES), constant_score))
    return scores.pivot(index="seed", columns="variant", values="score").reindex(columns=tables.meta.variants)


def _tabulate_intervals(column: str, intervals: dict[str, ConfidenceInterval]) -> pd.DataFrame:
    columns = [column, f"{column}_low", f"{column}_high"]
    return pd.DataFrame(map(astuple, intervals.values()), list(intervals), columns)
