"""Read Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from gdbench.config import DataSpec
from gdbench.data.inference.header import SAMPLE_ROW_COUNT, detect_header
from gdbench.data.inference.tables import RawTable
from gdbench.data.limits import require_memory
from gdbench.data.readers.files import translate_read_errors
from gdbench.data.values import DEFAULT_LABEL_NAMES, NA_VALUES, match_name, quote_value, quote_values
from gdbench.errors import InputError

Sheet = list[list[Any]]
_MIN_TABLE_ROWS = 6
"""A sheet with fewer rows is ignored if another sheet has this many."""


def read_table(path: Path, spec: DataSpec) -> RawTable:
    with translate_read_errors(path, CalamineError):
        require_memory(30 * path.stat().st_size, f"Reading {path.name}")
        with CalamineWorkbook.from_path(path) as book:
            title, rows = _select_sheet(book, path, spec)
            notes = (f"The table is on the sheet {quote_value(title)}.",) if len(book.sheet_names) > 1 else ()
    sample = [[_format_cell(cell) for cell in row] for row in rows[:SAMPLE_ROW_COUNT]]
    header = detect_header(sample, len(rows[0]), path.name, spec)
    columns = zip(*rows[header.data_start :], strict=True)
    cells = pd.DataFrame(dict(enumerate(map(_convert_column, columns))), copy=False)
    return RawTable(path.name, cells, header, notes)


def _select_sheet(book: CalamineWorkbook, path: Path, spec: DataSpec) -> tuple[str, Sheet]:
    """Return the title and rows of `spec.sheet`, or of the only sheet with a table, or with the label."""
    worksheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    titles = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    if spec.sheet is not None:
        if not (title := match_name(spec.sheet, [sheet.name for sheet in worksheets])):
            available = quote_values(titles, 30)
            raise InputError(f"{path.name} has no sheet {quote_value(spec.sheet)}, but {available}.")
        titles = [title]
    sheets = {title: rows for title in titles if (rows := _read_rows(book, title, path))}
    if not sheets:
        raise InputError(f"{path.name} has no cell with a value.")
    label_names = [spec.label] if isinstance(spec.label, str) else DEFAULT_LABEL_NAMES
    sheets = {title: rows for title, rows in sheets.items() if _contains_table(rows)} or sheets
    sheets = {title: rows for title, rows in sheets.items() if _has_label_column(rows, label_names)} or sheets
    if len(sheets) > 1:
        raise InputError(
            f"Cannot infer which sheet of {path.name} contains the table: {quote_values(sheets, 30)}. "
            "Specify it with --sheet, or save it as a separate file."
        )
    return sheets.popitem()


def _read_rows(book: CalamineWorkbook, title: str, path: Path) -> Sheet:
    """Return a sheet's non-blank rows. A vertically merged cell is repeated in all of its rows."""
    supports_merging = path.suffix.lower() != ".ods"
    if not supports_merging:  # calamine does not report the merged cells of this format.
        with zipfile.ZipFile(path) as archive:
            if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
                raise InputError(
                    f"{path.name} has vertically merged cells. Unmerge them, or save it as .xlsx."
                )
    sheet = book.get_sheet_by_name(title, load_merged_cells=supports_merging)
    require_memory(16 * sheet.height * sheet.width, f"Reading {path.name}")
    rows = sheet.to_python()
    row_offset, column_offset = sheet.start or (0, 0)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if supports_merging else []:
        top, bottom, left = top - row_offset, bottom - row_offset, left - column_offset
        if top >= 0 and 0 <= left < sheet.width:
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return [row for row in rows if any(map(_format_cell, row))]


def _contains_table(rows: Sheet) -> bool:
    multi_cell_rows = (row for row in rows if len(row) - row.count("") > 1)
    return len(list(islice(multi_cell_rows, _MIN_TABLE_ROWS))) == _MIN_TABLE_ROWS


def _has_label_column(rows: Sheet, label_names: Sequence[str]) -> bool:
    """Return whether the header row has a label name. A data dictionary lists it in a column instead."""
    width = max(len(row) - row.count("") for row in rows[:SAMPLE_ROW_COUNT])
    header = next(row for row in rows if len(row) - row.count("") >= max(width - 1, min(2, width)))
    return any(match_name(label, list(map(_format_cell, header))) for label in label_names)


def _convert_column(cells: tuple[Any, ...]) -> Any:
    if all(type(cell) in (float, int) or cell in NA_VALUES for cell in cells):
        return np.array([np.nan if isinstance(cell, str) else cell for cell in cells], np.float64)
    return pd.Categorical([_format_cell(cell) for cell in cells])


def _format_cell(cell: Any) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()
