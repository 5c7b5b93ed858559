import inspect
import io
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pandas as pd
import pytest
from rich.console import Console
from typer.testing import CliRunner

import gdbench
import gdkernels as gk
from gdbench.cli import app, studies
from gdbench.report import progress


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_help_imports_no_numeric_library():
    code = "import sys, gdbench.cli\ntry: gdbench.cli.main()\nfinally: print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True
    )
    assert {"reproduce", "compare", "run", "report"} <= set(result.stdout.split())
    assert not {"numpy", "pandas", "numba", "pydantic"} & set(result.stdout.split())


def test_help_lists_every_rule_and_schedule(cli):
    text = "".join(cli("compare", "--help").output.split())
    assert all(name in text for name in [*gk.RULES, *gk.SCHEDULES])


def test_compare_writes_directory_and_report_rebuilds_it(cli, data_file, tmp_path):
    result = cli("compare", data_file, "--batch-sizes", "32,full", "--seeds", 2)
    directory = tmp_path / "results" / "rows"
    results = gdbench.load(directory)
    assert result.exit_code == 0
    assert result.output.index(results.meta["data"]["notes"][0]) < result.output.index("Tuning step sizes")
    assert result.output.index(results.headline) < result.output.index("Drawing the report")
    assert set(pd.read_csv(directory / "summary.csv")["variant"]) == {"sgd batch 32", "sgd full"}
    (directory / "report.html").unlink()
    assert cli("report", directory).exit_code == 0
    assert "full batch" in (directory / "report.html").read_text(encoding="utf-8")
    assert "<svg" in results._repr_html_()
    assert repr(results).startswith(results.headline)


@pytest.mark.usefixtures("no_figures")
def test_reproduce_runs_default_experiments_and_reuses_runs(cli, tmp_path):
    initial, repeated = cli("reproduce"), cli("reproduce")
    assert (initial.exit_code, repeated.exit_code) == (0, 0)
    assert all(f"Claim {number}" in initial.stdout for number in (1, 2, 3, 4))
    assert "2.2993097" in initial.stdout
    assert "Reusing 3 of 3 runs" in repeated.stdout
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == ["classic", "line"]


@pytest.mark.usefixtures("no_figures")
def test_exit_code_is_1_if_all_runs_diverge(cli, data_file, tmp_path):
    assert cli("compare", data_file, "--step", 1000, "--batch-sizes", "full").exit_code == 1
    assert cli("reproduce", "line", "--step", 0.01, "--out", "here").exit_code == 1
    assert gdbench.load(tmp_path / "here" / "line").runs["status"][0] == "diverged"


@pytest.mark.usefixtures("no_figures")
def test_study_file_paths_are_relative_to_the_file(cli, data_file, tmp_path):
    (tmp_path / "sub").mkdir()
    study = '[data]\nsource = "../rows.npz"\n[[variants]]\nname = "[red]\\u001b[2J"\n'
    (tmp_path / "sub" / "custom.toml").write_text(study)
    result = cli("run", "sub/custom.toml", "--threads", 1)
    assert (result.exit_code, "[red]" in result.stdout, "\x1b" in result.stdout) == (0, True, False)
    assert gdbench.load(tmp_path / "results" / "custom").meta["threads"] == 1


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("compare absent.csv", "absent.csv"),
        ("compare rows.npz --rules [red]", "or file.py:function, not '[red]'"),
        ("compare rows.npz --batch-sizes 1,x", "'x'"),
        ("compare rows.npz --seeds 0", "seeds"),
        ("compare rows.npz --threads 0", "threads"),
        ("compare rows.npz --workers 0", "workers"),
        ("compare rows.npz --workers 2 --scheduler 127.0.0.1:1", "not both"),
        ("compare rows.npz --solver nothing", "file.py:function"),
        ("reproduce clasic", "classic, line or paths"),
        ("reproduce line --step -1", "step"),
        ("compare rows.npz --hidden 8,0", "width"),
        ("compare rows.npz --by time", "passes"),
        ("compare rows.npz --tune momentum=0.5", "nesterov"),
        ("compare rows.npz --target-error 1000", "needs no training"),
        ("run absent.toml", "absent.toml"),
        ("report .", "not a result directory"),
    ],
)
def test_invalid_input_exits_with_2_and_writes_nothing(cli, data_file, tmp_path, arguments, expected_text):
    result = cli(*arguments.split())
    assert (result.exit_code, expected_text in result.stderr) == (2, True), result.output
    assert list(tmp_path.iterdir()) == [data_file]


@pytest.mark.parametrize("verbose", [False, True])
def test_api_prints_only_if_verbose(problem, capsys, verbose):
    gdbench.compare(problem.X, problem.y, seeds=1, verbose=verbose)
    output = "".join(capsys.readouterr())
    assert ("600 rows" in output and "Training" in output) if verbose else not output


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_sigint_writes_partial_report_and_prints_resume_command(data_file, tmp_path):
    out = tmp_path / "out"
    arguments = [
        "compare",
        data_file,
        "--step",
        "0.01",
        "--batch-sizes",
        "32",
        "--seeds",
        "99999",
        "--out",
        out,
    ]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "gdbench", *arguments], **pipes) as child:
        while child.poll() is None and not any(
            b'"slot"' in file.read_bytes() for file in out.glob("*.jsonl")
        ):
            time.sleep(0.01)
        child.send_signal(signal.SIGINT)
        stderr = child.communicate()[1]
    assert child.returncode == 130
    assert f"gdbench compare {data_file}" in stderr
    assert gdbench.load(out).meta["partial"]
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "partial" in page.lower()
    assert tmp_path.name not in page


def test_every_cli_option_is_an_api_keyword():
    options, keywords = (
        set(inspect.signature(function).parameters)
        for function in (studies.compare_variants, gdbench.compare)
    )
    assert options - keywords == {"data"}


@pytest.mark.parametrize("interactive", [False, True])
def test_progress_shows_variant_and_remaining_time(monkeypatch, capsys, interactive):
    now, output = [0.0], io.StringIO()
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    console = Console(file=output, force_terminal=interactive, force_interactive=interactive, width=120)
    with progress.ConsoleProgress(console) as listener:
        listener.start_phase("Training", 4)
        now[0] += 10
        listener.advance_progress(1, "sgd full")
    assert "Training: full batch, about 30 s left" in output.getvalue() + capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="closes a pipe")
def test_report_is_written_after_broken_pipe(data_file, tmp_path):
    arguments = ["compare", data_file, "--batch-sizes", "full", "--seeds", "1", "--out", tmp_path / "out"]
    command = [sys.executable, "-m", "gdbench", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        child.stdout.close()
    assert (child.returncode, (tmp_path / "out" / "report.html").exists()) == (0, True)
