"""Validate the keywords, labels and column names that are passed to `fit` and `predict`."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

import gdkernels as gk
from gdbench.config.variant import OPTION_KEYS
from gdbench.data.arrays import require_finite, require_same_index_order, require_unmasked, validate_array
from gdbench.data.inference.labels import MAX_UNAMBIGUOUS_CLASSES, infer_is_classification
from gdbench.data.inference.leaks import is_label_copy
from gdbench.data.limits import MAX_CLASSES
from gdbench.data.scaling import ScaleMode
from gdbench.errors import InputError
from gdbench.formatting import format_list
from gdbench.plugins import resolve_rule

ColumnNames: TypeAlias = tuple[Hashable, ...]

DEFAULT_EPOCHS = 10
LINEAR_BUDGET, NETWORK_BUDGET = (5_000, 0.1, 10), (20_000, 1.0, 20)
"""Without `step` and `epochs`: updates, the limit on their estimated scoring seconds, and minimum epochs."""
MIN_EARLY_STOPPING_ROWS = 40
MAX_UPDATES = 2**62
MAX_LABEL_ROUNDING = 0.01
"""The largest allowed rounding error of y in the dtype of X, relative to its standard deviation."""


def _reject_non_number(value: Any) -> Any:
    """Return `value`, unless it is a boolean or a string, which pydantic would coerce to a number."""
    if isinstance(value, bool | str):
        raise ValueError
    return value


def _wrap_layer_widths(value: Any) -> Any:
    return () if value is None else value if hasattr(value, "__iter__") else (value,)


Integer = Annotated[int, BeforeValidator(_reject_non_number)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_non_number)]
Count = Annotated[Integer, Field(ge=1)]
COUNT, POSITIVE, NON_NEGATIVE = "an integer of at least 1", "positive and finite", "non-negative and finite"
FRACTION, FLAG = "at least 0 and below 1", "True or False"


class FitArguments(BaseModel):
    """The validated keywords of `fit`. Each description completes the error message "... must be"."""

    model_config = ConfigDict(frozen=True)

    loss: str | None = Field(description="the name of a loss")
    batch_size: Count | Literal["full"] | None = Field(description=f'{COUNT}, "full" or None')
    step: Real | None = Field(gt=0, description=POSITIVE)
    epochs: Count | None = Field(description=COUNT)
    hidden: Annotated[tuple[Count, ...], BeforeValidator(_wrap_layer_widths)] = Field(
        description=f"a list of layer widths, each {COUNT}"
    )
    scale: ScaleMode | None = Field(description='"standard", "pixels", "none" or None')
    pca: Count | None = Field(description=COUNT)
    standardise_label: bool | None = Field(description="True, False or None")
    class_weight: dict[Any, Annotated[Real, Field(ge=0)]] | Literal["balanced"] | None = Field(
        description='"balanced", or a dictionary of classes and non-negative weights'
    )
    early_stopping: bool | None = Field(description="True, False or None")
    validation_fraction: Real = Field(gt=0, lt=1, description="above 0 and below 1")
    l2: Real = Field(ge=0, description=NON_NEGATIVE)
    intercept: bool = Field(description=FLAG)
    rule: str | Callable[..., Any] | None = Field(description='a name, a function or "file.py:name"')
    options: dict[str, float] | None = Field(description="a dictionary of names and numbers")
    momentum: Real | None = Field(ge=0, lt=1, description=FRACTION)
    decay: Real | None = Field(ge=0, lt=1, description=FRACTION)
    weight_decay: Real | None = Field(ge=0, description=NON_NEGATIVE)
    clip_norm: Real | None = Field(ge=0, description=NON_NEGATIVE)
    ema: Real | None = Field(ge=0, lt=1, description=FRACTION)
    schedule: str | None = Field(description="the name of a schedule")
    horizon: Real | None = Field(gt=0, description=POSITIVE)
    warmup: Real = Field(ge=0, description=NON_NEGATIVE)
    average: bool = Field(description=FLAG)
    shuffle: bool = Field(description=FLAG)
    replacement: bool = Field(description=FLAG)
    seed: Integer = Field(ge=0, description="a non-negative integer")
    tol: Real | None = Field(ge=0, description=NON_NEGATIVE)
    threads: Count | None = Field(description=COUNT)
    trace: bool | Literal["weights"] = Field(description='True, False or "weights"')
    trace_every: Count | None = Field(description=COUNT)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(keywords)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            expected = cls.model_fields[name].description
            raise InputError(f"{name} must be {expected}, not {keywords[name]!r}.") from None

    @property
    def is_automatic(self) -> bool:
        return self.step is None and self.epochs is None

    def get_loss(self) -> gk.Loss:
        name = "softmax" if self.loss is None else self.loss
        if name not in gk.LOSSES:
            raise InputError(f"Unknown loss {name!r}; choose from {', '.join(gk.LOSSES)}.")
        return gk.LOSSES[name]

    def create_method(self, problem: gk.Problem) -> tuple[gk.Method, int]:
        """Return the method, with a step size of 1 if `step` is None, and the total update count."""
        row_count, epochs = problem.row_count, self.epochs or DEFAULT_EPOCHS
        batch_size = min(self.batch_size, row_count) if isinstance(self.batch_size, int) else row_count
        updates_per_epoch = math.ceil(row_count / batch_size)
        if self.is_automatic:
            updates, seconds, min_epochs = NETWORK_BUDGET if self.hidden else LINEAR_BUDGET
            epochs = max(
                min_epochs, int(min(updates / updates_per_epoch, seconds / gk.score_seconds(problem)))
            )
        update_count = epochs * updates_per_epoch
        if update_count > MAX_UPDATES:
            raise InputError(f"epochs={self.epochs} exceeds the limit of {MAX_UPDATES:.1e} updates.")
        if self.horizon is not None and self.schedule in (None, "constant"):
            raise InputError("horizon requires a schedule that is not constant.")
        options = dict(self.options or {})
        for name, value in self.model_dump(include={*OPTION_KEYS}, exclude_none=True).items():
            if options.setdefault(name, value) != value:
                raise InputError(f"{name} is set twice: as a keyword and in options.")
        default_rule = ("adam" if self.hidden else "nesterov") if self.is_automatic else "sgd"
        method = gk.Method(
            batch_size,
            self.step or 1.0,
            rule=resolve_rule(default_rule if self.rule is None else self.rule),
            options=options,
            schedule="constant" if self.schedule is None else self.schedule,
            horizon=update_count if self.horizon is None else self.horizon * updates_per_epoch,
            warmup=self.warmup * updates_per_epoch,
            average=self.average,
            shuffle=self.shuffle,
            replacement=self.replacement,
        )
        return method, update_count

    def compute_checkpoint_intervals(
        self, updates_per_epoch: int, update_count: int, stops_early: bool
    ) -> tuple[int, int]:
        """Return the updates between two checkpoints, and the checkpoints between two stopping tests."""
        can_stop = self.tol or stops_early
        if self.trace_every is None:
            return updates_per_epoch if self.trace or can_stop else update_count, 1
        if not self.trace:
            raise InputError('trace_every requires trace=True or trace="weights".')
        if can_stop and updates_per_epoch % self.trace_every:
            raise InputError(
                f"With a stopping test, trace_every must divide the {updates_per_epoch:,} updates per epoch."
            )
        return self.trace_every, updates_per_epoch // self.trace_every if can_stop else 1

    def compute_row_weights(self, sample_weight: Any, labels: NDArray[Any], classes: Any) -> NDArray[Any]:
        """Return each row's sample weight times the weight of its class, as scikit-learn defines them."""
        weights = validate_array(1 if sample_weight is None else sample_weight, "sample_weight")
        weights = gk.normalize_sample_weight(
            weights if weights.ndim else np.full(len(labels), weights), len(labels)
        )
        if self.class_weight is None:
            return weights
        if classes is None:
            raise InputError(f"class_weight requires a classification loss, not {self.loss!r}.")
        if self.class_weight == "balanced":
            return np.asarray(gk.balance_classes(labels, weights))
        names, class_weight = classes.tolist(), self.class_weight
        if (unknown := class_weight.keys() - names) and names - class_weight.keys():
            raise InputError(
                f"class_weight has keys that are not in y: {format_list(sorted(map(repr, unknown)))}."
            )
        weights *= np.array([class_weight.get(name, 1) for name in names])[labels]
        return gk.normalize_sample_weight(weights, len(labels))

    def select_validation_rows(self, strata: NDArray[Any]) -> NDArray[np.bool_]:
        """Return a mask of the rows that early stopping holds out. Every stratum keeps a training row."""
        is_held_out, row_count = np.zeros(len(strata), bool), len(strata)
        is_default = self.is_automatic and self.hidden and row_count >= MIN_EARLY_STOPPING_ROWS
        if is_default if self.early_stopping is None else self.early_stopping:
            order = np.lexsort([np.random.default_rng(self.seed).random(row_count), strata])
            is_held_out[order] = np.diff(np.floor(np.arange(row_count + 1) * self.validation_fraction)) > 0
            is_held_out[order[np.unique(strata[order], return_index=True)[1]]] = False
            if self.early_stopping and not is_held_out.any():
                raise InputError(
                    f"validation_fraction={self.validation_fraction} holds out none of {row_count} samples."
                )
        return is_held_out


