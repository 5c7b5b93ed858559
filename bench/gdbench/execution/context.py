"""The state that the jobs of one process share: the problem, its compiled kernels, and the thread pool."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

import gdkernels as gk
from gdbench.config import Study
from gdbench.data import Dataset
from gdbench.errors import InputError
from gdbench.execution.thread_pool import ThreadPool
from gdbench.execution.variants import Hyperparameters, ResolvedVariant, VariantPlan
from gdbench.training.checkpoints import CheckpointEvaluator
from gdbench.training.loop import TrialResult
from gdbench.training.runners import KernelRunner, PollingRunner, Runner
from gdbench.training.timing import Timer

MAX_IDLE_DESCENTS = 16
"""Descents are reused by the next run of their variant, since creating one costs more than a small trial."""
POLL_SECONDS = 0.25
"""Estimated seconds of training between two chances to report progress or to cancel."""


class ExecutionContext:
    def __init__(
        self,
        study: Study,
        dataset: Dataset,
        has_intercept: bool = True,
        thread_pool: ThreadPool | None = None,
    ) -> None:
        self.study, self.dataset, self.thread_pool = study, dataset, thread_pool or ThreadPool()
        self.shares_host, self.compile_timer = False, Timer()
        self.loss = gk.LOSSES[dataset.loss]
        if study.class_weight and not dataset.classes:
            raise InputError(f"class_weight requires a classification loss, not {dataset.loss!r}.")
        try:
            self.model = gk.Model(dataset.X.shape[1], dataset.output_count, study.hidden, has_intercept)
            self.problem = self.create_problem(study.l2)
        except ValueError as error:
            raise InputError(str(error)) from error
        self.deterministic_results: dict[str, TrialResult] = {}
        """The result of each run that is the same on every seed."""
        self._idle_descents: dict[tuple[str, float], gk.Descent] = {}

    @cached_property
    def tuning_evaluator(self) -> CheckpointEvaluator:
        """It excludes the test rows."""
        data, training = self.dataset, gk.Evaluator(self.problem, self.study.threads)
        if data.X_validation is None:
            return CheckpointEvaluator(training, label_scale=data.label_scale)
        validation = self._create_held_out_evaluator(data.X_validation, data.y_validation)
        return CheckpointEvaluator(training, None, validation, data.label_scale)

    @cached_property
    def evaluator(self) -> CheckpointEvaluator:
        test = self._create_held_out_evaluator(self.dataset.X_test, self.dataset.y_test)
        return replace(self.tuning_evaluator, test=test)

    @cached_property
    def evaluation_seconds(self) -> float:
        """The estimated time of one evaluation on the training rows."""
        return gk.score_seconds(self.problem)

    @cached_property
    def constant_scores(self) -> gk.Weights:
        """The outputs of the best constant model."""
        return self.loss.fit_constant(self.dataset.y, self.dataset.output_count, self.problem.sample_weight)

    def create_problem(self, l2: float) -> gk.Problem:
        X, y = self.dataset.X, self.dataset.y
        return gk.Problem(X, y, self.loss, self.model, l2, self._compute_sample_weight(y))

    def _compute_sample_weight(self, y: Any) -> Any:
        return gk.balance_classes(y) if self.study.class_weight else None

    def create_initial_weights(self, seed: int) -> gk.Weights:
        """Return the start of all variants of `seed`. From zeros, the mean alone could meet a target."""
        return self.model.initialize_weights(self.constant_scores, seed % 2**64)

    def compute_auc(self, weights: Any, X: Any, y: Any) -> float:
        """Return the area under the ROC curve, with the second of two classes as the positive one."""
        with np.errstate(all="ignore"):  # a diverged run
            scores = self.model.compute_scores(weights, X)
            scores = scores[:, -1] - scores[:, 0] if self.model.outputs == 2 else scores[:, 0]
        negatives, positives = np.sort(scores[y == 0]), scores[y == 1]
        ranks = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
        return float(ranks.sum() / 2 / (len(negatives) * len(positives) or math.nan))

    def plan_variant(self, variant: ResolvedVariant) -> VariantPlan:
        return VariantPlan.from_variant(variant, self.study, self.problem)

    def compile_kernels(self, variants: Sequence[ResolvedVariant]) -> None:
        """Compile every kernel that these variants and their evaluation need, on all cores."""
        rows = self.problem.row_count
        methods = (variant.create_prototype_method(rows) for variant in variants if not variant.solver)
        with self.compile_timer, gk.compile_in_parallel():
            _ = self.evaluator
            gk.Objective(self.problem)
            for method in {(m.batch_size, m.rule.digest, m.average): m for m in methods}.values():
                gk.Descent(self.problem, method, None, 0, self.study.threads)

    @contextmanager
    def open_runner(
        self,
        plan: VariantPlan,
        hyperparameters: Hyperparameters,
        problem: gk.Problem,
        initial_weights: gk.Weights,
        seed: int,
    ) -> Iterator[Runner]:
        """Yield a compiled, warmed-up runner at `initial_weights`. `seed` drives its shuffling."""
        method, thread_count = plan.create_method(hyperparameters), self.study.threads
        self.thread_pool.current_variant = plan.name
        if plan.solver is not None:
            options = plan.merge_options(hyperparameters.tuned_options)
            with plan.solver.open_runner(
                problem, method, initial_weights, seed, plan.run_updates, thread_count, options
            ) as runner:
                yield PollingRunner(runner, self.thread_pool.poll)
            return
        descent = self._idle_descents.pop((plan.key, problem.l2), None)
        if descent is None:
            descent = gk.Descent(problem, method, initial_weights, seed, thread_count)
        else:
            descent.reset_state(initial_weights, seed, method)
        yield KernelRunner(descent, max(1, int(POLL_SECONDS / plan.update_seconds)), self.thread_pool.poll)
        if len(self._idle_descents) >= MAX_IDLE_DESCENTS:
            self._idle_descents.clear()
        self._idle_descents[plan.key, problem.l2] = descent

    def _create_held_out_evaluator(self, X: Any, y: Any) -> gk.Evaluator:
        problem = gk.Problem(X, y, self.loss, self.model, sample_weight=self._compute_sample_weight(y))
        return gk.Evaluator(problem, self.study.threads)
