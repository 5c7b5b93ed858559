"""A comparison's findings as text: headline, notes, claims and the code that trains the winner."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas as pd

from gdbench.analysis.intervals import estimate_geometric_mean
from gdbench.analysis.summary import (
    OPTIMIZER_COLUMNS,
    BatchSweep,
    group_batch_sweeps,
    rank_variants,
    summarize_comparison,
)
from gdbench.analysis.time_to_target import (
    FAILURE_STATUSES,
    CostSample,
    compute_cost_to_target,
    compute_tightest_targets,
    is_reliable,
    round_target_up,
    select_effective_target,
)
from gdbench.analysis.verdict import (
    TIE_MARGIN,
    Standing,
    Verdict,
    compute_standings,
    decide_verdict,
    estimate_required_seed_count,
)
from gdbench.config.study import CostMetric
from gdbench.formatting import format_count, format_duration, format_list, format_number, format_variant_name
from gdbench.report.findings import (
    CONVERGES_FASTER,
    RUNS_SLOWER,
    Claim,
    ClaimWording,
    Findings,
    format_ratio_interval,
    format_target,
    list_tuned_settings,
)
from gdbench.storage.tables import Metadata, ResultTables
from gdbench.training.crossing import TREND_WINDOW

MAX_SUGGESTIONS = 2
MAX_CODE_LINE_LENGTH = 88
CLASSIC_BATCH_COUNT = 82
"""Mini-batches per epoch in the classic experiment."""
MAX_CLAIM_GAP = 0.5
"""The claims are about convergence, which a larger gap does not show."""
_CLAIMS: dict[CostMetric, ClaimWording] = {"updates": CONVERGES_FASTER, "seconds": RUNS_SLOWER}


def create_comparison_findings(tables: ResultTables) -> Findings:
    meta, target = tables.meta, select_effective_target(tables)
    standings = compute_standings(tables, target=target)
    verdict, summary = decide_verdict(meta, standings, target), summarize_comparison(tables, standings)
    findings = Findings(
        _format_headline(tables, verdict, standings, target),
        summary,
        verdict=verdict,
        standings=standings,
        effective_target=target,
        tuning_note=_describe_tuning_cost(tables),
    )
    if not verdict.leaders:
        return findings
    sweeps, settings = group_batch_sweeps(summary), get_fit_settings(tables, verdict.leaders[0], target)
    return replace(
        findings,
        details=tuple(_describe_evidence(meta, standings, target)),
        notes=(*describe_baselines(meta, summary), *_describe_caveats(meta, summary)),
        background=tuple(_describe_background(tables, summary)),
        claims=_evaluate_claims(tables, sweeps),
        rankings=rank_variants(summary),
        batch_sweeps=tuple(
            sweep for sweep in sweeps if len(sweep.rows) >= 3 and (sweep.rows["reached"] == 1).sum() >= 2
        ),
        settings=settings,
        training_code=generate_training_code(meta, settings or {}),
    )


def _format_headline(
    tables: ResultTables, verdict: Verdict, standings: Sequence[Standing], target: float
) -> str:
    if verdict.outcome == "uninformative":
        return "No winner: the features explain almost nothing, so there is no descent to compare."
    if not verdict.leaders:
        return "No winner: every variant diverged or failed on half of its seeds or more."
    meta, best = tables.meta, standings[0]
    requested, effective = format_target(meta, meta.target), format_target(meta, target)
    if best.status != "leader":
        closest = _format_subject(best)
        return f"Undecided: no variant gets near {requested} on every seed. {closest} comes closest."
    sentences = []
    if target != meta.target:
        sentences.append(f"No variant reached {requested} on every seed, so this is judged at {effective}.")
    sentences.append(_describe_outcome(verdict, standings))
    if settings := format_list(list_tuned_settings(tables, best.variant)):
        is_only_leader = verdict.outcome == "winner" or len(standings) == 1
        prefix = "Use" if is_only_leader else f"For {format_variant_name(best.variant)}, use"
        sentences.append(f"{prefix} {settings}.")
    return " ".join(filter(None, [*sentences, meta.by_reason]))


def _describe_outcome(verdict: Verdict, standings: Sequence[Standing]) -> str:
    best = standings[0]
    leader, by = _format_subject(best), "" if verdict.by == "seconds" else f" by {verdict.by}"
    others = [format_variant_name(name) for name in verdict.leaders[1:]]
    if len(standings) == 1:
        return (
            f"{leader} is the only variant, and takes {_format_cost(best.cost_to_target.value, verdict.by)}."
        )
    if verdict.outcome == "tie":
        return (
            f"{format_list([leader, *others])} tie{by}: they are within {TIE_MARGIN - 1:.0%} of each other."
        )
    if verdict.outcome == "undecided":
        reason = "needs more runs to be called the winner"
        if others:
            reason = f"its lead over {format_list(others)} may be more or less than {TIE_MARGIN - 1:.0%}"
        return f"Undecided: {format_variant_name(best.variant)} leads{by}, but {reason}."
    runner_up = standings[1]
    if runner_up.status == "broken":
        return f"{leader} wins{by}: the rest diverged, failed or stalled above the target."
    if runner_up.is_censored:
        return f"{leader} wins{by}: it is at least {_format_ratio(runner_up)}× as fast as any other."
    rival = format_variant_name(runner_up.variant)
    return f"{leader} wins{by}: it is {_format_ratio(runner_up)}× as fast as {rival}, the next best."


def _describe_evidence(meta: Metadata, standings: Sequence[Standing], target: float) -> Iterator[str]:
    """Yield the costs of the leader and the runner-up, and what would decide the open standings."""
    leader, *rivals = standings
    if leader.status != "leader":
        yield "A looser target, other step sizes (--step) or a larger budget (--epochs) may settle it."
        return
    evidence = f"{_format_subject(leader)} reaches {format_target(meta, target)}"
    if meta.target_column == "gap":
        reference = "the reference cost" if meta.hidden else "the optimum"
        evidence += f" ({100 * (1 - target):.10g}% of the way to {reference})"
    evidence += f" in {_format_cost(leader.cost_to_target.value, meta.by)}."
    if rivals and math.isfinite(rivals[0].ratio_to_best.value):
        runner_up = rivals[0]
        ratio = f"{_format_ratio(runner_up)}× " + (
            "as long" if meta.by == "seconds" else f"as many {meta.by}"
        )
        interval = format_ratio_interval(runner_up.ratio_to_best)
        evidence += f" {_format_subject(runner_up)} needs "
        evidence += f"at least {ratio}." if runner_up.is_censored else f"{ratio} ({interval})."
    yield evidence
    suggestions, seed_counts = [], []
    for rival in rivals:
        if rival.status != "open":
            continue
        if suggestion := _suggest_change(leader, rival):
            suggestions.append(suggestion)
        else:
            seed_counts.append(estimate_required_seed_count(leader, rival))
    yield from list(dict.fromkeys(suggestions))[:MAX_SUGGESTIONS]
    if seed_counts:
        yield f"More seeds may settle it: about {max(seed_counts):,} (--seeds)."


def _suggest_change(leader: Standing, rival: Standing) -> str | None:
    """Return what would decide the open standing `rival`, or None if more seeds are sufficient."""
    name = format_variant_name(rival.variant)
    if min(leader.seed_count, rival.seed_count) < 2:
        return "A verdict needs every variant on at least two seeds."
    if rival.failed_seed_count:
        seeds = f"{rival.failed_seed_count} of {rival.seed_count} seeds"
        return f"Other settings would settle it: {name} cannot reach the target on {seeds}."
    if rival.is_censored:
        return f"A larger budget (--epochs) would settle it: {name} was stopped too early to be ranked."
    if math.isnan(rival.ratio_to_best.low):
        return "Running all variants of a seed on one machine would settle it."
    return None


def _format_cost(cost: float, metric: CostMetric) -> str:
    if metric == "seconds":
        return format_duration(cost)
    return format_count(cost, "pass" if metric == "passes" else "update")


def _format_ratio(rival: Standing) -> str:
    ratio = rival.ratio_to_best.value
    return f"{ratio:.1f}" if 1.5 <= ratio < 10 and not rival.is_censored else format_number(ratio)


def _format_subject(standing: Standing) -> str:
    """Return the name for the start of a sentence. Names that users type keep their letter case."""
    name = format_variant_name(standing.variant)
    return name.capitalize() if name == "full batch" else name


def _describe_caveats(meta: Metadata, summary: pd.DataFrame) -> Iterator[str]:
    leaders = summary[summary["standing"].isin(["leader", "tied"]) & (summary["reached"] > 0.9)]
    for row in leaders.to_dict("records"):
        if miss_count := round((1 - row["reached"]) * row["seeds"]):
            name = format_variant_name(row["variant"])
            yield f"{name} missed the target on {miss_count} of {row['seeds']} seeds."
    if names := format_list(
        [format_variant_name(name) for name, tuned in meta.tuning.items() if tuned.at_edge]
    ):
        yield f"The step size is at the edge of the search for {names}; a better one may lie outside it."
    has_decay = any(json.loads(text).get("weight_decay") for text in summary["options"].dropna())
    if has_decay and meta.target_column == "gap" and not meta.validation_gap:
        yield "weight_decay is not part of the cost, so it can keep a variant from the target. l2 is."
    slow_paths = meta.slow_path_reasons
    if summary.loc[summary["variant"].isin(slow_paths), "lag_at_least"].any():
        for reason in dict.fromkeys(slow_paths.values()):
            names = format_list(
                [format_variant_name(name) for name in slow_paths if slow_paths[name] == reason]
            )
            yield f"The comparison stopped {names} early. {reason}"
    full_batch = summary[summary["batch_size"].eq(meta.data.rows).fillna(False)].dropna(subset="rule")
    duplicates = full_batch[full_batch.duplicated(OPTIMIZER_COLUMNS, keep=False)]
    if not duplicates["standing"].isin(["beaten", "broken"]).all():
        names = format_list([format_variant_name(name) for name in duplicates["variant"]])
        yield f"There are only {meta.data.rows:,} training rows, so {names} use the same full batch."
    is_solver = summary.loc[summary["seeds"] > 0, "rule"].isna()
    if meta.by == "seconds" and is_solver.any() and not is_solver.all():
        yield "A custom solver's wall time includes Python overhead, which the compiled rules do not have."


def describe_baselines(meta: Metadata, summary: pd.DataFrame) -> Iterator[str]:
    """Yield a warning if the leader's test cost is worse than a baseline's."""
    for name, scores in meta.baselines.items():
        margin = 1.05 if name == "linear optimum" else 1
        if summary["test_cost"].iloc[0] > margin * fmean(scores["test_cost"]) and (
            meta.hidden or margin == 1
        ):
            yield f"The leader's test cost is worse than the {name}'s."
            break


def _describe_background(tables: ResultTables, summary: pd.DataFrame) -> Iterator[str]:
    meta = tables.meta
    if meta.validation_gap:
        yield (
            "The gap is the log of the validation cost, from the constant model's (1) to the lowest that "
            "Adam reaches at batch 100 with any of three step sizes (0). The test rows are only scored."
        )
    elif meta.hidden:
        yield (
            "A network has no known optimum, so the gap is measured to a reference cost that was fixed "
            "before the comparison: the lowest that Adam reaches at batch 100, on a cosine schedule of at "
            "least 100 passes, with the best of three step sizes. A run may go below it."
        )
    if meta.target_error is not None:
        yield (
            f"The target is evaluated on {meta.data.validation_rows:,} validation rows, split from the "
            "training rows. The test rows are not used for tuning or stopping."
        )
    if meta.budget_epochs is None and summary["lag_at_least"].any():
        yield (
            "Budgets are capped adaptively: a variant is stopped once it has used several times the "
            "leader's cost, so its ratio to the leader is a lower bound."
        )
    if summary["seeds"].max() > 1:
        covered = "tuning, shuffling" if meta.format_version > 2 else "shuffling"
        yield (
            f"The confidence intervals apply to this data split, and cover {covered} and timing noise. A "
            f"ratio's interval lies within {TIE_MARGIN - 1:.0%} for a tie, and beyond that for a win."
        )


def _describe_tuning_cost(tables: ResultTables) -> str:
    trials, runs = tables.trials, tables.runs
    if trials.empty:
        return "No step size was tuned."
    tuning_time = format_duration((trials["train_seconds"] + trials["eval_seconds"]).sum())
    run_time = format_duration((runs["train_seconds"] + runs["eval_seconds"]).sum())
    return (
        f"Tuning cost {tuning_time} of training and evaluation, against {run_time} for the timed runs: "
        f"{format_count(len(trials), 'trial')} ({trials['dropped'].sum():,} dropped early) and "
        f"{format_number(trials['epochs'].sum())} passes. The time to target excludes it."
    )


def _evaluate_claims(tables: ResultTables, sweeps: Sequence[BatchSweep]) -> tuple[Claim, ...]:
    """Return classic claims 1 and 2 for the full batch and the most classic mini-batch, preferably of sgd."""
    row_count = tables.meta.data.rows
    for sweep in sorted(sweeps, key=lambda sweep: sweep.family != "sgd"):
        variants = dict(zip(sweep.rows["batch_size"], sweep.rows["variant"], strict=True))
        if row_count in variants and (mini_sizes := [size for size in variants if 1 < size < row_count]):
            mini_size = min(
                mini_sizes, key=lambda size: abs(math.log(size * CLASSIC_BATCH_COUNT / row_count))
            )
            return tuple(_compare_full_and_mini_batch(tables, [variants[row_count], variants[mini_size]]))
    return ()


def _compare_full_and_mini_batch(tables: ResultTables, names: list[str]) -> Iterator[Claim]:
    """Yield the claims at the tightest target that both sustained on the median seed, to resist outliers."""
    meta, runs = tables.meta, tables.runs
    tightest = compute_tightest_targets(tables).groupby(runs["variant"]).median()[names].max()
    both, reason = format_list([format_variant_name(name) for name in names]), None
    if runs.loc[runs["variant"].isin(names), "status"].isin(FAILURE_STATUSES).any():
        reason = f"It needs runs of {both} with none diverged or failed."
    elif meta.is_target_too_loose(tightest, MAX_CLAIM_GAP):
        reason = f"It needs both {both} to get at least halfway to the target."
    if reason:
        yield from (
            Claim(number, wording, None, reason) for number, wording in enumerate(_CLAIMS.values(), 1)
        )
        return
    target = meta.target if tightest == meta.target else round_target_up(tightest)
    cost_table = compute_cost_to_target(tables, target)
    for number, (metric, wording) in enumerate(_CLAIMS.items(), 1):
        full, mini = (CostSample.from_table(cost_table, meta, name, metric) for name in names)
        slower, faster = (full, mini) if full.estimate_ratio_to(mini).value > 1 else (mini, full)
        ratio = slower.estimate_ratio_to(faster, meta.interim_analysis_count)
        costs = [
            f"{format_variant_name(name)} takes {'' if is_reliable(sample.reached) else 'at least '}"
            f"{_format_cost(estimate_geometric_mean(sample.costs).value, metric)}"
            for name, sample in zip(names, (full, mini), strict=True)
        ]
        evidence = f"To reach {format_target(meta, target)}, {format_list(costs)}"
        factor = f"a factor of {format_number(ratio.value)} ({format_ratio_interval(ratio)})"
        # A censored cost is a lower bound: it can show that a variant is slower, but not that it is faster.
        if not is_reliable(faster.reached):
            yield Claim(number, wording, None, f"{evidence}, which is inconclusive.")
        elif not ratio.low > max(TIE_MARGIN, meta.checkpoint_spacing):
            yield Claim(number, wording, None, f"{evidence}: {factor}. That is not significant.")
        else:
            yield Claim(
                number, wording, slower is (mini if metric == "updates" else full), f"{evidence}: {factor}."
            )


def get_fit_settings(
    tables: ResultTables, variant: str, target: float | None = None
) -> dict[str, Any] | None:
    """Return the non-default keywords with which `fit` repeats the median run. None for a custom solver."""
    meta, runs = tables.meta, tables.runs
    runs = runs[(runs["variant"] == variant) & ~runs["status"].isin(FAILURE_STATUSES)].dropna(subset="rule")
    if runs.empty:
        return None
    run = runs.sort_values("updates").iloc[len(runs) // 2]
    fraction = 1.0
    if target is None:  # each split has its own settings; take those that the headline gives
        run = runs.iloc[(runs["step"].fillna(0) - (meta.tuning[variant].step or 0)).abs().argmin()]
    elif target != meta.target:  # its runs went on beyond this looser target
        needed = TREND_WINDOW * compute_cost_to_target(tables, target).loc[runs.index, "updates"].median()
        fraction = min(needed / max(run["updates"], 1), 1)
    batch_size = int(run["batch_size"])
    epochs = run["updates"] / math.ceil(meta.data.rows / batch_size)
    settings: dict[str, Any] = {
        "loss": meta.data.loss,
        "l2": meta.l2,
        "start": "constant",
        "rule": meta.custom_rules.get(run["rule"], run["rule"]),
        "batch_size": "full" if batch_size == meta.data.rows else batch_size,
        "step": float(run["step"]),
        "epochs": max(1, math.ceil(fraction * epochs)),
    }
    if run["schedule"] != "constant":
        # The horizon is stored in passes, and an epoch of svrg is two passes.
        horizon = run["horizon"] * epochs / run["epochs"]
        settings |= {"schedule": run["schedule"], "horizon": float(f"{horizon:.6g}")}
    optional = {
        "hidden": meta.hidden,
        "class_weight": meta.study.get("class_weight"),
        "options": json.loads(run["options"]),
        "warmup": float(run["warmup"]),
        "average": bool(run["average"]),
        "replacement": bool(run["replacement"]),
    }
    return settings | {name: value for name, value in optional.items() if value} | meta.data.fit_keywords


def generate_training_code(meta: Metadata, settings: Mapping[str, Any]) -> str:
    """Return Python source that fits `model`, a pipeline for raw rows, with the estimator's `settings`.

    It is empty if there are no settings, or if `meta` does not record the preprocessing.
    """
    if not meta.data.preparation or not settings:
        return ""
    estimator = "GDClassifier" if meta.data.classes else "GDRegressor"
    keys = [key for key in settings if key not in meta.data.fit_keywords]  # the pipeline preprocesses
    arguments = [f"{key}={_format_literal(settings[key], meta)}," for key in keys]
    lines = [
        "from sklearn.pipeline import make_pipeline",
        f"from gdbench import {estimator}",
        *meta.data.preparation.split("\n"),
        _format_call(f"winner = {estimator}", arguments),
        "model = make_pipeline(preparer, winner)",
    ]
    if any(line.startswith("label_scaler =") for line in lines):
        lines.append("from sklearn.compose import TransformedTargetRegressor")
        lines.append("model = TransformedTargetRegressor(model, transformer=label_scaler)")
    lines.append("model.fit(rows, labels)  # model.predict then takes new rows with the same columns")
    imports = sorted(line for line in lines if line.startswith("from "))
    return "\n".join([*imports, "", *(line for line in lines if line not in imports)])


def _format_call(prefix: str, arguments: list[str]) -> str:
    lines = [""]
    for argument in arguments:
        if lines[-1] and len(f"    {lines[-1]} {argument}") > MAX_CODE_LINE_LENGTH:
            lines.append("")
        lines[-1] = f"{lines[-1]} {argument}".lstrip()
    one_line = f"{prefix}({' '.join(lines).removesuffix(',')})"
    return (
        one_line if len(one_line) <= MAX_CODE_LINE_LENGTH else "\n    ".join([f"{prefix}(", *lines]) + "\n)"
    )


def _format_literal(value: Any, meta: Metadata) -> str:
    """Return `repr(value)`, or the function's name for a custom rule that was passed as a function."""
    if not isinstance(value, str) or ":" in value or value not in meta.custom_rules.values():
        return repr(value)
    return value if value.isidentifier() else "your_rule"
