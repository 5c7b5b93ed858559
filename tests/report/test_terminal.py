import io
import pickle
import subprocess
import sys

from rich.console import Console

import table_factories as factories
from gdbench import report
from gdbench.report.blocks import Claims, Section, TextTable
from gdbench.results import Results


def test_comparison_prints_its_headline_and_one_table(report_printer):
    tables = factories.create_sweep()
    output, findings = report_printer(tables), Results(tables).findings
    lines = [line for line in output.splitlines() if line.strip()]
    assert lines[: 1 + len(findings.details)] == [findings.headline, *findings.details]
    assert len(lines) == 1 + len(findings.details) + 3 + len(findings.summary) + len(findings.notes)
    assert "full batch" in output
    assert "sgd full" not in output
    assert not any(sentence in output for sentence in findings.background)


def test_only_in_terminal_blocks_are_printed():
    findings = Results(factories.create_classic_experiment(jitter=0)).findings
    blocks = ["A paragraph.", Claims(findings.claims[:1]), Claims(findings.claims[3:], in_terminal=True)]
    console = Console(file=io.StringIO(), width=200)
    report.print_report(findings, [Section("A title", blocks)], console)
    output = console.file.getvalue()
    assert f"Claim 4 does not hold: {findings.claims[3].sentence}" in output
    assert not any(text in output for text in ("A title", "A paragraph", "Claim 1 holds"))


def test_budget_status_is_printed_as_display_text(report_printer):
    assert "budget" not in report_printer(factories.create_classic_experiment()) + report_printer(
        factories.create_line_experiment()
    )


def test_terminal_escapes_variant_names(special_names_report, report_printer):
    results, names = special_names_report
    output = report_printer(results.tables, width=200)
    assert all(name in output for name in names)
    assert "\x1b" not in output


def test_narrow_terminal_truncates_no_number():
    cells = [f"{1000 + index}.5 ms" for index in range(9)]
    table = TextTable(["variant", *"abcdefghi"], [["a long name of a variant", *cells]], in_terminal=True)
    console = Console(file=io.StringIO(), width=40)
    report.print_report(
        Results(factories.create_comparison_from_seconds({"a": [1.0]})).findings,
        [Section("", [table])],
        console,
    )
    assert all(cell in console.file.getvalue() for cell in cells)


def test_printing_imports_no_plotting_library_and_a_comparison_no_seaborn(tmp_path):
    script = """
import pathlib, pickle, sys
from rich.console import Console
from gdbench.results import Results
studies = [Results(tables) for tables in pickle.load(sys.stdin.buffer)]
for results in studies:
    results.print_summary(Console())
assert not {"matplotlib", "seaborn"} & set(sys.modules)
Results(studies[0].tables, pathlib.Path(sys.argv[1])).write_report()
assert "seaborn" not in sys.modules
"""
    studies = pickle.dumps(
        [
            factories.create_comparison_from_seconds({"a": [1.0]}),
            factories.create_classic_experiment(),
            factories.create_line_experiment(),
        ]
    )
    process = subprocess.run([sys.executable, "-c", script, tmp_path], input=studies, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    assert (tmp_path / "figures/gap.png").exists()
