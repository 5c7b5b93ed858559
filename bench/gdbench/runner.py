"""Runs a study: loads its data, claims its directory, executes it and its parts, and stores the tables."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gdkernels as gk
from gdbench import data
from gdbench.config import DataSpec, Study
from gdbench.config.files import get_custom_rules
from gdbench.config.study import create_directory_name
from gdbench.config.variant import get_function_name
from gdbench.errors import InputError, raise_if_out_of_memory, translate_memory_errors
from gdbench.execution.context import ExecutionContext
from gdbench.execution.environment import get_shared_settings
from gdbench.execution.jobs import Executor, LocalExecutor
from gdbench.execution.procedure import Procedure, TrialScheduler
from gdbench.execution.tables import create_empty_tables, create_metadata
from gdbench.execution.thread_pool import ThreadPool
from gdbench.execution.variants import ResolvedVariant, find_full_batch_duplicates, resolve_variants
from gdbench.experiments import STUDY_TYPES
from gdbench.formatting import format_variant_name
from gdbench.plugins import format_failure
from gdbench.progress import ProgressListener
from gdbench.results import Interrupted, Results
from gdbench.storage.journal import Journal
from gdbench.storage.store import DirectoryOccupiedError, ResultStore
from gdbench.storage.tables import Metadata, RaceSettings, ResultTables
from gdbench.training.timing import Timer


@dataclass(frozen=True)
class ExecutionOptions:
    """Where a study runs and is stored. Nothing here changes its costs or errors."""

    output_directory: Path | None = None
    """With neither this nor `parent_directory`, nothing is written."""
    parent_directory: Path | None = None
    """Without `output_directory`, a free subdirectory of this one is used, named after the study."""
    worker_count: int | None = None
    scheduler_address: str | None = None
    listener: ProgressListener = field(default_factory=ProgressListener)
    resume_command: str | None = None
    on_stored: Callable[[Results], None] = lambda results: None
    """Receives the results as soon as they are stored, before the report is drawn."""

    def __post_init__(self) -> None:
        if self.worker_count is not None and self.scheduler_address is not None:
            raise InputError("Specify either workers or scheduler, not both.")
        if self.worker_count is not None and not (
            isinstance(self.worker_count, int) and self.worker_count >= 1
        ):
            raise InputError(f"workers must be an integer of at least 1, got {self.worker_count!r}.")
        if (self.worker_count or self.scheduler_address) and find_spec("distributed") is None:
            raise InputError('Workers need Dask, the "cluster" extra: pip install "dask[distributed]"')


@dataclass(frozen=True)
class _PartInfo:
    """What a part of a study needs to know about its parent."""

    directory_name: str | None = None
    parent_dataset_name: str | None = None
    """The data set whose notes the user has already seen."""
    remaining_count: int = 1
    """This part and the later ones."""


def run_study(
    study: Study, options: ExecutionOptions, load_dataset: Callable[[DataSpec], data.Dataset] | None = None
) -> Results:
    """Run `study`, write its report, and return its results. `load_dataset` replaces the study's source."""
    study, options = _limit_to_cores(study, options)
    with translate_memory_errors(), ExitStack() as locks:
        results = _execute_study(study, options, locks, _PartInfo(), load_dataset)
        options.on_stored(results)
        if results.directory is not None:
            options.listener.start_phase("Drawing the report")
            results.write_report()
    if results.tables.meta.partial:
        raise Interrupted(results)
    return results


def create_executor(context: ExecutionContext, options: ExecutionOptions) -> AbstractContextManager[Executor]:
    if not (options.worker_count or options.scheduler_address):
        return nullcontext(LocalExecutor(context))
    from gdbench.execution.cluster import ClusterExecutor

    return closing(
        ClusterExecutor(context, options.worker_count, options.scheduler_address, options.listener)
    )


def _execute_study(
    study: Study,
    options: ExecutionOptions,
    locks: ExitStack,
    part: _PartInfo,
    load_dataset: Callable[[DataSpec], data.Dataset] | None = None,
) -> Results:
    """Run the study and its parts, then store and return the results. After Ctrl-C they are partial."""
    study_type, listener = STUDY_TYPES[study.kind], options.listener
    variants, procedure = resolve_variants(study), study_type.create_procedure()
    part_studies, meta = study_type.create_parts(study), create_metadata(study)
    for name, part_study in part_studies.items():
        _validate_rules(name, part_study)
    meta.duplicate_variants, dataset, context, scheduler = {}, None, None, None
    load_dataset = load_dataset or partial(data.prepare_dataset, precision=study.dtype)
    with Timer() as load_timer:
        if procedure:
            listener.start_phase("Loading data")
            dataset = load_dataset(study.data_spec)
    if procedure and dataset:
        for note in () if dataset.name == part.parent_dataset_name else dataset.notes:
            listener.show_note(note)
        meta.duplicate_variants = find_full_batch_duplicates(variants, len(dataset.y))
        if names := ", ".join(map(format_variant_name, meta.duplicate_variants)):
            listener.show_note(f"Skipped as identical to full batch on this data: {names}.")
        variants = [variant for variant in variants if variant.name not in meta.duplicate_variants]
        context = _create_context(study, dataset, procedure, variants, listener)
    store, journal = _claim_directory(study, dataset, variants, options, part, locks)

    parts: dict[str, ResultTables] = {}
    try:
        if procedure and context:
            with create_executor(context, options) as executor:
                scheduler = TrialScheduler(
                    context, variants, meta, journal, listener, executor, part.remaining_count, load_dataset
                )
                procedure.run_trials(scheduler)
            if scheduler.reused_run_count:
                listener.show_note(
                    f"Reusing {scheduler.reused_run_count:,} of {len(scheduler.run_keys):,} runs from the "
                    "result directory. Use a new --out to time them again."
                )
        for index, (name, part_study) in enumerate(part_studies.items()):
            if study_type.has_part_reports:
                listener.show_note(f"{name} ({index + 1} of {len(part_studies)}):")
            info = _PartInfo(name, dataset.name if dataset else None, len(part_studies) - index)
            _execute_part(name, part_study, _redirect_to_part(options, store, name), locks, info, parts, meta)
    except KeyboardInterrupt:
        if not (parts or (scheduler and (scheduler.run_keys or scheduler.trial_keys))):
            raise
        meta.partial, meta.resume_command = True, options.resume_command
    meta.parts = list(parts)
    meta.part_config_hashes = {name: tables.meta.config_hash for name, tables in parts.items()}
    tables = scheduler.collect_tables(load_timer.seconds) if scheduler else create_empty_tables(meta, parts)
    return _write_results(replace(tables, parts=parts), store, study)


