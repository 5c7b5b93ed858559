"""Custom solvers as runners: their arguments, their return values, and their validation."""

import contextlib
import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from threadpoolctl import threadpool_info

import gdkernels as gk
from gdbench.errors import InputError
from gdbench.plugins import Solver, format_failure
from plugins.plain_solvers import descend, descend_with_restarts


def yield_initial_weights(task):
    while True:
        yield task.weights


def take_snapshots(solver, problem, initial_weights, checkpoint_updates, method=None, **options):
    method = method or gk.Method(problem.row_count, 0.1)
    with Solver.from_source(solver).open_runner(
        problem, method, initial_weights, 0, 100, 1, options
    ) as runner:
        return runner.take_snapshots(checkpoint_updates)


@pytest.mark.parametrize("solver", [descend, descend_with_restarts])
def test_custom_descent_matches_compiled_descent(create_problem, solver):
    problem, initial_weights = create_problem()
    method = gk.Method(50, 0.1, schedule="cosine", horizon=20, warmup=4)
    snapshots = take_snapshots(solver, problem, initial_weights, [1, 5, 12], method)
    np.testing.assert_allclose(
        snapshots.weights, gk.Descent(problem, method, initial_weights).snapshots([1, 5, 12])
    )
    assert list(snapshots.updates) == list(snapshots.passes) == [1, 5, 12]


def test_restart_repeats_run_and_closes_previous_generator(create_problem):
    (problem, initial_weights), open_blocks = create_problem(hidden=(3,)), []

    def solver(task, step):
        with contextlib.ExitStack() as stack:
            open_blocks.append(task.budget)
            stack.callback(open_blocks.pop)
            yield from descend(task, step)

    with Solver.from_source(solver).open_runner(
        problem, gk.Method(7, 0.1), initial_weights, 5, 123, 1
    ) as runner:
        snapshots = runner.take_snapshots([3, 20])
        assert 0 < runner.time_replay([3])[0] < 1
        runner.restart()
        assert np.array_equal(runner.take_snapshots([20]).weights[0], snapshots.weights[1])
        assert open_blocks == [123]
    assert open_blocks == []


def test_exhausted_solver_keeps_weights_and_times(create_problem):
    snapshots = take_snapshots(lambda task: task.weights + 1, *create_problem(), [1, 2, 9])
    assert (list(snapshots.updates), snapshots.seconds[1]) == ([1, 1, 1], snapshots.seconds[2])
    np.testing.assert_allclose(snapshots.weights, np.tile(create_problem()[1] + 1, (3, 1)))


def declare_rows_read(task):
    yield task.weights
    task.rows_read += 50
    yield task.weights


def evaluate_cost_only(task):
    return task.weights * task.cost(task.weights)


def raise_error(task, step):
    yield task.weights
    raise RuntimeError(f"cannot open {Path.home() / 'secret' / 'notes.txt'}")


@pytest.mark.parametrize(
    "solver",
    [
        descend,
        descend_with_restarts,
        declare_rows_read,
        yield_initial_weights,
        evaluate_cost_only,
        raise_error,
    ],
)
def test_passes_count_only_if_gradients_are_taken_or_declared(create_problem, solver):
    problem, initial_weights = create_problem()
    counts = Solver.from_source(solver).counts_passes(problem, gk.Method(50, 0.1), initial_weights)
    assert counts is (
        None if solver is raise_error else solver in (descend, descend_with_restarts, declare_rows_read)
    )


@pytest.mark.parametrize(
    ("setting", "expected_text"),
    [
        ({"schedule": "cosine"}, "task.schedule"),
        ({"warmup": 3}, "task.schedule"),
        ({"replacement": True}, "task.batches"),
        ({"average": True}, "average"),
    ],
)
def test_unread_setting_is_rejected(create_problem, setting, expected_text):
    (problem, initial_weights), method = create_problem(), gk.Method(10, 0.1, **setting)
    with pytest.raises(InputError, match=expected_text):
        Solver.from_source(yield_initial_weights).counts_passes(problem, method, initial_weights)
    with pytest.raises(InputError, match=expected_text):
        take_snapshots(yield_initial_weights, problem, initial_weights, [1], method)


def call_exit(task):
    sys.exit(3)


def modify_data(task):
    task.X[:] = 0


def pass_wrong_shape(task):
    return task.gradient(np.zeros(3))


def return_none(task, iterations):
    pass


@pytest.mark.parametrize(
    ("solver", "expected_text", "has_line"),
    [
        (raise_error, "RuntimeError: cannot open notes.txt (", True),
        (call_exit, "SystemExit: 3", True),
        (modify_data, "read-only", True),
        (pass_wrong_shape, "shape (1, 5)", True),
        (lambda task: np.zeros(3), "shape (1, 5)", False),
        (return_none, "got None", False),
    ],
)
def test_failure_message_names_solver_line_without_directory(create_problem, solver, expected_text, has_line):
    with pytest.raises((Exception, SystemExit)) as error:
        take_snapshots(solver, *create_problem(), [5])
    message = format_failure(error.value)
    assert expected_text in message
    assert ("(test_solver.py, line" in message) is has_line is (", line" in message)


@pytest.mark.parametrize(
    ("solver", "options", "has_step_size", "expected_text"),
    [
        (lambda task, rate: None, {}, False, "rate"),
        (lambda task, rate=1: None, {"beta": 1}, False, r"\(task, rate=1\).*beta"),
        (lambda task: None, {}, True, "no parameter `step`"),
        (lambda task, step: None, {"step": 1}, False, "not from `options`"),
        (lambda: None, {}, False, "too many"),
    ],
)
def test_uncallable_solver_is_rejected(solver, options, has_step_size, expected_text):
    with pytest.raises(InputError, match=expected_text):
        Solver.from_source(solver).validate_options(options, has_step_size)


def test_solver_runs_under_thread_limit(create_problem):
    thread_counts = set()

    def record_thread_counts(task):
        thread_counts.update(pool["num_threads"] for pool in threadpool_info())
        return task.weights

    before = threadpool_info()
    take_snapshots(record_thread_counts, *create_problem(), [1])
    assert (thread_counts, threadpool_info()) == ({1}, before)


def test_solver_from_file_can_be_pickled(tmp_path):
    (tmp_path / "custom.py").write_text("def f(task, step, beta=2, **rest): return beta")
    solver = Solver.from_source(f"{tmp_path}/custom.py:f")
    restored = pickle.loads(cloudpickle.dumps(solver))
    assert (restored.name, restored.digest, restored.takes_step) == ("custom.py:f", solver.digest, True)
    assert (restored.function(None, 1), restored.defaults) == (2, {"beta": 2})
