"""The comparison study: tune every variant, and measure its cost to reach one target."""

from typing import TYPE_CHECKING

from gdbench.experiments.study_type import StudyType
from gdbench.report.blocks import Section
from gdbench.report.comparison.findings import create_comparison_findings
from gdbench.report.comparison.held_out import create_held_out_findings, create_held_out_outline
from gdbench.report.findings import Findings
from gdbench.storage.tables import ResultTables

if TYPE_CHECKING:
    from gdbench.execution.procedure import Procedure


class Comparison(StudyType):
    def create_procedure(self) -> "Procedure":
        from gdbench.comparison.procedure import ComparisonProcedure

        return ComparisonProcedure()

    def analyze_tables(self, tables: ResultTables) -> Findings:
        if tables.meta.metric != "time-to-target":
            return create_held_out_findings(tables)
        return create_comparison_findings(tables)

    def build_outline(self, tables: ResultTables, findings: Findings) -> list[Section]:
        from gdbench.report.comparison.outline import create_comparison_outline

        if tables.meta.metric != "time-to-target":
            return create_held_out_outline(tables, findings)
        return create_comparison_outline(tables, findings)
