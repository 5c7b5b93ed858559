"""Test `gdbench track` in temporary repositories, with real processes. No test depends on measured time."""

import json
import os
import platform
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import gdkernels as gk
from gdbench.tracking import check
from gdbench.tracking.git import Repository, TrackedSuite
from gdbench.tracking.workers import WorkerFailure, open_workers, query_workers
from gdbench.tracking.workloads import WORKLOADS, generate_dataset

PROJECT = Path(__file__).resolve().parents[2]
STUDY = """
[data]
source = "rows.npz"

[[variants]]
name = "custom"
solver = "solvers.py:descend"
batch_size = 32
step = 0.02

[[variants]]
name = "[red]built in"
batch_size = 32
step = 0.02
"""
SOLVER = """
from rules import scale

def descend(task, step):
    print("solver output")
    weights = task.weights
    for rows in task.batches():
        weights -= step * scale() * task.gradient(weights, rows)
        yield weights
"""


@pytest.fixture
def study(repo):
    """A user's repository, in which git tracks the code but not the data."""
    X, y = generate_dataset(300, 5, 1, "squared", "float64")
    np.savez(repo.root / "rows.npz", X=X, y=y)
    repo.write_file(".gitignore", "*.npz\n")
    repo.write_file(".gitattributes", "*.py export-ignore\n")
    repo.write_file("study.toml", 'precision = "float64"\n' + STUDY)
    repo.write_file("solvers.py", SOLVER)
    repo.write_file("rules.py", "def scale():\n    return 1.00\n")
    repo.commit_all()
    return repo


def read_verdicts(result):
    rows = [
        line.split(" | ")
        for line in Path(result.output.split("Markdown: ")[1].strip()).read_text("utf-8").splitlines()
    ]
    return {row[0].strip("|` "): row[1].strip(" |") for row in rows if row[0].startswith("| `")}


