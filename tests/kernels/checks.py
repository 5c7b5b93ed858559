"""Shared helpers that create linear problems and compare training runs with the NumPy reference."""

import numpy as np
from scipy.sparse import csr_array

import gdkernels as gk
import reference

LOSS_CASES = [(name, reference.LOSSES[name].outputs) for name in gk.LOSSES]
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


def create_linear_problem(X, y, loss, output_count=1, l2=0.0, intercept=True):
    return gk.Problem(X, y, gk.LOSSES[loss], gk.Model(X.shape[1], output_count, (), intercept), l2)


def assert_matches_reference(
    loss,
    output_count,
    dtype,
    method,
    row_count=43,
    feature_count=21,
    sparse=False,
    thread_count=1,
    l2=0.1,
    intercept=True,
    density=0.3,
    compute_direction=None,
):
    """Train for two epochs, compare the snapshots with the reference, and return the Descent."""
    X, y = reference.generate_data(
        row_count, feature_count, output_count, loss, dtype, density=density if sparse else 1
    )
    problem = create_linear_problem(csr_array(X) if sparse else X, y, loss, output_count, l2, intercept)
    initial_weights = (
        np.random.default_rng(1).normal(0, 0.1, (output_count, feature_count + 1)).astype(dtype).astype(float)
    )
    descent = gk.Descent(
        problem, method, problem.model.from_solver_format(initial_weights), seed=5, thread_count=thread_count
    )
    # Checkpoints 1, 6, 7, 12, … split the per-sample kernel's blocks at every offset.
    checkpoints = np.arange(1, 2 * descent.updates_per_epoch + 1)
    checkpoints = checkpoints[(checkpoints % 6 < 2) | (checkpoints % descent.updates_per_epoch == 0)]
    snapshots, orders = [], []
    for epoch_checkpoints in np.split(
        checkpoints, [np.searchsorted(checkpoints, descent.updates_per_epoch, "right")]
    ):
        snapshots.extend(descent.snapshots(epoch_checkpoints))
        orders.append(descent.row_order)
    expected = reference.run_descent(
        X, y, loss, initial_weights, orders, method, l2, intercept, compute_direction
    )
    assert abs(expected[-1] - initial_weights).max() > 50 * TOLERANCE[dtype]
    trained = problem.model.to_solver_format(np.array(snapshots))
    np.testing.assert_allclose(trained, expected[checkpoints - 1], atol=TOLERANCE[dtype], rtol=0)
    np.testing.assert_array_equal(descent.weights, snapshots[-1])
    return descent


def assert_deterministic(descent):
    results = []
    for _ in range(2):
        descent.reset_state()
        descent.train_until(2 * descent.updates_per_epoch)
        results.append(descent.weights)
    np.testing.assert_array_equal(*results)
