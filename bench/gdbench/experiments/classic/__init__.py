"""The classic experiment: full-batch, mini-batch and stochastic descent at one learning rate."""

from typing import TYPE_CHECKING

from gdbench.config import Study
from gdbench.experiments.classic.findings import TUNED_PART, create_classic_findings
from gdbench.experiments.study_type import StudyType
from gdbench.report.blocks import Section
from gdbench.report.findings import Findings
from gdbench.storage.tables import ResultTables

if TYPE_CHECKING:
    from gdbench.execution.procedure import Procedure

TUNED_EPOCHS = 5
TUNED_GAP = 1e-4
"""Rarely reached in `TUNED_EPOCHS`, so tuning selects the step size with the lowest final cost. The step size
that is fastest to a loose target may diverge before the last epoch."""


class ClassicExperiment(StudyType):
    def create_parts(self, study: Study) -> dict[str, Study]:
        """Return a tuned comparison of the same variants, all with the L2 penalty of batch size 1."""
        cleared_fields = {"step": None, "epochs": None, "updates": None}
        variants = tuple(
            variant.model_copy(update=cleared_fields | {"name": variant.label})
            for variant in study.list_variants()
        )
        overrides = {
            "name": f"{study.name or 'classic'}, tuned",
            "kind": "compare",
            "sweep": None,
            "variants": variants,
            "epochs": TUNED_EPOCHS,
            "gap": TUNED_GAP,
            "precision": study.dtype,
            "stop_at_target": False,
            "seeds": 1,
            "by": "passes",
            "tol": None,
        }
        return {TUNED_PART: study.model_copy(update=overrides)}

    def create_procedure(self) -> "Procedure":
        from gdbench.experiments.fixed_step import FixedStepProcedure

        return FixedStepProcedure(sums_gradient=True, initial_weight_std=1 / 28)

    def analyze_tables(self, tables: ResultTables) -> Findings:
        return create_classic_findings(tables)

    def build_outline(self, tables: ResultTables, findings: Findings) -> list[Section]:
        from gdbench.experiments.classic.outline import build_classic_outline

        return build_classic_outline(tables, findings)
