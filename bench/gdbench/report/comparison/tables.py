"""A comparison's tables (standings, costs in every metric, tuning) and the glossary of their terms."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import pandas as pd

from gdbench.analysis.summary import CostSummaries, CostToTargetSummary
from gdbench.analysis.time_to_target import FAILURE_STATUSES
from gdbench.config.study import CostMetric
from gdbench.formatting import MISSING, format_count, format_duration, format_number, format_variant_name
from gdbench.report.blocks import CellFormatter, Glossary, TextTable, create_variant_table, format_batch_size
from gdbench.report.findings import Findings, format_target, get_target_name
from gdbench.storage.tables import Metadata

METRIC_NAMES: dict[CostMetric, str] = {"seconds": "time", "passes": "passes", "updates": "updates"}
"""In the order in which tables and figures show them."""
RULE_DESCRIPTIONS = {
    "sgd": "follows the negative gradient",
    "momentum": "follows a decaying sum of recent gradients",
    "nesterov": "is momentum with a one-step look-ahead",
    "adagrad": "scales each weight's update by the magnitude of all its past gradients",
    "rmsprop": "scales each weight's update by the magnitude of its recent gradients",
    "adam": "combines momentum with a scale for each weight",
    "svrg": "corrects each batch's gradient with a periodic full gradient",
    "saga": "corrects each batch's gradient with the stored gradients of all rows",
    "adamw": "is Adam with decoupled weight decay, which is 0 unless weight_decay is set",
    "lion": "follows the sign of a moving average of the gradients",
    "lamb": "scales Adam's update of each tensor to the norm of its weights",
    "prodigy": "is Adam with an estimate of the distance to the solution as a factor",
    "schedule-free-adamw": "replaces Adam's momentum and schedule with an average of the iterates",
    "muon": "orthogonalizes the momentum of each hidden layer's matrix",
    "soap": "runs Adam in the eigenvectors of each matrix's recent gradients",
}
SCHEDULE_DESCRIPTIONS = {
    "inverse-time": "the step size decays as 1 / (1 + passes / horizon).",
    "linear": "the step size decays linearly, to zero at the horizon.",
    "cosine": "the step size decays along a cosine, to zero at the horizon.",
}


def format_mean_cost(row: Any, costs: CostSummaries, metric: CostMetric) -> str:
    """Return the mean cost to target of the summary's `row`, or the reason why it has none."""
    cost = costs[metric][row.variant]
    if not row.seeds:
        return "not run"
    if math.isnan(cost.mean.value):
        status = max(FAILURE_STATUSES, key=partial(getattr, row))
        return status if getattr(row, status) else "missed"  # it stalled above the target
    text = (format_duration if metric == "seconds" else format_number)(cost.mean.value)
    return f"≥ {text}" if cost.is_censored else text


def _format_cost_interval(row: Any, costs: CostSummaries, metric: CostMetric) -> str:
    cost = costs[metric][row.variant]
    if cost.is_censored or not math.isfinite(cost.mean.high) or math.isclose(cost.mean.low, cost.mean.high):
        return MISSING
    if metric != "seconds":
        return f"{format_number(cost.mean.low)}–{format_number(cost.mean.high)}"
    high = format_duration(cost.mean.high)
    unit_seconds = {"s": 1, "ms": 1e-3, "µs": 1e-6}[high.split()[-1]]  # both bounds share the unit
    return f"{format_number(cost.mean.low / unit_seconds)}–{high}"


def create_standings_table(meta: Metadata, findings: Findings, costs: CostSummaries) -> TextTable:
    columns: dict[str, CellFormatter] = {}
    caption = ""
    if not all("batch" in format_variant_name(name) for name in meta.variants):
        columns["batch"] = format_batch_size
    columns["step"] = lambda row: format_number(row.step)
    if findings.verdict is not None and meta.informative:
        columns[f"{METRIC_NAMES[meta.by]} to target"] = lambda row: format_mean_cost(row, costs, meta.by)
        columns["95% interval"] = lambda row: _format_cost_interval(row, costs, meta.by)
        columns["vs. best"] = _format_ratio_to_best
        columns["seeds"] = lambda row: _format_seed_count(row, costs[meta.by])
        if not meta.stop_at_target or not (findings.summary["reached"] == 1).any():
            columns[f"final {get_target_name(meta)}"] = lambda row: format_number(
                getattr(row, meta.target_column)
            )
        if findings.summary["lag_at_least"].any():
            caption = "≥: stopped before it reached the target, so it needs at least this much."
    return create_ranked_table(meta, findings.summary, columns, caption)


def get_score_names(meta: Metadata) -> dict[str, str]:
    """Return the title of each test column that applies to the data."""
    names = {"test_cost": "test cost", "test_error": f"test {meta.data.error_name}"}
    return names | {"test_auc": "test AUC"} if len(meta.data.classes) == 2 else names


