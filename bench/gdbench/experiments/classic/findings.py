"""The findings of the classic experiment: four claims, each evaluated on the stored traces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from gdbench.analysis.summary import summarize_runs
from gdbench.experiments.study_type import count_rows_read, describe_failed_parts, get_finished_part
from gdbench.formatting import format_count, format_duration, format_list, format_number, format_variant_name
from gdbench.report.findings import CONVERGES_FASTER, RUNS_SLOWER, Claim, ClaimWording, Findings
from gdbench.storage.tables import ResultTables

TUNED_PART = "tuned"
"""The part that runs the same variants with tuned step sizes and equal passes."""
COST_TOLERANCE_FACTOR = 1.1
"""A cost up to this multiple of another counts as having reached it."""
SMALL_IMPROVEMENT_FRACTION = 0.25
JAGGED_FRACTION = 0.03
"""A curve is jagged if it changes direction on more than this fraction of its updates."""
ONLY_FULL_IS_SMOOTH = ClaimWording(
    "Full descent's cost moves smoothly; the other two are jagged.",
    "Smoothness did not set full descent apart from the other two.",
    "Is full descent's cost the only one that moves smoothly?",
)

ClaimResult = tuple[bool | None, str]
"""Whether a claim holds on one seed (None if undecided), and the evidence."""


@dataclass(frozen=True)
class _TracedRun:
    name: str
    has_diverged: bool
    seconds: float
    trace: pd.DataFrame

    @property
    def final(self) -> "pd.Series[float]":
        return self.trace.iloc[-1]


def create_classic_findings(tables: ResultTables) -> Findings:
    summary, claims = summarize_runs(tables), _evaluate_claims(tables)
    details = tuple(_describe_work(tables, summary))
    # The headline quotes the classic statement only if it held: readers remember a quote, not its negation.
    outcomes = {claim.holds for claim in claims[:2]}
    if False in outcomes:
        conclusion = "The classic result did not hold"
    elif None in outcomes:
        conclusion = "The classic result could not be judged"
    else:
        conclusion = "“Full descent converges faster but runs slower” held"
        details = ("That is, it needs fewer updates, but each costs more and its run takes longer.", *details)
    headline = f"{conclusion} on {tables.meta.data.name}: {_summarize_claims(claims)}."
    return Findings(headline, summary, details, notes=describe_failed_parts(tables), claims=claims)


def find_turning_points(costs: ArrayLike) -> NDArray[np.intp]:
    """Return the indices at which the finite `costs` change direction. A plateau is not a change."""
    values = np.asarray(costs, float)
    signs = np.sign(np.diff(values[np.isfinite(values)]))
    nonzero_indices = np.flatnonzero(signs)
    return nonzero_indices[np.flatnonzero(np.diff(signs[nonzero_indices])) + 1]


def _summarize_claims(claims: Sequence[Claim]) -> str:
    clauses = []
    for holds, singular, plural in (
        (True, "holds", "hold"),
        (False, "does not hold", "do not hold"),
        (None, "is undecided", "are undecided"),
    ):
        numbers = [str(claim.number) for claim in claims if claim.holds is holds]
        if len(numbers) == len(claims):
            clauses.append(f"all four claims {plural}")
        elif len(numbers) > 1:
            clauses.append(f"claims {format_list(numbers)} {plural}")
        elif numbers:
            clauses.append(f"claim {numbers[0]} {singular}")
    return "; ".join(clauses)


def _describe_work(tables: ResultTables, summary: pd.DataFrame) -> Iterator[str]:
    """Yield sentences on the recipe's unequal work, and on the test errors at equal work."""
    rows_read = count_rows_read(tables, summary)
    if rows_read.get("stochastic", np.inf) < rows_read.get("full", 0):
        yield (
            f"The recipe gives its runs unequal work: stochastic descent reads "
            f"{format_count(rows_read['stochastic'], 'row')} of data in all, and full descent "
            f"{format_number(rows_read['full'])}."
        )
    if part := get_finished_part(tables, TUNED_PART):
        tuned = summarize_runs(part).dropna(subset="test_error")
        is_classification = bool(tables.meta.data.classes)
        errors = [
            f"{f'{error:.1%}' if is_classification else format_number(error)} for {format_variant_name(name)}"
            for name, error in zip(tuned["variant"], tuned["test_error"], strict=True)
        ]
        if errors:
            metric = "error rate" if is_classification else "RMSE"
            yield f"With equal work and tuned step sizes, the test {metric} is {format_list(errors)}."


