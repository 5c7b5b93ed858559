import io
from html.parser import HTMLParser

import pytest
from rich.console import Console

import table_factories as factories
from gdbench.results import Results


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        if data.strip() and self.tags[-1:] != ["style"]:
            self.texts.append(data.strip())


@pytest.fixture
def html_parser():
    return ParsedHtml


@pytest.fixture
def report_printer():
    def capture_report(tables, width=80):
        console = Console(file=io.StringIO(), width=width)
        Results(tables).print_summary(console)
        return console.file.getvalue()

    return capture_report


@pytest.fixture(scope="session")
def special_names_report(tmp_path_factory):
    """A written report whose variant names need escaping, and those names as they should be displayed."""
    names = ["<script>", "=1+1", "[red]", "$x^$", "_first", "\x1b[2J:smile:中"]
    rows = [
        factories.create_run_row(name, seed, 1 + index + seed / 50)
        for index, name in enumerate(names)
        for seed in range(3)
    ]
    rows[-1] = factories.create_run_row(names[-1], 2, "failed", message="<b>\x1b[0m")
    data = {"name": "<i>", "rows": factories.ROW_COUNT, "notes": ["The label is <script>."]}
    tables = factories.create_comparison(
        rows, factories.create_trial_rows("$x^$", 500, 0.5), name="</title><script>", data=data
    )
    results = Results(tables, tmp_path_factory.mktemp("special_names"))
    results.write_report()
    return results, [*names[:-1], "\\x1b[2J:smile:中"]
