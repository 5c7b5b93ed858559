"""The executor for Dask workers, which never lets two jobs share a core. It needs the `cluster` extra."""

import contextlib
import json
import logging
import os
import queue
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask
from distributed import Client, KilledWorker, LocalCluster

from gdbench.config.files import map_paths
from gdbench.config.variant import get_function_name
from gdbench.data import SharedDatasetHandle, share_dataset
from gdbench.errors import InputError, OutOfMemoryError
from gdbench.execution.cluster_worker import StudyPlugin, WorkerInfo, execute_job, get_worker_info
from gdbench.execution.context import ExecutionContext
from gdbench.execution.environment import compute_code_digest
from gdbench.execution.jobs import EmitRecord, Job
from gdbench.progress import ProgressListener
from gdbench.storage.journal import parse_record

LOOPBACK = "127.0.0.1"
WORKER_POLL_SECONDS = 0.5
CONNECT_TIMEOUT_SECONDS = 10
MAX_WORKER_LOSSES = 3
"""A job during which this many workers have died is assumed to be the cause."""

# Dask's allocator settings, profiler and monitors would slow timed runs, and a long compilation must not
# be reported as a blocked event loop.
LOCAL_DASK_CONFIG = {
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
}


def select_workers(workers: Mapping[str, WorkerInfo], thread_count: int) -> dict[str, bool]:
    """Return the addresses of the workers that fit on their cores, and whether each shares its host."""
    used_cores: Counter[tuple[str, tuple[int, ...]]] = Counter()
    hosts = {}
    for address, worker in workers.items():
        used_cores[worker.host, worker.cpu_affinity] += thread_count
        if used_cores[worker.host, worker.cpu_affinity] <= worker.core_count:
            hosts[address] = worker.host
    workers_per_host = Counter(hosts.values())
    return {address: workers_per_host[host] > 1 for address, host in hosts.items()}


