"""The order of a comparison's report: the standings, the code that trains the winner, and the evidence."""

from functools import partial

from gdbench.analysis.summary import BatchSweep, summarize_costs
from gdbench.formatting import format_number
from gdbench.report.blocks import Block, Claims, Code, Plot, Section
from gdbench.report.comparison.figures import plot_batch_sweeps, plot_convergence, plot_costs, plot_test_error
from gdbench.report.comparison.step_size_figure import plot_step_size_searches
from gdbench.report.comparison.tables import (
    create_cost_table,
    create_glossary,
    create_standings_table,
    create_tuning_table,
)
from gdbench.report.findings import Findings
from gdbench.storage.tables import ResultTables


def create_comparison_outline(tables: ResultTables, findings: Findings) -> list[Section]:
    """Return the sections. They list every plot, so that the stale files of an empty one are removed."""
    meta, sweeps = tables.meta, findings.batch_sweeps
    target = meta.target if findings.effective_target is None else findings.effective_target
    costs = summarize_costs(tables, findings.standings, target)
    standings: list[Block] = [create_standings_table(meta, findings, costs)]
    cost_blocks: list[Block] = [Plot("time-to-target", partial(plot_costs, costs=costs))]
    tuning: list[Block] = [Plot("step", plot_step_size_searches)]
    batch_blocks: list[Block] = [Plot("batch-size", partial(plot_batch_sweeps, sweeps=sweeps, costs=costs))]
    batch_blocks += map(describe_batch_sweep, sweeps)
    if findings.verdict is not None:
        standings.append(create_glossary(meta, findings.summary, target))
        if findings.verdict.leaders:
            cost_blocks.append(create_cost_table(findings.summary, costs))
        if not tables.trials.empty:
            tuning.append(create_tuning_table(meta, findings))
    if findings.claims:
        batch_blocks += [
            "The classic claims about full descent, with these step sizes:",
            Claims(findings.claims),
        ]
    training: list[Block] = []
    if findings.training_code:
        introduction = "The step size assumes this study's preprocessing. This code applies it, and trains."
        training = [introduction, Code(findings.training_code)]
    return [
        Section("", standings),
        Section("Convergence", [Plot("gap", partial(plot_convergence, effective_target=target))]),
        Section("Train with these settings", training),
        Section("Time and work to the target", cost_blocks),
        Section(f"The test {meta.data.error_name}", [Plot("test-error", plot_test_error)]),
        Section("The step size", tuning),
        Section("The batch size", batch_blocks),
    ]


def describe_batch_sweep(sweep: BatchSweep) -> str:
    """Return a sentence on the batch size up to which the updates to target decrease."""
    sizes, reached = sweep.rows["batch_size"], sweep.rows["reached"] == 1
    if (critical_size := sweep.critical_batch_size) is None:
        largest = "the largest tried" if reached.iloc[-1] else "the largest that always reached the target"
        return (
            f"With {sweep.family}, updates keep falling up to batch {sizes[reached].iloc[-1]:,}, {largest}."
        )
    return (
        f"With {sweep.family}, batches larger than {critical_size:,} stop saving updates: it needs "
        f"{format_number(sweep.updates[sizes == critical_size].iloc[0])}, and batch {sizes.iloc[-1]:,} "
        f"{'needs' if reached.iloc[-1] else 'misses the target in'} {format_number(sweep.updates.iloc[-1])}."
    )
