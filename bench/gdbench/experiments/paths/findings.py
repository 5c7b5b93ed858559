"""The findings of the paths experiment: which variants came near the minimum."""

import numpy as np

from gdbench.analysis.summary import summarize_runs
from gdbench.experiments.quadratic import QuadraticObjective
from gdbench.experiments.study_type import describe_failed_parts, get_finished_part
from gdbench.formatting import format_count, format_list, format_variant_name
from gdbench.report.findings import Findings
from gdbench.storage.tables import ResultTables

UNSCALED_PART, RULES_PART = "unscaled", "rules"
TARGET_GAP = 0.01
"""The relative optimality gap that counts as near the minimum: the innermost contour of the figures."""


def create_paths_findings(tables: ResultTables) -> Findings:
    scaling = "standardized" if tables.meta.study.get("data", {}).get("scale") != "none" else "unscaled"
    prefixes = {
        UNSCALED_PART: "On unscaled features, which need a smaller step size:",
        RULES_PART: "On unscaled features, with full batches and three update rules:",
    }
    details = tuple(
        f"{prefix} {_describe_outcomes(part)}."
        for name, prefix in prefixes.items()
        if (part := get_finished_part(tables, name))
    )
    headline = f"On {scaling} features: {_describe_outcomes(tables)}."
    return Findings(headline, summarize_runs(tables), details, notes=describe_failed_parts(tables))


def compute_updates_to_target(tables: ResultTables) -> dict[str, int]:
    """Return the first update within `TARGET_GAP` on the first seed, for each variant that has one."""
    objective, traces = QuadraticObjective.from_metadata(tables.meta), tables.traces
    if traces.empty:
        return {}
    with np.errstate(all="ignore"):
        suboptimality = objective.compute_suboptimality(traces[["coef", "coef_2"]].to_numpy(float))
    is_near = (suboptimality >= 0) & (suboptimality <= TARGET_GAP * objective.initial_suboptimality)
    updates = traces[is_near].groupby("run")["update"].min()
    runs = tables.runs.sort_values("seed").drop_duplicates("variant")
    return {name: int(updates[run]) for name, run in runs[["variant", "run"]].to_numpy() if run in updates}


def _describe_outcomes(tables: ResultTables) -> str:
    """Return one clause per distinct outcome, naming the variants that had it."""
    updates_to_target = compute_updates_to_target(tables)
    variants_by_outcome: dict[str, list[str]] = {}
    for row in summarize_runs(tables).to_dict("records"):
        if not row["seeds"]:
            outcome = "did not run"
        elif row["failed"] or row["diverged"]:
            outcome = "failed" if row["failed"] else "diverged"
        else:
            verb = "came" if row["variant"] in updates_to_target else "did not come"
            outcome = f"{verb} near the minimum within {format_count(row['updates'], 'update')}"
        variants_by_outcome.setdefault(outcome, []).append(format_variant_name(row["variant"]))
    return "; ".join(f"{format_list(names)} {outcome}" for outcome, names in variants_by_outcome.items())
