"""The implementations of `gdbench track` and `gdbench history`, imported only when one of them runs."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from gdbench.cli.terminal import print_error
from gdbench.config import Thresholds, read_study
from gdbench.errors import InputError
from gdbench.formatting import format_count
from gdbench.report.progress import ConsoleProgress, print_plain_text
from gdbench.tracking import storage, summary
from gdbench.tracking.check import ALL_WORKLOADS, RegressionCheck, select_workloads
from gdbench.tracking.git import Repository, TrackedSuite
from gdbench.tracking.verdicts import EXIT_INCONCLUSIVE, EXIT_REGRESSION, get_worst_verdict
from gdbench.tracking.workers import TRACK_CACHE, open_workers

DEFAULT_STUDY_PATH = Path("study.toml")
DEFAULT_FIGURE_DIRECTORY = Path("results", "history-figures")
LOG_WIDTH = 200


@dataclass(frozen=True)
class TrackOptions:
    """The options of `gdbench track`."""

    study_path: Path | None
    against: str | None
    record: bool
    baseline: bool
    update_baseline: bool
    only: str | None
    patterns: Sequence[str]
    thread_count: int | None
    markdown_path: Path | None
    machine_name: str | None

    def __post_init__(self) -> None:
        if (self.against is not None) + self.baseline + self.update_baseline > 1:
            raise InputError("Specify only one of --against, --baseline and --update-baseline.")
        if self.uses_baseline and self.only == "speed":
            raise InputError("--only speed requires --against, because the baseline stores only accuracy.")
        if self.update_baseline and self.patterns:
            raise InputError("--update-baseline rewrites all workloads, so it does not accept --workload.")

    @property
    def uses_baseline(self) -> bool:
        return self.baseline or self.update_baseline

    @property
    def revision(self) -> str | None:
        return "HEAD" if self.against is None and not (self.record or self.uses_baseline) else self.against


def run_track(options: TrackOptions) -> int:
    """Run `gdbench track` and return its exit code."""
    try:
        return _run_check(options)
    except InputError as error:
        if not _is_bisecting():
            raise
        # The exit code for invalid input would make git bisect mark the commit as bad.
        print_error(f"Error: {error}\nThis commit cannot be checked, so git bisect will skip it.")
        return EXIT_INCONCLUSIVE


def _is_bisecting() -> bool:
    try:
        return Repository.from_directory(Path.cwd()).is_bisecting()
    except InputError:
        return False


def _run_check(options: TrackOptions) -> int:
    """Validate all input, then measure, print and store the results. Return the exit code."""
    suite, thresholds = _resolve_suite(options.study_path, options.thread_count)
    root = suite.repository.root
    commit = None if options.revision is None else suite.repository.resolve_commit(options.revision)
    # Also read the file before an update: an unreadable one may contain other suites, so is never replaced.
    baselines = storage.read_baseline(root).suites if options.uses_baseline else {}
    baseline_name = storage.BASELINE_PATH.as_posix()
    if options.baseline and suite.name not in baselines:
        raise InputError(f"{baseline_name} has no entry for {suite.name}. Create it with --update-baseline.")
    baseline = baselines[suite.name] if options.baseline else None
    recording = storage.Recording.from_suite(suite, options.machine_name) if options.record else None
    console = Console()
    if not console.is_terminal:
        console.width = LOG_WIDTH
    with (
        _interrupt_on_sigterm(),
        open_workers(suite, commit) as workers,
        ConsoleProgress(console) as progress,
    ):
        check = RegressionCheck(workers, thresholds, options.patterns, baseline, progress)
        measures_speed = options.only != "accuracy" and (options.record or not options.uses_baseline)
        results = check.measure_workloads(accuracy=options.only != "speed", speed=measures_speed)
    if results and results[0].workload == ALL_WORKLOADS and results[0].crashed and _is_bisecting():
        raise InputError(results[0].note)
    summary.print_results(results, thresholds, console)

    if recording and (entries := recording.create_entries(results)):
        print_plain_text(console, f"Recorded in {storage.append_history(root, entries)}")
    if commit is None and baseline is None:
        if any(result.crashed for result in results):
            suffix = ", so the baseline was not updated" if options.update_baseline else ""
            print_plain_text(console, f"A workload crashed{suffix}.")
            return EXIT_REGRESSION
        if options.update_baseline:
            accuracies = {result.workload: result.after for result in results if result.after}
            print_plain_text(console, f"Wrote {storage.update_baseline(suite, accuracies)}")
        return 0
    reference_name = f"{options.revision} ({commit[:8]})" if commit else baseline_name
    title = f"{suite.name} against {reference_name}"
    exit_code = get_worst_verdict(result.verdict for result in results).exit_code
    print_plain_text(console, summary.format_headline(title, results))
    if exit_code and options.baseline:
        print_plain_text(console, "If the change is intended, run gdbench track [STUDY] --update-baseline.")
    path = options.markdown_path or TRACK_CACHE.directory / "latest.md"
    with nullcontext() if options.markdown_path else suppress(InputError):  # the cache is optional
        storage.write_file(path, summary.format_markdown(title, results, thresholds).encode())
        print_plain_text(console, f"Markdown: {path}")
    return exit_code


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, so that suspended workers, which cannot exit, are killed."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _resolve_suite(study_path: Path | None, thread_count: int | None) -> tuple[TrackedSuite, Thresholds]:
    """Return the suite and its thresholds. In gdbench's repository, the default suite is the kernels."""
    if study_path is None:
        repository = Repository.from_directory(Path.cwd())
        if (repository.root / "kernels" / "gdkernels").is_dir():
            return TrackedSuite(repository, None, thread_count or 1), Thresholds()
        study_path = DEFAULT_STUDY_PATH
        if not study_path.exists():
            raise InputError(f"{study_path} does not exist. Specify the study file: gdbench track STUDY.toml")
    study, study_path = read_study(study_path), study_path.resolve()
    repository = Repository.from_directory(study_path.parent)
    relative_path = study_path.relative_to(repository.root).as_posix()
    return TrackedSuite(repository, relative_path, thread_count or study.threads), study.track or Thresholds()


