"""Run the manual's examples, and check its links.

On each page, in order: a block with a title is saved as that file, `python` blocks run in one namespace,
and each line of a `bash` block must succeed. Other blocks, such as `sh`, are not run.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def read_examples(page):
    """Return (language, title, text) of each code block of `page` that is saved or run."""
    blocks = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [block for block in blocks if block[1] or block[0] in ("python", "bash")]


@pytest.mark.parametrize("page", [page for page in PAGES if read_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    namespace = {}
    for language, title, text in read_examples(page):
        if title:
            Path(title).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        else:
            for program, *arguments in filter(
                None, (shlex.split(line, comments=True) for line in text.splitlines())
            ):
                process = subprocess.run([shutil.which(program, path=path), *arguments], capture_output=True)
                assert process.returncode == 0, (arguments, process.stdout, process.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_files_named_in_architecture_exist():
    file_names = re.findall(
        r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    )
    roots = [ROOT / "bench" / "gdbench", ROOT / "kernels", ROOT]
    assert len(file_names) > 10
    assert [name for name in file_names if not any((root / name).exists() for root in roots)] == []
