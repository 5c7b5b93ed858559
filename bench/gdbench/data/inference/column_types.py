"""Parse a table's columns: each becomes NumPy numbers, categorical text, dates or unusable objects."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gdbench.data.dataset import Array, ColumnFormat, Schema
from gdbench.data.limits import MAX_CATEGORIES, require_memory
from gdbench.data.values import (
    CURRENCY,
    DATE_PATTERN,
    ID_NAME_PATTERN,
    NA_VALUES,
    NUMBER_PATTERNS,
    NUMERIC_NA_VALUES,
    QUANTITY_PATTERN,
    group_spellings,
    quote_value,
    quote_values,
)
from gdbench.errors import InputError

MAX_GRADE_COUNT = 12
"""Up to this many repeated integers beside words are categories, as in 0, 1, 2, 3+."""
MAX_MARKER_COUNT = 20
"""Integers beside more distinct words than this are identifiers, such as ticket numbers."""
MAX_TYPO_RATIO = 0.2
"""A spelling is a typo if it is at most this frequent, relative to the most frequent one."""
_SAMPLE_VALUE_COUNT = 50
_CODE_PATTERN = re.compile(r"[A-Za-z]?[0-9.]+[A-Fa-f]?")
_MEASUREMENT_PATTERN = re.compile(r"(?!.*[][])(\W*\d[\d,]*(\.\d+)? ?[^\d\s]{0,8}|\D{0,8}\d+[.,]\d+\D{0,12})")
"""Matches one number with any short prefix or suffix, but not an interval such as (0,10]."""
_DATE_TYPES = ("date", "datetime", "datetime64", "time", "period")


class StringColumn:
    """A dictionary-encoded column: row i has `values[codes[i]]`. Masks have one entry per value."""

    def __init__(self, column: "pd.Series[Any]", source_name: str, na_values: Collection[str] = ()) -> None:
        self.name, self.source_name = str(column.name), source_name
        cells: Any = (column if column.dtype == "category" else column.astype("string")).array
        codes, unique = pd.factorize(cells, use_na_sentinel=False)
        text = pc.utf8_trim_whitespace(
            pc.utf8_normalize(pa.array(unique.astype("string")).fill_null(""), "NFKC")
        )
        text = pc.replace_substring_regex(text, '^"(.*)"$', r"\1")
        text = pc.if_else(pc.is_in(text, pa.array(na_values, text.type)), "", text).dictionary_encode()
        self.values: pd.Index[str] = pd.Index(text.dictionary, dtype="str")
        self.codes: Array = np.asarray(text.indices)[codes]
        self.counts = np.bincount(self.codes)

    @cached_property
    def parts(self) -> pd.DataFrame:
        """The groups of QUANTITY_PATTERN for every value. They are empty if it does not match."""
        groups = pc.extract_regex(pa.array(self.values), QUANTITY_PATTERN.pattern)
        parts: pd.DataFrame = pa.table({"": groups}).flatten().to_pandas().fillna("")
        return parts.rename(columns=lambda name: name.removeprefix("."))

    @cached_property
    def missing_mask(self) -> Array:
        return self.values.str.lower().isin(NUMERIC_NA_VALUES)

    @cached_property
    def decimal_masks(self) -> dict[str, Array]:
        """Which values are numbers of any unit, by decimal separator."""
        matches = self.parts["number"].str.fullmatch
        return {decimal: matches(pattern).to_numpy(bool) for decimal, pattern in NUMBER_PATTERNS.items()}

    @cached_property
    def decimal(self) -> str | None:
        """The decimal separator with which more rows are numbers, or None in a tie."""
        point, comma = (self.counts[self.decimal_masks[decimal]].sum() for decimal in ".,")
        return None if point == comma else "." if point > comma else ","

    @cached_property
    def unit(self) -> str:
        """The currency if there is one, or else the most frequent unit. A bare number has the unit ""."""
        units = (self.parts["prefix"] + self.parts["suffix"])[self.parts["number"] != ""].value_counts().index
        return str(max(units, key=lambda unit: bool(re.fullmatch(CURRENCY, unit)), default=""))

    def find_numbers(self, unit: str) -> Array:
        """Return a mask of the numbers in `unit`. A currency may be omitted, and so may the unit of 0."""
        allowed_units = [unit, ""] if re.fullmatch(CURRENCY, unit) else [unit]
        has_unit = (self.parts["prefix"] + self.parts["suffix"]).isin(allowed_units) | (self.values == "0")
        return (has_unit & (self.parts["number"] != "")).to_numpy(bool)

    def is_numeric(self, keep: bool) -> bool:
        """Return whether the column holds measurements. `keep` makes a column with other values text."""
        sample = [v for v in self.values[:_SAMPLE_VALUE_COUNT].tolist() if v.lower() not in NUMERIC_NA_VALUES]
        if sample and not any(QUANTITY_PATTERN.match(v) or _MEASUREMENT_PATTERN.fullmatch(v) for v in sample):
            return False
        word_mask = ~self.find_numbers(self.unit) & ~self.missing_mask
        if not word_mask.any() or keep or ID_NAME_PATTERN.fullmatch(self.name):
            return not word_mask.any()
        if {"%", ""} <= set(self.parts["suffix"][self.parts["number"] != ""]):
            return True
        numbers = list(filter(_MEASUREMENT_PATTERN.fullmatch, self.values))
        word_count = (~self.missing_mask).sum() - len(numbers)
        if len(numbers) <= word_count or all(map(_CODE_PATTERN.fullmatch, self.values[word_mask])):
            return False
        has_fractions = sum("." in number or "," in number for number in numbers) > MAX_GRADE_COUNT / 3
        are_grades = len(numbers) <= min(MAX_GRADE_COUNT, len(self.codes) / 2)
        return has_fractions or bool(word_count <= MAX_MARKER_COUNT and not are_grades)

    def has_dates(self) -> bool:
        sample = [value for value in self.values[:_SAMPLE_VALUE_COUNT].tolist() if value not in NA_VALUES]
        return bool(sample) and all(map(DATE_PATTERN.fullmatch, sample))

    def parse_leniently(self, decimal: str | None = None) -> Array:
        """Return the rows as float64, without their units, and with NaN for any that is not a number."""
        decimal = decimal or self.decimal or "."
        text = self.parts["number"].where(self.decimal_masks[decimal], "nan")
        text = text.str.replace(f"[^0-9A-Za-z+{decimal}-]", "", regex=True).str.replace(",", ".")
        is_negative = (self.parts["sign"] + self.parts["inner_sign"]).str.contains("[-−(]")
        numbers: Array = np.where(is_negative, -1, 1) * np.asarray(pa.array(text).cast(pa.float64()))
        return numbers[self.codes]

    def parse_numbers(self, decimal: str | None, unit: str) -> Array:
        """Return the rows as float64. Raise InputError for a value that is not a number in that format."""
        expected = f"a number in {quote_value(unit)}" if unit else "a plain number"
        advice = "list it in --na-values if it means missing, or treat the column as categories with --keep"
        self.reject(~self.find_numbers(unit), f"is not {expected}, unlike other values. Correct it, {advice}")
        if decimal is None:
            cause = "could have a decimal comma or a thousands separator. Write it without the comma"
            self.reject(self.values.str.contains(","), cause)
        self.reject(~self.decimal_masks[decimal or "."], "has another decimal separator than other values")
        return self.parse_leniently(decimal or ".")

    def create_categorical(self, merge_typos: bool) -> tuple[Any, dict[str, str]]:
        """Return a Categorical and the corrected typos. Markers such as NA remain: they can be classes."""
        corrections: dict[str, str] = {}
        if merge_typos and len(self.values) <= MAX_CATEGORIES:
            counts = dict(zip(self.values.tolist(), self.counts.tolist(), strict=True))
            for group in group_spellings(value for value in counts if value not in NA_VALUES):
                canonical = max(group, key=counts.__getitem__)
                typos = [value for value in group if counts[value] <= MAX_TYPO_RATIO * counts[canonical]]
                corrections |= dict.fromkeys(typos, canonical)
        values = self.values.map(lambda value: corrections.get(value, value)) if corrections else self.values
        codes, categories = pd.factorize(values)
        return pd.Categorical.from_codes(codes[self.codes], categories, validate=False), corrections

    def reject(self, invalid_mask: Array, cause: str) -> None:
        """Raise InputError for the first row whose value is in `invalid_mask` and is not missing."""
        if (invalid_mask := invalid_mask & ~self.missing_mask).any():
            row = int(invalid_mask[self.codes].argmax())
            location = f"{self.source_name}, row {row + 1:,}, column {quote_value(self.name)}"
            value = quote_value(self.values[self.codes[row]])
            raise InputError(f"{location}: {value} {cause}; or exclude the column with --drop.")


def parse_columns(
    frame: pd.DataFrame, name: str, schema: Schema, keep: Collection[str], na_values: Collection[str]
) -> tuple[pd.DataFrame, Schema, list[str]]:
    """Return `frame` parsed, the format of every column, and notes. Formats not in `schema` are inferred."""
    if duplicates := [column for column, count in Counter(frame.columns).items() if count > 1]:
        raise InputError(f"{name} has more than one column named {quote_values(duplicates)}.")
    parsed, numeric, formats, notes = dict[str, Any](), list[StringColumn](), dict(schema), []
    for column, dtype in zip(frame.columns, frame.dtypes, strict=True):
        fitted = formats.setdefault(column, ColumnFormat())
        if not fitted.is_text and fitted.unit != "%":  # A typed 0.5 could mean 50% or 0.5%.
            if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
                continue
            if (values := _convert_typed_column(frame[column], name, column in keep)) is not None:
                parsed[column] = values
                continue
        strings = StringColumn(frame[column], name, na_values)
        if not fitted.is_text and strings.has_dates():
            parsed[column] = _convert_dates(strings.values[strings.codes], name, column, column in keep)
        elif not fitted.is_text and (column in schema or strings.is_numeric(column in keep)):
            numeric.append(strings)
        else:
            formats[column] = ColumnFormat(is_text=True)
            parsed[column], typos = strings.create_categorical(column not in keep and column not in schema)
            notes += [f"Merged {quote_values(pair)} in {quote_value(column)}." for pair in typos.items()]

    decimals = {column.decimal for column in numeric if column.decimal}
    if numeric and not decimals and (frame.select_dtypes(float) % 1 > 0).any(axis=None):
        decimals = {"."}
    for strings in numeric:
        fitted = formats[strings.name]
        decimal = fitted.decimal or strings.decimal or (min(decimals) if len(decimals) == 1 else None)
        unit = strings.unit if fitted.unit is None else fitted.unit
        formats[strings.name] = ColumnFormat(False, decimal, unit)
        parsed[strings.name] = strings.parse_numbers(decimal, unit)
    for column in parsed.keys() - schema.keys():  # An excluded column needs no format.
        if parsed[column].dtype.kind == "M" or pd.isna(parsed[column]).all():
            del formats[column]
    if parsed:
        frame = pd.DataFrame({key: parsed[key] if key in parsed else frame[key] for key in frame}, copy=False)
    if len(markers := pd.Series(pd.to_numeric(list(na_values), errors="coerce")).dropna()):
        for key, numbers in frame.select_dtypes("number").items():
            frame[key] = numbers.mask(numbers.isin(markers) | numbers.isin(markers.astype(np.float32)))
    return frame, formats, notes[:3] + ["Numbers have a decimal comma."] * ("," in decimals)


def _convert_typed_column(column: "pd.Series[Any]", name: str, keep: bool) -> Any:
    """Return `column` as numbers, dates or unusable objects, or None if it must be parsed as strings."""
    inferred_type = "text" if column.dtype == "category" else pd.api.types.infer_dtype(column)
    if inferred_type == "complex":
        raise InputError(f"{name}, column {quote_value(column.name)}: complex values are unsupported.")
    if inferred_type.startswith("timedelta") or column.dtype.kind == "m":
        return pd.to_timedelta(column).dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if inferred_type in _DATE_TYPES or column.dtype.kind == "M":
        return _convert_dates(column, name, str(column.name), keep)
    if column.dtype.kind in "biuf" or inferred_type == "decimal":
        return column.to_numpy(np.float64, na_value=np.nan)
    if inferred_type == "bytes" and not isinstance(column.dtype, pd.ArrowDtype):
        with suppress(UnicodeDecodeError):
            column.dropna().map(bytes.decode)
            return None
    is_nested = inferred_type != "text" and pd.api.types.is_list_like(_get_first_value(column))
    return column if is_nested or inferred_type == "bytes" else None


def _convert_dates(values: Any, name: str, column: str, keep: bool) -> Array:
    """Return days since 1970 if `keep`. Otherwise return placeholders, which need no day-month order."""
    if not keep:
        return np.zeros(len(values), "datetime64[s]")
    try:
        dates = pd.to_datetime(pd.Series(values).replace(NA_VALUES, None), format="ISO8601", utc=True)
    except (TypeError, ValueError):
        raise InputError(f"{name}: --keep {quote_value(column)} requires dates such as 2024-12-31.") from None
    return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)


def _get_first_value(column: "pd.Series[Any]") -> Any:
    return column.iloc[int(column.notna().to_numpy().argmax())]


def expand_list_columns(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return `frame` with one column per element of equal-length numeric lists, such as embeddings."""
    for index in np.flatnonzero([d.kind == "O" and d != "category" for d in frame.dtypes])[::-1].tolist():
        column = frame.iloc[:, index]
        first_value = _get_first_value(column)
        if not isinstance(first_value, list | tuple | np.ndarray) or not len(first_value):
            continue
        require_memory(16 * len(frame) * len(first_value), f"Reading {name}")
        with suppress(TypeError, ValueError):  # ragged or non-numeric
            lists = column.dropna()
            values = np.array(lists.tolist(), np.float64).reshape(len(lists), -1)
            expanded = pd.DataFrame(values, lists.index).add_prefix(f"{column.name}[").add_suffix("]")
            frame = pd.concat([frame.iloc[:, :index], expanded, frame.iloc[:, index + 1 :]], axis=1)
    return frame
