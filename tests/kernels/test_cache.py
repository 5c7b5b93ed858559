"""The disk cache (checksums, eviction, permissions and I/O errors) and atomic writes."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gdkernels.cache import Cache, stage_files, write_atomically

CACHE = Cache("values", max_bytes=1_000_000)
NUMBERS = np.arange(20_000.0)


@pytest.fixture(autouse=True, scope="module")
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GDBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GDBENCH_CACHE", str(tmp_path / "cache"))
    return CACHE.directory


@given(st.lists(arrays.arrays(arrays.integer_dtypes(endianness="="), arrays.array_shapes(min_side=0))))
def test_loaded_arrays_are_equal_aligned_and_read_only(stored):
    CACHE.store("key", {"arrays": stored})
    for expected, loaded in zip(stored, CACHE.load("key")["arrays"], strict=True):
        np.testing.assert_array_equal(loaded, expected, strict=True)
        assert loaded.size == 0 or (loaded.ctypes.data % 64 == 0 and not loaded.flags.writeable)


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: b"",
        lambda content: b"{}",
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: content[:50_000] + bytes(32_768) + content[82_768:],
        lambda content: bytes([content[0] ^ 1]) + content[1:],
    ],
    ids=["empty", "json", "shorter", "longer", "zeroed", "checksum"],
)
def test_corrupt_entry_is_recomputed_once(directory, corrupt_content):
    CACHE.store("key", NUMBERS)
    (entry,) = directory.iterdir()
    entry.write_bytes(corrupt_content(entry.read_bytes()))
    assert CACHE.get_or_compute("key", lambda: "again") == "again"
    assert CACHE.get_or_compute("key", lambda: "a third time") == "again"


def test_entry_of_another_key_is_rejected(directory):
    CACHE.store("sgd", 1)
    (sgd,) = directory.iterdir()
    CACHE.store("momentum", 2)
    (momentum,) = set(directory.iterdir()) - {sgd}
    sgd.replace(momentum)
    assert CACHE.load("momentum") is None


def test_values_are_recomputed_when_cache_path_is_a_file(directory):
    directory.parent.write_text("not a directory")
    assert [CACHE.get_or_compute("key", lambda value=value: value) for value in (1, 2)] == [1, 2]
    assert CACHE.create_subdirectory("key") is None


@pytest.mark.parametrize(("method_name", "error_code"), [("touch", errno.EROFS), ("replace", errno.ENOSPC)])
def test_failed_write_keeps_old_entry_and_no_temporary_file(directory, monkeypatch, method_name, error_code):
    def raise_os_error(*_, **__):
        raise OSError(error_code, os.strerror(error_code))

    CACHE.store("old", 1)
    monkeypatch.setattr(Path, method_name, raise_os_error)
    CACHE.store("old", 2)
    assert (CACHE.get_or_compute("new", lambda: 3), CACHE.load("old"), len(list(directory.iterdir()))) == (
        3,
        1,
        1,
    )


@pytest.mark.parametrize("cache", [Cache("values", 500_000), Cache("values", 10**9, max_entries=3)])
def test_least_recently_used_entry_is_evicted(directory, cache):
    for key in "abc":
        cache.store(key, NUMBERS)
    mapped = cache.load("b")
    for mtime, key in enumerate("abc"):
        os.utime(cache._get_path(key), (mtime, mtime))
    cache.load("a")
    cache.store("d", NUMBERS)
    assert [key for key in "abcd" if cache.load(key) is not None] == list("acd")
    np.testing.assert_array_equal(mapped, NUMBERS)


def test_oversized_value_evicts_nothing(directory):
    CACHE.store("small", 1)
    CACHE.store("large", np.zeros(200_000))
    assert (CACHE.load("small"), CACHE.load("large")) == (1, None)


def test_subdirectories_are_evicted_and_unrelated_files_are_not(directory):
    subdirectory = CACHE.create_subdirectory("key")
    (subdirectory / "file").write_bytes(bytes(2_000_000))
    (directory / "notes.txt").write_bytes(bytes(2_000_000))
    CACHE.store("other", 1)
    assert (subdirectory.exists(), (directory / "notes.txt").exists()) == (False, True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX permissions")
def test_entries_are_owner_only(directory):
    CACHE.store("key", 1)
    assert [path.stat().st_mode & 0o077 for path in (directory, *directory.iterdir())] == [0, 0]


def test_concurrent_stores_and_loads_are_safe(directory):
    def store_and_load(_):
        CACHE.store("key", NUMBERS)
        return CACHE.load("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(loaded, NUMBERS) for loaded in pool.map(store_and_load, range(16)))
    assert len(list(directory.iterdir())) == 1


def test_write_atomically_replaces_files_and_creates_directories(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    files = {tmp_path / "a": b"new", tmp_path / "inner" / ("b" * 250): b""}
    write_atomically(files)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


def test_interrupted_write_keeps_old_files_and_no_temporary_file(tmp_path):
    def write_and_interrupt():
        with stage_files(tmp_path / "a", tmp_path / "b") as [temporary_path, _]:
            temporary_path.write_bytes(b"new")
            raise KeyboardInterrupt

    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
