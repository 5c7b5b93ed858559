"""The step-size figure: passes to target against the step size, from tuning trials or fixed-step runs."""

import math
import textwrap
from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from gdbench.analysis.intervals import estimate_geometric_mean
from gdbench.analysis.summary import get_family_names
from gdbench.formatting import format_count, format_number
from gdbench.report.escaping import truncate_label
from gdbench.report.panels import FloatArray, PanelGrid, add_annotation, compute_positive_range, set_log_axis
from gdbench.report.plot_context import PlotContext
from gdbench.report.style import GRAY, LIGHT_GRAY, TEXT_COLOR, WARNING_COLOR, PlotStyle
from gdbench.storage.tables import Metadata

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_RELIABLE_SEED_COUNT = 4
TITLE_WIDTH, TITLE_LINE_WIDTH = 44, 22
PRUNED_RANGE_FACTOR = 8
"""Pruned step sizes are plotted down to this factor below the others."""


class PointStatus(IntEnum):
    """What is known about a step size, from the most informative to the least."""

    MEASURED = 0
    NOISY = 1
    """Better than the best step size, but on too few seeds to be reliable."""
    CENSORED = 2
    PRUNED = 3
    """Stopped too early to give a useful bound."""
    DIVERGED = 4


class SearchPoint(NamedTuple):
    status: PointStatus
    value: float
    step_size: float
    seed_count: int


class StepSizeSearch(NamedTuple):
    """The content of one panel. `points` are in ascending order of step size."""

    title: str
    style: PlotStyle
    selected_step_size: float | None
    y_label: str
    points: list[SearchPoint]


_LEGEND_ENTRIES = {
    PointStatus.MEASURED: ("measured", PlotStyle(GRAY, "o")),
    PointStatus.NOISY: ("on few seeds", PlotStyle(GRAY, "o", None, is_hollow=True)),
    PointStatus.CENSORED: ("stopped: needs more", PlotStyle(GRAY, "^", None, is_hollow=True)),
    PointStatus.PRUNED: ("pruned", PlotStyle(GRAY, "|", None)),
    PointStatus.DIVERGED: ("diverged", PlotStyle(WARNING_COLOR, "x", None)),
}


def plot_step_size_searches(context: PlotContext) -> PanelGrid | None:
    searches = _collect_searches(context)
    if not searches or not context.tables.meta.informative:
        return None
    statuses = {point.status for search in searches for point in search.points}
    legend = dict(_LEGEND_ENTRIES[status] for status in sorted(statuses))
    caption = "Lower is better: too small a step size converges slowly, and too large a one overshoots."
    if any(search.selected_step_size is not None for search in searches):
        legend = {"chosen": PlotStyle(GRAY, "*", None), **legend}
        caption += " Tuning runs its trials on separate seeds, and prunes those that fall behind."
    if PointStatus.DIVERGED in statuses:
        caption += " In the shaded region, training diverges."
    if any("after" in search.y_label for search in searches):
        caption += " Where no step size reached the target, a panel shows the final values."
    column_count = 3 if len(searches) in (3, 5, 6, 9) else 4
    title_line_count = max(len(textwrap.wrap(search.title, TITLE_LINE_WIDTH)) for search in searches)
    panels = PanelGrid(
        len(searches),
        column_count=column_count,
        height=2.4 if len(searches) <= column_count else 1.9,
        left_margin=0.85,
        top_margin=0.22 + 0.2 * title_line_count,
        caption=caption,
        legend=legend,
    )
    for axes, search in zip(panels.axes, searches, strict=True):
        _draw_search(axes, search)
    return panels


def _collect_searches(context: PlotContext) -> list[StepSizeSearch]:
    """Return one search per tuned variant, and one per group of variants that differ in a fixed step size."""
    tables, meta, searches = context.tables, context.tables.meta, []
    trials, runs = (table[table["status"] != "failed"] for table in (tables.trials, tables.runs))
    tuned = {name: rows for name, rows in trials.groupby("variant") if rows["step"].nunique() > 1}
    for name in filter(tuned.__contains__, context.variant_names):
        title = context.format_label(name, TITLE_WIDTH, with_status=False)
        step_size, rows = meta.tuning[name].step if name in meta.tuning else None, tuned[name]
        if (has_selected_options := rows["options"] == context.summary["options"][name]).any():
            rows = rows[has_selected_options]
        searches.append(
            StepSizeSearch(title, context.get_style(name), step_size, *_compute_points(rows, meta))
        )
    fixed = context.summary[~context.summary["variant"].isin(tuned)]
    for (family, size, *_), group in fixed.groupby(
        [get_family_names(fixed), "batch_size", "options", "warmup"]
    ):
        rows = runs[runs["variant"].isin(group["variant"])]
        if rows["step"].nunique() > 1:
            title = f"{family} full batch" if size == meta.data.rows else f"{family} batch {size}"
            title = truncate_label(title.replace("sgd full", "full"), TITLE_WIDTH)
            searches.append(StepSizeSearch(title, PlotStyle(TEXT_COLOR), None, *_compute_points(rows, meta)))
    return searches


