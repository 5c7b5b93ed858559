"""Start and control one worker process per source tree, each with isolated sources and compile caches."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import psutil
from filelock import FileLock
from xxhash import xxh3_64_intdigest

from gdbench.errors import InputError
from gdbench.tracking.git import Repository, TrackedSuite, get_clean_environment
from gdkernels.cache import Cache, get_cache_directory

TRACK_CACHE = Cache[dict[str, int]]("track", max_bytes=2_000_000_000, max_entries=200)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
Query = Literal["names", "accuracy", "seconds"]


@dataclass(frozen=True)
class WorkerFailure:
    """The response of a worker that raised an exception or exited."""

    reason: str
    is_input_error: bool = False
    """Whether the user's input is at fault, and not the code under test."""


class RevisionWorker:
    """The process that runs the source tree at `root`. It starts on demand and is suspended while idle."""

    def __init__(
        self,
        suite: TrackedSuite,
        root: Path,
        temp_directory: Path,
        environment: dict[str, str],
        sources: dict[str, str],
    ) -> None:
        """`sources` is the result of `_find_installed_sources`."""
        working_tree = suite.repository.root
        # The `load_jobs` of every revision reads these keys.
        paths = {"root": str(root), "working_tree": str(working_tree), "scratch": str(temp_directory)}
        settings = json.dumps(
            {**paths, "study": suite.study_path, "threads": suite.thread_count, "sources": sources}
        )
        # -P keeps the script's directory off the import path.
        self.command = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py")), settings]
        cwd = Path.cwd().resolve()
        mapped_cwd = root / cwd.relative_to(working_tree) if cwd.is_relative_to(working_tree) else root
        self.working_directory = mapped_cwd if mapped_cwd.is_dir() else root
        self.thread_count = suite.thread_count
        self.environment = environment
        self.log_path = temp_directory / f"{id(self)}.log"
        self.process: psutil.Popen | None = None
        self.process_tree: list[psutil.Process] = []

    def send_request(self, request: tuple[Query, str, int]) -> None:
        """Start or resume the process, and send it a query, a workload name and a repeat count."""
        if self.process is None:
            with self.log_path.open("wb") as log:
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                self.process = psutil.Popen(
                    self.command, bufsize=0, cwd=self.working_directory, env=self.environment, **pipes
                )
        self._call_on_processes("resume")
        with suppress(OSError):  # If the process has exited, `receive_response` reports it.
            self.process.stdin.write(json.dumps(request).encode() + b"\n")

    def receive_response(self) -> Any:
        """Return the requested value or a `WorkerFailure`, and suspend the process."""
        assert self.process is not None
        if not (line := self.process.stdout.readline()):
            exit_code = self.process.wait()
            self.stop_process()
            last_line = self.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            return WorkerFailure(f"the worker process exited with code {exit_code}. {last_line}".strip())
        # On Windows the interpreter is a child of the process that was started.
        self.process_tree = self.process_tree or [self.process, *self.process.children(recursive=True)]
        # The threads of an idle process may spin, which would slow the other worker.
        self._call_on_processes("suspend")
        response = json.loads(line)
        return WorkerFailure(**response["failure"]) if "failure" in response else response["value"]

    def stop_process(self) -> None:
        if self.process is not None:
            with self.process, suppress(psutil.NoSuchProcess):
                self.process_tree = [self.process]
                try:
                    self.process_tree += self.process.children(recursive=True)
                finally:
                    self._call_on_processes("kill")
        self.process, self.process_tree = None, []

    def set_affinity(self, cores: list[int]) -> None:
        self._call_on_processes("cpu_affinity", cores)

    def _call_on_processes(self, method_name: str, *arguments: Any) -> None:
        for process in self.process_tree:
            with suppress(psutil.NoSuchProcess):
                getattr(process, method_name)(*arguments)


def query_workers(
    workers: Sequence[RevisionWorker], query: Query, name: str = "", repeat_count: int = 1
) -> list[Any]:
    """Query all `workers` concurrently about workload `name`. Return a value or `WorkerFailure` for each."""
    for worker in workers:
        worker.send_request((query, name, repeat_count))
    return [worker.receive_response() for worker in workers]


@contextmanager
def pin_to_core(workers: Sequence[RevisionWorker], core_index: int) -> Iterator[None]:
    """Pin single-threaded `workers` to the same core, because cores can differ in speed by far over 5%."""
    if workers[0].thread_count > 1 or not hasattr(psutil.Process, "cpu_affinity"):  # macOS lacks it
        yield
        return
    cores = psutil.Process().cpu_affinity()
    for worker in workers:
        worker.set_affinity([cores[core_index % len(cores)]])
    try:
        yield
    finally:
        for worker in workers:
            worker.set_affinity(cores)


