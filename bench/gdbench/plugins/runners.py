"""Call a custom solver: time it without its JIT compilation, and locate its exceptions."""

import itertools
import re
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any, Self

import numpy as np

import gdkernels as gk
from gdbench.plugins.loading import is_library_directory
from gdbench.plugins.task import Task
from gdbench.training.runners import Snapshots
from gdbench.training.timing import Timer

MAX_MESSAGE_LENGTH = 500
JAX_COMPILE_STAGES = (
    "/jax/core/compile/jaxpr_trace_duration",
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
)
_PROJECT_DIRECTORIES = (Path(__file__).parents[1], Path(gk.__file__).parent)
_DIRECTORY_PATTERN = re.compile(r"(?<![\w.:/])(?:[A-Za-z]:)?[/\\](?:[^/\\\s]+[/\\])+")

_Snapshot = tuple[int, float, float, gk.Weights]
"""Updates, passes, seconds and weights."""


class GeneratorSolverRunner:
    """Runs a solver that yields its weights after each update. After it ends, its snapshots stay constant."""

    can_pause = True

    def __init__(self, solver: Callable[..., Any], create_task: Callable[[], Task]) -> None:
        self._solver, self._create_task = solver, create_task
        self._start_solver()

    def restart(self) -> None:
        self.close()
        self._start_solver()

    def take_snapshots(self, checkpoint_updates: Sequence[int]) -> Snapshots:
        snapshots = []
        for update in checkpoint_updates:
            seconds = self._run_until(update)
            snapshots.append(_create_snapshot(self._task, self._update_count, seconds, self._weights))
        return _stack_snapshots(snapshots)

    def time_replay(self, checkpoint_updates: list[int]) -> list[float]:
        self.restart()
        return [self._run_until(update) for update in checkpoint_updates]

    def close(self) -> None:
        """Exit the `with` blocks that the solver is suspended in, such as PyTorch's `no_grad`."""
        self._iterates.close()

    def _start_solver(self) -> None:
        self._task, self._timer = self._create_task(), SolverTimer()
        self._iterates = _generate_iterates(self._solver, self._task)
        self._update_count, self._is_exhausted = 0, False
        self._weights: Any = None

    def _run_until(self, update: int) -> float:
        """Advance the solver to `update` updates or to its end, and return its total seconds."""
        if not self._is_exhausted:
            iterates = itertools.islice(self._iterates, update - self._update_count)
            numbered_iterates = enumerate(iterates, self._update_count + 1)
            with self._timer:
                if last_iterate := deque(numbered_iterates, maxlen=1):
                    self._update_count, self._weights = last_iterate[0]
                    _block_until_ready(self._weights)
            self._is_exhausted = self._update_count < update
        return self._timer.seconds


class RestartingSolverRunner:
    """Runs a solver that takes `iterations` and returns its weights, from the start for each checkpoint."""

    can_pause = False

    def __init__(self, solver: Callable[..., Any], create_task: Callable[[], Task]) -> None:
        self._solver, self._create_task = solver, create_task

    def restart(self) -> None:
        """Do nothing, because every call starts from the initial weights."""

    def close(self) -> None:
        """Do nothing, because no call is suspended."""

    def take_snapshots(self, checkpoint_updates: Sequence[int]) -> Snapshots:
        return _stack_snapshots([self._call_solver(update) for update in checkpoint_updates])

    def time_replay(self, checkpoint_updates: list[int]) -> list[float]:
        return list(self.take_snapshots(checkpoint_updates).seconds)

    def _call_solver(self, iterations: int) -> _Snapshot:
        task = self._create_task()
        with SolverTimer() as timer:
            weights = self._solver(task, iterations=iterations)
            _block_until_ready(weights)
        return _create_snapshot(task, iterations, timer.seconds, weights)


def format_failure(error: BaseException) -> str:
    """Return the error and the lines that raised it, without directories, since reports are shared."""
    text = _DIRECTORY_PATTERN.sub("", str(error))[:MAX_MESSAGE_LENGTH]
    message = f"{type(error).__name__}: {text}".removesuffix(": ")
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    solver_frames = itertools.dropwhile(lambda frame: frame[0] != Path(__file__), frames)
    frames = [frame for frame in solver_frames if not any(map(frame[0].is_relative_to, _PROJECT_DIRECTORIES))]
    user_frames = [frame for frame in frames if not is_library_directory(frame[0].parent)]
    locations = [f"{path.name}, line {line}" for path, line in dict.fromkeys(frames[-1:] + user_frames[-1:])]
    return f"{message} ({', called from '.join(locations)})" if locations else message


