"""Write a report's files: CSV, LaTeX, figures, and an HTML page that works offline and without scripts."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import pandas as pd
from markupsafe import Markup

from gdbench.errors import InputError
from gdbench.formatting import format_count, format_duration, format_number, format_variant_name
from gdbench.report.blocks import Glossary, Plot, Section, TextTable, iter_blocks
from gdbench.report.escaping import escape_control_characters, escape_csv_cell, escape_latex_symbols
from gdbench.report.findings import Findings, get_reference_name
from gdbench.report.plot_context import PlotContext, collect_variant_styles, resolve_variant_names
from gdbench.report.rendering import FIGURE_FORMATS, RenderedFigure, render_plots
from gdbench.storage.tables import Metadata, ResultTables
from gdkernels.cache import write_atomically

LATEX_PREAMBLE = "% Written by gdbench. Needs \\usepackage{booktabs}.\n"
MARKER_SIZE = 8
MAX_SHORT_CELL_LENGTH = 14


def write_report(
    tables: ResultTables,
    findings: Findings,
    outline: Sequence[Section],
    directory: Path,
    *,
    variants: Sequence[str] | None = None,
    formats: Sequence[str] = (),
) -> None:
    """Write summary.csv, summary.tex, figures/ and report.html. An error leaves the old files intact.

    Figures are written as PNG, SVG, in `formats` and in any format that is already there.
    `variants` filters the figures, but not the tables.
    """
    if unknown := [name for name in formats if name not in FIGURE_FORMATS]:
        raise InputError(
            f"Unknown figure format {unknown[0]!r}. The formats are {', '.join(FIGURE_FORMATS)}."
        )
    aliases = {
        row[0]: name
        for table in iter_blocks(outline, TextTable)
        for row, name in zip(table.rows, table.variants, strict=False)
    }
    selected = None if variants is None else resolve_variant_names(variants, tables, aliases)
    plots = list(iter_blocks(outline, Plot))
    # A stale figure from an earlier state of this study would contradict the new tables.
    paths = [directory / "figures" / f"{plot.name}.{name}" for plot in plots for name in FIGURE_FORMATS]
    formats = list(dict.fromkeys(["png", *formats, *(path.suffix[1:] for path in paths if path.exists())]))
    figures = render_plots(plots, PlotContext(tables, findings.summary, selected), formats)
    files = {
        directory / "figures" / f"{name}.{extension}": content
        for name, figure in figures.items()
        for extension, content in figure.files.items()
    }
    files[directory / "summary.csv"] = _render_csv(findings.summary).encode()
    if first_table := next(iter_blocks(outline, TextTable), None):
        files[directory / "summary.tex"] = render_latex_table(first_table).encode()
    files[directory / "report.html"] = _render_html("page", tables, findings, outline, figures).encode()
    write_atomically(files)
    if selected is None:
        for path in set(paths) - files.keys():
            path.unlink(missing_ok=True)


def render_notebook_html(tables: ResultTables, findings: Findings, outline: Sequence[Section]) -> str:
    """Return the page's content as an HTML fragment."""
    figures = render_plots(list(iter_blocks(outline, Plot)), PlotContext(tables, findings.summary), [])
    return _render_html("findings", tables, findings, outline, figures, f"report-{uuid.uuid4().hex[:8]}")


def render_latex_table(table: TextTable) -> str:
    """Return a booktabs `tabular` in which pdflatex typesets any cell content as literal text."""
    header, *rows = ([escape_control_characters(cell) for cell in row] for row in [table.header, *table.rows])
    cells = pd.DataFrame(rows, columns=pd.Index(header))
    styler = cells.style.hide().format(escape_latex_symbols, escape="latex")
    styler = styler.format_index(escape_latex_symbols, escape="latex", axis="columns")
    return LATEX_PREAMBLE + styler.to_latex(column_format="l" + "r" * (len(header) - 1), hrules=True)


def _render_csv(summary: pd.DataFrame) -> str:
    text_columns = {
        str(name): column.map(escape_csv_cell, "ignore")
        for name, column in summary.items()
        if column.dtype == "str"
    }
    return summary.assign(**text_columns).rename(columns=escape_csv_cell).to_csv(index=False)