def _validate_rules(name: str, study: Study) -> None:
    """Raise InputError if a rule cannot train the network of the part `name`, before any part runs."""
    for variant in resolve_variants(study) if study.hidden else ():
        model = gk.Model(1, 1, study.hidden)
        if reason := gk.select_backend(model).get_unsupported_reason(variant.create_prototype_method(1)):
            raise InputError(f"{name}, {variant.name}: {reason}")


def _redirect_to_part(options: ExecutionOptions, store: ResultStore | None, name: str) -> ExecutionOptions:
    """Return the options of a part. If its parent's directory was chosen automatically, so is the part's."""
    if options.output_directory is None and store is not None:
        return replace(options, parent_directory=store.directory)
    return replace(options, output_directory=store.directory / name if store else None, parent_directory=None)


def _execute_part(
    name: str,
    study: Study,
    options: ExecutionOptions,
    locks: ExitStack,
    info: _PartInfo,
    parts: dict[str, ResultTables],
    parent_meta: Metadata,
) -> None:
    """Add the part's tables to `parts`, or its error to `parent_meta`, so that the other parts continue."""
    try:
        results = _execute_study(study, options, locks, info)
    except DirectoryOccupiedError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        message = format_failure(error).removeprefix("InputError: ")
        parent_meta.failed_parts = parent_meta.failed_parts | {name: message}
        options.listener.show_note(f"{name} failed: {error}")
        return
    if results.directory is not None:
        parts[results.directory.name] = results.tables
    elif options.output_directory is None and options.parent_directory is None:
        parts[name] = results.tables
    if results.tables.meta.partial:
        raise KeyboardInterrupt


def _create_context(
    study: Study,
    dataset: data.Dataset,
    procedure: Procedure,
    variants: Sequence[ResolvedVariant],
    listener: ProgressListener,
) -> ExecutionContext:
    """Return a context with compiled kernels. Raise InputError for unsupported settings, before any write."""
    thread_count = max(1, gk.count_usable_cores() // study.threads)
    thread_pool = ThreadPool(thread_count, lambda variant_name: listener.advance_progress(0, variant_name))
    context = ExecutionContext(study, dataset, procedure.has_intercept, thread_pool)
    listener.start_phase("Compiling")
    plans = list(map(context.plan_variant, variants))
    context.compile_kernels(plans)
    procedure.validate_variants(context, plans)
    return context


def _claim_directory(
    study: Study,
    dataset: data.Dataset | None,
    variants: Sequence[ResolvedVariant],
    options: ExecutionOptions,
    part: _PartInfo,
    locks: ExitStack,
) -> tuple[ResultStore | None, Journal]:
    """Lock the result directory until `locks` closes. Without one, return an in-memory journal."""
    directory = options.output_directory
    if directory is None and options.parent_directory is not None:
        data_name = dataset.name.partition(".")[0] if dataset else "data-sets"
        directory = options.parent_directory / create_directory_name(
            part.directory_name or study.name or data_name
        )
    if directory is None:
        return None, Journal()
    race = RaceSettings()
    seeds = range(
        study.first_seed,
        study.first_seed + (study.seeds or race.max_tuning_seeds * race.runs_per_tuning_seed),
    )
    slots = {variant.get_slot(seed) for variant in variants for seed in seeds}
    settings, renumber = get_shared_settings(study, dataset), options.output_directory is None
    return locks.enter_context(ResultStore.claim_directory(directory, settings, slots, renumber=renumber))


def _write_results(tables: ResultTables, store: ResultStore | None, study: Study) -> Results:
    # An interrupted study without runs must not archive the result that it was going to extend.
    is_empty = tables.meta.partial and tables.runs.empty and not tables.parts
    if store is not None and is_empty and store.find_conflicting_file():
        store = None
    if store is not None:
        store.write_tables(tables)
    custom_rules = {get_function_name(rule): rule for rule in get_custom_rules(study).values()}
    return Results(tables, store.directory if store else None, custom_rules)


def _limit_to_cores(study: Study, options: ExecutionOptions) -> tuple[Study, ExecutionOptions]:
    """Return `study` and `options` capped at the physical core count, so timings exclude CPU contention."""
    thread_count, worker_count = study.threads, options.worker_count
    if options.scheduler_address is None and (thread_count > 1 or worker_count):
        core_count = gk.count_physical_cores()
        if thread_count > core_count:
            options.listener.show_note(
                f"Threads: {core_count} instead of {thread_count}, the number of cores."
            )
            thread_count = core_count
        if worker_count and worker_count * thread_count > core_count:
            worker_count = core_count // thread_count
            options.listener.show_note(
                f"Workers: {worker_count} instead of {options.worker_count}, so that none shares a core."
            )
    return study.model_copy(update={"threads": thread_count}), replace(options, worker_count=worker_count)
