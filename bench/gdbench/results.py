"""The results of a study, in memory and on disk."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from gdbench import report
from gdbench.analysis.verdict import Verdict
from gdbench.experiments import STUDY_TYPES
from gdbench.report.blocks import Section
from gdbench.report.findings import Findings
from gdbench.storage.journal import translate_write_errors
from gdbench.storage.store import JOURNAL_FILE, METADATA_FILE, DirectoryOccupiedError, ResultStore
from gdbench.storage.tables import ResultTables


class Results:
    """The tables of one study. docs/results.md describes their columns."""

    def __init__(
        self,
        tables: ResultTables,
        directory: Path | None = None,
        custom_rules: Mapping[str, str | Callable[..., Any]] = {},
    ) -> None:
        """`custom_rules` maps a rule's name in the tables to its function or `"file.py:function"`."""
        self.tables, self.directory, self._custom_rules = tables, directory, custom_rules
        self.study_type = STUDY_TYPES[tables.meta.kind]
        self.meta: dict[str, Any] = tables.meta.to_dict()
        self.runs: pd.DataFrame = tables.runs
        self.traces: pd.DataFrame = tables.traces
        self.trials: pd.DataFrame = tables.trials
        self.coefficients: pd.DataFrame = tables.coefficients
        """The optimum's weights and each variant's on the first seed, in the label's original units."""
        self.parts = {
            name: Results(part, directory and directory / name, custom_rules)
            for name, part in tables.parts.items()
        }
        """The results of the sub-studies, such as the data sets of a suite."""

    @cached_property
    def findings(self) -> Findings:
        return self.study_type.compute_findings(self.tables)

    @property
    def summary(self) -> pd.DataFrame:
        """One row per variant."""
        return self.findings.summary

    @property
    def headline(self) -> str:
        return self.findings.headline

    @property
    def verdict(self) -> Verdict | None:
        """None for an experiment, which does not rank its variants."""
        return self.findings.verdict

    @property
    def settings(self) -> dict[str, Any] | None:
        """The leader's keywords for `fit` and the estimators. None with no leader, or for a custom solver."""
        settings = self.findings.settings
        return settings and settings | {"rule": self._custom_rules.get(settings["rule"], settings["rule"])}

    def save(self, path: str | Path) -> Path:
        """Write the tables and the report to `path`, and return it. Raise if it holds a different result."""
        store = ResultStore(Path(path))
        with store.lock():
            conflict = store.find_conflicting_file() or (JOURNAL_FILE if store.has_journal else None)
            if conflict and not (conflict == METADATA_FILE and store.read_metadata().to_dict() == self.meta):
                raise DirectoryOccupiedError(store.directory, conflict)
            self._write_tables(store)
            Results(self.tables, store.directory).write_report()
        return store.directory

    def build_outline(self) -> list[Section]:
        return self.study_type.build_outline(self.tables, self.findings)

    def print_summary(self, console: Console) -> None:
        report.print_report(self.findings, self.build_outline(), console)

    def write_report(self, variants: Sequence[str] | None = None, formats: Sequence[str] = ()) -> None:
        """Write the summary, the HTML page and the figures of `variants` (None: all), also in `formats`."""
        assert self.directory is not None
        outline = self.build_outline()
        with translate_write_errors(self.directory):
            report.write_report(
                self.tables, self.findings, outline, self.directory, variants=variants, formats=formats
            )
        for part in self.parts.values() if self.study_type.has_part_reports else ():
            part.write_report(formats=formats)

    def _write_tables(self, store: ResultStore) -> None:
        for name, part in self.parts.items():
            part_store = ResultStore(store.directory / name)
            if (conflict := part_store.find_conflicting_file()) and not store.has_metadata:
                raise DirectoryOccupiedError(part_store.directory, conflict)
            part._write_tables(part_store)
        store.write_tables(self.tables)

    def __repr__(self) -> str:
        notes = [
            note for part in (self, *self.parts.values()) for note in part.tables.meta.data.exclusion_notes
        ]
        table = self.summary.to_string(index=False, max_rows=40, max_cols=12)
        return "\n\n".join([self.headline, table, *dict.fromkeys(notes)])

    def _repr_html_(self) -> str:
        return report.render_notebook_html(self.tables, self.findings, self.build_outline())


class Interrupted(KeyboardInterrupt):
    """Raised when Ctrl-C ends a study. `results` holds the finished runs."""

    def __init__(self, results: Results) -> None:
        super().__init__("the study was interrupted; `.results` holds the finished runs")
        self.results = results


def load(path: str | Path) -> Results:
    """Return the results stored in the directory `path`."""
    return Results(ResultStore(Path(path)).read_tables(), Path(path))


def rebuild_report(path: Path, variants: Sequence[str] | None = None, formats: Sequence[str] = ()) -> Results:
    """Rewrite the report in the directory `path` from its tables, and return the results."""
    store = ResultStore(path)
    store.read_metadata()  # raises before a lock file is created in an unrelated directory
    with store.lock():
        results = load(path)
        results.write_report(variants, formats)
    return results
