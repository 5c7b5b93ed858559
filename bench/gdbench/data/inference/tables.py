"""Convert a table to features and labels: locate its data cells, find its label, and parse its columns."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

import gdkernels as gk
from gdbench.config import DataSpec
from gdbench.data.dataset import Array, ColumnFormat, RawDataset, RawSplit, Schema
from gdbench.data.inference.column_types import StringColumn, expand_list_columns, parse_columns
from gdbench.data.inference.header import Header
from gdbench.data.inference.labels import MAX_INTEGER_CLASSES
from gdbench.data.inference.totals import find_summary_rows
from gdbench.data.limits import MAX_CLASSES, validate_feature_count
from gdbench.data.values import (
    AMBIGUOUS_NA_VALUES,
    DEFAULT_LABEL_NAMES,
    NA_VALUES,
    find_column,
    group_spellings,
    is_number,
    is_text,
    match_name,
    quote_value,
    quote_values,
)
from gdbench.errors import InputError
from gdbench.formatting import format_count


@dataclass(frozen=True)
class RawTable:
    """A table as a reader returns it, before inference."""

    name: str
    cells: Any
    """A DataFrame, or an object that converts to one."""
    header: Header | None = None
    """The header of a text file or a sheet, whose `cells` are untyped and may include totals."""
    notes: tuple[str, ...] = ()
    label_is_last: bool = False
    """The format's convention is that the last column is the label, although the columns have names."""
    na_values: tuple[str, ...] = ()
    """The missing-value markers that the format declares."""


def infer_dataset(
    table: RawTable, spec: DataSpec, train: RawDataset | None = None, *, has_label: bool = True
) -> RawDataset:
    """Return the features and labels of `table`. A test table has the columns and formats of `train`.

    Indices in `spec` refer to the original table. Unless `has_label`, all columns are features.
    """
    name, notes = table.name, list(table.notes)
    cells = _extract_data(table.cells, table.header, name, notes) if table.header else table.cells
    frame = create_frame(cells, name)
    names = list(frame.columns)
    if train is None:
        keep = {names[find_column(column, names, name, "keep")] for column in spec.keep}
        dropped = {find_column(column, names, name, "drop") for column in spec.drop}
        frame = frame.iloc[:, [i for i in range(len(names)) if i not in dropped]] if dropped else frame
        label = _find_label_column(frame, names, table, spec) if has_label else None
        declared = [] if table.header else list(frame.select_dtypes("category").columns)
        schema = dict.fromkeys(declared, ColumnFormat(is_text=True))
        if label and label not in schema and _has_numeric_codes(frame[label], name, spec.loss, label in keep):
            schema[label] = ColumnFormat(is_text=True)
        frame = expand_list_columns(frame, name)
    else:
        keep, schema, label = set(train.kept_columns), train.schema, train.label_name if has_label else None
        if label:
            frame = frame.rename(columns={names[find_column(label, names, name, "be the label")]: label})
        frame = _select_columns(expand_list_columns(frame, name), schema)
    frame, formats, format_notes = parse_columns(frame, name, schema, keep, spec.na_values + table.na_values)
    if table.header:  # The columns without a format are the plain numbers that the reader parsed.
        formats |= {key: ColumnFormat(False, ".", "") for key in formats if formats[key] == ColumnFormat()}
    y = _pop_labels(frame, label, name, label in {*keep, *schema}, train) if label else np.empty(0)
    raw = RawDataset(RawSplit(name, frame, y), label_name=label, notes=(*notes, *format_notes))
    return replace(raw, schema=formats, kept_columns=frozenset(keep))


def create_frame(table: Any, name: str) -> pd.DataFrame:
    """Return `table` as a DataFrame with string column names and a RangeIndex, without copying columns."""
    frame = pd.DataFrame(table.to_pandas() if hasattr(table, "to_pandas") else table, copy=False)
    validate_feature_count(max(1, frame.shape[1] - 1), name, sparse=False)
    if not len(frame):
        raise InputError(f"{name} has no rows.")
    names = [str(label).strip() or f"Unnamed: {index}" for index, label in enumerate(frame.columns)]
    return frame.set_axis(names, axis=1).reset_index(drop=True)


