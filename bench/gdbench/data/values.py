"""Classify, match and quote the text of cells and column names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from gdbench.errors import InputError
from gdbench.formatting import format_list

DEFAULT_LABEL_NAMES = ("label", "labels", "target", "class", "y", "outcome")
AMBIGUOUS_NA_VALUES = ("NA", "N/A", "n/a", "NULL", "null")
"""Missing-value markers that can also be class names: NA can mean North America."""
_SPREADSHEET_ERRORS = (
    "#N/A",
    "#DIV/0!",
    "#VALUE!",
    "#NUM!",
    "#REF!",
    "#NAME?",
    "#NULL!",
    "#SPILL!",
    "#CALC!",
)
NA_VALUES = ("", "?", "<NA>", "NaN", "nan", *_SPREADSHEET_ERRORS, *AMBIGUOUS_NA_VALUES)
NUMERIC_NA_VALUES = frozenset({*map(str.lower, NA_VALUES), "none", "-", "--", "–", "—", "."})
"""Missing-value markers of numeric columns only. In a text column they can be values, such as + and -."""


def _create_number_pattern(decimal: str, thousands: str) -> str:
    integer = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands} '\u2019][0-9]{{3}})+)"
    return rf"(?i:(?:{integer}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"


NUMBER_PATTERNS = {".": _create_number_pattern(".", ","), ",": _create_number_pattern(",", ".")}
"""The regular expression of an unsigned number, by decimal separator."""
CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺]|USD|EUR|GBP|CHF)"
QUANTITY_PATTERN = re.compile(
    rf"^'?(?P<sign>[-−+(]?)(?P<prefix>{CURRENCY}?) ?(?P<inner_sign>[-−(]?)"
    rf"(?P<number>{'|'.join(NUMBER_PATTERNS.values())}) ?(?P<suffix>{CURRENCY}|%|[A-Za-zµμ°/]*)\)?$"
)
"""Matches a number with its sign and unit, as in `-$12`, `(1,5 kg)` or `'-0.02`. Valid in RE2 too."""
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = re.compile(
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d{{4}}[ -]{_MONTH}|{_MONTH}[ -]\d{{4}}"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:[ T]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
ID_NAME_PATTERN = re.compile(r"(?i:(.*[ _.-])?id|row[ _.]?names?|unnamed: 0)|.*[a-z]I[dD]")
_INTEGER_PATTERN = re.compile(r"0*(\d+?)(?:\.0*)?")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number in any context. `3d` and `400nm` can also be column names."""
    match = QUANTITY_PATTERN.match(cell)
    return match is not None and not match["suffix"].islower() and not match["suffix"].isalpha()


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither a number nor a missing-value marker."""
    return cell.lower() not in NUMERIC_NA_VALUES and not is_number(cell)


def group_spellings(values: Iterable[str]) -> list[list[str]]:
    """Return the groups of several `values` that differ only in case, whitespace or a final period."""
    groups = defaultdict(list)
    for value in values:
        groups[_normalize_spelling(value)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def find_category_indices(values: Iterable[str], categories: Sequence[str]) -> list[int]:
    """Return the index of every value in `categories`, or else of a spelling variant, or else -1."""
    exact = {value: index for index, value in enumerate(categories)}
    fuzzy = {_normalize_spelling(value): index for value, index in exact.items()}
    return [exact[value] if value in exact else fuzzy.get(_normalize_spelling(value), -1) for value in values]


def _normalize_spelling(value: str) -> str:
    if integer := _INTEGER_PATTERN.fullmatch(value):  # In a typed test table, the code 07 may be 7.0.
        return integer[1]
    return value if len(value) == 1 else " ".join(value.casefold().split()).rstrip(".")


def match_name(query: str, names: Sequence[str]) -> str | None:
    """Return `query` if it is in `names`, or else the only match that ignores case and a leading #."""
    if query in names:
        return query
    matches = [name for name in names if name.casefold().lstrip("# ") == query.casefold().lstrip("# ")]
    return matches[0] if len(matches) == 1 else None


def find_column(column: str | int, names: Sequence[str], source_name: str, purpose: str) -> int:
    """Return the index of `column`, which is interpreted as a name first, and then as an index."""
    if isinstance(column, str) and (match := match_name(column.strip(), names)):
        return names.index(match)
    try:
        return range(len(names))[int(column)]
    except (ValueError, IndexError):
        message = f"{source_name} has no column {quote_value(column)} to {purpose}."
        raise InputError(f"{message} Its columns are {quote_values(names, 30)}.") from None


def quote_value(value: object) -> str:
    """Return `value` quoted for a message, truncated to 40 characters, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:39] + "…")


def quote_values(values: Iterable[object], max_count: int = 5) -> str:
    """Return a quoted list of at most `max_count` items, which bounds a message's length for any table."""
    return format_list([quote_value(value) for value in values], max_count)
