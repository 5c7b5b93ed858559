"""Open plain and compressed files, and translate read errors into an InputError that names the file."""

import bz2
import contextlib
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from gdbench.data.limits import require_memory
from gdbench.errors import InputError, OutOfMemoryError

CHUNK_BYTES = 1 << 24
BYTE_ORDER_MARK = "\ufeff"


def _open_zip_member(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise InputError(f"{path.name} contains {len(names):,} files; expected one. Extract it first.")
        return archive.open(names[0])


OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


@contextlib.contextmanager
def translate_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise I/O, decompression and memory errors, and any of `error_types`, as InputError."""
    error_types += (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise OutOfMemoryError(f"Reading {path.name} needs more memory than is available.") from None
    except error_types as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        raise InputError(f"Cannot read {path.name}: {cause}") from error


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[io.BufferedIOBase]:
    """Yield a decompressed binary stream. zipfile raises RuntimeError for a password or an unknown codec."""
    open_file = OPENERS.get(path.suffix.lower(), open)
    with translate_read_errors(path, RuntimeError), open_file(path, "rb") as stream:
        yield stream


def read_utf8(path: Path, encoding: str | None) -> bytes:
    """Return a text file decompressed and transcoded to UTF-8, without a byte-order mark."""
    operation = f"Reading {path.name}"
    with open_decompressed(path) as stream:
        require_memory(2 * path.stat().st_size, operation)
        chunks = []
        while chunk := stream.read(CHUNK_BYTES if path.suffix.lower() in OPENERS else -1):
            chunks.append(chunk)
            require_memory(2 * sum(map(len, chunks)), operation)  # The decompressed size is unknown.
    content = b"".join(chunks)
    if encoding is None and content.isascii():
        return content
    try:
        return content.decode(encoding or "utf-8").removeprefix(BYTE_ORDER_MARK).encode()
    except UnicodeDecodeError as error:
        line_number = len((content[: error.start] + b".").splitlines())
        raise InputError(
            f"{path.name}, line {line_number:,}: the text is not {encoding or 'UTF-8'}. Specify its "
            "encoding, such as --encoding cp1252 for a file from Excel on Windows."
        ) from None


def read_text_prefix(path: Path, encoding: str | None) -> str:
    """Return the first 64 KiB as text, which suffices to detect the format."""
    with open_decompressed(path) as stream:
        return stream.read(1 << 16).decode(encoding or "utf-8", "replace").removeprefix(BYTE_ORDER_MARK)


def find_parquet_files(directory: Path) -> list[Path]:
    """Return the Parquet files in `directory` and its partitions (year=2024), without metadata files."""
    files = []
    for path in sorted(directory.glob("[!._]*")):
        if path.is_dir() and "=" in path.name:
            files += find_parquet_files(path)
        elif path.is_file() and path.suffix.lower() in (".parquet", ".pq"):
            files.append(path)
    return files