def get_column_names(X: Any) -> ColumnNames | None:
    names = getattr(X, "column_names" if hasattr(type(X), "column_names") else "columns", None)
    return None if names is None else tuple(names)


def find_column_indices(names: ColumnNames, fitted_names: ColumnNames) -> list[int]:
    """Return the index in `names` of each of `fitted_names`. Both must hold the same columns."""
    indices, fitted_set = {name: index for index, name in enumerate(names)}, set(fitted_names)
    if missing_names := [repr(name) for name in fitted_names if name not in indices]:
        raise InputError(f"X lacks the fitted columns {format_list(missing_names)}.")
    if unknown_names := [repr(name) for name in names if name not in fitted_set]:
        raise InputError(f"X has columns that were not fitted: {format_list(unknown_names)}.")
    if not len(names) == len(indices) == len(fitted_names):
        raise InputError("X has duplicate column names, so its columns must be in the order used in fit.")
    return [indices[name] for name in fitted_names]


def validate_label_series(X: Any, y: Any) -> None:
    """Reject a Series `y` whose index is a permutation of that of `X`, or that copies a column of `X`."""
    require_same_index_order(X, y, "fit")
    name = getattr(y, "name", None)
    is_column_name = isinstance(name, str) and (get_column_names(X) or ()).count(name) == 1
    if is_column_name and is_label_copy(np.asarray(X[name]), np.asarray(y), same_name=True):
        raise InputError(f"y is the column {name!r} of X. Drop it from X, or the model will only copy it.")


