import os
import signal
import sys
import threading

import pytest

from gdbench.report.rendering import choose_process_count, map_forked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def test_map_forked_uses_child_processes_and_keeps_the_order():
    results = map_forked(lambda item: (item, os.getpid()), range(5), 3)
    assert [item for item, _ in results] == list(range(5))
    child_pids = {pid for _, pid in results} - {os.getpid()}
    assert len(child_pids) == 2
    for pid in child_pids:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def test_parent_redoes_the_items_of_a_killed_child():
    parent_pid = os.getpid()

    def negate_or_kill_child(item):
        if os.getpid() != parent_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        return -item

    assert map_forked(negate_or_kill_child, [1, 2, 3], 2) == [-1, -2, -3]


def test_error_in_a_child_is_raised_in_the_parent():
    with pytest.raises(ZeroDivisionError):
        map_forked(lambda item: 1 / item, [1, 0], 2)


def test_process_count_is_one_while_another_thread_runs():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(choose_process_count()))
    thread.start()
    thread.join()
    assert counts == [1]
