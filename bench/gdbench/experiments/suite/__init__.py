"""The suite study: a comparison on each of several data sets, and one verdict across them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import pandas as pd

from gdbench.analysis.verdict import CONTENDING_STATUSES, Outcome, StandingStatus, Verdict, decide_outcome
from gdbench.config.study import MAX_SCORED_RATIO, Study
from gdbench.experiments.comparison import Comparison
from gdbench.experiments.study_type import StudyType
from gdbench.experiments.suite import scores
from gdbench.experiments.suite.scores import SuiteRatios
from gdbench.formatting import format_count, format_list, format_variant_name
from gdbench.report.blocks import Section
from gdbench.report.comparison import held_out
from gdbench.report.findings import Findings, describe_run_problems, format_target
from gdbench.storage.tables import ResultTables

SUMMARY_COLUMNS = ["variant", "standing", "score", "score_at_most", "mean_ratio"]


class Suite(StudyType):
    has_part_reports = True

    def create_parts(self, study: Study) -> dict[str, Study]:
        return study.split_by_dataset()

    def create_procedure(self) -> None:
        return None

    def has_succeeded(self, tables: ResultTables) -> bool:
        return any(map(Comparison().has_succeeded, tables.parts.values()))

    def analyze_tables(self, tables: ResultTables) -> Findings:
        if tables.meta.metric != "time-to-target":
            return held_out.create_held_out_suite_findings(tables, _get_dataset_titles(tables))
        suite, titles = scores.compute_suite_ratios(tables), _get_dataset_titles(tables)
        reasons = suite.exclusion_reasons
        notes = tuple(f"{titles[name]} is excluded: {reasons[name].rstrip('.')}." for name in reasons)
        if not suite.ratios:
            headline = "No winner: no data set can be judged."
            verdict = Verdict(_get_outcome_without_datasets(set(reasons.values())), by=suite.metric)
            return Findings(headline, pd.DataFrame(columns=SUMMARY_COLUMNS), notes=notes, verdict=verdict)
        metas = [tables.parts[name].meta for name in suite.ratios]
        statuses = scores.rank_variants(suite)
        leaders = tuple(name for name, status in statuses.items() if status in CONTENDING_STATUSES)
        seed_count = max(part.standings[0].seed_count for part in suite.findings.values())
        outcome = decide_outcome(list(statuses.values()), seed_count)
        verdict = Verdict(outcome, leaders, suite.metric, data_sets=tuple(suite.ratios))
        metric_reason = next((meta.by_reason for meta in metas if meta.by == suite.metric), "")
        return Findings(
            f"{_format_headline(suite, verdict, statuses)} {metric_reason}".strip(),
            _create_summary(suite, statuses),
            details=tuple(_list_details(suite, statuses, titles)),
            notes=(*notes, *_merge_dataset_notes(tables, suite, titles)),
            verdict=verdict,
        )

    def build_outline(self, tables: ResultTables, findings: Findings) -> list[Section]:
        from gdbench.experiments.suite.outline import build_suite_outline

        if tables.meta.metric != "time-to-target":
            return held_out.create_held_out_suite_outline(findings, _get_dataset_titles(tables))
        return build_suite_outline(tables, findings, _get_dataset_titles(tables))


def _get_dataset_titles(tables: ResultTables) -> dict[str, str]:
    """Return each directory's data set name, or the directory name if the data set names are not unique."""
    names = {directory: part.meta.name for directory, part in tables.parts.items()}
    titles = {directory: directory for directory in (*tables.meta.parts, *tables.meta.failed_parts, *names)}
    return titles | names if len(set(names.values())) == len(names) else titles


def _get_outcome_without_datasets(exclusion_reasons: set[str]) -> Outcome:
    if exclusion_reasons & {scores.UNFINISHED, scores.NO_LEADER}:
        return "undecided"
    return "uninformative" if exclusion_reasons == {scores.UNINFORMATIVE} else "broken"


def _create_summary(suite: SuiteRatios, statuses: Mapping[str, StandingStatus]) -> pd.DataFrame:
    """Return one row per variant: `SUMMARY_COLUMNS`, and four columns for each included data set."""
    rows: list[dict[str, object]] = []
    for variant, status in statuses.items():
        score, mean_ratio = scores.compute_score(suite, variant), scores.compute_mean_ratio(suite, variant)
        row: dict[str, object] = dict(
            zip(SUMMARY_COLUMNS, (variant, status, *score, mean_ratio), strict=True)
        )
        for name, ratios in suite.ratios.items():
            interval, is_censored = ratios[variant].interval, ratios[variant].is_censored
            row |= {f"ratio_{name}": interval.value, f"at_least_{name}": is_censored}
            row |= {f"low_{name}": interval.low, f"high_{name}": math.inf if is_censored else interval.high}
        rows.append(row)
    return pd.DataFrame(rows)


