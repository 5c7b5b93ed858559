"""Read CSV, TSV and other delimited text: detect the delimiter, and parse the rows with Arrow."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from gdbench.config import DataSpec
from gdbench.data.dataset import Schema
from gdbench.data.inference.header import SAMPLE_ROW_COUNT, Row, detect_header, is_comment
from gdbench.data.inference.tables import RawTable
from gdbench.data.limits import require_memory, validate_feature_count
from gdbench.data.readers.files import read_utf8, translate_read_errors
from gdbench.data.values import DEFAULT_LABEL_NAMES, NA_VALUES, is_number, is_text, quote_value
from gdbench.errors import InputError
from gdbench.formatting import format_count

DELIMITERS = ("\t", ";", "|", ",")
"""In order of preference: commas also occur inside numbers."""
SPACE = " "
"""The delimiter for any run of spaces and tabs. These also occur inside values, so it is tried last."""
WIDE_SAMPLE_ROW_COUNT, WIDE_SAMPLE_CELL_COUNT = 12, 10_000
BLOCK_BYTES = 1 << 21
"""The block size with which Arrow parses wide tables fastest."""
_MAX_FIELD_SIZE = 2**31 - 1
_TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())
_PLAIN_NUMBER_PATTERN = re.compile(r"[-+.0-9eE]*[0-9]\.?|[-+]?[Ii]nf")
_COMMA_NUMBER = r"^\D{0,4}[\d. ]*\d,\d+\D{0,4}$"
"""Beside such a value, the meaning of 3.750 depends on the other columns, so that Arrow must not parse it."""
_DATETIME_PATTERN = re.compile(rb"(\d+[-/]\d+[-/]\d+) (\d\d?:\d\d)")


@dataclass(frozen=True)
class _RowSample:
    """A file's first non-blank rows, split at one delimiter."""

    delimiter: str
    rows: list[Row]
    end_lines: list[int]
    """The number of the last line of every row."""

    @cached_property
    def table_rows(self) -> list[Row]:
        """The rows with the most frequent cell count above one."""
        rows = [row for row in self.rows if len(row) > 1 and not is_comment(row[0])]
        widths = Counter(map(len, rows))
        width = max(widths, key=lambda width: widths[width], default=0)
        return [row for row in rows if len(row) == width]

    @property
    def score(self) -> int:
        """The number of table rows. A header that the delimiter splits counts, whatever its width."""
        return len(self.table_rows) + (len(self.rows) - len(self.table_rows) == 1 and len(self.rows[0]) > 1)


def read_table(path: Path, spec: DataSpec, schema: Schema | None = None) -> RawTable:
    """Return the cells of a file. A test file needs the `schema` of the training file."""
    name, text = path.name, read_utf8(path, spec.encoding)
    delimiter = _detect_delimiter(text, name)
    if delimiter != "," and re.match(rb"[^\r\n]*,[\r\n]", text):  # A spreadsheet padded the lines.
        text = re.sub(rb"(?m),+(?=\r|$)", b"", text)
    if delimiter == SPACE:
        text = _collapse_whitespace(text)
    sample = _sample_rows(_iter_lines(text), delimiter)
    if not sample.table_rows:
        raise InputError(f"{name} is not a table: its lines have only one cell.")
    width = len(sample.table_rows[0])
    validate_feature_count(width - 1, name, sparse=False)
    _pad_short_header(sample.rows, sample.table_rows)
    header = detect_header(sample.rows, width, name, spec)
    if not (data_rows := [row for row in sample.rows[header.data_start :] if len(row) == width]):
        raise InputError(f"{name} has a header, but no rows with as many fields.")
    skipped_lines = sample.end_lines[header.data_start - 1] if header.data_start else 0
    types = _infer_arrow_types(data_rows, header.names or list(map(str, range(width))), spec, schema or {})
    with translate_read_errors(path, pa.ArrowException):
        cells = _parse_cells(text, delimiter, skipped_lines, data_rows, types, name).to_pandas()
    cells.columns = range(width)
    if not text.endswith((b"\n", b"\r")) and cells[width - 1].dtype == "category":
        _reject_truncated_value(cells[width - 1], name)
    # R quotes all strings, so that its unquoted NA is a missing value and never a class.
    strings = set(filter(is_text, set().union(*data_rows))) - {"TRUE", "FALSE"}
    prefix = text[: 1 << 20].decode(errors="ignore").replace('""', '"')
    is_from_r = strings and all(f'"{cell}' in prefix for cell in strings) and b'"NA"' not in text
    return RawTable(name, cells, header, na_values=("NA",) if is_from_r else ())


def _iter_lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")


