"""Test rounds and verdicts with fake workers, whose times come from a seeded noise model."""

import math
from collections import Counter

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gdbench.analysis.intervals import ConfidenceInterval
from gdbench.config import Thresholds
from gdbench.errors import InputError
from gdbench.tracking import check, clock
from gdbench.tracking.accuracy import Accuracy
from gdbench.tracking.check import INTERIM_SAMPLE_SIZES, MAX_ROUNDS, RegressionCheck
from gdbench.tracking.summary import format_markdown
from gdbench.tracking.verdicts import (
    Verdict,
    WorkloadResult,
    classify_accuracy,
    classify_speed,
    get_worst_verdict,
)
from gdbench.tracking.workers import WorkerFailure
from gdbench.tracking.workloads import interpolate_updates_to_target

DEFAULT_THRESHOLDS = Thresholds()


class FakeWorker:
    """Log times have a random bias per process and noise per round. One round in ten is an outlier."""

    def __init__(
        self, seconds, bias_std=0.005, seed=0, results=((1.0, 0.1, 50),), failing_queries=(), log=None
    ):
        self.seconds, self.bias_std = seconds, bias_std
        self.results, self.failing_queries = results, failing_queries
        self.rng, self.log = np.random.default_rng(seed), [] if log is None else log
        self.bias, self.process_count, self.thread_count = None, 0, 1
        self.cores, self.cores_by_round = None, []

    def send_request(self, request):
        self.request = request
        if self.bias is None:
            self.bias, self.process_count = self.rng.normal(0, self.bias_std), self.process_count + 1

    def receive_response(self):
        query, name, _ = self.request
        self.log.append((self, query, name))
        if query in self.failing_queries:
            return WorkerFailure("ValueError: broken")
        if query == "seconds":
            self.cores_by_round.append(self.cores)
            noise = self.rng.normal(self.bias, 0.02) + (self.rng.random() < 0.1)
            return self.seconds[name] * math.exp(noise)
        return list(self.seconds) if query == "names" else self.results

    def set_affinity(self, cores):
        self.cores = cores

    def stop_process(self):
        self.bias = None


@pytest.fixture(autouse=True)
def no_deadline(monkeypatch):
    monkeypatch.setattr(check, "ROUNDS_BUDGET_SECONDS", math.inf)


def run_check(*workers, thresholds=DEFAULT_THRESHOLDS, **options):
    results = RegressionCheck(workers, thresholds, **options).measure_workloads()
    return {result.workload: result for result in results}


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "same"), (1.01, "same"), (1.05, "slower"), (1.1, "slower"), (0.9, "faster")]
)
def test_verdict_matches_true_ratio(factor, verdict):
    pairs = [
        (FakeWorker({"a": 0.01}, seed=seed), FakeWorker({"a": 0.01 * factor}, seed=99 + seed))
        for seed in range(40)
    ]
    assert Counter(run_check(*pair)["a"].verdict for pair in pairs)[verdict] >= 39


def test_false_positive_rate_is_controlled_across_workloads():
    seconds = dict.fromkeys("abcdefghij", 0.01)
    checks = [
        run_check(FakeWorker(seconds, 0.04, seed), FakeWorker(seconds, 0.04, 99 + seed)) for seed in range(20)
    ]
    assert sum(any(result.verdict == "slower" for result in results.values()) for results in checks) <= 1


def test_sample_size_grows_before_inconclusive_verdict():
    quiet, noisy = ([FakeWorker({"a": 0.01}, bias_std, seed) for seed in (2, 3)] for bias_std in (0.001, 0.5))
    assert (run_check(*quiet)["a"].verdict, quiet[0].process_count) == ("same", INTERIM_SAMPLE_SIZES[0])
    assert run_check(*noisy)["a"].verdict == "inconclusive"
    assert noisy[0].process_count == INTERIM_SAMPLE_SIZES[-1]


@pytest.mark.skipif(not hasattr(psutil.Process, "cpu_affinity"), reason="macOS cannot pin a process")
def test_single_threaded_workers_are_pinned_to_same_core():
    before, after = FakeWorker({"a": 1}), FakeWorker({"a": 1}, seed=1)
    run_check(before, after)
    assert before.cores_by_round == after.cores_by_round
    assert [len(cores) for cores in before.cores_by_round[1 : MAX_ROUNDS + 2]] == [1] * 16
    assert before.cores == after.cores == psutil.Process().cpu_affinity()


def test_workers_alternate_and_swap_order_between_pairs():
    log = []
    old, new = (FakeWorker({"a": 0.01}, 0, seed, log=log) for seed in (0, 1))
    run_check(old, new)
    order, round_count = [worker for worker, query, _ in log if query == "seconds"], MAX_ROUNDS + 1
    warmup = [old, new]
    assert (
        order[: 4 + 4 * round_count] == warmup + [old, new] * round_count + warmup + [new, old] * round_count
    )


def test_custom_thresholds_allow_larger_changes():
    workers = FakeWorker({"a": 0.01}), FakeWorker({"a": 0.0106}, seed=1, results=[(1.0001, 0.1, 50)])
    assert run_check(*workers, thresholds=Thresholds(slowdown=0.2, tolerance=1e-3))["a"].verdict == "same"


def test_removed_workload_fails_and_new_one_has_no_verdict():
    results = run_check(
        FakeWorker({"removed": 0.01, "common": 0.01}), FakeWorker({"common": 0.01, "new": 0.01}, seed=1)
    )
    assert {name: result.verdict for name, result in results.items()} == {
        "common": "same",
        "new": None,
        "removed": "removed",
    }
    assert get_worst_verdict([results["new"].verdict]).exit_code == 125


