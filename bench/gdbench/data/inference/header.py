"""Detect the header and the first data row in the leading rows of a text file or a sheet.

Library sniffers mistake a ragged row for the start of the table and drop the rows above it, or fail at a
title. This module never skips a row that resembles data, and raises InputError if the header is ambiguous.
"""

from dataclasses import dataclass
from itertools import takewhile
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from gdbench.config import DataSpec
from gdbench.data.dataset import Array
from gdbench.data.values import DEFAULT_LABEL_NAMES, is_number, is_text, quote_values
from gdbench.errors import InputError

SAMPLE_ROW_COUNT = 60
Row = list[str]


@dataclass(frozen=True)
class Header:
    names: Row | None
    data_start: int
    """The number of rows above the data: column names, titles, units and so on."""


def is_comment(text: str) -> bool:
    return text.startswith(("# ", "##"))


def detect_header(rows: list[Row], column_count: int, name: str, spec: DataSpec) -> Header:
    """Return the header of the stripped, non-blank `rows`. The table's rows have `column_count` cells."""
    indices = [index for index, row in enumerate(rows) if len(row) == column_count]
    uncommented = [index for index in indices if not is_comment(rows[index][0])] or indices
    body = [rows[index] for index in uncommented[len(uncommented) // 2 :]]
    columns = [set(cells).difference(spec.na_values) for cells in zip(*body, strict=True)]
    numeric = [i for i, c in enumerate(columns) if sum(map(is_number, c)) >= max(1, sum(map(is_text, c)))]
    cell_count = median(sum(map(bool, row)) for row in body)
    label_names = {*DEFAULT_LABEL_NAMES, str(spec.label or "y").casefold()}

    def has_names(index: int) -> bool:
        cells = [rows[index][column] for column in numeric if rows[index][column] not in spec.na_values]
        return sum(map(is_text, cells)) > sum(map(is_number, cells))

    def get_filled_fraction(index: int) -> float:
        return sum(map(bool, rows[index])) / cell_count

    def get_rows_below(index: int) -> list[Row]:  # Concatenated files repeat their header.
        return [rows[i] for i in indices if i > index and rows[i] != rows[index]]

    def has_numeric_names(index: int) -> bool:
        return _has_numeric_names([rows[index], *get_rows_below(index)], numeric)

    def find_unique_text(index: int) -> Row:
        below, cells = get_rows_below(index), enumerate(rows[index])
        return [cell for i, cell in cells if is_text(cell) and all(cell != row[i] for row in below)]

    def score_header(
        index: int,
    ) -> tuple[bool, int, bool, int]:  # `np.savetxt` writes its header as a comment.
        row, commented = rows[index], is_comment(rows[index][0])
        has_label = not label_names.isdisjoint(map(str.casefold, row))
        return not commented, len(set(row) - {""}), has_label, index if commented else -index

    candidates = list(
        filter(has_names, takewhile(lambda i: has_names(i) or get_filled_fraction(i) < 1, indices))
    )
    index = candidates[-1] + 1 if candidates and not all(rows[candidates[-1]][1:]) else -1
    if spec.header is not False and index in indices and has_numeric_names(index):
        return _create_header(rows[index], index + 1)  # such as years, below the names of their groups
    if spec.header is not False and any(get_filled_fraction(index) > 0.5 for index in candidates):
        index = max(candidates, key=score_header)
        start = index + 1
        while start in candidates and len(find_unique_text(start)) == sum(map(is_text, rows[start])):
            start += 1  # a row of units
        fallbacks = [rows[i] for i in candidates if i < start and not is_comment(rows[i][0])]
        names = [next(filter(None, cells), "") for cells in zip(rows[index], *fallbacks, strict=True)]
        return _create_header(names, start)

    # Spreadsheets pad titles with empty cells.
    index = next((i for i in uncommented if get_filled_fraction(i) > 0.5 or rows[i][-1]), indices[0])
    has_header, cells, unique_text = spec.header, list(filter(None, rows[index])), find_unique_text(index)
    if has_header is None:
        has_header = (
            not label_names.isdisjoint(map(str.casefold, unique_text))
            or (2 * len(unique_text) > len(cells) and all(map(is_text, cells)))
            or (len(cells) > 2 and cells == list(map(str, range(len(cells)))))  # pandas' default names
        )
        if is_numeric := not has_header and has_numeric_names(index):
            has_header = bool(unique_text) or (
                spec.label in cells and spec.label not in map(str, range(column_count))
            )
        if not has_header and (is_numeric or any(rows[index][column] in unique_text for column in numeric)):
            raise InputError(
                f"Cannot infer whether the first row of {name} is a header. It contains "
                f"{quote_values(rows[index])}. Specify --header or --no-header."
            )
    if has_header:
        return _create_header(rows[index], index + 1)
    return Header(None, next((i for i in range(index) if not _is_title(rows[i], column_count)), index))


def _create_header(names: Row, data_start: int) -> Header:
    return Header([names[0].removeprefix("# "), *names[1:]], data_start)


def _has_numeric_names(rows: list[Row], columns: list[int]) -> bool:
    """Return whether the first of `rows` could name the numeric `columns`, as years or wavelengths do."""
    columns = [column for column in columns if is_number(rows[0][column])]
    if len(rows) < 4 or len(columns) < 2:
        return False
    cells = [row[column].replace(",", ".") for row in rows for column in columns]
    numbers: Array = (
        pd.to_numeric(np.array(cells, object), errors="coerce").reshape(len(rows), -1).astype(float)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        first, body, steps = numbers[0], numbers[1:], np.diff(numbers).round(6)
        low, high = np.fmin.reduce(body), np.fmax.reduce(body)
        is_outlier = (high > low) & (np.abs(first - (low + high) / 2) > 3 * (high - low))
        is_lone_integer = (first % 1 == 0) & ((body % 1 > 0).mean(0) > 0.75)
        is_sequence: Any = (steps == steps[:, :1]).all(1) & (len(columns) > 3) | (len(columns) >= 8)
    is_monotonic: Any = (steps > 0).all(1) | (steps < 0).all(1)
    is_sequence &= is_monotonic
    is_atypical = is_outlier.mean() > 0.5 or (is_lone_integer.all() and len(columns) > 2)
    return bool((is_monotonic[0] and is_atypical) or (is_sequence[0] and not is_sequence[1:].any()))


def _is_title(row: Row, column_count: int) -> bool:
    """Return whether a row above a headerless table is certainly neither data nor column names."""
    cells = [cell for cell in row if cell]
    has_title_shape = 2 * len(cells) <= column_count or abs(len(row) - column_count) > 1
    return cells[0].startswith("#") or (has_title_shape and not any(map(is_number, cells)))
