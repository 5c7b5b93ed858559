"""The schema of a study: its data, model, variants, target and budget."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

import gdkernels as gk
from gdbench.config.variant import (
    MAX_EPOCHS,
    ConfigSection,
    NonNegative,
    Positive,
    Sweep,
    TuningGrid,
    Variant,
    parse_list,
)

MAX_RUNS = 100_000
IN_MEMORY_SOURCE = "arrays"
"""The `source` of data that the caller passes as arrays."""
DEFAULT_EPOCHS = 300
"""The length of a run or a schedule that requires one, if the study sets none."""
MAX_SCORED_RATIO = 4
"""In a suite, a variant scores on each data set where its cost is within this factor of the best."""
SEED_STRIDE = 100_003
"""Between the first runs of consecutive values of `seed`, so that they share no run."""
DEFAULT_GAP = 1e-2
MIN_DEFAULT_FLOAT32_GAP = 1e-4
MIN_FLOAT32_GAP = 1e-6


def _parse_layer_widths(value: Any) -> list[int]:
    widths = parse_list(value)
    for width in widths:
        if not str(width).isdecimal() or int(width) < 1:
            raise ValueError(f"a layer width must be a positive integer, not {width!r}")
    return [int(width) for width in widths]


LayerWidths = Annotated[tuple[int, ...], BeforeValidator(_parse_layer_widths)]
Precision = Literal["float32", "float64"]
CostMetric: TypeAlias = Literal["seconds", "passes", "updates"]
RankingMetric: TypeAlias = Literal["time-to-target", "test-cost", "test-error", "test-auc"]


class DataSpec(ConfigSection):
    """The `[data]` table: the source of the data, and its preprocessing."""

    source: str = "mnist-5k"
    """A path, the name of an image data set, or a synthetic problem: `line` or `plane`."""
    label: str | int | None = None
    test: str | None = None
    drop: tuple[str | int, ...] = ()
    """The columns to exclude, by name or index."""
    keep: tuple[str | int, ...] = ()
    """The columns that inference must neither exclude nor question, by name or index."""
    na_values: tuple[str, ...] = ()
    """Additional markers of a missing value, in every column."""
    header: bool | None = None
    """Whether the first row holds column names. None infers it, and raises if that is ambiguous."""
    encoding: str | None = None
    """The encoding of a text file. None is UTF-8."""
    sheet: str | None = None
    """The sheet of a workbook. None selects the only one with a table, and raises if there are several."""
    loss: str | None = None
    """None infers it from the label."""
    scale: Literal["standard", "none"] = "standard"
    pca: int | None = Field(default=None, ge=1)
    rows: int | None = Field(default=None, ge=2)
    """The maximum number of shuffled rows to keep from the training file, before the test split."""
    test_rows: int | None = Field(default=None, ge=1)
    """None uses the source's test set, or else a fifth of the rows."""
    validation: bool = False
    """Whether to hold out a fifth of the training rows for validation, before anything is fitted."""
    seed: int = Field(default=0, ge=0)
    """The seed of the split only."""
    ones_column: bool = False
    """Whether to append a column of ones, which acts as a penalized intercept."""
    standardise_label: bool = True

    @field_validator("drop", "keep", mode="before")
    @classmethod
    def _wrap_single_column(cls, columns: object) -> object:
        return (columns,) if isinstance(columns, str | int) else columns

    @field_validator("na_values", mode="before")
    @classmethod
    def _split_markers(cls, markers: object) -> list[str]:
        return [marker for item in parse_list(markers) for marker in parse_list(str(item))]

    @field_validator("loss")
    @classmethod
    def _validate_loss(cls, loss: str | None) -> str | None:
        if loss is not None and loss not in gk.LOSSES:
            raise ValueError(f"expected one of {', '.join(gk.LOSSES)}, not {loss!r}")
        return loss

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            b" ".decode(encoding or "utf-8", "replace")
        except (LookupError, UnicodeError):
            raise ValueError(f"expected a text encoding such as cp1252 or utf-16, not {encoding!r}") from None
        return encoding


