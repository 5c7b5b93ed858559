"""The building blocks of a report. Each type of study outlines its report as a list of sections."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import pandas as pd

from gdbench.formatting import MISSING, format_variant_name
from gdbench.report.findings import Claim

if TYPE_CHECKING:
    from gdbench.report.panels import PanelGrid
    from gdbench.report.plot_context import PlotContext


@dataclass(frozen=True)
class Formula:
    """The content of a MathML `<math>` element. It is not escaped, so it must not contain user input."""

    mathml: str


@dataclass(frozen=True)
class Code:
    source: str


@dataclass(frozen=True)
class Glossary:
    definitions: Mapping[str, str]


@dataclass(frozen=True)
class Links:
    """Links to other pages. `paths` maps each link text to a path relative to the result directory."""

    paths: Mapping[str, str]


@dataclass(frozen=True)
class Claims:
    claims: Sequence[Claim]
    in_terminal: bool = False


@dataclass(frozen=True)
class TextTable:
    """A table with row names in its first column. A report's first table is also written as summary.tex."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    variants: Sequence[str] = ()
    """Each row's stored name, if the rows are variants. Clicking a row highlights it in the figures."""
    caption: str = ""
    in_terminal: bool = False


@dataclass(frozen=True)
class Plot:
    """A figure's file name, and a function that draws it or returns None if there is nothing to show."""

    name: str
    draw: Callable[["PlotContext"], "PanelGrid | None"]


Block: TypeAlias = str | Formula | Code | Glossary | Links | Claims | TextTable | Plot
"""A plain string is a paragraph."""
BlockType = TypeVar("BlockType")
CellFormatter: TypeAlias = Callable[[Any], str]
"""Returns a cell's text, given a row of the summary as a named tuple."""


@dataclass(frozen=True)
class Section:
    """A section is omitted if none of its blocks has anything to show. The title may be empty."""

    title: str
    blocks: Sequence[Block]


def iter_blocks(outline: Sequence[Section], block_type: type[BlockType]) -> Iterator[BlockType]:
    return (block for section in outline for block in section.blocks if isinstance(block, block_type))


def create_variant_table(
    summary: pd.DataFrame,
    columns: Mapping[str, CellFormatter],
    caption: str = "",
    *,
    in_terminal: bool = False,
) -> TextTable:
    """Return a table with one row per variant of `summary`. The keys of `columns` are the headers."""
    rows = [
        [format_variant_name(str(row.variant)), *(format_cell(row) for format_cell in columns.values())]
        for row in summary.itertuples()
    ]
    return TextTable(["variant", *columns], rows, list(summary["variant"]), caption, in_terminal)


def format_batch_size(row: Any) -> str:
    return MISSING if pd.isna(row.batch_size) else f"{row.batch_size:,}"