def _create_csv_reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    csv.field_size_limit(_MAX_FIELD_SIZE)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _detect_delimiter(text: bytes, name: str) -> str:
    """Return the delimiter with which the most rows have the same cell count."""
    prefix = text[: 1 << 20]
    samples = [_sample_rows(_iter_lines(text), char) for char in DELIMITERS if char.encode() in prefix]
    best = max(samples, key=lambda sample: sample.score, default=_RowSample(",", [], []))
    is_majority = 2 * len(best.table_rows) > sum(not is_comment(row[0]) for row in best.rows)
    cells = [cell for row in best.table_rows[-5:] for cell in row]
    splits_quotes = any(cell.count('"') % 2 for cell in cells)
    if is_majority and not splits_quotes and not any(map(_has_multiple_numbers, cells)):
        return best.delimiter
    spaced_rows = _sample_rows((SPACE.join(line.split()) for line in _iter_lines(text)), SPACE).table_rows
    if not spaced_rows and not best.table_rows:
        raise InputError(f"{name} is not a table: no comma, semicolon, tab, | or space delimits its columns.")
    cells = [cell for row in spaced_rows[-5:] for cell in row]
    is_split = all(is_number(cell) or SPACE in cell or not set(cell) & set(DELIMITERS) for cell in cells)
    if not best.table_rows or (is_split and len(spaced_rows) >= len(best.table_rows)):
        return SPACE
    return best.delimiter


def _sample_rows(lines: Iterable[str], delimiter: str) -> _RowSample:
    """Return enough rows for detection, regardless of how many comments and blank lines precede them."""
    sample, reader = _RowSample(delimiter, [], []), _create_csv_reader(lines, delimiter)
    row_count = size = 0
    for row in reader:
        if not any(cells := [cell.strip() for cell in row]):
            continue
        if delimiter == SPACE and cells[0] == "#":
            cells[:2] = ["# " + "".join(cells[1:2])]
        sample.rows.append(cells)
        sample.end_lines.append(reader.line_num)
        if not is_comment(cells[0]):
            row_count, size = row_count + 1, size + len(cells) + sum(map(len, row)) // 100
        if row_count >= (SAMPLE_ROW_COUNT if size < WIDE_SAMPLE_CELL_COUNT else WIDE_SAMPLE_ROW_COUNT):
            break
    return sample


def _has_multiple_numbers(cell: str) -> bool:
    """Return whether `cell` is like the "5 2" that results from splitting "1,5 2,5" at its commas."""
    return SPACE in cell and not is_number(cell) and sum(map(is_number, cell.split())) > 1


def _collapse_whitespace(text: bytes) -> bytes:
    """Return `text` with single spaces between cells, and with a date and its time joined as one cell."""
    if _DATETIME_PATTERN.search(text, 0, 1 << 16):
        text = _DATETIME_PATTERN.sub(rb"\1T\2", text)
    if _has_single_spaces(text):
        return text
    line_end = b"\n" if text[-1:].isspace() else b""
    return b"\n".join([b" ".join(line.split()) for line in text.splitlines()]) + line_end


def _has_single_spaces(text: bytes) -> bool:
    """Return whether `text` has no redundant space or tab, like the output of `np.savetxt`."""
    is_space = np.frombuffer(text, np.uint8) <= ord(" ")
    return not (is_space[0] or text.endswith(b" ") or b"\t" in text or (is_space[1:] & is_space[:-1]).any())


def _pad_short_header(rows: list[Row], table_rows: list[Row]) -> None:
    """Pad a header that lacks cells: above R's or pandas' row names, or above trailing delimiters."""
    index = rows.index(table_rows[0]) - 1
    missing_count = len(table_rows[0]) - len(rows[index])
    if index < 0 or missing_count < 1 or not all(map(is_text, rows[index])):
        return
    if is_comment(rows[index][0]) or not any(map(is_number, table_rows[0])):
        return
    if not any(any(row[-missing_count:]) for row in table_rows):
        rows[index] += [""] * missing_count
    elif missing_count == 1 and len(rows[index]) > 1:
        first_cells = [row[0] for row in table_rows]
        if all(map(is_text, first_cells)) or len(set(filter(str.isdecimal, first_cells))) == len(first_cells):
            rows[index].insert(0, "")


def _reject_truncated_value(column: Any, name: str) -> None:
    last, others = column.iloc[-1], column.iloc[:-1].unique()
    is_new_class = len(others) <= len(column) / 5 and is_text(last) and last not in others
    if is_new_class and any(value.startswith(last) for value in others):
        cause = f"its last value, {quote_value(last)}, is a prefix of other values"
        raise InputError(f"{name} seems truncated: {cause}. If it is complete, end it with a newline.")


