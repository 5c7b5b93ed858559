"""The entry points: load a path, a built-in dataset or in-memory data, and cache the preprocessed result."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy

import gdkernels as gk
from gdbench import formatting
from gdbench.config import DataSpec, Precision
from gdbench.data import datasets, readers
from gdbench.data.arrays import convert_arrays
from gdbench.data.dataset import Array, Dataset, RawDataset, is_sparse, is_table
from gdbench.data.inference.labels import find_labeled_rows
from gdbench.data.readers.files import translate_read_errors
from gdbench.data.readers.matrices import align_libsvm_indices
from gdbench.errors import InputError
from gdkernels.cache import Cache

DATASET_CACHE = Cache[Dataset]("prepared", max_bytes=4_000_000_000, max_entries=100)


def prepare_dataset(spec: DataSpec, precision: Precision) -> Dataset:
    """Return `spec.source` read and preprocessed, or memory-mapped from the cache."""
    if spec.source in datasets.SYNTHETIC_DATASETS:
        return datasets.SYNTHETIC_DATASETS[spec.source](spec, precision)
    _require_single_test_set(spec.test, spec)
    key = _compute_cache_key(spec, precision)
    if dataset := DATASET_CACHE.load(key):
        return dataset
    from gdbench.data import pipeline  # imports scipy.sparse, which a cache hit does not need

    with translate_read_errors(Path(spec.source)):
        raw = _read_from_path(spec)
        name = raw.train.name  # The script omits the directory, since a report may be published.
        if name in datasets.IMAGE_DATASET_NAMES and spec.source not in datasets.IMAGE_DATASET_NAMES:
            name = f"./{name}"
        dataset = pipeline.build_dataset(raw, spec, precision, repr(name))
    if _compute_cache_key(spec, precision) == key:  # Otherwise a file changed while it was read.
        DATASET_CACHE.store(key, dataset)
    return dataset


def prepare_arrays(
    X: Any, y: Any, spec: DataSpec, precision: Precision, test: tuple[Any, Any] | None = None
) -> Dataset:
    """Return arrays, DataFrames or sparse matrices preprocessed, without modifying or caching them.

    With `y=None`, X and `test[0]` are DataFrames that include the label column.
    """
    _require_single_test_set(test, spec)
    from gdbench.data import pipeline

    raw = _read_from_memory(X, y, spec, test)
    return pipeline.build_dataset(raw, spec, precision, "X" if y is None else "X, y")


def read(X: Any, y: Any = None, **options: Any) -> tuple[Any, Array]:
    """Return the labeled rows and their labels, as `gdbench.compare(X, y)` reads them.

    The options are `label`, `drop`, `keep`, `na_values`, `header`, `encoding`, `sheet` and `loss`.
    A source's test set is not returned.
    """
    if isinstance(X, str | os.PathLike):
        raw = _read_from_path(DataSpec(source=str(X), **options))
    else:
        raw = _read_from_memory(X, y, DataSpec(**options), None)
    rows, labels = raw.train.X, raw.train.y
    if len(indices := find_labeled_rows(raw.train)) < len(labels):
        rows, labels = rows.iloc[indices] if is_table(rows) else rows[indices], labels[indices]
    is_integral = labels.dtype.kind == "f" and np.abs(labels).max() < 2**53 and not (labels % 1).any()
    return rows, labels.astype(np.int64) if is_integral else labels


def _read_from_path(spec: DataSpec) -> RawDataset:
    with translate_read_errors(Path(spec.source)):
        if spec.source in datasets.IMAGE_DATASET_NAMES:
            readers.reject_unsupported_options(spec, set(), spec.source)
            raw = datasets.read_image_dataset(spec.source)
        else:
            raw = readers.read_source(_resolve_path(spec.source), spec)
        if spec.test is not None:
            raw = replace(raw, test=readers.read_test_split(_resolve_path(spec.test), spec, raw))
    return align_libsvm_indices(raw) if is_sparse(raw.train.X) else raw


def _read_from_memory(X: Any, y: Any, spec: DataSpec, test: tuple[Any, Any] | None) -> RawDataset:
    name, test_name = "the data", "the test data"
    if y is not None:
        readers.reject_unsupported_options(spec, readers.COLUMN_OPTIONS, "data with a separate y")
        return convert_arrays(name, X, y, spec, test, test_name)
    if not is_table(X):
        raise InputError("y is missing. It is optional only if X is a DataFrame with a label column.")
    readers.reject_unsupported_options(spec, {"label", *readers.COLUMN_OPTIONS}, "a DataFrame")
    from gdbench.data.inference.tables import RawTable, infer_dataset

    raw = infer_dataset(RawTable(name, X), spec)
    return (
        raw
        if test is None
        else replace(raw, test=infer_dataset(RawTable(test_name, test[0]), spec, raw).train)
    )


def _resolve_path(source: str) -> Path:
    path = Path(source)
    with translate_read_errors(path, ValueError, RuntimeError):
        path = path.expanduser()
        if path.is_file() or path.is_dir():
            return path.resolve() if path.name in ("", "..") else path
    names = ", ".join(datasets.IMAGE_DATASET_NAMES)
    raise InputError(f"{source!r} is neither a file, a directory, nor one of {names}.")


def _require_single_test_set(test: object, spec: DataSpec) -> None:
    if test is not None and spec.test_rows is not None:
        raise InputError("Specify either test or test_rows, not both.")


def _compute_cache_key(spec: DataSpec, precision: Precision) -> str:
    """Return a hash of the arguments, the input files, and all code that a cached dataset depends on."""
    versions = f"{np.__version__} {scipy.__version__} {gk.compute_source_digest()}"
    key = hashlib.sha256(f"{spec.model_dump()!a}{precision}{versions}".encode())
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(formatting.__file__)]
    if spec.source in datasets.IMAGE_DATASET_NAMES:
        key.update(datasets.compute_content_digest(spec.source).encode())
    else:
        paths.append(_resolve_path(spec.source))
    if spec.test is not None:
        paths.append(_resolve_path(spec.test))
    for path in paths:
        with translate_read_errors(path):
            for file in readers.list_input_files(path):
                with file.open("rb") as stream:
                    relative_path = file.relative_to(path.parent)  # A partition's directory name is data.
                    key.update(ascii(relative_path).encode() + hashlib.file_digest(stream, "sha256").digest())
    return key.hexdigest()[:32]
