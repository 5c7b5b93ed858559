"""The options of the regression tracking commands, `track` and `history`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Measurement(StrEnum):
    SPEED = "speed"
    ACCURACY = "accuracy"


WorkloadPatterns = Annotated[
    list[str] | None,
    typer.Option("--workload", "-k", metavar="PATTERN", help="Select workloads by glob, as in 'headline-*'."),
]
MachineName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="This machine's name in the history. Default: a hash of the hostname."),
]


def check_regressions(
    study: Annotated[
        Path | None,
        typer.Argument(help="The study file. Default: study.toml, or the kernels in gdbench's repository."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="REV", help="The git revision to compare with. Default: HEAD.")
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Append to results/history. Compares only if --against is set.")
    ] = False,
    baseline: Annotated[
        bool, typer.Option("--baseline", help="Compare accuracy with results/baseline.json, not a revision.")
    ] = False,
    update_baseline: Annotated[
        bool, typer.Option("--update-baseline", help="Write the current accuracy to results/baseline.json.")
    ] = False,
    only: Annotated[Measurement | None, typer.Option(help="Measure only speed or only accuracy.")] = None,
    workload: WorkloadPatterns = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="The number of threads. Default: the study's, or 1.")
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The Markdown output file. Default: in the cache.")
    ] = None,
    machine: MachineName = None,
) -> None:
    """Compare the working tree's speed and accuracy with a git revision.

    Exits with 1 on a regression, and with 125 if the result is inconclusive.
    """
    from gdbench.cli.track_handlers import TrackOptions, run_track

    options = TrackOptions(
        study, against, record, baseline, update_baseline, only, workload or [], threads, markdown, machine
    )
    raise typer.Exit(run_track(options))


def plot_history(
    import_paths: Annotated[
        list[Path] | None,
        typer.Option("--import", metavar="JSON", help="First import a run that pytest-benchmark saved."),
    ] = None,
    workload: WorkloadPatterns = None,
    out: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="The output directory. Default: results/history-figures."),
    ] = None,
    machine: MachineName = None,
) -> None:
    """Plot the recorded speed and accuracy by commit, and detect change points."""
    from gdbench.cli.track_handlers import run_history

    run_history(import_paths or [], workload or [], out, machine)
