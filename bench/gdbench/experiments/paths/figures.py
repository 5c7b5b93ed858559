"""The figures of the paths experiment: optimization paths on a contour plot of the cost."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gdbench.experiments.paths.findings import TARGET_GAP, UNSCALED_PART, compute_updates_to_target
from gdbench.experiments.quadratic import QuadraticObjective
from gdbench.formatting import format_count, format_number
from gdbench.report.panels import FloatArray, PanelGrid, add_annotation
from gdbench.report.plot_context import PlotContext
from gdbench.report.style import LIGHT_GRAY, TEXT_COLOR, PlotStyle

if TYPE_CHECKING:
    from matplotlib.axes import Axes

START_CONTOUR = round(TARGET_GAP**-0.5)
"""The index of the contour through the start. Contours are evenly spaced, and number 1 is at `TARGET_GAP`."""
MAX_CONTOURS = 4 * START_CONTOUR
CLIP_LIMIT = 1e3
"""A diverging path is truncated at this magnitude, which is far outside the axis limits."""


def draw_variant_paths(context: PlotContext, part_name: str | None = None) -> PanelGrid | None:
    """Return one panel per variant of the study, or of its part `part_name`."""
    if part_name is not None:
        context = context.create_part_context(part_name)
    paths, objective = _get_weight_paths(context), QuadraticObjective.from_metadata(context.tables.meta)
    if not paths:
        return None
    bounds = _compute_bounds(objective, paths.values())
    updates_to_target = compute_updates_to_target(context.tables)
    caption = (
        "Each contour joins weights of equal cost, and the star is the minimum. Near it means inside the "
        f"innermost contour, at {TARGET_GAP:.0%} of the initial optimality gap. Each dot is one "
        "update, and in the animation all paths make their updates at the same rate."
    )
    x_range, y_range = bounds[1] - bounds[0]
    height = 3.2 * min(y_range / x_range, 1.1)
    panels = PanelGrid(len(paths), height=height, left_margin=0.6, top_margin=0.65, caption=caption)
    for axes, (name, path) in zip(panels.axes, paths.items(), strict=True):
        row = context.summary.loc[name].to_dict()
        _draw_contours(axes, objective, bounds)
        _draw_paths(panels, axes, {context.get_style(name): path}, context.summary["updates"].max())
        axes.set_title(f"{context.format_label(name, 16)}: step {format_number(row['step'])}", pad=22)
        subtitle = f"not near the minimum in {format_count(row['updates'], 'update')}"
        if name in updates_to_target:
            rows_read = format_count(updates_to_target[name] * row["batch_size"], "row")
            subtitle = f"near after {format_count(updates_to_target[name], 'update')}, {rows_read} read"
        add_annotation(axes, subtitle, (0, 1), "axes fraction", (0, 7))
    return panels


def draw_scaling_comparison(study: PlotContext) -> PanelGrid | None:
    """Return two panels: all paths with and without feature scaling."""
    unscaled = study.create_part_context(UNSCALED_PART)
    contexts = {"Standardized features": study, "Unscaled features": unscaled}
    paths = {title: _get_weight_paths(context) for title, context in contexts.items()}
    if not all(paths.values()):
        return None
    caption = "The same rows, batches and number of updates. Only the units of x₂ and the step size differ."
    names = study.variant_names
    legend = {study.format_label(name, with_status=False): study.get_style(name) for name in names}
    panels = PanelGrid(2, column_count=2, height=3.6, left_margin=0.6, legend=legend, caption=caption)
    for axes, (title, context) in zip(panels.axes, contexts.items(), strict=True):
        objective = QuadraticObjective.from_metadata(context.tables.meta)
        _draw_contours(axes, objective, _compute_bounds(objective, paths[title].values()))
        paths_by_style = {context.get_style(name): path for name, path in paths[title].items()}
        _draw_paths(panels, axes, paths_by_style, context.summary["updates"].max())
        step_sizes = context.summary["step"].dropna().unique()
        axes.set_title(f"{title}: step {format_number(step_sizes[0])}" if len(step_sizes) == 1 else title)
    return panels


def _get_weight_paths(context: PlotContext) -> dict[str, FloatArray]:
    """Return each variant's weights after every update of its first seed, of shape (updates + 1, 2)."""
    paths = {}
    for name in context.variant_names:
        for columns in context.get_traces(name, "coef", "coef_2")[:1]:
            path = np.column_stack(columns)
            outside = np.flatnonzero(~(np.abs(path) < CLIP_LIMIT).all(axis=1))
            if len(outside):
                # Rescaling the first point outside the limit preserves its direction.
                end = np.nan_to_num(path[outside[0]], posinf=CLIP_LIMIT, neginf=-CLIP_LIMIT)
                path = np.vstack([path[: outside[0]], end * CLIP_LIMIT / max(np.abs(end).max(), CLIP_LIMIT)])
            paths[name] = path
    return paths


