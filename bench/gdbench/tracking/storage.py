"""Read and write the accuracy baseline and the history, and import pytest-benchmark's JSON.

The history has one file per recording, so no file is ever rewritten and branches never conflict.
"""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
)

from gdbench.errors import InputError
from gdbench.execution.environment import get_cpu_name, get_package_versions
from gdbench.storage.journal import compute_digest
from gdbench.tracking.accuracy import Accuracy
from gdbench.tracking.git import TrackedSuite
from gdbench.tracking.verdicts import WorkloadResult
from gdkernels.cache import write_atomically

FORMAT_VERSION = 1
BASELINE_PATH = Path("results", "baseline.json")
HISTORY_DIRECTORY = Path("results", "history")
ModelT = TypeVar("ModelT", bound=BaseModel)
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
CommitHash = Annotated[str, Field(pattern="^[0-9a-f]{7,64}$")]
# Before version 5, pytest-benchmark saved UTC without a time zone.
Timestamp = Annotated[datetime, AfterValidator(lambda time: time.replace(tzinfo=time.tzinfo or UTC))]


class VersionedRecord(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    format_version: int = FORMAT_VERSION


class CorruptRecordError(InputError):
    """A record is not valid JSON, or does not match its schema."""


def _parse_record(model: type[ModelT], text: bytes, location: str) -> ModelT:
    """Return the JSON `text` as a `model`. Error messages start with `location`."""
    try:
        version = VersionedRecord.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            message = f"{location} has format version {version}; expected at most {FORMAT_VERSION}."
            raise InputError(f"{message} Upgrade gdbench.")
        return model.model_validate_json(text)
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, details["loc"]))
        reason = f"{key}: {details['msg']}" if key else details["msg"]
        raise CorruptRecordError(f"{location} cannot be read ({reason}).") from None


def write_file(path: Path, content: bytes) -> None:
    """Write `content` atomically, and raise InputError on failure."""
    try:
        write_atomically({path: content})
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


class Baseline(VersionedRecord):
    """The committed accuracy by suite and workload name, which a check can use instead of a revision."""

    suites: dict[str, dict[str, Accuracy]]


def read_baseline(root: Path) -> Baseline:
    """Return the baseline of the repository at `root`, which is empty if the file does not exist."""
    path = root / BASELINE_PATH
    if not path.exists():
        return Baseline(suites={})
    try:
        return _parse_record(Baseline, path.read_bytes(), str(path))
    except CorruptRecordError as error:
        raise InputError(f"{error} Restore it from git, or delete it and use --update-baseline.") from None


