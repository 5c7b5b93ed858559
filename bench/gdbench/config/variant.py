"""The optimizer configurations that a study compares: single variants, and sweeps that expand to many."""

import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

import gdkernels as gk

MAX_EPOCHS = 1_000_000
MAX_COMBINATIONS = 1_000
OPTION_KEYS = frozenset({"momentum", "decay", "weight_decay", "clip_norm", "ema"})
"""The options of a rule that have dedicated keys."""

FunctionSource: TypeAlias = str | Callable[..., Any]
"""`file.py:function`, `module:function`, or the function itself."""


def parse_list(value: Any) -> list[Any]:
    """Return a list from an iterable, a single value or a comma-separated string."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, Iterable) else [value]


def get_function_name(source: FunctionSource) -> str:
    """Return the name without its directory, so that a shared result reveals no local path."""
    if isinstance(source, str):
        return Path(source).name
    return getattr(source, "__name__", type(source).__name__)


def is_custom_rule(rule: FunctionSource) -> bool:
    return not isinstance(rule, str) or ":" in rule


def _validate_rule(rule: FunctionSource) -> FunctionSource:
    if not is_custom_rule(rule) and rule not in gk.RULES:
        raise ValueError(f"expected one of {', '.join(gk.RULES)} or file.py:function, not {rule!r}")
    return rule


def _validate_schedule(name: str) -> str:
    if name not in gk.SCHEDULES:
        raise ValueError(f"expected one of {', '.join(gk.SCHEDULES)}, not {name!r}")
    return name


def _parse_batch_size(value: Any) -> int | str:
    if value is None or value == "full":
        return "full"
    if not str(value).isdecimal() or int(value) < 1:
        raise ValueError(f"expected a positive integer or 'full', not {value!r}")
    return int(value)


def _validate_tuning_grid(grid: dict[str, tuple[JsonValue, ...]]) -> dict[str, tuple[JsonValue, ...]]:
    if empty_names := [name for name, values in grid.items() if not values]:
        raise ValueError(f"`{empty_names[0]}` has no values to try")
    if math.prod(map(len, grid.values())) > MAX_COMBINATIONS:
        raise ValueError(f"the lists exceed the limit of {MAX_COMBINATIONS:,} combinations")
    return grid


BatchSize = Annotated[int | Literal["full"], BeforeValidator(_parse_batch_size)]
RuleSource = Annotated[FunctionSource, AfterValidator(_validate_rule)]
ScheduleName = Annotated[str, AfterValidator(_validate_schedule)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
TuningGrid = Annotated[dict[str, tuple[JsonValue, ...]], AfterValidator(_validate_tuning_grid)]


class ConfigSection(BaseModel):
    """An immutable TOML table that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Variant(ConfigSection):
    """Batch size × update rule × schedule, or a custom solver."""

    name: str | None = Field(default=None, min_length=1)
    """None derives the name from the settings."""
    batch_size: BatchSize = "full"
    batches: int | None = Field(default=None, ge=1)
    """The approximate batch count per epoch, as an alternative to `batch_size`."""
    rule: RuleSource = "sgd"
    schedule: ScheduleName = "constant"
    horizon: Positive | None = None
    """The schedule's time scale, in passes. None tunes it if the step size is tuned, else uses the budget."""
    warmup: NonNegative = Field(default=0.0, le=MAX_EPOCHS)
    """The epochs over which the step size increases from zero."""
    average: bool = False
    replacement: bool = False
    momentum: Fraction | None = None
    decay: Fraction | None = None
    weight_decay: NonNegative | None = None
    clip_norm: NonNegative | None = None
    ema: Fraction | None = None
    step: Positive | None = None
    """The step size (learning rate). None tunes it."""
    epochs: Positive | None = Field(default=None, le=MAX_EPOCHS)
    """The budget in passes. It overrides the study's."""
    updates: int | None = Field(default=None, ge=1, le=10**15)
    """The budget in updates, as an alternative to `epochs`."""
    solver: FunctionSource | None = None
    options: dict[str, JsonValue] = {}
    """The rule's hyperparameters, or the solver's keyword arguments."""
    tune: TuningGrid = {}
    """The candidate values of options or of `warmup`."""

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        fields = type(self).model_fields
        set_keys = {name for name, field in fields.items() if getattr(self, name) != field.default}
        if self.solver is not None and (rule_keys := set_keys & {"rule", "average", *OPTION_KEYS}):
            raise ValueError(f"a solver takes its settings from `options`, not `{min(rule_keys)}`")
        if "horizon" in set_keys and "schedule" not in set_keys:
            raise ValueError("`horizon` requires a `schedule` that is not constant")
        if self.replacement and self.solver is None and not set_keys & {"batch_size", "batches"}:
            raise ValueError("full batch samples no rows, so `replacement` requires a `batch_size`")
        for key, alternative_key in (("batch_size", "batches"), ("epochs", "updates")):
            if {key, alternative_key} <= set_keys:
                raise ValueError(f"set `{key}` or `{alternative_key}`, not both")
        key_groups = (set_keys & {*OPTION_KEYS, "warmup"}, set(self.options), set(self.tune))
        for keys, other_keys in itertools.combinations(key_groups, 2):
            if duplicates := keys & other_keys:
                raise ValueError(f"`{min(duplicates)}` is set twice; use one of its key, `options` or `tune`")
        return self

    @property
    def all_options(self) -> dict[str, JsonValue]:
        """`options`, plus those that have dedicated keys."""
        return self.model_dump(include={*OPTION_KEYS}, exclude_none=True) | self.options

    @property
    def method_name(self) -> str:
        """The name of the rule or the solver."""
        return get_function_name(self.rule if self.solver is None else self.solver).rpartition(":")[2]

    def compute_batch_size(self, row_count: int) -> int:
        """Return the rows per batch. A size from `batches` is rounded to one digit if that is within 5%."""
        if self.batches is None:
            return row_count if self.batch_size == "full" else min(self.batch_size, row_count)
        exact_size = row_count / self.batches
        rounded_size = float(f"{exact_size:.1g}")
        size = rounded_size if abs(rounded_size / exact_size - 1) < 0.05 else exact_size
        return min(row_count, max(1, round(size)))

    @property
    def label(self) -> str:
        """The name in the result tables. It is independent of other variants, so stable as a study grows."""
        if self.name is not None:
            return self.name
        parts = [self.method_name]
        if self.batches is not None:
            parts.append(f"{self.batches} batches")
        elif self.batch_size != "full":
            parts.append(f"batch {self.batch_size}")
        elif self.solver is None:
            parts.append("full")
        flags = {
            self.schedule: self.schedule != "constant",
            "averaged": self.average,
            "with replacement": self.replacement,
        }
        parts += [flag for flag, is_set in flags.items() if is_set]
        numeric_keys = {"horizon", "warmup", *OPTION_KEYS, "step"}
        numeric_settings = self.model_dump(include=numeric_keys, exclude_defaults=True)
        parts += [f"{key} {value:.12g}" for key, value in numeric_settings.items()]
        return " ".join(parts + [f"{key} {value}" for key, value in self.options.items()])