@contextlib.contextmanager
def _preserve_environment() -> Iterator[None]:
    """Restore `os.environ` on exit: Dask writes its workers' variables into the process that starts them."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


class ClusterExecutor:
    """Uses `worker_count` local workers, or the cluster at `scheduler_address`. It connects on first use."""

    seeds_per_job, min_job_seconds = 1, 0.1

    def __init__(
        self,
        context: ExecutionContext,
        worker_count: int | None,
        scheduler_address: str | None,
        listener: ProgressListener,
    ) -> None:
        self._context, self._thread_count, self._listener = context, context.study.threads, listener
        self._worker_count, self._scheduler_address = worker_count, scheduler_address
        self._plugin_name = f"gdbench-{uuid.uuid4().hex}"
        self._resources = contextlib.ExitStack()
        self._shared_data = self._resources.enter_context(contextlib.ExitStack())
        self._client: Any = None
        self._has_sent_data = False
        self._record_hashes: set[int] = set()
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._workers: dict[str, WorkerInfo] = {}

    def set_context(self, context: ExecutionContext) -> None:
        self._context, self._has_sent_data = context, False

    def close(self) -> None:
        self._resources.close()

    def execute_jobs(self, jobs: Sequence[Job], emit_record: EmitRecord) -> None:
        if self._client is None:
            self._connect_client()
        if not self._has_sent_data:
            self._send_data()
        pending = deque((job, 0) for job in jobs)
        running: dict[str, tuple[Any, Job, int]] = {}

        def emit_new_records(message: str) -> None:
            for line in json.loads(message):
                if hash(line) not in self._record_hashes:
                    self._record_hashes.add(hash(line))
                    emit_record(parse_record(line))

        last_poll_time = -WORKER_POLL_SECONDS
        while pending or running:
            if time.monotonic() - last_poll_time > WORKER_POLL_SECONDS:
                usable_workers, last_poll_time = self._refresh_workers(), time.monotonic()
            for address, (future, job, loss_count) in list(running.items()):
                has_result = future.done() and not future.cancelled()
                if has_result and not isinstance(future.exception(), KilledWorker):
                    emit_new_records(future.result())
                elif future.done() or address not in self._workers:
                    future.cancel()
                    self._report_worker_loss(loss_count + 1)
                    pending.appendleft((job, loss_count + 1))
                else:
                    continue
                del running[address]
            for address, shares_host in usable_workers.items():
                if pending and address not in running:
                    job, loss_count = pending.popleft()
                    future = self._client.submit(
                        execute_job, self._plugin_name, job, shares_host, workers=[address], pure=False
                    )
                    future.add_done_callback(lambda _: self._messages.put("[]"))
                    running[address] = future, job, loss_count
            with contextlib.suppress(queue.Empty):
                emit_new_records(self._messages.get(bool(pending or running), WORKER_POLL_SECONDS))
                while True:
                    emit_new_records(self._messages.get_nowait())
            self._listener.advance_progress()

    def _connect_client(self) -> None:
        address, resources = self._scheduler_address, self._resources
        if address is None:
            resources.enter_context(_preserve_environment())
            resources.enter_context(dask.config.set(LOCAL_DASK_CONFIG))
        cluster = address or resources.enter_context(self._start_local_cluster())
        try:
            client = Client(cluster, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot connect to a Dask scheduler at {address}: {error}") from error
        self._client = resources.enter_context(client)
        client.subscribe_topic(self._plugin_name, lambda event: self._messages.put(event[1]))
        self._refresh_workers()
        resources.callback(self._unregister_plugin)
        if not self._workers:
            self._listener.show_note("The scheduler has no workers yet; waiting for one.")

    def _send_data(self) -> None:
        """Register the plugin that carries the current data, which replaces an earlier one."""
        context, is_local = self._context, not self._scheduler_address
        self._shared_data.close()
        data = SharedDatasetHandle(context.dataset)
        if is_local:
            data = self._shared_data.enter_context(share_dataset(context.dataset))
        # Rules and solvers are pickled with the jobs, so the study is sent without them.
        plugin = StudyPlugin(
            map_paths(context.study, get_function_name), data, context.model.intercept, is_local
        )
        self._client.register_plugin(plugin, name=self._plugin_name)
        self._has_sent_data = True

    def _start_local_cluster(self) -> Any:
        thread_variables = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
        return LocalCluster(
            n_workers=self._worker_count,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            worker_dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # mapped data is shared, but would count against each worker
            silence_logs=logging.CRITICAL,
            env=dict.fromkeys(thread_variables, str(self._thread_count)),
        )

    def _unregister_plugin(self) -> None:
        with contextlib.suppress(Exception):  # the connection to the scheduler may be lost
            self._client.unregister_worker_plugin(self._plugin_name)

    def _refresh_workers(self) -> dict[str, bool]:
        """Update the known workers, and return the usable ones as `select_workers` does."""
        try:
            addresses = set(self._client.nthreads())
        except Exception as error:
            raise InputError("Lost the Dask scheduler. Run the same command again to resume.") from error
        self._workers = {address: info for address, info in self._workers.items() if address in addresses}
        if new_addresses := sorted(addresses - self._workers.keys()):
            replies = self._client.run(get_worker_info, workers=new_addresses, on_error="return")
            for address, reply in replies.items():
                if not isinstance(reply, OSError):  # it has just disconnected
                    self._workers[address] = self._validate_worker(address, reply)
        return select_workers(self._workers, self._thread_count)

    def _validate_worker(self, address: str, reply: WorkerInfo | Exception) -> WorkerInfo:
        if isinstance(reply, Exception):
            raise InputError(f"The worker at {address} cannot run gdbench: {reply!r}. Install it there.")
        if reply.code_digest != compute_code_digest():
            raise InputError(f"The worker at {address} has another version of gdbench, Numba or NumPy.")
        if reply.core_count < self._thread_count:
            raise InputError(
                f"The worker at {address} has {reply.core_count} cores for {self._thread_count} threads."
            )
        return reply

    def _report_worker_loss(self, loss_count: int) -> None:
        if loss_count >= MAX_WORKER_LOSSES:
            raise OutOfMemoryError(
                f"{loss_count} workers died on the same job, so it crashes them or exhausts their memory."
            )
        self._listener.show_note("A worker was lost; its runs are repeated.")
