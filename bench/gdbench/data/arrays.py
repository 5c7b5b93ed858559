"""Validate and convert in-memory arrays, DataFrames and sparse matrices.

`fit` and `predict` use the strict `validate_*` functions. Studies use the `convert_*` functions, which also
accept text and missing values, and import pandas only for those.
"""

from dataclasses import replace
from typing import Any

import numpy as np

import gdkernels as gk
from gdbench.config import DataSpec
from gdbench.data.dataset import Array, RawDataset, RawSplit, is_sparse, is_table
from gdbench.errors import InputError


def validate_array(values: Any, name: str) -> Array:
    """Return `values` as a C-ordered float64 array (float32 is preserved), copied at most once."""
    require_unmasked(values, name)
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype.name}")
        return np.asarray(array, np.float32 if array.dtype == np.float32 else np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}.") from error


def validate_matrix(X: Any) -> Any:
    """Return X as a C-ordered array or a CSR matrix of floats, with the shape (rows, features)."""
    if not is_sparse(X):
        X = validate_array(X, "X")
    if X.dtype.kind == "c":
        raise InputError(f"X must be an array of real numbers: its dtype is {X.dtype.name}.")
    if X.ndim != 2:
        raise InputError(
            f"X must have the shape (rows, features), not {X.shape}; for one feature, use X.reshape(-1, 1)."
        )
    if isinstance(X, np.ndarray):
        return X
    return _validate_csr(X).astype(np.float32 if X.dtype == np.float32 else np.float64, copy=False)


def _validate_csr(X: Any, message_prefix: str = "") -> Any:
    try:
        return gk.validate_csr(X)
    except ValueError as error:
        raise InputError(f"{message_prefix}{error}") from error


def require_unmasked(values: Any, name: str) -> None:
    if isinstance(values, np.ndarray) and getattr(values, "mask", np.False_).any():
        raise InputError(f"{name} has masked values. Fill them, or remove their rows.")


def require_finite(values: Any, name: str) -> None:
    """Raise InputError with the first row of an array or CSR matrix that contains NaN or infinity."""
    data = values.data if is_sparse(values) else values
    if not data.size or np.isfinite([data.min(), data.max()]).all():  # min and max allocate nothing
        return
    offset = int(np.isfinite(data).argmin())
    row = offset * len(data) // data.size
    if is_sparse(values):
        row = int(np.searchsorted(values.indptr, offset, "right")) - 1
    raise InputError(f"{name} contains NaN or infinity, first in row {row}.")


def require_same_index_order(X: Any, y: Any, name: str) -> None:
    """Raise InputError if y's pandas index is a permutation of X's, since rows are paired by position."""
    if not (hasattr(X, "loc") and hasattr(y, "loc")) or X.index.equals(y.index):
        return
    if X.index.isin(y.index).all() and y.index.isin(X.index).all():
        raise InputError(
            f"{name}: the index of y is in another order than that of X. Pass y.loc[X.index] to pair their "
            "rows by index, or y.to_numpy() to pair them by position."
        )


def require_same_container(X: Any, name: str, train: RawSplit) -> None:
    """Raise InputError unless test rows X have the container type of `train`, so that columns can match."""
    actual, expected = _describe_container(X), _describe_container(train.X)
    if actual != expected:
        raise InputError(f"{name} is {actual}, but {train.name} is {expected}.")


def _describe_container(X: Any) -> str:
    return "a sparse matrix" if is_sparse(X) else "a table" if is_table(X) else "an array"


def is_image_array(X: Any) -> bool:
    return isinstance(X, np.ndarray) and X.ndim > 2 and X.dtype == np.uint8


