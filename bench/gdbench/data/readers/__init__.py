"""Detect a file's format and read it. A reader's libraries are imported only when a file needs them."""

import re
from importlib import import_module
from pathlib import Path

from gdbench.config import DataSpec
from gdbench.data.arrays import require_same_container
from gdbench.data.dataset import RawDataset, RawSplit
from gdbench.data.readers.files import find_parquet_files, read_text_prefix
from gdbench.data.readers.matrices import MATRIX_READERS, find_idx_files
from gdbench.errors import InputError

SUPPORTED_FORMATS = "CSV, TSV, a workbook, Parquet, ARFF, .npz, LIBSVM or a directory of IDX files"
COLUMN_OPTIONS = {"drop", "keep", "na_values"}
OPTIONS_BY_FORMAT = {
    "delimited": {"label", "header", "encoding", *COLUMN_OPTIONS},
    "workbook": {"label", "header", "sheet", *COLUMN_OPTIONS},
    "arff": {"label", "encoding", *COLUMN_OPTIONS},
    "parquet": {"label", *COLUMN_OPTIONS},
    "npz": COLUMN_OPTIONS,
    "libsvm": {"encoding"},
    "idx": set(),
}
"""The supported options. A format that is not in MATRIX_READERS names a module with `read_table`."""

_FORMAT_BY_SUFFIX = {".parquet": "parquet", ".pq": "parquet", ".npz": "npz"} | dict.fromkeys(
    (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"
)
_LIBSVM_PAIR = r"\s+(?:qid|\d+):[^\s:]+"
_LIBSVM_PATTERN = re.compile(rf"\s*(?:[-+.\deE]+{_LIBSVM_PAIR}|\S+(?:{_LIBSVM_PAIR}){{2,}})\s*(?:#.*)?")
_ARFF_PATTERN = re.compile(r"^\s*@relation\s", re.IGNORECASE | re.MULTILINE)
_MARKUP_PATTERN = re.compile(r'\s*(<!doctype|<html|<\?xml|\{\s*"|\[\s*[\[{])', re.IGNORECASE)


def read_source(path: Path, spec: DataSpec) -> RawDataset:
    """Return the features and labels in a file or directory of any supported format."""
    file_format = _detect_format(path, spec.encoding)
    reject_unsupported_options(spec, OPTIONS_BY_FORMAT[file_format], path.name)
    return _read_dataset(path, spec, file_format, None)


def read_test_split(path: Path, spec: DataSpec, raw: RawDataset) -> RawSplit:
    """Return test rows for `raw`: the test set in `path` if it has one, or else all of its rows."""
    spec = spec.model_copy(update={"label": raw.label_name, "sheet": None})
    source = _read_dataset(path, spec, _detect_format(path, spec.encoding), raw if raw.schema else None)
    require_same_container(source.train.X, source.train.name, raw.train)
    return source.test or source.train


def _read_dataset(path: Path, spec: DataSpec, file_format: str, train: RawDataset | None) -> RawDataset:
    if file_format in MATRIX_READERS:
        return MATRIX_READERS[file_format](path, spec)
    from gdbench.data.inference.tables import infer_dataset

    arguments = [train.schema] if train and file_format == "delimited" else []
    table = import_module(f"{__name__}.{file_format}").read_table(path, spec, *arguments)
    return infer_dataset(table, spec, train)


def reject_unsupported_options(spec: DataSpec, supported_options: set[str], name: str) -> None:
    for option in sorted(set().union(*OPTIONS_BY_FORMAT.values()) - supported_options):
        if getattr(spec, option) not in (None, ()):
            purpose = "selects a column of a table, and " if option in ("label", "drop", "keep") else ""
            raise InputError(f"--{option.replace('_', '-')} {purpose}does not apply to {name}.")


def list_input_files(path: Path) -> list[Path]:
    """Return all files that reading `path` depends on."""
    return (list(find_idx_files(path).values()) or find_parquet_files(path)) if path.is_dir() else [path]


def _detect_format(path: Path, encoding: str | None) -> str:
    """Return a key of OPTIONS_BY_FORMAT."""
    if path.is_dir():
        return "parquet" if not find_idx_files(path) and find_parquet_files(path) else "idx"
    if not path.stat().st_size:
        raise InputError(f"{path.name} is empty.")
    if path.suffix.lower() in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[path.suffix.lower()]
    prefix = read_text_prefix(path, encoding)
    if not prefix.strip():
        raise InputError(f"{path.name} is empty.")
    if prefix.startswith("PAR1\x15"):
        return "parquet"
    if "\0" in prefix[:512]:
        raise InputError(
            f"{path.name} is binary, or UTF-16 text that needs --encoding utf-16. Use {SUPPORTED_FORMATS}."
        )
    if _MARKUP_PATTERN.match(prefix):
        raise InputError(f"{path.name} is HTML, XML or JSON. Use {SUPPORTED_FORMATS}.")
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if ".arff" in suffixes or _ARFF_PATTERN.search(prefix):
        return "arff"
    complete_tokens = prefix if prefix[-1].isspace() else prefix.rpartition(" ")[0]
    lines = [line for line in complete_tokens.splitlines() if ":" in line and not line.startswith("#")]
    is_libsvm = 2 * sum(bool(_LIBSVM_PATTERN.fullmatch(line)) for line in lines) > len(lines)
    return "libsvm" if is_libsvm and not suffixes & {".csv", ".tsv"} else "delimited"
