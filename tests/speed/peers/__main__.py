"""The command line: `nox -s peers`, or `python -m peers` with tests/speed on the path."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import psutil

import peers
from peers.measure import ALSO_ON_ONE_THREAD, PARTS, measure_part


def main():
    core_count = len(psutil.Process().cpu_affinity())
    parser = argparse.ArgumentParser("peers", description=peers.__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}; or networks")
    parser.add_argument("--threads", type=int, nargs="+", help="default: all cores, and one for the epochs")
    parser.add_argument("--out", type=Path, default=Path("results/peers"))
    arguments = parser.parse_args()
    networks = [part for part in PARTS if part.startswith("networks-")]
    parts = [part for name in arguments.parts for part in (networks if name == "networks" else [name])]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}; choose from {', '.join(PARTS)}")
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)

    from peers import output

    if find_spec("torch") is None:
        print("PyTorch is not installed, so it is skipped. To add it: nox -s peers -- --torch")
    for part in parts:
        rows = []
        default_counts = sorted({1, core_count}) if PARTS[part][1] in ALSO_ON_ONE_THREAD else [core_count]
        for thread_count in arguments.threads or default_counts:  # a new process, as JAX sizes its pool once
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                rows += pool.submit(measure_part, part, thread_count).result()
        output.write_results(part, rows, arguments.out)


if __name__ == "__main__":
    main()