@contextmanager
def open_workers(suite: TrackedSuite, commit: str | None = None) -> Iterator[list[RevisionWorker]]:
    """Yield the worker of `commit`, if there is one, followed by the worker of the working tree.

    Their caches are outside the trees. Without a usable cache directory, they last for this check only.
    """
    with ExitStack() as stack:
        temp_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gdbench-"))).resolve()
        roots = [suite.repository.root]
        if commit is not None:
            roots.insert(0, stack.enter_context(_open_revision(suite.repository, commit, temp_directory)))
        bytecode_cache = stack.enter_context(_open_verified_cache("bytecode", temp_directory))
        is_temporary = bytecode_cache.parent == temp_directory
        environment = get_clean_environment() | dict.fromkeys(THREAD_VARIABLES, str(suite.thread_count))
        environment |= {
            "GDBENCH_CACHE": str(temp_directory / "cache" if is_temporary else get_cache_directory()),
            "PYTHONPYCACHEPREFIX": str(bytecode_cache),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        files = {root: _list_python_files(suite.repository, root) for root in roots}
        sources = {root: _find_installed_sources(files[root], suite.repository.root) for root in roots}
        workers = []
        for root in roots:
            # Numba's cache misses an edit to a helper in another file, so key it on all the tree's sources.
            digest = _compute_tree_digest(root, files[root])
            numba_cache = stack.enter_context(_open_verified_cache(digest, temp_directory))
            variables = environment | {"NUMBA_CACHE_DIR": str(numba_cache)}
            # A package that only the other tree has must not be imported from the installed copy.
            tree_sources = sources[roots[0]] | sources[roots[-1]] | sources[root]
            workers.append(RevisionWorker(suite, root, temp_directory, variables, tree_sources))
            stack.callback(workers[-1].stop_process)
        yield workers


@contextmanager
def _open_revision(repository: Repository, commit: str, temp_directory: Path) -> Iterator[Path]:
    """Yield a directory with the files of `commit`.

    Compile caches identify a file by path and mtime. The path is therefore fixed and the mtime is derived
    from the content, so that unchanged files are not compiled again.
    """
    with ExitStack() as stack:
        root = None
        if directory := TRACK_CACHE.create_subdirectory(f"revision of {repository.root!a}"):
            with suppress(OSError, InputError):  # another check holds the lock, or the disk is full
                stack.enter_context(FileLock(directory / "lock").acquire(blocking=False))
                stack.callback(shutil.rmtree, directory / "revision", ignore_errors=True)
                root = _export_revision(repository, commit, directory.resolve() / "revision")
        yield root or _export_revision(repository, commit, temp_directory / "revision")


def _export_revision(repository: Repository, commit: str, directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    repository.export_commit(commit, directory)
    for path in directory.rglob("*.py"):
        if not path.is_symlink():
            mtime = zlib.crc32(path.read_bytes()) >> 1
            os.utime(path, (mtime, mtime))
    return directory


def _list_python_files(repository: Repository, root: Path) -> list[Path]:
    """Return the Python files of the tree at `root`, relative to it."""
    files = repository.list_python_files() if root == repository.root else root.rglob("*.py")
    return sorted((root / file).relative_to(root) for file in files if (root / file).is_file())


def _compute_tree_digest(root: Path, files: Sequence[Path]) -> str:
    contents = (os.fsencode(file) + b"\0" + (root / file).read_bytes() for file in files)
    return hashlib.sha256(b"".join(contents)).hexdigest()


def _find_installed_sources(files: Sequence[Path], working_tree: Path) -> dict[str, str]:
    """Return the directory among `files` of each top-level package of which a copy is installed."""
    entries = [Path(entry).resolve() for entry in sys.path]
    libraries = [
        path for path in entries if "site-packages" in path.parts or not path.is_relative_to(working_tree)
    ]
    packages = {file.parent for file in files if file.name == "__init__.py"}
    candidates = defaultdict[str, Counter[Path]](Counter)
    for file in files:
        for directory in takewhile(lambda parent: parent not in packages, reversed(file.parents)):
            module_path = file.relative_to(directory)
            name = module_path.parts[0].removesuffix(".py")
            # `pip install .` leaves another copy in build/.
            is_copy = {"build", "site-packages"} & set(directory.parts)
            if not is_copy and any((library / module_path).is_file() for library in libraries):
                candidates[name][directory] += 1
    sources = {}
    for name in filter(
        _is_installed_locally, candidates.keys() - sys.stdlib_module_names - {"gdbench", "gdkernels"}
    ):
        (directory, file_count), *others = candidates[name].most_common(2)
        if others and others[0][1] == file_count:
            raise InputError(
                f"The installed {name} may be a copy of {directory} or {others[0][0]}. Use pip install -e."
            )
        sources[name] = str(directory)
    return sources


def _is_installed_locally(name: str) -> bool:
    """Return whether the package `name` was installed from files, and not from a package index."""
    distributions = map(metadata.distribution, metadata.packages_distributions().get(name, ()))
    return all(item.read_text("direct_url.json") or not item.read_text("RECORD") for item in distributions)


@contextmanager
def _open_verified_cache(key: str, temp_directory: Path) -> Iterator[Path]:
    """Yield the cache directory for `key`, without any file that was modified since the last check.

    Python and Numba crash on a corrupt file in their caches.
    """
    directory, checksums_key = TRACK_CACHE.create_subdirectory(key), f"checksums of {key}"
    if directory is None:
        yield temp_directory / key
        return
    expected = TRACK_CACHE.load(checksums_key)
    for name, checksum in _compute_checksums(directory).items():
        if expected is None or expected.get(name, checksum) != checksum:
            with suppress(OSError):
                (directory / name).unlink()
    TRACK_CACHE.store(checksums_key, expected or {})
    try:
        yield directory
    finally:
        TRACK_CACHE.store(checksums_key, _compute_checksums(directory))


def _compute_checksums(directory: Path) -> dict[str, int]:
    checksums = {}
    for path in directory.rglob("*"):
        with suppress(OSError):  # a directory, or a file that a concurrent check has replaced
            checksums[str(path.relative_to(directory))] = xxh3_64_intdigest(path.read_bytes())
    return checksums