def _select_columns(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    names = list(frame.columns)
    matches = {column: column if column in frame.columns else match_name(column, names) for column in schema}
    selected = {column: match for column, match in matches.items() if match is not None}
    return frame[list(selected.values())].set_axis(list(selected), axis=1)


def _extract_data(cells: pd.DataFrame, header: Header, name: str, notes: list[str]) -> pd.DataFrame:
    """Return the named data among the numeric or categorical `cells` below `header`, and extend `notes`."""
    names = header.names or [""] * cells.shape[1]
    filled_mask, header_mask = cells.notna().to_numpy(copy=True), np.full(len(cells), any(names))
    for index, dtype in enumerate(cells.dtypes):
        if dtype == "category":
            values, codes = dtype.categories.str.strip(), cells[index].cat.codes.to_numpy()
            filled_mask[:, index] &= (values != "")[codes]
            header_mask &= (values == names[index])[codes]
        elif names[index]:
            header_mask[:] = False
    if not filled_mask.any():
        raise InputError(f"{name} has a header, but no rows.")
    indices = _find_table_columns(filled_mask, names)
    outside_count = int(np.delete(filled_mask.any(0), indices).sum())
    cells, filled_mask = cells.iloc[:, indices], filled_mask[:, indices]

    keep_mask = filled_mask.any(1) & ~header_mask
    if (first_column := cells.iloc[:, 0]).dtype == "category" and len(indices) > 2:
        rows = np.flatnonzero(filled_mask[:, 0] & ~filled_mask[:, 1:].any(1))
        comments = [int(row) for row in rows if is_text(first_column.iloc[row].strip())]
        keep_mask[comments] &= first_column.iloc[comments].isin(first_column.drop(comments)).to_numpy()
    if len(rows := np.flatnonzero(keep_mask)):
        keep_mask[rows[find_summary_rows(cells if keep_mask.all() else cells[keep_mask])]] = False

    if header.names is None:
        notes.append("It has no header, so columns are numbered from 0.")
    for count, noun, content in (
        (header.data_start - (header.names is not None), "line", "text above the data"),
        (outside_count, "column", "cells outside the table"),
        (int((~keep_mask & filled_mask.any(1)).sum()), "row", "totals, comments or repeated headers"),
    ):
        notes += [f"Skipped {format_count(count, noun)} of {content}."] if count else []
    names = [names[index] for index in indices] if header.names else list(map(str, range(len(indices))))
    return (cells if keep_mask.all() else cells[keep_mask]).set_axis(names, axis=1)


def _find_table_columns(filled_mask: Array, names: list[str]) -> list[int]:
    """Return the table's column indices. Beyond an empty column, a block needs names or most rows."""
    counts = filled_mask.sum(0)
    used_columns = np.flatnonzero((counts > 0) | np.array([bool(name) for name in names]))
    blocks = np.split(used_columns, np.flatnonzero(np.diff(used_columns) > 1) + 1)
    blocks = [b for b in blocks if 2 * counts[b].max() > counts.max() or all(is_text(names[i]) for i in b)]
    if not any(names):  # An empty column keeps its index, since the test file may fill it.
        return list(range(blocks[0][0], blocks[-1][-1] + 1))
    return [int(index) for block in blocks for index in block]


def _find_label_column(frame: pd.DataFrame, names: list[str], table: RawTable, spec: DataSpec) -> str:
    """Return `spec.label` among the original `names`, or the column with a conventional name or position."""
    label = None if spec.label is None else names[find_column(spec.label, names, table.name, "be the label")]
    if not frame.shape[1] or (label is not None and label not in frame.columns):
        raise InputError(f"--drop leaves {table.name} without its label.")
    if label is not None:
        return label
    keys = [column.casefold() for column in frame.columns]
    candidates = [key for key in keys if key in DEFAULT_LABEL_NAMES and key != "y"]
    if len(candidates := candidates or ["y"] * keys.count("y")) == 1:
        index = keys.index(key := candidates[0])
        could_be_feature = key in ("y", "class") and 2 <= index < len(keys) - 2  # as a passenger's class
        if key == "y" and "x" in keys and len(keys) > 2:  # as a coordinate
            could_be_feature |= not _score_categorical(frame.iloc[:, index])
        if not could_be_feature:
            return str(frame.columns[index])
    if table.label_is_last or not any(map(is_text, names)):
        first_score = _score_categorical(frame.iloc[:, 0])
        if any(_score_categorical(frame.iloc[:, -i]) >= first_score for i in range(1, max(2, len(keys)))):
            return str(frame.columns[-1])
    message = f"Cannot infer the label column of {table.name}. Specify it with --label."
    raise InputError(f"{message} Its columns are {quote_values(frame.columns, 30)}.")


def _score_categorical(column: "pd.Series[Any]") -> int:
    """Return 2 for repeated text, 1 for a few repeated numbers, and otherwise 0."""
    values = column.dropna().astype(str).unique()
    if not 1 < len(values) <= len(column) / 2:
        return 0
    return 2 if any(map(is_text, values)) else int(len(values) <= MAX_INTEGER_CLASSES)


def _has_numeric_codes(column: Any, name: str, loss: str | None, keep: bool) -> bool:
    """Return whether the labels are classes such as 250.1 and 250.10, which are equal as numbers."""
    if column.ndim > 1 or column.dtype.kind != "O" or (loss and not gk.LOSSES[loss].is_classification):
        return False
    if column.nunique() > MAX_CLASSES:
        return False
    numbers = pd.Series(StringColumn(column, name).parse_leniently(), column.astype(str).str.strip())
    numbers = numbers.groupby(level=0).agg(["first", "size"]).query("size > 2")["first"]
    codes = numbers[numbers.duplicated(keep=False) & (numbers % 1 > 0)].sort_values().index
    if len(codes) and not loss and not keep:
        raise InputError(
            f"{name}: the label {quote_value(column.name)} has both {quote_values(codes[:2])}. "
            "Specify --loss softmax if they are distinct classes, or --loss squared if they are one number."
        )
    return len(codes) > 0


def _pop_labels(frame: pd.DataFrame, label: str, name: str, keep: bool, train: RawDataset | None) -> Array:
    """Remove the column `label`, and return it as `RawSplit.y`. With `keep`, every text is a class."""
    column = frame.pop(label) if label in frame.columns else None  # A list was expanded into several columns.
    if column is None or (column.dtype.kind not in "biuf" and column.dtype != "category"):
        raise InputError(f"{name}: the label {quote_value(label)} contains dates, bytes or lists.")
    if column.dtype.kind in "iuf":
        return column.to_numpy(copy=True)
    codes, unique = pd.factorize(column)
    counts = dict(zip(map(str, unique), np.bincount(codes).tolist(), strict=True))
    na_classes = counts.keys() & AMBIGUOUS_NA_VALUES
    if train is not None:
        na_classes = na_classes.intersection(train.train.y)
    elif not keep and not all(re.fullmatch("[A-Z]{2}|[?]?", value) for value in counts):  # as NA beside EU
        _reject_ambiguous_classes(counts, name, quote_value(label))
        na_classes = set()
    labels = [None if value in NA_VALUES and value not in na_classes else value for value in counts]
    return np.array(labels, object)[codes]


def _reject_ambiguous_classes(counts: dict[str, int], name: str, label: str) -> None:
    """Raise InputError for a value that could be a class, but also a missing label or a typo."""
    classes = {value: count for value, count in counts.items() if value not in NA_VALUES}
    row_count, labeled_count = sum(counts.values()), sum(classes.values())
    words = [value for value in classes if not is_number(value)]
    suspects = words if sum(map(counts.__getitem__, words)) <= labeled_count / 20 else []  # among numbers
    min_class_size = max(row_count / 10, labeled_count / max(1, len(classes)) / 2)
    suspects += [value for value in AMBIGUOUS_NA_VALUES if classes and counts.get(value, 0) > min_class_size]
    if suspects:
        value = quote_value(suspects[0])
        raise InputError(
            f"{name}: the label {label} is {value} in {counts[suspects[0]]:,} of {row_count:,} rows. "
            f"Specify --keep {label} if that is a class, or --na-values {value} if those labels are missing."
        )
    if groups := group_spellings(value for value in classes if len(value) > 2):
        advice = f"Use one spelling, or specify --keep {label} if they are distinct classes."
        raise InputError(f"{name}: the label {label} has {quote_values(groups[0])}. {advice}")
