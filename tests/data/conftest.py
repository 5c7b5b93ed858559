"""Fixtures for the data tests."""

import pytest

from gdbench.config import DataSpec
from gdbench.data import prepare_dataset


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """An empty cache, so that no test has a cache hit from another."""
    monkeypatch.setenv("GDBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write_file


@pytest.fixture
def load_file(write_file):
    """A function that writes `content` and an optional `test` file, and returns the Dataset."""

    def load_file(content, name="table.csv", test=None, **options):
        test = test and write_file(f"test-{name}", test)
        return prepare_dataset(DataSpec(source=write_file(name, content), test=test, **options), "float64")

    return load_file


@pytest.fixture
def encode_idx():
    def encode_idx(array):
        sizes = b"".join(size.to_bytes(4, "big") for size in array.shape)
        return bytes([0, 0, 8, array.ndim]) + sizes + array.astype("u1").tobytes()

    return encode_idx