def _render_html(
    template: str,
    tables: ResultTables,
    findings: Findings,
    outline: Sequence[Section],
    figures: Mapping[str, RenderedFigure],
    page_id: str = "report",
) -> str:
    """Return the rendered `template`. `page_id` keeps element ids unique among the reports of a notebook."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gdbench.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_template_value,
    )
    environment.filters["get_marker_path"] = _get_marker_path
    environment.filters["find_short_columns"] = _find_short_columns
    environment.filters["format_variant_name"] = format_variant_name
    sections = []
    for section in [
        *outline,
        Section("Keep in mind", findings.background),
        _create_setup_section(tables.meta),
    ]:
        if blocks := [
            block for block in section.blocks if not isinstance(block, Plot) or block.name in figures
        ]:
            sections.append(Section(section.title, blocks))
    return environment.get_template(f"{template}.html.jinja").render(
        name=tables.meta.name,
        findings=findings,
        sections=sections,
        first_table=next(iter_blocks(outline, TextTable), None),
        figures=figures,
        styles=collect_variant_styles(tables),
        page_id=page_id,
    )


def _escape_template_value(value: object) -> object:
    is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return escape_control_characters(str(value)) if is_plain_text else value


def _find_short_columns(table: TextTable) -> list[bool]:
    """Return, for each column, whether its cells are short enough not to wrap, also on a phone."""
    return [max(map(len, column)) <= MAX_SHORT_CELL_LENGTH for column in zip(*table.rows, strict=True)]


@functools.cache
def _get_marker_path(marker: str) -> str:
    """Return the SVG path data of a Matplotlib marker, so that a legend swatch matches the figures."""
    from matplotlib.markers import MarkerStyle
    from matplotlib.path import Path
    from matplotlib.transforms import Affine2D

    shape = MarkerStyle(marker)
    path = shape.get_path().transformed(shape.get_transform() + Affine2D().scale(MARKER_SIZE, -MARKER_SIZE))
    commands = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE3: "Q", Path.CURVE4: "C"}
    return "".join(
        commands[code] + " ".join(f"{value:.1f}" for value in points) if code in commands else "Z"
        for points, code in path.iter_segments()
    )


def _create_setup_section(meta: Metadata) -> Section:
    """Return the last section of every page: the data, the model, the time per phase and the environment."""
    data, entries = meta.data, {}
    if data.rows:
        row_counts = {"training": data.rows, "validation": data.validation_rows, "test": data.test_rows}
        rows = ", ".join(f"{count:,} {split} rows" for split, count in row_counts.items() if count)
        features = format_count(data.features, "sparse feature" if data.sparse else "feature")
        widths = "-".join(map(str, [data.features, *meta.hidden, data.outputs]))
        outputs = format_count(data.outputs, "output")
        model = f"a {widths} ReLU network" if meta.hidden else f"linear with {outputs}"
        entries["Data"] = f"{data.name}: {rows}, {features}"
        model += ", balanced class weights" if meta.study.get("class_weight") else ""
        entries["Model"] = f"{model}, {data.loss} loss, penalty {meta.l2:g}, {data.precision}"
    if meta.optimum is not None:
        entries[get_reference_name(meta).capitalize()] = (
            f"cost {meta.optimum.train_cost:.6g} against {meta.start_cost:.6g} without the features, "
            f"test {data.error_name} {format_number(meta.optimum.test_error)}, "
            f"gradient norm {meta.optimum.gradient_norm:.1e}"
        )
    if meta.budget_epochs is not None:
        entries["Limit of a run"] = format_count(meta.budget_epochs, "pass")
    phases = [f"{phase} {format_duration(seconds)}" for phase, seconds in meta.seconds.items() if seconds]
    entries["Time spent"] = ", ".join(phases)
    entries["Machine"] = f"{meta.cpu}; {format_count(meta.threads, 'thread')}"
    entries["Versions"] = ", ".join(f"{name} {version}" for name, version in meta.versions.items())
    entries["Commit"] = meta.commit or ""
    notes = [" ".join(data.notes)] if data.notes else []
    return Section("What ran", [*notes, Glossary({name: text for name, text in entries.items() if text})])
