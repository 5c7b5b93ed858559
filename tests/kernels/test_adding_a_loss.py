"""Follow the manual's steps for adding a loss, on a copy of the sources."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import gdbench

ROOT = Path(__file__).parents[2]
USAGE_SCRIPT = """
import numpy as np, gdbench, gdkernels as gk, reference
from kernels.checks import LOSS_CASES, assert_matches_reference
assert ("log-cosh", 1) in LOSS_CASES
assert_matches_reference("log-cosh", 1, "float64", gk.Method(8, 0.05))
X, y = reference.generate_data(200, 4, 1, "log-cosh")
assert reference.rmse(gdbench.fit(X, y, "log-cosh", 8, 0.05).predict(X), y) < 0.6 * y.std()
results = gdbench.compare(X, y, loss="log-cosh", batch_sizes=[8], seeds=2, precision="float64")
assert results.runs["reached"].all()
"""


def test_documented_steps_add_a_working_loss(tmp_path):
    section = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("## Add a loss")[2]
    definition, formulas = map(textwrap.dedent, re.findall(r"```py\n(.*?) *```", section, re.DOTALL))
    shutil.copytree(ROOT / "kernels" / "gdkernels", tmp_path / "gdkernels")
    shutil.copy(ROOT / "tests" / "reference.py", tmp_path)

    def replace_text(path, old, new):
        text = (tmp_path / path).read_text(encoding="utf-8")
        assert text.count(old) == 1
        (tmp_path / path).write_text(text.replace(old, new), encoding="utf-8")

    replace_text("gdkernels/losses.py", "\nLOSSES:", f"\n{definition}\nLOSSES:")
    replace_text("gdkernels/losses.py", "Squared(),", "Squared(), LogCosh(),")
    replace_text("reference.py", "LOSSES = {", f"LOSSES = {{{formulas}")
    directories = tmp_path, ROOT / "tests", Path(gdbench.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, directories))}
    process = subprocess.run(
        [sys.executable, "-c", USAGE_SCRIPT], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
