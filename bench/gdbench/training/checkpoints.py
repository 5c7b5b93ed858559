"""Checkpoints: the grids of update counts at which a run may be evaluated, and that evaluation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import gdkernels as gk
from gdbench.training.runners import Snapshots

CHECKPOINTS_PER_DOUBLING = 6


def create_geometric_grid(last_update: int) -> list[int]:
    """Return update counts from 0 to `last_update`: every update at first, then evenly in log scale."""
    updates = (int(2 ** (exponent / CHECKPOINTS_PER_DOUBLING)) for exponent in itertools.count())
    return sorted({0, *itertools.takewhile(lambda update: update < last_update, updates), last_update})


def create_uniform_grid(last_update: int, interval: int) -> Sequence[int]:
    """Return every `interval`-th update count from 0, and `last_update`."""
    multiples = range(0, last_update + 1, interval)
    return [*multiples, last_update] if last_update % interval else multiples


class Checkpoint(NamedTuple):
    """A run after `update` updates. A metric that was not evaluated is NaN; an overflowed cost is inf."""

    update: int
    epoch: float
    """Gradient work, in passes over the data."""
    seconds: float
    train_cost: float = math.nan
    train_error: float = math.nan
    test_cost: float = math.nan
    test_error: float = math.nan
    validation_cost: float = math.nan
    validation_error: float = math.nan
    weights: gk.Weights | None = None


@dataclass(frozen=True)
class CheckpointEvaluator:
    """Turns snapshots into checkpoints, on each split for which it has an evaluator."""

    training: gk.Evaluator | None = None
    test: gk.Evaluator | None = None
    validation: gk.Evaluator | None = None
    label_scale: float = 1.0
    """Converts an error to the label's original units."""
    keeps_weights: bool = False

    def __call__(self, snapshots: Snapshots) -> list[Checkpoint]:
        weights = snapshots.weights
        costs = errors = test_costs = test_errors = validation_costs = validation_errors = [math.nan] * len(
            weights
        )
        if self.training is not None:
            evaluation = self.training(weights)
            costs, errors = _replace_nan(evaluation.cost.tolist()), self._rescale_errors(evaluation)
        if self.test is not None:
            evaluation = self.test(weights)
            test_costs, test_errors = _replace_nan(evaluation.loss.tolist()), self._rescale_errors(evaluation)
        if self.validation is not None:
            evaluation = self.validation(weights)
            validation_costs, validation_errors = (
                _replace_nan(evaluation.loss.tolist()),
                self._rescale_errors(evaluation),
            )
        weight_rows = list(weights) if self.keeps_weights else [None] * len(weights)
        metrics = costs, errors, test_costs, test_errors, validation_costs, validation_errors
        return list(map(Checkpoint._make, zip(*snapshots[:3], *metrics, weight_rows, strict=True)))

    def _rescale_errors(self, evaluation: gk.Evaluation) -> list[float]:
        return [error * self.label_scale for error in evaluation.error.tolist()]


def _replace_nan(costs: list[float]) -> list[float]:
    return [cost if math.isfinite(cost) else math.inf for cost in costs]