def convert_arrays(
    name: str, X: Any, y: Any, spec: DataSpec, test: tuple[Any, Any] | None, test_name: str
) -> RawDataset:
    """Return X, y and the optional `test` pair as a RawDataset. `spec.keep` may name y."""
    label_name = None if getattr(y, "name", None) is None else str(y.name)
    labels = _convert_labels(y, name, label_name or "y", spec, None)
    keep = tuple(column for column in spec.keep if column != (label_name or "y"))
    features = convert_features(X, name, spec.model_copy(update={"keep": keep}))
    train, test_split = _create_split(features, labels, X, y), None
    if test is not None:
        test_features = convert_features(test[0], test_name, spec, features)
        require_same_container(test_features.train.X, test_name, train)
        test_split = _create_split(
            test_features, _convert_labels(test[1], test_name, label_name or "y", spec, labels), *test
        )
    return replace(
        features,
        train=train,
        test=test_split,
        label_name=label_name,
        has_pixels=is_image_array(X),
        has_categorical_label=_is_categorical(y) or np.size(y) > len(train.y),
        notes=features.notes + labels.notes,
        kept_columns=features.kept_columns | ({label_name or "y"} if keep != spec.keep else set()),
    )


def convert_features(X: Any, name: str, spec: DataSpec, train: RawDataset | None = None) -> RawDataset:
    """Return X as a dataset without labels. If `train` is a table, X is parsed in its format."""
    if is_table(X) and hasattr(X, "sparse"):  # a DataFrame whose columns are all sparse
        X = X.sparse.to_coo()
    if not is_table(X):
        X = X if is_sparse(X) else _convert_to_array(X, "X", name)
        if X.dtype.kind not in "biufOUST" or X.ndim == 0:
            raise InputError(f"{name}: X must be rows of real numbers, not {X.dtype} of shape {X.shape}.")
        needs_table = spec.drop or spec.keep or spec.na_values
        if is_sparse(X):
            from scipy.sparse import csr_array

            if needs_table:
                raise InputError(
                    f"--drop, --keep and --na-values need a table, but {name} is a sparse matrix."
                )
            X = csr_array(_validate_csr(X.reshape(-1, 1) if X.ndim == 1 else X, f"{name}: "))
            return RawDataset(RawSplit(name, X, np.empty(0)))
        X = X.reshape(X.shape[0], int(np.prod(X.shape[1:])))
        if X.dtype.kind in "biuf" and not needs_table and not (train and train.schema):
            return RawDataset(RawSplit(name, X, np.empty(0)))
    from gdbench.data.inference.tables import RawTable, infer_dataset

    return infer_dataset(RawTable(name, X), spec, train if train and train.schema else None, has_label=False)


def _create_split(features: RawDataset, labels: RawDataset, X: Any, y: Any) -> RawSplit:
    """Return `features` and `labels`, which were converted from X and y, if their rows correspond."""
    split = replace(features.train, y=labels.train.y)
    if split.X.shape[0] != len(split.y):
        raise InputError(f"{split.name}: X has {split.X.shape[0]:,} rows, but y has {len(split.y):,}.")
    if not len(split.y):
        raise InputError(f"{split.name} has no rows.")
    require_same_index_order(X, y, split.name)
    return split


def _convert_labels(y: Any, name: str, label: str, spec: DataSpec, train: RawDataset | None) -> RawDataset:
    """Return y as a dataset without features. Text is parsed as the column `label` of a table."""
    labels = _convert_to_array(y, "y", name)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    is_numeric = labels.dtype.kind in "biuf"
    if labels.ndim == 2 and is_numeric and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    if labels.ndim != 1:
        raise InputError(f"{name}: y must have one label per row, but has the shape {labels.shape}.")
    if is_numeric and not spec.na_values:
        return RawDataset(
            RawSplit(name, None, labels.astype(str).astype(object) if labels.dtype == bool else labels)
        )
    from gdbench.data.inference.tables import RawTable, infer_dataset

    table = RawTable(name, {label: getattr(y, "array", y) if _is_categorical(y) else labels})
    spec = spec.model_copy(update={"label": 0, "drop": (), "keep": (0,) * (label in spec.keep)})
    return infer_dataset(table, spec, train if train and train.schema else None)


def _is_categorical(y: Any) -> bool:
    return str(getattr(y, "dtype", "")) == "category"


def _convert_to_array(values: Any, parameter: str, name: str) -> Array:
    """Return `values` as an array, with NaN for masked entries."""
    if np.ma.isMaskedArray(values):
        values = np.where(np.ma.getmaskarray(values), np.nan, values)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name}: {parameter} is not rectangular. {error}") from error