def _compute_bounds(objective: QuadraticObjective, paths: Iterable[FloatArray]) -> FloatArray:
    """Return the lower left and upper right corners around the start, the minimizer and the bounded paths."""
    minimizer = objective.minimizer
    distance = float(np.linalg.norm(minimizer))
    bounded = [path for path in paths if np.linalg.norm(path - minimizer, axis=1).max() < 1.5 * distance]
    points = np.vstack([np.zeros(2), minimizer, *bounded])
    bounds = np.array([points.min(axis=0) - 0.12 * distance, points.max(axis=0) + 0.08 * distance])
    bounds[1] = np.maximum(bounds[1], minimizer + 0.25 * distance)
    return bounds


def _draw_contours(axes: "Axes", objective: QuadraticObjective, bounds: FloatArray) -> None:
    """Draw contours that darken toward the minimum, at an equal aspect ratio, which preserves angles."""
    from matplotlib.patches import Ellipse
    from matplotlib.ticker import MaxNLocator

    size = np.array(axes.bbox.size)
    half_extent = size / 2 * ((bounds[1] - bounds[0]) / size).max()
    low, high = bounds.mean(axis=0) - half_extent, bounds.mean(axis=0) + half_extent
    corners = np.array([low, high, [low[0], high[1]], [high[0], low[1]]])
    minimizer, initial_suboptimality = objective.minimizer, objective.initial_suboptimality
    max_gap = objective.compute_suboptimality(corners).max() / initial_suboptimality
    eigenvalues, eigenvectors = np.linalg.eigh(objective.hessian)
    angle = np.degrees(np.arctan2(eigenvectors[1, 0], eigenvectors[0, 0]))
    for index in range(min(MAX_CONTOURS, int(START_CONTOUR * np.sqrt(max_gap))), 0, -1):
        width, height = 2 * index / START_CONTOUR * np.sqrt(2 * initial_suboptimality / eigenvalues)
        gray_level = 1 - 0.13 * max(0, 1 - index / (1.3 * START_CONTOUR)) ** 1.5
        style = {"facecolor": str(gray_level), "edgecolor": LIGHT_GRAY, "linewidth": 0.6, "zorder": 0}
        axes.add_artist(Ellipse(tuple(minimizer), width, height, angle=angle, **style))
    axes.plot(0, 0, "o", color=TEXT_COLOR, markerfacecolor="white", markersize=7, zorder=5)
    axes.plot(*minimizer, "*", color=TEXT_COLOR, markeredgecolor="white", markersize=12, mew=0.7, zorder=5)
    add_annotation(axes, "start", (0, 0), "data", (7, -9), color=TEXT_COLOR)
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel="weight w₁", ylabel="weight w₂")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[:].set_visible(True)
    axes.grid(visible=False)


def _draw_paths(panels: PanelGrid, axes: "Axes", paths: Mapping[PlotStyle, FloatArray], updates: int) -> None:
    """Draw `paths`, the first on top, each animated over a faint copy. One animation cycle is `updates`."""
    for style, path in reversed(list(paths.items())):
        kwargs: dict[str, Any] = {"color": style.color, "gid": style.css_class, "markersize": 3.6, "mew": 0}
        axes.plot(*path.T, "o-", linewidth=0.8, alpha=0.4, **kwargs)
        (line,) = axes.plot(*path.T, "o-", linewidth=1.5, **kwargs)
        panels.animate_line(line, np.arange(len(path)) / max(updates, 1))
