"""A result directory keeps finished work, supports resuming, and is never overwritten."""

import errno
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gdbench
from gdbench.config import create_study
from gdbench.errors import InputError
from gdbench.execution import environment, jobs, trials
from gdbench.progress import ProgressListener
from gdbench.runner import ExecutionOptions, run_study
from gdbench.storage.journal import Journal, RunRecord
from gdbench.storage.store import LOCK_FILE, ResultStore
from gdbench.training.loop import TrainingRun

pytestmark = pytest.mark.usefixtures("no_figures")
KILL_COUNT = int(os.environ.get("GDBENCH_TEST_KILLS", 3))


@pytest.fixture
def study(data_file):
    return {
        "data": {"source": str(data_file)},
        "sweep": {"batch_sizes": [32, "full"]},
        "seeds": 2,
        "threads": 1,
    }


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def read_files(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != LOCK_FILE
    }


def count_records(directory, kind):
    lines = (directory / "journal.jsonl").read_text().split("\n")
    return sum(f'"kind":"{kind}"' in line for line in lines)


def run_in_parent(study, parent_directory):
    """Run `study` in an automatically named directory, and return that directory."""
    return run_study(create_study(study), ExecutionOptions(parent_directory=parent_directory)).directory


class InterruptingListener(ProgressListener):
    def __init__(self, phase, record_count):
        self.target_phase, self.remaining_count = phase, record_count

    def start_phase(self, name, estimated_seconds=None, stage=""):
        self.is_counting = name == self.target_phase

    def advance_progress(self, estimated_seconds=0, variant_name=""):
        self.remaining_count -= self.is_counting and estimated_seconds > 0
        if not self.remaining_count:
            raise KeyboardInterrupt


def test_rerun_repeats_no_work(study, out):
    initial, journal = gdbench.run(study, out=out), (out / "journal.jsonl").read_bytes()
    pd.testing.assert_frame_equal(gdbench.run(study, out=out).runs, initial.runs)
    assert (out / "journal.jsonl").read_bytes() == journal


def test_additional_seeds_reuse_existing_runs(study, out, assert_same_results):
    initial = gdbench.run(study, out=out)
    extended = gdbench.run(study | {"seeds": 3}, out=out)
    assert count_records(out, "run") == 6
    assert extended.runs.query("seed < 2")["train_seconds"].tolist() == initial.runs["train_seconds"].tolist()
    assert_same_results(extended, gdbench.run(study | {"seeds": 3}))


def test_additional_variant_reuses_tuning_and_retimes_all_runs(study, out):
    initial = gdbench.run(study, out=out)
    extended = gdbench.run(study | {"variants": [{"batch_size": 8}]}, out=out)
    assert (count_records(out, "run"), count_records(out, "trial")) == (4 + 6, len(extended.trials))
    columns = ["variant", "seed", "step", "updates", "train_cost"]
    assert len(initial.trials[columns].merge(extended.trials[columns].drop_duplicates())) == len(
        initial.trials
    )
    pd.testing.assert_frame_equal(gdbench.load(out / "earlier" / "1").runs, initial.runs)


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"l2": 0.1}, "l2"),
        ({"gap": 0.1}, "gap"),
        ({"seeds": 1}, "seed 1"),
        ({"sweep": {"batch_sizes": [32]}}, "sgd full"),
        ({"data": {"source": "line"}}, "data"),
        ({}, "code"),
    ],
)
def test_different_study_is_rejected_or_gets_numbered_directory(
    study, tmp_path, monkeypatch, change, expected_text
):
    study |= {"name": "custom"}
    out = run_in_parent(study, tmp_path)
    before = read_files(out)
    if not change:
        monkeypatch.setattr(environment, "compute_code_digest", lambda: "edited")
    with pytest.raises(InputError, match=expected_text):
        gdbench.run(study | change, out=out)
    for _ in range(2):
        assert run_in_parent(study | change, tmp_path) == tmp_path / "custom-2"
    assert read_files(out) == before


@pytest.mark.parametrize("name", ["report.html", "meta.json", "figures", "journal.jsonl", "summary.csv"])
def test_user_files_are_never_replaced(study, out, name):
    out.mkdir()
    (out / name).write_text("custom")
    with pytest.raises(InputError, match=name):
        gdbench.run(study, out=out)
    assert run_in_parent(study | {"name": "out"}, out.parent).name == "out-2"
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [(name, "custom")]