def encode_labels(
    y: Any, X: Any, loss: gk.Loss, is_default_loss: bool
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return class indices and the sorted classes, or regression targets and None."""
    require_unmasked(y, "y")
    labels, classes = np.asarray(y), None
    if labels.shape not in ((X.shape[0],), (X.shape[0], 1)):
        raise InputError(f"X has {X.shape[0]} rows, but y has the shape {labels.shape}.")
    labels = labels.reshape(-1) if loss.is_classification else validate_array(labels.reshape(-1), "y")
    if labels.dtype.kind == "f":
        require_finite(labels, "y")
    if loss.is_classification:
        classes = _find_classes(labels, loss, is_default_loss)
        labels = np.searchsorted(classes, labels)
    elif labels.dtype != X.dtype:
        _require_label_precision(labels, X.dtype)
    if message := loss.get_label_error(labels):
        raise InputError(message)
    return labels, classes


def _find_classes(labels: NDArray[Any], loss: gk.Loss, is_default_loss: bool) -> NDArray[Any]:
    """Return the sorted distinct labels, unless they look like regression targets."""
    try:
        classes, counts = np.unique(labels, return_counts=True)
    except TypeError as error:
        raise InputError(f"y has missing labels, or mixes types that cannot be sorted: {error}.") from error
    if (classes != classes).any():
        raise InputError("y contains NaN.")
    if len(classes) == 1:
        raise InputError(f"y has a single class, {classes[0]}; {loss.name} requires more than one class.")
    values = np.array(classes.tolist())  # an object array may contain numbers too
    if len(classes) > 2 and values.dtype.kind in "iuf":
        if (values % 1).any():
            raise InputError('y has non-integer values, which suggest regression; use loss="squared".')
        is_ambiguous = is_default_loss and len(classes) > MAX_UNAMBIGUOUS_CLASSES
        if is_ambiguous and infer_is_classification(values, counts) is False:
            raise InputError(
                f"y has {len(classes):,} distinct integers in {len(labels):,} rows. "
                'Set loss="squared" for regression, or loss="softmax" for classification.'
            )
    if len(classes) > MAX_CLASSES:
        raise InputError(f"y has {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    return classes


def _require_label_precision(labels: NDArray[Any], dtype: np.dtype[Any]) -> None:
    with np.errstate(over="ignore"):
        rounding_error, deviation = np.abs(labels).max() * np.finfo(dtype).eps, labels.std()
    if rounding_error > MAX_LABEL_ROUNDING * deviation > 0:
        raise InputError(
            f"y is about {labels.mean():.3g} ± {deviation:.3g}, which X's {dtype.name} cannot resolve. "
            "Subtract y's mean, or pass X as float64."
        )
