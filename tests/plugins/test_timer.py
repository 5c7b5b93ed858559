"""A solver's timer excludes compilation and nothing else. The tests advance a fake clock explicitly."""

from types import SimpleNamespace

import numba
import numpy as np
import pytest

import gdkernels as gk
from gdbench.plugins import Solver, runners

COMPILE_SECONDS, WORK_SECONDS = 1000, 1


@pytest.fixture(autouse=True)
def zero_compile_time(monkeypatch):
    """Compile time left by other tests would add rounding error to the exact comparisons."""
    monkeypatch.setattr(runners._compile_tracker, "seconds", 0.0)


@pytest.fixture
def fake_clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.advance = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(runners, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def time_solver(create_problem):
    """A function that times a solver, on seven batches per epoch of two lengths."""
    problem, initial_weights = create_problem(dtype=np.float32)

    def time_replay(solve, checkpoint_updates):
        with Solver.from_source(solve).open_runner(
            problem, gk.Method(8, 0.1), initial_weights, 0, 100, 1
        ) as runner:
            return runner.time_replay(checkpoint_updates)

    return time_replay


def test_warmup_is_untimed_and_setup_before_first_yield_is_timed(fake_clock, time_solver):
    shapes = set()

    def solve(task):
        fake_clock.advance(5 * WORK_SECONDS)
        for rows in task.batches():
            fake_clock.advance(WORK_SECONDS if rows.shape in shapes else COMPILE_SECONDS)
            shapes.add(rows.shape)
            yield task.weights

    assert time_solver(solve, [1, 14]) == [6, 19]


def test_numba_compilation_is_excluded_on_every_run(fake_clock, time_solver):
    def get_one():
        raise NotImplementedError

    def solve(task):
        @numba.extending.overload(get_one)
        def _():
            fake_clock.advance(COMPILE_SECONDS)
            return lambda: 1

        fake_clock.advance(WORK_SECONDS)
        return task.weights * numba.njit(lambda: get_one())()

    assert time_solver(solve, [1]) == [WORK_SECONDS]
    assert fake_clock.now > COMPILE_SECONDS


def test_jax_compilation_is_excluded_for_each_shape_on_every_run(fake_clock, time_solver):
    jax = pytest.importorskip("jax")

    def solve(task):
        @jax.jit
        def update_weights(weights, X):
            fake_clock.advance(COMPILE_SECONDS)
            return weights + X.sum()

        fake_clock.advance(5 * WORK_SECONDS)
        for rows in task.batches():
            fake_clock.advance(WORK_SECONDS)
            yield update_weights(task.weights, task.X[rows])

    assert time_solver(solve, [1, 14]) == [6, 19]
    assert fake_clock.now > 4 * COMPILE_SECONDS


@pytest.mark.parametrize("then_compiles", [False, True])
def test_asynchronous_jax_work_is_timed(monkeypatch, time_solver, then_compiles):
    jax, results = pytest.importorskip("jax"), []
    monkeypatch.setattr(
        runners, "perf_counter", lambda: WORK_SECONDS * sum(result.is_ready() for result in results)
    )
    compute_product = jax.jit(lambda weights, square: weights + (square @ square @ square).sum())

    def solve(task):
        results.append(compute_product(task.weights, np.zeros((700, 700), np.float32)))
        return jax.jit(lambda array: -array)(results[-1]) if then_compiles else results[-1]

    assert time_solver(solve, [1]) == [WORK_SECONDS]


def test_torch_compilation_is_excluded(fake_clock, time_solver):
    torch = pytest.importorskip("torch")

    def compile_graph(graph, _):
        fake_clock.advance(COMPILE_SECONDS)
        return graph

    def solve(task):
        double = torch.compile(lambda x: 2 * x, backend=compile_graph, dynamic=False)
        for update in range(5):  # every update has a new shape, also after the warm-up
            fake_clock.advance(WORK_SECONDS)
            double(torch.ones(update + 1))
            yield torch.tensor(task.weights, requires_grad=True)

    assert time_solver(solve, [5]) == [5]
    assert fake_clock.now > 5 * COMPILE_SECONDS
