"""A comparison's figures: convergence, test error, and the cost to target by variant and by batch size."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from gdbench.analysis.summary import BatchSweep, CostSummaries, CostToTargetSummary, get_family_names
from gdbench.analysis.time_to_target import METRIC_TRACE_COLUMNS
from gdbench.config.study import CostMetric
from gdbench.report.comparison.tables import METRIC_NAMES, format_mean_cost
from gdbench.report.escaping import truncate_label
from gdbench.report.findings import get_reference_name, get_target_name
from gdbench.report.panels import (
    AXIS_LABELS,
    FloatArray,
    PanelGrid,
    add_annotation,
    compute_positive_range,
    set_log_axis,
)
from gdbench.report.plot_context import PlotContext
from gdbench.report.style import GRAY, GRID_COLOR, LIGHT_GRAY, TEXT_COLOR, PlotStyle
from gdbench.storage.tables import PLOTTED_SEED_COUNT, Metadata

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CURVE_POINTS = 150
MAX_BANDS_PER_PANEL = 6
"""More bands would hide each other."""
MAX_RELATIVE_VALUE = 10.0
"""The y axis of the convergence figure ends at this multiple of the initial value."""
MAX_SEED_MARKERS = 20
VARIANT_ROW_HEIGHT = 0.48
_DASHED_STYLE = PlotStyle(GRAY, dashes=(4, 2))
_LINEAR_SCALING_STYLE = PlotStyle(LIGHT_GRAY, dashes=(1, 1.5))


class Band(NamedTuple):
    """The median and the 5% and 95% quantiles of a trace over seeds."""

    x: FloatArray
    median: FloatArray
    low: FloatArray
    high: FloatArray


def compute_band(traces: Sequence[Sequence[FloatArray]], floor: float, ceiling: float) -> Band:
    """Return the band of the first seeds' (x, y) traces, at the checkpoints of the run of median length.

    y is clipped to [floor, ceiling], so that a diverged seed widens the band instead of disappearing.
    """
    traces = traces[:PLOTTED_SEED_COUNT]
    grid = sorted((x for x, _ in traces), key=lambda x: x[-1])[len(traces) // 2]
    grid = grid[grid > 0]
    if len(grid) > MAX_CURVE_POINTS:
        grid = grid[np.unique(np.geomspace(1, len(grid), MAX_CURVE_POINTS).round().astype(int) - 1)]
    values = np.exp([np.interp(grid, x, np.log(y.clip(floor, ceiling))) for x, y in traces])
    low, high = np.quantile(values, [0.05, 0.95], axis=0, method="inverted_cdf")
    return Band(grid, np.median(values, axis=0), low, high)


def plot_convergence(context: PlotContext, effective_target: float) -> PanelGrid | None:
    """Plot the target column against each cost metric, and many variants again in groups."""
    meta, column = context.tables.meta, context.tables.meta.target_column
    initial, floor = _get_initial_value(context, column), _compute_axis_floor(meta)
    bands = {metric: _compute_bands(context, metric, column, floor, 1e3 * initial) for metric in METRIC_NAMES}
    if not bands["updates"] or not meta.informative:
        return None
    views = [(f"By {name}", metric, context.variant_names) for metric, name in METRIC_NAMES.items()]
    caption = "The sooner a curve falls below the target, the better. Both axes are logarithmic."
    caption += _describe_bands(context)
    if len(context.variant_names) > MAX_BANDS_PER_PANEL:
        views += [(title, meta.by, names) for title, names in _group_variants(context.summary)]
        caption += " The later panels repeat the curves in groups, with the leader in gray."
    quantiles = [values for band in bands["updates"].values() for values in (band.low, band.high)]
    lowest, highest = compute_positive_range([[meta.target, initial], *quantiles])
    levels = {"the target": (meta.target, _DASHED_STYLE)}
    if effective_target != meta.target:
        levels["the looser target that was judged"] = effective_target, PlotStyle(GRAY, dashes=(6, 2, 1, 2))
    if lowest <= 1.001 * floor:
        floor_label = "within rounding of zero" if column == "gap" and not meta.hidden else "this or lower"
        levels[floor_label] = floor, PlotStyle(GRAY, dashes=(1, 2))
    legend = _create_curve_legend(context) | {label: style for label, (_, style) in levels.items()}
    panels = PanelGrid(len(views), height=3.1, caption=caption, legend=legend)
    y_label = f"gap to the {get_reference_name(meta)}" if column == "gap" else get_target_name(meta)
    for axes, (title, metric, names) in zip(panels.axes, views, strict=True):
        _draw_bands(context, axes, bands[metric], names)
        for level, style in levels.values():
            axes.axhline(level, linewidth=1, zorder=1.8, **style.line_kwargs)
        x_range = _compute_x_range(bands[metric].values(), initial)
        set_log_axis(axes, "x", *x_range, max_ticks=4, is_duration=metric == "seconds")
        set_log_axis(axes, "y", lowest, min(highest, MAX_RELATIVE_VALUE * initial), max_ticks=6)
        axes.set(title=title, xlabel=AXIS_LABELS[METRIC_TRACE_COLUMNS[metric]], ylabel=y_label)
    return panels


def _compute_axis_floor(meta: Metadata) -> float:
    """Return the lower limit of the log axis. The gap of a network, or an error, can be zero or less."""
    if meta.hidden or meta.target_column != "gap" or meta.optimum is None:
        return (meta.target or 0.01) / 10
    cost_range = meta.start_cost - meta.optimum.train_cost
    rounding = (
        float(np.finfo(meta.data.precision).eps) * meta.start_cost / cost_range if cost_range > 0 else 1
    )
    return min(max(rounding, 1e-14), meta.gap / 10)


def plot_test_error(context: PlotContext) -> PanelGrid | None:
    """Plot the test error against the ranking metric, for the complete run and zoomed in on its end."""
    meta, initial = context.tables.meta, _get_initial_value(context, "test_error")
    bands = _compute_bands(context, meta.by, "test_error", 1e-9 * initial, 100 * initial)
    if not bands:
        return None
    medians = [band.median for band in bands.values()]
    lowest, best = min(median.min() for median in medians), min(median[-1] for median in medians)
    if meta.optimum is not None:
        lowest, best = min(lowest, meta.optimum.test_error), max(best, meta.optimum.test_error)
    highest = max(initial, best, min(2 * initial, max(median.max() for median in medians)))
    final_errors = [median[-1] for median in medians if median[-1] < best + 0.25 * (highest - lowest)]
    zoom_top = max([best, *final_errors]) + 0.05 * (highest - lowest)
    padding = 0.04 * (highest - lowest) or 0.04 * initial
    x_start, x_end = _compute_x_range(bands.values(), initial)
    x_in_zoom = [band.x[band.median <= zoom_top] for band in bands.values()]
    zoom_start = compute_positive_range([*x_in_zoom, x_end / 3])[0] / 1.5
    views = {
        "The whole run": (x_start, (lowest - padding, highest + padding)),
        "Zoom on the end": (zoom_start, (lowest - padding / 2, zoom_top + padding / 10)),
    }
    caption = "The test rows are not used for training, tuning or stopping." + _describe_bands(context)
    legend = {} if meta.optimum is None else {f"at the {get_reference_name(meta)}": _DASHED_STYLE}
    panels = PanelGrid(2, caption=caption, legend=_create_curve_legend(context) | legend)
    x_label = AXIS_LABELS[METRIC_TRACE_COLUMNS[meta.by]]
    for axes, (title, (view_start, y_limits)) in zip(panels.axes, views.items(), strict=True):
        _draw_bands(context, axes, bands, context.variant_names, is_shaded=axes is panels.axes[0])
        if meta.optimum is not None:
            axes.axhline(meta.optimum.test_error, linewidth=1, zorder=1.8, **_DASHED_STYLE.line_kwargs)
        set_log_axis(axes, "x", view_start, x_end, is_duration=meta.by == "seconds")
        axes.locator_params(axis="y", nbins=5)
        axes.set(title=title, xlabel=x_label, ylabel=f"test {meta.data.error_name}", ylim=y_limits)
    return panels


def _get_initial_value(context: PlotContext, column: str) -> float:
    initial = [values[0] for name in context.variant_names for (values,) in context.get_traces(name, column)]
    return compute_positive_range([initial])[1]


def _compute_bands(
    context: PlotContext, metric: CostMetric, column: str, floor: float, ceiling: float
) -> dict[str, Band]:
    traces = {
        name: context.get_traces(name, METRIC_TRACE_COLUMNS[metric], column) for name in context.variant_names
    }
    bands = {name: compute_band(seeds, floor, ceiling) for name, seeds in traces.items() if seeds}
    return {name: band for name, band in bands.items() if len(band.x)}


def _compute_x_range(bands: Iterable[Band], initial: float) -> tuple[float, float]:
    """Return a range that skips the decades in which all curves stay near `initial`, but has their ends."""
    visible = []
    for band in bands:
        changed = np.flatnonzero(np.abs(band.median / initial - 1) > 0.1)
        visible.append(band.x[max(changed[0] - 1, 0) :] if len(changed) else band.x[-1:] * [0.01, 1])
    return compute_positive_range(visible)


def _group_variants(summary: pd.DataFrame) -> list[tuple[str, list[str]]]:
    """Return each extra panel's title and variants: by family if every family fits a panel, else by rank."""
    by_family = summary.groupby(get_family_names(summary).fillna("solvers"), sort=False)
    if by_family.size().between(2, MAX_BANDS_PER_PANEL).all():
        return [(truncate_label(str(family), 30), list(rows.index)) for family, rows in by_family]
    groups = np.array_split(np.arange(len(summary)), 3 * math.ceil(len(summary) / 3 / MAX_BANDS_PER_PANEL))
    return [(f"Ranks {ranks[0] + 1}–{ranks[-1] + 1}", list(summary.index[ranks])) for ranks in groups]


