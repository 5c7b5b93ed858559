import csv
import errno
import io
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

import table_factories as factories
from gdbench import report
from gdbench.errors import InputError
from gdbench.report.blocks import Plot, Section, iter_blocks
from gdbench.report.plot_context import resolve_variant_names
from gdbench.results import Results


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def read_svg_texts(svg):
    return set(ElementTree.parse(svg).getroot().itertext())


def write_one_figure(tables, directory, name="test-error", **options):
    """Write a report with only the figure `name`, since drawing dominates the test time."""
    results = Results(tables)
    outline = results.build_outline()
    plot = next(plot for plot in iter_blocks(outline, Plot) if plot.name == name)
    report.write_report(tables, results.findings, [outline[0], Section("", [plot])], directory, **options)


def test_csv_escapes_variant_names(special_names_report):
    results, names = special_names_report
    rows = csv.DictReader(io.StringIO((results.directory / "summary.csv").read_text(encoding="utf-8")))
    assert {row["variant"] for row in rows} == {name.replace("=", "'=") for name in names}


@pytest.mark.parametrize("figure", ["gap", "test-error", "time-to-target"])
def test_figures_show_variant_names_literally(special_names_report, figure):
    results, names = special_names_report
    assert set(names) <= {
        text.removesuffix(" (1 failed)")
        for text in read_svg_texts(results.directory / f"figures/{figure}.svg")
    }


def test_user_rcparams_are_ignored_and_preserved(tmp_path):
    tables = factories.create_comparison_from_seconds({"a": [1.0]})
    write_one_figure(tables, tmp_path / "plain")
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "savefig.bbox": "tight"}):
        before = dict(matplotlib.rcParams.copy()), matplotlib.get_backend(auto_select=False)
        write_one_figure(tables, tmp_path / "styled")
        assert (dict(matplotlib.rcParams.copy()), matplotlib.get_backend(auto_select=False)) == before
    assert read_files(tmp_path / "plain") == read_files(tmp_path / "styled")


def test_selecting_variants_and_pdf_keeps_tables_and_other_figures(tmp_path):
    tables = factories.create_sweep(seed_count=2)
    write_one_figure(tables, tmp_path, "batch-size")
    before = read_files(tmp_path)
    write_one_figure(tables, tmp_path, "batch-size", variants=["full batch"])  # one point is no sweep
    write_one_figure(tables, tmp_path, variants=["full batch,sgd batch 32"], formats=["pdf"])
    after = read_files(tmp_path)
    assert all(after[name] == content for name, content in before.items() if name != "report.html")
    assert after["figures/test-error.pdf"].startswith(b"%PDF")
    assert b"/Type3" not in after["figures/test-error.pdf"]
    labels = {text for text in read_svg_texts(tmp_path / "figures/test-error.svg") if "batch" in text}
    assert labels == {"full batch", "sgd batch 32"}
    assert b"Only 2 of 4 variants are drawn" in after["report.html"]
    assert b"sgd batch 500" in after["report.html"]
    (tmp_path / "figures/test-error.pdf").write_bytes(b"stale")
    write_one_figure(factories.create_sweep(seed_count=3), tmp_path)
    assert read_files(tmp_path)["figures/test-error.pdf"].startswith(b"%PDF")


def test_variants_resolve_by_stored_or_display_name_with_commas():
    tables = factories.create_comparison_from_seconds(
        {name: [1.0] for name in ("sgd full", "adam full", "a", "a, b", "b")}
    )
    assert resolve_variant_names(["full batch, adam full", "sgd full"], tables) == ["sgd full", "adam full"]
    assert resolve_variant_names(["b", "a", " b"], tables) == ["b", "a, b"]
    assert resolve_variant_names(["adam"], tables, {"adam": "adam full"}) == ["adam full"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": ["a,c"]}, "no variant 'c'. Its variants are 'a', 'full batch'"),
        ({"variants": [""]}, "no variant ''"),
        ({"formats": ["doc"]}, "'doc'. The formats are png, svg, pdf"),
    ],
)
def test_invalid_option_raises_before_any_file_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        Results(
            factories.create_comparison_from_seconds({"a": [1.0], "sgd full": [2.0]}), tmp_path
        ).write_report(**options)
    assert not read_files(tmp_path)


def test_empty_partial_report_removes_only_stale_figures(tmp_path, report_printer):
    (tmp_path / "figures").mkdir()
    for name in ("figures/gap.png", "figures/mine.png", "notes.txt"):
        (tmp_path / name).write_text("old")
    tables = factories.create_comparison(
        [], variants=["a"], partial=True, resume_command="gdbench run s.toml", optimum=None
    )
    Results(tables, tmp_path).write_report()
    files = read_files(tmp_path)
    assert set(files) == {"figures/mine.png", "notes.txt", "summary.csv", "summary.tex", "report.html"}
    assert b"gdbench run s.toml" in files["report.html"]
    assert "gdbench run s.toml" in report_printer(tables)


def test_full_disk_leaves_the_old_report_intact(tmp_path, monkeypatch):
    Results(factories.create_comparison([], variants=["old"]), tmp_path).write_report()
    before, write_bytes = read_files(tmp_path), Path.write_bytes

    def write_until_full(path, data):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(InputError, match="No space"):
        Results(factories.create_comparison([], variants=["new"]), tmp_path).write_report()
    assert read_files(tmp_path) == before


def test_page_stays_small_with_many_variants_and_seeds(tmp_path, html_parser):
    results = {f"slow {index}": [3.0 + index] * 2 for index in range(98)}
    results |= {name: [1 + seed / 1000 for seed in range(300)] for name in "ab"}
    Results(factories.create_comparison_from_seconds(results), tmp_path).write_report()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(page) < 600_000
    assert "of 100 variants are drawn" in page
    assert set(results) <= set(html_parser(page).texts)
