"""Parallel compilation in worker processes, because Numba compiles one function at a time per process."""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from gdkernels.jit.signature import Signature
from gdkernels.runtime.cpu import count_usable_cores

MAX_PROCESSES = 8  # each uses about 200 MB


def compile_signatures(signatures: Sequence[Signature], callback: Callable[[Signature, bytes], None]) -> None:
    """Pass each signature's object code to `callback`. This process compiles too, and retries failures."""
    queue, unfinished = deque(signatures), dict.fromkeys(signatures)

    def drain_queue() -> Iterator[Signature]:
        with suppress(IndexError):
            while True:
                yield queue.popleft()

    def deliver_result(signature: Signature, object_code: bytes) -> None:
        callback(signature, object_code)
        del unfinished[signature]

    def feed_worker(worker: Any) -> None:
        import cloudpickle

        with suppress(Exception):  # an error in the kernel recurs in this process, with its traceback
            pickle.load(worker.stdout)  # wait until the worker is ready before dequeuing work for it
            for signature in drain_queue():
                worker.stdin.write(cloudpickle.dumps(signature))
                worker.stdin.flush()
                symbol, object_code = pickle.load(worker.stdout)
                if symbol != signature.symbol:  # the worker has other sources or libraries
                    return
                deliver_result(signature, object_code)

    process_count = min(len(signatures), count_usable_cores(), MAX_PROCESSES) if len(signatures) > 1 else 1
    with ExitStack() as stack:
        threads = []
        with suppress(OSError):
            for _ in range(process_count - 1):
                worker = _start_worker()
                threads.append(threading.Thread(target=feed_worker, args=[worker]))
                threads[-1].start()
                stack.callback(_stop_worker, worker, threads[-1])
        from gdkernels.jit.numba_compiler import compile_object_code

        for signature in drain_queue():
            deliver_result(signature, compile_object_code(signature))
        for thread in threads if unfinished else []:
            thread.join()
    for signature in unfinished:
        callback(signature, compile_object_code(signature))


def _start_worker() -> "subprocess.Popen[bytes]":
    """Return a new worker in its own process group, so that it receives no Ctrl-C. It exits at EOF."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        process_group=0,
    )


def _stop_worker(worker: "subprocess.Popen[bytes]", thread: threading.Thread) -> None:
    with suppress(OSError), worker:
        worker.kill()
        thread.join()


def serve_requests() -> None:
    """Run a worker's main loop: read a signature from stdin, and write its object code to stdout."""
    response_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a custom rule may print
    from gdkernels.jit.numba_compiler import compile_object_code

    response: object = "ready"
    while True:
        pickle.dump(response, response_stream)
        response_stream.flush()
        signature = pickle.load(sys.stdin.buffer)
        response = signature.symbol, compile_object_code(signature)
