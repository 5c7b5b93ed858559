"""The findings and report of a comparison by a test metric, on one data set or across a suite."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from gdbench.analysis.held_out import (
    ABSOLUTE_MARGIN,
    RELATIVE_MARGIN,
    get_metric_column,
    is_margin_relative,
    summarize_held_out,
)
from gdbench.analysis.verdict import CONTENDING_STATUSES, Outcome, Verdict
from gdbench.formatting import (
    MISSING,
    format_count,
    format_duration,
    format_list,
    format_number,
    format_variant_name,
)
from gdbench.report.blocks import CellFormatter, Code, Links, Plot, Section, TextTable, create_variant_table
from gdbench.report.comparison.findings import describe_baselines, generate_training_code, get_fit_settings
from gdbench.report.comparison.tables import create_ranked_table, create_tuning_table, get_score_names
from gdbench.report.findings import Findings, list_tuned_settings
from gdbench.storage.tables import ResultTables


def create_held_out_findings(tables: ResultTables) -> Findings:
    meta, (summary, verdict) = tables.meta, summarize_held_out(tables)
    if not verdict.leaders:
        return Findings(
            "No winner: every variant diverged or failed on half of the splits or more.",
            summary,
            verdict=verdict,
        )
    column, best = get_metric_column(meta), summary.iloc[0]
    name, (leader, *others) = get_score_names(meta)[column], map(format_variant_name, verdict.leaders)
    margin = f"{RELATIVE_MARGIN:.0%}" if is_margin_relative(meta) else f"{ABSOLUTE_MARGIN:g}"
    headline = {
        "winner": f"{leader} wins by {name}: it is more than {margin} better than any other.",
        "tie": f"{format_list([leader, *others])} tie by {name}: they are within {margin} of each other.",
        "undecided": f"Undecided: {leader} leads by {name}, but its lead over {format_list(others)} may be "
        f"more or less than {margin}."
        if others
        else f"{leader} has a {name} of {format_number(best[column])}.",
    }[verdict.outcome]
    if settings_text := format_list(list_tuned_settings(tables, best["variant"])):
        headline += f" For {leader}, use {settings_text}."
    budget = format_count(meta.budget_epochs or 0, "pass")
    if meta.by != "passes":
        budget = f"the {'estimated ' * (meta.by == 'seconds')}{meta.by} of {budget} of the cheapest variant"
    score, splits = _format_score(best, column), format_count(best["seeds"], "split")
    details = (f"{leader} has a mean {name} of {score} over {splits}. Every trial's budget was {budget}.",)
    background = (
        "On each split, validation rows select the step size, any tuned option and the stopping point, and "
        "the test rows are only scored. The intervals allow for overlapping splits (Nadeau and Bengio, "
        "2003), so more splits narrow them only a little. Differences are paired, and positive if worse.",
    )
    settings = get_fit_settings(tables, best["variant"])
    notes, code = tuple(describe_baselines(meta, summary)), generate_training_code(meta, settings or {})
    return Findings(
        f"{headline} {meta.by_reason}".strip(),
        summary,
        details,
        notes,
        background,
        verdict=verdict,
        settings=settings,
        training_code=code,
    )


def _format_score(row: Any, column: str) -> str:
    """Return a mean and its interval, from a summary row."""
    mean, low, high = (format_number(getattr(row, column + suffix)) for suffix in ("", "_low", "_high"))
    return mean if low == MISSING else f"{mean} ({low} to {high})"


def create_held_out_outline(tables: ResultTables, findings: Findings) -> list[Section]:
    from gdbench.report.comparison.figures import plot_test_error
    from gdbench.report.comparison.step_size_figure import plot_step_size_searches

    meta = tables.meta
    if findings.verdict is None:
        return []
    columns: dict[str, CellFormatter] = {
        "step": lambda row: format_number(row.step),
        "stops after": lambda row: format_duration(row.train_seconds),
        "vs. best (95% interval)": lambda row: (
            MISSING if row.standing == "leader" else _format_score(row, "difference")
        ),
    }
    scores = {name: partial(_format_score, column=column) for column, name in get_score_names(meta).items()}
    intervals = create_variant_table(findings.summary, dict(scores), "In brackets: the 95% interval.")
    return [
        Section(
            "", [create_ranked_table(meta, findings.summary, columns, "Means over the splits."), intervals]
        ),
        Section(
            "Train with these settings", [Code(findings.training_code)] if findings.training_code else []
        ),
        Section("The test cost", [Plot("test-error", plot_test_error)]),
        Section(
            "The step size", [Plot("step", plot_step_size_searches), create_tuning_table(meta, findings)]
        ),
    ]


def create_held_out_suite_findings(tables: ResultTables, titles: Mapping[str, str]) -> Findings:
    """Return each variant's wins, ties and losses. On a data set, an undecided standing counts as a tie."""
    parts = {n: summarize_held_out(p) for n, p in tables.parts.items() if len(p.runs) and not p.meta.partial}
    rows: dict[str, dict[str, Any]] = {}
    for name, (summary, verdict) in parts.items():
        meta, by_variant = tables.parts[name].meta, summary.set_index("variant")
        for variant, source in ({v: v for v in meta.variants} | meta.duplicate_variants).items():
            row, scores = (
                rows.setdefault(variant, {"wins": 0, "ties": 0, "losses": 0}),
                by_variant.loc[source],
            )
            is_contending = scores["standing"] in CONTENDING_STATUSES
            row["losses" if not is_contending else "wins" if verdict.outcome == "winner" else "ties"] += 1
            row |= {f"score_{name}{s}": scores[get_metric_column(meta) + s] for s in ("", "_low", "_high")}
    notes = tuple(
        f"{titles[name]} is excluded: {reason.rstrip('.')}."
        for name, reason in tables.meta.failed_parts.items()
    )
    if not rows:
        verdict = Verdict("undecided" if tables.meta.partial else "broken", metric=tables.meta.metric)
        return Findings(
            "No winner: no data set can be judged.",
            pd.DataFrame(columns=["variant"]),
            notes=notes,
            verdict=verdict,
        )
    summary = pd.DataFrame.from_dict(rows, "index").rename_axis("variant").reset_index()
    summary = summary.sort_values(["losses", "wins"], ascending=[True, False], ignore_index=True)
    best = summary.iloc[0]
    # A winner is beaten on no data set, and every rival is beaten on most of them.
    leaders = tuple(summary.loc[(2 * summary["losses"] <= len(parts)) | (summary.index == 0), "variant"])
    outcome: Outcome = "undecided"
    if not best["losses"] and len(summary) > 1:
        is_tie = all(
            verdict.outcome == "tie" and set(verdict.leaders) >= set(leaders) for _, verdict in parts.values()
        )
        outcome = "winner" if len(leaders) == 1 else "tie" if is_tie else "undecided"
    leader, name = (
        format_variant_name(best["variant"]),
        tables.meta.metric.replace("-", " ").replace("auc", "AUC"),
    )
    result = {
        "winner": f"{leader} wins",
        "tie": f"{format_list(list(map(format_variant_name, leaders)))} tie",
        "undecided": f"it is undecided: {leader} leads",
    }
    headline = (
        f"On {format_count(len(parts), 'data set')}, {result[outcome]} by {name}. "
        f"Its wins, ties and losses are {best['wins']}, {best['ties']} and {best['losses']}."
    )
    verdict = Verdict(outcome, leaders, meta.by, data_sets=tuple(parts), metric=tables.meta.metric)
    return Findings(headline, summary, notes=notes, verdict=verdict)


def create_held_out_suite_outline(findings: Findings, titles: Mapping[str, str]) -> list[Section]:
    assert findings.verdict is not None
    rows, names = [row for _, row in findings.summary.iterrows()], findings.verdict.data_sets
    cells = [[titles[name], *(_format_score(row, f"score_{name}") for row in rows)] for name in names]
    cells.append(["wins, ties, losses", *(f"{row['wins']}, {row['ties']}, {row['losses']}" for row in rows)])
    caption = (
        f"Mean {findings.verdict.metric.replace('-', ' ')} over the splits, and its 95% interval. "
        "A variant wins on a data set if it beats all others, and loses if the leader beats it."
    )
    header = ["data set", *map(format_variant_name, findings.summary["variant"])]
    links = Links({titles[name]: f"{name}/report.html" for name in names})
    return (
        [Section("", [TextTable(header, cells, (), caption, True)]), Section("The data sets", [links])]
        if rows
        else []
    )
