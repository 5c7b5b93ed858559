"""Run one part of the benchmark on a fixed number of cores."""

from importlib import import_module

import psutil

PARTS = {  # part name: (module, suffix of its `benchmark_*` function)
    **{name: ("epochs", name) for name in ("headline", "grid", "fresh", "classes", "sparse")},
    **{name: (name, name) for name in ("rules", "optimizers", "solutions", "classic", "harness")},
    **{f"networks-{name}": ("networks", name) for name in ("mnist", "small", "dense", "fresh", "compare")},
}
# By function suffix.
ALSO_ON_ONE_THREAD = {"headline", "grid", "fresh", "classes", "mnist", "small", "dense", "optimizers"}


def measure_part(part, thread_count):
    """Print and return the result rows of `part`."""
    process = psutil.Process()
    process.cpu_affinity(process.cpu_affinity()[:thread_count])  # before any library sizes its thread pool
    (module, suffix), rows = PARTS[part], []
    for row in getattr(import_module(f"peers.{module}"), f"benchmark_{suffix}")(thread_count):
        rows.append({"threads": thread_count} | row)
        if len(rows) == 1:
            print(*rows[0], sep=" | ")
        cells = (f"{value:.3g}" if isinstance(value, float) else value for value in rows[-1].values())
        print(*cells, sep=" | ", flush=True)
    return rows
