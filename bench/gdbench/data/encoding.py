"""Encode a typed DataFrame as numbers: every column is passed through, one-hot encoded or excluded."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from gdbench.data.dataset import Array
from gdbench.data.limits import MAX_CATEGORIES, require_memory
from gdbench.data.values import NA_VALUES, find_category_indices, quote_values
from gdbench.errors import InputError
from gdbench.formatting import format_count

_PIXEL_NAME_PATTERN = re.compile(r"(?i)pixel_?\d+|\d+x\d+")
_MAX_RARE_CATEGORIES = 10
"""A column with more categories is excluded unless they average two rows."""
_MISSING_CATEGORY = "(missing)"


@dataclass(frozen=True)
class EncodedTable:
    """A table's numeric columns as a matrix. They keep their compact dtypes until rows are indexed."""

    shape: tuple[int, int]
    dtype_groups: list[tuple[Array, Array]]
    """The column indices and the values of every dtype."""
    one_hot_indices: Array
    """(rows, text columns): the index of the feature that is 1, or -1 for a category unseen in training."""

    def __getitem__(self, rows: Array) -> Array:
        if len(self.dtype_groups) == 1:
            return self.dtype_groups[0][1][rows]
        block = np.empty((len(rows), self.shape[1]))
        for columns, values in self.dtype_groups:
            block[:, columns] = values[rows]
        return block


@dataclass(frozen=True)
class TableEncoder:
    """The numeric columns of a table, and the one-hot encoded categories of its text columns."""

    numeric_columns: list[str]
    categories: dict[str, list[str]]
    note: str

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, rows: Array, leaks: Mapping[str, str], keep: Collection[str], name: str
    ) -> Self:
        """Return an encoder with column types from all of `frame`, and categories from its `rows` only."""
        numeric_columns, categories, excluded = [], {}, defaultdict(list)
        for column, values in frame.items():
            column = str(column)
            if reason := leaks.get(column) or _get_exclusion_reason(values, column in keep):
                excluded[reason].append(column)
            elif values.dtype == "category":
                names = _get_category_names(values)
                categories[column] = sorted({names[code] for code in pd.unique(values.array.codes[rows])})
            else:
                numeric_columns.append(column)
        if unusable := [column for columns in excluded.values() for column in columns if column in keep]:
            raise InputError(
                f"{name}: cannot keep {quote_values(unusable)}: expected numbers, text or dates."
            )
        notes = [f"Excluded as {reason}: {quote_values(columns)}." for reason, columns in excluded.items()]
        if categories:
            features = format_count(sum(map(len, categories.values())), "feature")
            notes.insert(0, f"One-hot encoded as {features}: {quote_values(categories)}.")
        elif not numeric_columns:
            hint = ["To use such a column, specify --keep."] if notes else []
            raise InputError(" ".join([f"{name} has no features; expected at least one.", *notes, *hint]))
        return cls(numeric_columns, categories, " ".join(notes))

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.numeric_columns, *self.categories)

    @property
    def feature_names(self) -> tuple[str, ...]:
        one_hot = (f"{column}={value}" for column, values in self.categories.items() for value in values)
        return (*self.numeric_columns, *one_hot)

    def transform(self, frame: pd.DataFrame, name: str) -> EncodedTable:
        if missing_columns := [column for column in self.columns if column not in frame.columns]:
            raise InputError(f"{name} lacks columns of the training rows: {quote_values(missing_columns)}.")
        dtypes = frame.dtypes[self.numeric_columns]
        if invalid_columns := [column for column, dtype in dtypes.items() if dtype.kind not in "biuf"]:
            raise InputError(f"{name}: expected numbers in {quote_values(invalid_columns)}.")
        row_bytes = sum(dtype.itemsize for dtype in dtypes) + 4 * len(self.categories)
        require_memory(len(frame) * row_bytes, f"Encoding {name}")
        one_hot_indices = np.empty((len(frame), len(self.categories)), np.int32)
        offset = len(self.numeric_columns)
        for column_index, (column, categories) in enumerate(self.categories.items()):
            indices = np.array(find_category_indices(_get_category_names(frame[column]), categories))
            codes = frame[column].cat.codes.to_numpy()
            one_hot_indices[:, column_index] = np.where(indices < 0, -1, offset + indices)[codes]
            offset += len(categories)
        groups = [np.flatnonzero(dtypes == dtype) for dtype in dtypes.unique()]
        dtype_groups = [(group, frame[dtypes.index[group]].to_numpy()) for group in groups]
        return EncodedTable((len(frame), len(self.numeric_columns)), dtype_groups, one_hot_indices)

    def has_pixel_columns(self, table: EncodedTable) -> bool:
        """Return whether all columns have pixel names, and the values span the range of a byte."""
        if not all(map(_PIXEL_NAME_PATTERN.fullmatch, self.feature_names)):
            return False
        minimum = np.min([values.min() for _, values in table.dtype_groups])
        return bool(minimum >= 0 and 127 < np.max([values.max() for _, values in table.dtype_groups]) <= 255)


def _get_exclusion_reason(column: "pd.Series[Any]", keep: bool) -> str | None:
    if column.dtype == "category":
        valid_mask = ~column.cat.categories.isin(NA_VALUES)
        category_count, value_count = valid_mask.sum(), valid_mask[column.cat.codes.to_numpy()].sum()
        if not keep and category_count > min(MAX_CATEGORIES, max(_MAX_RARE_CATEGORIES, value_count / 2)):
            return "IDs or free text, having too many distinct values"
        return None if category_count else "empty"
    if column.dtype.kind in "M":
        return "dates"
    if column.dtype.kind not in "biuf":
        return "neither numbers nor text"
    return "empty" if column.dtype.kind == "f" and np.isnan(column.iloc[0]) and column.isna().all() else None


def _get_category_names(column: "pd.Series[Any]") -> list[str]:
    return [_MISSING_CATEGORY if value in NA_VALUES else value for value in column.cat.categories.tolist()]
