"""Loss functions. Each is defined once, and runs both on NumPy arrays and in the compiled kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gdkernels.composites import Numbers

Array: TypeAlias = NDArray[Any]
Term: TypeAlias = Callable[[Numbers, Numbers], Numbers]  # a function of a score and its output index


class Scores(Protocol):
    """One row's scores (logits), as a loss sees them: `ArrayScores` in NumPy, `VectorScores` in kernels."""

    def sum(self, term: Term = ...) -> Numbers:
        """Return the sum of `term` over the outputs. The default term is the score."""

    def max(self, term: Term = ...) -> Numbers:
        """Return the maximum of `term` over the outputs. The default term is the score."""

    def update(self, term: Term) -> None:
        """Replace each score with `term`."""


def get_score(score: Numbers, _: Numbers) -> Numbers:
    return score


class ArrayScores:
    """`Scores` for an array of shape (rows, outputs), which is not modified."""

    def __init__(self, scores: Array) -> None:
        self.array, self._output_indices = scores, np.arange(scores.shape[1], dtype=scores.dtype)

    def sum(self, term: Term = get_score) -> Numbers:
        return term(self.array, self._output_indices).sum(axis=1, keepdims=True)

    def max(self, term: Term = get_score) -> Numbers:
        return term(self.array, self._output_indices).max(axis=1, keepdims=True)

    def update(self, term: Term) -> None:
        self.array = term(self.array, self._output_indices)


class Loss(ABC):
    """A function of a row's scores z and its label y, which is a class index or a regression target."""

    name: str
    is_classification: bool
    error_name: str
    scales_label = False  # whether the label may be standardized

    @abstractmethod
    def value(self, scores: Scores, y: Numbers) -> Numbers:
        """Return the loss, which is non-negative, and 0 for a perfect fit."""

    @abstractmethod
    def differentiate(self, scores: Scores, y: Numbers) -> None:
        """Replace each score with its residual: the derivative of the loss with respect to that score."""

    @abstractmethod
    def compute_error(self, scores: Scores, y: Numbers) -> Numbers:
        """Return the misclassification indicator, or the squared error."""

    @abstractmethod
    def fit_constant(self, y: Array, output_count: int, sample_weight: Array | None = None) -> Array:
        """Return the constant scores, of shape (output_count,), that minimize the weighted mean loss."""

    @abstractmethod
    def predict(self, scores: Array) -> Array:
        """Return the class index or the predicted value for each row of `scores` (rows, outputs)."""

    def count_outputs(self, class_count: int) -> int:
        return 1

    def get_label_error(self, y: Array) -> str | None:
        """Return an error message if the labels `y` are invalid for this loss."""
        return None

    def finalize_error(self, mean: Numbers) -> Numbers:
        """Return the reported error metric, from the `mean` of `compute_error` over the rows."""
        return mean

    def predict_proba(self, scores: Array) -> Array:
        """Return the class probabilities, of shape (rows, classes)."""
        raise TypeError(f"The {self.name} loss is a regression loss, so it has no class probabilities.")

    @np.errstate(all="ignore")
    def compute_losses(self, scores: Array, y: Array) -> Array:
        """Return the loss of each row of `scores` (rows, outputs)."""
        return np.ravel(self.value(ArrayScores(scores), _reshape_labels(y, scores)))

    @np.errstate(all="ignore")
    def compute_residuals(self, scores: Array, y: Array) -> Array:
        """Return the derivative of each row's loss with respect to `scores` (rows, outputs)."""
        residuals = ArrayScores(scores)
        self.differentiate(residuals, _reshape_labels(y, scores))
        return residuals.array

    @np.errstate(all="ignore")
    def compute_mean_error(self, scores: Array, y: Array) -> float:
        errors = self.compute_error(ArrayScores(scores), _reshape_labels(y, scores))
        return float(self.finalize_error(errors.mean(dtype=np.float64)))

    def __repr__(self) -> str:
        """Return this loss's part of a kernel's cache key."""
        return f"{type(self).__name__}({vars(self)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))


def _reshape_labels(y: Array, scores: Array) -> Array:
    return np.asarray(y, scores.dtype).reshape(-1, 1)


def _compute_mean(values: Array, sample_weight: Array | None) -> float:
    return float(np.average(values.astype(np.float64, copy=False), weights=sample_weight))


class RegressionLoss(Loss):
    """A loss with one score, from which `apply_inverse_link` predicts the target."""

    is_classification, error_name = False, "RMSE"

    def apply_inverse_link(self, z: Numbers) -> Numbers:
        return z

    def compute_error(self, scores: Scores, y: Numbers) -> Numbers:
        return scores.sum(lambda z, _: np.square(self.apply_inverse_link(z) - y))

    def finalize_error(self, mean: Numbers) -> Numbers:
        return np.sqrt(mean)

    def fit_constant(self, y: Array, output_count: int, sample_weight: Array | None = None) -> Array:
        """Return the root of the mean residual. With the identity link, it lies in the labels' range."""
        from scipy.optimize import brentq

        def average_residuals(z: float) -> float:
            return _compute_mean(self.compute_residuals(np.full((len(y), 1), z), y)[:, 0], sample_weight)

        low, high = np.nextafter([float(y.min()), float(y.max())], [-np.inf, np.inf])
        return np.array([brentq(average_residuals, low, high, maxiter=5_000)])

    @np.errstate(over="ignore")
    def predict(self, scores: Array) -> Array:
        return np.asarray(self.apply_inverse_link(scores[:, 0]))


