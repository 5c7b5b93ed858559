"""Tests that need a subprocess: the disk cache, other CPU targets, page boundaries and interpreter exit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gdkernels as gk
from gdkernels.runtime.cpu import detect_target_cpu

TESTS_DIRECTORY = Path(__file__).parents[2]
ONE_UPDATE_SCRIPT = """
import sys
import numpy as np
import gdkernels as gk
problem = gk.Problem(np.ones((1, 1)), [1.0], gk.LOSSES["squared"], gk.Model(1, 1))
descent = gk.Descent(problem, gk.Method(1, 0.25))
descent.train_until(1)
print(descent.weights[0], "numba" in sys.modules)
"""
KERNEL_SAMPLE_SCRIPT = """
import sys
import gdkernels as gk
from gdkernels.runtime import cpu
if sys.argv[1:]:
    cpu.detect_target_cpu = lambda: cpu.Cpu(*map(int, sys.argv[1:]))
from kernels.checks import assert_matches_reference
shape = {"row_count": 150, "feature_count": 75}
for batch_size in (1, 70):
    assert_matches_reference("softmax", 10, "float32", gk.Method(batch_size, 0.03), **shape)
    assert_matches_reference("logistic", 1, "float64", gk.Method(batch_size, 0.03), **shape)
assert_matches_reference("softmax", 7, "float64", gk.Method(8, 0.01, gk.RULES["adam"]))
print(assert_matches_reference("softmax", 10, "float32", gk.Method(1, 0.03), sparse=True).spec.lanes)
"""
GUARD_PAGE_SCRIPT = """
import ctypes, mmap
import numpy as np
import gdkernels as gk
pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32)
guard_page = pages[len(pages) // 2 :]
X = pages[len(pages) // 2 - 7 * 3 : len(pages) // 2].reshape(7, 3)
X[:] = 1
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard_page.ctypes.data), mmap.PAGESIZE, 0) == 0
problem = gk.Problem(X, np.zeros(7), gk.LOSSES["softmax"], gk.Model(3, 10))
for batch_size in (1, 3, 7):
    descent = gk.Descent(problem, gk.Method(batch_size, 0.5))
    descent.train_until(20)
    print(gk.Evaluator(problem)(descent.weights[None]).error[0])
"""
MAIN_THREAD_EXIT_SCRIPT = """
import threading
import gdbench
def train_model():
    threading.main_thread().join()
    import numpy as np
    import gdkernels as gk
    problem = gk.Problem(np.ones((20_000, 100)), np.ones(20_000), gk.LOSSES["squared"], gk.Model(100, 1))
    thread_count = max(2, gk.count_usable_cores())
    descent = gk.Descent(problem, gk.Method(20_000, 0.001), thread_count=thread_count)
    descent.train_until(2)
    print(min(descent.thread_count, 2), descent.weights.all())
threading.Thread(target=train_model).start()
"""


def run_script(script, *arguments, **environment):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(TESTS_DIRECTORY), str(Path(gk.__file__).parents[1])]),
        **environment,
    }
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


def test_disk_cache_is_reused_until_a_source_file_changes(tmp_path):
    package_copy = shutil.copytree(
        Path(gk.__file__).parent, tmp_path / "gdkernels", ignore=shutil.ignore_patterns("*.pyc")
    )
    assert run_script(ONE_UPDATE_SCRIPT, PYTHONPATH=str(tmp_path)) == ["0.5", "True"]
    assert run_script(ONE_UPDATE_SCRIPT, PYTHONPATH=str(tmp_path)) == ["0.5", "False"]
    losses_path = package_copy / "losses.py"
    losses_path.write_bytes(losses_path.read_bytes().replace(b"2 * (z - y)", b"3.0 * (z - y)"))
    assert run_script(ONE_UPDATE_SCRIPT, PYTHONPATH=str(tmp_path)) == ["0.75", "True"]


def test_generic_cpu_matches_reference():
    assert run_script(KERNEL_SAMPLE_SCRIPT, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == ["4"]


@pytest.mark.skipif(
    detect_target_cpu().vector_bytes < 64, reason="the other tests cover this CPU's tile sizes"
)
def test_avx2_matches_reference():
    assert run_script(
        KERNEL_SAMPLE_SCRIPT, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma"
    ) == ["8"]


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_neon_and_avx512_tiles_match_reference(vector_bytes):
    """LLVM splits or joins vectors for the host, so any CPU can run any tile size."""
    assert run_script(KERNEL_SAMPLE_SCRIPT, str(vector_bytes), "32") == [str(vector_bytes // 4)]


@pytest.mark.skipif(sys.platform == "win32", reason="uses mprotect")
def test_kernels_do_not_read_past_last_row():
    assert run_script(GUARD_PAGE_SCRIPT) == ["0.0"] * 3


def test_training_works_after_main_thread_exits():
    assert run_script(MAIN_THREAD_EXIT_SCRIPT) == ["2", "True"]
