"""The append-only journal, with one JSON line per finished unit of work, and the schemas of its records."""

import base64
import contextlib
import hashlib
import io
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from gdbench.errors import InputError
from gdbench.storage.tables import RunRow, TrialRow

FSYNC_INTERVAL_SECONDS = 1.0


class BaseRecord(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    key: str
    """A digest of all inputs that determine the record."""

    @property
    def succeeded(self) -> bool:
        """Whether the record can be reused. Failed work is retried when the study resumes."""
        return True


class Header(BaseRecord):
    kind: Literal["header"] = "header"
    format_version: int
    settings: dict[str, Any]


class Reference(BaseModel):
    """The solution that gaps are measured against, and the scales that initialize step-size tuning."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    start_cost: float
    """The cost of the best constant model."""
    cost: float
    gradient_norm: float
    test_error: float
    informative: bool
    curvature: float
    row_curvature: float
    adaptive_step_scale: float
    """An initial step size for a rule that changes each weight by about the step size."""
    validation_costs: tuple[float, float] | None = None
    """The constant model's and the reference's, if the gap refers to the validation cost."""
    baselines: dict[str, dict[str, float]] = {}

    @property
    def cost_range(self) -> float:
        """The cost difference of a gap of 1. It is positive even if the features explain nothing."""
        return max(self.start_cost - self.cost, 1e-12 * self.start_cost, 1e-300)


class ReferenceRecord(BaseRecord):
    kind: Literal["reference"] = "reference"
    reference: Reference
    weights: str
    seconds: float


class TrialRecord(BaseRecord):
    kind: Literal["trial"] = "trial"
    row: TrialRow
    score: float
    """Tuning selects the settings with the lowest mean score."""

    @property
    def succeeded(self) -> bool:
        return self.row.status != "failed"


class RunRecord(BaseRecord):
    kind: Literal["run"] = "run"
    slot: str
    """Identifies the variant's settings and the seed, independently of the other variants."""
    row: RunRow
    cpu: str
    trace: dict[str, list[float]] = {}
    weights: str | None = None

    @property
    def succeeded(self) -> bool:
        return self.row.status != "failed"


Record: TypeAlias = Header | ReferenceRecord | TrialRecord | RunRecord
RecordT = TypeVar("RecordT", bound=BaseRecord)
_RECORD_ADAPTER: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])


class Journal:
    """The records of one result directory. Without a `path`, they are kept in memory only."""

    def __init__(self, path: Path | None = None) -> None:
        self.records: dict[str, Record] = {}
        self._path = path
        self._last_fsync_time = time.monotonic()
        if path is not None and path.exists():
            with path.open("rb") as lines:
                for line in lines:
                    # A line truncated by a crash or a full disk is invalid JSON, and its work is repeated.
                    with contextlib.suppress(ValueError):
                        record = parse_record(line)
                        self.records[record.key] = record  # a later record replaces an earlier one

    def append_record(self, record: Record) -> None:
        if self._path is not None:
            with translate_write_errors(self._path.parent), self._path.open("ab") as file:
                # The newline comes first, so that a record never continues a truncated line.
                file.write(b"\n" + record.model_dump_json().encode())
                file.flush()
                # A flush survives a kill. An fsync survives a power loss, but takes longer than a short run.
                if time.monotonic() - self._last_fsync_time > FSYNC_INTERVAL_SECONDS:
                    os.fsync(file.fileno())
                    self._last_fsync_time = time.monotonic()
        self.records[record.key] = record

    def is_foreign_file(self) -> bool:
        """Return whether another program wrote the file. A journal is empty or starts with a blank line."""
        if self._path is None or not self._path.exists():
            return False
        with self._path.open("rb") as file:
            return file.read(2) not in (b"", b"\n", b"\n{")

    def get_succeeded_record(self, key: str, record_type: type[RecordT]) -> RecordT | None:
        record = self.records.get(key)
        return record if isinstance(record, record_type) and record.succeeded else None

    def get_records(self, record_type: type[RecordT]) -> list[RecordT]:
        return [record for record in self.records.values() if isinstance(record, record_type)]


def parse_record(line: str | bytes) -> Record:
    return _RECORD_ADAPTER.validate_json(line)


def compute_digest(*values: Any) -> str:
    """Return 20 hexadecimal digits of the SHA-256 of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]


def encode_array(array: NDArray[Any]) -> str:
    """Return `array` in the NPY format, encoded as base64."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(buffer.getvalue()).decode()


def decode_array(text: str) -> NDArray[np.float64]:
    return np.asarray(np.load(io.BytesIO(base64.b64decode(text))))


@contextlib.contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into an `InputError` that names `directory`."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"Cannot write to {directory}: {reason}. Its existing files are intact.") from error