class Sweep(ConfigSection):
    """A grid of variants: the Cartesian product of these lists."""

    batch_sizes: tuple[BatchSize, ...] = Field(default=(1, 32, 500, "full"), min_length=1)
    rules: tuple[RuleSource, ...] = Field(default=("sgd",), min_length=1)
    schedules: tuple[ScheduleName, ...] = Field(default=("constant",), min_length=1)
    warmup: tuple[NonNegative, ...] = Field(default=(0.0,), min_length=1)
    average: tuple[bool, ...] = Field(default=(False,), min_length=1)
    replacement: tuple[bool, ...] = Field(default=(False,), min_length=1)
    weight_decay: tuple[NonNegative, ...] = ()
    clip_norm: tuple[NonNegative, ...] = ()
    ema: tuple[Fraction, ...] = ()
    steps: tuple[Positive, ...] = ()
    """If empty, each variant's step size is tuned."""

    def list_variants(self) -> list[Variant]:
        """Return one variant per distinct combination."""
        grid: dict[str, tuple[Any, ...]] = {
            "rule": self.rules,
            "schedule": self.schedules,
            "warmup": self.warmup,
            "average": self.average,
            "replacement": self.replacement,
            **{name: getattr(self, name) or (None,) for name in gk.COMMON_OPTIONS},
            "batch_size": self.batch_sizes,
            "step": self.steps or (None,),
        }
        variants = {}
        for values in itertools.product(*grid.values()):
            settings = dict(zip(grid, values, strict=True))
            # Full batch samples no rows, so it is the same with and without replacement.
            settings["replacement"] &= settings["batch_size"] != "full"
            variants[tuple(settings.values())] = Variant(**settings)
        return list(variants.values())
