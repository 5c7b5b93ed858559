"""`Procedure`, which selects the trials of a study, and the scheduler that executes and stores them."""

import math
import threading
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import gdkernels as gk
from gdbench.config import DataSpec
from gdbench.data import Dataset
from gdbench.execution.context import ExecutionContext
from gdbench.execution.environment import get_shared_settings
from gdbench.execution.jobs import Executor, Job, LocalExecutor, SeedTrials, TimedRunsJob, TuningJob
from gdbench.execution.tables import MAX_COEFFICIENTS, create_tables
from gdbench.execution.trials import Trial
from gdbench.execution.variants import ResolvedVariant, VariantPlan
from gdbench.progress import ProgressListener
from gdbench.storage.journal import (
    Journal,
    Record,
    ReferenceRecord,
    RunRecord,
    TrialRecord,
    compute_digest,
)
from gdbench.storage.tables import Metadata, ResultTables, TrialRow

MIN_JOB_SECONDS = 0.1
"""Estimated. Cheaper seeds are grouped into one job, since sending it to a worker costs about as much."""
MIN_GRID_SECONDS, MAX_GRID_MODEL_SIZE = 0.003, 100_000
"""A shorter trial does not repay compiling a grid kernel, and a larger model's snapshots fill the memory."""
SLOW_STUDY_SECONDS = 3600
"""The estimated duration from which a study announces how long it may take."""


class Procedure(ABC):
    has_intercept = True

    @abstractmethod
    def validate_variants(self, context: ExecutionContext, plans: Sequence[VariantPlan]) -> None:
        """Raise InputError for what cannot run on this data, before any work is done or file written."""

    @abstractmethod
    def run_trials(self, scheduler: "TrialScheduler") -> None:
        """Execute the work that the journal lacks, and fill in `scheduler.meta`."""

    @abstractmethod
    def create_untuned_trial(
        self, context: ExecutionContext, plan: VariantPlan, step_size: float | None, seed: int
    ) -> Trial:
        """Return one trial over the variant's full budget, for `track`."""


