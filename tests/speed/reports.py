"""Time report rendering in one process and on all cores: reports.py DIR [DIR ...]."""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import gdbench
from gdkernels import count_usable_cores
from peers.timing import time_minimum

if __name__ == "__main__":
    for directory in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            results = gdbench.Results(gdbench.load(directory).tables, Path(scratch))
            for process_count in (1, count_usable_cores()):
                with patch("gdbench.report.rendering.choose_process_count", return_value=process_count):
                    seconds = time_minimum(results.write_report, 3)
                kilobytes = Path(scratch, "report.html").stat().st_size / 1000
                print(f"{directory}: {seconds:.2f} s in {process_count} processes, {kilobytes:.0f} kB")