def run_history(
    import_paths: Sequence[Path], patterns: Sequence[str], directory: Path | None, machine_name: str | None
) -> None:
    """Run `gdbench history`: import pytest-benchmark runs, print change points, and plot to `directory`."""
    from gdbench.tracking import trends  # imports Matplotlib, which `track` does not need

    console = Console()
    root = Repository.from_directory(Path.cwd()).root
    for imported_entries in [storage.read_pytest_benchmark(path, machine_name) for path in import_paths]:
        print_plain_text(console, f"Recorded in {storage.append_history(root, imported_entries)}")
    entries, errors = storage.read_history(root)
    for error in errors:
        print_error(f"{error} The line is skipped and remains in the file.")
    if not entries:
        raise InputError(f"{root / storage.HISTORY_DIRECTORY} has no entries. Run: gdbench track --record")
    workloads = set(select_workloads(list(dict.fromkeys(entry.workload for entry in entries)), patterns))
    entries = [entry for entry in entries if entry.workload in workloads]
    series, commits = trends.compute_trends(entries), trends.list_commit_labels(entries)
    machine_count = len({entry.machine for entry in entries})
    scope = f"{format_count(len(workloads), 'workload')} at {format_count(len(commits), 'commit')}"
    print_plain_text(console, f"{scope} on {format_count(machine_count, 'machine')}.")
    for sentence in trends.describe_change_points(series):
        print_plain_text(console, sentence)
    for page_number, files in enumerate(trends.render_pages(series, commits), start=1):
        file_name = "history.png" if page_number == 1 else f"history-{page_number}.png"
        path = (directory or root / DEFAULT_FIGURE_DIRECTORY) / file_name
        for extension, content in files.items():
            storage.write_file(path.with_suffix(f".{extension}"), content)
        print_plain_text(console, f"Figure: {path}")
