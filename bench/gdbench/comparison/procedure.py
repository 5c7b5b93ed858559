"""The procedure of a comparison: it selects the deciding metric, sets the target, and starts the race."""

from collections.abc import Sequence

import gdkernels as gk
from gdbench.comparison import reference
from gdbench.comparison.held_out import run_splits
from gdbench.comparison.race import Race
from gdbench.comparison.trials import Target, TargetTrial
from gdbench.config import CostMetric, Study
from gdbench.errors import InputError
from gdbench.execution.context import ExecutionContext
from gdbench.execution.procedure import Procedure, TrialScheduler
from gdbench.execution.variants import VariantPlan
from gdbench.progress import ProgressListener
from gdbench.storage.journal import Reference
from gdbench.storage.tables import Optimum, RaceSettings
from gdbench.training.checkpoints import CHECKPOINTS_PER_DOUBLING

VALIDATION_GAP = 0.2
"""A network's default target. Seeds and step sizes move the best validation cost by about as much."""


class ComparisonProcedure(Procedure):
    def validate_variants(self, context: ExecutionContext, plans: Sequence[VariantPlan]) -> None:
        select_cost_metric(context, [plan for plan in plans if plan.checkpoint_updates])
        if context.study.metric == "test-auc" and (class_count := len(context.dataset.classes)) != 2:
            raise InputError(f"test-auc needs two classes, but the label has {class_count or 'none'}.")
        target_error = context.study.target_error
        if target_error is not None and (error := _compute_constant_error(context)) <= target_error:
            raise InputError(
                f"The constant model has a validation {context.loss.error_name} of {error:.3g}, so "
                f"target_error={target_error:g} needs no training. Specify a lower one."
            )

    def run_trials(self, scheduler: TrialScheduler) -> None:
        context, plans, meta = scheduler.context, scheduler.plans, scheduler.meta
        meta.by, meta.by_reason = select_cost_metric(context, plans)
        methods = {p.name: p.create_prototype_method(p.row_count) for p in plans if p.solver is None}
        reasons = {name: gk.get_slow_path_reason(context.problem, method) for name, method in methods.items()}
        meta.slow_path_reasons = {name: reason for name, reason in reasons.items() if reason}
        meta.race, better_weights = RaceSettings(**RaceSettings().model_dump()), None  # stores every field
        meta.budget_epochs, meta.baselines, meta.tuning = context.study.epochs, {}, {}
        if context.study.metric != "time-to-target":
            return run_splits(scheduler)
        while True:
            try:
                return Race(scheduler, _set_target(scheduler, better_weights)).run_stages()
            except reference.OptimumInvalidated as invalidation:
                scheduler.listener.show_note(
                    "A run ended below the optimum, so the study restarts from there."
                )
                scheduler.run_keys, scheduler.trial_keys, better_weights = [], [], invalidation.args[0]

    def create_untuned_trial(
        self, context: ExecutionContext, plan: VariantPlan, step_size: float | None, seed: int
    ) -> TargetTrial:
        record = reference.find_reference(context, ProgressListener())
        target = _create_target(context.study, record.reference)
        hyperparameters = plan.create_hyperparameters(step_size, plan.list_combinations()[0])
        return TargetTrial(plan, hyperparameters, seed, target, plan.find_checkpoint_index(plan.run_updates))


def select_cost_metric(context: ExecutionContext, plans: Sequence[VariantPlan]) -> tuple[CostMetric, str]:
    """Return the deciding metric and, if custom solvers determined it, the reason."""
    requested = context.study.by
    counts_passes = {plan.name: _check_counts_passes(context, plan) for plan in plans if plan.solver}
    uncountable = [name for name, counts in counts_passes.items() if counts is False]
    if requested == "passes" and uncountable:
        raise InputError(
            f"The passes of {uncountable[0]} cannot be counted, so they cannot decide. Use `task.gradient` "
            "in the solver, or add the rows that it reads to `task.rows_read`."
        )
    if requested or len(counts_passes) == len(plans) or set(counts_passes.values()) <= {None}:
        return requested or "seconds", ""
    if uncountable:
        return "seconds", f"Ranking by seconds, because the passes of {uncountable[0]} cannot be counted."
    return "passes", (
        "Ranking by passes, because a custom solver's wall time includes Python overhead. "
        "Use --by seconds to override."
    )


def _check_counts_passes(context: ExecutionContext, plan: VariantPlan) -> bool | None:
    """Return whether the solver reports the rows that it reads, or None if it raises."""
    assert plan.solver is not None
    tuned_options = plan.list_combinations()[0]
    method = plan.create_method(plan.create_hyperparameters(plan.config.step or 1e-6, tuned_options))
    options, initial_weights = plan.merge_options(tuned_options), context.create_initial_weights(0)
    return plan.solver.counts_passes(context.problem, method, initial_weights, options, plan.run_updates)


def _create_target(study: Study, optimum: Reference) -> Target:
    gap = study.training_gap if optimum.validation_costs is None else VALIDATION_GAP
    return Target(optimum, gap, study.target_error)


def _set_target(scheduler: TrialScheduler, better_weights: gk.Weights | None) -> Target:
    """Find the reference, describe the target in the metadata, and return it."""
    study, meta = scheduler.study, scheduler.meta
    meta.baselines, meta.tuning, scheduler.reference_record = {}, {}, None
    optimum = reference.load_reference(scheduler, better_weights)
    target = _create_target(study, optimum)
    meta.optimum = Optimum(
        train_cost=optimum.cost, test_error=optimum.test_error, gradient_norm=optimum.gradient_norm
    )
    meta.start_cost, meta.informative = optimum.start_cost, optimum.informative
    meta.gap, meta.target_error = target.gap, study.target_error
    meta.validation_gap = optimum.validation_costs is not None
    meta.checkpoint_spacing = round(2 ** (1 / CHECKPOINTS_PER_DOUBLING), 2)
    if study.target_error is not None:
        meta.constant_error = _compute_constant_error(scheduler.context)
    return target


def _compute_constant_error(context: ExecutionContext) -> float:
    """Return the validation error of the best constant model, in the label's original units."""
    evaluator, weights = (
        context.tuning_evaluator,
        context.model.create_constant_weights(context.constant_scores),
    )
    assert evaluator.validation is not None
    return float(evaluator.validation(weights[None]).error[0]) * evaluator.label_scale
