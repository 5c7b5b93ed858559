"""The machine: SIMD registers, core counts, available memory, and a run's default thread count."""

import multiprocessing
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

CACHE_LINE_BYTES = 64
CGROUP_ROOT = Path("/sys/fs/cgroup")
NUMBA_CONFIG_PATH = Path(".numba_config.yaml")
WORKER_THREAD_NAME = "gdkernels"  # of the threads that a ThreadTeam starts
_CLAIMS: list[int] = []  # the thread count of each active run in this process
_BLAS_LIMITS: list[Any] = []
_CLAIMS_LOCK = threading.RLock()


class Cpu(NamedTuple):
    vector_bytes: int
    register_count: int


class InsufficientMemoryError(ValueError, MemoryError):
    """An operation was rejected before it allocated more memory than is available."""


@cache
def read_numba_settings() -> dict[str, Any]:
    """Return the NUMBA_* settings as Numba resolves them, without importing it."""
    settings = {}
    if NUMBA_CONFIG_PATH.is_file():
        import yaml

        entries = yaml.safe_load(NUMBA_CONFIG_PATH.read_bytes()) or {}
        settings = {f"NUMBA_{name.upper()}": value for name, value in entries.items()}
    return settings | {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}


def get_cpu_features() -> str:
    """Return the LLVM features that Numba targets, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override."""
    import llvmlite.binding as llvm

    if (features := read_numba_settings().get("NUMBA_CPU_FEATURES")) is not None:
        return str(features)
    if str(read_numba_settings().get("NUMBA_CPU_NAME")).lower() != "generic":
        with suppress(RuntimeError):  # LLVM cannot query every CPU
            return str(llvm.get_host_cpu_features().flatten())
    return ""


@cache
def detect_target_cpu() -> Cpu:
    features = get_cpu_features().split(",")
    if "+avx512f" in features:
        return Cpu(64, 32)
    if "+avx" in features:
        return Cpu(32, 16)
    return Cpu(16, 32 if platform.machine().lower() in ("aarch64", "arm64") else 16)


@cache
def count_usable_cores() -> int:
    """Return the number of logical cores that this process may use, respecting a container's quota."""
    try:
        import joblib
    except RuntimeError:  # it cannot be imported once the main thread has exited
        return 1
    return int(joblib.cpu_count(only_physical_cores=False))


@cache
def count_physical_cores() -> int:
    """Return the number of usable cores that share no execution units, and so can be timed concurrently."""
    try:  # only Linux reports which of the allowed cores are hyperthread siblings
        directories = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology") for cpu in os.sched_getaffinity(0)]
        core_count = len({(directory / "thread_siblings_list").read_bytes() for directory in directories})
    except (AttributeError, OSError):
        import psutil

        core_count = psutil.cpu_count(logical=False) or count_usable_cores()
    return min(core_count, count_usable_cores())


def get_default_thread_count() -> int:
    """Return the number of unclaimed physical cores. Kernel threads spin, so oversubscription is slow."""
    core_count = min([count_physical_cores(), *_get_thread_limits()])
    if multiprocessing.parent_process() is not None and "OMP_NUM_THREADS" not in os.environ:
        return 1  # a worker in a process pool of unknown size
    free_count = core_count - sum(_CLAIMS)
    if threading.current_thread() is not threading.main_thread():
        # A thread pool starts its threads one at a time, so the first must leave cores for a second.
        pool_size = sum(thread.name != WORKER_THREAD_NAME for thread in threading.enumerate()) - 1
        free_count = min(free_count, core_count // max(2, pool_size))
    return max(1, free_count)


@contextmanager
def claim_threads(thread_count: int | None) -> Iterator[int]:
    """Yield `thread_count`, or the default for None, and subtract it from the default of concurrent runs."""
    with _CLAIMS_LOCK:
        thread_count = thread_count or get_default_thread_count()
        _CLAIMS.append(thread_count)
    try:
        yield thread_count
    finally:
        _CLAIMS.remove(thread_count)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is global, so the last concurrent block to exit restores it."""
    with _CLAIMS_LOCK:
        _BLAS_LIMITS.append(_get_threadpool_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _CLAIMS_LOCK:
            _BLAS_LIMITS.pop().restore_original_limits()


def _get_thread_limits() -> list[int]:
    """Return threadpoolctl's limits, and OMP_NUM_THREADS, which joblib and Dask set in their workers."""
    limits = [library.num_threads for library in _get_threadpool_controller().lib_controllers]
    outermost_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if outermost_limit.isdecimal():
        limits.append(int(outermost_limit))
    return [limit for limit in limits if limit]


@cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def require_memory(byte_count: float, operation: str) -> None:
    """Raise InsufficientMemoryError unless `byte_count` bytes are available for `operation`."""
    if byte_count > (available_bytes := _get_available_memory()):
        raise InsufficientMemoryError(
            f"{operation} needs {byte_count / 1e6:,.0f} MB of memory, "
            f"but only {available_bytes / 1e6:,.0f} MB is available."
        )


def _get_available_memory() -> int:
    """Return the bytes available under physical memory, cgroup limits and `ulimit -v`."""
    import psutil

    available_bytes = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            available_bytes.append(limit - process.memory_info().vms)
        available_bytes += _get_available_cgroup_memory()
    return max(0, min(available_bytes))


def _get_available_cgroup_memory() -> list[int]:
    """Return the bytes available in this process's cgroup and its ancestors. Page cache is reclaimable."""
    try:
        cgroup = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
    except OSError:
        cgroup = Path()
    cgroups = [(CGROUP_ROOT / path, "memory.max", "anon") for path in (cgroup, *cgroup.parents)]
    cgroups.append((CGROUP_ROOT / "memory", "memory.limit_in_bytes", "total_rss"))  # cgroup v1
    available_bytes = []
    for directory, limit_file, usage_key in cgroups:
        try:
            usage = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            available_bytes.append(int((directory / limit_file).read_text()) - int(usage[usage_key]))
        except (OSError, ValueError, KeyError):  # The cgroup does not exist, or its limit is "max".
            continue
    return available_bytes