def _format_headline(suite: SuiteRatios, verdict: Verdict, statuses: Mapping[str, StandingStatus]) -> str:
    leader, *rivals = map(format_variant_name, verdict.leaders)
    included = "" if len(suite.ratios) == suite.dataset_count else f"{len(suite.ratios)} of "
    prefix = f"On {included}{format_count(suite.dataset_count, 'data set')},"
    by_metric = "" if verdict.by == "seconds" else f" by {verdict.by}"
    if len(statuses) == 1:
        return f"{prefix} {leader} is the only variant."
    if verdict.outcome == "tie":
        reason = f"their scores are within {scores.SCORE_MARGIN:.2g} of each other"
        return f"{prefix} {format_list([leader, *rivals])} tie{by_metric}: {reason}."
    if verdict.outcome == "undecided":
        reason = f"not significantly over {format_list(rivals)}" if rivals else "needs more seeds to win"
        return f"{prefix} it is undecided: {leader} leads{by_metric}, but {reason}."
    winner, runner_up, *_ = statuses
    if statuses[runner_up] == "broken":
        return f"{prefix} {leader} wins{by_metric}: no other variant reaches the target."
    rival_score = scores.compute_score(suite, runner_up)
    qualifier = "at most " if rival_score.high > rival_score.low else ""
    return (
        f"{prefix} {leader} wins{by_metric}: it scores {scores.compute_score(suite, winner).low:.2f}, "
        f"against {qualifier}{rival_score.high:.2f} for {format_variant_name(runner_up)}, the next best."
    )


def _list_details(
    suite: SuiteRatios, statuses: Mapping[str, StandingStatus], titles: Mapping[str, str]
) -> Iterator[str]:
    leader, *rivals = statuses
    if not rivals:
        return
    yield (
        "A ratio is a variant's cost to reach the target, divided by the best variant's. A data set scores 1 "
        f"for a ratio of 1, and 0 from {MAX_SCORED_RATIO} on; the score is the mean over the data sets."
    )
    open_rivals = (rival for rival in rivals if statuses[rival] == "open")
    yield from dict.fromkeys(_explain_undecided(suite, leader, rival, titles) for rival in open_rivals)


def _explain_undecided(suite: SuiteRatios, leader: str, rival: str, titles: Mapping[str, str]) -> str:
    """Return why `rival` is neither beaten nor tied, and which setting could decide it."""
    if failed := [titles[name] for name, ratios in suite.ratios.items() if not ratios[rival].is_measured]:
        return f"{format_variant_name(rival)} failed on {format_list(failed)}, and is not beaten elsewhere."
    for variant in (rival, leader):
        censored = [
            titles[name]
            for name, ratios in suite.ratios.items()
            if ratios[variant].is_censored and scores.score_ratio(ratios[variant].interval.value) > 0
        ]
        if censored and scores.compute_min_lead(suite, leader, rival).value <= scores.SCORE_MARGIN:
            reason = f"{format_variant_name(variant)} was stopped too early on {format_list(censored)}"
            return f"Increasing `epochs` may decide it: {reason}."
    errors = {name: scores.compute_lead_error(ratios, leader, rival) for name, ratios in suite.ratios.items()}
    noisiest = max(errors, key=lambda name: errors[name])
    standings = suite.findings[noisiest].standings
    seed_counts = [standing.seed_count for standing in standings if standing.variant in (leader, rival)]
    seeds = format_count(min(seed_counts, default=1), "seed")
    return f"More `seeds` may decide it: the sampling error is largest on {titles[noisiest]}, with {seeds}."


def _merge_dataset_notes(tables: ResultTables, suite: SuiteRatios, titles: Mapping[str, str]) -> list[str]:
    """Return each distinct note of the included data sets once, with the data sets that it applies to."""
    titles_by_note: defaultdict[str, list[str]] = defaultdict(list)
    for name, findings in suite.findings.items():
        meta = tables.parts[name].meta
        notes = [*describe_run_problems(tables.parts[name]), *findings.notes]
        if findings.effective_target not in (None, meta.target):
            target = format_target(meta, meta.target)
            effective_target = format_target(meta, findings.effective_target or meta.target)
            notes.append(f"No variant reached {target}, so the ratios are for {effective_target}.")
        if duplicates := [variant for variant in meta.duplicate_variants if variant in suite.variants]:
            names = format_list([format_variant_name(variant) for variant in duplicates])
            notes.append(f"A batch that contains every row has the ratio of full batch: {names}.")
        for note in notes:
            titles_by_note[note].append(titles[name])
    return [f"On {format_list(datasets)}: {note}" for note, datasets in titles_by_note.items()]
