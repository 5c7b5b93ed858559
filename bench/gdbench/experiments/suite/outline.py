"""The report of a suite: the ratio table, the performance profile, the data sets and the tuned settings."""

import math
import re
from collections.abc import Mapping
from functools import partial

import pandas as pd

from gdbench.config.study import MAX_SCORED_RATIO
from gdbench.experiments.suite.figures import draw_performance_profile
from gdbench.experiments.suite.scores import SCORE_MARGIN
from gdbench.formatting import MISSING, format_variant_name
from gdbench.report.blocks import Glossary, Links, Plot, Section, TextTable
from gdbench.report.findings import Findings, format_target, list_tuned_settings
from gdbench.storage.tables import ResultTables

MAX_DATASET_COLUMNS = 6
"""A table is transposed if it has more data sets than this, and more data sets than variants."""
BATCH_SUFFIX_PATTERN = re.compile(r"(full|batch \d+|\d+ batches)\b")
DEFINITIONS = {
    "ratio": "A variant's cost to reach the target on a data set, divided by the best variant's.",
    "≥": "The variant was stopped before the target, so its ratio is a lower bound.",
    "never": "It diverged, or ended above the target. “Failed” means that its code raised an error.",
    "performance profile": "For each factor, the fraction of data sets with a ratio of at most that factor.",
    "score": f"The profile's mean from 1 to {MAX_SCORED_RATIO}, as in the AlgoPerf benchmark. Only the best "
    f"on every data set scores 1. It is a range if a run was stopped at a ratio below {MAX_SCORED_RATIO}.",
    "mean ratio": "The geometric mean over the data sets.",
    "verdict": "A winner's score is significantly higher, even if every stopped rival had reached the target "
    f"when it was stopped. Scores tie if their difference is significantly below {SCORE_MARGIN:.2g}. The "
    "verdict applies to these data sets only.",
}


def build_suite_outline(tables: ResultTables, findings: Findings, titles: Mapping[str, str]) -> list[Section]:
    """Return the report's sections. `titles` maps each data set's directory name to its display name."""
    assert findings.verdict is not None
    metric, datasets = findings.verdict.by, {name: titles[name] for name in findings.verdict.data_sets}
    links = Links({titles[name]: f"{name}/report.html" for name in tables.parts})
    if not datasets:
        return [Section("The data sets", [links] if tables.parts else [])]
    labels, suffix_note = _shorten_variant_names(list(findings.summary["variant"]))
    caption = f"{metric.capitalize()} to target, as a multiple of the best on each set.{suffix_note}"
    ratio_table = _create_ratio_table(findings.summary, labels, datasets, caption)
    plot = Plot("profile", partial(draw_performance_profile, labels=labels, datasets=datasets, metric=metric))
    return [
        Section("", [ratio_table, plot, Glossary(DEFINITIONS)]),
        Section("The data sets", [_create_dataset_table(tables, titles), "Their reports:", links]),
        Section("Settings", [_create_settings_table(tables, labels, datasets)]),
    ]


def _shorten_variant_names(variants: list[str]) -> tuple[dict[str, str], str]:
    """Return each variant's label, and a sentence with the settings suffix that was removed from all."""
    suffixes = {name.partition(" ")[2] for name in variants}
    if len(variants) < 2 or len(suffixes) > 1 or not BATCH_SUFFIX_PATTERN.match(suffix := suffixes.pop()):
        return {name: format_variant_name(name) for name in variants}, ""
    settings = format_variant_name(f"sgd {suffix}").removeprefix("sgd ")
    return {name: name.partition(" ")[0] for name in variants}, f" All run with: {settings}."


def _create_ratio_table(
    summary: pd.DataFrame, labels: Mapping[str, str], datasets: Mapping[str, str], caption: str
) -> TextTable:
    rows = []
    for row in summary.to_dict("records"):
        ratios = [_format_ratio(row[f"ratio_{name}"], row[f"at_least_{name}"]) for name in datasets]
        is_censored = any(row[f"at_least_{name}"] for name in datasets)
        mean = _format_ratio(row["mean_ratio"], is_censored) if math.isfinite(row["mean_ratio"]) else MISSING
        score = "–".join(dict.fromkeys([f"{row['score']:.2f}", f"{row['score_at_most']:.2f}"]))
        rows.append([labels[row["variant"]], *ratios, mean, score])
    header = ["variant", *datasets.values(), "mean ratio", "score"]
    if any(cell.startswith("≥") for row in rows for cell in row[1:]):
        caption += " ≥ marks a variant that was stopped before the target."
    return _transpose_if_wide(TextTable(header, rows, list(labels), caption, in_terminal=True), len(datasets))


def _create_settings_table(
    tables: ResultTables, labels: Mapping[str, str], datasets: Mapping[str, str]
) -> TextTable:
    parts = [tables.parts[name] for name in datasets]
    trial_counts = pd.concat([part.trials["variant"] for part in parts]).value_counts()
    rows = [
        [label, *(_format_settings(part, variant) for part in parts), f"{trial_counts.get(variant, 0):,}"]
        for variant, label in labels.items()
    ]
    header = ["variant", *datasets.values(), "trials"]
    caption = "Each variant's settings. Every data set is tuned separately; trials are summed over them."
    return _transpose_if_wide(TextTable(header, rows, list(labels), caption), len(datasets))


def _format_settings(part: ResultTables, variant: str) -> str:
    variant = part.meta.duplicate_variants.get(variant, variant)
    return ", ".join(list_tuned_settings(part, variant) if variant in part.meta.variants else ()) or MISSING


def _transpose_if_wide(table: TextTable, dataset_count: int) -> TextTable:
    if dataset_count <= max(MAX_DATASET_COLUMNS, len(table.variants)):
        return table
    header, *rows = zip(["data set", *table.header[1:]], *table.rows, strict=True)
    return TextTable(header, rows, (), table.caption, table.in_terminal)


def _create_dataset_table(tables: ResultTables, titles: Mapping[str, str]) -> TextTable:
    rows = []
    for name, part in tables.parts.items():
        meta, data = part.meta, part.meta.data
        widths = "-".join(map(str, [data.features, *meta.hidden, data.outputs]))
        model, target = f"{widths} network" if meta.hidden else "linear", format_target(meta, meta.target)
        rows.append([titles[name], f"{data.rows:,}", f"{data.features:,}", data.loss, model, target])
    return TextTable(["data set", "training rows", "features", "loss", "model", "target"], rows)


def _format_ratio(value: float, is_censored: bool) -> str:
    if not math.isfinite(value):
        return "never" if value == math.inf else "failed"
    digits = 2 if value < 10 else 1 if value < 100 else 0
    if is_censored:  # rounded down, so that it remains a lower bound
        return f"≥ {math.floor(value * 10**digits + 1e-9) / 10**digits:,.{digits}f}"
    return f"{value:,.{digits}f}"