def create_ranked_table(
    meta: Metadata, summary: pd.DataFrame, columns: Mapping[str, CellFormatter], caption: str
) -> TextTable:
    """Return a table of `columns` and the test scores, with the baselines below the variants."""
    names = get_score_names(meta)
    table = create_variant_table(summary, columns, caption, in_terminal=True)
    scores = summary[list(names)].to_numpy()
    rows = [[*row, *map(format_number, values)] for row, values in zip(table.rows, scores, strict=True)]
    for name, baseline in meta.baselines.items():
        rows.append(
            [f"({name})", *[""] * len(columns), *(format_number(fmean(baseline[column])) for column in names)]
        )
    return replace(table, header=[*table.header, *names.values()], rows=rows)


def _format_ratio_to_best(row: Any) -> str:
    if not math.isfinite(row.lag):
        return MISSING
    return f"≥ {format_number(row.lag)}×" if row.lag_at_least else f"{format_number(row.lag)}×"


def _format_seed_count(row: Any, costs: Mapping[str, CostToTargetSummary]) -> str:
    reached_count = len(costs[row.variant].reached_costs)
    return f"{row.seeds}" if reached_count in (0, row.seeds) else f"{reached_count} of {row.seeds}"


def create_cost_table(summary: pd.DataFrame, costs: CostSummaries) -> TextTable:
    def format_cell(metric: CostMetric, row: Any) -> str:
        mean, interval = format_mean_cost(row, costs, metric), _format_cost_interval(row, costs, metric)
        return mean if interval == MISSING else f"{mean} ({interval})"

    columns = {f"{name} to target": partial(format_cell, metric) for metric, name in METRIC_NAMES.items()}
    return create_variant_table(summary, columns, "In brackets: the 95% interval.")


def create_tuning_table(meta: Metadata, findings: Findings) -> TextTable:
    columns: dict[str, CellFormatter] = {
        "chosen": lambda row: _format_tuned_settings(meta, row.variant),
        "trials": lambda row: format_number(row.tuning_trials),
        "passes in trials": lambda row: format_number(row.tuning_epochs),
        "time in trials": lambda row: format_duration(row.tuning_seconds) if row.tuning_trials else MISSING,
    }
    return create_variant_table(findings.summary, columns, findings.tuning_note or "")


def _format_tuned_settings(meta: Metadata, variant: str) -> str:
    tuned = meta.tuning.get(variant)
    if tuned is None:
        return MISSING
    phrases = [f"{name} {json.dumps(value)}" for name, value in tuned.options.items()]
    if tuned.step is not None:
        phrases.insert(0, f"step {format_number(tuned.step)}" + (" (fixed)" if tuned.fixed else ""))
    if tuned.horizon is not None:
        phrases.append(f"horizon {format_count(tuned.horizon, 'pass')}")
    return ", ".join(phrases) or MISSING


def create_glossary(meta: Metadata, summary: pd.DataFrame, target: float) -> Glossary:
    """Return the definitions of the terms that this comparison's report uses."""
    terms = {
        "Variant": "one training configuration, named after its rule and its batch size.",
        "Cost": "the mean loss on the training rows, plus the L2 penalty. Training minimizes it.",
        "Update": "one change of the weights, against the gradient of the cost.",
        "Step": "the step size (learning rate), which scales each update.",
        "Batch": "the rows over which one update computes its gradient. Full batch uses all of them.",
        "Pass": "as much work as reading every training row once.",
    }
    if rules := [
        f"{rule} {text}"
        for rule, text in RULE_DESCRIPTIONS.items()
        if summary["rule"].eq(rule).any() and rule not in meta.custom_rules
    ]:
        terms["Rule"] = f"the optimizer, which turns a gradient into an update. {'; '.join(rules)}."
    for schedule, description in SCHEDULE_DESCRIPTIONS.items():
        if summary["schedule"].eq(schedule).any():
            terms[schedule.capitalize()] = description
    if summary["average"].any():
        terms["Averaged"] = "the running mean of the weights is evaluated, instead of the latest weights."
    target_text = format_target(meta, target)
    if meta.target_column == "gap":
        reference = "the optimum (0)"
        if meta.hidden:
            reference = "the reference (0), a low cost that a long run reached before the comparison"
        cost = "log of the validation cost" if meta.validation_gap else "cost"
        terms["Gap"] = f"the {cost}, normalized from a model that ignores the features (1) to {reference}."
    else:
        target_text += ", on rows that are held out from training"
    terms["Target"] = f"{target_text}. A run reaches it where the trend of its curve does."
    randomness = "initialization and row order" if meta.hidden else "row order"
    terms["Seeds"] = (
        f"the number of runs, each with a different random {randomness}. "
        "“3 of 5” means that only three reached the target."
    )
    terms["95% interval"] = "the confidence interval of the geometric mean over seeds, including tuning."
    terms["Vs. best"] = "the variant's cost to target divided by the best variant's."
    error = "the fraction of wrong predictions" if meta.data.classes else "the root mean squared error"
    terms[f"Test {meta.data.error_name}"] = f"{error} at the end of the run, on held-out test rows."
    return Glossary(terms)
