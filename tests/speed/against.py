"""Time commands in the working tree and in a git revision: to the verdict and to exit, cold and warm.

python tests/speed/against.py REVISION [CASE ...]
"""

import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from verdicts import save_datasets

ROOT = Path(__file__).parents[2]
SIXTEEN_TABLES = [
    *("diamonds", "Default", "Hitters", "Caravan", "Auto", "Smarket", "Boston", "fgl", "biopsy", "ames"),
    *("attrition", "mlc_churn", "lending_club", "meats", "CPS1988", "spam7"),
]
TABLES_SCRIPT = "import gdbench\nfor data in {tables}: gdbench.run(dict(data=data)).headline"
COMPARE = ["-m", "gdbench", "compare"]
CASES = {  # Python's arguments, and the number of warm runs, of which the fastest is reported
    "small": ([*COMPARE, "Boston.csv", "--label", "medv"], 5),
    "sixteen": (["-c", TABLES_SCRIPT], 1),
    "pca": ([*COMPARE, "mnist", "--pca", "300", "--rules", "sgd,adam,saga"], 1),
    "mnist": ([*COMPARE, "mnist"], 1),
}
VERDICT = re.compile(r" wins| tie|Undecided|No variant|too short")


def time_command(arguments, tree, cache, directory):
    """Return the seconds to exit, the seconds to the verdict and its line, with the sources in `tree`."""
    paths = os.pathsep.join(str(tree / package) for package in ("bench", "kernels"))
    environment = os.environ | {"PYTHONPATH": paths, "GDBENCH_CACHE": cache, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, *arguments]
        if "compare" in arguments:
            command += ["--out", f"{output_directory}/result"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        start = time.perf_counter()
        with subprocess.Popen(command, env=environment, cwd=directory, **pipes) as child:
            matches = [(time.perf_counter() - start, line) for line in child.stdout if VERDICT.search(line)]
        total_seconds = time.perf_counter() - start
    assert child.returncode == 0, command
    return total_seconds, *(matches[0] if matches else (total_seconds, ""))


if __name__ == "__main__":
    revision, *cases = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(Path(scratch, "revision"), filter="data")
        trees = {revision: Path(scratch, "revision"), "this tree": ROOT}
        tables = list(save_datasets(scratch, SIXTEEN_TABLES).values())
        for case in cases or CASES:
            templates, warm_run_count = CASES[case]
            arguments = [template.replace("{tables}", repr(tables)) for template in templates]
            for state, run_count in (("cold", 1), ("warm", warm_run_count)):
                for tree_index, (name, tree) in enumerate(trees.items()):
                    cache = str(Path(scratch, f"{case}-{tree_index}"))
                    timings = [time_command(arguments, tree, cache, scratch) for _ in range(run_count)]
                    total_seconds, verdict_seconds, line = min(timings)
                    times = f"verdict {verdict_seconds:6.1f} s, total {total_seconds:6.1f} s"
                    print(f"{case:8}{state:6}{name:12}{times}  {line[:60].strip()}", flush=True)
