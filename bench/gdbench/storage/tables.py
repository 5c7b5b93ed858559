"""The result tables and their metadata: the only input of analysis and reports.

docs/results.md describes the columns. A field that an earlier format version lacks has the default that
was true of every study in that version.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, JsonValue

from gdbench.config import CostMetric, RankingMetric

Status: TypeAlias = Literal["converged", "budget", "diverged", "failed"]

PLOTTED_SEED_COUNT = 10
"""Later seeds add little to a figure, and get only the checkpoints that locate the crossing."""
FORMAT_VERSION = 3
TRACE_COLUMNS = ("update", "epoch", "seconds", "train_cost", "test_cost", "test_error", "gap")
_DTYPES: dict[Any, str] = {int: "int64", int | None: "Int64", float: "float64", bool: "bool"}
_STORED_KEYS = {
    "config_hash": "lineup",
    "part_config_hashes": "part_lineups",
    "duplicate_variants": "left_out",
    "interim_analysis_count": "looks",
    "custom_rules": "own_rules",
    "slow_path_reasons": "slow_corners",
}
"""The attributes of `Metadata` that have another key in `meta.json`."""


class MetadataSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", ser_json_inf_nan="constants")

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form: the fields that were set, under their keys in `meta.json`."""
        return self.model_dump(exclude_unset=True, by_alias=True)


class DatasetMetadata(MetadataSection):
    name: str = ""
    rows: int = 0
    test_rows: int = 0
    validation_rows: int = 0
    features: int = 0
    outputs: int = 0
    loss: str = ""
    classes: list[str] = []
    """Empty for regression."""
    sparse: bool = False
    precision: str = "float32"
    digest: str = ""
    notes: list[str] = []
    preparation: str = ""
    """Python source code that reproduces the study's preprocessing."""
    fit_keywords: dict[str, JsonValue] = {}
    """The keywords with which `fit` reproduces it."""

    @property
    def exclusion_notes(self) -> list[str]:
        """The notes that report excluded columns or rows."""
        return [
            note for note in self.notes if any(word in note for word in ("Excluded", "Skipped", "dropped"))
        ]

    @property
    def error_name(self) -> str:
        return "error" if self.classes else "RMSE"


class Optimum(MetadataSection):
    """The solution with a gap of 0: the optimum or, for a network, the reference solution."""

    train_cost: float
    test_error: float
    gradient_norm: float


class TunedSettings(MetadataSection):
    """The hyperparameters that a variant ran with."""

    step: float | None
    horizon: float | None = None
    options: dict[str, JsonValue] = {}
    """The values selected from the variant's `tune` lists."""
    fixed: bool = False
    """Whether the study set the step size."""
    at_edge: bool = False
    error: float = 0.0
    """The standard error that tuning adds to the log of the cost to target."""
    budget_updates: int | None = None
    """Of each trial, under a test metric."""


class RaceSettings(MetadataSection):
    """All that steers a race. docs/method.md explains each. Seconds are estimated, never measured."""

    tie_margin: float = 1.15
    estimate_error: float = 1.15
    budget_growth: float = 3
    cap_factor: float = 2.5
    trial_cap_factor: float = 2
    run_cap_factor: float = 32
    min_budget_seconds: float = 0.004
    max_budget_seconds: float = 0.25
    sensitivity_span: float = 16
    precision: float = 0.025
    reported_precision: float = 0.11
    replicate_seconds: float = 0.8
    max_tuning_seeds: int = 128
    runs_per_tuning_seed: int = 3
    min_runs: int = 4
    # Under a test metric:
    trials_per_split: int = 8
    trial_seconds: float = 0.03
    split_seconds: float = 5


class TrainingPoints(MetadataSection):
    """The training rows of a problem that is small enough to plot."""

    x: list[float] | list[list[float]]
    y: list[float]