def _draw_bands(
    context: PlotContext,
    axes: "Axes",
    bands: Mapping[str, Band],
    names: Sequence[str],
    is_shaded: bool = True,
) -> None:
    leader = context.summary.index[0]
    if leader not in names and leader in bands:
        style = PlotStyle(LIGHT_GRAY, css_class=context.get_style(leader).css_class)
        axes.plot(bands[leader].x, bands[leader].median, **style.line_kwargs, linewidth=1.2)
    for name in filter(bands.__contains__, names):
        band, style = bands[name], context.get_style(name)
        if is_shaded and len(names) <= MAX_BANDS_PER_PANEL:
            axes.fill_between(band.x, band.low, band.high, alpha=0.16, **style.fill_kwargs)
        axes.plot(
            band.x, band.median, markevery=[-1], linewidth=1.7, **style.marker_kwargs | style.line_kwargs
        )
        if context.summary["diverged"][name]:  # its curve may lie entirely above the axes
            cross = style.get_marker_kwargs(marker="x", markersize=8, markeredgewidth=2)
            axes.plot(band.x[band.high.argmax()], 0.97, transform=axes.get_xaxis_transform(), **cross)


def _create_curve_legend(context: PlotContext) -> dict[str, PlotStyle]:
    symbols = {"a run diverges": PlotStyle(GRAY, "x", None)} if context.summary["diverged"].any() else {}
    return context.create_legend() | symbols