def _parse_cells(
    text: bytes, delimiter: str, skipped_lines: int, sample: list[Row], types: list[Any], name: str
) -> Any:
    """Return an Arrow table, parsed directly into `types` if possible, or else validated row by row."""
    offset = sum(len(line.encode()) for line in islice(_iter_lines(text), skipped_lines))
    width, row_bytes = len(types), sum(len(cell) + 1 for row in sample for cell in row) / len(sample)
    cell_count, text_types = len(text) / row_bytes * width, [_TEXT_TYPE] * width
    attempts = [types, text_types] if types != text_types else [types]
    cells = set().union(*sample)
    if _TEXT_TYPE not in types and all(c.isdecimal() and len(c) < 4 and int(c) < 256 for c in cells):
        attempts.insert(0, [pa.uint8()] * width)  # pixels
    has_quotes, block_bytes = b'"' in text, int(max(BLOCK_BYTES, 64 * row_bytes))
    buffer = pa.py_buffer(text)[offset:]
    has_unclosed_quote = has_quotes and text.count(b'"') % 2  # Arrow would accept it.
    for attempt in [] if has_unclosed_quote else attempts:
        require_memory(len(text) + cell_count * (2 if attempt[0] == pa.uint8() else 16), f"Reading {name}")
        with contextlib.suppress(pa.ArrowInvalid):
            table = _parse_with_arrow(buffer, delimiter, attempt, block_bytes, has_quotes)
            if has_quotes and _contains_text(table, "[\r\n]"):  # An unclosed quote may span several rows.
                break
            if attempt == text_types:
                return _cast_columns(table, types)
            if not _contains_text(table, _COMMA_NUMBER):
                return table
    require_memory(4 * len(text) + 20 * cell_count, f"Reading {name}")
    text = _validate_rows(text[offset:], delimiter, width, skipped_lines, name)
    table = _parse_with_arrow(pa.py_buffer(text), delimiter, text_types, min(len(text) + 1, 1 << 30), True)
    return _cast_columns(table, types)


def _infer_arrow_types(sample: list[Row], names: Row, spec: DataSpec, schema: Schema) -> list[Any]:
    """Return float64 for columns of plain numbers, unless `schema` or class codes need their spelling."""
    text_names = {name.casefold() for name, f in schema.items() if f.is_text or f.decimal == "," or f.unit}
    label_names = {*DEFAULT_LABEL_NAMES, str(-1 if spec.label is None else spec.label).casefold()}
    types = []
    for index, cells in enumerate(zip(*sample, strict=True)):
        name, values = names[index].casefold(), set(cells).difference(NA_VALUES)
        could_be_label = bool(label_names & {name, str(index), str(index - len(names))})
        has_codes = could_be_label and len(values) < len(cells) and any("." in value for value in values)
        is_plain = values and all(map(_PLAIN_NUMBER_PATTERN.fullmatch, values))
        types.append(pa.float64() if is_plain and not has_codes and name not in text_names else _TEXT_TYPE)
    return types


def _parse_with_arrow(buffer: Any, delimiter: str, types: list[Any], block_bytes: int, quoted: bool) -> Any:
    names = [str(index) for index in range(len(types))]
    null_values = () if types[0] == pa.uint8() else NA_VALUES  # Parsing is faster without null values.
    return arrow_csv.read_csv(
        buffer,
        arrow_csv.ReadOptions(column_names=names, block_size=block_bytes),
        arrow_csv.ParseOptions(delimiter=delimiter, quote_char=quoted and '"', newlines_in_values=quoted),
        arrow_csv.ConvertOptions(
            column_types=dict(zip(names, types, strict=True)), null_values=null_values, check_utf8=False
        ),
    )


def _contains_text(table: Any, pattern: str) -> bool:
    chunks = (chunk for column in table.columns if column.type == _TEXT_TYPE for chunk in column.chunks)
    return any(pc.any(pc.match_substring_regex(chunk.dictionary, pattern)).as_py() for chunk in chunks)


def _cast_columns(table: Any, types: list[Any]) -> Any:
    """Return the text columns cast to `types`. One that fails stays text, for `parse_columns`."""
    if _contains_text(table, _COMMA_NUMBER):
        return table
    columns = table.columns
    for index, arrow_type in enumerate(types):
        if arrow_type != _TEXT_TYPE:
            with contextlib.suppress(pa.ArrowInvalid):
                text = columns[index].cast(pa.string())
                columns[index] = pc.if_else(pc.is_in(text, pa.array(NA_VALUES)), None, text).cast(arrow_type)
    return pa.table(columns, table.column_names)


def _validate_rows(text: bytes, delimiter: str, width: int, skipped_lines: int, name: str) -> bytes:
    """Return `text` without blank rows and comments. Raise InputError with the line of a malformed row."""
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter)
    reader = _create_csv_reader(_iter_lines(text), delimiter, strict=True)
    line_number = skipped_lines + 1
    try:
        for row in reader:
            if len(row) > width and delimiter == "\t" and len(cells := list(filter(None, row))) == width:
                row = cells  # Tabs that align columns may be doubled.
            if len(row) == width:
                writer.writerow(row)
            elif "".join(row).strip() and not is_comment(row[0] + SPACE):
                raise InputError(
                    f"{name}, line {line_number:,}: found {format_count(len(row), 'field')}, but other rows "
                    f"have {width:,}. The file may be truncated, or a value may lack its quotes."
                )
            line_number = skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line_number:,}: a quote is unbalanced ({error}).") from None
    return output.getvalue().encode()
