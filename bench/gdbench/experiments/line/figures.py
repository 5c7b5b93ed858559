"""The figures of the line experiment: the iterates on the cost parabola, and the fitted line."""

import numpy as np

from gdbench.experiments.quadratic import QuadraticObjective
from gdbench.formatting import format_count, format_number
from gdbench.report.escaping import truncate_label
from gdbench.report.panels import FloatArray, PanelGrid, add_annotation, compute_positive_range, set_log_axis
from gdbench.report.plot_context import PlotContext
from gdbench.report.style import LIGHT_GRAY, TEXT_COLOR

CLIP_LIMIT = 1e6
"""A diverging coefficient is clipped to this magnitude, which is far outside the axis limits."""


def draw_descents(context: PlotContext) -> PanelGrid | None:
    """Return one panel per variant, with its iterates on the cost parabola."""
    from matplotlib.ticker import MaxNLocator

    paths, objective = _get_coefficient_paths(context), QuadraticObjective.from_metadata(context.tables.meta)
    if not paths:
        return None
    caption = (
        "The cost is a parabola in the coefficient, and each dot is an update from the circled start. A step "
        f"above half the limit of {format_number(objective.max_stable_step_size)} overshoots the minimum; "
        "one above the limit diverges."
    )
    panels = PanelGrid(
        len(paths), column_count=4, height=3.4, top_margin=0.65, left_margin=0.75, caption=caption
    )
    (minimizer,) = objective.minimizer
    for axes, (name, coefficients) in zip(panels.axes, paths.items(), strict=True):
        row, style = context.summary.loc[name].to_dict(), context.get_style(name)
        path = coefficients.clip(-CLIP_LIMIT, CLIP_LIMIT)
        radius = 1.1 * min(np.abs(path - minimizer).max(), 3 * abs(path[0] - minimizer))
        grid = np.linspace(minimizer - radius, minimizer + radius, 101)
        grid_costs, costs = objective.compute_cost(grid[:, None]), objective.compute_cost(path[:, None])
        axes.plot(grid, grid_costs, color=LIGHT_GRAY, linewidth=1.5)
        color, gid = style.color, style.css_class
        axes.plot(path, costs, "o-", color=color, gid=gid, markersize=5, mew=0, linewidth=1.5)
        axes.plot(path[0], costs[0], "o", color=color, gid=gid, markersize=11, fillstyle="none")
        axes.set(xlim=grid[[0, -1]], ylim=(-0.04 * grid_costs[0], grid_costs[0]))
        axes.set(xlabel="coefficient", ylabel="cost")
        axes.set_title(f"{truncate_label(name, 12)}: step {row['step']:g}", pad=22)
        status = "stopped" if row["status"] == "budget" else row["status"]
        subtitle = f"{status} after {format_count(row['updates'], 'update')}"
        add_annotation(axes, subtitle, (0, 1), "axes fraction", (0, 7))
        axes.grid(visible=False)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    return panels


def draw_fitted_line(context: PlotContext) -> PanelGrid | None:
    """Return two panels: the first variant's line after each update, and every variant's cost."""
    paths, objective = _get_coefficient_paths(context), QuadraticObjective.from_metadata(context.tables.meta)
    if not paths:
        return None
    caption = "The faint lines are the fit after each earlier update. The cost is on a logarithmic axis."
    legend = {context.format_label(name, with_status=False): context.get_style(name) for name in paths}
    panels = PanelGrid(2, column_count=2, height=3.4, legend=legend, caption=caption)
    fit_axes, cost_axes = panels.axes
    main_variant = next(iter(paths))
    path, style = paths[main_variant].clip(-CLIP_LIMIT, CLIP_LIMIT), context.get_style(main_variant)
    x, y = objective.X[:, 0], objective.y
    x_range = np.array([x.min(), x.max()])
    fit_axes.plot(x_range, np.outer(x_range, path[:-1]), **style.line_kwargs, alpha=0.25, linewidth=0.8)
    fit_axes.plot(x_range, x_range * path[-1], **style.line_kwargs)
    fit_axes.plot(x, y, "o", color=TEXT_COLOR, markersize=4)
    fit_axes.set(title=f"The fit: y = {paths[main_variant][-1]:.8g} x", xlabel="x", ylabel="y")
    fit_axes.set_ylim(1.15 * y.min(), 1.15 * y.max())
    curves = {name: context.get_traces(name, "update", "train_cost")[0] for name in paths}
    low, high = compute_positive_range([costs for _, costs in curves.values()])
    high = min(high, 1e3 * curves[main_variant][1][0])
    for name, (updates, costs) in curves.items():
        cost_axes.plot(updates, costs.clip(low, 100 * high), **context.get_style(name).line_kwargs)
    set_log_axis(cost_axes, "y", low, high)
    cost_axes.set(title="The cost", xlabel="updates", ylabel="cost")
    return panels


def _get_coefficient_paths(context: PlotContext) -> dict[str, FloatArray]:
    return {name: path for name in context.variant_names for (path,) in context.get_traces(name, "coef")[:1]}
