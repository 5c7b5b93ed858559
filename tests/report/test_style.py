import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb

import table_factories as factories
from gdbench.report.plot_context import collect_variant_styles
from gdbench.report.style import RULE_COLORS, compute_color


def compute_min_distance(colors):
    return min(
        np.linalg.norm(np.subtract(to_rgb(a), to_rgb(b))) for a, b in itertools.combinations(colors, 2)
    )


def test_classic_experiment_and_comparison_share_colors():
    classic, compared = (
        collect_variant_styles(factories.create_classic_experiment()),
        collect_variant_styles(factories.create_sweep(seed_count=1)),
    )
    equivalents = {"full": "sgd full", "mini-batch": "sgd batch 500", "stochastic": "sgd batch 1"}
    assert all(classic[name].color == compared[equivalent].color for name, equivalent in equivalents.items())


def test_color_does_not_depend_on_the_other_variants():
    many = collect_variant_styles(
        factories.create_sweep(("lion", "adam", "sgd"), (factories.ROW_COUNT, 500, 64, 32, 1), seed_count=1)
    )
    few = collect_variant_styles(
        factories.create_sweep(("sgd", "lion"), (64, factories.ROW_COUNT), seed_count=1)
    )
    assert all(style.color == many[name].color for name, style in few.items())


@pytest.mark.parametrize(
    "rules", [("sgd", "momentum", "adam"), ("sgd", "adam", "saga"), ("sgd", "adam", "lion")]
)
def test_twelve_variants_differ_in_color_and_marker(rules):
    styles = collect_variant_styles(factories.create_sweep(rules, seed_count=1)).values()
    assert len({style.marker for style in styles}) == 12
    assert compute_min_distance([style.color for style in styles]) > 0.1


def test_sweeps_of_rules_batch_sizes_and_step_sizes_have_distinct_colors():
    assert compute_min_distance([compute_color(rule, 32) for rule in RULE_COLORS]) > 0.15
    assert (
        compute_min_distance(
            [compute_color("sgd", size) for size in (1, 8, 16, 32, 64, 128, 256, 500, np.inf)]
        )
        > 0.15
    )
    assert (
        compute_min_distance([compute_color("sgd", 32, f"step {step}") for step in (0.001, 0.01, 0.1, 1)])
        > 0.15
    )


def test_same_settings_under_different_names_get_different_colors():
    assert (
        compute_min_distance(
            [style.color for style in collect_variant_styles(factories.create_line_experiment()).values()]
        )
        > 0.4
    )


@given(st.text(), st.integers(1, 10**9), st.text("0123456789.e- step"))
def test_any_settings_give_a_valid_color(rule, batch_size, modifiers):
    assert re.fullmatch("#[0-9a-f]{6}", compute_color(rule, batch_size, modifiers))


@pytest.mark.parametrize("modifiers", ["", "cosine"])
def test_custom_rule_color_is_distinct_from_the_common_rules(modifiers):
    assert (
        compute_min_distance(
            [compute_color(rule, 32, modifiers) for rule in ("sgd", "momentum", "adam", "lion")]
        )
        > 0.2
    )
