import os
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

TIMING_COLUMNS = ["train_seconds", "eval_seconds", "seconds_to_target", "seconds", "shared_host"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Use one temporary cache for the session, its xdist workers and its subprocesses."""
    # A shell starts background jobs with Ctrl-C ignored, and the tests that send it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "GDBENCH_TEST_CACHE" not in os.environ:
        cache_directory = tempfile.TemporaryDirectory(prefix="gdbench-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(cache_directory.cleanup)
        os.environ["GDBENCH_TEST_CACHE"] = cache_directory.name
    os.environ["GDBENCH_CACHE"] = str(Path(os.environ["GDBENCH_TEST_CACHE"]).absolute())


@pytest.fixture
def problem():
    """A small regression with correlated features."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 8)) + 0.5 * rng.normal(size=(600, 1))
    return SimpleNamespace(X=X, y=X @ rng.normal(size=8) + rng.normal(size=600))


@pytest.fixture
def data_file(problem, tmp_path):
    np.savez(tmp_path / "rows.npz", X=problem.X, y=problem.y)
    return tmp_path / "rows.npz"


@pytest.fixture
def no_figures(monkeypatch):
    """Skip drawing, which takes seconds and is tested separately."""

    def write_stub_report(tables, findings, outline, directory, **options):
        (directory / "report.html").write_text("page")

    monkeypatch.setattr("gdbench.report.write_report", write_stub_report)


@pytest.fixture
def assert_same_results():
    """A function that asserts that two results agree exactly in all but their times."""

    def assert_equal_tables(actual, expected, tables=("runs", "traces", "trials", "coefficients")):
        for name in tables:
            frames = (getattr(results, name) for results in (actual, expected))
            untimed = (frame.drop(columns=TIMING_COLUMNS, errors="ignore") for frame in frames)
            pd.testing.assert_frame_equal(*untimed, check_exact=True)

    return assert_equal_tables
