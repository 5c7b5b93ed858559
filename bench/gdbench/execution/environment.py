"""The machine, installation and code that a study runs on, and the settings that key its stored work."""

import hashlib
import platform
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gdkernels as gk
from gdbench.config import Study
from gdbench.data import Dataset
from gdbench.storage.journal import compute_digest

RECORDED_PACKAGES = ("gdbench", "numba", "llvmlite", "numpy", "scipy", "pandas", "scikit-learn")
RESULT_AFFECTING_SOURCES = (
    "comparison/*.py",
    "execution/*.py",
    "experiments/fixed_step.py",
    "plugins/*.py",
    "training/*.py",
)
"""Glob patterns under the package, for the code that determines a result or its time."""
_EXTENSIBLE_STUDY_KEYS = {
    *("name", "data", "sets", "sweep", "variants", "tune"),
    *("seeds", "precise_ratios", "seed", "first_seed", "track"),
}


@cache
def get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def get_host_id() -> str:
    """Return a short hash that identifies this machine without naming it, since reports get shared."""
    return compute_digest(platform.node(), get_cpu_name())[:8]


@cache
def get_package_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in RECORDED_PACKAGES}


@cache
def get_git_commit() -> str | None:
    """Return gdbench's commit, or None unless it runs from a checkout."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


@cache
def compute_code_digest() -> str:
    """Return a digest that changes with any code that determines a result or its time."""
    package = Path(__file__).parents[1]
    files = sorted(file for pattern in RESULT_AFFECTING_SOURCES for file in package.glob(pattern))
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return compute_digest(sources, gk.compute_source_digest(), version("numba"), version("numpy"))


def get_shared_settings(study: Study, dataset: Dataset | None) -> dict[str, Any]:
    """Return what every run depends on. Seeds and variants are excluded, so that they can be added later."""
    data = dataset and compute_digest(dataset.digest, dataset.loss, dataset.label_mean, dataset.label_scale)
    settings = study.model_dump(mode="json", exclude=_EXTENSIBLE_STUDY_KEYS)
    return settings | {"precision": study.dtype, "data": data, "code": compute_code_digest()}


@cache
def derive_shuffle_seed(seed: int, variant_name: str = "") -> int:
    """Return a 32-bit seed that is specific to the variant, and independent of the study's other variants."""
    return int(compute_digest(seed, variant_name), 16) % 2**32