def test_gradient_error_in_kernel_helper_fails(repo, gdbench):
    for directory in ("bench", "kernels"):
        shutil.copytree(
            PROJECT / directory, repo.root / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
    repo.write_file("results/baseline.json", (PROJECT / "results" / "baseline.json").read_text())
    repo.commit_all()
    result = gdbench("track", "--baseline", "-k", "squared-1")  # also warms the cache
    assert read_verdicts(result) == {"squared-1": "same"}
    repo.replace_text("kernels/gdkernels/losses.py", "2 * (z - y)", "2.02 * (z - y)")
    snapshot = repo.snapshot_files()
    for reference in (["--against", "HEAD", "--only", "accuracy"], ["--baseline"]):
        result = gdbench("track", *reference, "-k", "squared-1")
        assert result.exit_code == 1
        assert read_verdicts(result)["squared-1"] in ("changed", "less accurate")
    assert repo.snapshot_files() == snapshot


def test_gradient_error_in_helper_of_cached_solver_fails(study, gdbench):
    study.write_file(
        "rules.py", "import numba\n\n@numba.njit(cache=True)\ndef scale():\n    return helper()\n"
    )
    study.replace_text("rules.py", "import numba\n", "import numba\nfrom helpers import helper\n")
    study.write_file("helpers.py", "import numba\n\n@numba.njit\ndef helper():\n    return 1.00\n")
    study.commit_all()
    assert gdbench("track", "--only", "accuracy").exit_code == 0
    study.replace_text("helpers.py", "1.00", "0.99")
    snapshot = study.snapshot_files()
    result = gdbench("track", "study.toml", "--against", "main", "--only", "accuracy")
    assert (result.exit_code, read_verdicts(result)["[red]built in"]) == (1, "same")
    assert "crashed" not in result.output
    assert read_verdicts(result)["custom"] in ("changed", "less accurate")
    assert "[red]built in" in result.output
    assert study.snapshot_files() == snapshot


def test_editable_install_does_not_shadow_revision(study, monkeypatch, tmp_path):
    """Editable installs use either sys.path or a finder, so import one package through each."""
    study.write_file(
        "rules.py", "import by_path, by_finder\n\ndef scale():\n    return by_path.A * by_finder.B\n"
    )
    study.write_file("one/by_path.py", "A = 0.5\n")
    study.write_file("two/by_finder/__init__.py", "B = 2.0\n")
    study.commit_all()
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, importlib.machinery as m\n"
        "class Finder:\n"
        "    def find_spec(name, path, target=None):\n"
        f"        return m.PathFinder.find_spec(name, [{str(study.root / 'two')!r}])\n"
        "sys.meta_path.append(Finder)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(study.root / "one")]), os.pathsep)
    suite = TrackedSuite(Repository(study.root), "study.toml")
    # The product is unchanged only if each worker imports both factors from its own tree.
    study.write_file("one/by_path.py", "A = 4.0\n")
    study.write_file("two/by_finder/__init__.py", "B = 4.0\n")
    study.replace_text("rules.py", "by_path.A * by_finder.B", "by_path.A / by_finder.B")
    with open_workers(suite, "HEAD") as workers:
        old, new = query_workers(workers, "accuracy", "custom")
    assert not isinstance(old, WorkerFailure)
    assert old == new


def test_missing_and_crashed_variants_fail(study, gdbench):
    study.replace_text("study.toml", "[red]built in", "renamed")
    study.write_file("rules.py", "import os\n\ndef scale():\n    os._exit(7)\n")
    result = gdbench("track", "--only", "accuracy")
    assert result.exit_code == 1
    assert read_verdicts(result) == {"custom": "crashed", "renamed": "–", "[red]built in": "removed"}
    assert "custom: crashed: the worker process exited with code 7" in result.output
    assert "missing from the working tree" in result.output


@pytest.mark.parametrize("source_file", ["lib/scaling/__init__.py", "a/b/scaling.py", "lib/scaling/inner.py"])
def test_installed_copy_does_not_shadow_either_tree(study, gdbench, monkeypatch, tmp_path, source_file):
    module_path = source_file[source_file.index("scaling") :]
    installed = tmp_path / "site-packages" / module_path
    installed.parent.mkdir(parents=True)
    installed.write_text("def scale():\n    return 1.0\n")
    for name in (source_file, f"build/lib/{module_path}"):
        study.write_file(name, installed.read_text())
    module_name = module_path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    study.write_file("rules.py", f"from {module_name} import scale\n")
    study.commit_all()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), os.pathsep)
    study.replace_text(source_file, "1.0", "0.01")
    assert read_verdicts(gdbench("track", "--only", "accuracy", "-k", "custom")) == {
        "custom": "less accurate"
    }


@pytest.mark.parametrize(
    "source", ["def scale():\n    return 1 / 0\n", "scale = 1\n1 / 0\n"], ids=["run", "import"]
)
def test_crash_names_line_in_library(study, gdbench, source):
    study.write_file("rules.py", source)
    result = gdbench("track", "--only", "accuracy", "-k", "custom")
    assert (result.exit_code, "failed (1 crashed)" in result.output) == (1, True)
    assert "division by zero (rules.py, line 2)" in result.output


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_file_name_that_is_not_utf8_is_accepted(study, gdbench):
    study.write_file(os.fsdecode(b"caf\xe9.py"), "")
    study.commit_all()
    assert gdbench("track", "--only", "accuracy", "-k", "custom").exit_code == 0


def test_unseeded_solver_is_inconclusive(study, gdbench):
    study.write_file("rules.py", "from random import random as scale\n")
    study.commit_all()
    result = gdbench("track", "--only", "accuracy", "-k", "custom")
    assert (result.exit_code, read_verdicts(result)) == (125, {"custom": "inconclusive"})


def test_idle_workers_are_suspended_then_killed(study):
    with open_workers(TrackedSuite(Repository(study.root), "study.toml"), "HEAD") as workers:
        assert all(seconds > 0 for seconds in query_workers(workers, "seconds", "custom"))
        processes = [psutil.Process(worker.process.pid) for worker in workers]
        for process in processes:  # suspending is asynchronous
            assert any(
                process.status() == psutil.STATUS_STOPPED or psutil.wait_procs([process], 0.05)[0]
                for _ in range(200)
            )
    assert not any(process.is_running() for process in processes)


