"""The input shared by a study's figures: the variants to plot, with their styles, labels and traces."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from gdbench.analysis.summary import summarize_runs
from gdbench.analysis.time_to_target import FAILURE_STATUSES
from gdbench.errors import InputError
from gdbench.formatting import format_variant_name
from gdbench.report.escaping import truncate_label
from gdbench.report.panels import FloatArray
from gdbench.report.style import PlotStyle, assign_variant_styles
from gdbench.storage.tables import ResultTables

MAX_VARIANTS = 36
TRUNCATED_VARIANT_COUNT = 12
"""The number of variants that are plotted if a study has more than MAX_VARIANTS."""


class PlotContext:
    """The variants to plot. `selected_variants` holds stored names, or is None for all."""

    def __init__(
        self, tables: ResultTables, summary: pd.DataFrame, selected_variants: Collection[str] | None = None
    ) -> None:
        self.tables, self._selected_variants = tables, selected_variants
        summary = summary.set_index("variant", drop=False).rename_axis(None)
        if selected_variants is not None:
            summary = summary[summary.index.isin(selected_variants)]
        elif len(summary) > MAX_VARIANTS:
            summary = summary.head(TRUNCATED_VARIANT_COUNT)
        self.summary = summary
        """The plotted variants' rows, indexed by stored name. A comparison lists the best first."""
        self.variant_names: list[str] = [name for name in tables.meta.variants if name in summary.index]
        """Their stored names, in the study's order."""

    def create_part_context(self, name: str) -> "PlotContext":
        tables = self.tables.parts[name]
        return PlotContext(tables, summarize_runs(tables), self._selected_variants)

    def get_style(self, variant: str) -> PlotStyle:
        return self._styles[variant]

    def format_label(self, variant: str, width: int = 40, *, with_status: bool = True) -> str:
        """Return the display name, truncated to `width`, and how many runs diverged or failed."""
        name = truncate_label(format_variant_name(variant), width)
        if not with_status:
            return name
        if not (seed_count := self.summary["seeds"][variant]):
            return f"{name} (not run)"
        counts = {status: count for status in FAILURE_STATUSES if (count := self.summary[status][variant])}
        failures = [f"{count} {status}" if count < seed_count else status for status, count in counts.items()]
        return f"{name} ({', '.join(failures)})" if failures else name

    def create_legend(self, variants: Iterable[str] | None = None) -> dict[str, PlotStyle]:
        """Return the style of each variant, indexed by a unique label."""
        entries: dict[str, PlotStyle] = {}
        for name in self.variant_names if variants is None else variants:
            label = self.format_label(name, width=72)
            while label in entries:  # two long names may be truncated to the same label
                label += " "
            entries[label] = self.get_style(name)
        return entries

    def get_traces(self, variant: str, *columns: str) -> list[list[FloatArray]]:
        """Return `columns` for each seed, at the checkpoints where the last column is not NaN."""
        return [
            [self._trace_columns[column][measured_rows] for column in columns]
            for rows in self._trace_rows.get(variant, ())
            if len(measured_rows := rows[~np.isnan(self._trace_columns[columns[-1]][rows])])
        ]

    @cached_property
    def _styles(self) -> dict[str, PlotStyle]:
        return collect_variant_styles(self.tables)

    @cached_property
    def _trace_columns(self) -> dict[object, FloatArray]:
        traces = self.tables.traces.drop(columns="run")
        return {name: column.to_numpy(float) for name, column in traces.items()}

    @cached_property
    def _trace_rows(self) -> dict[str, list[np.ndarray]]:
        """The row indices in the traces, for each variant and seed."""
        rows_by_run, runs = self.tables.traces.groupby("run").indices, self.tables.runs.sort_values("seed")
        rows_by_variant: dict[str, list[np.ndarray]] = {}
        for variant, run in zip(runs["variant"], runs["run"], strict=True):
            if run in rows_by_run:
                rows_by_variant.setdefault(variant, []).append(np.asarray(rows_by_run[run]))
        return rows_by_variant


def collect_variant_styles(tables: ResultTables) -> dict[str, PlotStyle]:
    """Return the style of each variant of a study and of its parts."""
    settings = tables.runs.drop_duplicates("variant").set_index("variant").reindex(tables.meta.variants)
    styles = assign_variant_styles(settings, tables.meta.data.rows)
    # The part with the most variants takes precedence, because markers are only unique within a part.
    for part in sorted(tables.parts.values(), key=lambda part: -len(part.meta.variants)):
        styles = collect_variant_styles(part) | styles
    return styles


def resolve_variant_names(
    requested: Sequence[str], tables: ResultTables, aliases: Mapping[str, str] = {}
) -> list[str]:
    """Return the stored names for comma-separated stored names, display names or keys of `aliases`.

    A name may itself contain commas, so the longest match wins.
    """
    stored_names = list(collect_variant_styles(tables))
    display_names = {format_variant_name(name): name for name in stored_names}
    spellings = {**aliases, **display_names, **{name: name for name in stored_names}}
    names_by_tokens = {_split_at_commas(spelling): name for spelling, name in spellings.items()}
    tokens, selected = _split_at_commas(",".join(requested)), []
    while tokens:
        match = max((key for key in names_by_tokens if tokens[: len(key)] == key), key=len, default=None)
        if match is None:
            choices = ", ".join(repr(format_variant_name(name)) for name in stored_names)
            raise InputError(f"This result has no variant {tokens[0]!r}. Its variants are {choices}.")
        selected.append(names_by_tokens[match])
        tokens = tokens[len(match) :]
    return list(dict.fromkeys(selected))


def _split_at_commas(text: str) -> tuple[str, ...]:
    return tuple(token.strip() for token in text.split(","))
