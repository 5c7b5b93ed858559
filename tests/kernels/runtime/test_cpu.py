"""Core counts, and a default thread count that avoids oversubscription."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

from gdkernels.runtime import cpu


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(cpu, "count_physical_cores", lambda: 8)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with threadpool_limits(8):
        yield


@pytest.mark.usefixtures("eight_cores")
class TestDefaultThreads:
    def test_thread_limits_are_respected(self, monkeypatch):
        assert cpu.get_default_thread_count() == 8
        with threadpool_limits(3):
            assert cpu.get_default_thread_count() == 3
        monkeypatch.setenv("OMP_NUM_THREADS", "4,2")
        assert cpu.get_default_thread_count() == 4

    def test_worker_process_uses_one_thread_without_a_limit(self, monkeypatch):
        monkeypatch.setattr(multiprocessing, "parent_process", object)
        assert cpu.get_default_thread_count() == 1
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        assert cpu.get_default_thread_count() == 2

    def test_python_threads_divide_the_cores(self):
        barrier = threading.Barrier(2)

        def hold_claim(_):
            with cpu.claim_threads(None) as thread_count:
                barrier.wait()
                return thread_count

        with ThreadPoolExecutor(2) as pool:
            assert sum(pool.map(hold_claim, range(2))) <= 8

    def test_claim_is_released_after_its_block(self):
        with cpu.claim_threads(5), cpu.claim_threads(None) as remaining_count:
            assert (remaining_count, cpu.get_default_thread_count()) == (3, 1)
        assert cpu.get_default_thread_count() == 8


def test_hyperthread_siblings_count_as_one_core(monkeypatch):
    monkeypatch.setattr(cpu, "count_usable_cores", lambda: 4)
    monkeypatch.setattr(cpu.os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(cpu.Path, "read_bytes", lambda path: int(path.parts[-3][3:]) // 2)
    assert cpu.count_physical_cores.__wrapped__() == 2
