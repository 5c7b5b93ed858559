"""The paths experiment: the effect of batch size, feature scaling and update rule on two weights."""

from functools import partial
from typing import TYPE_CHECKING

from gdbench.analysis.summary import summarize_runs
from gdbench.config import Study, Variant
from gdbench.errors import InputError
from gdbench.experiments.paths.findings import (
    RULES_PART,
    UNSCALED_PART,
    compute_updates_to_target,
    create_paths_findings,
)
from gdbench.experiments.quadratic import QuadraticObjective
from gdbench.experiments.study_type import StudyType, count_rows_read, get_finished_part
from gdbench.formatting import format_number
from gdbench.report.blocks import (
    Block,
    CellFormatter,
    Formula,
    Glossary,
    Plot,
    Section,
    TextTable,
    create_variant_table,
    format_batch_size,
)
from gdbench.report.findings import Findings
from gdbench.storage.tables import ResultTables

if TYPE_CHECKING:
    from gdbench.execution.procedure import Procedure

MOMENTUM = 0.6
"""At the default of 0.9, momentum and Adam would still oscillate about the minimum at the last update."""
UPDATE_FORMULA = Formula(
    "<mi>w</mi><mo>←</mo><mi>w</mi><mo>−</mo><mtext>step</mtext><mo>·</mo>"
    "<mtext>gradient of the batch's cost</mtext>"
)
BATCH_DEFINITIONS = {
    "full batch": "uses every row. Its gradient is exact, so it crosses each contour at a right angle.",
    "mini-batch": "uses a few random rows. Its gradient is approximate, and far cheaper.",
    "per-sample": "uses one row, and is also called stochastic descent. Its gradient is correct only in "
    "expectation, so with a constant step size it keeps fluctuating, even at the minimum.",
}
RULE_DEFINITIONS = {
    "momentum": f"adds {MOMENTUM:.0%} of its previous update to each new one. Components across the valley "
    "cancel, and components along it accumulate.",
    "Adam": "averages its recent gradients likewise, and divides each weight's gradient by its root mean "
    "square. Both weights then move about equally fast, so it starts diagonally.",
}


class PathsExperiment(StudyType):
    def create_parts(self, study: Study) -> dict[str, Study]:
        """Return two unscaled studies: the same variants, and three rules. An unscaled `study` has none."""
        from gdbench.data.datasets import PLANE_FEATURE_SCALES

        if study.data.source != "plane":
            raise InputError(f'A paths study requires data.source = "plane"; got {study.data.source!r}.')
        if study.data.scale == "none":
            return {}
        curvature_ratio = max(PLANE_FEATURE_SCALES) ** 2
        variants_by_part = {
            UNSCALED_PART: [
                variant.model_copy(update={"step": variant.step and variant.step / curvature_ratio})
                for variant in study.list_variants()
            ],
            RULES_PART: [
                Variant(name="plain", step=0.057, updates=30),  # just under the stability limit
                Variant(name="momentum", rule="momentum", momentum=MOMENTUM, step=0.025, updates=30),
                Variant(name="Adam", rule="adam", momentum=MOMENTUM, step=0.4, updates=30),
            ],
        }
        unscaled = {"data": study.data.model_copy(update={"scale": "none"}), "sweep": None}
        return {
            name: study.model_copy(update=unscaled | {"name": f"paths, {name}", "variants": tuple(variants)})
            for name, variants in variants_by_part.items()
        }

    def create_procedure(self) -> "Procedure":
        from gdbench.experiments.fixed_step import FixedStepProcedure

        return FixedStepProcedure(plotted_weight_count=2)

    def analyze_tables(self, tables: ResultTables) -> Findings:
        return create_paths_findings(tables)

    def build_outline(self, tables: ResultTables, findings: Findings) -> list[Section]:
        from gdbench.experiments.paths.figures import draw_scaling_comparison, draw_variant_paths

        objective = QuadraticObjective.from_metadata(tables.meta)
        batches = {name: text for name, text in BATCH_DEFINITIONS.items() if name in tables.meta.variants}
        blocks: list[Block] = [
            f"The task is to fit y = w₁x₁ + w₂x₂ to {len(objective.y)} rows, each of two features x₁ and x₂ "
            "and a label y. The cost is the mean squared error. With only two weights w it can be drawn as "
            f"contours of equal cost. Its minimum has the cost {format_number(objective.min_cost)}. Descent "
            "starts at zero, and repeats one update: take a batch of rows, and move against the gradient, "
            "the direction of steepest ascent.",
            UPDATE_FORMULA,
            "The step size (learning rate) sets how far an update moves.",
            Glossary(batches),
            Plot("paths", draw_variant_paths),
            _create_table(tables, in_terminal=True),
        ]
        sections = [Section("The paths", blocks)]
        if part := get_finished_part(tables, UNSCALED_PART):
            sections.append(_build_scaling_section(part, Plot("scaling", draw_scaling_comparison)))
        if part := get_finished_part(tables, RULES_PART):
            plot = Plot("rules", partial(draw_variant_paths, part_name=RULES_PART))
            sections.append(_build_rules_section(part, plot, objective.max_stable_step_size))
        return sections


def _build_scaling_section(part: ResultTables, plot: Plot) -> Section:
    x1_std, x2_std = QuadraticObjective.from_metadata(part.meta).X.std(axis=0)
    ratio = x2_std / x1_std
    explanation = (
        "Above, the features were standardized: each was divided by its standard deviation. Unscaled, that "
        f"of x₂ is {format_number(ratio)} times that of x₁. The curvature of the cost is then "
        f"{format_number(ratio**2)} times as large along w₂, and the round contours become a narrow valley. "
        "The step size must shrink by that factor to stay stable along w₂, so progress along w₁ is slow."
    )
    return Section("Without feature scaling", [explanation, plot, _create_table(part)])


def _build_rules_section(part: ResultTables, plot: Plot, standardized_limit: float) -> Section:
    unscaled_limit = QuadraticObjective.from_metadata(part.meta).max_stable_step_size
    blocks: list[Block] = [
        "Would a larger step size help in the narrow valley? With full batches it does, up to a limit of "
        f"{format_number(unscaled_limit)}; on the standardized features that limit is "
        f"{format_number(standardized_limit)}. Near the limit, plain descent oscillates. Beyond it, the "
        "oscillation grows, and the run diverges. Two other update rules damp the oscillation:",
        Glossary(RULE_DEFINITIONS),
        plot,
        _create_table(part),
        "The step sizes on this page were chosen to show each path's shape, so the figures are not a "
        "benchmark. The compare command tunes every step size, and names a winner.",
    ]
    return Section("Momentum and Adam", blocks)


def _create_table(tables: ResultTables, *, in_terminal: bool = False) -> TextTable:
    summary = summarize_runs(tables)
    rows_read, updates_to_target = count_rows_read(tables, summary), compute_updates_to_target(tables)
    columns: dict[str, CellFormatter] = {
        "batch": format_batch_size,
        "step": lambda row: format_number(row.step),
        "updates": lambda row: format_number(row.updates),
        "rows read": lambda row: format_number(rows_read.get(row.variant, 0)),
        "near at update": lambda row: str(updates_to_target.get(row.variant, "not near")),
        "final cost": lambda row: "diverged" if row.diverged else format_number(row.train_cost),
    }
    return create_variant_table(summary, columns, in_terminal=in_terminal)
