from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import table_factories as factories
from gdbench.report.blocks import Plot, iter_blocks
from gdbench.report.comparison.figures import compute_band
from gdbench.report.plot_context import PlotContext
from gdbench.report.rendering import render_plots
from gdbench.report.style import use_theme
from gdbench.results import Results


def create_plots(tables):
    results = Results(tables)
    plots = iter_blocks(results.build_outline(), Plot)
    return {plot.name: plot for plot in plots}, PlotContext(tables, results.summary)


def draw_plots(tables, *names):
    plots, context = create_plots(tables)
    with use_theme():
        return {name: panels for name in names or plots if (panels := plots[name].draw(context))}


def get_marker_positions(axes, marker):
    return [tuple(point) for line in axes.lines if line.get_marker() == marker for point in line.get_xydata()]


def test_sweep_has_five_figures_and_no_legend_overlaps_a_panel():
    figures = draw_plots(factories.create_sweep())
    assert list(figures) == ["gap", "time-to-target", "test-error", "step", "batch-size"]
    for panels in figures.values():
        (legend,) = panels.figure.legends
        box = legend.get_window_extent()
        assert 0 <= box.x0 < box.x1 <= panels.figure.bbox.width
        assert all(box.y0 > axes.bbox.y1 for axes in panels.axes)


def test_diverged_seed_raises_the_upper_quantile():
    x = np.arange(4.0)
    falling, diverged = np.array([1, 0.1, 0.01, 0.001]), np.array([1, np.inf])
    band = compute_band([(x, falling), (x, 2 * falling), (x[:2], diverged)], floor=1e-7, ceiling=1e3)
    assert band.high == pytest.approx([1e3] * 3)
    assert band.median == pytest.approx(2 * falling[1:])
    assert band.low == pytest.approx(falling[1:])


@pytest.mark.parametrize(
    ("study", "floor", "label"),
    [({}, 1.3e-7, "within rounding of zero"), ({"hidden": [8]}, 1e-3, "this or lower")],
)
def test_non_positive_gaps_are_clipped_to_a_labeled_floor(study, floor, label):
    panels = draw_plots(
        factories.create_comparison([factories.create_run_row("a", 0, gap=-1e-9)], study=study), "gap"
    )["gap"]
    assert label in panels.legend
    assert panels.axes[0].lines[0].get_ydata()[-1] == pytest.approx(floor, rel=0.05)


def test_y_axis_ends_near_the_target_if_no_run_reaches_it():
    axes = draw_plots(factories.create_comparison_from_seconds({"a": ["budget"] * 2}), "gap")["gap"].axes[0]
    assert axes.lines[0].get_ydata().min() == pytest.approx(0.05)
    assert axes.get_ylim()[0] > 0.005


def test_validation_target_plots_the_validation_error():
    tables = factories.create_comparison(
        [factories.create_run_row("a", 0, validation_error=0.08)], target_error=0.1
    )
    tables = replace(tables, traces=tables.traces.assign(validation_error=tables.traces["test_error"]))
    axes = draw_plots(tables, "gap")["gap"].axes[0]
    assert axes.get_ylabel() == "validation error"
    assert [line.get_ydata()[-1] for line in axes.lines] == pytest.approx([0.0824, 0.1])


def test_step_size_figure_shows_passes_selection_and_divergence():
    (axes,) = draw_plots(factories.create_sweep(batch_sizes=[1], seed_count=1), "step")["step"].axes
    best = 0.002
    assert np.array(get_marker_positions(axes, "o")) == pytest.approx(
        np.array([(0.7 * best, 9), (best, 7), (1.4 * best, 10)])
    )
    assert get_marker_positions(axes, "*") == [pytest.approx((best, 7))]
    assert [step for step, _ in get_marker_positions(axes, "x")] == [axes.patches[0].get_x()] == [4 * best]


