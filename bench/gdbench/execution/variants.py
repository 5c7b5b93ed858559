"""A study's variants with their code loaded and options validated, and their plans on one data set."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gdkernels as gk
from gdbench.config import CostMetric, Study, Variant
from gdbench.config.files import get_custom_rules
from gdbench.config.study import DEFAULT_EPOCHS
from gdbench.config.variant import MAX_EPOCHS
from gdbench.errors import InputError
from gdbench.plugins import Solver, resolve_rule
from gdbench.storage.journal import compute_digest
from gdbench.training import checkpoints

WARMUP = "warmup"
"""The one setting of a variant, besides its options, that `tune` may list."""
MAX_CHECKPOINTS = 1_000_000
PYTHON_UPDATE_SECONDS = 3e-5
"""The overhead of a custom solver's update over a compiled one, with a plain gradient from the task."""


@dataclass(frozen=True)
class Hyperparameters:
    """The values that tuning selects for a variant."""

    step_size: float | None
    horizon: float | None = None
    """In passes; None under a constant schedule."""
    tuned_options: dict[str, Any] = field(default_factory=dict)
    """One value from each of the variant's `tune` lists."""


@dataclass(frozen=True)
class ResolvedVariant:
    """A variant whose rule or solver has been loaded."""

    config: Variant
    """As in the study, but without its `rule` and `solver` sources, which may not be picklable."""
    name: str
    rule: gk.Rule
    solver: Solver | None

    @cached_property
    def config_digest(self) -> str:
        return compute_digest(self.name, self.rule.name, self.config.model_dump())

    @cached_property
    def key(self) -> str:
        """A digest of its settings and its code."""
        return compute_digest(self.config_digest, self.rule.digest, self.solver and self.solver.digest)

    @property
    def tunes_step(self) -> bool:
        return self.config.step is None and (self.solver is None or self.solver.takes_step)

    @property
    def is_tuned(self) -> bool:
        return self.tunes_step or bool(self.config.tune)

    def get_slot(self, seed: int) -> str:
        """Return the identifier of its run on `seed`, which is independent of the rest of the study."""
        return f"{self.config_digest}/{seed}"

    def list_combinations(self) -> list[dict[str, Any]]:
        """Return every combination from its `tune` lists; a single empty one if it has none."""
        lists = self.config.tune
        return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]

    def merge_options(self, tuned_options: dict[str, Any]) -> dict[str, Any]:
        """Return the fixed and tuned keyword arguments of its rule or solver."""
        return self.config.all_options | {name: v for name, v in tuned_options.items() if name != WARMUP}

    def get_warmup_epochs(self, tuned_options: dict[str, Any]) -> float:
        return float(tuned_options.get(WARMUP, self.config.warmup))

    def create_prototype_method(self, row_count: int) -> gk.Method:
        """Return its method at a negligible step size: all that its kernel and its cost depend on."""
        config, batch_size = self.config, self.config.compute_batch_size(row_count)
        options = {} if self.solver else self.merge_options({name: max(v) for name, v in config.tune.items()})  # type: ignore[type-var]
        return gk.Method(
            batch_size, 1e-9, self.rule, options, average=config.average, replacement=config.replacement
        )


