"""Run a study in the terminal: print its notes, progress and findings, and return the exit code."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gdbench.report.progress import ConsoleProgress, PipeSafeConsole, print_plain_text

if TYPE_CHECKING:
    from gdbench.config import Study
    from gdbench.results import Results

DEFAULT_PARENT_DIRECTORY = Path("results")
EXIT_NO_RUN_SUCCEEDED, EXIT_INTERRUPTED = 1, 130


def run_in_terminal(
    study: "Study", directory: Path | None, worker_count: int | None = None, scheduler: str | None = None
) -> int:
    """Run `study` into `directory` (None: a subdirectory of `results`), and return the exit code."""
    from gdbench.results import Interrupted
    from gdbench.runner import ExecutionOptions, run_study

    try:
        with ConsoleProgress(PipeSafeConsole()) as listener:
            options = ExecutionOptions(
                output_directory=directory,
                parent_directory=DEFAULT_PARENT_DIRECTORY,
                worker_count=worker_count,
                scheduler_address=scheduler,
                listener=listener,
                resume_command=_format_command(redact=True),
                on_stored=lambda stored: stored.print_summary(PipeSafeConsole()),
            )
            results = run_study(study, options)
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, Interrupted):
            print_report_path(interrupt.results)
        print_error(f"Interrupted. Finished runs are stored. To resume, run again: {_format_command()}")
        raise SystemExit(EXIT_INTERRUPTED) from None
    print_report_path(results)
    return 0 if results.study_type.has_succeeded(results.tables) else EXIT_NO_RUN_SUCCEEDED


def print_report_path(results: "Results") -> None:
    if results.directory is not None:
        print_plain_text(PipeSafeConsole(), f"Report: {results.directory / 'report.html'}\n")


def print_error(text: str) -> None:
    print_plain_text(PipeSafeConsole(stderr=True), text)


def _format_command(*, redact: bool = False) -> str:
    """Return this process's command line. `redact` removes absolute paths and hosts, for a shared report."""
    arguments = sys.argv[1:]
    if redact:
        arguments = list(map(_redact_argument, ["", *arguments], arguments))
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["gdbench", *arguments])


def _redact_argument(previous: str, argument: str) -> str:
    option, equals, value = argument.partition("=") if argument.startswith("--") else (previous, "", argument)
    if option == "--scheduler" and value:
        value = "ADDRESS"
    elif Path(value).is_absolute():
        value = f".../{Path(value).name}"
    return f"{option}{equals}{value}" if argument.startswith("--") else value
