"""Read a git repository without modifying its working tree, its index or anything under `.git`."""

import os
import subprocess
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from gdbench.errors import InputError

# Git sets these for hooks. They would point every command at the hook's directory and its temporary index.
HOOK_VARIABLES = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")


def get_clean_environment() -> dict[str, str]:
    """Return the environment without `HOOK_VARIABLES`."""
    return {name: value for name, value in os.environ.items() if name not in HOOK_VARIABLES}


def _run_git(directory: Path, *arguments: str, error: str, **variables: str) -> str:
    """Return the output of a git command. If it fails, raise an InputError that starts with `error`."""
    # Without these two options, even read-only commands may write under .git.
    command = ["git", "--no-optional-locks", "-c", "core.splitIndex=false", *arguments]
    environment = get_clean_environment() | variables
    try:
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    except FileNotFoundError:
        raise InputError("Tracking requires git, which is not on the PATH.") from None
    if result.returncode:
        raise InputError(f"{error}\n{os.fsdecode(result.stderr)}".strip())
    return os.fsdecode(result.stdout).rstrip("\n")


@dataclass(frozen=True)
class Repository:
    """A git working tree."""

    root: Path

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Return the repository that contains `directory`."""
        error = f"{directory} is not inside a git repository, which tracking requires."
        return cls(Path(_run_git(directory, "rev-parse", "--show-toplevel", error=error)).resolve())

    def resolve_commit(self, revision: str) -> str:
        """Return the full commit hash of a branch, tag or other revision."""
        error = (
            f"Unknown revision {revision!r}: expected a commit, branch or tag of {self.root}. "
            "Check its spelling; in a shallow clone, fetch it first."
        )
        name = f"{revision}^{{commit}}"
        return _run_git(self.root, "rev-parse", "--verify", "--quiet", "--end-of-options", name, error=error)

    def get_commit_time(self, commit: str) -> datetime:
        arguments = ("log", "-1", "--no-show-signature", "--format=%cI", commit)
        return datetime.fromisoformat(_run_git(self.root, *arguments, error=f"Cannot read commit {commit}."))

    def is_dirty(self) -> bool:
        """Return whether tracked files differ from HEAD, except in results/, which affects no measurement."""
        arguments = ("status", "--porcelain", "--untracked-files=no", "--", ":!results")
        return bool(_run_git(self.root, *arguments, error="Cannot read the status of the working tree."))

    def is_bisecting(self) -> bool:
        arguments = ("rev-parse", "--git-path", "BISECT_START")
        return (self.root / _run_git(self.root, *arguments, error="Cannot read the repository.")).exists()

    def list_python_files(self) -> list[str]:
        """Return the working tree's Python files that git does not ignore, relative to the root."""
        arguments = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py")
        return _run_git(self.root, *arguments, error="Cannot list the working tree.").split("\0")[:-1]

    def export_commit(self, commit: str, directory: Path) -> None:
        """Write the files of `commit` into `directory`."""
        directory.mkdir(parents=True)
        # Use a temporary index, because `git archive` would omit files marked `export-ignore`.
        index_path, error = f"{directory}.index", f"Cannot export commit {commit}."
        checkout = ("checkout-index", "--all", f"--prefix={directory.as_posix()}/")
        for arguments in (("read-tree", commit), checkout):
            _run_git(self.root, *arguments, error=error, GIT_INDEX_FILE=index_path)


@dataclass(frozen=True)
class TrackedSuite:
    """The workloads to track in a repository: a study's variants, or gdbench's kernels."""

    repository: Repository
    study_path: str | None = None
    """Relative to the repository's root. None selects the kernels."""
    thread_count: int = 1

    @property
    def name(self) -> str:
        return os.fsencode(self.study_path or "kernels").decode(errors="backslashreplace")
