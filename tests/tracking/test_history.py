"""Test the history's files, change points and figures."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gdbench.report.style import use_theme
from gdbench.tracking.storage import HistoryEntry, Machine, append_history, read_history
from gdbench.tracking.trends import compute_trends, detect_change_points, list_commit_labels, plot_trends


def create_entry(commit_index, seconds=0.01, machine="desk", **overrides):
    timestamp = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=commit_index)
    fields = {
        "suite": "kernels",
        "workload": "$x^$ [red]",
        "commit": f"{commit_index:08x}" * 5,
        "dirty": False,
    }
    fields |= {"committed": timestamp, "recorded": timestamp, "threads": 1, "versions": {}, "train_cost": 0.5}
    return HistoryEntry(
        **fields | overrides, seconds=seconds, machine=Machine(name=machine, cpu="Chip", system="Linux")
    )


@given(st.integers(2, 20), st.integers(4, 20), st.sampled_from([0.8, 1.15, 3]), st.integers(0, 99))
def test_change_point_is_detected_at_correct_index(before, after, factor, seed):
    values = np.repeat([1, factor], [before, after]) * np.random.default_rng(seed).uniform(
        0.99, 1.01, before + after
    )
    [(index, old, new)] = detect_change_points(values.tolist(), 0.05)
    assert (index, new / old) == (before, pytest.approx(factor, rel=0.03))


@pytest.mark.parametrize(
    "values", [[1, 1, 1, 2, 1, 1, 1], [1, 1, 1, 2, 2, 1, 1], [2, 1, 1, 1, 1, 1], [1, 1, 1, 1, 2]]
)
def test_transient_spike_is_not_change_point(values):
    assert detect_change_points(values, 0.05) == []


def test_noise_rarely_produces_change_points():
    noise = np.random.default_rng(0).lognormal(0, 0.1, (200, 30))
    assert sum(bool(detect_change_points(series.tolist(), 0.05)) for series in noise) <= 6


def test_machines_and_thread_counts_form_separate_trends():
    entries = [create_entry(index) for index in range(4)] + [
        create_entry(index, 0.03, "laptop") for index in range(4, 8)
    ]
    entries += [create_entry(index, 0.005, threads=2) for index in range(8, 12)]
    trends = compute_trends(entries)
    assert not any(trend.change_points for trend in trends)
    with use_theme():
        time_axes = plot_trends(trends, list_commit_labels(entries)).axes[0]
    assert [set(line.get_ydata()) for line in time_axes.lines] == [{0.01}, {0.03}, {0.005}]


def test_commits_are_ordered_by_commit_time():
    late = datetime(2030, 1, 1, tzinfo=UTC)
    entries = [create_entry(2, dirty=True), create_entry(2), create_entry(1, recorded=late)]
    assert list_commit_labels(entries) == ["00000001", "00000002", "00000002+"]


def test_history_reports_change_points_and_corrupt_line_without_modifying_files(repo, gdbench):
    paths = [
        append_history(
            repo.root, [create_entry(index, 0.02 if index > 3 else 0.01, train_cost=0.5 + (index > 4))]
        )
        for index in range(8)
    ]
    paths[0].write_bytes(b"\xff{truncated\n" + paths[0].read_bytes())
    snapshot = repo.snapshot_files()
    result = gdbench("history")
    assert result.exit_code == 0
    assert f"{paths[0].name}, line 1, cannot be read" in result.output
    assert "1 workload at 8 commits on 1 machine" in result.output
    assert "$x^$ [red]: time changed from 10 ms to 20 ms at 00000004 on desk" in result.output
    assert "final cost changed from 0.5 to 1.5 at 00000005" in result.output
    assert "$x^$ [red]" in (repo.root / "results" / "history-figures" / "history.svg").read_text("utf-8")
    assert snapshot.items() <= repo.snapshot_files().items()


def test_newer_format_version_is_rejected(repo, gdbench):
    repo.write_file("results/history/future.jsonl", '{"format_version": 7}\n')
    result = gdbench("history")
    assert (result.exit_code, "future.jsonl, line 1, has format version 7" in result.output) == (2, True)


def test_empty_history_suggests_record_option(repo, gdbench):
    result = gdbench("history")
    assert (result.exit_code, "--record" in result.output) == (2, True)


def test_recordings_on_two_branches_merge(repo):
    repo.commit_all()
    for branch, recorded in (("one", create_entry(1)), ("two", create_entry(1, train_cost=np.inf))):
        repo.run_git("switch", "-qc", branch, "main")
        append_history(repo.root, [recorded])
        repo.commit_all()
    repo.run_git("merge", "-q", "--no-edit", "one")
    entries, errors = read_history(repo.root)
    assert (sorted(entry.train_cost for entry in entries), errors) == ([0.5, np.inf], [])


def test_pytest_benchmark_import_is_idempotent(repo, gdbench, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # under xdist it would time nothing
    repo.write_file(
        "test_it.py",
        "def test_sum(benchmark):\n    benchmark.extra_info['cost'] = 0.25\n    benchmark.pedantic(int)\n",
    )
    repo.write_file(
        "conftest.py", "import pytest_benchmark.plugin as p\np.get_cpu_info = lambda: {'brand_raw': 'Chip'}\n"
    )
    commit = repo.commit_all()
    subprocess.run(
        [sys.executable, "-m", "pytest", "--benchmark-json=run.json"], check=True, capture_output=True
    )
    saved = json.loads((repo.root / "run.json").read_text())
    assert gdbench("history", "--import", "run.json", "--import", "run.json").exit_code == 0
    [entry], _ = read_history(repo.root)
    assert (entry.workload, entry.commit, entry.train_cost) == ("test_it.py::test_sum", commit, 0.25)
    assert entry.seconds == saved["benchmarks"][0]["stats"]["median"]
    assert entry.machine.name != saved["machine_info"]["node"]
    result = gdbench("history", "--import", "test_it.py")
    assert (result.exit_code, "Expected JSON that pytest-benchmark saved" in result.output) == (2, True)


def test_naive_timestamp_is_imported_as_utc(repo, gdbench):
    saved = {
        "machine_info": {"node": "desk", "system": "Linux", "python_version": "3.11.4"},
        "commit_info": {"id": "ab" * 20, "time": "2024-03-01T09:00:00+02:00", "dirty": False},
        "benchmarks": [{"fullname": "test_it.py::test_sum", "stats": {"median": 0.5}}],
        "datetime": "2024-03-01T12:30:00.250000",
        "version": "4.0.0",
    }
    repo.write_file("run.json", json.dumps(saved))
    assert gdbench("history", "--import", "run.json").exit_code == 0
    [entry], _ = read_history(repo.root)
    assert entry.recorded == datetime(2024, 3, 1, 12, 30, 0, 250_000, UTC)
    assert entry.committed == datetime(2024, 3, 1, 7, tzinfo=UTC)


def test_committed_history_has_no_corrupt_lines():
    entries, errors = read_history(Path(__file__).parents[2])
    assert (len(entries) >= 15, errors) == (True, [])
