"""The task that a custom solver receives."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import gdkernels as gk
from gdbench.plugins.task import JitWarmupTask, Task


def create_task(problem, initial_weights, batch_size=8, task_type=Task, **settings):
    return task_type(problem, gk.Method(batch_size, 0.1, **settings), initial_weights, 0, 100)


def take_batches(task, count):
    return list(itertools.islice(task.batches(), count))


def create_minimal_task(row_count, batch_size, **settings):
    problem = gk.Problem(np.ones((row_count, 1)), np.ones(row_count), gk.LOSSES["squared"], gk.Model(1, 1))
    return create_task(problem, np.zeros(2), batch_size, **settings)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("hidden", [(), (3, 2)])
@pytest.mark.parametrize("loss", gk.LOSSES)
@pytest.mark.parametrize("rows", [None, [3, 3, 7], slice(2, 9)])
def test_gradient_matches_finite_differences(create_problem, loss, hidden, convert, rows):
    task = create_task(*create_problem(loss, hidden, convert=convert))
    weights = task.weights
    perturbations = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
    expected = [
        (task.cost(weights + delta, rows) - task.cost(weights - delta, rows)) / 2e-6
        for delta in perturbations
    ]
    assert task.loss == loss
    np.testing.assert_allclose(task.gradient(weights, rows), np.reshape(expected, weights.shape), atol=1e-6)


@pytest.mark.parametrize(("hidden", "shape"), [((), (3, 5)), ((6,), (51,))])
def test_cost_and_layers_match_reference_forward_pass(create_problem, hidden, shape):
    problem, initial_weights = create_problem("softmax", hidden, dtype=np.float32)
    task = create_task(problem, initial_weights)
    assert (task.weights.shape, task.gradient(task.weights).dtype) == (shape, np.float32)
    inputs, penalty = task.X[:9], 0
    for matrix, biases in task.layers(task.weights):
        assert np.shares_memory(matrix, task.weights)
        scores, penalty = inputs @ matrix.T + biases, penalty + 0.15 * np.square(matrix).sum()
        inputs = np.maximum(scores, 0)
    losses = np.logaddexp.reduce(scores, axis=1) - scores[range(9), task.y[:9].astype(int)]
    assert task.cost(task.weights, np.arange(9)) == pytest.approx(losses.mean() + penalty, rel=1e-5)
    np.testing.assert_allclose(task.flatten_weights(task.layers(task.weights)), initial_weights, rtol=1e-6)


@given(st.integers(1, 60), st.integers(1, 70))
def test_batches_match_kernel_batch_bounds(row_count, batch_size):
    task, sizes = (
        create_minimal_task(row_count, batch_size),
        np.diff(gk.compute_batch_bounds(row_count, batch_size)),
    )
    batches = take_batches(task, 2 * task.updates_per_epoch)
    assert [(len(batch), batch.dtype) for batch in batches] == [(size, np.intp) for size in [*sizes, *sizes]]
    for epoch in np.concatenate(batches).reshape(2, row_count):
        assert sorted(epoch) == list(range(row_count))
    assert task.count_passes(len(sizes) + 1) == pytest.approx(1 + sizes[0] / row_count)
    warmup_batches = take_batches(create_minimal_task(row_count, batch_size, task_type=JitWarmupTask), 2)
    assert set(map(len, warmup_batches)) == set(sizes)


def test_rows_are_shuffled_ordered_or_sampled_with_replacement():
    def sample_two_epochs(batch_size=100, **settings):
        return np.concatenate(take_batches(create_minimal_task(1000, batch_size, **settings), 20))[
            :2000
        ].reshape(2, -1)

    assert not np.array_equal(*sample_two_epochs())
    assert (sample_two_epochs(shuffle=False) == np.arange(1000)).all()
    assert 600 < len(set(sample_two_epochs(replacement=True)[0])) < 665  # 1 − 1/e of them
    assert (sample_two_epochs(1000, replacement=True) == np.arange(1000)).all()


def test_full_batch_gradient_does_not_copy_data():
    X = np.ones((2000, 200))
    task = create_task(gk.Problem(X, X[:, 0], gk.LOSSES["squared"], gk.Model(200, 1)), np.zeros(201), 2000)
    tracemalloc.start()
    task.gradient(task.weights, next(task.batches()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < X.nbytes / 10


def test_schedule_includes_warmup():
    task = create_minimal_task(10, 5, schedule="cosine", horizon=8, warmup=2)
    np.testing.assert_allclose([task.schedule(update) for update in (0, 4, 8)], [0.5, 0.5, 0], atol=1e-12)


def test_cost_adds_to_rows_read_unless_paired_with_gradient(create_problem):
    task = create_task(*create_problem())
    initial_weights, shifted_weights, rows = task.weights, task.weights + 1, np.arange(10)
    calls = [
        (task.cost, initial_weights, 10),
        (task.gradient, initial_weights, 10),
        (task.cost, initial_weights, 10),
        (task.gradient, initial_weights, 20),
        (task.cost, shifted_weights, 30),
        (task.gradient, initial_weights, 40),
    ]
    for call, weights, expected in calls:
        call(weights, rows)
        assert task.rows_read == expected


@pytest.mark.parametrize("rows", [None, [3, 3, 7], slice(2, 9)])
def test_cost_and_gradient_apply_sample_weights(rows):
    rng = np.random.default_rng(0)
    X, y, sample_weight = rng.normal(size=(10, 2)), rng.normal(size=10), rng.random(10)
    problem = gk.Problem(X, y, gk.LOSSES["squared"], gk.Model(2, 1), sample_weight=sample_weight)
    task, batch = create_task(problem, np.zeros(3)), slice(None) if rows is None else rows
    weighted_y = (sample_weight / sample_weight.mean() * y)[batch]
    assert task.cost(task.weights, rows) == pytest.approx(np.mean(weighted_y * y[batch]))
    np.testing.assert_allclose(
        task.gradient(task.weights, rows)[0, :2], -2 * weighted_y @ X[batch] / len(weighted_y)
    )