class Squared(RegressionLoss):
    """(z − y)²"""

    name, scales_label = "squared", True

    def value(self, scores: Scores, y: Numbers) -> Numbers:
        return self.compute_error(scores, y)

    def differentiate(self, scores: Scores, y: Numbers) -> None:
        scores.update(lambda z, _: 2 * (z - y))

    def fit_constant(self, y: Array, output_count: int, sample_weight: Array | None = None) -> Array:
        return np.array([_compute_mean(y, sample_weight)])


class Huber(RegressionLoss):
    """r² / 2 for r = z − y within ±1, and |r| − 1/2 otherwise (Huber, 1964)"""

    name, scales_label = "huber", True

    def value(self, scores: Scores, y: Numbers) -> Numbers:
        distance = scores.sum(lambda z, _: abs(z - y))
        return np.where(distance <= 1, distance * distance / 2, distance - 0.5)

    def differentiate(self, scores: Scores, y: Numbers) -> None:
        scores.update(lambda z, _: np.clip(z - y, -1, 1))


class Poisson(RegressionLoss):
    """Half the deviance of a count y from the mean exp z: exp z − y − y (z − log y)"""

    name = "poisson"

    def apply_inverse_link(self, z: Numbers) -> Numbers:
        return np.exp(z)

    def value(self, scores: Scores, y: Numbers) -> Numbers:
        # Relative to log y, the terms of a large count cancel with less rounding error.
        positive_y = np.where(y > 0, y, 1)
        log_ratio = scores.sum() - np.log(positive_y)
        return np.maximum(positive_y * np.exp(log_ratio) - y - y * log_ratio, 0)

    def differentiate(self, scores: Scores, y: Numbers) -> None:
        scores.update(lambda z, _: np.exp(z) - y)

    def get_label_error(self, y: Array) -> str | None:
        if y.min() < 0:
            return f"The poisson loss requires non-negative counts or rates, got {y.min():g}."
        if not y.any():
            return "The poisson loss requires at least one positive count, but all labels are zero."
        return None

    def fit_constant(self, y: Array, output_count: int, sample_weight: Array | None = None) -> Array:
        return np.log([max(_compute_mean(y, sample_weight), 1e-6 / len(y))])


def _compute_log_counts(y: Array, class_count: int, sample_weight: Array | None) -> Array:
    weights = None if sample_weight is None else sample_weight / np.mean(sample_weight)
    counts = np.bincount(y.astype(np.intp), weights, minlength=class_count)
    return np.asarray(np.log(np.maximum(counts, 1e-6)))  # a class may occur only in the test set


class Logistic(Loss):
    """log(1 + exp z) − y z, for y in {0, 1}"""

    name, is_classification, error_name = "logistic", True, "error"

    def value(self, scores: Scores, y: Numbers) -> Numbers:
        return scores.sum(lambda z, _: np.maximum(z, 0) - y * z + np.log(1 + np.exp(-abs(z))))

    def differentiate(self, scores: Scores, y: Numbers) -> None:
        scores.update(lambda z, _: 1 / (1 + np.exp(-z)) - y)

    def compute_error(self, scores: Scores, y: Numbers) -> Numbers:
        return scores.sum(lambda z, _: y != (z > 0))

    def get_label_error(self, y: Array) -> str | None:
        if (class_count := int(y.max()) + 1) > 2:
            return f"The logistic loss requires two classes, got {class_count:,}. Use the softmax loss."
        return None

    def fit_constant(self, y: Array, output_count: int, sample_weight: Array | None = None) -> Array:
        return np.diff(_compute_log_counts(y, 2, sample_weight))

    def predict(self, scores: Array) -> Array:
        return (scores[:, 0] > 0).astype(np.intp)

    def predict_proba(self, scores: Array) -> Array:
        return self.compute_residuals(np.hstack([-scores, scores]), np.zeros(1))


class Softmax(Loss):
    """log Σₖ exp zₖ − z[y]"""

    name, is_classification, error_name = "softmax", True, "error"

    def value(self, scores: Scores, y: Numbers) -> Numbers:
        max_score = scores.max()
        label_score = scores.sum(lambda z, k: np.where(k == y, z, 0))
        return max_score - label_score + np.log(scores.sum(lambda z, _: np.exp(z - max_score)))

    def differentiate(self, scores: Scores, y: Numbers) -> None:
        max_score = scores.max()
        scores.update(lambda z, _: np.exp(z - max_score))
        inverse_sum = 1 / scores.sum()
        scores.update(lambda exp_z, k: exp_z * inverse_sum - (k == y))

    def compute_error(self, scores: Scores, y: Numbers) -> Numbers:
        max_score = scores.max()
        argmax = -scores.max(lambda z, k: np.where(z == max_score, -k, -np.inf))  # the lowest index of a tie
        return argmax != y

    def count_outputs(self, class_count: int) -> int:
        return class_count

    def fit_constant(self, y: Array, output_count: int, sample_weight: Array | None = None) -> Array:
        log_counts = _compute_log_counts(y, output_count, sample_weight)
        return np.asarray(log_counts - log_counts.mean())

    def predict(self, scores: Array) -> Array:
        return np.asarray(scores.argmax(axis=1))

    def predict_proba(self, scores: Array) -> Array:
        return self.compute_residuals(scores, np.full(1, -1))  # no class is -1, so nothing is subtracted


LOSSES: dict[str, Loss] = {loss.name: loss for loss in (Squared(), Logistic(), Softmax(), Huber(), Poisson())}