class Metadata(MetadataSection):
    """The content of `meta.json`, which applies to all rows. It is filled in while the study runs."""

    model_config = ConfigDict(
        frozen=False, populate_by_name=True, alias_generator=lambda name: _STORED_KEYS.get(name, name)
    )

    format_version: int
    kind: str
    name: str
    study: dict[str, Any] = {}
    variants: list[str] = []
    config_hash: str = ""
    """A digest of the variants, their settings and the code. Runs with the same digest are paired."""
    partial: bool = False
    resume_command: str | None = None
    data: DatasetMetadata = DatasetMetadata()
    versions: dict[str, str] = {}
    cpu: str = ""
    hosts: dict[str, str] = {}
    threads: int = 1
    commit: str | None = None
    seconds: dict[str, float] = {}

    parts: list[str] = []
    part_config_hashes: dict[str, str] = {}
    failed_parts: dict[str, str] = {}
    """The error message of each part that produced no result."""
    duplicate_variants: dict[str, str] = {}
    """Maps each variant whose batch holds every row to the full-batch variant that ran instead."""
    line: TrainingPoints | None = None

    # The remaining fields apply to a comparison only.
    optimum: Optimum | None = None
    start_cost: float = 0.0
    gap: float = 0.0
    target_error: float | None = None
    """The validation error to reach. It replaces `gap` as the target."""
    constant_error: float = 0.0
    """The validation error of the best constant model."""
    metric: RankingMetric = "time-to-target"
    validation_gap: bool = False
    """Whether the gap refers to the log of the validation cost, instead of the training cost."""
    baselines: dict[str, dict[str, list[float]]] = {}
    """The test scores of the constant model and the linear optimum, with one value a split."""
    by: CostMetric = "seconds"
    by_reason: str = ""
    """The reason for a cost metric that is neither the default nor set by the study."""
    checkpoint_spacing: float = 1.0
    budget_epochs: float | None = None
    """None under adaptive capping."""
    interim_analysis_count: int = 1
    """Above 1 only in format version 2, whose intervals need a Bonferroni correction for it."""
    race: RaceSettings = RaceSettings()
    informative: bool = True
    tuning: dict[str, TunedSettings] = {}
    custom_rules: dict[str, str] = {}
    """Maps each custom rule's name to its `file.py:function`, without the directory."""
    slow_path_reasons: dict[str, str] = {}
    """For variants that were abandoned early, the reason that their kernel is slow on this data."""

    @property
    def target_column(self) -> str:
        """The column of `runs` and `traces` that must fall below the target."""
        return "gap" if self.target_error is None else "validation_error"

    @property
    def target(self) -> float:
        return self.gap if self.target_error is None else self.target_error

    def get_tuning_error(self, variant: str) -> float:
        return self.tuning[variant].error if variant in self.tuning else 0.0

    def is_target_too_loose(self, target: float, max_fraction: float) -> bool:
        """Return whether `target` exceeds both the study's and `max_fraction` of the initial gap."""
        if self.target_error is None:
            return target > max(max_fraction, self.gap)
        return target > self.target_error + max_fraction * (self.constant_error - self.target_error)

    @property
    def l2(self) -> float:
        return float(self.study.get("l2", 0.0))

    @property
    def hidden(self) -> list[int]:
        return list(self.study.get("hidden", ()))

    @property
    def stop_at_target(self) -> bool:
        return bool(self.study.get("stop_at_target", True))


class RunRow(BaseModel):
    """One row of the `runs` table. A value that was not measured is NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    run: str
    variant: str
    batch_size: int | None = None
    rule: str | None = None
    schedule: str | None = None
    horizon: float = math.nan
    warmup: float = 0.0
    average: bool = False
    replacement: bool = False
    options: str = "{}"
    """The hyperparameters or solver options that the study set or tuned, as JSON."""
    step: float = math.nan
    seed: int = 0
    status: Status = "failed"
    message: str = ""
    updates: int = 0
    epochs: float = 0.0
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    train_cost: float = math.nan
    test_cost: float = math.nan
    test_error: float = math.nan
    test_auc: float = math.nan
    validation_cost: float = math.nan
    validation_error: float = math.nan
    gap: float = math.nan
    reached: bool = False
    seconds_to_target: float = math.nan
    updates_to_target: float = math.nan
    epochs_to_target: float = math.nan
    host: str = ""
    shared_host: bool = False


class TrialRow(RunRow):
    dropped: bool = False


@dataclass(frozen=True)
class ResultTables:
    """One row per run (`runs`), per checkpoint (`traces`) and per tuning trial (`trials`), with metadata."""

    meta: Metadata
    runs: pd.DataFrame
    traces: pd.DataFrame
    trials: pd.DataFrame
    coefficients: pd.DataFrame = field(default_factory=pd.DataFrame)
    parts: dict[str, "ResultTables"] = field(default_factory=dict)
    """The results of the study's parts, keyed by subdirectory name."""


def create_row_table(row_type: type[RunRow], rows: Sequence[RunRow]) -> pd.DataFrame:
    """Return a table with the columns and dtypes of `row_type`, also if `rows` is empty."""
    columns = {
        name: pd.Series([getattr(row, name) for row in rows], dtype=_DTYPES.get(info.annotation, "str"))
        for name, info in row_type.model_fields.items()
    }
    return pd.DataFrame(columns)


def add_missing_columns(row_type: type[RunRow], table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of an earlier format version with the columns that it lacks set to their defaults."""
    defaults = {name: info.default for name, info in row_type.model_fields.items() if name not in table}
    return table.assign(**defaults)


def create_trace_table(traces: Mapping[str, Mapping[str, Sequence[float]]]) -> pd.DataFrame:
    """Return the runs' columns concatenated in long format. A column that a run did not measure is NaN."""
    lengths = [len(trace["update"]) for trace in traces.values()]
    names = dict.fromkeys([*TRACE_COLUMNS, *(name for trace in traces.values() for name in trace)])
    table = pd.DataFrame({"run": pd.Series(np.repeat(list(traces), lengths) if traces else [], dtype="str")})
    for name in names:
        segments = [trace.get(name, [np.nan] * len(trace["update"])) for trace in traces.values()]
        table[name] = np.concatenate([[], *segments])
    return table.astype({"update": "int64"})
