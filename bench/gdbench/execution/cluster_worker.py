"""The code that runs on a Dask worker: it holds one study's data, and executes its jobs one at a time."""

import ctypes
import json
import os
import platform
import signal
import threading
from typing import Any, NamedTuple

from distributed import WorkerPlugin, get_worker

import gdkernels as gk
from gdbench.config import Study
from gdbench.data import SharedDatasetHandle
from gdbench.errors import InputError
from gdbench.execution.context import ExecutionContext
from gdbench.execution.environment import compute_code_digest, get_host_id
from gdbench.execution.jobs import Job
from gdbench.storage.journal import Record

_MALLOPT_SETTINGS = {-1: 64 << 20, -3: 32 << 20}
"""M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, at the maximum to which glibc raises them by default."""
_JOB_LOCK = threading.Lock()
"""Two concurrent studies on one worker would distort each other's times."""


class WorkerInfo(NamedTuple):
    host: str
    cpu_affinity: tuple[int, ...]
    """Empty where the system does not report it."""
    core_count: int
    code_digest: str


def get_worker_info() -> WorkerInfo:
    affinity = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return WorkerInfo(get_host_id(), tuple(affinity), gk.count_physical_cores(), compute_code_digest())


class StudyPlugin(WorkerPlugin):
    """Carries the data. Dask sends a plugin to late workers too; scattered data is lost with its worker."""

    def __init__(self, study: Study, data: SharedDatasetHandle, has_intercept: bool, is_local: bool) -> None:
        self.study, self.data, self.has_intercept, self.is_local = study, data, has_intercept, is_local
        self.context: ExecutionContext | None = None
        self.is_cancelled = False

    def setup(self, worker: Any) -> None:
        # Under the allocator settings of Dask's nanny, NumPy's temporaries cause page faults in timed code.
        if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
            for setting, size in _MALLOPT_SETTINGS.items():
                ctypes.CDLL(None).mallopt(setting, size)
        if self.is_local and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command handles Ctrl-C, and stops its workers

    def teardown(self, worker: Any) -> None:
        self.is_cancelled = True


def execute_job(plugin_name: str, job: Job, shares_host: bool) -> str:
    """Publish each record as an event when it finishes. Also return all as JSON, since events can be lost."""
    worker = get_worker()
    plugin = worker.plugins[plugin_name]
    assert isinstance(plugin, StudyPlugin)
    records: list[str] = []

    def publish_record(record: Record) -> None:
        if plugin.is_cancelled:
            raise InputError("The study has ended.")
        records.append(record.model_dump_json())
        worker.log_event(plugin_name, json.dumps(records[-1:]))

    with _JOB_LOCK:
        if plugin.context is None:
            plugin.context = ExecutionContext(plugin.study, plugin.data.load_dataset(), plugin.has_intercept)
        plugin.context.shares_host = shares_host
        job(plugin.context, publish_record)
    return json.dumps(records)