class SuiteDataSpec(DataSpec):
    """One `[[data]]` table of a suite. Its additional keys override the study's."""

    name: str | None = Field(default=None, min_length=1)
    hidden: LayerWidths | None = None
    l2: NonNegative | None = None
    target_error: NonNegative | None = None


_OVERRIDE_KEYS = SuiteDataSpec.model_fields.keys() - DataSpec.model_fields.keys()


class Thresholds(ConfigSection):
    """The `[track]` table: the changes that `gdbench track` tolerates."""

    model_config = ConfigDict(allow_inf_nan=False)

    slowdown: float = Field(default=0.05, gt=0)
    """The smallest relative slowdown that must be detected. A change under half of it is never reported."""
    tolerance: float = Field(default=1e-8, ge=0, lt=1)
    """The relative change in a result that counts as rounding error."""
    epochs: int = Field(default=10, ge=1)
    """The length of the accuracy runs."""
    gap: float = Field(default=0.1, ge=1e-12, lt=1)
    """The target of the accuracy runs. It is looser than the study's, because they are short."""


class Study(ConfigSection):
    """All settings that determine a result. Where a study runs and is stored are not among them."""

    name: str | None = Field(default=None, min_length=1)
    """None uses the name of the data set."""
    kind: Literal["compare", "suite", "classic", "line", "paths"] = "compare"
    data: DataSpec = DataSpec()
    sets: tuple[SuiteDataSpec, ...] = ()
    """The data sets of a suite, filled in if `data` is a list."""
    hidden: LayerWidths = ()
    sweep: Sweep | None = None
    """With neither this nor `variants`, the default sweep runs."""
    variants: tuple[Variant, ...] = ()
    tune: TuningGrid = Field(default_factory=dict)
    """Applies to every variant that reads the option and does not set it."""
    class_weight: Literal["balanced"] | None = None
    l2: NonNegative = 1e-4
    metric: RankingMetric = "time-to-target"
    gap: float | None = Field(default=None, ge=1e-12, lt=1)
    """In the training cost. None is `DEFAULT_GAP`, but a gap in the validation cost for a network."""
    target_error: NonNegative | None = None
    by: CostMetric | None = None
    """None ranks by seconds, unless that would penalize a custom solver for Python overhead."""
    seeds: int | None = Field(default=None, ge=1)
    """None chooses the count from each variant's cost and standing."""
    precise_ratios: bool = False
    """Whether to tune and measure variants up to `MAX_SCORED_RATIO` times slower, as a suite does."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Sets each data set's `seed` and `first_seed`, unless they are given."""
    first_seed: int = Field(default=0, ge=0, lt=2**32)
    epochs: Positive | None = Field(default=None, le=MAX_EPOCHS)
    """One budget for all runs, in passes over the data. None uses adaptive capping."""
    stop_at_target: bool = True
    checkpoints: Literal["geometric", "epoch"] = "geometric"
    precision: Precision | None = None
    """None derives it from `gap`."""
    threads: int = Field(default=1, ge=1)
    """1 by default, because variants differ in parallel speedup and in slowdown on a busy machine."""
    tol: Positive | None = None
    """Fixed-step experiments only: stop when an epoch changes the cost by less than this."""
    track: Thresholds | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize_data_key(cls, settings: Any) -> Any:
        """Return the settings with a `data` list as a suite, or a `data` table's overrides as study keys."""
        data = settings.get("data") if isinstance(settings, Mapping) else None
        if isinstance(settings, Mapping) and isinstance(seed := settings.get("seed"), Integral):
            data = _set_default_seed(data or {}, int(seed))
            settings = {"first_seed": int(seed) * SEED_STRIDE % 2**32, **settings, "data": data}
        if isinstance(data, list | tuple):
            if not data or settings.get("kind", "compare") != "compare":
                raise ValueError("a list of `data` requires at least one data set, and takes no `kind`")
            specs = [{"source": str(spec)} if isinstance(spec, str | Path) else spec for spec in data]
            return {**settings, "data": {}, "sets": specs, "kind": "suite"}
        if isinstance(data, Mapping):
            overrides = {key: value for key, value in data.items() if key in _OVERRIDE_KEYS}
            return {**settings, **overrides, "data": {key: data[key] for key in data.keys() - _OVERRIDE_KEYS}}
        return settings

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        sweep_size = math.prod(len(values) or 1 for _, values in self.sweep or ())
        if (sweep_size + len(self.variants)) * (self.seeds or 5) > MAX_RUNS:
            raise ValueError(f"variants × seeds exceeds the limit of {MAX_RUNS:,} runs")
        name, count = Counter(variant.label for variant in self.list_variants()).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} variants are named {name!r}; give each a unique `name`")
        if self.precision == "float32" and self.training_gap < MIN_FLOAT32_GAP:
            raise ValueError(f"float32 cannot resolve a gap under {MIN_FLOAT32_GAP:g}; use float64")
        if self.target_error is not None and self.training_gap != DEFAULT_GAP:
            raise ValueError("set `gap` or `target_error` as the target, not both")
        if self.metric != "time-to-target" and (self.gap or self.target_error is not None):
            raise ValueError(f"`metric` {self.metric} has no target, so it takes no `gap` or `target_error`")
        if bool(self.sets) != (self.kind == "suite"):
            raise ValueError("specify several data sets as a list of `data`, with no `kind` or `sets`")
        if self.kind not in ("compare", "suite"):
            self._validate_fixed_step_keys()
        elif self.tol is not None:
            raise ValueError("a comparison stops at its `gap`, and takes no `tol`")
        return self

    def _validate_fixed_step_keys(self) -> None:
        for variant in self.list_variants():
            if variant.step is None or variant.solver is not None or variant.tune:
                raise ValueError(f"a {self.kind} variant requires a `step`, and takes no `solver` or `tune`")
        for key in ("hidden", "tune", "target_error", "by", "metric"):
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise ValueError(f"`{key}` applies to a comparison, not to a {self.kind} study")

    def list_variants(self) -> list[Variant]:
        """Return the sweep's variants, then `variants`, with their rules and solvers not yet loaded."""
        sweep = self.sweep or (None if self.variants else Sweep())
        return [*(sweep.list_variants() if sweep else ()), *self.variants]

    def split_by_dataset(self) -> dict[str, "Study"]:
        """Return one comparison per data set of a suite, keyed by a unique, safe directory name."""
        studies: dict[str, Study] = {}
        for spec in self.sets:
            stem = name = create_directory_name(spec.name or Path(spec.source).name.partition(".")[0])
            reserved_names = {"figures", "earlier", *map(str.casefold, studies)}
            suffix = 1
            while name.casefold() in reserved_names:
                suffix += 1
                name = f"{stem}-{suffix}"
            overrides = {"name": name, "kind": "compare", "sets": (), "precise_ratios": True}
            overrides |= spec.model_dump(include=_OVERRIDE_KEYS, exclude_none=True)
            overrides["data"] = DataSpec(**spec.model_dump(exclude=_OVERRIDE_KEYS))
            studies[name] = self.model_copy(update=overrides)
        return studies

    @property
    def training_gap(self) -> float:
        return self.gap or DEFAULT_GAP

    @property
    def uses_validation_gap(self) -> bool:
        has_target = self.gap or self.target_error is not None or self.metric != "time-to-target"
        return bool(self.hidden) and not has_target

    @property
    def dtype(self) -> Precision:
        return self.precision or ("float32" if self.training_gap >= MIN_DEFAULT_FLOAT32_GAP else "float64")

    @property
    def data_spec(self) -> DataSpec:
        """`data`, with a validation split if the target or the metric requires one."""
        validation = (
            self.target_error is not None or self.metric != "time-to-target" or self.uses_validation_gap
        )
        return self.data.model_copy(update={"validation": validation})


def _set_default_seed(data: Any, seed: int) -> Any:
    """Return a `data` table, or a list of them, with `seed` wherever it has none."""
    if isinstance(data, list | tuple):
        return [_set_default_seed({"source": str(s)} if isinstance(s, str | Path) else s, seed) for s in data]
    return {"seed": seed, **data} if isinstance(data, Mapping) else data


def create_directory_name(name: str) -> str:
    """Return `name` reduced to at most 80 word characters and hyphens."""
    return re.sub(r"[^\w-]+", "-", name)[:80].strip("-") or "study"
