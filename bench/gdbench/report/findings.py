"""The findings of any type of study, as text that the terminal, the HTML page and notebooks share."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from gdbench.analysis.intervals import CONFIDENCE_LEVEL, ConfidenceInterval
from gdbench.analysis.summary import BatchSweep
from gdbench.analysis.verdict import Standing, Verdict
from gdbench.formatting import format_count, format_list, format_number, format_variant_name
from gdbench.storage.tables import Metadata, ResultTables, TunedSettings

MAX_FAILURE_MESSAGES = 3


@dataclass(frozen=True)
class ClaimWording:
    """One sentence for each outcome, so that a refuted claim is never printed as a fact."""

    statement: str
    denial: str
    question: str


CONVERGES_FASTER = ClaimWording(
    "Full descent converges faster than mini-batch descent.",
    "Full descent did not converge faster than mini-batch descent.",
    "Does full descent converge faster than mini-batch descent?",
)
RUNS_SLOWER = ClaimWording(
    "Full descent runs slower.",
    "Full descent did not run slower than mini-batch descent.",
    "Does full descent run slower than mini-batch descent?",
)


@dataclass(frozen=True)
class Claim:
    """A tested claim about gradient descent. If the runs are inconclusive, `holds` is None."""

    number: int
    wording: ClaimWording
    holds: bool | None
    evidence: str

    @property
    def verdict(self) -> str:
        return {True: "holds", False: "fails", None: "undecided"}[self.holds]

    @property
    def heading(self) -> str:
        outcomes = {True: "holds", False: "does not hold", None: "is undecided"}
        return f"Claim {self.number} {outcomes[self.holds]}"

    @property
    def sentence(self) -> str:
        """The wording that matches the outcome."""
        if self.holds is None:
            return self.wording.question
        return self.wording.statement if self.holds else self.wording.denial


@dataclass(frozen=True)
class Findings:
    headline: str
    summary: pd.DataFrame
    details: tuple[str, ...] = ()
    """A line or two of evidence, printed under the headline."""
    notes: tuple[str, ...] = ()
    """The caveats that apply to this result."""
    background: tuple[str, ...] = ()
    """Paragraphs that only the HTML page shows."""
    claims: tuple[Claim, ...] = ()
    verdict: Verdict | None = None
    standings: tuple[Standing, ...] = ()
    """In the ranking metric, starting with the leader."""
    effective_target: float | None = None
    """The study's target, or a looser one if no variant reached that."""
    rankings: dict[str, list[str]] = field(default_factory=dict)
    """For each cost metric, the variants that reached the target on every seed, best first."""
    batch_sweeps: tuple[BatchSweep, ...] = ()
    tuning_note: str | None = None
    settings: dict[str, Any] | None = None
    """The leader's keyword arguments for `fit` and the estimators."""
    training_code: str = ""


def describe_run_problems(tables: ResultTables, *, divergence_expected: bool = False) -> Iterator[str]:
    """Yield notes on unfinished, diverged and failed runs, and on timings that may not be comparable."""
    meta, runs = tables.meta, tables.runs
    if meta.partial:
        command = meta.resume_command
        resume = f"run: {command}" if command else "run the study again with the same output directory."
        run_count = len(runs) + sum(len(part.runs) for part in tables.parts.values())
        yield f"This result is partial, with {format_count(run_count, 'finished run')}. To resume, {resume}"
    seed_counts = runs["variant"].value_counts().to_dict()
    for status in ("failed",) if divergence_expected else ("diverged", "failed"):
        labels = []
        for name, count in runs.loc[runs["status"] == status, "variant"].value_counts(sort=False).items():
            suffix = "" if count == seed_counts[name] else f" on {count} of {seed_counts[name]} seeds"
            labels.append(format_variant_name(str(name)) + suffix)
        if labels:
            yield f"{status.capitalize()}: {format_list(labels)}."
    failed = runs[runs["status"] == "failed"].dropna(subset="message").drop_duplicates(["variant", "message"])
    for row in failed.head(MAX_FAILURE_MESSAGES).itertuples():
        yield f"{format_variant_name(str(row.variant))} failed with: {row.message}"
    hosts = sorted(runs["host"].dropna().unique())
    if len(hosts) > 1:
        yield (
            f"The times come from {len(hosts)} machines ({format_list(hosts)}). Ratios compare runs of one "
            "seed on one machine; the seconds in tables and figures mix the machines."
        )
    if count := int(runs["shared_host"].sum()):
        shared_runs = format_count(count, "run")
        yield f"{shared_runs} of {len(runs):,} shared a machine with others, and may be slower."


def format_ratio_interval(ratio: ConfidenceInterval) -> str:
    if math.isnan(ratio.low):
        return "one seed, so no interval"
    return f"{CONFIDENCE_LEVEL:.0%} interval {format_number(ratio.low)}–{format_number(ratio.high)}×"


def get_target_name(meta: Metadata) -> str:
    """Return the name of the quantity that must fall below the target, such as `validation RMSE`."""
    return (
        "validation " * meta.validation_gap + "gap"
        if meta.target_column == "gap"
        else f"validation {meta.data.error_name}"
    )


def get_reference_name(meta: Metadata) -> str:
    """Return the name of the point at which the gap is zero. A network has no known optimum."""
    return "reference" if meta.hidden else "optimum"


def format_target(meta: Metadata, target: float) -> str:
    return f"a {get_target_name(meta)} of {target:g}"


def list_tuned_settings(tables: ResultTables, variant: str) -> list[str]:
    """Return the step size, tuned options and horizon of `variant` as phrases, such as `step 0.5`."""
    run = tables.runs[tables.runs["variant"] == variant].iloc[0]
    tuned = tables.meta.tuning.get(variant) or TunedSettings(step=run["step"])
    phrases = [f"step {tuned.step:.3g}"] if tuned.step and not math.isnan(tuned.step) else []
    phrases += [f"{name} {json.dumps(value)}" for name, value in tuned.options.items()]
    if not math.isnan(run["horizon"]):
        phrases.append(f"a horizon of {format_count(run['horizon'], 'pass')}")
    return phrases
