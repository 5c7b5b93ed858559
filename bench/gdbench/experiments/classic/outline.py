"""The report of the classic experiment: the variants, the recipe's result, a tuned comparison, the claims."""

import math

import numpy as np
import pandas as pd

from gdbench.analysis.summary import summarize_runs
from gdbench.experiments.classic import figures
from gdbench.experiments.classic.findings import TUNED_PART
from gdbench.experiments.study_type import count_rows_read, get_finished_part
from gdbench.formatting import format_count, format_duration, format_number, format_variant_name
from gdbench.report.blocks import (
    Block,
    CellFormatter,
    Claims,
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

UPDATE_FORMULA = Formula(
    "<mi>w</mi><mo>←</mo><mi>w</mi><mo>−</mo><mi>r</mi><mo>·</mo><mrow><mo>(</mo>"
    "<munder><mo>∑</mo><mrow><mi>i</mi><mtext>&nbsp;in the batch</mtext></mrow></munder>"
    "<mi mathvariant='normal'>∇</mi><msub><mi>L</mi><mi>i</mi></msub>"
    "<mo stretchy='false'>(</mo><mi>w</mi><mo stretchy='false'>)</mo>"
    "<mo>+</mo><mi>λ</mi><mi>w</mi><mo>)</mo></mrow>"
)


def build_classic_outline(tables: ResultTables, findings: Findings) -> list[Section]:
    claim_blocks: list[Block] = [
        "Four claims are traditionally made about the recipe. Each is evaluated here on the recipe's runs "
        "above. A run converges if its cost stabilizes at a low value.",
        Claims(findings.claims, in_terminal=True),
        "Claims 1 and 2 use different metrics. Claim 1 counts updates, though a full update reads every row. "
        "Claim 2 counts seconds, though the two runs make different numbers of passes. Claim 3 is about the "
        "recipe's short run and small step size, and not about stochastic descent as such.",
        Plot("time-and-error", figures.draw_totals),
    ]
    return [
        _build_variants_section(tables, findings.summary),
        _build_recipe_section(tables, findings.summary),
        _build_work_section(tables, findings),
        _build_tuned_section(tables, findings.summary),
        Section("The four claims", claim_blocks),
    ]


def _build_variants_section(tables: ResultTables, summary: pd.DataFrame) -> Section:
    row_count, finished = tables.meta.data.rows, summary[summary["seeds"] > 0]
    rates = {format_number(rate) for rate in finished["step"] / finished["batch_size"].astype(float)}
    rate_text = f", {rates.pop()} for every variant" if len(rates) == 1 else ""
    batches = {
        format_variant_name(row["variant"]): _describe_batch(row["batch_size"], row_count)
        for row in finished.to_dict("records")
    }
    example = "an example with its label"
    if tables.meta.data.name in ("mnist", "mnist-5k"):
        example = "an image of a handwritten digit with the digit that it shows"
    blocks: list[Block] = [
        "A model maps an input to a prediction using many parameters, its weights w. It learns them from "
        f"{row_count:,} training rows, each {example}. The loss Lᵢ(w) measures the model's error on row i. "
        "Its gradient ∇Lᵢ, the derivative by each weight, is the direction of steepest ascent. Descent "
        "repeatedly takes a batch of rows and moves the weights against it, in one update:",
        UPDATE_FORMULA,
        f"Here r is the learning rate{rate_text}. The L2 penalty λ = {tables.meta.l2:g} keeps the weights "
        "small. The variants differ in their batch:",
        Glossary(batches),
    ]
    return Section("The three variants", blocks)


def _describe_batch(batch_size: int, row_count: int) -> str:
    if batch_size >= row_count:
        return f"all {row_count:,} rows. Each update is exact, and expensive."
    if batch_size == 1:
        return "one random row. Each update is a very noisy estimate, and very cheap."
    return f"{batch_size:,} random rows. Each update is a less noisy estimate, and cheap."


def _build_recipe_section(tables: ResultTables, summary: pd.DataFrame) -> Section:
    data = tables.meta.data
    error = "the fraction of misclassified" if data.classes else "the root mean squared error on the"
    definitions = {
        "step": "the step size: r times the batch size. It multiplies the batch's mean gradient.",
        "pass": f"reading {data.rows:,} rows, which is every training row once.",
        "test cost": f"the mean loss on {data.test_rows:,} held-out test rows. Lower is better.",
        f"test {data.error_name}": f"{error} test rows.",
    }
    blocks: list[Block] = [
        "The recipe starts all three from the same random weights, and gives each a fixed number of updates.",
        Glossary(definitions),
        _create_table(tables, summary, in_terminal=True),
        Plot("classic", figures.draw_normalized_runs),
    ]
    return Section("The classic recipe", blocks)


def _create_table(tables: ResultTables, summary: pd.DataFrame, *, in_terminal: bool = False) -> TextTable:
    rows_read = count_rows_read(tables, summary)
    columns: dict[str, CellFormatter] = {
        "batch": format_batch_size,
        "step": lambda row: format_number(row.step),
        "updates": lambda row: format_number(row.updates),
        "rows read": lambda row: format_number(rows_read.get(row.variant, math.nan)),
        "passes": lambda row: format_number(row.epochs),
        "time": lambda row: format_duration(row.train_seconds),
        "test cost": lambda row: "diverged" if row.diverged else format_number(row.test_cost),
        f"test {tables.meta.data.error_name}": lambda row: format_number(row.test_error),
    }
    return create_variant_table(summary, columns, in_terminal=in_terminal)


def _build_work_section(tables: ResultTables, findings: Findings) -> Section:
    """Return the section that explains the stochastic curve by the number of rows that it reads."""
    rows_read = count_rows_read(tables, findings.summary)
    plot = Plot("cost", figures.draw_cost_by_metric)
    if not rows_read.get("stochastic", math.inf) < rows_read.get("full", 0):
        return Section("The same runs by three cost metrics", [plot])
    stochastic_rows, full_rows = rows_read["stochastic"], rows_read["full"]
    rows_text = format_count(stochastic_rows, "row")
    step_sizes = findings.summary.set_index("variant")["step"]
    blocks: list[Block] = [
        f"Its run is far shorter than the figure suggests. It reads {rows_text}, and full descent reads "
        f"{format_number(full_rows)}: {format_number(full_rows / stochastic_rows)} times as many. The figure "
        "normalizes both runs to the same width.",
        "Progress follows the rows read. The formula sums one gradient for each row of the batch, so at one "
        "small learning rate a row moves the weights about as far in any variant. The step sizes, "
        f"{format_number(step_sizes['stochastic'])} for stochastic and {format_number(step_sizes['full'])} "
        "for full descent, reflect this.",
    ]
    initial_cost = _interpolate_test_cost(tables, "stochastic", 0)
    stochastic_cost = _interpolate_test_cost(tables, "stochastic", stochastic_rows)
    mini_cost = _interpolate_test_cost(tables, "mini-batch", stochastic_rows)
    if math.isfinite(stochastic_cost + mini_cost):
        blocks.append(
            f"As a check, stop mini-batch descent once it too has read {rows_text}. Its test cost goes from "
            f"{initial_cost:.4g} to {mini_cost:.4g}, and stochastic descent's to {stochastic_cost:.4g}."
        )
    barely_improves = findings.claims[2].holds
    title = "Why stochastic descent looks flat" if barely_improves else "How little stochastic descent reads"
    return Section(title, [*blocks, plot])


def _interpolate_test_cost(tables: ResultTables, variant: str, rows_read: float) -> float:
    """Return the test cost of the first seed after `rows_read` rows, or NaN if the run ended earlier."""
    runs = tables.runs[tables.runs["variant"] == variant].sort_values("seed")
    trace = tables.traces[tables.traces["run"].isin(runs["run"].head(1))]
    if trace.empty:
        return np.nan
    checkpoint_rows = (trace["epoch"] * tables.meta.data.rows).round()
    return float(np.interp(rows_read, checkpoint_rows, trace["test_cost"], right=np.nan))


def _build_tuned_section(tables: ResultTables, recipe_summary: pd.DataFrame) -> Section:
    title, part = "Tuned step sizes and equal passes", get_finished_part(tables, TUNED_PART)
    if part is None:
        return Section(title, [])
    summary = summarize_runs(part)
    blocks: list[Block] = [
        f"Now every variant makes {format_count(part.meta.budget_epochs or math.nan, 'pass')}, so all read "
        "the same number of rows. Each step size is tuned on the training rows, and all start from zero "
        "weights. The recipe adds the L2 penalty once per batch, but here it is added once per row, so "
        "compare these test costs only with each other.",
        _create_table(part, summary),
    ]
    recipe_error = recipe_summary.set_index("variant")["test_error"].get("stochastic", math.nan)
    tuned_error = summary.set_index("variant")["test_error"].get("stochastic", math.nan)
    if math.isfinite(recipe_error + tuned_error):
        is_better = tuned_error < recipe_error
        subject = "Stochastic descent does learn: its" if is_better else "Stochastic descent's"
        blocks.append(
            f"{subject} test {tables.meta.data.error_name} is {format_number(tuned_error)} here, against "
            f"{format_number(recipe_error)} under the recipe."
        )
    return Section(title, [*blocks, Plot("tuned", figures.draw_tuned_comparison)])