def _evaluate_claims(tables: ResultTables) -> tuple[Claim, ...]:
    """Return the four claims. A claim must hold on every seed; its evidence is from the worst seed."""
    runs_by_seed = _group_runs_by_seed(tables)
    checks: list[tuple[ClaimWording, Callable[..., ClaimResult], list[str]]] = [
        (CONVERGES_FASTER, _check_converges_faster, ["full", "mini-batch"]),
        (RUNS_SLOWER, _check_runs_slower, ["full", "mini-batch"]),
        (_create_improvement_wording(tables), _check_barely_improves, ["full", "stochastic"]),
        (ONLY_FULL_IS_SMOOTH, _check_only_full_is_smooth, ["full", "mini-batch", "stochastic"]),
    ]
    claims = []
    for number, (wording, check_claim, names) in enumerate(checks, 1):
        results = [check_claim(*map(runs.get, names)) for runs in runs_by_seed if set(names) <= set(runs)]
        if not results:
            claims.append(Claim(number, wording, None, f"It needs finished runs of {format_list(names)}."))
            continue
        holds, evidence = min(results, key=lambda result: [False, None, True].index(result[0]))
        if len(results) > 1:
            pass_count = sum(result[0] is True for result in results)
            evidence = f"It holds on {pass_count} of {len(results)} seeds. On the worst seed: {evidence}"
        claims.append(Claim(number, wording, holds, evidence))
    return tuple(claims)


def _group_runs_by_seed(tables: ResultTables) -> list[dict[str, _TracedRun]]:
    traces = dict(list(tables.traces.groupby("run")))
    runs_by_seed: dict[int, dict[str, _TracedRun]] = {}
    for row in tables.runs.sort_values("seed").to_dict("records"):
        if row["status"] != "failed" and row["run"] in traces:
            trace = traces[row["run"]].drop(columns="run")
            run = _TracedRun(row["variant"], row["status"] == "diverged", row["train_seconds"], trace)
            runs_by_seed.setdefault(row["seed"], {})[run.name] = run
    return list(runs_by_seed.values())


def _check_converges_faster(full: _TracedRun, mini: _TracedRun) -> ClaimResult:
    # The target derives from the final costs, so a run that ends at a high cost would get an easy target.
    if reason := _get_nonconvergence_reason(full):
        return False, f"It did not converge: {reason}."
    if reason := _get_nonconvergence_reason(mini):
        return None, f"There is no common target cost. Mini-batch descent did not converge: {reason}."
    full_cost, mini_cost = full.final["test_cost"], mini.final["test_cost"]
    if full_cost > COST_TOLERANCE_FACTOR * mini_cost:
        return False, (
            f"Full descent ends at a test cost of {format_number(full_cost)}, well above mini-batch's "
            f"{format_number(mini_cost)}."
        )
    target, initial_cost = COST_TOLERANCE_FACTOR * max(full_cost, mini_cost), full.trace["test_cost"].iloc[0]
    if target >= initial_cost:
        return None, (
            f"The test cost decreases too little to decide: from {format_number(initial_cost)} to "
            f"{format_number(full_cost)} for full, and to {format_number(mini_cost)} for mini-batch."
        )
    full_row, mini_row = (run.trace[run.trace["test_cost"] <= target].iloc[0] for run in (full, mini))
    return bool(full_row["update"] < mini_row["update"]), (
        f"To reach a test cost of {format_number(target)}, full needs "
        f"{format_count(full_row['update'], 'update')} and mini-batch {format_number(mini_row['update'])}. "
        f"In passes over the data that is {format_number(full_row['epoch'])} against "
        f"{format_number(mini_row['epoch'])}, and in time {format_duration(full_row['seconds'])} against "
        f"{format_duration(mini_row['seconds'])}."
    )