def update_baseline(suite: TrackedSuite, accuracies: Mapping[str, Accuracy]) -> Path:
    """Replace the entries of `suite` in the baseline, keep the other suites, and return the file's path."""
    root = suite.repository.root
    baseline = Baseline(suites=read_baseline(root).suites | {suite.name: dict(accuracies)})
    write_file(root / BASELINE_PATH, baseline.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")
    return root / BASELINE_PATH


class Machine(BaseModel):
    """The machine of a recording. Times are comparable only between equal machines."""

    model_config = ConfigDict(frozen=True)

    name: str
    cpu: str
    system: str

    @classmethod
    def from_host(cls, name: str | None, hostname: str, cpu: str, system: str) -> Self:
        """Return the machine. `name` defaults to a short hash, which keeps `hostname` private."""
        return cls(name=name or compute_digest(hostname, cpu)[:8], cpu=cpu, system=system)


class Recording(VersionedRecord):
    """The fields common to the entries of one recording: the commit, the machine and its libraries."""

    suite: str
    commit: CommitHash
    dirty: bool
    committed: AwareDatetime
    recorded: AwareDatetime
    machine: Machine
    threads: int | None
    versions: dict[str, str]

    @classmethod
    def from_suite(cls, suite: TrackedSuite, machine_name: str | None) -> Self:
        """Return a recording of HEAD on this machine at the current time."""
        commit = suite.repository.resolve_commit("HEAD")
        return cls(
            suite=suite.name,
            commit=commit,
            dirty=suite.repository.is_dirty(),
            committed=suite.repository.get_commit_time(commit),
            recorded=datetime.now(UTC).replace(microsecond=0),
            machine=Machine.from_host(machine_name, platform.node(), get_cpu_name(), platform.system()),
            threads=suite.thread_count,
            versions=get_package_versions(),
        )

    def create_entries(self, results: Sequence[WorkloadResult]) -> list["HistoryEntry"]:
        """Return an entry for each result that has a measurement and did not crash."""
        entries = []
        for result in results:
            if not result.crashed and (result.seconds or result.after):
                fields = dict(self) | (asdict(result.after) if result.after else {})
                entries.append(HistoryEntry(**fields, workload=result.workload, seconds=result.seconds))
        return entries


class HistoryEntry(Recording):
    """One line of a history file: one workload at one commit."""

    workload: str
    seconds: Seconds | None
    train_cost: float | None = None
    test_error: float | None = None
    updates_to_target: float | None = None


def append_history(root: Path, entries: Sequence[HistoryEntry]) -> Path:
    """Write one recording and return its path. The name includes a content hash, so this is idempotent."""
    text = "".join(entry.model_dump_json() + "\n" for entry in entries)
    stem = f"{entries[0].recorded:%Y%m%d-%H%M%S}-{entries[0].commit[:7]}-{compute_digest(text)[:8]}"
    path = root / HISTORY_DIRECTORY / f"{stem}.jsonl"
    if not path.exists():
        write_file(path, text.encode())
    return path


def read_history(root: Path) -> tuple[list[HistoryEntry], list[str]]:
    """Return the valid entries, and an error message for each corrupt line."""
    entries, errors = [], []
    for path in sorted((root / HISTORY_DIRECTORY).glob("*.jsonl")):
        for line_number, line in enumerate(path.read_bytes().splitlines(), start=1):
            location = f"{path.relative_to(root)}, line {line_number},"
            try:
                if line.strip():
                    entries.append(_parse_record(HistoryEntry, line, location))
            except CorruptRecordError as error:
                errors.append(str(error))
    return entries, errors


class _MachineInfo(BaseModel):
    node: str
    system: str
    python_version: str
    cpu: dict[str, Any] = {}


class _CommitInfo(BaseModel):
    id: CommitHash
    time: Timestamp
    dirty: bool


class _ExtraInfo(BaseModel):
    cost: float | None = Field(default=None, validation_alias=AliasChoices("cost", "train_cost"))
    error: float | None = Field(default=None, validation_alias=AliasChoices("error", "test_error"))
    threads: int | None = None


class _Benchmark(BaseModel):
    fullname: str
    median: Seconds = Field(validation_alias=AliasPath("stats", "median"))
    extra_info: _ExtraInfo = Field(default_factory=_ExtraInfo)


class _BenchmarkRun(BaseModel):
    """The fields that are read from a JSON file of pytest-benchmark."""

    machine_info: _MachineInfo
    commit_info: _CommitInfo
    datetime: Timestamp
    version: str
    benchmarks: list[_Benchmark] = Field(min_length=1)


def read_pytest_benchmark(path: Path, machine_name: str | None) -> list[HistoryEntry]:
    """Return an entry for each benchmark in `path`, with its median time and the metrics in `extra_info`."""
    try:
        run = _parse_record(_BenchmarkRun, path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except CorruptRecordError as error:
        raise InputError(f"{error} Expected JSON that pytest-benchmark saved in a git repository.") from None
    host = run.machine_info
    machine = Machine.from_host(machine_name, host.node, str(host.cpu.get("brand_raw", "")), host.system)
    return [
        HistoryEntry(
            suite="pytest-benchmark",
            workload=benchmark.fullname,
            commit=run.commit_info.id,
            dirty=run.commit_info.dirty,
            committed=run.commit_info.time,
            recorded=run.datetime,
            machine=machine,
            threads=benchmark.extra_info.threads,
            versions={"python": host.python_version, "pytest-benchmark": run.version},
            seconds=benchmark.median,
            train_cost=benchmark.extra_info.cost,
            test_error=benchmark.extra_info.error,
        )
        for benchmark in run.benchmarks
    ]