@pytest.mark.parametrize("query", ["names", "accuracy", "seconds"])
def test_crash_never_passes(query):
    for workers, exit_code in (([(), [query]], 1), ([[query], ()], 125), ([[query], [query]], 1)):
        [result] = run_check(
            *(FakeWorker({"a": 0.01}, failing_queries=failing_queries) for failing_queries in workers)
        ).values()
        assert (result.verdict.exit_code, "broken" in result.note) == (exit_code, True)


def test_baseline_must_contain_exactly_the_workloads():
    accuracy = Accuracy.from_rows([(1.0, 0.1, 50)])
    results = run_check(
        FakeWorker({"common": 0.01, "new": 0.01}), baseline={"common": accuracy, "removed": accuracy}
    )
    assert [result.verdict for result in results.values()] == ["same", "changed", "removed"]


def test_patterns_select_workloads():
    worker = FakeWorker({"a-1": 0.01, "a-2": 0.01, "[b]": 0.01, "c": 0.01})
    assert list(run_check(worker, patterns=["a-*", "[b]"])) == ["a-1", "a-2", "[b]"]
    with pytest.raises(InputError, match=r"No workload matches 'x'.*a-1, a-2"):
        run_check(worker, patterns=["a-*", "x"])


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ((1 + 1e-12, 0.1, 50), "same"),
        ((1 - 1e-6, 0.1, 50), "changed"),
        ((1 + 1e-6, 0.1, 50), "less accurate"),
        ((0.9, 0.11, 40), "changed"),
        ((1, 0.11, 40), "less accurate"),
        ((1, 0.1, math.inf), "less accurate"),
        ((math.nan, 0.1, 50), "less accurate"),
    ],
)
def test_accuracy_verdicts(after, verdict):
    assert (
        classify_accuracy(Accuracy.from_rows([(1, 0.1, 50)]), Accuracy.from_rows([after]), DEFAULT_THRESHOLDS)
        == verdict
    )


@pytest.mark.parametrize(("shift", "min_count", "max_count"), [(-10, 0, 0), (0, 0, 15), (10, 295, 300)])
def test_less_accurate_means_worse_beyond_seed_noise(shift, min_count, max_count):
    rng, means = np.random.default_rng(0), np.array([1, 0.1, 50])

    def sample_accuracy(mean_shift):
        return Accuracy.from_rows((means * (1 + 0.02 * rng.normal(mean_shift, 1, (3, 3)))).tolist())

    counts = Counter(
        classify_accuracy(sample_accuracy(0), sample_accuracy(shift), DEFAULT_THRESHOLDS) for _ in range(300)
    )
    assert min_count <= counts["less accurate"] == 300 - counts["changed"] <= max_count


@pytest.mark.parametrize(
    ("last_row", "verdict"), [((1, 0.1, math.inf), "changed"), ((math.inf,) * 3, "less accurate")]
)
def test_one_missed_target_is_noise_but_one_divergence_is_not(last_row, verdict):
    after = Accuracy.from_rows([(1, 0.1, 50), (1, 0.1, 50), last_row])
    assert classify_accuracy(Accuracy(1, 0.1, 50), after, DEFAULT_THRESHOLDS) == verdict


@given(st.floats(0.5, 2), st.floats(1, 2))
def test_pass_excludes_slowdown_and_failure_excludes_no_change(value, width):
    ratio = ConfidenceInterval(value, value / width, value * width)
    verdict = classify_speed(ratio, DEFAULT_THRESHOLDS)
    assert verdict.exit_code != 0 or ratio.high < 1.05
    assert verdict != "slower" or ratio.low > 1
    assert verdict != "inconclusive" or width > 1.02


def test_updates_to_target_uses_last_crossing():
    assert interpolate_updates_to_target([0, 10, 20, 30], [4, 1, 3, 1], 2) == 25
    assert interpolate_updates_to_target([0, 10, 20], [4, 1, 3], 2) == math.inf


def test_markdown_escapes_workload_names():
    before, after = Accuracy.from_rows([(2, 0, 10)]), Accuracy.from_rows([(2.1, 0.5, math.inf)])
    result = WorkloadResult(
        "<b>|`x`\n@all", Verdict.LESS_ACCURATE, "", 0.002, ConfidenceInterval(1, 0.99, 1.01), before, after
    )
    lines = format_markdown("study", [result], DEFAULT_THRESHOLDS).splitlines()
    assert lines[0] == "### `study`: failed (1 less accurate)."
    assert lines[4] == (
        r"| `` <b>\|`x`\n@all `` | less accurate | 2 ms | 1.000 | 0.990–1.010 "
        "| 2.1 (+5%) | 0.5 (was 0) | never (was 10) |"
    )


@pytest.mark.parametrize(
    ("elapsed", "thread_cpu", "process_cpu", "queued", "expected"),
    [(10, 10, 10, 0, 10), (25, 10, 10, 15, 10), (30, 10, 10, 15, 15), (25, 1, 10, 2, 10), (6, 5, 10, 0, 6)],
    ids=["idle", "busy", "busy and sleeping", "busy on another thread", "parallel"],
)
def test_round_timer_subtracts_run_queue_delay(
    monkeypatch, tmp_path, elapsed, thread_cpu, process_cpu, queued, expected
):
    statistics = tmp_path / "schedstat"
    statistics.write_text("0 0 0")
    monkeypatch.setattr(clock, "SCHEDULER_STATISTICS", statistics)
    for name, reading in (
        ("perf_counter", elapsed),
        ("thread_time", thread_cpu),
        ("process_time", process_cpu),
    ):
        monkeypatch.setattr(clock, name, iter([0, reading]).__next__)
    with clock.RoundTimer(thread_count=1) as timer:
        statistics.write_text(f"0 {queued * 10**9} 0")
    assert timer.seconds == expected
