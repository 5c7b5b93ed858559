"""Builds a study's metadata and result tables from its records."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

import gdkernels as gk
from gdbench.config import Study
from gdbench.config.files import get_custom_rules, serialize_study
from gdbench.config.variant import get_function_name
from gdbench.data import Dataset
from gdbench.execution import environment
from gdbench.execution.context import ExecutionContext
from gdbench.storage.journal import ReferenceRecord, RunRecord, compute_digest, decode_array
from gdbench.storage.tables import (
    FORMAT_VERSION,
    DatasetMetadata,
    Metadata,
    ResultTables,
    RunRow,
    TrialRow,
    create_row_table,
    create_trace_table,
)

MAX_COEFFICIENTS = 2_000_000
"""With more weights over all variants, only the optimum's are stored, and with ten times as many, none."""
_COEFFICIENT_COLUMNS = ("variant", "output", "feature", "coefficient")


def create_metadata(study: Study) -> Metadata:
    """Return the metadata that is known before any data is read."""
    return Metadata(
        format_version=FORMAT_VERSION,
        kind=study.kind,
        name=study.name or "data sets",
        study=serialize_study(study),
        variants=[],
        partial=False,
        resume_command=None,
        versions=environment.get_package_versions(),
        cpu=environment.get_cpu_name(),
        threads=study.threads,
        metric=study.metric,
        commit=environment.get_git_commit(),
        custom_rules={name: get_function_name(rule) for name, rule in get_custom_rules(study).items()},
    )


def create_tables(
    context: ExecutionContext,
    meta: Metadata,
    runs: Sequence[RunRecord],
    trials: Sequence[TrialRow],
    reference: ReferenceRecord | None,
    load_seconds: float,
) -> ResultTables:
    """Return the tables of these records, and complete `meta` with the data, hosts and times."""
    run_table = create_row_table(RunRow, [run.row for run in runs])
    trial_table = create_row_table(TrialRow, trials)
    meta.name, meta.data = context.study.name or context.dataset.name, _describe_dataset(context.dataset)
    this_host = {environment.get_host_id(): environment.get_cpu_name()}
    meta.hosts = {run.row.host: run.cpu for run in runs} or this_host
    meta.cpu = " and ".join(dict.fromkeys(meta.hosts.values()))
    meta.seconds = {
        "load": load_seconds,
        "compile": context.compile_timer.seconds,
        "optimum": reference.seconds if reference else 0.0,
        "tuning": float(trial_table["train_seconds"].sum() + trial_table["eval_seconds"].sum()),
        "training": float(run_table["train_seconds"].sum()),
        "evaluation": float(run_table["eval_seconds"].sum()),
    }
    weights = {"(optimum)": decode_array(reference.weights)} if reference and context.model.is_convex else {}
    weights |= {run.row.variant: decode_array(run.weights) for run in runs if run.weights}
    traces = create_trace_table({run.row.run: run.trace for run in runs if run.trace})
    return ResultTables(meta, run_table, traces, trial_table, _create_coefficient_table(context, weights))


def create_empty_tables(meta: Metadata, parts: Mapping[str, ResultTables]) -> ResultTables:
    """Return the tables of a study that consists only of `parts`."""
    meta.config_hash = compute_digest([part.meta.config_hash for part in parts.values()])
    runs, trials = create_row_table(RunRow, []), create_row_table(TrialRow, [])
    coefficients = pd.DataFrame({name: [] for name in _COEFFICIENT_COLUMNS})
    return ResultTables(meta, runs, create_trace_table({}), trials, coefficients)


def _describe_dataset(dataset: Dataset) -> DatasetMetadata:
    return DatasetMetadata(
        name=dataset.name,
        rows=dataset.X.shape[0],
        test_rows=dataset.X_test.shape[0],
        validation_rows=0 if dataset.y_validation is None else len(dataset.y_validation),
        features=dataset.X.shape[1],
        outputs=dataset.output_count,
        loss=dataset.loss,
        classes=list(dataset.classes),
        sparse=not isinstance(dataset.X, np.ndarray),
        precision=dataset.X.dtype.name,
        digest=dataset.digest,
        notes=list(dataset.notes),
        preparation=dataset.preparation_script,
        fit_keywords=dataset.fit_keywords,
    )


def _create_coefficient_table(context: ExecutionContext, weights: dict[str, gk.Weights]) -> pd.DataFrame:
    """Return one row for each weight of each linear model, in the label's original units."""
    dataset, model = context.dataset, context.model
    if not weights or model.size > 10 * MAX_COEFFICIENTS:
        return pd.DataFrame({name: [] for name in _COEFFICIENT_COLUMNS})
    with np.errstate(over="ignore"):  # a diverged run
        values = np.stack([np.column_stack(model.layers(flat)[0]) for flat in weights.values()])
        values *= dataset.label_scale
        values[..., -1] += dataset.label_mean
    axis_labels = {
        "variant": list(weights),
        "output": list(dataset.classes[-model.outputs :] or ["label"]),
        "feature": [*(dataset.feature_names or map(str, range(model.features))), "(intercept)"],
    }
    axis_indices = np.indices(values.shape, np.int32).reshape(3, -1)
    columns: dict[str, Any] = {
        name: pd.Categorical(labels).take(indices)
        for (name, labels), indices in zip(axis_labels.items(), axis_indices, strict=True)
    }
    return pd.DataFrame(columns | {"coefficient": values.ravel()})
