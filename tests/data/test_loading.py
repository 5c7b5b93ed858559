"""The dataset cache, and datasets shared between processes."""

import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from gdbench.config import DataSpec
from gdbench.data import loading, pipeline, prepare_arrays, prepare_dataset, share_dataset

TABLE = "x,kind,label\n" + "".join(f"{i}.5,{'ab'[i % 2]},{i % 3}\n" for i in range(30))


@pytest.fixture
def build_calls(monkeypatch):
    """A list with one entry per cache miss."""
    calls, build = [], pipeline.build_dataset
    monkeypatch.setattr(pipeline, "build_dataset", lambda *arguments: calls.append(1) or build(*arguments))
    return calls


def create_dataset(seed=0, container=np.asarray):
    X = np.random.default_rng(seed).random((20, 3))
    return prepare_arrays(container(X), X.sum(1), DataSpec(), "float32")


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_shared_dataset_is_memory_mapped_and_its_file_is_deleted(container, cache_directory):
    original = create_dataset(container=container)
    with share_dataset(original) as handle:
        mapped = pickle.loads(pickle.dumps(handle)).load_dataset()
    for field in dataclasses.fields(original):
        expected, actual = getattr(original, field.name), getattr(mapped, field.name)
        assert type(expected) is type(actual)
        assert (expected != actual).sum() == 0 if hasattr(expected, "shape") else expected == actual
    assert not (mapped.X if container is np.asarray else mapped.X.data).flags.writeable
    assert not handle.content.exists()
    assert not cache_directory.exists()


def test_cache_is_invalidated_only_by_changed_input(build_calls, write_file):
    spec = DataSpec(source=write_file("t.csv", TABLE), test=write_file("u.csv", TABLE))
    original = prepare_dataset(spec, "float32")
    assert (prepare_dataset(spec, "float32").notes, len(build_calls)) == (original.notes, 1)
    assert prepare_dataset(spec, "float64").X.dtype == np.float64
    assert prepare_dataset(spec.model_copy(update={"pca": 1}), "float32").X.shape == (30, 1)
    digests = {original.digest}
    for path in (spec.source, spec.test):
        before = Path(path).stat()
        write_file(path, TABLE.replace("29.5,", "92.5,"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        digests.add(prepare_dataset(spec, "float32").digest)
    assert len(digests) == 3


def test_code_change_invalidates_cache(build_calls, load_file, write_file, monkeypatch):
    for code in ("old", "old", "new"):
        monkeypatch.setattr(loading, "__file__", write_file("package/loading.py", code))
        load_file(TABLE)
    assert len(build_calls) == 2


def test_corrupt_cache_entry_is_replaced(build_calls, load_file, cache_directory):
    expected = np.array(load_file(TABLE).X)
    (entry,) = cache_directory.glob("prepared/*")
    entry.write_bytes(entry.read_bytes().replace(expected[3:9].tobytes(), bytes(expected[3:9].nbytes)))
    assert np.array_equal(load_file(TABLE).X, expected)
    load_file(TABLE)
    assert len(build_calls) == 2


def test_unwritable_cache_directory_is_ignored(load_file, cache_directory):
    cache_directory.write_text("not a directory")
    assert load_file(TABLE).X.shape == (24, 3)


def test_cache_hit_imports_no_reader(write_file):
    path = write_file("t.csv", TABLE)
    prepare_dataset(DataSpec(source=path), "float32")
    script = """
import sys
from gdbench.data import prepare_dataset
from gdbench.config import DataSpec
prepare_dataset(DataSpec(source=sys.argv[1]), "float32")
heavy = {"mlxtend", "numba", "pandas", "pooch", "pyarrow", "scipy.sparse", "sklearn"}
print(sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "[]"