def _get_nonconvergence_reason(run: _TracedRun) -> str | None:
    min_cost, final_cost = run.trace["test_cost"].min(), run.final["test_cost"]
    if run.has_diverged or not np.isfinite(final_cost):
        return "its cost diverged"
    if final_cost > COST_TOLERANCE_FACTOR * min_cost:
        return f"its test cost increased from {format_number(min_cost)} to {format_number(final_cost)}"
    return None


def _check_runs_slower(full: _TracedRun, mini: _TracedRun) -> ClaimResult:
    if overflowed := [run.name for run in (full, mini) if not np.isfinite(run.final["test_cost"])]:
        return None, f"The run times are not comparable: the cost of {format_list(overflowed)} overflowed."
    update_times = [format_duration(run.seconds / max(run.final["update"], 1)) for run in (full, mini)]
    return bool(full.seconds > mini.seconds), (
        f"Full trains for {format_duration(full.seconds)} and mini-batch for "
        f"{format_duration(mini.seconds)}, making {format_number(full.final['epoch'])} and "
        f"{format_number(mini.final['epoch'])} passes. One update takes {' against '.join(update_times)}."
    )


def _create_improvement_wording(tables: ResultTables) -> ClaimWording:
    updates = tables.runs.loc[tables.runs["variant"] == "stochastic", "updates"]
    amount = f"{updates.max():,}" if len(updates) else "a few"
    return ClaimWording(
        f"{amount.capitalize()} stochastic updates barely improve the error.",
        f"{amount.capitalize()} stochastic updates were enough to improve the error clearly.",
        f"Do {amount} stochastic updates barely improve the error?",
    )


def _check_barely_improves(full: _TracedRun, stochastic: _TracedRun) -> ClaimResult:
    initial_error = full.trace["test_error"].iloc[0]
    full_error, stochastic_error = full.final["test_error"], stochastic.final["test_error"]
    evidence = (
        f"From a test error of {format_number(initial_error)}, stochastic ends at "
        f"{format_number(stochastic_error)} and full at {format_number(full_error)}"
    )
    full_gain, stochastic_gain = initial_error - full_error, initial_error - stochastic_error
    if not full_gain > 0:
        return None, f"{evidence}: full descent gains nothing to compare with."
    if not stochastic_gain >= 0:
        return True, f"{evidence}: the stochastic run gains nothing."
    fraction = stochastic_gain / full_gain
    return bool(fraction < SMALL_IMPROVEMENT_FRACTION), (
        f"{evidence}. That is {fraction:.0%} of full's gain, and under {SMALL_IMPROVEMENT_FRACTION:.0%} "
        "counts as barely."
    )


def _check_only_full_is_smooth(*runs: _TracedRun) -> ClaimResult:
    """Return whether only the first of `runs`, full descent, has few turning points, and the evidence."""
    fractions, clauses = [], []
    for run in runs:
        turn_count, update_count = len(find_turning_points(run.trace["test_cost"])), run.final["update"]
        fractions.append(turn_count / max(update_count, 1))
        clauses.append(f"{turn_count:,} of {update_count:,.0f} updates for {run.name} ({fractions[-1]:.1%})")
    turns = format_list(clauses)
    evidence = f"The test cost changes direction on {turns}; over {JAGGED_FRACTION:.0%} is jagged."
    if runs[0].has_diverged:
        return False, f"Full descent diverged. {evidence}"
    return bool(fractions[0] < JAGGED_FRACTION < min(fractions[1:])), evidence
