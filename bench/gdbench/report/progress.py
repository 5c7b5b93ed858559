"""Print a study's notes and progress: as a progress bar in a terminal, and as lines in a log."""

import os
import threading
import time
from typing import Self

from rich import progress
from rich.console import Console

from gdbench.formatting import format_variant_name
from gdbench.progress import ProgressListener
from gdbench.report.escaping import create_terminal_text, escape_control_characters

REFRESH_SECONDS = 0.1
MIN_LOG_SECONDS, MAX_LOG_SECONDS = 3, 60
"""The bounds of the interval between log lines, which grows with the duration of the phase."""
MIN_EXTRAPOLATION_SECONDS = 1
"""Until a study has run this long, its estimated seconds predict the remaining time better than its rate."""


class PipeSafeConsole(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False)

    def on_broken_pipe(self) -> None:
        """Discard further output, so that the report is still written after a reader such as `head` exits."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class ConsoleProgress(ProgressListener):
    """Refreshes only between runs, because a refresh thread would disturb the timing."""

    def __init__(self, console: Console) -> None:
        self._console, self._log_console = console, PipeSafeConsole(stderr=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(20),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("")
        self._lock = threading.RLock()
        self._phase = self._stage = self._variant_name = ""
        self._remaining = self._completed = 0.0  # of the whole study, in estimated seconds
        self._work_seconds = 0.0  # the real time in which `_completed` was done
        self._phase_start_time = self._advance_time = self._refresh_time = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show_note(self, text: str) -> None:
        print_plain_text(self._console, text)

    def start_phase(self, name: str, remaining_seconds: float | None = None, stage: str = "") -> None:
        now = time.monotonic()
        if name != self._phase:
            self._phase_start_time = self._refresh_time = now
            if self._bar.disable:
                print_plain_text(self._log_console, f"{name}...")
        self._phase, self._stage, self._variant_name = name, stage, ""
        self._remaining, self._advance_time = remaining_seconds or 0.0, now
        if not self._bar.disable:
            self._refresh_display()

    def advance_progress(self, estimated_seconds: float = 0, variant_name: str = "") -> None:
        with self._lock:
            if estimated_seconds and self._remaining:
                self._work_seconds += time.monotonic() - self._advance_time
                self._advance_time, self._completed = time.monotonic(), self._completed + estimated_seconds
                self._remaining = max(self._remaining - estimated_seconds, 1e-9)
            self._variant_name = variant_name or self._variant_name
            phase_seconds = self._refresh_time - self._phase_start_time
            log_seconds = min(max(MIN_LOG_SECONDS, phase_seconds / 4), MAX_LOG_SECONDS)
            interval = log_seconds if self._bar.disable else REFRESH_SECONDS
            if time.monotonic() - self._refresh_time > interval:
                self._refresh_display()

    def _refresh_display(self) -> None:
        self._refresh_time = time.monotonic()
        title = f"{self._phase}, {self._stage}" if self._stage else self._phase
        status = ", ".join(filter(None, [format_variant_name(self._variant_name), self._format_time_left()]))
        line = f"{title}: {status}" if status else f"{title}..."
        if self._bar.disable:
            print_plain_text(self._log_console, line)
        else:
            percent = 99 * self._completed / (self._completed + self._remaining) if self._remaining else 0
            description = escape_control_characters(line)
            self._bar.update(self._task, description=description, completed=percent, refresh=True)

    def _format_time_left(self) -> str:
        if not self._remaining:
            return ""
        remaining_seconds = self._remaining
        if self._work_seconds > MIN_EXTRAPOLATION_SECONDS:
            remaining_seconds *= self._work_seconds / self._completed
        for unit, unit_seconds in (("h", 3600), ("min", 60)):
            if remaining_seconds >= 2 * unit_seconds:
                return f"about {remaining_seconds / unit_seconds:,.0f} {unit} left"
        return f"about {max(remaining_seconds, 1):.0f} s left"


def print_plain_text(console: Console, text: str) -> None:
    """Print `text` without interpreting markup or control characters."""
    for line in text.split("\n"):
        console.print(create_terminal_text(line), soft_wrap=True)
