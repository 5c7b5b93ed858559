"""Find a spreadsheet's summary rows: those that are labeled as one, and equal a statistic of other rows."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gdbench.data.dataset import Array
from gdbench.data.inference.column_types import StringColumn
from gdbench.data.values import QUANTITY_PATTERN

_TOTAL = r"(?:.*\W)?(?:(?:sub)?total[se]?|sum|summe|somme|suma|gesamt)(?:\W.*)?|all|overall"
_STATISTICS: dict[str, Any] = {"average|avg|mean|mittelwert|moyenne": np.ma.mean, "median": np.ma.median}
_STATISTICS |= {"min|minimum": np.ma.min, "max|maximum": np.ma.max}
_LABEL_PATTERN = rf"(?i)^\s*(?:{_TOTAL}|{'|'.join(_STATISTICS)})\W*$"


def find_summary_rows(cells: pd.DataFrame) -> list[int]:
    """Return the indices of the summary rows among numeric and categorical `cells`."""
    rows_by_label = defaultdict[str, list[int]](list)
    for _, column in cells.items():
        if column.dtype == "category":
            labels = pa.array(column.cat.categories)
            for label in labels.filter(pc.match_substring_regex(labels, _LABEL_PATTERN)).to_pylist():
                rows_by_label[label] += np.flatnonzero(column == label).tolist()
    if any(
        pd.isna(cell) or cell == "" for cell in cells.iloc[-1]
    ):  # An empty cell labels a last row of sums.
        rows_by_label[""] = [len(cells) - 1]
    if not rows_by_label:
        return []
    bounds = np.unique([-1, *(row for rows in rows_by_label.values() for row in rows), len(cells)])
    columns: list[Any] = [
        column
        for _, column in cells.items()
        if any(QUANTITY_PATTERN.match(str(cell).strip()) for cell in column.iloc[bounds[1:-1]])
    ]
    columns = [StringColumn(c, "").parse_leniently() if c.dtype == "category" else c for c in columns]
    numbers = np.ma.masked_invalid(np.array(columns, np.float64).reshape(-1, len(cells)).T)
    data_rows = np.delete(numbers, bounds[1:-1], axis=0)

    def is_summary(row: int, label: str, is_unique: bool) -> bool:
        index = np.searchsorted(bounds, row)
        groups = [numbers[bounds[index - 1] + 1 : row], numbers[row + 1 : bounds[index + 1]], data_rows]
        return any(_matches_statistic(numbers[row], g, label, is_unique) for g in groups if len(g) > 1)

    # A repeated label is a category, unless all of its rows are summaries.
    summaries = [
        rows
        for label, rows in rows_by_label.items()
        if all(is_summary(r, label, len(rows) == 1) for r in rows)
    ]
    return [row for rows in summaries for row in rows]


def _matches_statistic(row: Array, group: Array, label: str, is_unique: bool) -> bool:
    """Return whether `row` has the statistic of `group` that `label` names, as far as it is rounded."""
    decimals = np.argmax([row.round(count) == row for count in range(7)] + [row == row], axis=0)
    tolerance = np.maximum(0.5 * 10.0**-decimals, 1e-4 * abs(row))
    for words, compute_statistic in _STATISTICS.items():
        if re.fullmatch(rf"(?i)\s*({words})\W*", label):
            is_match = np.ma.compressed(abs(compute_statistic(group, axis=0) - row) <= tolerance)
            return is_unique and len(is_match) > 0 and bool(is_match.all())
    is_sum = np.ma.masked_where((group != 0).sum(0) < 2, abs(group.sum(0) - row) <= tolerance)
    is_match = np.ma.compressed(
        is_sum | (abs(group.mean(0) - row) <= tolerance)
    )  # Totals may average a rate.
    return bool(is_sum.filled(False).any() and is_match.mean() > (0.5 if label else 0.99))
