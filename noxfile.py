"""Nox sessions for the project's tasks. Arguments after `--` are passed on."""

import hashlib
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"
nox.options.sessions = ["tests", "lint"]

ROOT = Path(__file__).parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
UNSET_BLAS_OVERRIDES = {"OPENBLAS_CORETYPE": None, "OPENBLAS_L2_SIZE": None}


def install_project(session: nox.Session, *groups: str, extra: tuple[str, ...] = ()) -> None:
    """Install once, and again only when pyproject.toml changes, so that a repeat run needs no network."""
    stamp = Path(session.virtualenv.location, "installed")
    expected_digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if not stamp.exists() or stamp.read_text() != expected_digest:
        session.install("-e", ".[cluster]", *nox.project.dependency_groups(PYPROJECT, *groups), *extra)
        stamp.write_text(expected_digest)


def run_gdbench(session: nox.Session, command: str) -> None:
    install_project(session)
    session.chdir(session.invoked_from)  # resolve relative paths against the caller's directory, not Nox's
    session.run("gdbench", command, *session.posargs)


@nox.session
def reproduce(session: nox.Session) -> None:
    """Run the classic experiments."""
    run_gdbench(session, "reproduce")


@nox.session
def compare(session: nox.Session) -> None:
    """Find the variant that wins on your data: nox -s compare -- FILE."""
    run_gdbench(session, "compare")


@nox.session
def track(session: nox.Session) -> None:
    """Compare speed and accuracy with a revision: nox -s track -- --against REV."""
    run_gdbench(session, "track")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests."""
    install_project(session, "tests")
    session.run("pytest", "-n", "auto", "-p", "no:benchmark", *session.posargs)


@nox.session
def lowest(session: nox.Session) -> None:
    """Run the tests at the lowest versions that pyproject.toml allows."""
    project = PYPROJECT["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["cluster"]
    requirements += nox.project.dependency_groups(PYPROJECT, "tests")
    install_project(session, extra=tuple(requirement.replace(">=", "==") for requirement in requirements))
    session.run("pytest", "-n", "auto", "-p", "no:benchmark", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install_project(session, "lint", extra=("--no-compile",))  # most packages are only read, never imported
    session.run("ruff", "check", *session.posargs)
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def bench(session: nox.Session) -> None:
    """Run the pytest-benchmark suite, and save raw times and histograms in results/bench."""
    install_project(session, "tests")
    save_options = ("storage=results/bench", "autosave", "save-data", "histogram=results/bench/histogram")
    options = [f"--benchmark-{option}" for option in save_options]
    session.run("pytest", "tests/speed", *options, *session.posargs, env=UNSET_BLAS_OVERRIDES)


@nox.session
def peers(session: nox.Session) -> None:
    """Benchmark against tuned peers and the hardware's lower bounds: nox -s peers -- headline [--torch]."""
    install_project(session, "peers")
    arguments = [argument for argument in session.posargs if argument != "--torch"]
    if "--torch" in session.posargs:  # only on request: on Linux, pip's default is a CUDA build of several GB
        session.install(*nox.project.dependency_groups(PYPROJECT, "torch"))
    session.chdir(session.invoked_from)
    environment = UNSET_BLAS_OVERRIDES | {"PYTHONPATH": str(ROOT / "tests/speed")}
    session.run("python", "-m", "peers", *arguments, env=environment)


@nox.session
def verdicts(session: nox.Session) -> None:
    """Check the default verdict on real tables and in A/A tests: nox -s verdicts -- coverage twins tables."""
    install_project(session, "verdicts")
    session.run("python", "tests/speed/verdicts.py", *session.posargs, env=UNSET_BLAS_OVERRIDES)


@nox.session
def package(session: nox.Session) -> None:
    """Build the wheel and the sdist, and use gdbench from clean, read-only installs."""
    session.install("build")
    session.run("python", "tests/check_package.py")
