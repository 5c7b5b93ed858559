"""The public functions `compare`, `run` and `reproduce`. Each builds a study and runs it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from gdbench.config import DataSpec, Study, create_study, read_study
from gdbench.config.presets import create_comparison_study, create_experiment_study, override_threads
from gdbench.config.study import IN_MEMORY_SOURCE
from gdbench.config.variant import FunctionSource
from gdbench.data import Dataset, prepare_arrays
from gdbench.errors import InputError
from gdbench.progress import ProgressListener
from gdbench.report.progress import ConsoleProgress
from gdbench.results import Results
from gdbench.runner import ExecutionOptions, run_study

_NON_STUDY_ARGUMENTS = ("X", "y", "workers", "scheduler", "out", "verbose")


def compare(
    X: Any,
    y: Any = None,
    *,
    label: Sequence[str | int] | str | int | None = None,
    test: Any = None,
    drop: Sequence[str | int] | str | int | None = None,
    keep: Sequence[str | int] | str | int | None = None,
    na_values: Sequence[str | float] | str | float | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    scale: str | None = None,
    pca: int | None = None,
    loss: str | None = None,
    l2: float | None = None,
    class_weight: str | None = None,
    hidden: Sequence[int] | int | str | None = None,
    batch_sizes: Sequence[int | str | None] | int | str | None = None,
    rules: Sequence[FunctionSource] | FunctionSource | None = None,
    schedules: Sequence[str] | str | None = None,
    warmup: float | Sequence[float] | None = None,
    weight_decay: float | Sequence[float] | None = None,
    clip_norm: float | Sequence[float] | None = None,
    ema: float | Sequence[float] | None = None,
    average: bool | None = None,
    replacement: bool | None = None,
    step: float | Sequence[float] | None = None,
    tune: Mapping[str, Any] | Sequence[str] | str | None = None,
    variants: Sequence[Any] | None = None,
    solvers: Sequence[FunctionSource] | None = None,
    metric: str | None = None,
    gap: float | None = None,
    target_error: float | None = None,
    by: str | None = None,
    seeds: int | None = None,
    seed: int | None = None,
    epochs: float | None = None,
    precision: str | None = None,
    threads: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    out: str | Path | None = None,
    verbose: bool = False,
) -> Results:
    """Tune each variant's step size (learning rate), run all to one target, and return the ranked results.

    `X` is an array, a DataFrame or a sparse matrix, with labels `y` and `test` as a pair `(X, y)`. It may
    also be a path or a built-in data set's name, with `test` as a path, or a list of those. `variants` are
    tables as in a study file, and replace the default sweep; `solvers` are added to it. Custom rules and
    solvers are functions or `"file.py:function"`. The other arguments mirror the command's options, and None
    selects the default. Results are written only to the directory `out`: runs are stored as they finish,
    and a second call resumes. `verbose` prints notes and progress.
    """
    options = {name: value for name, value in locals().items() if name not in _NON_STUDY_ARGUMENTS}
    sources = _get_sources(X)
    if sources and y is not None:
        raise InputError("`y` must be None when `X` is a file. Select the label column with `label`.")
    is_pair = isinstance(test, tuple | list) and len(test) == 2
    if test is not None and not (isinstance(test, str | os.PathLike) if sources else is_pair):
        raise InputError(f"`test` must be a path if `X` is, otherwise a pair (X, y); got {type(test)}.")
    options["test"] = str(test) if sources and test else None
    study = create_comparison_study(sources or [IN_MEMORY_SOURCE], options)
    load_dataset = None if sources else partial(prepare_arrays, X, y, precision=study.dtype, test=test)
    return _execute_study(study, out, verbose, workers, scheduler, load_dataset)


def run(
    study: Study | Mapping[str, Any] | str | Path,
    *,
    threads: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    out: str | Path | None = None,
    verbose: bool = False,
) -> Results:
    """Run `study`, a TOML file, a dictionary with the same keys or a `Study`, and return its results."""
    if not isinstance(study, Study):
        study = create_study(study) if isinstance(study, Mapping) else read_study(study)
    return _execute_study(override_threads(study, threads), out, verbose, workers, scheduler)


def reproduce(
    name: str = "classic",
    *,
    data: str | Path | None = None,
    seed: int = 0,
    step: float | None = None,
    threads: int | None = None,
    out: str | Path | None = None,
    verbose: bool = False,
) -> Results:
    """Run the `classic`, `line` or `paths` experiment into the directory `out`, and return its results."""
    source = None if data is None else str(data)
    study = create_experiment_study(name, data=source, seed=seed, step=step, threads=threads)
    return _execute_study(study, out, verbose)


def _execute_study(
    study: Study,
    out: str | Path | None,
    verbose: bool,
    workers: int | None = None,
    scheduler: str | None = None,
    load_dataset: Callable[[DataSpec], Dataset] | None = None,
) -> Results:
    directory = None if out is None else Path(out)
    with ConsoleProgress(Console()) if verbose else nullcontext(ProgressListener()) as listener:
        options = ExecutionOptions(
            directory, worker_count=workers, scheduler_address=scheduler, listener=listener
        )
        return run_study(study, options, load_dataset)


def _get_sources(X: Any) -> list[str]:
    """Return the paths or data set names in `X`, or an empty list if `X` is in-memory data."""
    items = X if isinstance(X, list | tuple) else [X]
    return list(map(str, items)) if all(isinstance(item, str | os.PathLike) for item in items) else []
