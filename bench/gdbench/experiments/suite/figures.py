"""The performance profile of a suite."""

from collections.abc import Collection, Mapping

import numpy as np

from gdbench.config.study import MAX_SCORED_RATIO
from gdbench.formatting import format_count
from gdbench.report.escaping import truncate_label
from gdbench.report.panels import PanelGrid
from gdbench.report.plot_context import PlotContext

MAX_CURVE_SPACING = 0.009
"""Profiles take few distinct values, so curves without a vertical offset would overlap."""


def draw_performance_profile(
    context: PlotContext, labels: Mapping[str, str], datasets: Collection[str], metric: str
) -> PanelGrid | None:
    """Return one panel with a step curve per variant. `labels` maps variant names to legend entries."""
    names, dataset_count = list(context.summary.index), len(datasets)
    if not names:
        return None
    ratios = context.summary[[f"ratio_{name}" for name in datasets]].to_numpy(float)
    is_censored = context.summary[[f"at_least_{name}" for name in datasets]].to_numpy(bool)
    caption = (
        "Higher is better. A curve starts at the fraction of data sets on which its variant is best, and "
        "steps up at its ratio on each of the others. Curves are offset vertically to avoid overlap."
    )
    if (is_censored & (ratios < MAX_SCORED_RATIO)).any():
        caption += " Shading shows where a curve may lie, because a run was stopped."
    legend = {truncate_label(labels[name], 60): context.get_style(name) for name in names}
    panels = PanelGrid(1, height=3.2, caption=caption, legend=legend)
    (axes,) = panels.axes
    spacing = min(MAX_CURVE_SPACING, 0.25 / dataset_count / len(names))
    for index, (name, row) in enumerate(zip(names, ratios, strict=True)):
        style, offset = context.get_style(name), spacing * ((len(names) - 1) / 2 - index)
        factors = np.unique(np.r_[1, row[(row > 1) & (row < MAX_SCORED_RATIO)], MAX_SCORED_RATIO])
        is_within = row <= factors[:, None]
        low, high = (is_within & ~is_censored[index]).mean(axis=1) + offset, is_within.mean(axis=1) + offset
        axes.fill_between(factors, low, high, step="post", alpha=0.15, **style.fill_kwargs)
        axes.plot(factors, low, drawstyle="steps-post", **style.line_kwargs)
        is_jump = np.diff(low, prepend=offset) > 0
        axes.plot(factors[is_jump], low[is_jump], clip_on=False, **style.marker_kwargs)
    title = f"Performance profile on {format_count(dataset_count, 'data set')}"
    axes.set(xlim=(1, MAX_SCORED_RATIO), ylim=(-0.05, 1.05), xlabel=f"{metric} to target / best")
    axes.set(title=title, ylabel="fraction of data sets")
    axes.set_yticks(np.linspace(0, 1, 1 + (dataset_count if dataset_count <= 5 else 4)))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.xaxis.set_major_formatter("{x:g}×")
    return panels
