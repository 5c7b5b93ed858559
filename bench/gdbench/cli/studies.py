"""The commands that run a study or rebuild its report."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

DATA_HELP = "A file, a directory of IDX files, or mnist-5k, mnist or fashion-mnist.  [default: mnist-5k]"
RULES_HELP = (
    "Update rules: sgd, momentum, nesterov, adagrad, rmsprop, adam, svrg, saga, adamw, lion, lamb, prodigy, "
    "schedule-free-adamw, muon, soap, or a custom rule as FILE.py:FUNCTION.  [default: sgd]"
)
_NON_STUDY_ARGUMENTS = ("data", "workers", "scheduler", "out")


def _create_option(metavar: str, text: str, default: str = "", *flags: str) -> Any:
    """Return a Typer option whose help is `text`, followed by `default` if there is one."""
    return Option(*flags, metavar=metavar, help=f"{text}  [default: {default}]" if default else text)


Threads = Annotated[int | None, _create_option("N", "Threads per run.", "1")]
Workers = Annotated[int | None, _create_option("N", "Run on a local Dask cluster with N workers.")]
Scheduler = Annotated[str | None, _create_option("ADDRESS", "Run on an existing Dask cluster.")]
OutputDirectory = Annotated[
    Path | None, _create_option("DIR", "Result directory. The same command resumes in it.", "results/NAME")
]


def reproduce_experiments(
    name: Annotated[
        str | None, Argument(metavar="[classic|line|paths]", help="[default: classic and line]")
    ] = None,
    data: Annotated[str | None, Option("--data", metavar="DATA", help=DATA_HELP)] = None,
    seed: Annotated[int, _create_option("N", "Seed of the split, initial weights and shuffles.")] = 0,
    step: Annotated[
        float | None, _create_option("S", "Step size (learning rate).", "1e-4 for classic, 0.001 for line")
    ] = None,
    threads: Threads = None,
    out: Annotated[Path | None, _create_option("DIR", "Parent of the result directories.", "results")] = None,
) -> None:
    """Run the classic experiments and evaluate their claims."""
    from gdbench.cli.terminal import run_in_terminal
    from gdbench.config.presets import DEFAULT_EXPERIMENTS, create_experiment_study

    studies = []
    for kind in [name] if name else DEFAULT_EXPERIMENTS:
        source = data if name or kind == "classic" else None
        studies.append(create_experiment_study(kind, data=source, seed=seed, step=step, threads=threads))
    raise Exit(min([run_in_terminal(study, out and out / study.kind) for study in studies]))


def compare_variants(
    data: Annotated[list[str] | None, Argument(metavar="[DATA]...", help=DATA_HELP)] = None,
    label: Annotated[
        list[str] | None,
        _create_option("COLUMN", "Label column, by name or position. One, or one per data set."),
    ] = None,
    test: Annotated[str | None, _create_option("FILE", "Test set, instead of a split.")] = None,
    drop: Annotated[list[str] | None, _create_option("COLUMN", "Exclude a column. May be repeated.")] = None,
    keep: Annotated[
        list[str] | None, _create_option("COLUMN", "Use a column as it is. May be repeated.")
    ] = None,
    na_values: Annotated[
        list[str] | None, _create_option("LIST", "Markers of missing values, as in -999.")
    ] = None,
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row holds the column names.")
    ] = None,
    encoding: Annotated[str | None, _create_option("NAME", "Text file encoding.", "utf-8")] = None,
    sheet: Annotated[str | None, _create_option("NAME", "Sheet to read from a workbook.")] = None,
    scale: Annotated[str | None, _create_option("standard|none", "Feature scaling.", "standard")] = None,
    pca: Annotated[int | None, _create_option("N", "Use N standardized principal components.")] = None,
    loss: Annotated[
        str | None,
        _create_option("LOSS", "Such as squared, logistic or softmax.", "from the label", "--loss"),
    ] = None,
    l2: Annotated[float | None, _create_option("X", "L2 penalty.", "1e-4")] = None,
    class_weight: Annotated[str | None, _create_option("balanced", "Weight all classes equally.")] = None,
    hidden: Annotated[str | None, _create_option("LIST", "Widths of ReLU layers.", "a linear model")] = None,
    batch_sizes: Annotated[str | None, _create_option("LIST", "Rows per update.", "1,32,500,full")] = None,
    rules: Annotated[str | None, _create_option("LIST", RULES_HELP)] = None,
    schedules: Annotated[
        str | None, _create_option("LIST", "Schedules: constant, inverse-time, linear, cosine.", "constant")
    ] = None,
    warmup: Annotated[str | None, _create_option("LIST", "Epochs of step size warmup.", "0")] = None,
    weight_decay: Annotated[
        str | None, _create_option("LIST", "Decoupled decay of the matrices.", "0")
    ] = None,
    clip_norm: Annotated[str | None, _create_option("LIST", "Maximum norm of the gradient.", "none")] = None,
    ema: Annotated[str | None, _create_option("LIST", "Evaluate a moving average with this decay.")] = None,
    average: Annotated[bool, Option("--average", help="Evaluate the running mean of the weights.")] = False,
    replacement: Annotated[bool, Option("--replacement", help="Sample rows with replacement.")] = False,
    step: Annotated[str | None, _create_option("LIST", "Fixed step size (learning rate).", "tuned")] = None,
    tune: Annotated[
        list[str] | None,
        _create_option("NAME=LIST", "Also tune an option, as in momentum=0.5,0.9. May be repeated."),
    ] = None,
    solvers: Annotated[
        list[str] | None,
        _create_option("FILE.py:FUNCTION", "Add a custom solver. May be repeated.", "", "--solver"),
    ] = None,
    metric: Annotated[
        str | None,
        _create_option("NAME", "Or test-cost, test-error or test-auc.", "time-to-target", "--metric"),
    ] = None,
    gap: Annotated[float | None, _create_option("X", "Target gap in the training cost.", "1e-2")] = None,
    target_error: Annotated[float | None, _create_option("X", "Target validation error, not a gap.")] = None,
    by: Annotated[str | None, _create_option("seconds|passes|updates", "Unit of cost.", "seconds")] = None,
    seeds: Annotated[int | None, _create_option("N", "Runs per variant.", "more for close results")] = None,
    seed: Annotated[
        int | None, _create_option("N", "Seed of the split, the tuning and the runs.", "0")
    ] = None,
    epochs: Annotated[float | None, _create_option("N", "Budget per run, in passes.", "adaptive")] = None,
    precision: Annotated[
        str | None,
        _create_option("float32|float64", "Data type.", "float32, or float64 for a gap under 1e-4"),
    ] = None,
    threads: Threads = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    out: OutputDirectory = None,
) -> None:
    """Tune and compare variants on your data."""
    options = {name: value for name, value in locals().items() if name not in _NON_STUDY_ARGUMENTS}
    from gdbench.cli.terminal import run_in_terminal
    from gdbench.config.presets import create_comparison_study

    study = create_comparison_study(data or ["mnist-5k"], options)
    raise Exit(run_in_terminal(study, out, workers, scheduler))


def run_study_file(
    study: Annotated[Path, Argument(metavar="STUDY.toml")],
    threads: Annotated[int | None, _create_option("N", "Threads per run.", "from the study file")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    out: OutputDirectory = None,
) -> None:
    """Run a study file."""
    from gdbench.cli.terminal import run_in_terminal
    from gdbench.config import read_study
    from gdbench.config.presets import override_threads

    raise Exit(run_in_terminal(override_threads(read_study(study), threads), out, workers, scheduler))


def rebuild_report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A result directory.")],
    variants: Annotated[str | None, _create_option("LIST", "Plot only these variants.")] = None,
    formats: Annotated[
        list[str] | None, _create_option("pdf", "Also write the figures in this format.", "", "--format")
    ] = None,
) -> None:
    """Rebuild a result directory's summary, figures and report."""
    from gdbench import results
    from gdbench.cli.terminal import print_report_path
    from gdbench.report.progress import PipeSafeConsole

    rebuilt = results.rebuild_report(directory, None if variants is None else [variants], formats or ())
    rebuilt.print_summary(PipeSafeConsole())
    print_report_path(rebuilt)
