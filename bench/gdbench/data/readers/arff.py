"""Read ARFF, the format of Weka and OpenML. As in Weka, commas and whitespace both separate values."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from gdbench.config import DataSpec
from gdbench.data.inference.tables import RawTable
from gdbench.data.limits import require_memory
from gdbench.data.readers.files import read_utf8
from gdbench.errors import InputError

_TOKEN_PATTERN = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[{}]|[^\s,{}%]+)|%.*""")
_DTYPES: dict[str, Any] = {"{": "category", "string": "string", "date": "string"}
_DTYPES |= dict.fromkeys(("numeric", "real", "integer"), "float64")


def read_table(path: Path, spec: DataSpec) -> RawTable:
    lines = read_utf8(path, spec.encoding).splitlines()
    attributes: list[tuple[str, str, dict[str, None]]] = []  # the name, the type and the nominal values
    rows: list[list[Any]] = []
    for line_number, line in enumerate(lines, 1):
        tokens = [token for token in _TOKEN_PATTERN.findall(line.decode()) if token]
        try:
            if not rows and tokens and tokens[0].lower() == "@attribute":
                if len(tokens) < 3 or tokens[2].lower() not in _DTYPES:
                    raise ValueError("expected a name and a numeric, nominal, string or date type")
                attributes.append(
                    (_unquote(tokens[1]), tokens[2].lower(), dict.fromkeys(map(_unquote, tokens[3:-1])))
                )
            elif tokens and tokens[0].lower() == "@data":
                require_memory(48 * len(lines) * len(attributes), f"Reading {path.name}")
            elif tokens and tokens[0].lower() != "@relation":
                rows.append(_parse_row(tokens, attributes))
        except ValueError as error:
            raise InputError(f"{path.name}, line {line_number:,}: {str(error)[:200]}.") from None
    frame = pd.DataFrame(rows, columns=range(len(attributes)))
    for index, (_, kind, _) in enumerate(attributes):
        frame[index] = frame[index].astype(_DTYPES[kind])
        if kind == "date":  # Dates in other formats are excluded all the same.
            frame[index] = pd.to_datetime(frame[index], format="ISO8601", errors="coerce", utc=True)
    return RawTable(
        path.name, frame.set_axis([name for name, _, _ in attributes], axis=1), label_is_last=True
    )


def _parse_row(tokens: list[str], attributes: list[tuple[str, str, dict[str, None]]]) -> list[Any]:
    if tokens[-3:-2] == ["{"]:
        if float(tokens[-2]) != 1:
            raise ValueError("row weights other than 1 are not supported")
        tokens = tokens[:-3]
    if tokens[:1] == ["{"]:  # A sparse row omits zeros, and the first value of a nominal attribute.
        entries = dict(zip(map(int, tokens[1:-1:2]), tokens[2:-1:2], strict=True))
        tokens = [
            entries.pop(i, repr(next(iter(values), "")) if kind == "{" else "0")
            for i, (_, kind, values) in enumerate(attributes)
        ]
        tokens += entries.values()
    if len(tokens) != len(attributes):
        raise ValueError(f"found {len(tokens):,} values, but {len(attributes):,} attributes are declared")
    row: list[Any] = []
    for token, (name, kind, values) in zip(tokens, attributes, strict=True):
        value = None if token == "?" else _unquote(token)
        if value is not None and kind == "{" and value not in values:
            raise ValueError(f"{value!r} is not a declared value of {name!r}")
        row.append(float(value) if value is not None and _DTYPES[kind] == "float64" else value)
    return row


def _unquote(token: str) -> str:
    return re.sub(r"\\(\W)", r"\1", token[1:-1]) if token[0] in "'\"" and token[0] == token[-1] else token
