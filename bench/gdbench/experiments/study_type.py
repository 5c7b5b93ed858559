"""The interface of a study type, and the table queries that several study types use."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from gdbench.analysis.summary import summarize_runs
from gdbench.analysis.time_to_target import FAILURE_STATUSES
from gdbench.config import Study
from gdbench.report.blocks import Section
from gdbench.report.findings import Findings, describe_run_problems
from gdbench.storage.tables import ResultTables

if TYPE_CHECKING:
    from gdbench.execution.procedure import Procedure


class StudyType(ABC):
    """Subclasses import their procedure and figures on demand, so that loading a result needs neither."""

    has_part_reports = False
    """Whether each part gets a separate report, in addition to its section in the study's report."""
    expects_divergence = False
    """Whether some runs demonstrate divergence, which then causes no warning."""

    def create_parts(self, study: Study) -> dict[str, Study]:
        """Return the sub-studies of `study`, keyed by the name of their result subdirectory."""
        return {}

    @abstractmethod
    def create_procedure(self) -> "Procedure | None":
        """Return the procedure that plans and runs the trials, or None if the study has only parts."""

    @abstractmethod
    def analyze_tables(self, tables: ResultTables) -> Findings:
        """Return the findings specific to this study type. `tables` has at least one run or part."""

    @abstractmethod
    def build_outline(self, tables: ResultTables, findings: Findings) -> list[Section]:
        """Return the report's sections: tables, figures and explanations."""

    def has_succeeded(self, tables: ResultTables) -> bool:
        """Return False if the command must exit with status 1."""
        return not tables.runs["status"].isin(FAILURE_STATUSES).all()

    def compute_findings(self, tables: ResultTables) -> Findings:
        """Return the findings of a complete, partial or empty result, with notes on problematic runs."""
        if tables.runs.empty and (tables.meta.variants or not (tables.parts or tables.meta.failed_parts)):
            findings = Findings("No run has finished.", summarize_runs(tables))
        else:
            findings = self.analyze_tables(tables)
        run_notes = describe_run_problems(tables, divergence_expected=self.expects_divergence)
        headline = f"Partial result. {findings.headline}" if tables.meta.partial else findings.headline
        return replace(findings, headline=headline, notes=(*run_notes, *findings.notes))


def get_finished_part(tables: ResultTables, name: str) -> ResultTables | None:
    """Return the part `name`, or None if the study was interrupted before it or predates it."""
    part = tables.parts.get(name)
    return None if part is None or part.runs.empty else part


def describe_failed_parts(tables: ResultTables) -> tuple[str, ...]:
    return tuple(f"The part “{name}” failed: {reason}" for name, reason in tables.meta.failed_parts.items())


def count_rows_read(tables: ResultTables, summary: pd.DataFrame) -> dict[str, float]:
    """Return passes × training rows for each finished variant."""
    finished = summary[summary["epochs"] > 0]
    return dict(zip(finished["variant"], (finished["epochs"] * tables.meta.data.rows).round(), strict=True))
