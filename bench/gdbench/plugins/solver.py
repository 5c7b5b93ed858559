"""A custom solver: its signature, its validation, and its warm-up before timing."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from threadpoolctl import ThreadpoolController

import gdkernels as gk
from gdbench.errors import InputError, raise_if_out_of_memory
from gdbench.plugins.loading import load_function
from gdbench.plugins.runners import GeneratorSolverRunner, RestartingSolverRunner
from gdbench.plugins.task import JitWarmupTask, Task, TaskUsage
from gdbench.training.runners import Runner

JIT_WARMUP_UPDATES = 3
"""One for each of the two batch lengths, plus one for a solver that first yields its initial weights."""
RESERVED_PARAMETERS = {"step", "iterations"}

_usage_cache: WeakKeyDictionary[Solver, dict[str, TaskUsage]] = WeakKeyDictionary()
"""The finished warm-ups. Not a field of `Solver`, since a copy in another process must warm up again."""


@dataclass(frozen=True, eq=False)
class Solver:
    function: Callable[..., Any]
    name: str
    """The user's reference, without its directory."""
    digest: str
    takes_step: bool
    takes_iterations: bool
    """If true, the solver cannot pause, so it is restarted for each checkpoint."""

    @classmethod
    def from_source(cls, source: str | Callable[..., Any]) -> Solver:
        if isinstance(source, str):
            (function, digest), name = load_function(source), Path(source).name
        else:  # the dependencies of a function object are unknown, so its runs are never reused
            function, digest, name = source, uuid.uuid4().hex, getattr(source, "__name__", "solver")
        try:
            parameters = inspect.signature(function).parameters
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot use the solver {name}: {error}.") from error
        return cls(function, name, digest, "step" in parameters, "iterations" in parameters)

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each option, or `inspect.Parameter.empty` for a required one."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        named = (item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD))
        return {item.name: item.default for item in named if item.name not in RESERVED_PARAMETERS}

    def validate_options(self, options: Mapping[str, Any], has_step_size: bool = False) -> None:
        """Raise an `InputError` if the function cannot be called with `options`."""
        if has_step_size and not self.takes_step:
            raise InputError(
                f"The variant sets a step size, but the solver {self.name} has no parameter `step`."
            )
        signature = inspect.signature(self.function)
        reserved = dict.fromkeys(signature.parameters.keys() & RESERVED_PARAMETERS)
        if names := reserved.keys() & options.keys():
            raise InputError(f"The solver {self.name} gets `{min(names)}` from gdbench, not from `options`.")
        try:
            signature.bind("task", **reserved, **options)
        except TypeError as error:
            raise InputError(f"Cannot use the solver {self.name}{signature}: {error}.") from error

    def counts_passes(
        self,
        problem: gk.Problem,
        method: gk.Method,
        initial_weights: gk.Weights,
        options: Mapping[str, Any] | None = None,
        budget_updates: int = 1000,
    ) -> bool | None:
        """Return whether the solver calls `task.gradient` or adds to `task.rows_read`; None if it raises."""
        task = JitWarmupTask(problem, method, initial_weights, 0, budget_updates)
        try:
            usage = self._run_warmup(task, problem, method, 1, options or {})
        except (Exception, SystemExit) as error:  # its runs will fail too, and record the error
            raise_if_out_of_memory(error)
            return None
        self._validate_usage(usage, problem, method)
        return usage.gradients

    @contextlib.contextmanager
    def open_runner(
        self,
        problem: gk.Problem,
        method: gk.Method,
        initial_weights: gk.Weights,
        seed: int,
        budget_updates: int,
        thread_count: int,
        options: Mapping[str, Any] | None = None,
    ) -> Iterator[Runner]:
        """Yield a warmed-up runner at update 0. It sets process-wide thread limits, so open one at a time."""
        arguments = problem, method, initial_weights, seed, budget_updates
        usage = self._run_warmup(JitWarmupTask(*arguments), problem, method, thread_count, options or {})
        self._validate_usage(usage, problem, method)
        runner = self._create_runner(lambda: Task(*arguments), method, options or {})
        # The limit is set again, for libraries that the warm-up loaded.
        with _limit_threads(thread_count), contextlib.closing(runner):
            yield runner

    def _create_runner(
        self, create_task: Callable[[], Task], method: gk.Method, options: Mapping[str, Any]
    ) -> GeneratorSolverRunner | RestartingSolverRunner:
        step_option = {"step": method.step} if self.takes_step else {}
        runner_type = RestartingSolverRunner if self.takes_iterations else GeneratorSolverRunner
        return runner_type(functools.partial(self.function, **step_option, **options), create_task)

    def _run_warmup(
        self,
        task: Task,
        problem: gk.Problem,
        method: gk.Method,
        thread_count: int,
        options: Mapping[str, Any],
    ) -> TaskUsage:
        """Run a few untimed updates for imports and compilation, and return their usage of `task`."""
        usages = _usage_cache.setdefault(self, {})
        data = problem.X.shape, problem.precision, problem.sample_weight is None
        key = repr((data, task.loss, problem.model, task.batch_size, options))
        if key not in usages:
            runner = self._create_runner(lambda: task, method, options)
            with _limit_threads(thread_count), contextlib.closing(runner):
                runner.take_snapshots([min(JIT_WARMUP_UPDATES, task.budget)])
            usages[key] = task.usage
        return usages[key]

    def _validate_usage(self, usage: TaskUsage, problem: gk.Problem, method: gk.Method) -> None:
        """Reject a setting that the solver ignores: the tables would report it, but it has no effect."""
        if (method.schedule != "constant" or method.warmup) and not usage.schedule:
            raise InputError(
                f"The variant sets `schedule` or `warmup`, but the solver {self.name} does not read it. "
                "Multiply its step size by `task.schedule(update)`, starting at update 0."
            )
        if method.replacement and not usage.batches:
            raise InputError(f"The solver {self.name} must call `task.batches()` to support `replacement`.")
        if problem.sample_weight is not None and not usage.sample_weight:
            raise InputError(f"The solver {self.name} must read `task.sample_weight` for `class_weight`.")
        if method.average:
            raise InputError(f"The solver {self.name} does not support `average`. Yield the mean from it.")


@contextlib.contextmanager
def _limit_threads(thread_count: int) -> Iterator[None]:
    """Limit BLAS, OpenMP and PyTorch threads, and silence the overflows expected in a diverging trial."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(_get_threadpool_controller(len(sys.modules)).limit(limits=thread_count))
        if torch:
            torch.set_num_threads(thread_count)
        stack.enter_context(np.errstate(all="ignore"))
        yield


@functools.lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> Any:
    """Return a controller, cached until the next import: creating one is slower than a short trial."""
    return ThreadpoolController()
