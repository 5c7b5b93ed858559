import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import table_factories as factories
from gdbench.analysis.summary import summarize_costs
from gdbench.report.blocks import TextTable, iter_blocks
from gdbench.report.comparison.tables import METRIC_NAMES
from gdbench.results import Results


def get_report_tables(tables):
    results = Results(tables)
    return [
        {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}
        for table in iter_blocks(results.build_outline(), TextTable)
    ]


def test_standings_show_the_cost_or_the_reason_for_none():
    results = {
        "sgd full": [1.0, 1.0],
        "slow": [2.0, 8.0],
        "stopped": ["budget"] * 2,
        "unstable": ["diverged"] * 2,
    }
    rows = get_report_tables(
        factories.create_comparison_from_seconds(results | {"late": []}, variants=[*results, "late"])
    )[0]
    assert {name: (row["time to target"], row["vs. best"]) for name, row in rows.items()} == {
        "full batch": ("1 s", "1×"),
        "slow": ("4 s", "4×"),
        "stopped": ("≥ 30 s", "≥ 30×"),
        "unstable": ("diverged", "–"),
        "late": ("not run", "–"),
    }


def test_stalled_variant_is_shown_as_missed():
    tables = factories.create_comparison_from_seconds({"a": [1.0], "stalled": ["budget"]})
    tables.traces.loc[tables.traces["run"] == "stalled/0", "train_cost"] = 1.0
    assert get_report_tables(tables)[0]["stalled"]["time to target"] == "missed"


def test_standings_use_the_ranking_metric_and_all_metrics_have_intervals():
    standings, costs, _ = get_report_tables(factories.create_sweep(by="passes"))
    assert "passes to target" in standings["full batch"]
    assert "time to target" not in standings["full batch"]
    assert all("–" in costs["full batch"][f"{metric} to target"] for metric in ("time", "passes", "updates"))


def test_tuning_table_shows_the_selected_settings_and_their_cost():
    tuning = {"sgd batch 1": {"step": 0.25, "options": {"beta": 0.9}}}
    row = get_report_tables(factories.create_sweep(batch_sizes=[1], tuning=tuning))[-1]["sgd batch 1"]
    assert (row["chosen"], row["trials"], row["passes in trials"]) == ("step 0.25, beta 0.9", "6", "952")


@settings(max_examples=20)
@given(
    st.dictionaries(
        st.sampled_from("abc"),
        st.lists(st.sampled_from([1.0, 3.0, "budget", "diverged"]), min_size=1, max_size=4),
        min_size=1,
    ),
    st.sampled_from(list(METRIC_NAMES)),
)
def test_cost_summaries_agree_with_the_standings(results, by):
    tables = factories.create_comparison_from_seconds(results, by=by)
    findings = Results(tables).findings
    costs = summarize_costs(tables, findings.standings, findings.effective_target)[by]
    for standing in findings.standings:
        assert costs[standing.variant].mean.value == pytest.approx(standing.cost_to_target.value, nan_ok=True)
        assert costs[standing.variant].is_censored == standing.is_censored
