"""Count the speed check's false positives and false negatives, and pytest-benchmark's on the same tries.

    python tests/speed/calibrate.py [--tries 20]

A scratch repository holds a copy of gdbench with one workload. An injected slowdown gives the working
tree's copy more epochs to train, so the kernels do that much more real work.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from gdbench.config import Thresholds
from gdbench.execution.environment import get_cpu_name
from gdbench.tracking.check import RegressionCheck
from gdbench.tracking.git import Repository, TrackedSuite
from gdbench.tracking.workers import open_workers

PROJECT = Path(__file__).resolve().parents[2]
WORKLOADS_PATH = Path("bench", "gdbench", "tracking", "workloads.py")
EPOCHS = 20
CASES = {
    "unchanged": (0, False),
    "10% slower": (0.10, False),
    "5% slower": (0.05, False),
    "unchanged, busy machine": (0, True),
}
ONE_WORKLOAD = """
DATASET = SyntheticDataset(2_400, 100, 10, "softmax", "float32", 1.2)
WORKLOADS = (Workload("injected", DATASET, 32, 0.02, epochs={}),)
"""
# The same training as the workload's.
BENCHMARK = """
from gdbench.tracking.workloads import WORKLOADS


def test_training(benchmark):
    [workload] = WORKLOADS
    descent = workload.create_descent(*workload.dataset.generate_arrays())
    count = workload.epochs * descent.updates_per_epoch
    benchmark.pedantic(descent.train_until, (count,), setup=descent.reset_state, rounds=100, warmup_rounds=1)
"""
# Identifying the CPU would take longer than the benchmark.
CONFTEST = """
def pytest_benchmark_generate_machine_info():
    return {}
"""


def create_repository(root):
    for directory in ("bench", "kernels"):
        shutil.copytree(PROJECT / directory, root / directory, ignore=shutil.ignore_patterns("__pycache__"))
    (root / "test_training.py").write_text(BENCHMARK)
    (root / "conftest.py").write_text(CONFTEST)
    inject_slowdown(root, 0)
    identity = ["-c", "user.name=calibration", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Unchanged"]):
        subprocess.run(["git", *command], cwd=root, check=True)
    return Repository(root)


def inject_slowdown(root, slowdown):
    source = (PROJECT / WORKLOADS_PATH).read_text(encoding="utf-8")
    (root / WORKLOADS_PATH).write_text(source + ONE_WORKLOAD.format(round(EPOCHS * (1 + slowdown))), "utf-8")


def run_speed_check(repository):
    """Return the result of `gdbench track --only speed`, and the environment of the working tree's worker."""
    with open_workers(TrackedSuite(repository), repository.resolve_commit("HEAD")) as workers:
        [result] = RegressionCheck(workers, Thresholds()).measure_workloads(accuracy=False)
        if result.ratio is None:
            sys.exit(f"The workload did not run: {result.note}")
        return result, workers[-1].environment


def run_pytest_benchmark(root, environment, *, save):
    """Return whether it reports a regression from the saved run, if any. With `save`, replace that run."""
    saved, latest = root / "saved.json", root / "latest.json"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_benchmark.plugin", "--assert=plain"]
    command += [f"--benchmark-json={latest}", "test_training.py"]
    if saved.exists():
        command += [f"--benchmark-compare={saved}", "--benchmark-compare-fail=median:5%"]
    paths = os.pathsep.join(str(root / directory) for directory in ("bench", "kernels"))
    environment = environment | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    failed = "Performance has regressed" in process.stdout + process.stderr
    if process.returncode and not failed:
        sys.exit(process.stdout + process.stderr)
    if save:
        latest.replace(saved)
    return failed


@contextlib.contextmanager
def run_background_load():
    """Run a process that occupies a core and copies enough memory to evict the CPU caches."""
    program = "data = bytearray(62_400_000)\nwhile True: bytes(data)"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            yield
        finally:
            process.kill()


def run_calibration(repository, try_count):
    verdicts, ratios, failures = defaultdict(Counter), defaultdict(list), Counter()
    _, environment = run_speed_check(repository)  # compiles both revisions
    for is_busy in (False, True):
        with run_background_load() if is_busy else contextlib.nullcontext():
            # pytest-benchmark always compares with the latest unchanged run under the same load.
            inject_slowdown(repository.root, 0)
            run_pytest_benchmark(repository.root, environment, save=True)
            for case in [case for case in CASES if CASES[case][1] == is_busy] * try_count:
                start, slowdown = time.perf_counter(), CASES[case][0]
                inject_slowdown(repository.root, slowdown)
                result, _ = run_speed_check(repository)
                failed = run_pytest_benchmark(repository.root, environment, save=not slowdown)
                verdicts[case][result.verdict.value] += 1
                ratios[case].append(result.ratio.value)
                failures[case] += failed
                ratio = f"{result.ratio.value:.3f} ({result.ratio.low:.3f}-{result.ratio.high:.3f})"
                pytest_status = f"pytest-benchmark {'fails' if failed else 'passes'}"
                seconds = time.perf_counter() - start
                print(f"{case}: {result.verdict} {ratio}; {pytest_status}; {seconds:.1f} s", file=sys.stderr)
    return verdicts, ratios, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tries", type=int, default=20, help="for each of the four cases (default: 20)")
    try_count = parser.parse_args().tries
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ["GDBENCH_CACHE"] = str(Path(scratch, "cache"))
        verdicts, ratios, failures = run_calibration(
            create_repository(Path(scratch, "project").resolve()), try_count
        )
    print(f"{get_cpu_name()}, {os.cpu_count()} cores, one thread\n")
    print("| code | tries | median ratio | `gdbench track` says | pytest-benchmark fails |")
    print("| --- | --- | --- | --- | --- |")
    for case in CASES:
        counts = ", ".join(f"{count} `{verdict}`" for verdict, count in verdicts[case].most_common())
        print(f"| {case} | {try_count} | {median(ratios[case]):.3f} | {counts} | {failures[case]} |")


if __name__ == "__main__":
    main()
