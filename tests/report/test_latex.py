import shutil
import subprocess

import pytest

from gdbench.report.blocks import TextTable
from gdbench.report.files import render_latex_table

NAMES = [
    "[1cm] a",
    "*b",
    "50% & $x_1^2$ #{~}",
    r"\input{gone} \\ \ c",
    "<a>|\"q\" it's `b' --- !`",
    "β≥0.9 中 😀 \x1b",
]
needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext"
)


def typeset_table(directory, source):
    (directory / "summary.tex").write_text(source, encoding="utf-8")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{summary}\end{document}"
    (directory / "paper.tex").write_text(paper, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=nonstopmode", "paper"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    text = subprocess.run(
        ["pdftotext", "-layout", "paper.pdf", "-"], cwd=directory, capture_output=True
    ).stdout
    return "".join(text.decode().split())


def test_table_has_booktabs_rules_and_encoded_symbols():
    table = TextTable(["variant", "95% interval"], [["my_rule", "≥ 1–2 µs"], ["Ærø é", "3×"]])
    assert render_latex_table(table).splitlines()[1:] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"variant & 95\% interval \\",
        r"\midrule",
        r"my\_rule & $\geq$ 1--2 $\mu$s \\",
        r"Ærø \'{e} & 3$\times$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_columns_may_share_a_title():
    assert r"a & a \\" in render_latex_table(TextTable(["a", "a"], [["1", "2"]]))


@needs_latex
def test_user_text_is_typeset_literally(tmp_path):
    text = typeset_table(
        tmp_path, render_latex_table(TextTable(["[set]", "b"], [[name, "1"] for name in NAMES]))
    )
    expected = [
        "[set]",
        "[1cm]a",
        "*b",
        "50%&$x",
        r"\input{gone}\\\c",
        "<a>|",
        "---!",
        "[U+4E2D][U+1F600]\\x1b",
    ]
    assert [fragment for fragment in expected if fragment not in text] == []


@needs_latex
def test_any_character_compiles(tmp_path):
    codes = [*range(0x500), *range(0x1E00, 0x2300), 0xD800, 0xFEFF, 0x10FFFF]
    rows = [["".join(map(chr, codes[start : start + 8])), "1"] for start in range(0, len(codes), 8)]
    assert "variant" in typeset_table(tmp_path, render_latex_table(TextTable(["variant", "b"], rows)))


@needs_latex
def test_summary_table_compiles(special_names_report, tmp_path):
    text = typeset_table(
        tmp_path, (special_names_report[0].directory / "summary.tex").read_text(encoding="utf-8")
    )
    assert "<script>5000.51.02s" in text
