"""Install gdbench from the wheel and from a git URL, and run it outside the checkout."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TABLE = "x,color,label\n" + "".join(f"{n % 17},{'rgb'[n % 3]},{n % 17 + n % 5 > 9}\n" for n in range(300))


def check_installation(requirement, directory):
    venv.create(directory / "env", with_pip=True)
    scripts = directory / "env" / ("Scripts" if os.name == "nt" else "bin")
    subprocess.run([scripts / "python", "-m", "pip", "install", "-q", requirement], check=True)
    packages = [marker.parent for marker in directory.glob("env/**/site-packages/gd*/py.typed")]
    assert sorted(package.name for package in packages) == ["gdbench", "gdkernels"]

    def get_mtimes():
        return {
            path: path.stat().st_mtime_ns for package in packages for path in [package, *package.rglob("*")]
        }

    initial_mtimes = get_mtimes()  # root ignores permissions, so also verify that nothing is modified
    for path in initial_mtimes:
        path.chmod(path.stat().st_mode & ~0o222)
    (directory / "table.csv").write_text(TABLE)
    environment = {**os.environ, "GDBENCH_CACHE": str(directory / "cache")}
    for command in (["reproduce"], ["compare", "table.csv"]):
        subprocess.run([scripts / "gdbench", *command], cwd=directory, env=environment, check=True)
    reports = sorted(report.parent.name for report in directory.glob("results/**/report.html"))
    assert reports == ["classic", "line", "table"], reports
    assert get_mtimes() == initial_mtimes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        dist_directory = Path(temp_directory, "dist")
        # `build` creates the wheel from the sdist, which checks both.
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", dist_directory, ROOT],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        (wheel,), (_,) = dist_directory.glob("*.whl"), dist_directory.glob("*.tar.gz")
        check_installation(wheel, Path(temp_directory, "wheel"))
        check_installation(f"git+{ROOT.as_uri()}", Path(temp_directory, "git"))
