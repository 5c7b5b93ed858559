"""Format the results of a check as a terminal table, and as Markdown for a pull request."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from gdbench.analysis.intervals import CONFIDENCE_LEVEL
from gdbench.config import Thresholds
from gdbench.formatting import MISSING, format_duration, format_number
from gdbench.report.escaping import create_terminal_text, escape_control_characters
from gdbench.tracking.accuracy import METRIC_COLUMNS
from gdbench.tracking.verdicts import (
    EXIT_INCONCLUSIVE,
    EXIT_REGRESSION,
    Verdict,
    WorkloadResult,
    get_worst_verdict,
    is_within_tolerance,
)

STYLE_BY_EXIT_CODE = {0: "green", EXIT_REGRESSION: "bold red", EXIT_INCONCLUSIVE: "yellow"}
STATUS_BY_EXIT_CODE = {0: "passed", EXIT_REGRESSION: "failed", EXIT_INCONCLUSIVE: "inconclusive"}


def format_headline(title: str, results: Sequence[WorkloadResult]) -> str:
    """Return `title` with the overall status and the number of workloads per verdict."""
    counts = Counter(result.verdict for result in results)
    details = ", ".join(f"{counts[verdict]} {verdict}" for verdict in reversed(Verdict) if counts[verdict])
    status = STATUS_BY_EXIT_CODE[get_worst_verdict(counts).exit_code]
    return f"{title}: {status} ({details or 'nothing to compare'})."


def print_results(results: Sequence[WorkloadResult], thresholds: Thresholds, console: Console) -> None:
    columns = _build_columns(results, thresholds)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=0)
    for header in columns:
        is_text = header in ("workload", "verdict")
        table.add_column(header, justify="left" if is_text else "right", overflow="fold")
    for result, *cells in zip(results, *columns.values(), strict=True):
        style = STYLE_BY_EXIT_CODE[result.verdict.exit_code] if result.verdict else ""
        table.add_row(
            *(create_terminal_text(cell, style if cell is result.verdict else "") for cell in cells)
        )
    console.print(table)
    for note, names in _group_by_note(results).items():
        console.print(create_terminal_text(f"{', '.join(names)}: {note}"), soft_wrap=True)
    if legend := _format_legend(results):
        console.print(create_terminal_text(legend, "dim"))


def format_markdown(title: str, results: Sequence[WorkloadResult], thresholds: Thresholds) -> str:
    columns = _build_columns(results, thresholds)
    columns["workload"] = [_format_code(name).replace("|", r"\|") for name in columns["workload"]]
    rows = [list(columns), ["---"] * len(columns), *zip(*columns.values(), strict=True)]
    notes = _group_by_note(results).items()
    paragraphs = [
        f"### {format_headline(_format_code(title), results)}",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "\n".join(f"- {', '.join(map(_format_code, names))}: {_format_code(note)}" for note, names in notes),
        _format_legend(results),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _build_columns(results: Sequence[WorkloadResult], thresholds: Thresholds) -> dict[str, list[str]]:
    """Return the cells by column header, omitting the columns without any measurement."""
    ratios = [result.ratio for result in results]
    columns = {
        "workload": [result.workload for result in results],
        "verdict": [result.verdict or MISSING for result in results],
        "time": [format_duration(result.seconds or math.nan) for result in results],
        "ratio": [f"{ratio.value:.3f}" if ratio else MISSING for ratio in ratios],
        "interval": [f"{ratio.low:.3f}–{ratio.high:.3f}" if ratio else MISSING for ratio in ratios],
    }
    for metric, header in METRIC_COLUMNS.items():
        columns[header] = [_format_metric(result, metric, thresholds) for result in results]
    for field, header in (("step", "step"), ("tuned_step", "tuned step")):
        step_sizes = [getattr(result.after, field, None) for result in results]
        columns[header] = [MISSING if size is None else format_number(size) for size in step_sizes]
    return {name: cells for name, cells in columns.items() if name == "workload" or set(cells) != {MISSING}}


def _format_metric(result: WorkloadResult, metric: str, thresholds: Thresholds) -> str:
    """Return the value of `metric`, followed by its change if that exceeds the tolerance."""
    if result.after is None:
        return MISSING
    old, new = getattr(result.before or result.after, metric), getattr(result.after, metric)
    infinity = "never" if metric == "updates_to_target" else "diverged"
    old_text, new_text = (format_number(value) if math.isfinite(value) else infinity for value in (old, new))
    if is_within_tolerance(old, new, thresholds):
        return new_text
    if old == 0 or math.isinf(old + new):
        return f"{new_text} (was {old_text})"
    percent = 100 * (new / old - 1)
    return f"{new_text} ({percent:{'+.2g' if abs(percent) < 10 else '+,.0f'}}%)"


def _group_by_note(results: Sequence[WorkloadResult]) -> dict[str, list[str]]:
    names_by_note = defaultdict(list)
    for result in results:
        if result.note:
            names_by_note[result.note].append(result.workload)
    return names_by_note


def _format_legend(results: Sequence[WorkloadResult]) -> str:
    sentences = []
    if any(result.ratio for result in results):
        sentences.append(f"A ratio above 1 is slower. Intervals are simultaneous, at {CONFIDENCE_LEVEL:.0%}.")
    if any(result.before for result in results):
        sentences.append("Parentheses show changes in final cost, test error and updates to target.")
    if any(result.after and result.after.tuned_step for result in results):
        sentences.append("Metrics are measured at `step`. The tuned step size and its cost are also checked.")
    return " ".join(sentences)


def _format_code(text: str) -> str:
    """Return `text` as a code span, in which GitHub interprets no HTML, links, mentions or formulas."""
    text = escape_control_characters(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
