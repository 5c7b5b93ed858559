"""The line experiment: gradient descent on one coefficient, at four step sizes."""

from typing import TYPE_CHECKING

from gdbench.analysis.summary import summarize_runs
from gdbench.analysis.time_to_target import FAILURE_STATUSES
from gdbench.experiments.quadratic import QuadraticObjective
from gdbench.experiments.study_type import StudyType
from gdbench.formatting import format_count, format_number, format_status
from gdbench.report.blocks import Block, CellFormatter, Formula, Plot, Section, create_variant_table
from gdbench.report.findings import Findings
from gdbench.storage.tables import ResultTables

if TYPE_CHECKING:
    from gdbench.execution.procedure import Procedure

UPDATE_FORMULA = Formula(
    "<mi>w</mi><mo>←</mo><mi>w</mi><mo>−</mo><mtext>step</mtext><mo>·</mo>"
    "<mfrac><mrow><mi>d</mi><mi>C</mi></mrow><mrow><mi>d</mi><mi>w</mi></mrow></mfrac>"
)


class LineExperiment(StudyType):
    """The first variant determines the result; the others only illustrate other step sizes."""

    expects_divergence = True

    def create_procedure(self) -> "Procedure":
        from gdbench.experiments.fixed_step import FixedStepProcedure

        return FixedStepProcedure(plotted_weight_count=1)

    def has_succeeded(self, tables: ResultTables) -> bool:
        runs = tables.runs[tables.runs["variant"] == tables.meta.variants[0]]
        return not runs["status"].isin(FAILURE_STATUSES).all()

    def analyze_tables(self, tables: ResultTables) -> Findings:
        summary, runs = summarize_runs(tables), tables.runs
        max_step_size = QuadraticObjective.from_metadata(tables.meta).max_stable_step_size
        details = (f"Any step size above 1 / mean(x²) = {format_number(max_step_size)} diverges.",)
        finished = runs[(runs["variant"] == tables.meta.variants[0]) & (runs["status"] != "failed")]
        if finished.empty:
            return Findings("The descent did not finish.", summary, details)
        run = finished.iloc[0]
        coefficient = tables.traces.loc[tables.traces["run"] == run["run"], "coef"].iloc[-1]
        headline = (
            f"With step {run['step']:g}, descent on the line {format_status(run['status'])} after "
            f"{format_count(run['updates'], 'update')}, at coefficient {coefficient:.8g} and cost "
            f"{run['train_cost']:.5g}."
        )
        return Findings(headline, summary, details)

    def build_outline(self, tables: ResultTables, findings: Findings) -> list[Section]:
        from gdbench.experiments.line.figures import draw_descents, draw_fitted_line

        columns: dict[str, CellFormatter] = {
            "step": lambda row: format_number(row.step),
            "ending": lambda row: format_status(row.status) if row.seeds else "not run",
            "updates": lambda row: format_number(row.updates),
            "cost": lambda row: format_number(row.train_cost),
        }
        blocks: list[Block] = [
            f"The task is to fit the line y = wx to {tables.meta.data.rows:,} points. The cost C(w) is the "
            "mean of (wx − y)² over the points. Gradient descent starts with the coefficient w at 0, and "
            "repeatedly moves it against the derivative, scaled by the step size (learning rate):",
            UPDATE_FORMULA,
            "A run has converged once its cost changes by less than a tolerance, and diverged if it grows.",
            create_variant_table(findings.summary, columns, in_terminal=True),
            Plot("descent", draw_descents),
            Plot("fit", draw_fitted_line),
        ]
        return [Section("", blocks)]
