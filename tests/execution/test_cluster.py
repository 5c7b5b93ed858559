"""Real schedulers and workers, all on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

import gdbench
import gdkernels as gk
from gdbench.config import create_study
from gdbench.errors import InputError
from gdbench.progress import ProgressListener
from gdbench.runner import ExecutionOptions, run_study

pytest.importorskip("distributed")
from gdbench.execution import cluster
from gdbench.execution.cluster_worker import WorkerInfo

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
SOLVER = """
import os, time
from pathlib import Path
from solver_constants import STEP

def run_descent(task):
    if "PID_FILE" in os.environ and not (pid_file := Path(os.environ["PID_FILE"])).exists():
        pid_file.write_text(str(os.getpid()))
        time.sleep(600)  # the test kills this worker now
    for rows in task.batches():
        task.weights -= STEP * task.gradient(task.weights, rows)
        yield task.weights
"""


class CallbackListener(ProgressListener):
    def __init__(self, action):
        self.action, self.notes = action, []

    def advance_progress(self, estimated_seconds=0, variant_name=""):
        self.action()

    def show_note(self, text):
        self.notes.append(text)


@contextlib.contextmanager
def start_dask(*arguments, **options):
    command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_OPTIONS]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def study(data_file):
    return {
        "data": {"source": str(data_file)},
        "sweep": {"batch_sizes": [32, "full"]},
        "seeds": 6,
        "threads": 1,
    }


def test_a_killed_workers_runs_are_done_again(study, tmp_path, assert_same_results):
    (tmp_path / "mine.py").write_text(SOLVER)
    (tmp_path / "solver_constants.py").write_text("STEP = 0.02")
    study["variants"] = [{"solver": f"{tmp_path}/mine.py:run_descent", "batch_size": 64}]
    serial = gdbench.run(study)
    (worker_directory := tmp_path / "worker_directory").mkdir()
    file, pid_file = tmp_path / "scheduler.json", tmp_path / "pid"
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(
            start_dask("scheduler", "--port", "0", "--scheduler-file", file, cwd=worker_directory)
        )
        worker_arguments = [
            "worker",
            "--scheduler-file",
            file,
            "--no-nanny",
            "--nthreads",
            "2",
            "--local-directory",
            ".",
        ]
        environment = os.environ | {"PID_FILE": str(pid_file)}
        workers = [
            stack.enter_context(start_dask(*worker_arguments, cwd=worker_directory, env=environment))
            for _ in range(2)
        ]
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)

        def kill_the_busy_worker():
            assert any(process.poll() is None for process in workers)
            for process in workers:
                if pid_file.exists() and pid_file.read_text() == str(process.pid):
                    process.kill()

        listener, address = CallbackListener(kill_the_busy_worker), json.loads(file.read_text())["address"]
        distributed_results = run_study(
            create_study(study), ExecutionOptions(scheduler_address=address, listener=listener)
        )
        assert sum(process.poll() is None for process in workers) == 1
    assert any("lost" in text for text in listener.notes)
    assert_same_results(distributed_results, serial)


def test_local_workers_listen_on_loopback_only_and_match_a_serial_run(study, assert_same_results):
    addresses = set()

    def record_addresses():
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                addresses.update(
                    c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN
                )

    del study["seeds"]
    study["sweep"]["steps"] = [0.05]
    original_environment = dict(os.environ)
    distributed_results = run_study(
        create_study(study), ExecutionOptions(worker_count=2, listener=CallbackListener(record_addresses))
    )
    assert dict(os.environ) == original_environment
    assert addresses == {"127.0.0.1"}
    assert set(distributed_results.runs["shared_host"]) == {gk.count_physical_cores() > 1}
    assert_same_results(distributed_results, gdbench.run(study))


def test_workers_are_used_only_while_their_cores_suffice():
    workers = {
        "a1": WorkerInfo("a", (0, 1, 2, 3, 4), 5, ""),
        "a2": WorkerInfo("a", (0, 1, 2, 3, 4), 5, ""),
        "a3": WorkerInfo("a", (0, 1, 2, 3, 4), 5, ""),
        "b1": WorkerInfo("b", (0, 1), 2, ""),
        "b2": WorkerInfo("b", (2, 3), 2, ""),
        "c1": WorkerInfo("c", (), 2, ""),
    }
    assert cluster.select_workers(workers, thread_count=2) == {
        "a1": True,
        "a2": True,
        "b1": True,
        "b2": True,
        "c1": False,
    }


def test_unreachable_scheduler_raises_input_error(study, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot connect to a Dask scheduler at {address}"):
            gdbench.run(study, scheduler=address)


def test_without_dask_the_install_command_is_given(study, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match="pip install"):
        gdbench.run(study, workers=2)


def test_a_local_worker_allocates_as_the_command_does(problem, monkeypatch):
    def raise_malloc_setting(task):
        raise RuntimeError(os.environ.get("MALLOC_TRIM_THRESHOLD_", "unset"))

    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    runs = gdbench.compare(
        problem.X, problem.y, variants=[{"solver": raise_malloc_setting}], seeds=1, workers=1
    ).runs
    assert "unset" in runs["message"].item()
