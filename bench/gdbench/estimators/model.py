"""The trained model that `fit` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

import gdkernels as gk
from gdbench.data.arrays import require_finite, validate_matrix
from gdbench.errors import InputError
from gdbench.estimators.validation import ColumnNames, find_column_indices, get_column_names
from gdbench.training.checkpoints import Checkpoint

if TYPE_CHECKING:
    import pandas as pd

Layers: TypeAlias = list[tuple[NDArray[Any], NDArray[Any]]]
TRACE_COLUMNS = ["update", "epoch", "seconds", "train_cost", "train_error"]


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A linear model or a network, and the run that trained it."""

    loss: str
    status: str
    updates: int
    seconds: float
    """The time spent on shuffling and updates only."""
    step: float
    standardised: bool = field(repr=False)
    """Whether training used standardized features. The weights always apply to the original X."""
    classes: NDArray[Any] | None = field(repr=False)
    """The sorted labels; None for regression."""
    feature_names: ColumnNames | None = field(repr=False)
    checkpoints: list[Checkpoint] = field(repr=False)
    _model: gk.Model = field(repr=False)
    _weights: NDArray[Any] = field(repr=False)

    @property
    def layers(self) -> Layers:
        """A matrix of shape (outputs, inputs) and a bias vector for each layer."""
        return list(self._model.layers(self._weights))

    @property
    def coef(self) -> NDArray[Any]:
        """The weights of a linear model, of shape (outputs, features)."""
        return self._get_linear_layer()[0]

    @property
    def intercept(self) -> NDArray[Any]:
        """The biases of a linear model, of shape (outputs,)."""
        return self._get_linear_layer()[1]

    @cached_property
    def trace(self) -> pd.DataFrame:
        """One row per checkpoint, with `TRACE_COLUMNS`, and `validation_cost` under early stopping."""
        import pandas as pd

        trace = pd.DataFrame(self.checkpoints)
        return trace[TRACE_COLUMNS + (["validation_cost"] if trace["validation_cost"].notna().any() else [])]

    @property
    def path(self) -> list[Layers]:
        """The layers at each row of the trace."""
        snapshots = [checkpoint.weights for checkpoint in self.checkpoints if checkpoint.weights is not None]
        if not snapshots:
            raise AttributeError('Only a fit with trace="weights" records its path.')
        return [list(self._model.layers(weights)) for weights in snapshots]

    def scores(self, X: Any) -> NDArray[Any]:
        """Return the last layer's outputs, of shape (rows, outputs). Table columns are matched by name."""
        if self.status == "diverged":
            raise InputError(f"This fit diverged, so it cannot predict. Use a step size below {self.step:g}.")
        names, X = get_column_names(X), validate_matrix(X)
        if names is not None and self.feature_names not in (None, names):
            X = X[:, find_column_indices(names, self.feature_names or ())]
        if X.shape[1] != self._model.features:
            raise InputError(f"X has {X.shape[1]} features, but the model has {self._model.features}.")
        require_finite(X, "X")
        return self._model.compute_scores(self._weights, X)

    def predict(self, X: Any) -> NDArray[Any]:
        """Return an element of `classes`, or a regression value, for each row."""
        predictions = gk.LOSSES[self.loss].predict(self.scores(X))
        return predictions if self.classes is None else self.classes[predictions]

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return probabilities of shape (rows, classes), in the order of `classes`."""
        if self.classes is None:
            raise InputError(f"predict_proba requires a classifier, but loss={self.loss!r} is a regression.")
        return gk.LOSSES[self.loss].predict_proba(self.scores(X))

    def _get_linear_layer(self) -> tuple[NDArray[Any], NDArray[Any]]:
        if self._model.hidden:
            raise AttributeError("A network has no coef or intercept; its weights are in `layers`.")
        return self.layers[0]