@dataclass(frozen=True)
class VariantPlan(ResolvedVariant):
    """A variant on one data set. Its costs are estimated from shapes, so no timing steers a study."""

    row_count: int
    is_convex: bool
    update_seconds: float
    evaluation_seconds: float
    study_epochs: float | None
    stops_at_target: bool
    evaluates_every_epoch: bool
    graph_digest: str = ""
    """Of the rule's operations on this model's shapes."""

    @classmethod
    def from_variant(cls, variant: ResolvedVariant, study: Study, problem: gk.Problem) -> "VariantPlan":
        method = variant.create_prototype_method(problem.row_count)
        if variant.solver is None and (reason := gk.get_unsupported_reason(problem, method)):
            raise InputError(f"{variant.name}: {reason}")
        overhead = 0 if variant.solver is None else PYTHON_UPDATE_SECONDS
        return cls(
            *(variant.config, variant.name, variant.rule, variant.solver),
            row_count=problem.row_count,
            is_convex=problem.model.is_convex,
            update_seconds=gk.update_seconds(problem, method) + overhead,
            evaluation_seconds=gk.score_seconds(problem),
            study_epochs=study.epochs,
            stops_at_target=study.stop_at_target,
            evaluates_every_epoch=study.checkpoints == "epoch",
            graph_digest=method.rule.trace(problem.model, problem.is_sparse).digest,
        )

    @cached_property
    def key(self) -> str:
        return compute_digest(super().key, self.graph_digest)

    @cached_property
    def batch_size(self) -> int:
        return self.config.compute_batch_size(self.row_count)

    @cached_property
    def updates_per_epoch(self) -> int:
        return math.ceil(self.row_count / self.batch_size)

    @cached_property
    def cost_per_update(self) -> dict[CostMetric, float]:
        passes = self.count_passes(self.updates_per_epoch) / self.updates_per_epoch
        return {"seconds": self.update_seconds, "passes": passes, "updates": 1.0}

    @property
    def retraining_factor(self) -> int:
        """How often a run is trained through: a solver that cannot pause restarts for every checkpoint."""
        restarts = self.solver is not None and self.solver.takes_iterations
        return checkpoints.CHECKPOINTS_PER_DOUBLING if restarts else 1

    @property
    def is_deterministic(self) -> bool:
        """Whether every seed gives the same run, as full-batch descent from a fixed start does."""
        return self.is_convex and self.batch_size == self.row_count and self.solver is None

    @cached_property
    def fixed_budget(self) -> int | None:
        """In updates. None under adaptive capping."""
        is_fixed = self.config.updates or self.config.epochs or self.study_epochs or not self.stops_at_target
        return self.run_updates if is_fixed else None

    @cached_property
    def run_updates(self) -> int:
        """The updates of a run that uses a fixed budget in full."""
        epochs = self.config.epochs or self.study_epochs or DEFAULT_EPOCHS
        candidates = range(1, math.ceil(epochs) * self.updates_per_epoch + 1)
        return self.config.updates or max(1, bisect_right(candidates, epochs, key=self.count_passes))

    @cached_property
    def checkpoint_updates(self) -> Sequence[int]:
        """The update counts at which a comparison may evaluate its runs."""
        last_update = self.fixed_budget or MAX_EPOCHS * self.updates_per_epoch
        if self.evaluates_every_epoch:
            return self.create_uniform_checkpoints(last_update, self.updates_per_epoch)
        return checkpoints.create_geometric_grid(last_update)

    @cached_property
    def _prototype_method(self) -> gk.Method:
        return self.create_prototype_method(self.row_count)

    def count_passes(self, updates: int) -> float:
        """Return the gradient work of that many updates, in passes over the data."""
        return float(self._prototype_method.count_passes(self.row_count, updates))

    def create_uniform_checkpoints(self, last_update: int, interval: int) -> Sequence[int]:
        if last_update > MAX_CHECKPOINTS * interval:
            raise InputError(
                f"{self.name} would be evaluated over {MAX_CHECKPOINTS:,} times. Reduce its budget."
            )
        return checkpoints.create_uniform_grid(last_update, interval)

    def find_checkpoint_index(self, updates: float) -> int:
        """Return the index of the last checkpoint within `updates`, but at least 1."""
        return max(1, bisect_right(self.checkpoint_updates, updates) - 1)

    def create_hyperparameters(
        self, step_size: float | None, tuned_options: dict[str, Any] | None = None
    ) -> Hyperparameters:
        """Return hyperparameters with an untuned horizon: the variant's, or else the full budget."""
        if self.config.schedule == "constant":
            return Hyperparameters(step_size, None, tuned_options or {})
        horizon = self.config.horizon or self.count_passes(self.run_updates)
        return Hyperparameters(step_size, horizon, tuned_options or {})

    def create_method(self, hyperparameters: Hyperparameters) -> gk.Method:
        return gk.Method(
            self.batch_size,
            hyperparameters.step_size or 1.0,
            self.rule,
            self.merge_options(hyperparameters.tuned_options) if self.solver is None else {},
            self.config.schedule,
            horizon=max(1.0, (hyperparameters.horizon or 0) / self.cost_per_update["passes"]),
            warmup=self.get_warmup_epochs(hyperparameters.tuned_options) * self.updates_per_epoch,
            average=self.config.average,
            replacement=self.config.replacement,
        )