def _compute_points(trials: pd.DataFrame, meta: Metadata) -> tuple[str, list[SearchPoint]]:
    """Return the y label and one point per step size, at its best horizon.

    If no step size reached the target, the values are the final ones of the longest trials, as in tuning.
    """
    trials_by_setting: dict[tuple[float, str], dict[int, Any]] = {}
    sorted_trials: list[Any] = list(trials.sort_values(["reached", "epochs"]).itertuples())
    for trial in sorted_trials:  # the last trial of a seed is the most informative
        trials_by_setting.setdefault((trial.step, f"{trial.horizon} {trial.options}"), {})[trial.seed] = trial
    groups = [list(by_seed.values()) for by_seed in trials_by_setting.values()]
    y_label = "passes to target"
    points = [_create_passes_point(group, meta) for group in groups]
    if measured := [point for point in points if point.status == PointStatus.MEASURED]:
        points = [_reclassify_point(point, measured) for point in points]
    else:
        max_passes = trials.loc[trials["status"] != "diverged", "epochs"].max()
        name = "gap" if meta.target_column == "gap" else meta.data.error_name
        y_label = f"{name} after {format_count(max_passes, 'pass')}" if max_passes > 0 else y_label
        points = [_create_final_value_point(group, max_passes, meta) for group in groups]
    best_points = {point.step_size: point for point in sorted(points, reverse=True)}
    return y_label, [best_points[step_size] for step_size in sorted(best_points)]


def _create_passes_point(trials: list[Any], meta: Metadata) -> SearchPoint:
    passes = []
    for trial in trials:
        # A trial that ended below the target unconfirmed crossed it in the second half of its passes.
        lower_bound = trial.epochs / 2 if getattr(trial, meta.target_column) <= meta.target else trial.epochs
        passes.append(trial.epochs_to_target if trial.reached else lower_bound)
    status = PointStatus.MEASURED if all(trial.reached for trial in trials) else PointStatus.CENSORED
    return _create_point(status, passes, trials)


def _create_final_value_point(trials: list[Any], max_passes: float, meta: Metadata) -> SearchPoint:
    values = [getattr(trial, meta.target_column) for trial in trials if trial.epochs > 0.9 * max_passes]
    return _create_point(PointStatus.MEASURED if values else PointStatus.PRUNED, values, trials)


def _create_point(status: PointStatus, values: list[float], trials: list[Any]) -> SearchPoint:
    if any(trial.status == "diverged" for trial in trials):
        status, values = PointStatus.DIVERGED, []
    mean = estimate_geometric_mean(values).value if values else math.inf
    return SearchPoint(status, mean, trials[0].step, len(trials))


def _reclassify_point(point: SearchPoint, measured: list[SearchPoint]) -> SearchPoint:
    """Return `point`, as NOISY or PRUNED if its value would mislead beside the `measured` points."""
    min_seed_count = min(max(other.seed_count for other in measured), MIN_RELIABLE_SEED_COUNT)
    best = min(other for other in measured if other.seed_count >= min_seed_count)
    if point.status == PointStatus.MEASURED and point.value < best.value:
        return point._replace(status=PointStatus.NOISY)
    # A lower bound is only informative if it exceeds the values between its step size and the best one.
    low, high = sorted([point.step_size, best.step_size])
    max_between = max(other.value for other in measured if low <= other.step_size <= high)
    if point.status == PointStatus.CENSORED and point.value <= 1.1 * max_between:
        return point._replace(status=PointStatus.PRUNED)
    return point


def _draw_search(axes: "Axes", search: StepSizeSearch) -> None:
    statuses, values, step_sizes, _ = np.array(search.points).T
    selected = search.selected_step_size
    has_value, is_diverged = statuses < PointStatus.PRUNED, statuses == PointStatus.DIVERGED
    y = np.where(has_value, values, _set_value_axis(axes, values[has_value]))
    is_visible = step_sizes >= min([*step_sizes[has_value], selected or step_sizes[0]]) / PRUNED_RANGE_FACTOR
    for status, (_, legend_style) in _LEGEND_ENTRIES.items():
        if (mask := is_visible & (statuses == status)).any():
            color = WARNING_COLOR if status == PointStatus.DIVERGED else search.style.color
            style = replace(legend_style, color=color, css_class=search.style.css_class)
            axes.plot(step_sizes[mask], y[mask], markersize=5, **style.marker_kwargs | style.line_kwargs)
    x_low = min(step_sizes[is_visible][0] / 1.1, (selected or step_sizes[-1]) / 2.5)
    set_log_axis(axes, "x", x_low, step_sizes[-1] * (1.6 if is_diverged[-1] else 1.1), max_ticks=4)
    if is_diverged[-1]:
        divergence_start = step_sizes[max(np.flatnonzero(~is_diverged), default=-1) + 1]
        axes.axvspan(divergence_start, axes.get_xlim()[1], color=WARNING_COLOR, alpha=0.1, linewidth=0)
    if selected is not None:
        position = selected, y[np.abs(np.log(step_sizes / selected)).argmin()]
        star = search.style.get_marker_kwargs(marker="*", markersize=13, markeredgecolor=TEXT_COLOR, mew=0.6)
        axes.plot(*position, **star)
        label = format_number(selected)
        add_annotation(axes, label, position, "data", (0, -9), ha="center", va="top", color=TEXT_COLOR)
    axes.set(title=textwrap.fill(search.title, TITLE_LINE_WIDTH), xlabel="step size", ylabel=search.y_label)


def _set_value_axis(axes: "Axes", values: FloatArray) -> float:
    """Set the y axis, with space below for a label. Return the y at which valueless points go."""
    low, high = compute_positive_range([values])
    high = max(high, 2 * low)
    top_row = float(high * (high / low) ** 0.22)
    set_log_axis(axes, "y", low / 1.1, high, max_ticks=4)
    ticks = list(axes.get_yticks()) if len(values) else []
    axes.set_yticks(ticks, [*map(format_number, ticks)])
    axes.set_ylim(low / (high / low) ** 0.25, top_row * (high / low) ** 0.1)
    axes.axhline(high * (high / low) ** 0.12, color=LIGHT_GRAY, linewidth=0.8)
    return top_row