def test_record_and_update_baseline_store_results(study, gdbench, monkeypatch):
    monkeypatch.setattr(check, "INTERIM_SAMPLE_SIZES", (1,))
    assert gdbench("track", "--record", "--update-baseline", "--only", "accuracy").exit_code == 0
    assert gdbench("track", "--record", "-k", "custom").exit_code == 0
    texts = [path.read_text() for path in (study.root / "results" / "history").iterdir()]
    entries = [json.loads(line) for text in texts for line in text.splitlines()]
    [timed_entry] = [entry for entry in entries if entry["seconds"]]
    assert (len(entries), timed_entry["commit"], timed_entry["dirty"]) == (
        3,
        study.run_git("rev-parse", "HEAD"),
        False,
    )
    assert timed_entry["versions"]["numpy"] == np.__version__
    assert str(study.root) not in "".join(texts)
    assert platform.node() not in timed_entry["machine"].values()
    baseline = study.root / "results" / "baseline.json"
    baseline_text = baseline.read_text()
    assert (
        json.loads(baseline_text)["suites"]["study.toml"]["custom"]["train_cost"] == timed_entry["train_cost"]
    )
    study.write_file("rules.py", "raise RuntimeError('broken')\n")
    assert gdbench("track", "--update-baseline").exit_code == 1
    assert baseline.read_text() == baseline_text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--against", "nowhere", "--record"], "Unknown revision 'nowhere'"),
        (["--against=--all"], "Unknown revision '--all'"),
        (["missing.toml"], "Cannot read the study"),
        (["--baseline"], "--update-baseline"),
        (["--baseline", "--against", "HEAD"], "only one of"),
    ],
)
def test_invalid_arguments_exit_without_modifying_files(study, gdbench, arguments, message):
    snapshot = study.snapshot_files()
    result = gdbench("track", *arguments)
    assert (result.exit_code, message in result.output, study.snapshot_files()) == (2, True, snapshot)


@pytest.mark.parametrize(
    ("text", "message"), [("<<<<<<<", "Restore it"), ('{"format_version": 2}', "version 2")]
)
def test_unreadable_baseline_is_not_overwritten(study, gdbench, text, message):
    study.write_file("results/baseline.json", text)
    result = gdbench("track", "--update-baseline")
    assert (result.exit_code, message in result.output) == (2, True)
    assert (study.root / "results" / "baseline.json").read_text() == text


