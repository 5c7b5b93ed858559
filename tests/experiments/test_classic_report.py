from dataclasses import replace

import numpy as np
import pytest

import table_factories as factories
from gdbench.experiments.classic.figures import ZOOM_UPDATES, find_noisiest_window
from gdbench.experiments.classic.findings import find_turning_points
from gdbench.report import style
from gdbench.report.blocks import Formula, Plot, iter_blocks
from gdbench.report.plot_context import PlotContext
from gdbench.results import Results


def build_outline(tables):
    return Results(tables).build_outline()


def draw_figures(tables):
    context = PlotContext(tables, Results(tables).summary)
    with style.use_theme():
        return {plot.name: plot.draw(context) for plot in iter_blocks(build_outline(tables), Plot)}


def test_outline_defines_variants_and_explains_flat_curve():
    variants_section, _, work_section, *_ = build_outline(factories.create_classic_experiment())
    assert any(isinstance(block, Formula) for block in variants_section.blocks)
    assert list(variants_section.blocks[-1].definitions) == ["full", "mini-batch", "stochastic"]
    assert work_section.title == "Why stochastic descent looks flat"
    assert (
        "It reads 500 rows, and full descent reads 8,200,000: 16,400 times as many" in work_section.blocks[0]
    )
    assert "0.0001 for stochastic and 4.1 for full descent" in work_section.blocks[1]


def test_decreasing_stochastic_curve_is_not_called_flat():
    assert not any(
        "flat" in section.title
        for section in build_outline(factories.create_classic_experiment(stochastic_rate=1e-3))
    )


def test_normalized_figure_plots_every_update_and_lists_run_lengths():
    tables = factories.create_classic_experiment()
    panels = draw_figures(tables)["classic"]
    for line, (_, trace) in zip(panels.axes[0].lines, tables.traces.groupby("run"), strict=True):
        assert np.array_equal(line.get_ydata(), trace["test_cost"])
        assert list(line.get_xdata()[[0, -1]]) == [0, 1]
    assert list(panels.legend) == [
        "full: 200 updates, 8,200,000 rows read",
        "mini-batch: 4,100 updates, 2,050,000 rows read",
        "stochastic: 500 updates, 500 rows read",
    ]


@pytest.mark.parametrize("length", [1, 5, 16, 17, 18, 60, 200])
def test_zoom_window_has_the_most_turning_points(length):
    costs = np.random.default_rng(length).normal(-0.5, 1, length).cumsum()
    zoom, size = costs[find_noisiest_window(costs)], ZOOM_UPDATES + 1
    assert len(zoom) == min(length, size)
    assert len(find_turning_points(zoom)) == max(
        len(find_turning_points(costs[i : i + size])) for i in range(length)
    )


def test_partial_result_with_failed_part_is_noted_and_drawn():
    complete = factories.create_classic_experiment(statuses={"full": "diverged"})
    meta = complete.meta.model_copy(update={"failed_parts": {"tuned": "Out of memory."}})
    tables = replace(complete, meta=meta, runs=complete.runs[:1])
    assert "The part “tuned” failed: Out of memory." in Results(tables).findings.notes
    assert all(draw_figures(tables).values())
