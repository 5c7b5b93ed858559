"""The figures of the classic experiment."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gdbench.experiments.classic.findings import TUNED_PART, find_turning_points
from gdbench.experiments.study_type import count_rows_read
from gdbench.formatting import format_count, format_duration, format_number, format_variant_name
from gdbench.report.escaping import truncate_label
from gdbench.report.panels import (
    AXIS_LABELS,
    FloatArray,
    PanelGrid,
    add_annotation,
    compute_positive_range,
    set_log_axis,
)
from gdbench.report.plot_context import PlotContext
from gdbench.report.style import GRAY, TEXT_COLOR, PlotStyle

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CLIP_FACTOR = 1e6
"""A curve is clipped at this multiple of its initial value, which is far outside the axis limits."""
ZOOM_UPDATES = 16
"""Small enough that the cost's trend within the window does not hide its noise."""
MAX_ZOOM_PANELS = 4
FLAT_COST_FRACTION = 0.9
"""A stochastic curve that ends above this fraction of its initial cost gets an explanatory annotation."""
RECIPE_STYLE = PlotStyle(GRAY, dashes=(3, 1.5))


class Curve(NamedTuple):
    x: FloatArray
    y: FloatArray


def draw_normalized_runs(context: PlotContext) -> PanelGrid | None:
    """Return the traditional figure: test cost against the fraction of each run, and a zoom on each run."""
    curves = _get_curves(context, "update")
    if not curves:
        return None
    rows_read = count_rows_read(context.tables, context.summary)
    legend = {
        f"{context.format_label(name, 24)}: {format_count(curve.x[-1], 'update')}, "
        f"{format_count(rows_read.get(name, 0), 'row')} read": context.get_style(name)
        for name, curve in curves.items()
    }
    caption = (
        "The traditional figure: the test cost after every update, with runs of very different lengths "
        f"normalized to the same width. Each zoom shows the {ZOOM_UPDATES} updates of a run in which its "
        "cost changes direction most often, and the bars show the cost change of each update. Black "
        "marks an update that increased the cost, as a small batch's gradient is noisy. A smooth increase "
        "late in a run is overfitting: the training cost decreases while the test cost increases."
    )
    panels = PanelGrid(3, height=3.9, legend=legend, caption=caption)
    main_axes = panels.axes[0]
    _draw_curves(context, main_axes, {name: Curve(x / max(x[-1], 1), y) for name, (x, y) in curves.items()})
    main_axes.set(xlim=(-0.02, 1), ylim=(0, 1.06 * _compute_y_limit(curves)), title="Complete runs")
    main_axes.set(xlabel="fraction of the run's updates", ylabel="test cost")
    if "stochastic" in curves and (costs := curves["stochastic"].y)[-1] > FLAT_COST_FRACTION * costs[0]:
        text = f"only {format_count(rows_read.get('stochastic', 0), 'row')} read"
        add_annotation(main_axes, text, (1, costs[-1]), "data", (-2, -15), ha="right", color=TEXT_COLOR)
    names = list(curves)[:MAX_ZOOM_PANELS]
    zoom_column, delta_column = (panels.split_panel(index, len(names), spacing=0.58) for index in (1, 2))
    for name, zoom_axes, delta_axes in zip(names, zoom_column, delta_column, strict=True):
        updates, costs = (values[find_noisiest_window(curves[name].y)] for values in curves[name])
        _draw_zoom(zoom_axes, updates, costs, context.get_style(name))
        _draw_cost_deltas(delta_axes, updates, costs, context.get_style(name))
        zoom_axes.set_title(f"Zoom on {context.format_label(name, 16)}")
        delta_axes.set_title(f"Changes in {context.format_label(name, 16)}")
    zoom_column[-1].set_xlabel("update")
    delta_column[-1].set_xlabel("update")
    zoom_column[len(names) // 2].set_ylabel("test cost")
    delta_column[len(names) // 2].set_ylabel("change in test cost (black: increase)")
    return panels


def find_noisiest_window(costs: FloatArray) -> slice:
    """Return the first window of `ZOOM_UPDATES` updates that has the most turning points."""
    if len(costs) <= ZOOM_UPDATES:
        return slice(None)
    is_turn = np.bincount(find_turning_points(costs), minlength=len(costs))
    start = int(np.convolve(is_turn[1:-1], np.ones(ZOOM_UPDATES - 1), "valid").argmax())
    return slice(start, start + ZOOM_UPDATES + 1)


def _draw_zoom(axes: "Axes", updates: FloatArray, costs: FloatArray, style: PlotStyle) -> None:
    axes.plot(updates, costs, color=style.color, gid=style.css_class, marker="o", markersize=3, linewidth=1.6)
    for index in np.flatnonzero(np.diff(costs) > 0):
        segment = slice(index, index + 2)
        axes.plot(updates[segment], costs[segment], color=TEXT_COLOR, gid=style.css_class, linewidth=2.4)
    _set_sparse_ticks(axes)


def _draw_cost_deltas(axes: "Axes", updates: FloatArray, costs: FloatArray, style: PlotStyle) -> None:
    deltas = np.diff(costs)
    colors = [TEXT_COLOR if delta > 0 else style.color for delta in deltas]
    axes.vlines(updates[1:], 0, deltas, colors=colors, linewidth=7, gid=style.css_class)
    axes.axhline(0, color=GRAY, linewidth=0.8)
    _set_sparse_ticks(axes)
    axes.set_yticks([0])  # the adjacent zoom panel shows the scale


def _set_sparse_ticks(axes: "Axes") -> None:
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_locator(MaxNLocator(2, steps=[1, 2, 5, 10]))
    axes.tick_params(labelsize=9)
    axes.grid(visible=False)


def draw_cost_by_metric(context: PlotContext) -> PanelGrid | None:
    """Return three log-log panels: test cost against updates, passes and seconds."""
    caption = (
        "The same runs without normalization, against three cost metrics. The axes are logarithmic: "
        "equal distances are equal factors. Passes are proportional to the rows read. Where two curves "
        "overlap or continue each other, the variants make equal progress per row."
    )
    panels = PanelGrid(3, legend=context.create_legend(), caption=caption)
    for axes, (x_column, x_label) in zip(panels.axes, AXIS_LABELS.items(), strict=True):
        curves = _get_curves(context, x_column)
        if not curves:
            return None
        positive_curves = {name: Curve(x[1:], y[1:]) for name, (x, y) in curves.items()}
        _draw_curves(context, axes, positive_curves)
        x_range = compute_positive_range([curve.x for curve in positive_curves.values()])
        min_cost, _ = compute_positive_range([curve.y for curve in curves.values()])
        set_log_axis(axes, "x", *x_range, max_ticks=4, is_duration=x_column == "seconds")
        set_log_axis(axes, "y", min_cost, _compute_y_limit(curves), max_ticks=6)
        axes.set(xlabel=x_label, ylabel="test cost", title=f"By {x_label}")
    return panels


def draw_tuned_comparison(recipe_context: PlotContext) -> PanelGrid | None:
    """Return two panels of the tuned part: test error against passes, and test cost against rows read."""
    context, data = recipe_context.create_part_context(TUNED_PART), recipe_context.tables.meta.data
    costs, errors = (_get_curves(context, "epoch", name) for name in ("test_cost", "test_error"))
    if not costs or not errors:
        return None
    recipe_curve = _get_curves(recipe_context, "epoch").get("stochastic")
    legend = context.create_legend()
    if recipe_curve is not None:
        legend["stochastic, under the recipe"] = RECIPE_STYLE
    caption = (
        "Tuned step sizes. Full descent makes one update in a pass, so its weights change only after reading "
        "every row. The second panel shows the test cost against the rows read, on a logarithmic axis."
    )
    panels = PanelGrid(2, column_count=2, legend=legend, caption=caption)
    error_axes, cost_axes = panels.axes
    costs_by_rows = {name: _convert_passes_to_rows(curve, data.rows) for name, curve in costs.items()}
    for axes, curves in ((error_axes, errors), (cost_axes, costs_by_rows)):
        _draw_curves(context, axes, curves)
        if "full" in curves:
            axes.plot(*curves["full"], **context.get_style("full").marker_kwargs, markersize=7, zorder=1.9)
    if recipe_curve is not None:
        cost_axes.plot(*_convert_passes_to_rows(recipe_curve, data.rows), **RECIPE_STYLE.line_kwargs)
        costs["under the recipe"] = recipe_curve
    error_label = f"test {data.error_name}"
    error_axes.set(ylim=(0, 1.08 * _compute_y_limit(errors)), xlabel=AXIS_LABELS["epoch"], ylabel=error_label)
    error_axes.set_title(f"Tuned steps: {error_label}")
    set_log_axis(cost_axes, "x", *compute_positive_range([x for x, _ in costs_by_rows.values()]), max_ticks=4)
    cost_axes.set(ylim=(0, 1.08 * _compute_y_limit(costs)), xlabel="rows read", ylabel="test cost")
    cost_axes.set_title("Tuned steps: test cost")
    return panels


def _convert_passes_to_rows(curve: Curve, row_count: int) -> Curve:
    """Return `curve` against rows read, without the point at zero, which a logarithmic axis cannot show."""
    return Curve(row_count * curve.x[1:], curve.y[1:])


def draw_totals(context: PlotContext) -> PanelGrid:
    """Return two bar charts: training time and final test error."""
    import seaborn as sns

    rows = context.summary.loc[context.variant_names]
    caption = "The recipe's totals. Only training is timed, not loading or measuring the cost."
    panels = PanelGrid(2, column_count=2, height=0.45 * len(rows) + 0.1, left_margin=1.15, caption=caption)
    charts = [
        ("train_seconds", "Training time", "seconds", format_duration),
        ("test_error", "Final error", f"test {context.tables.meta.data.error_name}", format_number),
    ]
    colors = {name: context.get_style(name).color for name in context.variant_names}
    for axes, (column, title, x_label, format_value) in zip(panels.axes, charts, strict=True):
        lengths, names = rows[column].fillna(0), rows["variant"]
        sns.barplot(x=lengths, y=names, hue=names, palette=colors, saturation=1, errorbar=None, ax=axes)
        for index, (name, bar) in enumerate(zip(names, axes.patches, strict=True)):
            bar.set_gid(context.get_style(name).css_class)
            text = format_value(rows[column][name])
            add_annotation(axes, text, (lengths[name], index), "data", (5, 0), va="center", color=TEXT_COLOR)
        axes.set(title=title, xlabel=x_label, ylabel="", xlim=(0, 1.25 * lengths.max() or 1))
        axes.set_yticks(range(len(rows)), [truncate_label(format_variant_name(name), 12) for name in names])
        axes.locator_params("x", nbins=5)
        axes.grid(visible=False, axis="y")
    return panels


def _get_curves(context: PlotContext, x_column: str, y_column: str = "test_cost") -> dict[str, Curve]:
    """Return each variant's curve on its first seed. A mean over seeds would hide the noise."""
    return {
        name: Curve(x, np.minimum(y, CLIP_FACTOR * y[0]))
        for name in context.variant_names
        for x, y in context.get_traces(name, x_column, y_column)[:1]
    }


def _compute_y_limit(curves: Mapping[str, Curve]) -> float:
    """Return an upper axis limit that covers most of every curve, but excludes spikes and divergence."""
    series = [curve.y for curve in curves.values()]
    initial_value = float(series[0][0])
    medians = [median for y in series if (median := float(np.median(y))) < 1e3 * initial_value]
    return min(compute_positive_range(series)[1], 3 * max([initial_value, *medians]))


def _draw_curves(context: PlotContext, axes: "Axes", curves: Mapping[str, Curve]) -> None:
    """Draw `curves` with decreasing line widths, so that all stay visible where they coincide."""
    import seaborn as sns

    for (name, curve), width in zip(curves.items(), np.geomspace(4.2, 1.7, len(curves)), strict=True):
        kwargs = context.get_style(name).line_kwargs | {"linewidth": width, "linestyle": "solid"}
        sns.lineplot(x=curve.x, y=curve.y, estimator=None, sort=False, ax=axes, **kwargs)
