"""Claim, lock, read and write a result directory, without overwriting the results of another study."""

import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock
import pandas as pd

from gdbench.errors import InputError
from gdbench.storage.journal import Header, Journal, RunRecord, translate_write_errors
from gdbench.storage.tables import (
    FORMAT_VERSION,
    Metadata,
    ResultTables,
    RunRow,
    TrialRow,
    add_missing_columns,
)
from gdkernels.cache import stage_files

METADATA_FILE, JOURNAL_FILE, LOCK_FILE = "meta.json", "journal.jsonl", ".gdbench.lock"
ARCHIVE_DIRECTORY = "earlier"
TABLE_FILES = {name: f"{name}.parquet" for name in ("runs", "traces", "trials", "coefficients")}
OUTPUT_FILES = (*TABLE_FILES.values(), "summary.csv", "summary.tex", "report.html", "figures", METADATA_FILE)


class DirectoryOccupiedError(InputError):
    """The result directory holds content that must not be replaced."""

    def __init__(self, directory: Path, conflict: str) -> None:
        super().__init__(directory, conflict)

    def __str__(self) -> str:
        directory, conflict = self.args
        return f"{directory} already holds {conflict}. Nothing was changed; choose another directory."


@dataclass(frozen=True)
class ResultStore:
    """A result directory: the journal, the tables, and superseded results under `ARCHIVE_DIRECTORY`."""

    directory: Path

    @classmethod
    @contextmanager
    def claim_directory(
        cls, directory: Path, settings: Mapping[str, Any], slots: Set[str], *, renumber: bool
    ) -> Iterator[tuple[Self, Journal]]:
        """Yield the locked store and journal of a directory that a study can create or extend.

        A study extends a directory with the same `settings` whose runs are all in its `slots`.
        With `renumber`, an occupied `directory` is skipped for `directory-2`, `directory-3` and so on.
        """
        store = cls(directory)
        with translate_write_errors(directory):
            for suffix in itertools.count(2):
                if not (renumber and store._holds_unrelated_files()):
                    conflict = store._find_conflict(store._read_journal(), settings, slots, renumber)
                    if conflict is None:
                        break
                    if not renumber:
                        raise DirectoryOccupiedError(store.directory, conflict)
                store = cls(directory.with_name(f"{directory.name}-{suffix}"))
        with store.lock():
            with translate_write_errors(store.directory):
                journal = store._read_journal()  # another process may have written before the lock was held
                if conflict := store._find_conflict(journal, settings, slots, renumber):
                    raise DirectoryOccupiedError(store.directory, conflict)
                header = Header(key="header", format_version=FORMAT_VERSION, settings=dict(settings))
                if journal.records.get("header") != header:
                    journal.append_record(header)
            yield store, journal

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and lock it. The operating system releases the lock even after a kill."""
        with ExitStack() as stack:
            with translate_write_errors(self.directory):
                self.directory.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self.directory / LOCK_FILE, blocking=False))
                except filelock.Timeout:
                    raise InputError(f"Another gdbench process is writing to {self.directory}.") from None
            yield

    @property
    def has_metadata(self) -> bool:
        return (self.directory / METADATA_FILE).exists()

    @property
    def has_journal(self) -> bool:
        return (self.directory / JOURNAL_FILE).exists()

    def find_conflicting_file(self) -> str | None:
        """Return the name of a file that writing a result would replace, preferring `METADATA_FILE`."""
        return next((name for name in reversed(OUTPUT_FILES) if (self.directory / name).exists()), None)

    def read_metadata(self) -> Metadata:
        directory, path = self.directory, self.directory / METADATA_FILE
        if not self.has_metadata:
            if self.has_journal:
                raise InputError(f"The study in {directory} has not finished. Rerun its command to resume.")
            nested_paths = sorted(directory.glob(f"*/{METADATA_FILE}"))[:3]
            hint = "".join(f" Try {nested_path.parent}." for nested_path in nested_paths)
            raise InputError(f"{directory} is not a result directory: it has no {METADATA_FILE}.{hint}")
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content["format_version"] <= FORMAT_VERSION:
                return Metadata.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is corrupt, or was not written by gdbench: {error!r}") from error
        raise self._create_version_error(content["format_version"])

    def read_tables(self) -> ResultTables:
        """Return the stored tables, with those of the study's parts."""
        meta = self.read_metadata()
        try:
            frames = {name: pd.read_parquet(self.directory / file) for name, file in TABLE_FILES.items()}
        except (OSError, ValueError) as error:
            raise InputError(f"The result in {self.directory} is corrupt: {error}") from error
        frames["runs"] = add_missing_columns(RunRow, frames["runs"])
        frames["trials"] = add_missing_columns(TrialRow, frames["trials"])
        parts = {name: ResultStore(self.directory / name).read_tables() for name in meta.parts}
        return ResultTables(meta, **frames, parts=parts)

    def write_tables(self, tables: ResultTables) -> None:
        """Replace the tables once all new ones are on disk. A result that they do not contain is archived."""
        paths = [self.directory / file for file in (*TABLE_FILES.values(), METADATA_FILE)]
        with translate_write_errors(self.directory), stage_files(*paths) as [*table_paths, metadata_path]:
            for name, path in zip(TABLE_FILES, table_paths, strict=True):
                getattr(tables, name).to_parquet(path, index=False)
            metadata_path.write_text(json.dumps(tables.meta.to_dict(), indent=2) + "\n", encoding="utf-8")
            if self.has_metadata and self._needs_archiving(tables):
                self._archive_result()

    def _read_journal(self) -> Journal:
        return Journal(self.directory / JOURNAL_FILE)

    def _holds_unrelated_files(self) -> bool:
        if not self.directory.exists() or self.has_journal:
            return False
        return self.directory.is_file() or any(path.name != LOCK_FILE for path in self.directory.iterdir())

    def _find_conflict(
        self, journal: Journal, settings: Mapping[str, Any], slots: Set[str], renumber: bool
    ) -> str | None:
        """Return a description of the content that prevents the study from using the directory, or None."""
        header = journal.get_succeeded_record("header", Header)
        try:
            if header is not None and header.format_version > FORMAT_VERSION:
                raise self._create_version_error(header.format_version)
            has_parts = self.has_metadata and bool(self.read_metadata().parts)
        except InputError:
            if renumber:
                return "an unreadable result"
            raise
        if header is None:
            return JOURNAL_FILE if journal.is_foreign_file() else self.find_conflicting_file()
        if header.format_version < FORMAT_VERSION:
            return "a study from an earlier version of gdbench"
        runs = [record for record in journal.get_records(RunRecord) if record.succeeded]
        changed_keys = [key for key, value in settings.items() if header.settings.get(key) != value]
        if changed_keys and (runs or renumber or has_parts):
            return f"a study that differs in its {', '.join(changed_keys)}"
        for run in runs:
            if run.slot not in slots:
                return f"a run that this study lacks or configures differently ({run.row.run})"
        return None

    def _create_version_error(self, version: int) -> InputError:
        return InputError(
            f"{self.directory} has format version {version}, and this gdbench reads up to "
            f"version {FORMAT_VERSION}. Upgrade gdbench to open it."
        )

    def _needs_archiving(self, new_tables: ResultTables) -> bool:
        """Return whether the stored result holds anything that `new_tables` lacks."""
        meta = self.read_metadata()
        if meta.config_hash != new_tables.meta.config_hash:
            # An interrupted study without variants holds nothing that its parts do not.
            return not meta.partial or bool(meta.variants)
        with suppress(OSError, ValueError):
            stored_runs = pd.read_parquet(self.directory / TABLE_FILES["runs"])
            return not stored_runs["run"].isin(new_tables.runs["run"]).all()
        return False

    def _archive_result(self) -> None:
        """Move the result into the next numbered archive, with copies of its parts to keep it complete."""
        candidates = (self.directory / ARCHIVE_DIRECTORY / str(number) for number in itertools.count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir(parents=True)
        for part_name, config_hash in self.read_metadata().part_config_hashes.items():
            ResultStore(self.directory / part_name)._copy_result(config_hash, archive / part_name)
        for name in OUTPUT_FILES:
            if (self.directory / name).exists():
                (self.directory / name).rename(archive / name)

    def _copy_result(self, config_hash: str, destination: Path) -> None:
        """Copy the newest result with `config_hash`, which may already have been archived."""
        archives = self.directory.glob(f"{ARCHIVE_DIRECTORY}/*")
        newest_archives = sorted(archives, key=lambda path: (len(path.name), path.name), reverse=True)
        for store in map(ResultStore, (self.directory, *newest_archives)):
            if store.has_metadata and store.read_metadata().config_hash == config_hash:
                ignore = shutil.ignore_patterns(ARCHIVE_DIRECTORY, JOURNAL_FILE, ".*")
                shutil.copytree(store.directory, destination, ignore=ignore)
                return