def test_results_can_be_written_beside_unrelated_files(study, data_file):
    before = data_file.read_bytes()
    assert len(gdbench.run(study, out=data_file.parent).runs) == 4
    assert data_file.read_bytes() == before


def test_study_name_cannot_escape_parent_directory(study, out):
    assert run_in_parent(study | {"name": "../up/=x"}, out) == out / "up-x"


def test_failed_runs_are_retried(study, out, monkeypatch, assert_same_results):
    with monkeypatch.context() as patch:
        patch.setattr(TrainingRun, "run_until_stopped", lambda *arguments, **options: 1 / 0)
        assert set(gdbench.run(study, out=out).runs["status"]) == {"failed"}
    assert_same_results(gdbench.run(study, out=out), gdbench.run(study))


@pytest.mark.parametrize(("phase", "run_count"), [("Tuning step sizes", 0), ("Training", 3)])
def test_interrupt_leaves_resumable_partial_result(study, out, assert_same_results, phase, run_count):
    with pytest.raises(gdbench.Interrupted) as interrupt:
        run_study(
            create_study(study),
            ExecutionOptions(out, listener=InterruptingListener(phase, 3), resume_command="again"),
        )
    partial = gdbench.load(out)
    assert (partial.meta["partial"], partial.meta["resume_command"]) == (True, "again")
    assert len(partial.runs) == len(interrupt.value.results.runs) == run_count
    complete = gdbench.run(study, out=out)
    assert (complete.meta["partial"], count_records(out, "run")) == (False, 4)
    assert_same_results(complete, gdbench.run(study))


def test_seed_is_never_split_across_hosts(study, out, monkeypatch):
    with pytest.raises(gdbench.Interrupted):
        run_study(create_study(study), ExecutionOptions(out, listener=InterruptingListener("Training", 3)))
    for module in (environment, jobs, trials):
        monkeypatch.setattr(module, "get_host_id", lambda: "other")
    results = gdbench.run(study, out=out)
    assert results.runs.groupby("seed")["host"].nunique().tolist() == [1, 1]
    assert len(results.meta["hosts"]) == 2


def test_truncated_journal_resumes_to_same_tables(study, out, tmp_path, assert_same_results):
    complete, journal = gdbench.run(study, out=out), (out / "journal.jsonl").read_bytes()
    for length in [0, 10, *np.random.default_rng(0).integers(len(journal), size=8)]:
        (truncated := tmp_path / str(length)).mkdir()
        (truncated / "journal.jsonl").write_bytes(journal[:length])
        assert_same_results(gdbench.run(study, out=truncated), complete)
        assert len(Journal(truncated / "journal.jsonl").get_records(RunRecord)) == 4


def test_random_kills_lose_no_work(study, out, assert_same_results):
    study |= {"seeds": 40 * KILL_COUNT, "sweep": {"batch_sizes": [8, 32, "full"]}}
    command = [sys.executable, "-c", f"import gdbench; gdbench.run({study!r}, out={str(out)!r})"]
    complete, journal, rng = gdbench.run(study), out / "journal.jsonl", np.random.default_rng(0)

    def get_journal_size():
        return journal.stat().st_size if journal.exists() else 0

    for kill_index in range(KILL_COUNT):
        # The first kill occurs during tuning, and the others during training.
        min_size = get_journal_size() + rng.integers(1, 100_000 if kill_index else 20_000)
        with subprocess.Popen(command) as child:
            while child.poll() is None and (
                get_journal_size() < min_size or (kill_index and not count_records(out, "run"))
            ):
                time.sleep(0.001)
            assert child.poll() is None
            child.kill()
    assert 0 < count_records(out, "run") < len(complete.runs)
    assert_same_results(gdbench.run(study, out=out), complete)


