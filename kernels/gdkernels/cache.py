"""The disk cache for kernels, prepared data and optima, and the atomic, checksummed files it consists of."""

import hashlib
import mmap
import os
import pickle
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import platformdirs
from xxhash import xxh3_128

T = TypeVar("T")
CHECKSUM_BYTES = 16
FOOTER_SIZE_BYTES = 8
ALIGNMENT = 64  # each array starts on a cache line
# Only files with these names are evicted, because GDBENCH_CACHE may be a directory that holds other files.
ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{16,}(\.json)?|\.?draft-\w+")


def get_cache_directory() -> Path:
    return Path(os.environ.get("GDBENCH_CACHE") or platformdirs.user_cache_dir("gdbench")).absolute()


@cache
def compute_source_digest() -> str:
    """Return a hash of this package's source files, for the cache keys of kernels and of their results."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@contextmanager
def stage_files(*targets: Path) -> Iterator[list[Path]]:
    """Yield a temporary path for each target, and rename them to the targets, in order, on success."""
    paths = [target.with_name(f".draft-{os.urandom(6).hex()}{target.suffix}") for target in targets]
    try:
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
        yield paths
        for path, target in zip(paths, targets, strict=True):
            path.replace(target)
    finally:
        for path in paths:
            with suppress(OSError):
                path.unlink()


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Write the content of each path. No file is replaced until all are written."""
    with stage_files(*files) as paths:
        for path, content in zip(paths, files.values(), strict=True):
            path.write_bytes(content)


class ChecksummedPickle:
    """A serialized value whose arrays can be memory-mapped on loading.

    The file layout is: checksum, arrays, footer (the pickle and the arrays' byte ranges), footer size.
    The checksum also covers `key`, so a file that is loaded under another key counts as corrupt.
    """

    def __init__(self, value: object, key: str = "") -> None:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self._key = key
        self._chunks: list[bytes | memoryview] = []
        byte_ranges, end = [], CHECKSUM_BYTES
        for buffer in map(pickle.PickleBuffer.raw, buffers):
            padding = -end % ALIGNMENT
            self._chunks += [bytes(padding), buffer]
            start, end = end + padding, end + padding + len(buffer)
            byte_ranges.append((start, end))
        footer = pickle.dumps((pickled, byte_ranges))
        self._chunks += [footer, len(footer).to_bytes(FOOTER_SIZE_BYTES)]
        self.size = end + len(footer) + FOOTER_SIZE_BYTES

    def write(self, path: Path) -> None:
        checksum = xxh3_128(self._key.encode())
        for chunk in self._chunks:
            checksum.update(chunk)
        with stage_files(path) as [temporary_path]:
            temporary_path.touch(mode=0o600)  # it may hold the user's data
            with temporary_path.open("wb") as stream:
                stream.writelines([checksum.digest(), *self._chunks])


def load_checksummed_pickle(path: Path, key: str = "") -> Any:
    """Return the stored value, with read-only arrays. Raise OSError or ValueError for an invalid file."""
    with path.open("rb") as stream:
        # Unpickling executes code, so another user's file cannot be trusted.
        if hasattr(os, "geteuid") and os.fstat(stream.fileno()).st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{path} is owned by another user.")
        content = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    checksum = xxh3_128(key.encode())
    checksum.update(content[CHECKSUM_BYTES:])
    if checksum.digest() != content[:CHECKSUM_BYTES]:
        raise ValueError(f"{path} is corrupt: its checksum does not match.")
    footer_size = int.from_bytes(content[-FOOTER_SIZE_BYTES:])
    pickled, byte_ranges = pickle.loads(content[-FOOTER_SIZE_BYTES - footer_size : -FOOTER_SIZE_BYTES])
    return pickle.loads(pickled, buffers=[content[start:end] for start, end in byte_ranges])


@dataclass(frozen=True)
class Cache(Generic[T]):
    """A size-bounded LRU cache of picklable values in the subdirectory `name` of the cache directory.

    Loaded arrays are memory-mapped and read-only. A key must cover all inputs of its value, including code.
    No method raises on an I/O error.
    """

    name: str
    max_bytes: int
    max_entries: int = 2_000

    @property
    def directory(self) -> Path:
        return get_cache_directory() / self.name

    def get_or_compute(self, key: str, compute_value: Callable[[], T]) -> T:
        """Return the cached value, or compute, store and return it."""
        value = self.load(key)
        if value is None:
            value = compute_value()
            self.store(key, value)
        return value

    def load(self, key: str) -> T | None:
        """Return the cached value, or None if the entry is missing or corrupt."""
        path = self._get_path(key)
        try:
            value: T = load_checksummed_pickle(path, key)
        except Exception:  # a pickle written by other library versions can raise anything
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def store(self, key: str, value: T) -> None:
        entry = ChecksummedPickle(value, key)
        if entry.size <= self.max_bytes:
            with suppress(OSError):
                self._evict_entries(entry.size)
                entry.write(self._get_path(key))

    def create_subdirectory(self, key: str) -> Path | None:
        """Return a writable directory, or None on failure. It is evicted like any other entry."""
        path = self._get_path(key)
        try:
            self._evict_entries(0)
            path.mkdir(exist_ok=True)
            os.utime(path)
        except OSError:
            return None
        return path if os.access(path, os.W_OK) else None

    def _get_path(self, key: str) -> Path:
        return self.directory / hashlib.sha256(key.encode()).hexdigest()[:32]

    def _evict_entries(self, new_entry_bytes: int) -> None:
        """Remove the least recently used entries until a new one fits. Existing memory maps stay valid."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries, total_bytes = [], new_entry_bytes
        for path in (path for path in self.directory.iterdir() if ENTRY_NAME_PATTERN.fullmatch(path.name)):
            with suppress(OSError):  # another process has just removed it
                files = path.rglob("*") if path.is_dir() else [path]
                entries.append((path.stat().st_mtime_ns, sum(file.lstat().st_size for file in files), path))
        for entry_count, (_, entry_bytes, path) in enumerate(sorted(entries, reverse=True), 1):
            total_bytes += entry_bytes
            if total_bytes > self.max_bytes or entry_count >= self.max_entries:
                shutil.rmtree(path, ignore_errors=True)
                with suppress(OSError):
                    path.unlink()
