"""The hyperparameters of a training run, and the partition of an epoch into batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.optimizers.rules import RULES, Rule
from gdkernels.schedules import SCHEDULES, compute_warmup_factor

MAX_LAZY_L2_DECAY = 0.5  # of step · l2; above it the scale factor could reach zero


class BatchPartition(NamedTuple):
    """An epoch's batches. Sizes differ by at most 1, because a tiny last batch has a very noisy gradient."""

    per_epoch: Any
    min_size: Any
    remainder: Any  # the first `remainder` batches have one more row

    @classmethod
    def from_batch_size(cls, row_count: int, batch_size: int) -> "BatchPartition":
        per_epoch = -(-row_count // int(batch_size))
        return cls(per_epoch, *divmod(row_count, per_epoch))

    @property
    def max_size(self) -> int:
        return int(self.min_size + 1 if self.remainder else self.min_size)

    def compute_start(self, batch_index: Any) -> Any:
        """Return the number of rows in the batches before `batch_index`."""
        return batch_index * self.min_size + np.minimum(batch_index, self.remainder)


def compute_batch_bounds(row_count: int, batch_size: int) -> NDArray[np.int64]:
    """Return the boundaries of an epoch's batches, from 0 to `row_count`."""
    batches = BatchPartition.from_batch_size(row_count, batch_size)
    bounds: NDArray[np.int64] = batches.compute_start(np.arange(batches.per_epoch + 1))
    return bounds


@dataclass(frozen=True)
class Method:
    """A batch size, a step size (learning rate), an update rule and a schedule.

    `horizon`, the length of the schedule, and `warmup` are in updates. With `replacement`, an epoch samples
    `row_count` rows with replacement, unless the batch is the full data set.
    """

    batch_size: int
    step: float
    rule: Rule = RULES["sgd"]
    options: Mapping[str, float] = field(default_factory=dict, hash=False)
    schedule: str = "constant"
    horizon: float = 1
    warmup: float = 0
    average: bool = False
    shuffle: bool = True
    replacement: bool = False

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise ValueError(f"Unknown schedule {self.schedule!r}; choose from {', '.join(SCHEDULES)}.")
        for name, value in (("batch_size", self.batch_size), ("step", self.step), ("horizon", self.horizon)):
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}.")
        if not 0 <= self.warmup < math.inf:
            raise ValueError(f"warmup must be finite and non-negative, got {self.warmup}.")
        if self.replacement and not self.shuffle:
            raise ValueError("replacement=True samples rows at random, so it requires shuffle=True.")
        self.rule.validate_options(self.options)
        object.__setattr__(self, "rule", self.rule.compose(self.options))

    @property
    def option_values(self) -> tuple[float, ...]:
        """The value of each hyperparameter of the rule."""
        return tuple(float(self.options.get(name, default)) for name, default in self.rule.defaults.items())

    def compute_step_size(self, update: int) -> float:
        """Return the scheduled step size of the zero-based `update`."""
        warmup_factor = compute_warmup_factor(update, self.warmup) if update < self.warmup else 1
        return float(self.step * SCHEDULES[self.schedule](update / self.horizon) * warmup_factor)

    def partition_rows(self, row_count: int) -> BatchPartition:
        return BatchPartition.from_batch_size(row_count, self.batch_size)

    def count_passes(self, row_count: int, update_count: Any) -> Any:
        """Return the gradient evaluations in `update_count` updates, in passes over the data."""
        batches = self.partition_rows(row_count)
        epochs, remainder = divmod(update_count, batches.per_epoch)
        passes = epochs + batches.compute_start(remainder) / row_count
        if self.rule.residual_storage is ResidualStorage.PER_EPOCH:  # SVRG's full gradient
            return passes + epochs + (remainder > 0)
        return passes

    def shuffles_rows(self, row_count: int) -> bool:
        return bool(self.shuffle and self.batch_size < row_count)

    def supports_lazy_l2_scaling(self, l2: float) -> bool:
        """Return whether the L2 decay of all weights can be accumulated in one scale factor."""
        return self.step * (l2 + self.options.get("weight_decay", 0)) <= MAX_LAZY_L2_DECAY

    def supports_lazy_sgd(self, l2: float) -> bool:
        """Return whether this is plain SGD, whose updates can be added to the weights in place."""
        is_plain_sgd = self.rule.graph == RULES["sgd"].graph and not self.average
        return is_plain_sgd and self.supports_lazy_l2_scaling(l2)
