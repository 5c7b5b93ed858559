"""Read the formats that store matrices without column names: .npz, IDX (as in MNIST) and LIBSVM."""

import io
import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gdbench.config import DataSpec
from gdbench.data.arrays import convert_arrays
from gdbench.data.dataset import Array, RawDataset, RawSplit
from gdbench.data.limits import MAX_SPARSE_FEATURES, require_memory
from gdbench.data.readers.files import open_decompressed, read_utf8, translate_read_errors
from gdbench.data.values import quote_value, quote_values
from gdbench.errors import InputError

_NPZ_LAYOUTS = (("x_train", "y_train"), ("x", "y"), ("x_test", "y_test"))
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_IDX_PATTERN = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-.]idx\d-\w+(?:\.gz|\.bz2|\.xz)?")


def read_npz(path: Path, spec: DataSpec) -> RawDataset:
    """Return the arrays of a NumPy archive, named X and y or as in Keras. Nothing is unpickled."""
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = {member.filename.lower().removesuffix(".npy"): member for member in archive.infolist()}
        layouts = [keys for keys in _NPZ_LAYOUTS if all(key in members for key in keys)]
        if not layouts or ("x_test" in members) != ("y_test" in members):
            raise InputError(
                f"{path.name} contains {quote_values(members) or 'no array'}. It needs X and y, or x_train "
                "and y_train, with or without x_test and y_test."
            )
        keys = [key for layout in layouts if layout in (layouts[0], _NPZ_LAYOUTS[-1]) for key in layout]
        require_memory(sum(members[key].file_size for key in keys), f"Reading {path.name}")
        X, y, *test_arrays = (_read_npz_member(archive, members[key], path) for key in keys)
    test = (test_arrays[0], test_arrays[1]) if test_arrays else None
    return convert_arrays(path.name, X, y, spec, test, f"{path.name}'s test set")


def _read_npz_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> Array:
    try:
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        cause = str(error)
        if "allow_pickle" in cause:
            cause = "it contains Python objects, which are never unpickled. Save numbers or strings."
        raise InputError(f"Cannot read {quote_value(member.filename)} in {path.name}: {cause}") from error


def find_idx_files(directory: Path) -> dict[tuple[str, str], Path]:
    """Return the IDX files in `directory` by ("train" or "test", "images" or "labels")."""
    files: dict[tuple[str, str], Path] = {}
    for path in sorted(directory.iterdir()):
        if path.is_file() and not path.name.startswith(".") and (match := _IDX_PATTERN.fullmatch(path.name)):
            selected = files.setdefault((match[1].replace("t10k", "test"), match[2]), path)
            if not path.name.startswith(selected.name):  # A compressed copy of the file is no conflict.
                names = quote_values([selected.name, path.name])
                raise InputError(f"{directory.name} contains more than one dataset: {names}.")
    return files


def read_idx_directory(directory: Path, spec: DataSpec) -> RawDataset:
    files, paths = find_idx_files(directory), []
    for split in ["train", "test"] if any(split == "test" for split, _ in files) else ["train"]:
        for content, ndim in (("images", 3), ("labels", 1)):
            if (split, content) not in files:
                example = f"{split.replace('test', 't10k')}-{content}-idx{ndim}-ubyte"
                raise InputError(
                    f"The directory {directory.name} has no Parquet file, and lacks the IDX file {example}."
                )
            paths.append(files[split, content])
    return convert_idx_arrays(directory.name, [read_idx_array(path) for path in paths])


def convert_idx_arrays(name: str, arrays: list[Array]) -> RawDataset:
    """Return a dataset from training images and labels, optionally followed by test images and labels."""
    splits = []
    for split_name, X, y in zip((name, f"{name}'s test set"), arrays[::2], arrays[1::2], strict=False):
        if y.shape != X.shape[:1] or not len(X):
            raise InputError(f"{split_name} has {len(X):,} images, but labels of shape {y.shape}.")
        splits.append(RawSplit(split_name, X.reshape(len(X), -1), y))
    return RawDataset(
        splits[0],
        splits[1] if len(splits) > 1 else None,
        has_pixels=arrays[0].dtype == np.uint8,
        has_categorical_label=arrays[1].dtype == np.uint8,
    )


def read_idx_array(path: Path) -> Array:
    with open_decompressed(path) as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES or not magic[3]:
            raise InputError(f"{path.name} does not start with the IDX magic number.")
        dimensions = stream.read(4 * magic[3])
        if len(dimensions) < 4 * magic[3]:
            raise InputError(f"{path.name} is truncated inside its header.")
        shape, dtype = np.frombuffer(dimensions, ">u4").tolist(), np.dtype(_IDX_DTYPES[magic[2]])
        byte_count = math.prod(shape) * dtype.itemsize
        require_memory(2 * byte_count, f"Reading {path.name}")
        content = stream.read(byte_count + 1)
    if len(content) != byte_count:
        actual = f"is truncated after {len(content):,}" if len(content) < byte_count else "contains more"
        raise InputError(f"{path.name}: its header declares {byte_count:,} bytes of data, but it {actual}.")
    return np.frombuffer(content, dtype).reshape(shape)


def read_libsvm(path: Path, spec: DataSpec) -> RawDataset:
    """Return CSR rows with the indices as written. `align_libsvm_indices` later determines their base."""
    from scipy.sparse import csr_array

    text = read_utf8(path, spec.encoding).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    require_memory(32 * text.count(b":"), f"Reading {path.name}")
    try:
        X, y = _parse_libsvm(text)
    except ValueError as error:
        raise _locate_parse_error(text.split(b"\n"), path.name) from error
    return RawDataset(RawSplit(path.name, csr_array(X), y))


def align_libsvm_indices(raw: RawDataset) -> RawDataset:
    """Return `raw` with one feature count and index base: 0 if either split uses index 0, otherwise 1."""
    from scipy.sparse import csr_array

    splits = [raw.train] if raw.test is None else [raw.train, raw.test]
    base = int(all(split.X.indices.min(initial=1) > 0 for split in splits))
    feature_count = max(split.X.shape[1] for split in splits) - base

    def rebase_split(split: RawSplit) -> RawSplit:
        X, shape = split.X, (len(split.y), feature_count)
        return replace(split, X=csr_array((X.data, X.indices - base, X.indptr), shape))

    return replace(raw, train=rebase_split(raw.train), test=rebase_split(raw.test) if raw.test else None)


def _parse_libsvm(text: bytes) -> tuple[Any, Any]:
    from sklearn.datasets import load_svmlight_file

    index_error = ValueError(f"a feature index exceeds the limit of {MAX_SPARSE_FEATURES:,}")
    try:
        X, y = load_svmlight_file(io.BytesIO(text), zero_based=True)
    except OverflowError:
        raise index_error from None
    if X.shape[1] - 1 > MAX_SPARSE_FEATURES:
        raise index_error
    return X, y


def _locate_parse_error(lines: list[bytes], name: str) -> InputError:
    """Return an error for the first invalid line. The parser reports no line number, so bisect."""
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _get_parse_error(lines[low:middle]) else (middle, high)
    cause, line = _get_parse_error(lines[low:high]), quote_value(lines[low].decode(errors="replace"))
    return InputError(f"{name}, line {low + 1:,}: cannot parse {line} as `label index:value …`: {cause}.")


def _get_parse_error(lines: list[bytes]) -> str:
    try:
        _parse_libsvm(b"\n".join(lines))
    except ValueError as error:
        return str(error)[:200].rstrip(".")
    return ""


MATRIX_READERS = {"npz": read_npz, "idx": read_idx_directory, "libsvm": read_libsvm}
