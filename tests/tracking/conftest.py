import os
import subprocess

import pytest
from typer.testing import CliRunner

from gdbench.cli import app


class TemporaryRepository:
    """A git repository that is also the working directory."""

    def __init__(self, root):
        self.root = root
        self.run_git("init", "-q", "-b", "main")

    def run_git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        result = subprocess.run(["git", *identity, *arguments], cwd=self.root, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def write_file(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, encoding="utf-8")

    def replace_text(self, name, old, new):
        text = (self.root / name).read_text(encoding="utf-8")
        assert old in text
        self.write_file(name, text.replace(old, new))

    def commit_all(self):
        self.run_git("add", "--all")
        self.run_git("commit", "-q", "--allow-empty", "-m", "Change")
        return self.run_git("rev-parse", "HEAD")

    def snapshot_files(self):
        """Return the content and mtime of every file, including those under .git."""
        files = filter(os.path.isfile, self.root.rglob("*"))
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture
def repo(tmp_path, monkeypatch):
    root = tmp_path.resolve() / "a repository"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    return TemporaryRepository(root)


@pytest.fixture
def gdbench():
    def invoke_cli(*arguments):
        return CliRunner().invoke(
            app, list(map(str, arguments)), env={"COLUMNS": "200"}, catch_exceptions=False
        )

    return invoke_cli
