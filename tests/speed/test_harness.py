"""Benchmark the harness: overhead per run, the speed-up from a second worker, and peak memory.

Each case stores its measurement and its target in `extra_info`, and asserts only that the work was done.
"""

import subprocess
import sys

import numpy as np
import pytest

import gdbench
import gdkernels as gk
from peers.timing import time_call

pytestmark = pytest.mark.benchmark(group="harness")


def generate_classes(row_count, feature_count, output_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, feature_count), np.float32)
    scores = X @ rng.standard_normal((feature_count, output_count), np.float32) * (2 / feature_count**0.5)
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)


def benchmark_once(benchmark, function):
    seconds, result = time_call(benchmark.pedantic, function, rounds=1)
    return result, seconds


def report_metrics(benchmark, **metrics):
    benchmark.extra_info.update(metrics)
    print(f"\n{benchmark.name}:", *(f"{name} {value:.4g}" for name, value in metrics.items()), sep="\n  ")


@pytest.mark.parametrize("variant_count", [4, 100])
def test_2000_short_runs(benchmark, tmp_path, variant_count):
    X, y = generate_classes(1_000, 10, 3)
    step_sizes = np.geomspace(0.01, 0.5, variant_count // 4) if variant_count > 4 else None
    options = {"step": step_sizes, "epochs": 20, "threads": 1}
    gdbench.compare(X, y, seeds=1, epochs=20, threads=1).save(tmp_path / "warm")
    results, seconds = benchmark_once(
        benchmark,
        lambda: gdbench.compare(X, y, seeds=2_000 // variant_count, out=tmp_path / "out", **options),
    )
    assert len(results.runs) == 2_000
    report_seconds, _ = time_call(results.save, tmp_path / "copy")
    overhead_seconds = seconds - results.runs["train_seconds"].sum()
    report_metrics(
        benchmark,
        ms_per_run=(overhead_seconds - report_seconds) / 2,
        ms_per_run_with_report=overhead_seconds / 2,
        target_ms=5,
        report_mb=(tmp_path / "out" / "report.html").stat().st_size / 1e6,
        target_mb=10,
    )


@pytest.mark.skipif(gk.count_usable_cores() < 2, reason="needs two cores")
def test_two_workers_against_one(benchmark):
    pytest.importorskip("distributed")
    X, y = generate_classes(60_000, 300, 10)
    options = {"seeds": 20, "gap": 5e-3, "threads": 1}
    gdbench.compare(X, y, **options | {"seeds": 1, "epochs": 1})
    serial_seconds, serial = time_call(gdbench.compare, X, y, workers=1, **options)
    parallel, parallel_seconds = benchmark_once(
        benchmark, lambda: gdbench.compare(X, y, workers=2, **options)
    )
    assert serial.runs["train_cost"].equals(parallel.runs["train_cost"])
    report_metrics(
        benchmark, one_worker_seconds=serial_seconds, speed_up=serial_seconds / parallel_seconds, target=1.7
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_of_compare(benchmark, tmp_path):
    X, y = generate_classes(410_000, 300, 10)
    np.savez(tmp_path / "large.npz", X=X, y=y)
    code = (
        "import pathlib, gdbench.cli\n"
        "try: gdbench.cli.main()\n"
        "finally: print(pathlib.Path('/proc/self/status').read_text().partition('VmHWM:')[2].split()[0])"
    )
    command = [sys.executable, "-c", code, "compare", "large.npz", "--seeds", "2"]
    process, _ = benchmark_once(
        benchmark, lambda: subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    )
    assert len(gdbench.load(tmp_path / "results" / "large").runs) == 8
    peak_bytes = int(process.stdout.split()[-1]) * 1024
    report_metrics(benchmark, peak_mb=peak_bytes / 1e6, target_mb=3 * X.nbytes / 1e6 + 500)
