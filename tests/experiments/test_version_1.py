"""Experiments stored in format version 1 load, and their reports can be rebuilt."""

import shutil
from pathlib import Path

import pytest

from gdbench.results import rebuild_report


@pytest.mark.parametrize(
    ("name", "expected_figures", "expected_text"),
    [
        ("classic", {"classic", "cost", "time-and-error"}, "full needs 21 updates and mini-batch 1,793"),
        ("line", {"descent", "fit"}, "converged after 26 updates, at coefficient 2.2993097"),
    ],
)
def test_version_1_report_is_rebuilt(name, expected_figures, expected_text, tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "version-1" / name, tmp_path / name)
    assert rebuild_report(directory).meta["format_version"] == 1
    assert {file.stem for file in (directory / "figures").glob("*.png")} == expected_figures
    assert expected_text in (directory / "report.html").read_text(encoding="utf-8")