class TrialScheduler:
    """Executes jobs into the journal, and lists the records requested, so tables can be built at any time."""

    def __init__(
        self,
        context: ExecutionContext,
        variants: Sequence[ResolvedVariant],
        meta: Metadata,
        journal: Journal,
        listener: ProgressListener,
        executor: Executor | None = None,
        remaining_study_count: int = 1,
        load_dataset: Callable[[DataSpec], Dataset] | None = None,
    ) -> None:
        """`remaining_study_count` counts this study and the parts after it, which are assumed to be alike."""
        self.context, self.study, self.meta = context, context.study, meta
        self.plans, self.journal, self.listener = list(map(context.plan_variant, variants)), journal, listener
        self.settings_digest = compute_digest(get_shared_settings(context.study, context.dataset))
        self.run_keys: list[str] = []
        self.trial_keys: list[str] = []
        self.reference_record: ReferenceRecord | None = None
        self.reused_run_count, self._completed_seconds, self._has_warned = 0, 0.0, False
        self._executor, self._remaining_study_count = (
            executor or LocalExecutor(context),
            remaining_study_count,
        )
        self._journal_lock, self._first_context, self._load_dataset = threading.Lock(), context, load_dataset

    def load_split(self, seed: int) -> None:
        """Split and preprocess the data again with `seed`, for all later jobs."""
        assert self._load_dataset is not None
        dataset = self._load_dataset(self.study.data_spec.model_copy(update={"seed": seed}))
        self.context = ExecutionContext(self.study, dataset, thread_pool=self.context.thread_pool)
        self._executor.set_context(self.context)

    def start_phase(self, name: str, remaining_seconds: float, stage: str = "") -> None:
        """Report the estimated time left for the whole study, given `remaining_seconds` for this part."""
        later_part_count = self._remaining_study_count - 1
        remaining_seconds += later_part_count * (self._completed_seconds + remaining_seconds)
        if remaining_seconds > SLOW_STUDY_SECONDS and not self._has_warned:
            self._has_warned = True
            self.listener.show_note(
                f"This study is estimated to take {remaining_seconds / 3600:,.0f} hours. Runs are stored "
                "as they finish. Fewer variants or a smaller --epochs shorten it."
            )
        self.listener.start_phase(name, remaining_seconds, stage)

    def run_untimed(
        self, trials: Sequence[Trial], estimated_seconds: Mapping[str, float]
    ) -> list[TrialRecord]:
        """Return the records of these tuning trials. `estimated_seconds` is one trial's cost, by variant."""
        keys, grids = [], defaultdict[str, dict[str, Trial]](dict)
        for trial in trials:
            inputs = trial.describe_inputs()
            keys.append(key := compute_digest(self.settings_digest, inputs, trial.hyperparameters.step_size))
            grids[inputs][key] = trial
            self.trial_keys += [key] * trial.plan.is_tuned
        jobs, separate = [], defaultdict[str, list[tuple[str, Trial]]](list)
        for grid in grids.values():
            pending = [
                item for item in grid.items() if not self.journal.get_succeeded_record(item[0], TrialRecord)
            ]
            # A grid rounds differently, so a resumed study repeats it whole.
            if pending and self._is_grid_faster(pending[0][1], len(grid)):
                jobs.append(
                    TuningJob(grid, len(grid) * estimated_seconds[pending[0][1].plan.name], is_grid=True)
                )
            elif pending:
                separate[pending[0][1].plan.name] += pending
        for name, items in separate.items():
            size = math.ceil(self._executor.min_job_seconds / estimated_seconds[name])
            seconds = None if items[0][1].is_exclusive else estimated_seconds[name]
            jobs += [TuningJob(dict(items[i : i + size]), seconds) for i in range(0, len(items), size)]
        self._execute_jobs(jobs, estimated_seconds)
        return [record for key in keys if isinstance(record := self.journal.records[key], TrialRecord)]

    def _is_grid_faster(self, trial: Trial, step_count: int) -> bool:
        plan, problem = trial.plan, self.context.problem
        is_expensive = trial.estimate_training_seconds() > MIN_GRID_SECONDS
        if not is_expensive or plan.solver or problem.model.size > MAX_GRID_MODEL_SIZE:
            return False
        seconds = gk.estimate_grid_seconds(problem, plan.create_method(trial.hyperparameters), step_count)
        return 1.2 * seconds < step_count * plan.update_seconds  # a grid runs as long as its slowest member

    def _execute_jobs(self, jobs: Sequence[Job], estimated_seconds: Mapping[str, float]) -> None:
        def store_record(record: Record) -> None:
            assert isinstance(record, RunRecord | TrialRecord)
            with self._journal_lock:
                self.journal.append_record(record)
                self._completed_seconds += estimated_seconds[record.row.variant]
                self.listener.advance_progress(estimated_seconds[record.row.variant], record.row.variant)

        if jobs:
            self._executor.execute_jobs(jobs, store_record)

    def run_seeds(
        self,
        trials_by_seed: Mapping[int, Sequence[Trial]],
        min_timing_seconds: float,
        estimated_seconds: Mapping[str, float],
        phase: str | None = "Training",
    ) -> list[RunRecord]:
        """Return the records of these timed trials. `estimated_seconds` is one run's cost, by variant."""
        pending, keys, total_seconds = [], list[str](), 0.0
        for seed, trials in trials_by_seed.items():
            # The hash covers all variants, so all are timed again when any changes, and remain paired.
            by_key = {f"{self.meta.config_hash}/{trial.plan.get_slot(seed)}": trial for trial in trials}
            records = {key: self.journal.get_succeeded_record(key, RunRecord) for key in by_key}
            hosts = {key: record.row.host for key, record in records.items() if record}
            # Runs of one seed from two machines are not paired, so such a seed runs again.
            if len(hosts) < len(by_key) or len(set(hosts.values())) > 1:
                pending.append(SeedTrials(seed, by_key, hosts))
                total_seconds += sum(
                    estimated_seconds[t.plan.name] for k, t in by_key.items() if k not in hosts
                )
            self.reused_run_count += len(hosts)
            keys += by_key
        self.run_keys += keys
        if pending and phase:
            self.start_phase(phase, total_seconds)
        keeps_weights = (
            not self.study.hidden and self.context.model.size * len(self.plans) <= MAX_COEFFICIENTS
        )
        size = max(self._executor.seeds_per_job, int(MIN_JOB_SECONDS * len(pending) / (total_seconds or 1)))
        chunks = (pending[start : start + size] for start in range(0, len(pending), size))
        jobs = [TimedRunsJob(chunk, min_timing_seconds, keeps_weights) for chunk in chunks]
        self._execute_jobs(jobs, estimated_seconds)
        return [record for key in keys if isinstance(record := self.journal.records[key], RunRecord)]

    def collect_tables(self, load_seconds: float) -> ResultTables:
        """Return the tables of the work that has finished so far."""
        order = {plan.name: index for index, plan in enumerate(self.plans)}
        runs = [run for key in self.run_keys if isinstance(run := self.journal.records.get(key), RunRecord)]
        runs.sort(key=lambda run: order[run.row.variant])
        self.meta.variants = list(order)
        trials = self._collect_trials(order)
        return create_tables(
            self._first_context, self.meta, runs, trials, self.reference_record, load_seconds
        )

    def _collect_trials(self, variant_order: Mapping[str, int]) -> list[TrialRow]:
        """Return the finished tuning trials, numbered within each variant."""
        records = map(self.journal.records.get, dict.fromkeys(self.trial_keys))
        rows = [record.row for record in records if isinstance(record, TrialRecord)]
        numbered, counts = [], Counter[str]()
        for row in sorted(rows, key=lambda row: variant_order[row.variant]):
            counts[row.variant] += 1
            numbered.append(row.model_copy(update={"run": f"{row.variant}, trial {counts[row.variant]}"}))
        return numbered