def _describe_bands(context: PlotContext) -> str:
    if context.summary["seeds"].max() < 2:
        return ""
    return (
        f" A line is the median over seeds, up to the first {PLOTTED_SEED_COUNT}, and a marker ends the run."
        " A band covers at least 90% of those seeds."
    )


def plot_costs(context: PlotContext, costs: CostSummaries) -> PanelGrid | None:
    """Plot each variant's cost to target, with one panel per metric."""
    names = list(context.summary.index)
    plotted = [costs[metric][name] for metric in METRIC_NAMES for name in names]
    if not any(cost.reached_costs for cost in plotted) or not context.tables.meta.informative:
        return None
    legend = {"mean and 95% interval": PlotStyle(GRAY, "o"), "single seeds": PlotStyle(GRAY, "|", None)}
    if any(cost.is_censored for cost in plotted):
        legend["stopped: needs more"] = PlotStyle(GRAY, ">", None, is_hollow=True)
    caption = (
        "Further left is better. Each interval is for one variant alone. The verdict uses ratios paired "
        "by seed, so it may separate two variants whose intervals overlap."
    )
    height = VARIANT_ROW_HEIGHT * len(names) + 0.1
    panels = PanelGrid(3, height=height, left_margin=0.3, caption=caption, legend=legend)
    for axes, (metric, metric_name) in zip(panels.axes, METRIC_NAMES.items(), strict=True):
        for y, row in enumerate(context.summary.itertuples()):
            _draw_cost_row(context, axes, y, costs[metric][names[y]], format_mean_cost(row, costs, metric))
        low, high = _compute_cost_range([costs[metric][name] for name in names])
        set_log_axis(axes, "x", low / 1.1, high * 1.1, max_ticks=4, is_duration=metric == "seconds")
        axes.set(
            title=f"{metric_name.capitalize()} to target", xlabel=AXIS_LABELS[METRIC_TRACE_COLUMNS[metric]]
        )
        axes.set(ylim=(len(names) - 0.6, -0.7), yticks=[])
        separators = np.arange(1, len(names)) - 0.62
        axes.hlines(separators, 0, 1, transform=axes.get_yaxis_transform(), color=GRID_COLOR, linewidth=0.8)
        axes.spines["left"].set_visible(False)
    return panels


