"""The scikit-learn estimators, which validate input by its conventions and delegate to `fit`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import gdkernels as gk
from gdbench.data.arrays import require_unmasked
from gdbench.data.scaling import ScaleMode
from gdbench.errors import InputError
from gdbench.estimators.model import FittedModel, Layers
from gdbench.estimators.training import fit

VALIDATION_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


@dataclass(eq=False, repr=False, kw_only=True)
class _BaseGDEstimator(BaseEstimator):  # type: ignore[misc]
    loss: str
    batch_size: int | Literal["full"] | None = 500
    step: float | None = None
    epochs: int | None = None
    hidden: Sequence[int] = ()
    start: Layers | Literal["constant"] | None = None
    l2: float = 0.0
    intercept: bool = True
    rule: str | Callable[..., Any] | None = None
    options: Mapping[str, float] | None = None
    momentum: float | None = None
    decay: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    ema: float | None = None
    schedule: str | None = None
    horizon: float | None = None
    warmup: float = 0.0
    average: bool = False
    shuffle: bool = True
    replacement: bool = False
    seed: int = 0
    tol: float | None = None
    threads: int | None = None
    trace: bool | Literal["weights"] = False
    trace_every: int | None = None
    scale: ScaleMode | None = None
    pca: int | None = None
    standardise_label: bool | None = None
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None
    early_stopping: bool | None = None
    validation_fraction: float = 0.1

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        valid_losses = [
            name for name, loss in gk.LOSSES.items() if loss.is_classification == is_classifier(self)
        ]
        if self.loss not in valid_losses:
            raise InputError(
                f"{type(self).__name__} requires a loss among {', '.join(valid_losses)}, not {self.loss!r}."
            )
        require_unmasked(y, "y")
        X, y = validate_data(self, _prevalidate_matrix(X), y, **VALIDATION_OPTIONS)
        if is_classifier(self):
            check_classification_targets(y)
        self.model_: FittedModel = fit(X, y, sample_weight=sample_weight, **self.get_params(deep=False))
        self.n_iter_ = round(self.model_.checkpoints[-1].epoch)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        X = self._validate_features(X)
        return self.model_.predict(X)

    def _validate_features(self, X: Any) -> Any:
        check_is_fitted(self, "model_")
        return validate_data(self, _prevalidate_matrix(X), reset=False, **VALIDATION_OPTIONS)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class GDClassifier(ClassifierMixin, _BaseGDEstimator):  # type: ignore[misc]
    """A linear classifier, or a network if `hidden` is set. For the parameters, see `gdbench.fit`."""

    loss: str = "softmax"

    @property
    def classes_(self) -> NDArray[Any] | None:
        return self.model_.classes

    @property
    def coef_(self) -> NDArray[Any]:
        return _subtract_negative_class(self.model_.coef)

    @property
    def intercept_(self) -> NDArray[Any]:
        return _subtract_negative_class(self.model_.intercept)

    def decision_function(self, X: Any) -> NDArray[Any]:
        """Return the score of each class or, for two classes, the log-odds of `classes_[1]`."""
        X = self._validate_features(X)
        scores = _subtract_negative_class(self.model_.scores(X).T)
        return scores.T if len(scores) > 1 else np.asarray(scores[0])

    def predict_proba(self, X: Any) -> NDArray[Any]:
        X = self._validate_features(X)
        return self.model_.predict_proba(X)


@dataclass(eq=False, repr=False, kw_only=True)
class GDRegressor(RegressorMixin, _BaseGDEstimator):  # type: ignore[misc]
    """A linear regression, or a network if `hidden` is set. For the parameters, see `gdbench.fit`."""

    loss: str = "squared"

    @property
    def coef_(self) -> NDArray[Any]:
        coef: NDArray[Any] = self.model_.coef[0]
        return coef

    @property
    def intercept_(self) -> float:
        return float(self.model_.intercept[0])


def _subtract_negative_class(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values`, of shape (outputs, ...), with the two outputs of a binary softmax merged into one."""
    return np.diff(values, axis=0) if len(values) == 2 else values


def _prevalidate_matrix(X: Any) -> Any:
    """Return X after the checks that scikit-learn omits: for masked values and invalid sparse indices."""
    require_unmasked(X, "X")
    return gk.validate_csr(X) if hasattr(X, "tocsr") else X
