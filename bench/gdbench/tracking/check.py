"""Measure accuracy on fixed seeds, and speed in alternating rounds on new pairs of processes."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise
from statistics import median
from typing import Any

from gdbench.analysis.intervals import ConfidenceInterval, estimate_geometric_mean
from gdbench.config import Thresholds
from gdbench.errors import InputError
from gdbench.formatting import format_count
from gdbench.progress import ProgressListener
from gdbench.tracking.accuracy import Accuracy
from gdbench.tracking.verdicts import (
    Verdict,
    WorkloadResult,
    classify_accuracy,
    classify_speed,
    describe_tuned_change,
)
from gdbench.tracking.workers import Query, RevisionWorker, WorkerFailure, pin_to_core, query_workers

INTERIM_SAMPLE_SIZES = (5, 10, 20)
"""After each of these numbers of process pairs, workloads with a verdict are no longer timed."""
MIN_ROUNDS, MAX_ROUNDS = 3, 15
ROUNDS_BUDGET_SECONDS = 0.5
"""Per workload and process pair, so slow workloads get fewer rounds."""
MIN_ROUND_SECONDS = 1e-3
ALL_WORKLOADS = "all"
"""The name of the only result if the working tree fails to list its workloads."""


@dataclass
class RegressionCheck:
    """Measures the working tree (the last of `workers`) against a revision, against a baseline, or alone."""

    workers: Sequence[RevisionWorker]
    thresholds: Thresholds
    patterns: Sequence[str] = ()
    """Glob patterns that select workloads by name. Empty selects all."""
    baseline: Mapping[str, Accuracy] | None = None
    listener: ProgressListener = field(default_factory=ProgressListener)
    results: dict[str, WorkloadResult] = field(default_factory=dict, init=False)
    pending: dict[str, Sequence[RevisionWorker]] = field(default_factory=dict, init=False)
    """The workloads that are still being measured, and the workers that can run them."""

    def measure_workloads(self, *, accuracy: bool = True, speed: bool = True) -> list[WorkloadResult]:
        """Return a result for each selected workload of the working tree or the reference."""
        self._match_workloads()
        if accuracy:
            self.listener.start_phase("Compiling changed code and checking accuracy", len(self.pending))
            for name in list(self.pending):
                self._measure_accuracy(name)
                self.listener.advance_progress(1)
        if speed:
            self._measure_speed()
        return list(self.results.values())

    def _match_workloads(self) -> None:
        """Fill `results` and `pending` by matching the working tree's workloads with the reference's."""
        responses = query_workers(self.workers, "names")
        names = responses[-1]
        if isinstance(names, WorkerFailure):
            if names.is_input_error:
                raise InputError(names.reason)
            self.results[ALL_WORKLOADS] = WorkloadResult(
                ALL_WORKLOADS, Verdict.CRASHED, f"crashed: {names.reason}"
            )
            return
        has_revision = len(responses) > 1
        reference = responses[0] if has_revision or self.baseline is None else list(self.baseline)
        reference_names = [] if isinstance(reference, WorkerFailure) else reference
        for name in select_workloads(list(dict.fromkeys([*names, *reference_names])), self.patterns):
            result = self.results[name] = WorkloadResult(name)
            if name not in names:
                result.add_verdict(Verdict.REMOVED, "missing from the working tree")
                continue
            self.pending[name] = self.workers if name in reference_names else self.workers[-1:]
            if isinstance(reference, WorkerFailure):
                result.add_verdict(Verdict.INCONCLUSIVE, f"the revision cannot run: {reference.reason}")
            elif name not in reference_names and has_revision:
                result.note = "not in the revision, so not compared"
            elif name not in reference_names:
                result.add_verdict(Verdict.CHANGED, "not in the baseline")

    def _query_workload(
        self, workers: Sequence[RevisionWorker], query: Query, name: str, repeat_count: int = 1
    ) -> list[Any] | None:
        """Return the responses, or None after a failure. If only the revision fails, `name` stays pending."""
        responses = query_workers(workers, query, name, repeat_count)
        pairs = zip(workers, responses, strict=True)
        failures = {worker: response for worker, response in pairs if isinstance(response, WorkerFailure)}
        if failure := failures.get(self.workers[-1]):
            self.results[name].add_verdict(Verdict.CRASHED, f"crashed: {failure.reason}")
            del self.pending[name]
        elif failure := failures.get(self.workers[0]):
            self.results[name].add_verdict(Verdict.INCONCLUSIVE, f"the revision crashed: {failure.reason}")
            self.pending[name] = self.workers[-1:]
        return None if failures else responses

    def _measure_accuracy(self, name: str) -> None:
        responses = None
        while responses is None:
            if name not in self.pending:
                return
            responses = self._query_workload(self.pending[name], "accuracy", name)
        result = self.results[name]
        is_paired = len(responses) > 1
        before = Accuracy.from_rows(responses[0]) if is_paired else (self.baseline or {}).get(name)
        result.before, result.after = before, Accuracy.from_rows(responses[-1])
        if before is None:
            return
        verdict = classify_accuracy(before, result.after, self.thresholds)
        if is_paired and verdict != Verdict.SAME and not self._is_deterministic(name, before):
            result.add_verdict(Verdict.INCONCLUSIVE, "the revision is not deterministic; seed its generator")
        else:
            result.add_verdict(verdict, describe_tuned_change(before, result.after, self.thresholds))

    def _is_deterministic(self, name: str, before: Accuracy) -> bool:
        """Return whether the revision reproduces `before`. An unseeded solver differs without any change."""
        responses = self._query_workload(self.workers[:1], "accuracy", name)
        if responses is None:
            return True
        return classify_accuracy(before, Accuracy.from_rows(responses[0]), self.thresholds) == Verdict.SAME

    def _measure_speed(self) -> None:
        seconds: dict[str, list[float]] = {name: [] for name in self.pending}
        ratios: dict[str, list[float]] = {name: [] for name in self.pending}
        # Bonferroni correction: each interim analysis of each workload can give a false positive.
        interval_count = len(INTERIM_SAMPLE_SIZES) * len(self.pending)
        for start_index, sample_size in pairwise((0, *INTERIM_SAMPLE_SIZES)):
            if not self.pending:
                break
            undecided = format_count(len(self.pending), "undecided workload")
            phase = f"Timing {undecided} for longer" if start_index else "Timing"
            self.listener.start_phase(phase, (sample_size - start_index) * len(self.pending))
            for pair_index in range(start_index, sample_size):
                for name in list(self.pending):
                    if rounds := self._time_rounds(name, pair_index):
                        seconds[name].append(median(times[-1] for times in rounds))
                        ratios[name].append(median(times[-1] / times[0] for times in rounds))
                    self.listener.advance_progress(1)
                # Rounds in one process have the same memory layout, so only new processes are independent.
                for worker in self.workers:
                    worker.stop_process()
            for name in list(self.pending):
                self.results[name].seconds = median(seconds[name])
                ratio = estimate_geometric_mean(ratios[name], interval_count)
                self._record_speed(name, ratio, is_final=sample_size == INTERIM_SAMPLE_SIZES[-1])

    def _record_speed(self, name: str, ratio: ConfidenceInterval, *, is_final: bool) -> None:
        """Record `ratio` and its verdict. An inconclusive workload stays pending unless `is_final`."""
        if len(self.pending[name]) > 1:
            self.results[name].ratio = ratio
            verdict = classify_speed(ratio, self.thresholds)
            is_inconclusive = verdict == Verdict.INCONCLUSIVE
            if is_inconclusive and not is_final:
                return
            self.results[name].add_verdict(verdict, "the timings are too noisy" if is_inconclusive else "")
        del self.pending[name]

    def _time_rounds(self, name: str, pair_index: int) -> list[list[float]] | None:
        """Return seconds by round and worker, or None after a failure."""
        workers = self.pending[name]
        if (warmup_seconds := self._query_workload(workers, "seconds", name)) is None:
            return None
        repeat_count = math.ceil(MIN_ROUND_SECONDS / max(*warmup_seconds, MIN_ROUND_SECONDS / 100))
        rounds: list[list[float]] = []
        # A round that exceeds the budget is long enough to need neither repetition nor a warm CPU cache.
        min_rounds = MIN_ROUNDS if max(warmup_seconds) < ROUNDS_BUDGET_SECONDS else 0
        deadline = time.perf_counter() + ROUNDS_BUDGET_SECONDS
        with pin_to_core(workers, pair_index // 2):
            while len(rounds) <= (MAX_ROUNDS if time.perf_counter() < deadline else min_rounds):
                times = {}
                # Strict alternation gives both workers the same CPU cache state.
                for worker in reversed(workers) if pair_index % 2 else workers:
                    if (responses := self._query_workload([worker], "seconds", name, repeat_count)) is None:
                        return None
                    times[worker] = responses[0]
                rounds.append([times[worker] for worker in workers])
        # The first round follows the warm-up, in which both workers ran concurrently.
        return rounds[1:] or rounds


def select_workloads(names: list[str], patterns: Sequence[str]) -> list[str]:
    """Return the `names` that equal or match one of the glob `patterns`, or all if there is no pattern."""
    selected_names: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(f"No workload matches {pattern!r}. The workloads are: {', '.join(names)}.")
        selected_names |= matches
    return [name for name in names if not patterns or name in selected_names]