def _generate_iterates(solver: Callable[..., Any], task: Task) -> Generator[Any, None, None]:
    """Yield the weights after each update. A solver that returns its weights makes one update."""
    result = solver(task)
    yield from result if isinstance(result, Iterator) else [result]


def _block_until_ready(weights: Any) -> None:
    """Wait for the arrays in `weights`, which JAX computes asynchronously."""
    if isinstance(weights, tuple | list):
        for item in weights:
            _block_until_ready(item)
    elif hasattr(weights, "block_until_ready"):
        weights.block_until_ready()


def _create_snapshot(task: Task, update_count: int, seconds: float, weights: Any) -> _Snapshot:
    return update_count, task.count_passes(update_count), seconds, task.flatten_weights(weights)


def _stack_snapshots(snapshots: Sequence[_Snapshot]) -> Snapshots:
    updates, passes, seconds, weights = zip(*snapshots, strict=True)
    return Snapshots(updates, passes, seconds, np.array(weights))


class SolverTimer(Timer):
    """A timer that excludes the time in which Numba, JAX or PyTorch compiles, using their event hooks.

    A warm-up run is not enough: a function that is defined inside the solver is recompiled on every run.
    """

    def read_clock(self) -> float:
        return perf_counter() - _compile_tracker.seconds

    def __enter__(self) -> Self:
        for module_name in _PENDING_HOOKS.keys() & sys.modules.keys():
            _PENDING_HOOKS.pop(module_name)(sys.modules[module_name])
        _compile_tracker.is_timing, _compile_tracker.jax_stage = True, None
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        _compile_tracker.is_timing = False


class _CompileTimeTracker(threading.local):
    """Accumulates the seconds that this thread spends in compilers, whose calls can nest."""

    seconds = last_event_time = 0.0
    depth = 0
    is_timing = False
    jax_stage: tuple[int, str] | None = None
    """The index of the last stage that JAX started, and the name of its function."""

    def enter_compiler(self, *_: object) -> None:
        if self.depth == 0:
            self.last_event_time = perf_counter()
        self.depth += 1

    def exit_compiler(self, *_: object) -> None:
        if self.depth == 1:
            self.add_elapsed_time()
        self.depth = max(0, self.depth - 1)

    def add_elapsed_time(self) -> None:
        """Count the time since the last entry or exit as compile time."""
        now = perf_counter()
        self.seconds += now - self.last_event_time
        self.last_event_time = now


_compile_tracker = _CompileTimeTracker()


def _install_numba_hook(event: ModuleType) -> None:
    class Listener(event.Listener):  # type: ignore[misc,name-defined]
        on_start, on_end = _compile_tracker.enter_compiler, _compile_tracker.exit_compiler

    event.register("numba:compiler_lock", Listener())


def _install_jax_hook(jax: ModuleType) -> None:
    def enter_stage(event: str, _: float, fun_name: str = "", **__: Any) -> None:
        if event not in JAX_COMPILE_STAGES:
            return
        if _compile_tracker.is_timing and _compile_tracker.depth == 0:
            stage, function = JAX_COMPILE_STAGES.index(event), fun_name.removeprefix("jit(").removesuffix(")")
            if _compile_tracker.jax_stage == (stage - 1, function):
                _compile_tracker.add_elapsed_time()  # only JAX runs between the stages of one function
            else:  # work that is already dispatched would otherwise run untimed
                jax.block_until_ready(jax.live_arrays())
            _compile_tracker.jax_stage = stage, function
        _compile_tracker.enter_compiler()

    def exit_stage(event: str, *_: Any, **__: Any) -> None:
        if event in JAX_COMPILE_STAGES:
            _compile_tracker.exit_compiler()

    if hasattr(jax.monitoring, "register_scalar_listener"):  # older releases emit no start event
        jax.monitoring.register_scalar_listener(enter_stage)
        jax.monitoring.register_event_duration_secs_listener(exit_stage)


def _install_torch_hook(dynamo: ModuleType) -> None:
    dynamo.on_compile_start(_compile_tracker.enter_compiler)
    dynamo.on_compile_end(_compile_tracker.exit_compiler)


_PENDING_HOOKS: dict[str, Callable[[ModuleType], None]] = {
    "numba.core.event": _install_numba_hook,
    "jax": _install_jax_hook,
    "torch._dynamo": _install_torch_hook,
}
"""The hooks that are not yet installed. Each is installed once other code has imported its module."""
