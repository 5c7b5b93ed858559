"""The procedure of the built-in experiments: fixed step sizes, and a test evaluation after every update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import gdkernels as gk
from gdbench.errors import InputError
from gdbench.execution.context import ExecutionContext
from gdbench.execution.procedure import Procedure, TrialScheduler
from gdbench.execution.trials import Trial
from gdbench.execution.variants import VariantPlan
from gdbench.storage.journal import compute_digest
from gdbench.storage.tables import TrainingPoints
from gdbench.training.loop import TrainingRun, TrialResult
from gdbench.training.runners import SnapshotSource
from gdbench.training.stopping import ToleranceStopping

DEFAULT_SEED_COUNT = 5
MIN_TIMING_SECONDS = 0.05
WEIGHT_COLUMNS = ("coef", "coef_2")
"""The trace columns that store the weights of a model with at most two of them."""


@dataclass(frozen=True)
class FixedStepProcedure(Procedure):
    sums_gradient: bool = False
    """Sum the gradient over the batch instead of averaging it: step size × batch size, l2 / batch size."""
    initial_weight_std: float = 0.0
    """Of the normal initial weights, which a seed's variants share. A column of ones gets weight zero."""
    plotted_weight_count: int = 0
    """If nonzero, the figures plot the squared loss over this many weights and need the training rows."""

    has_intercept = False

    def validate_variants(self, context: ExecutionContext, plans: Sequence[VariantPlan]) -> None:
        loss, feature_count = context.dataset.loss, context.model.features
        if self.plotted_weight_count and (loss, feature_count) != ("squared", self.plotted_weight_count):
            raise InputError(
                f"A {context.study.kind} study requires the squared loss and a feature count of "
                f"{self.plotted_weight_count}; got the {loss} loss and a feature count of {feature_count:,}."
            )
        for plan in plans:
            plan.create_uniform_checkpoints(plan.run_updates, 1)  # raises if there are too many

    def run_trials(self, scheduler: TrialScheduler) -> None:
        study, context, plans = scheduler.study, scheduler.context, scheduler.plans
        if self.plotted_weight_count:
            dense_rows = context.dataset.X @ np.eye(context.model.features)
            x = dense_rows[:, 0] if dense_rows.shape[1] == 1 else dense_rows
            scheduler.meta.line = TrainingPoints(x=x.tolist(), y=context.dataset.y.tolist())
        variant_keys = sorted(plan.key for plan in plans)
        scheduler.meta.config_hash = compute_digest(scheduler.settings_digest, variant_keys)
        trials_by_seed = {
            seed: [self.create_untuned_trial(context, plan, plan.config.step, seed) for plan in plans]
            for seed in range(study.first_seed, study.first_seed + (study.seeds or DEFAULT_SEED_COUNT))
        }
        test_seconds = context.evaluation_seconds * len(context.dataset.y_test) / context.problem.row_count
        estimated_seconds = {
            trial.plan.name: trial.estimate_training_seconds() + test_seconds * trial.plan.run_updates
            for trial in trials_by_seed[study.first_seed]
        }
        scheduler.run_seeds(trials_by_seed, MIN_TIMING_SECONDS, estimated_seconds)

    def create_untuned_trial(
        self, context: ExecutionContext, plan: VariantPlan, step_size: float | None, seed: int
    ) -> "FixedStepTrial":
        gradient_scale = plan.batch_size if self.sums_gradient else 1
        hyperparameters = plan.create_hyperparameters(step_size and step_size * gradient_scale)
        return FixedStepTrial(plan, hyperparameters, seed, gradient_scale, self.initial_weight_std)


@dataclass(frozen=True)
class FixedStepTrial(Trial):
    gradient_scale: int
    """The batch size if the gradient is summed over the batch, otherwise 1."""
    initial_weight_std: float

    runs_exclusively = True

    def get_problem(self, context: ExecutionContext) -> gk.Problem:
        return context.create_problem(context.study.l2 / self.gradient_scale)

    def create_initial_weights(self, context: ExecutionContext) -> gk.Weights:
        weights = np.zeros(context.model.size)
        ((matrix, _),) = context.model.layers(weights)
        random_block = matrix[:, : matrix.shape[1] - context.study.data.ones_column]
        rng = np.random.default_rng(self.seed)
        random_block[:] = rng.normal(0, self.initial_weight_std, random_block.shape)
        return weights

    def estimate_training_seconds(self) -> float:
        return self.plan.run_updates * self.plan.cost_per_update["seconds"]

    def train(
        self, context: ExecutionContext, runner: SnapshotSource, initial_weights: gk.Weights
    ) -> TrialResult:
        plan, study = self.plan, context.study
        weight_count = context.model.features * context.model.outputs
        keeps_weights = weight_count <= len(WEIGHT_COLUMNS)
        test_evaluator = replace(context.evaluator, training=None, keeps_weights=keeps_weights)
        evaluator = replace(test_evaluator, training=gk.Evaluator(self.get_problem(context), study.threads))
        checkpoint_updates = plan.create_uniform_checkpoints(plan.run_updates, 1)
        run = TrainingRun(runner, checkpoint_updates, initial_weights, evaluator)
        result = run.run_until_stopped(ToleranceStopping(study.tol, plan.updates_per_epoch, test_evaluator))
        path = [point.weights[:weight_count] for point in result.checkpoints if point.weights is not None]
        columns = dict(zip(WEIGHT_COLUMNS, np.transpose(path).tolist(), strict=False))
        return replace(result, extra_columns=columns)