def _draw_cost_row(context: PlotContext, axes: "Axes", y: int, cost: CostToTargetSummary, text: str) -> None:
    name = context.summary.index[y]
    style, seed_costs = context.get_style(name), cost.reached_costs
    if len(seed_costs) > MAX_SEED_MARKERS:
        seed_costs = list(np.quantile(seed_costs, np.linspace(0, 1, MAX_SEED_MARKERS), method="nearest"))
    tick_kwargs = style.get_marker_kwargs(marker="|", markersize=4, markeredgewidth=0.8)
    axes.plot(seed_costs, np.full(len(seed_costs), y + 0.22), **tick_kwargs)
    if cost.is_censored:
        axes.plot(cost.mean.value, y, **style.get_marker_kwargs(marker=">", markerfacecolor="white"))
    else:
        interval = [cost.mean.low, cost.mean.value, cost.mean.high]
        axes.plot(interval, [y] * 3, markevery=[1], **style.get_marker_kwargs(linestyle="solid"))
    coordinates, text_kwargs = ("axes fraction", "data"), {"color": TEXT_COLOR, "gid": style.css_class}
    label = context.format_label(name, 34, with_status=False)
    add_annotation(axes, label, (0, y), coordinates, (0, 7), **text_kwargs)
    add_annotation(axes, text, (1, y), coordinates, (0, 7), ha="right", **text_kwargs)


def _compute_cost_range(costs: Sequence[CostToTargetSummary]) -> tuple[float, float]:
    """Return the range of `costs`, extended by at most a decade for intervals, which can be very wide."""
    low, high = compute_positive_range([[cost.mean.value, *cost.reached_costs] for cost in costs])
    intervals = [[cost.mean.low, cost.mean.high] for cost in costs if not cost.is_censored]
    outer_low, outer_high = compute_positive_range([[low, high], *intervals])
    return max(outer_low, low / 10), min(outer_high, high * 10)


def plot_batch_sweeps(
    context: PlotContext, sweeps: Sequence[BatchSweep], costs: CostSummaries
) -> PanelGrid | None:
    """Plot the updates and the seconds to target against the batch size, with one line per sweep."""
    families = [sweep.rows[sweep.rows["variant"].isin(context.variant_names)] for sweep in sweeps]
    families = [rows[rows["standing"] != "broken"] for rows in families if (rows["reached"] == 1).sum() > 1]
    if not families:
        return None
    all_rows = pd.concat(families)
    legend = context.create_legend(name for name in context.variant_names if name in set(all_rows["variant"]))
    legend["twice the batch, half the updates"] = _LINEAR_SCALING_STYLE
    if all_rows["lag_at_least"].any():
        legend["stopped: needs more"] = PlotStyle(GRAY, "^", None, is_hollow=True)
    caption = (
        "A larger batch has less gradient noise and so needs fewer updates, up to a critical size, but "
        "each update costs more. A line joins variants that differ only in their batch size."
    )
    panels = PanelGrid(2, left_margin=1.0, caption=caption, legend=legend)
    sizes = np.unique(all_rows["batch_size"].to_numpy(float))
    anchor = families[0][families[0]["reached"] == 1].iloc[0]
    linear_scaling = anchor["updates_to_target"] * anchor["batch_size"] / sizes
    panels.axes[0].plot(sizes, linear_scaling, **_LINEAR_SCALING_STYLE.line_kwargs)
    metrics: tuple[CostMetric, ...] = "updates", "seconds"
    for axes, metric in zip(panels.axes, metrics, strict=True):
        for rows in families:
            _draw_batch_sweep(context, axes, rows, costs[metric])
        low, high = _compute_cost_range([costs[metric][name] for name in all_rows["variant"]])
        set_log_axis(axes, "y", low / 1.2, high * 1.2, is_duration=metric == "seconds")
        set_log_axis(axes, "x", sizes[0], sizes[-1])
        if np.diff(np.log(sizes)).min() > np.log(sizes[-1] / sizes[0]) / 7:
            axes.set_xticks(sizes, [f"{size:,.0f}" for size in sizes])
        metric_name = METRIC_NAMES[metric]
        axes.set(title=f"{metric_name.capitalize()} to target", xlabel="batch size", ylabel=metric_name)
    return panels


def _draw_batch_sweep(
    context: PlotContext, axes: "Axes", rows: pd.DataFrame, costs: Mapping[str, CostToTargetSummary]
) -> None:
    sizes = dict(zip(rows["variant"], rows["batch_size"], strict=True))
    uncensored = [name for name in sizes if not costs[name].is_censored]
    x, y = [sizes[name] for name in uncensored], [costs[name].mean.value for name in uncensored]
    axes.plot(
        x, y, linewidth=1.1, **PlotStyle(GRAY, dashes=context.get_style(uncensored[0]).dashes).line_kwargs
    )
    for name, size in sizes.items():
        mean, style = costs[name].mean, context.get_style(name)
        if name in uncensored:
            interval = [mean.low, mean.value, mean.high]
            axes.plot([size] * 3, interval, markevery=[1], ms=8, **style.get_marker_kwargs(linestyle="solid"))
        else:
            axes.plot(size, mean.value, ms=8, **style.get_marker_kwargs(marker="^", markerfacecolor="white"))
