"""Time each command and public function: with an empty cache and a warm one, on small and large input."""

import os
import shlex
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

from gdbench.tracking.workloads import generate_dataset
from peers.timing import time_python

ROW_COUNTS = (200, 20_000, 200_000)
LOAD_ARRAYS = "import numpy, gdbench; X, y = numpy.load('{row_count}.npz').values()"
COMMANDS = {
    "import pandas": "-c 'import pandas'",
    "gdbench --help": "-m gdbench --help",
    "gdbench reproduce": "-m gdbench reproduce --out {out}",
}
TABLE_COMMANDS = {
    "gdbench compare FILE.csv": "-m gdbench compare {row_count}.csv --out {out}",
    "gdbench report": "-m gdbench report {out}",
    "gdbench run": "-m gdbench run {row_count}.toml --out {out}-run",
    "gdbench.load, save": "-c \"import gdbench; gdbench.load('{out}').save('{out}-copy')\"",
    "gdbench.compare": f'-c "{LOAD_ARRAYS}; gdbench.compare(X, y).headline"',
    "gdbench.fit, predict": f'-c "{LOAD_ARRAYS}; gdbench.fit(X, y).predict(X)"',
}


def time_cold_and_warm(name, arguments, row_count=0):
    with tempfile.TemporaryDirectory() as cache:
        times = []
        for state in ("cold", "warm"):
            command = shlex.split(arguments.format(row_count=row_count, out=f"{state}-{row_count}"))
            seconds, _ = time_python(*command, env={**os.environ, "GDBENCH_CACHE": cache})
            times.append(f"{seconds:.2f}")
    print(f"{name:28}{row_count or '':>8}  cold / warm seconds: {' / '.join(times)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for name, arguments in COMMANDS.items():
            time_cold_and_warm(name, arguments)
        for row_count in ROW_COUNTS:
            X, y = generate_dataset(row_count, 50, 3, "softmax")
            np.savez(f"{row_count}.npz", X=X, y=y)
            pd.DataFrame(X).add_prefix("x").assign(label=y).to_csv(f"{row_count}.csv", index=False)
            Path(f"{row_count}.toml").write_text(f'data.source = "{row_count}.npz"')
            for name, arguments in TABLE_COMMANDS.items():
                time_cold_and_warm(name, arguments, row_count)
