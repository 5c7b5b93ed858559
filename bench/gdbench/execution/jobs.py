"""Jobs, the indivisible units of work of one process, and the executor for this process."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

import gdkernels as gk
from gdbench.execution.context import POLL_SECONDS, ExecutionContext
from gdbench.execution.environment import get_cpu_name, get_host_id
from gdbench.execution.trials import Trial, extract_trace
from gdbench.storage.journal import Record, RunRecord, TrialRecord, encode_array
from gdbench.storage.tables import RunRow, TrialRow
from gdbench.training.loop import TrialResult
from gdbench.training.runners import GridRunner

EmitRecord: TypeAlias = Callable[[Record], None]


class Job(Protocol):
    @property
    def concurrent_seconds(self) -> float | None:
        """The estimated training time of one of its runs, or None if it must not run beside other jobs."""

    def __call__(self, context: ExecutionContext, emit_record: EmitRecord) -> None:
        """Pass each record to `emit_record` as soon as it is finished."""


class Executor(Protocol):
    seeds_per_job: int
    min_job_seconds: float
    """Estimated. Cheaper work is grouped, since starting a job costs about as much."""

    def execute_jobs(self, jobs: Sequence[Job], emit_record: EmitRecord) -> None: ...

    def set_context(self, context: ExecutionContext) -> None: ...


class LocalExecutor:
    """Executes concurrent jobs on the thread pool, the longest first, and then the others one by one."""

    min_job_seconds = 0.004

    def __init__(self, context: ExecutionContext) -> None:
        self._context, self.seeds_per_job = context, max(5, context.thread_pool.thread_count)

    def set_context(self, context: ExecutionContext) -> None:
        self._context = context

    def execute_jobs(self, jobs: Sequence[Job], emit_record: EmitRecord) -> None:
        concurrent = [job for job in jobs if job.concurrent_seconds is not None]
        concurrent.sort(key=lambda job: job.concurrent_seconds or 0, reverse=True)
        longest = max((job.concurrent_seconds or 0 for job in concurrent), default=0)
        self._context.thread_pool.map(lambda job: job(self._context, emit_record), concurrent, longest)
        for job in jobs:
            if job.concurrent_seconds is None:
                job(self._context, emit_record)


@dataclass(frozen=True)
class TuningJob:
    """Executes untimed trials, by key."""

    trials: dict[str, Trial]
    concurrent_seconds: float | None
    is_grid: bool = False
    """The trials differ only in their step size, and share each pass over the rows."""

    def __call__(self, context: ExecutionContext, emit_record: EmitRecord) -> None:
        grid = _create_grid_runner(context, list(self.trials.values())) if self.is_grid else None
        for index, (key, trial) in enumerate(self.trials.items()):
            if grid:
                grid.step_index = index
            result = trial.execute(context, grid)
            row = TrialRow(**trial.create_row_fields(context, result))
            emit_record(TrialRecord(key=key, row=row, score=trial.score_result(result)))


def _create_grid_runner(context: ExecutionContext, trials: Sequence[Trial]) -> GridRunner:
    trial, methods = trials[0], [trial.plan.create_method(trial.hyperparameters) for trial in trials]
    arguments = [method.step for method in methods], trial.create_initial_weights(context), trial.shuffle_seed
    poll_interval = math.ceil(POLL_SECONDS / trial.plan.update_seconds / 2)
    create_descent = partial(gk.GridDescent, context.problem, methods[0], *arguments)
    return GridRunner(create_descent, trial.plan.count_passes, poll_interval, context.thread_pool.poll)


@dataclass(frozen=True)
class SeedTrials:
    """The timed trials of one seed, by key. They stay on one machine, so that their times are comparable."""

    seed: int
    trials: dict[str, Trial]
    stored_hosts: dict[str, str]
    """The host of each trial that is already stored."""

    def list_pending(self) -> list[tuple[str, Trial]]:
        """Return the trials to run here, rotated by seed so that no variant always runs first."""
        reusable = self.stored_hosts if set(self.stored_hosts.values()) <= {get_host_id()} else {}
        trials, rotation = list(self.trials.items()), self.seed % len(self.trials)
        return [(key, trial) for key, trial in trials[rotation:] + trials[:rotation] if key not in reusable]


@dataclass(frozen=True)
class TimedRunsJob:
    """Trains and evaluates its trials on all cores, and then times each with nothing else running."""

    seeds: Sequence[SeedTrials]
    min_timing_seconds: float
    keeps_weights: bool
    """Store the final weights on the study's first seed."""

    concurrent_seconds = None

    def __call__(self, context: ExecutionContext, emit_record: EmitRecord) -> None:
        pending = [item for seed in self.seeds for item in seed.list_pending()]
        results = _execute_concurrently(context, {key: t for key, t in pending if not t.is_exclusive})
        for key, trial in pending:
            result = trial.execute(context) if trial.is_exclusive else results.pop(key)
            result = trial.measure_time(context, result, self.min_timing_seconds)
            keeps_weights = self.keeps_weights and trial.seed == context.study.first_seed
            record = RunRecord(
                key=key,
                slot=trial.plan.get_slot(trial.seed),
                row=RunRow(**trial.create_row_fields(context, result)),
                cpu=get_cpu_name(),
                trace=extract_trace(result),
                weights=encode_array(result.weights)
                if keeps_weights and result.weights is not None
                else None,
            )
            emit_record(record)


def _execute_concurrently(context: ExecutionContext, trials: dict[str, Trial]) -> dict[str, TrialResult]:
    """Return the result for each key. A deterministic run is trained once, for all of its seeds."""
    cache = context.deterministic_results
    seedless_keys = {key: key.rpartition("/")[0] for key, t in trials.items() if t.plan.is_deterministic}
    distinct = {
        seedless_keys.get(key, key): t for key, t in trials.items() if seedless_keys.get(key) not in cache
    }
    seconds = {
        key: t.estimate_training_seconds() + 10 * t.plan.evaluation_seconds for key, t in distinct.items()
    }
    order = sorted(distinct, key=seconds.__getitem__, reverse=True)
    longest = max(seconds.values(), default=0)
    executed = context.thread_pool.map(lambda key: distinct[key].execute(context), order, longest)
    new_results, results = dict(zip(order, executed, strict=True)), {}
    for key in trials:
        distinct_key = seedless_keys.get(key, key)
        results[key] = new_results.pop(distinct_key) if distinct_key in new_results else cache[distinct_key]
        if key in seedless_keys:
            cache[distinct_key] = replace(results[key], eval_seconds=0.0)
    return results