@pytest.mark.parametrize("command", ["track", "history"])
def test_directory_outside_git_is_rejected(repo, gdbench, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = gdbench(command)
    assert (result.exit_code, "is not inside a git repository" in result.output) == (2, True)


def test_workloads_cover_every_loss_and_rule_and_reach_targets():
    assert {workload.rule for workload in WORKLOADS} == set(gk.RULES)
    assert {workload.dataset.loss for workload in WORKLOADS} == set(gk.LOSSES)
    baseline = json.loads((PROJECT / "results" / "baseline.json").read_text())["suites"]["kernels"]
    assert list(baseline) == [workload.name for workload in WORKLOADS]
    assert all(0 < float(accuracy["updates_to_target"]) < np.inf for accuracy in baseline.values())


def test_check_runs_from_hook_in_linked_worktree(study, tmp_path):
    (study.root / "bench mark").mkdir()
    study.run_git("mv", "study.toml", "solvers.py", "rules.py", "bench mark")
    study.run_git("add", "-f", shutil.move(study.root / "rows.npz", study.root / "bench mark"))
    study.commit_all()
    linked = tmp_path / "linked"
    study.run_git("worktree", "add", "-q", str(linked))
    command = [
        sys.executable,
        "-m",
        "gdbench",
        "track",
        "bench mark/study.toml",
        "--only=accuracy",
        "-k",
        "custom",
    ]
    study.write_file(".git/hooks/pre-commit", f"#!/bin/sh\nexec {shlex.join(command)}\n")
    (study.root / ".git/hooks/pre-commit").chmod(0o755)
    (linked / "bench mark" / "rules.py").write_text("def scale():\n    return 0.99\n")
    with pytest.raises(AssertionError, match=r"against HEAD .*: failed \(1 (changed|less accurate)\)"):
        study.run_git("-C", str(linked), "commit", "-qam", "Change the step size")


def test_bisect_skips_commit_with_invalid_study(study, gdbench):
    good_commit = study.run_git("rev-parse", "HEAD")
    study.replace_text("study.toml", "batch_size", "bach_size")
    invalid_commit = study.commit_all()
    assert gdbench("track", "--against", good_commit).exit_code == 2
    study.replace_text("study.toml", "bach_size", "batch_size")
    study.run_git("bisect", "start", study.commit_all(), good_commit)
    assert study.run_git("rev-parse", "HEAD") == invalid_commit
    result = gdbench("track", "--against", good_commit)
    assert (result.exit_code, "bach_size" in result.output, "skip" in result.output) == (125, True, True)
    study.write_file("study.toml", STUDY.replace("descend", "decsend"))
    assert gdbench("track", "--against", good_commit).exit_code == 125


def test_check_runs_without_cache_directory(study, monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("not a directory")
    monkeypatch.setenv("GDBENCH_CACHE", str(tmp_path / "cache"))
    with open_workers(TrackedSuite(Repository(study.root), "study.toml"), "HEAD") as (revision, _):
        assert (revision.working_directory / "solvers.py").read_text() == SOLVER
        caches = [revision.environment[name] for name in ("GDBENCH_CACHE", "NUMBA_CACHE_DIR")]
        for directory in caches:
            Path(directory).mkdir()
    assert not any(map(os.path.exists, [revision.working_directory, *caches]))


def test_concurrent_checks_use_separate_directories(study):
    suite = TrackedSuite(Repository(study.root), "study.toml")
    with open_workers(suite, "HEAD") as (outer_worker, _):
        with open_workers(suite, "HEAD") as (inner_worker, _):
            assert inner_worker.working_directory != outer_worker.working_directory
        assert (outer_worker.working_directory / "solvers.py").exists()


def test_documented_ci_job_installs_gdbench_and_checks_repository(study, gdbench, monkeypatch, tmp_path):
    steps = re.findall(r"^ +- run: (.+)", (PROJECT / "docs" / "tracking.md").read_text("utf-8"), re.MULTILINE)
    install_command, check_command = (shlex.split(step) for step in steps)
    assert install_command[:2] == ["pip", "install"]
    assert (install_command[2].split()[:2], check_command[0]) == (["gdbench", "@"], "gdbench")
    study.run_git("update-ref", "refs/remotes/origin/main", "HEAD")
    monkeypatch.setenv("GITHUB_BASE_REF", "main")
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path))
    assert (
        gdbench(*map(os.path.expandvars, check_command[1:]), "--only=accuracy", "-k", "custom").exit_code == 0
    )
    assert "passed (1 same)" in (tmp_path / "track.md").read_text("utf-8")


@pytest.mark.parametrize("variable", ["PYTHONPYCACHEPREFIX", "NUMBA_CACHE_DIR"])
def test_corrupt_file_in_worker_cache_is_removed(study, monkeypatch, tmp_path, variable):
    monkeypatch.setenv("GDBENCH_CACHE", str(tmp_path / "cache"))
    suite = TrackedSuite(Repository(study.root), "study.toml")
    with open_workers(suite) as [worker]:
        intact, corrupt = (Path(worker.environment[variable], name) for name in ("intact", "corrupt"))
        for path in (intact, corrupt):
            path.write_bytes(b"compiled")
    corrupt.write_bytes(b"comp")
    with open_workers(suite):
        assert (intact.exists(), corrupt.exists()) == (True, False)