def resolve_variants(study: Study) -> list[ResolvedVariant]:
    """Return the study's variants, and raise InputError for any that cannot run, before data is read."""
    configs = study.list_variants()
    rules = {source: resolve_rule(source) for source in dict.fromkeys(config.rule for config in configs)}
    if shared_names := get_custom_rules(study).keys() & {c.rule for c in configs if c.solver is None}:
        raise InputError(
            f"A custom and a built-in rule are both named {min(shared_names)}. Rename the function."
        )
    variants: dict[str, ResolvedVariant] = {}
    used_tune_keys: set[str] = set()
    for config in configs:
        rule, solver = (
            rules[config.rule],
            None if config.solver is None else Solver.from_source(config.solver),
        )
        accepted = {WARMUP, *((*rule.defaults, *gk.COMMON_OPTIONS) if solver is None else solver.defaults)}
        fixed = config.all_options.keys() | ({WARMUP} if config.warmup else set())
        shared_lists = {name: values for name, values in study.tune.items() if name in accepted - fixed}
        used_tune_keys |= shared_lists.keys()
        for variant in _expand_solver_variant(config, solver, study):
            if variant.label in variants:
                raise InputError(f"2 variants are named {variant.label!r}. Rename a function, or set `name`.")
            changes = {"rule": "sgd", "solver": None, "tune": shared_lists | variant.tune}
            variants[variant.label] = ResolvedVariant(
                variant.model_copy(update=changes), variant.label, rule, solver
            )
    if unused := study.tune.keys() - used_tune_keys:
        raise InputError(_format_unused_tune_key(min(unused), [*rules.values()]))
    for resolved in variants.values():
        _validate_options(resolved)
    return list(variants.values())


def find_full_batch_duplicates(variants: Sequence[ResolvedVariant], row_count: int) -> dict[str, str]:
    """Return the name of the equivalent full-batch variant for each variant whose batch has every row."""

    def digest_other_settings(variant: ResolvedVariant) -> str:
        code = variant.rule.digest, variant.solver and variant.solver.name
        return compute_digest(variant.config.model_dump(exclude={"batch_size", "replacement"}), code)

    full_batch = {digest_other_settings(v): v.name for v in variants if v.config.batch_size == "full"}
    oversized = (v for v in variants if v.config.batch_size != "full" and v.config.batch_size >= row_count)
    return {v.name: full_batch[key] for v in oversized if (key := digest_other_settings(v)) in full_batch}


def _expand_solver_variant(variant: Variant, solver: Solver | None, study: Study) -> list[Variant]:
    """Return one variant for each batch size and step size of the sweep, if its solver takes a step size."""
    sweep, lists = study.sweep, dict[str, Sequence[Any]]()
    if sweep is not None and solver is not None and solver.takes_step:
        has_batch_size = {"name", "batch_size", "batches"} & variant.model_fields_set
        if not has_batch_size and "batch_sizes" in sweep.model_fields_set:
            lists["batch_size"] = tuple(dict.fromkeys(sweep.batch_sizes))
        if sweep.steps and variant.step is None:
            lists["step"] = tuple(dict.fromkeys(sweep.steps))
    expanded = []
    for values in itertools.product(*lists.values()):
        changes = dict(zip(lists, values, strict=True))
        if variant.name is not None and "step" in changes:
            changes["name"] = f"{variant.name} step {changes['step']:.12g}"
        expanded.append(variant.model_copy(update=changes))
    return expanded


def _validate_options(variant: ResolvedVariant) -> None:
    for warmup in variant.config.tune.get(WARMUP, ()):
        if not isinstance(warmup, int | float) or not 0 <= warmup < math.inf:
            raise InputError(f"`warmup` must be a non-negative number of epochs, got {warmup!r}.")
    for options in map(variant.merge_options, variant.list_combinations()):
        if variant.solver is not None:
            variant.solver.validate_options(options, has_step_size=variant.config.step is not None)
            continue
        try:
            variant.rule.validate_options(options)
        except ValueError as error:
            raise InputError(f"{variant.name}: {error}") from error


def _format_unused_tune_key(name: str, rules: Sequence[gk.Rule]) -> str:
    if name in ("step", "horizon"):
        return f"`{name}` is always tuned, so remove it from `tune`. To fix the step size, set `step`."
    accepting = [rule.name for rule in gk.RULES.values() if name in rule.defaults]
    tunable = sorted({WARMUP, *gk.COMMON_OPTIONS, *(option for rule in rules for option in rule.defaults)})
    hint = f"It is an option of {', '.join(accepting)}." if accepting else f"Try {', '.join(tunable)}."
    return f"No variant has an unset option `{name}` to tune. {hint}"