def test_noisy_step_size_is_not_on_the_line():
    settings_by_trial = [(1.0, seed, 5.0) for seed in range(-8, 0)] + [(2.0, -1, 1.0)]
    trials = [
        factories.create_run_row("a", seed, passes=passes, step=step)
        for step, seed, passes in settings_by_trial
    ]
    trials.append(
        factories.create_run_row("a", -1, "budget", step=1.0)
    )  # a later, shorter trial does not override a successful one
    (axes,) = draw_plots(factories.create_comparison([factories.create_run_row("a")], trials), "step")[
        "step"
    ].axes
    line, noisy = (line for line in axes.lines if line.get_marker() == "o")
    assert (line.get_linestyle(), *line.get_xydata().ravel()) == pytest.approx(("-", 1, 5))
    assert (noisy.get_linestyle(), *noisy.get_xydata().ravel()) == pytest.approx(("None", 2, 1))


def test_censored_step_size_shows_its_lower_bound():
    stopped = {0.25: (1, 0.5), 0.5: (30, 0.05), 2.0: (16, 0.001)}
    trials = [
        factories.create_run_row("a", -1, "budget", step=step_size, epochs=epochs, gap=gap)
        for step_size, (epochs, gap) in stopped.items()
    ]
    (axes,) = draw_plots(
        factories.create_comparison(
            [factories.create_run_row("a")], [*trials, factories.create_run_row("a", -1, step=1.0)]
        ),
        "step",
    )["step"].axes
    assert get_marker_positions(axes, "^") == [pytest.approx((0.5, 30)), pytest.approx((2, 8))]
    assert [step for step, _ in get_marker_positions(axes, "|")] == [0.25]


def test_panel_shows_the_gap_if_no_step_size_reached_the_target():
    final_values = {0.5: (10, 0.01), 1.0: (300, 0.2), 2.0: (300, 0.05)}
    trials = [
        factories.create_run_row("a", -1, "budget", step=step_size, epochs=epochs, gap=gap)
        for step_size, (epochs, gap) in final_values.items()
    ]
    (axes,) = draw_plots(
        factories.create_comparison([factories.create_run_row("a", 0, "budget")], trials), "step"
    )["step"].axes
    assert axes.get_ylabel() == "gap after 300 passes"
    assert get_marker_positions(axes, "o") == [pytest.approx((1, 0.2)), pytest.approx((2, 0.05))]


def test_fixed_step_sizes_of_one_family_share_a_panel():
    results = {0.1: "budget", 1: 1.0, 10: "diverged"}
    rows = [
        factories.create_run_row(f"step {step}", 0, result, step=step) for step, result in results.items()
    ]
    (axes,) = draw_plots(factories.create_comparison(rows), "step")["step"].axes
    assert [step for step, _ in get_marker_positions(axes, "x")] == [10]
    assert not draw_plots(factories.create_comparison(rows[:1]), "step")


RESULTS = st.sampled_from([1e-5, 1.0, 1.01, 50.0, "budget", "diverged", "failed"])


@settings(max_examples=10)
@given(
    st.dictionaries(
        st.sampled_from([None, 1, 32, 500, factories.ROW_COUNT]),
        st.lists(RESULTS, min_size=1, max_size=3),
        min_size=1,
    ),
    st.sampled_from(["seconds", "passes", "updates"]),
)
def test_any_combination_of_outcomes_can_be_drawn(results, by):
    rows = [
        factories.create_run_row(f"size {size}", seed, result, size)
        for size, seeds in results.items()
        for seed, result in enumerate(seeds)
    ]
    figures = draw_plots(factories.create_comparison(rows, by=by))
    assert ("gap" in figures) == any(row["status"] != "failed" for row in rows)
    assert all(np.isfinite(axes.viewLim.bounds).all() for panels in figures.values() for axes in panels.axes)


def test_figure_files_include_the_caveats():
    tables = factories.create_comparison(
        [factories.create_run_row("a", seed, host=f"host {seed}") for seed in (0, 1)], partial=True
    )
    plots, context = create_plots(tables)
    figure = render_plots([plots["test-error"]], context, [])["test-error"]
    assert b"partial result; times from 2 machines" in figure.files["svg"]


def test_uninformative_data_has_no_gap_figure():
    assert list(draw_plots(factories.create_sweep(seed_count=1, informative=False))) == ["test-error"]


def test_names_with_the_same_truncation_both_stay_in_the_legend():
    _, context = create_plots(
        factories.create_comparison_from_seconds({f"{'a' * 50}{middle}{'z' * 50}": [1.0] for middle in "12"})
    )
    assert len(context.create_legend()) == 2
