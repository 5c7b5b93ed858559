"""The partition of an epoch into batches, the row order, and the accuracy of large batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import gdkernels as gk
import reference
from kernels.checks import create_linear_problem


@given(row_count=st.integers(1, 5_000), batch_size=st.integers(1, 6_000))
def test_batch_count_is_minimal_and_sizes_are_balanced(row_count, batch_size):
    sizes = np.diff(gk.compute_batch_bounds(row_count, batch_size))
    assert (sizes.sum(), len(sizes)) == (row_count, np.ceil(row_count / batch_size))
    assert sizes.max() <= min(batch_size, sizes.min() + 1)


def test_rows_have_equal_weight_in_uneven_batches():
    descent = gk.Descent(
        create_linear_problem(np.eye(5), np.ones(5), "squared", intercept=False), gk.Method(4, 0.1)
    )
    descent.train_until(2)
    np.testing.assert_allclose(descent.weights[:5], 0.1 * 2 / 2.5)


def test_remainder_row_does_not_slow_convergence():
    X, y = reference.generate_data(4_001, 20, 1, "logistic")

    def count_updates_to_target(row_count):
        problem = create_linear_problem(X[:row_count], y[:row_count], "logistic")
        runs = [gk.Descent(problem, gk.Method(500, 2.0), seed=seed) for seed in range(16)]
        costs = np.array([gk.Evaluator(problem)(run.snapshots(range(1, 200))).cost for run in runs])
        assert (costs[:, -1] < 0.2).all()
        return (costs > 0.2).sum(axis=1).mean()

    assert count_updates_to_target(4_001) == pytest.approx(count_updates_to_target(4_000), rel=0.2)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_rows_are_sequential_without_shuffling(batch_size):
    X, y = reference.generate_data(43, 5, 1, "logistic")
    method = gk.Method(batch_size, 0.1, shuffle=False)
    descent = gk.Descent(create_linear_problem(X, y, "logistic"), method, seed=3)
    expected = reference.run_descent(X, y, "logistic", np.zeros((1, 6)), [np.arange(43)] * 2, method)
    np.testing.assert_allclose(descent.snapshots(range(1, len(expected) + 1)), expected[:, 0], atol=1e-12)


@pytest.mark.parametrize("sparse", [False, True])
def test_long_float32_sum_stays_accurate(sparse):
    row_count = 2**21
    ones = np.ones(row_count, np.float32)
    X = (
        csr_array((ones, np.zeros(row_count, np.int32), np.arange(row_count + 1)))
        if sparse
        else ones[:, None]
    )
    descent = gk.Descent(create_linear_problem(X, 0.3 * ones, "squared"), gk.Method(row_count, 1.0))
    descent.train_until(1)
    np.testing.assert_allclose(descent.weights, 0.6, rtol=1e-6)
