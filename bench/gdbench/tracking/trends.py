"""Group the history into series by commit, detect their change points, and plot them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise, product
from statistics import median, median_high, median_low

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from gdbench.config import Thresholds
from gdbench.formatting import format_duration
from gdbench.report.escaping import truncate_label
from gdbench.report.panels import PanelGrid
from gdbench.report.rendering import render_figure
from gdbench.report.style import GRAY, RULE_COLORS, PlotStyle, use_theme
from gdbench.tracking.storage import HistoryEntry, Machine

METRIC_LABELS = {"seconds": "time", "train_cost": "final cost", "test_error": "test error"}
MIN_WINDOW_BEFORE, MAX_WINDOW_BEFORE, WINDOW_AFTER = 2, 7, 3
"""The numbers of commits that determine the levels before and after a change point."""
MIN_COMMITS = MIN_WINDOW_BEFORE + WINDOW_AFTER
NOISE_FACTOR = 3
WORKLOADS_PER_PAGE, MAX_TICKS, MAX_LEGEND_ENTRIES = 8, 3, 8


@dataclass(frozen=True)
class Trend:
    """One metric of one workload by commit, on one machine at one thread count."""

    workload: str
    metric: str
    machine: str
    commits: list[str]
    values: list[float]
    change_points: list[tuple[int, float, float]]


def detect_change_points(values: Sequence[float], min_change: float) -> list[tuple[int, float, float]]:
    """Return the index, the previous level and the new level of each persistent shift in `values`.

    The relative change must exceed `min_change`, and `NOISE_FACTOR` times the median one between neighbors.
    """
    if len(values) < MIN_COMMITS:
        return []
    noise = median(abs(_compute_relative_change(old, new)) for old, new in pairwise(values))
    threshold = max(min_change, NOISE_FACTOR * noise)
    change_points, segment_start = [], 0
    for index in range(MIN_WINDOW_BEFORE, len(values) - WINDOW_AFTER + 1):
        if index - segment_start < MIN_WINDOW_BEFORE:
            continue
        before = values[max(segment_start, index - MAX_WINDOW_BEFORE) : index]
        after = values[index : index + WINDOW_AFTER]
        # Test against both middle values, so that a single outlier cannot determine the level.
        levels = (median_low(before), median_high(before))
        changes = [_compute_relative_change(level, value) for level in levels for value in after]
        if min(changes) > threshold or max(changes) < -threshold:
            change_points.append((index, median(before), median(after)))
            segment_start = index
    return change_points


def _compute_relative_change(old: float, new: float) -> float:
    return (new - old) / (min(abs(old), abs(new)) or max(abs(old), abs(new)) or 1)


def list_commit_labels(entries: Sequence[HistoryEntry]) -> list[str]:
    """Return the distinct commit labels in order of commit time."""
    ordered = sorted(entries, key=lambda entry: (entry.committed, entry.dirty, entry.recorded))
    return list(dict.fromkeys(map(_format_commit, ordered)))


def _format_commit(entry: HistoryEntry) -> str:
    return f"{entry.commit[:8]}+" if entry.dirty else entry.commit[:8]


def compute_trends(entries: Sequence[HistoryEntry]) -> list[Trend]:
    """Return the trends of `entries`. Several recordings of one commit are reduced to their median."""
    all_commits, thresholds = list_commit_labels(entries), Thresholds()
    groups: dict[tuple[str, str, Machine, int | None], dict[str, list[float]]] = defaultdict(dict)
    for entry in entries:
        prefix = "" if entry.suite in ("kernels", "pytest-benchmark") else f"{entry.suite}: "
        for metric in METRIC_LABELS:
            if (value := getattr(entry, metric)) is not None and math.isfinite(value):
                values_by_commit = groups[prefix + entry.workload, metric, entry.machine, entry.threads]
                values_by_commit.setdefault(_format_commit(entry), []).append(value)
    trends = []
    for (workload, metric, machine, thread_count), values_by_commit in groups.items():
        commits = [commit for commit in all_commits if commit in values_by_commit]
        values = [median(values_by_commit[commit]) for commit in commits]
        min_change = thresholds.slowdown if metric == "seconds" else thresholds.tolerance
        threads_label = f"{thread_count} threads" if thread_count and thread_count > 1 else ""
        label = f"{machine.name} ({', '.join(filter(None, [machine.cpu, machine.system, threads_label]))})"
        trends.append(
            Trend(workload, metric, label, commits, values, detect_change_points(values, min_change))
        )
    return trends


def describe_change_points(trends: Sequence[Trend]) -> list[str]:
    """Return a sentence for each change point, or one that says why there is none."""
    if all(len(trend.commits) < MIN_COMMITS for trend in trends):
        return [f"Change point detection requires {MIN_COMMITS} commits on one machine."]
    sentences = []
    for trend in trends:
        format_value = format_duration if trend.metric == "seconds" else "{:.6g}".format
        for index, before, after in trend.change_points:
            sentences.append(
                f"{trend.workload}: {METRIC_LABELS[trend.metric]} changed from {format_value(before)} "
                f"to {format_value(after)} at {trend.commits[index]} on {trend.machine}."
            )
    return sentences or ["No change points."]


def render_pages(trends: Sequence[Trend], commits: Sequence[str]) -> Iterator[dict[str, bytes]]:
    """Yield the image files of each page, by file extension."""
    workloads = list(dict.fromkeys(trend.workload for trend in trends))
    for start_index in range(0, len(workloads), WORKLOADS_PER_PAGE):
        page_workloads = workloads[start_index : start_index + WORKLOADS_PER_PAGE]
        page_trends = [trend for trend in trends if trend.workload in page_workloads]
        with use_theme():
            files = render_figure(plot_trends(page_trends, commits)).files
        yield files


def plot_trends(trends: Sequence[Trend], commits: Sequence[str]) -> PanelGrid:
    """Return a grid with a row per workload, a column per metric and a line per machine."""
    workloads = list(dict.fromkeys(trend.workload for trend in trends))
    machines = dict.fromkeys(trend.machine for trend in trends)
    style_cycle = cycle(PlotStyle(color, marker) for marker, color in product("os^D", RULE_COLORS["sgd"]))
    styles = dict(zip(machines, style_cycle, strict=False))
    commit_indices = {commit: index for index, commit in enumerate(commits)}
    legend = {truncate_label(name, 110): styles[name] for name in list(styles)[-MAX_LEGEND_ENTRIES:]}
    legend["change point"] = PlotStyle(GRAY, "o", (1, 1.65), is_hollow=True)
    column_count = len(METRIC_LABELS)
    panels = PanelGrid(
        len(workloads) * column_count, column_count=column_count, height=1.5, left_margin=1.1, legend=legend
    )
    for index, workload in enumerate(workloads):
        row = panels.axes[index * column_count :][:column_count]
        row[0].set_title(truncate_label(workload, 110), fontweight="bold")
        for metric, axes in zip(METRIC_LABELS, row, strict=True):
            panel_trends = [trend for trend in trends if (trend.workload, trend.metric) == (workload, metric)]
            for trend in panel_trends:
                x = [commit_indices[commit] for commit in trend.commits]
                _plot_trend(axes, trend, x, styles[trend.machine])
            _configure_axes(
                axes, metric, [value for trend in panel_trends for value in trend.values], commits
            )
    return panels


def _plot_trend(axes: Axes, trend: Trend, x: list[int], style: PlotStyle) -> None:
    axes.plot(x, trend.values, marker=style.marker, color=style.color, markersize=4, linewidth=1.4)
    for index, _, _ in trend.change_points:
        axes.axvline(x[index], color=style.color, linestyle=":", linewidth=1.4)
        axes.plot(x[index], trend.values[index], "o", color=style.color, markersize=11, fillstyle="none")


def _configure_axes(axes: Axes, metric: str, values: list[float], commits: Sequence[str]) -> None:
    ticks = range(len(commits) - 1, -1, -math.ceil(len(commits) / MAX_TICKS))
    axes.set_xticks(ticks, [commits[tick] for tick in ticks], fontsize=9)
    axes.set(xlim=(-0.5, len(commits) - 0.5), ylabel=METRIC_LABELS[metric])
    if not values:
        axes.set_yticks([])
        return
    # Without a minimum margin, rounding errors and noise would fill the panel.
    min_margin = max(values) * (0.1 if metric == "seconds" else 0.002)
    margin = max(0.1 * (max(values) - min(values)), min_margin) or 0.01
    axes.set_ylim(max(min(values) - margin, 0), max(values) + margin)
    axes.locator_params(axis="y", nbins=4)
    if metric == "seconds":
        axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: format_duration(seconds)))
