"""Test that the result of a comparison does not depend on the state of the cache."""

import numpy as np
import pytest

import gdbench
from gdbench.tracking.workloads import generate_dataset

X, Y = generate_dataset(2_000, 10, 1, "logistic")


def run_comparison(*data):
    results = gdbench.compare(*data, batch_sizes=[32], step=0.1, seeds=2, epochs=2)
    return results.meta["optimum"], list(results.runs["train_cost"])


def read_cache_files(cache_directory):
    return {path: path.read_bytes() for path in cache_directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def expected():
    """The reference result. Computing it loads the kernels, so the per-test caches contain no kernels."""
    return run_comparison(X, Y)


@pytest.fixture
def cache_directory(expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GDBENCH_CACHE", str(tmp_path / "cache"))
    np.savez("rows.npz", X=X, y=Y)
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda old: b"{}",
        lambda old: old[: len(old) // 4] + bytes(len(old) // 2) + old[len(old) // 4 + len(old) // 2 :],
    ],
    ids=["braces", "zeroed"],
)
def test_corrupt_cached_data_and_optima_are_recomputed(cache_directory, expected, corrupt_bytes):
    run_comparison("rows.npz")
    stored = read_cache_files(cache_directory)
    assert {path.parent.name for path in stored} == {"prepared", "references"}
    for path, content in stored.items():
        path.write_bytes(corrupt_bytes(content))
    assert run_comparison("rows.npz") == expected
    assert all(
        content != corrupt_bytes(stored[path]) for path, content in read_cache_files(cache_directory).items()
    )


def test_cache_path_that_is_a_file_is_ignored(cache_directory, expected):
    cache_directory.write_text("not a directory")
    assert run_comparison("rows.npz") == expected


def test_in_memory_data_is_not_cached(cache_directory):
    run_comparison(X, Y)
    assert [path.name for path in cache_directory.parent.iterdir()] == ["rows.npz"]
