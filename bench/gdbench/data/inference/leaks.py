"""Screen the columns of a dataset for leaks of the label, and for undeclared missing-value markers."""

import re
from typing import Any

import numpy as np

from gdbench.data.dataset import Array, RawDataset, is_sparse, is_table
from gdbench.data.inference.labels import MAX_INTEGER_CLASSES
from gdbench.data.values import ID_NAME_PATTERN, quote_value
from gdbench.errors import InputError

ID_REASON, LABEL_COPY_REASON = "row numbers or IDs", "the label itself"
SCREENING_ROW_COUNT = 64
"""This many rows rule out nearly every column."""
MAX_SCREENED_VALUES = 10_000_000
MAX_GROUP_COUNT = 10
"""An ID column with no more values than this, all repeated, identifies groups and is a feature."""
_KEY_NAME_PATTERN = re.compile(rf"{ID_NAME_PATTERN.pattern}|(?i:index|row[ _.]?(number|no)?)")
_SENTINELS = [-99, *(sign * (10**digits - 1) for digits in range(3, 10) for sign in (-1, 1)), -99.9, -999.9]


def find_leaking_columns(raw: RawDataset, rows: Array) -> dict[str, str]:
    """Return the reason by name for the columns that leak in `rows`. An array's column name is its index."""
    X, y = raw.train.X, raw.train.y[rows]
    if y.dtype.kind in "if" and (raw.label_name or "y") not in raw.kept_columns:
        _reject_sentinel(raw.train.y, raw.train.name, raw.label_name or "y")
    if is_sparse(X) or raw.has_pixels:
        return {}
    names = list(X.columns) if is_table(X) else [str(index) for index in range(X.shape[1])]
    leaks = {}
    for index in _screen_columns(raw, names, rows):
        name, column = names[index], X.iloc[:, index] if is_table(X) else X[:, index]
        if name in raw.kept_columns:
            continue
        values = np.asarray(column)
        if is_label_copy(values[rows], y, same_name=name == raw.label_name):
            leaks[name] = LABEL_COPY_REASON
        elif values.dtype.kind in "iuf" and _is_id_column(values, name, y, len(names)):
            leaks[name] = ID_REASON
        elif values.dtype.kind in "if":
            _reject_sentinel(values, raw.train.name, name)
    return leaks


def _screen_columns(raw: RawDataset, names: list[str], rows: Array) -> list[int]:
    """Return the indices of the columns that need a full check, judging by a sample of `rows`."""
    X, y = raw.train.X, raw.train.y
    dtypes = X.dtypes if is_table(X) else [X.dtype] * len(names)
    numeric_mask = np.array([dtype.kind in "biuf" for dtype in dtypes], bool)
    numbers: Any = X.loc[:, numeric_mask] if is_table(X) else X
    rows = rows[:: max(1, len(rows) // SCREENING_ROW_COUNT)]
    sample = numbers.iloc[rows].to_numpy(np.float64) if is_table(X) else numbers[rows].astype(np.float64)
    _, first_rows, classes = np.unique(y[rows], return_index=True, return_inverse=True)
    is_copy = (sample == sample[first_rows[classes]]).all(0) & ((np.ptp(sample, axis=0) > 0) == classes.any())
    if y.dtype != object and len(first_rows) > min(MAX_INTEGER_CLASSES, len(rows) / 2):
        is_copy = np.isclose(sample, y[rows, None]).all(0)
    is_counter = (abs(np.diff(sample, axis=0)) == np.diff(rows)[:, None]).all(0)
    numbers = np.asarray(numbers[:: 1 + numbers.size // MAX_SCREENED_VALUES], np.float64)
    extremes = [np.fmin.reduce(numbers), np.fmax.reduce(numbers)]
    candidates = np.array(
        [name == raw.label_name or bool(_KEY_NAME_PATTERN.fullmatch(name)) for name in names], bool
    )
    candidates[numeric_mask] |= is_copy | is_counter | np.isin(extremes, _SENTINELS).any(0)
    return list(np.flatnonzero(candidates | ~numeric_mask))


def is_label_copy(values: Array, y: Array, *, same_name: bool) -> bool:
    """Return whether `values` equal y, recode its classes one to one, or rescale it under `same_name`."""
    if values.dtype.kind in "biuf" and y.dtype.kind in "biuf":
        with np.errstate(over="ignore"):  # y alone may have been rounded to float32.
            if ((values.astype(y.dtype) if y.dtype.kind == "f" else values) == y).all():
                return True
        if same_name or (y % 1).any() or len(np.unique(y)) > MAX_INTEGER_CLASSES:
            ranks, label_ranks = (np.unique(array, return_inverse=True)[1] for array in (values, y))
            return same_name and np.array_equal(ranks, label_ranks)
    if values.dtype.kind == "f" and (values % 1 > 0).any():  # Codes are integers.
        return False
    pairs: dict[str, Any] = {}
    for value, label in zip(map(str, values), y, strict=True):
        if pairs.setdefault(value, label) != label:
            return False
    # With few rows per class, a measurement can match by chance.
    return len(pairs) == len(set(pairs.values())) <= (len(y) / 2 if same_name else (len(y) - 4) / 3)


def _is_id_column(values: Array, name: str, y: Array, column_count: int) -> bool:
    """Return whether the integers `values` are named as an ID, or count the rows of a table sorted by y."""
    if _KEY_NAME_PATTERN.fullmatch(name):
        unique = np.unique(values[np.isfinite(values)])
        is_repeated_id = len(unique) > MAX_GROUP_COUNT and bool(ID_NAME_PATTERN.fullmatch(name))
        return not (unique % 1).any() and (len(unique) == len(values) or is_repeated_id)
    is_counter = np.unique(np.diff(values.astype(np.float64))).tolist() in ([1], [-1])
    if is_counter and name.casefold().rstrip(".") in ("number", "no", "nr", "obs", "#"):
        return True
    if (
        column_count == 1
        or not is_counter
        or (values.min() not in (0, 1, 1000, 1001) and values.min() < 2100)
    ):
        return False  # Other consecutive integers may be ages or years.
    is_grouped = 1 + (y[1:] != y[:-1]).sum() == len(set(y)) <= len(y) / 2
    return bool(is_grouped or (y.dtype != object and ((y[1:] >= y[:-1]).all() or (y[1:] <= y[:-1]).all())))


def _reject_sentinel(values: Array, source_name: str, name: str) -> None:
    """Raise InputError if an extreme such as -999 is far from all other values, or alone is negative."""
    for extreme in {float(np.fmin.reduce(values)), float(np.fmax.reduce(values))}.intersection(_SENTINELS):
        others = values[np.isfinite(values) & (values != extreme)].astype(np.float64)
        if others.size and (extreme < 0 <= others.min() or abs(others - extreme).min() > 2 * np.ptp(others)):
            raise InputError(
                f"{source_name}, row {(values == extreme).argmax() + 1:,}, column {quote_value(name)}: "
                f"{extreme:.10g} is far from the other values. Specify --na-values={extreme:.10g} if it "
                f"means missing, or --keep {quote_value(name)} if it is a value."
            )