@pytest.mark.parametrize("patch_target", [(Path, "open"), (pd.DataFrame, "to_parquet")])
def test_full_disk_is_reported_and_corrupts_nothing(
    study, out, monkeypatch, assert_same_results, patch_target
):
    initial, original = gdbench.run(study, out=out), getattr(*patch_target)

    def raise_disk_full(owner, *arguments, **options):
        if any(str(argument).endswith(("ab", ".parquet")) for argument in arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(owner, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(*patch_target, raise_disk_full)
        with pytest.raises(InputError, match=r"Cannot write to .*out: No space"):
            gdbench.run(study | {"seeds": 3}, out=out)
    assert_same_results(gdbench.load(out), initial)
    assert not list(out.glob(".draft*"))
    assert len(gdbench.run(study | {"seeds": 3}, out=out).runs) == 6


def test_unwritable_directory_is_reported(study, data_file):
    with pytest.raises(InputError, match=r"Cannot write to .*rows\.npz"):
        gdbench.run(study, out=data_file / "out")


def test_locked_directory_is_rejected(study, out):
    gdbench.run(study, out=out)
    before = read_files(out)
    with ResultStore(out).lock(), pytest.raises(InputError, match="Another gdbench process"):
        gdbench.run(study | {"seeds": 3}, out=out)
    assert read_files(out) == before


def test_newer_format_version_is_rejected(study, out):
    meta = gdbench.run(study, out=out).meta
    (out / "meta.json").write_text(json.dumps(meta | {"format_version": 7}))
    for attempt in (lambda: gdbench.load(out), lambda: gdbench.run(study, out=out)):
        with pytest.raises(InputError, match="format version 7"):
            attempt()


def test_version_1_directory_loads(tmp_path):
    results = gdbench.load(shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "old"))
    assert results.summary["variant"].sort_values().tolist() == ["sgd batch 32", "sgd full"]
    assert results.summary["reached"].tolist() == [1, 1]
    assert "sgd" in results.headline
    assert results.meta == json.loads((tmp_path / "old" / "meta.json").read_text())
    for name in ("runs", "traces", "trials", "coefficients"):
        stored_table = pd.read_parquet(tmp_path / "old" / f"{name}.parquet")
        pd.testing.assert_frame_equal(getattr(results, name)[stored_table.columns], stored_table)


def test_version_1_directory_is_never_extended(study, tmp_path):
    old = shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "old")
    (old / "journal.jsonl").write_text('\n{"kind":"header","key":"header","format_version":1,"settings":{}}')
    before = read_files(old)
    with pytest.raises(InputError, match="earlier version"):
        gdbench.run(study, out=old)
    assert read_files(old) == before


def test_adaptive_seed_count_resumes_to_same_tables(study, out, assert_same_results):
    del study["seeds"]
    with pytest.raises(gdbench.Interrupted):
        run_study(create_study(study), ExecutionOptions(out, listener=InterruptingListener("Training", 13)))
    assert_same_results(gdbench.run(study, out=out), gdbench.run(study))


def test_save_round_trips_and_replaces_no_other_result(study, out):
    results = gdbench.run(study)
    for _ in range(2):
        results.save(out)
    loaded = gdbench.load(out)
    assert loaded.meta == results.meta
    for name in ("runs", "traces", "trials", "coefficients", "summary"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(results, name))
    with pytest.raises(InputError, match="already holds"):
        gdbench.run(study | {"seeds": 1}).save(out)


def test_result_contains_no_directory_or_host_name(study, out, tmp_path):
    results = gdbench.run(study, out=out)
    text = (out / "meta.json").read_text() + results.runs.to_csv()
    assert tmp_path.name not in text
    assert f'"{platform.node()}"' not in text
    assert platform.node() not in set(results.runs["host"])


@pytest.mark.parametrize(
    ("missing_file", "expected_text"), [("meta.json", "has not finished"), ("runs.parquet", "corrupt")]
)
def test_incomplete_directory_is_reported(study, out, missing_file, expected_text):
    gdbench.run(study, out=out)
    (out / missing_file).unlink()
    with pytest.raises(InputError, match=expected_text):
        gdbench.load(out)


def test_result_with_more_seeds_is_archived(study, out):
    study["sweep"] = {"batch_sizes": ["full"]}
    larger = gdbench.run(study | {"seeds": 9}, out=out)
    assert len(gdbench.run(study | {"seeds": None}, out=out).runs) == 6
    pd.testing.assert_frame_equal(gdbench.load(out / "earlier" / "1").runs, larger.runs)
