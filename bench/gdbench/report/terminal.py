"""Print a report's headline, table and notes in a terminal. It imports no plotting library."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from gdbench.report.blocks import Claims, Section, TextTable, iter_blocks
from gdbench.report.escaping import create_terminal_text
from gdbench.report.findings import Findings

MAX_ROWS = 30
MIN_NAME_WIDTH, MAX_CELL_WIDTH = 16, 40
_CLAIM_STYLES = {True: "bold green", False: "bold red", None: "bold yellow"}


def print_report(findings: Findings, outline: Sequence[Section], console: Console) -> None:
    """Print `findings` and the `in_terminal` blocks. Lines are soft-wrapped, so commands can be copied."""

    def print_lines(*lines: str, style: str = "") -> None:
        for line in lines:
            console.print(create_terminal_text(line, style), soft_wrap=True)

    console.line()
    print_lines(findings.headline, style="bold")
    print_lines(*findings.details)
    console.line()
    for table in iter_blocks(outline, TextTable):
        if table.in_terminal:
            console.print(_render_table(table, console), crop=False)
            if table.caption:
                print_lines(table.caption, style="dim")
            console.line()
    for block in iter_blocks(outline, Claims):
        if block.in_terminal:
            for claim in block.claims:
                heading = create_terminal_text(f"{claim.heading}: ", _CLAIM_STYLES[claim.holds])
                console.print(Text() + heading + create_terminal_text(claim.sentence), soft_wrap=True)
                console.print(Padding(create_terminal_text(claim.evidence), (0, 0, 0, 2), expand=False))
            console.line()
    print_lines(*findings.notes)


def _render_table(content: TextTable, console: Console) -> Segments:
    """Return `content` rendered. In a narrow terminal names wrap, then lines, but no number is truncated."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    rows = [[create_terminal_text(cell) for cell in row] for row in content.rows[:MAX_ROWS]]
    table.add_column(create_terminal_text(content.header[0]), overflow="fold")
    min_width = MIN_NAME_WIDTH
    for index, title in enumerate(content.header[1:], 1):
        lines = [create_terminal_text(line) for line in title.rsplit(" ", 1)]
        width = min(max(cell.cell_len for cell in [*lines, *(row[index] for row in rows)]), MAX_CELL_WIDTH)
        table.add_column(Text("\n").join(lines), justify="right", overflow="fold", width=width)
        min_width += width + 2
    for row in rows:
        table.add_row(*row)
    if omitted_count := len(content.rows[MAX_ROWS:]):
        table.caption = f"{omitted_count:,} more in summary.csv and report.html"
    return Segments(console.render(table, console.options.update_width(max(console.width, min_width))))
