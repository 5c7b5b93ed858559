"""Read a Parquet file, or a possibly partitioned directory of them."""

import base64
import re
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from gdbench.config import DataSpec
from gdbench.data.inference.tables import RawTable
from gdbench.data.limits import require_memory
from gdbench.data.readers.files import find_parquet_files, translate_read_errors
from gdbench.data.values import quote_values
from gdbench.errors import InputError
from gdbench.formatting import format_count

_SPLIT_PATTERN = re.compile(r"(?<![a-z])(train|test|val|dev|eval|holdout)(?:ing|id|idation)?(?![a-z])")


def read_table(path: Path, spec: DataSpec) -> RawTable:
    files = find_parquet_files(path) if path.is_dir() else [path]
    with translate_read_errors(path, pa.ArrowException):
        partitioning = {"partitioning": "hive", "partition_base_dir": str(path)} if path.is_dir() else {}
        dataset = pa.dataset.dataset(list(map(str, files)), **partitioning)
        fragments = list(dataset.get_fragments())
        _require_single_table(fragments, files, path.name)
        if len(schemas := [fragment.physical_schema for fragment in fragments]) > 1:
            dataset = pa.dataset.dataset(
                dataset.files, _promote_schemas([dataset.schema, *schemas]), **partitioning
            )
        arrow_types = dataset.schema.types
        sizes = [dtype.bit_width / 8 if pa.types.is_primitive(dtype) else 32 for dtype in arrow_types]
        require_memory(2 * dataset.count_rows() * sum(sizes), f"Reading {path.name}")
        table = dataset.to_table()
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        frame = table.to_pandas(self_destruct=True, types_mapper=_map_binary_type)
        pa.default_memory_pool().release_unused()
        categorical_columns = _find_categorical_columns(fragments[0].metadata.metadata or {})
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names) if index_names else frame
    frame = frame.astype({column: "category" for column in categorical_columns if column in frame.columns})
    notes = (f"The directory contains {format_count(len(files), 'Parquet file')}.",) if path.is_dir() else ()
    return RawTable(path.name, frame, notes=notes)


def _require_single_table(fragments: list[Any], files: list[Path], name: str) -> None:
    schemas = {frozenset(fragment.physical_schema.names) for fragment in fragments}
    paths = [f"{file.parent.name if '=' in file.parent.name else ''} {file.stem}".lower() for file in files]
    if len(schemas) > 1 or len({tuple(_SPLIT_PATTERN.findall(path)) for path in paths}) > 1:
        names = quote_values(file.name for file in files)
        raise InputError(f"{name} contains more than one table: {names}. Specify one of its files.")


def _promote_schemas(schemas: list[Any]) -> Any:
    """Return a schema that holds the values of all `schemas`. Arrow does not promote booleans to numbers."""
    fields = [field for schema in schemas for field in schema]
    mixed_names = {field.name for field in fields if field.type != pa.bool_() and field.type != pa.null()}
    fields = [
        f.with_type(pa.uint8()) if f.type == pa.bool_() and f.name in mixed_names else f for f in fields
    ]
    schema = pa.unify_schemas(
        [pa.schema([field]) for field in dict.fromkeys(fields)], promote_options="permissive"
    )
    return schema.with_metadata(schemas[0].metadata or {})


def _map_binary_type(dtype: Any) -> Any:
    """Return a pandas dtype for a binary Arrow type, so that bytes that are valid UTF-8 are not text."""
    if pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_fixed_size_binary(dtype):
        return pd.ArrowDtype(pa.large_binary())
    return None


def _find_categorical_columns(metadata: dict[bytes, bytes]) -> list[str]:
    """Return the dictionary columns in the stored Arrow schema. Arrow restores only those of strings."""
    if b"ARROW:schema" not in metadata:
        return []
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"])))
    return [field.name for field in schema if pa.types.is_dictionary(field.type)]
