"""Every loss, batch size, precision, rule and storage, update by update against the NumPy reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdkernels as gk
import reference
from kernels.checks import (
    LOSS_CASES,
    TOLERANCE,
    assert_deterministic,
    assert_matches_reference,
    create_linear_problem,
)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("loss", "output_count"), LOSS_CASES)
@settings(max_examples=40)
@given(
    row_count=st.integers(1, 200),
    feature_count=st.integers(1, 140),
    batch_size=st.sampled_from([1, 2, 3, 7, 32, 65, 100, 500]),
    intercept=st.booleans(),
)
def test_any_shape_matches_the_reference(
    loss, output_count, dtype, row_count, feature_count, batch_size, intercept
):
    # A loss with a bounded gradient tolerates a larger step size, and needs it to change the weights.
    has_bounded_gradient = gk.LOSSES[loss].is_classification or loss == "huber"
    step_size = max(0.2 / feature_count, 0.03 if has_bounded_gradient else 0)
    assert_matches_reference(
        loss,
        output_count,
        dtype,
        gk.Method(batch_size, step_size),
        row_count,
        feature_count,
        intercept=intercept,
    )


@pytest.mark.parametrize("batch_size", [1, 70])
@pytest.mark.parametrize("output_count", [2, 3, 7, 47])
def test_class_counts_with_partial_tiles(output_count, batch_size):
    assert_matches_reference(
        "softmax", output_count, "float32", gk.Method(batch_size, 0.05), row_count=150, feature_count=45
    )


@pytest.mark.parametrize("batch_size", [1, 32, 300, 700])
def test_prefetching_with_many_rows(batch_size):
    assert_matches_reference(
        "softmax", 10, "float32", gk.Method(batch_size, 0.02), row_count=700, feature_count=301
    )


@pytest.mark.parametrize(("batch_size", "sparse"), [(1, False), (8, False), (70, False), (8, True)])
@pytest.mark.parametrize("rule", reference.RULES)
def test_builtin_rules_match_reference(rule, batch_size, sparse):
    assert_matches_reference(
        "softmax",
        10,
        "float64",
        gk.Method(batch_size, 0.01, gk.RULES[rule]),
        row_count=150 if batch_size > 8 else 43,
        sparse=sparse,
    )


@pytest.mark.parametrize("rule", ["adam", "svrg", "saga"])
def test_rules_in_float32_with_options_and_no_intercept(rule):
    method = gk.Method(8, 0.01, gk.RULES[rule], {"momentum": 0.0, "decay": 0.9} if rule == "adam" else {})
    assert_matches_reference("logistic", 1, "float32", method, intercept=False)


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("schedule", gk.SCHEDULES)
@pytest.mark.parametrize("l2", [0, 0.1])
def test_schedules_and_averaging(schedule, batch_size, average, l2):
    assert_matches_reference(
        "logistic",
        1,
        "float64",
        gk.Method(batch_size, 0.1, schedule=schedule, horizon=9.5, average=average),
        l2=l2,
    )


@pytest.mark.parametrize("batch_size", [1, 3, 43])
@pytest.mark.parametrize(
    ("loss", "output_count", "dtype"),
    [
        ("squared", 1, "float64"),
        ("logistic", 1, "float32"),
        ("softmax", 10, "float64"),
        ("softmax", 101, "float32"),
    ],
)
def test_sparse_rows(loss, output_count, dtype, batch_size):
    assert_matches_reference(
        loss,
        output_count,
        dtype,
        gk.Method(batch_size, 0.02, schedule="inverse-time", horizon=30),
        sparse=True,
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("l2", [4.9, 5.1, 10, 15])
def test_l2_decay_around_lazy_scaling_limit(l2, sparse):
    assert_matches_reference("logistic", 1, "float64", gk.Method(1, 0.1), l2=l2, sparse=sparse)


@pytest.mark.parametrize("thread_count", [2, 3])
@pytest.mark.parametrize(
    ("rule", "batch_size", "storage"),
    [
        *(("sgd", batch_size, "by rows") for batch_size in (3_001, 300)),
        *(("sgd", batch_size, "by features") for batch_size in (1, 8, 100)),
        ("svrg", 500, "by rows"),
        ("svrg", 100, "by features"),
        ("adam", 1, "by features"),
        ("saga", 500, "sparse"),
    ],
)
def test_multithreaded_run_matches_reference_and_is_deterministic(rule, batch_size, storage, thread_count):
    shape = (301, 1_251) if storage == "by features" else (3_001, 120)
    method = gk.Method(batch_size, 0.002, gk.RULES[rule])
    descent = assert_matches_reference(
        "softmax", 10, "float64", method, *shape, storage == "sparse", thread_count
    )
    assert (descent.thread_count, descent.spec.split_features) == (thread_count, storage == "by features")
    assert_deterministic(descent)


@pytest.mark.parametrize("batch_size", [1, 7, 43])
def test_prefetching_with_wide_rows(batch_size):
    assert_matches_reference("logistic", 1, "float64", gk.Method(batch_size, 0.01), feature_count=1_500)


def test_shuffles_are_uniform_and_seeded():
    problem = create_linear_problem(*reference.generate_data(4, 1, 1, "squared"), "squared")

    def sample_orders(seed):
        descent = gk.Descent(problem, gk.Method(1, 0.01), seed=seed)
        return np.array([descent.train_until(4 * epoch) or descent.row_order for epoch in range(1, 4_801)])

    permutations, counts = np.unique(sample_orders(0), axis=0, return_counts=True)
    assert (np.sort(permutations) == np.arange(4)).all()
    assert len(permutations) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 50  # χ² with 23 degrees of freedom
    assert (sample_orders(0) == sample_orders(0)).all()
    assert (sample_orders(0) != sample_orders(1)).any()


def test_pass_count_includes_uneven_batches_and_full_gradients():
    problem = create_linear_problem(*reference.generate_data(10, 3, 10, "softmax"), "softmax", 10)
    updates = np.arange(5)
    np.testing.assert_allclose(
        gk.Descent(problem, gk.Method(4, 1)).count_passes(updates), [0, 0.4, 0.7, 1, 1.4]
    )
    np.testing.assert_allclose(
        gk.Descent(problem, gk.Method(4, 1, gk.RULES["svrg"])).count_passes(updates), [0, 1.4, 1.7, 2, 3.4]
    )


@pytest.mark.parametrize("rule", ["svrg", "saga"])
def test_variance_reduction_reaches_the_optimum(rule):
    X, y = reference.generate_data(300, 12, 1, "squared")
    A = reference.append_ones(X)
    optimal_weights = np.linalg.solve(2 * A.T @ A / 300 + 0.1 * np.diag([1.0] * 12 + [0]), 2 * A.T @ y / 300)[
        None
    ]
    descent = gk.Descent(create_linear_problem(X, y, "squared", l2=0.1), gk.Method(1, 0.004, gk.RULES[rule]))
    descent.train_until(30 * 300)
    initial_cost, final_cost, optimal_cost = (
        reference.compute_cost(W, X, y, "squared", 0.1)
        for W in (0 * optimal_weights, descent.weights[None], optimal_weights)
    )
    assert (final_cost - optimal_cost) / (initial_cost - optimal_cost) < 1e-8


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("schedule", gk.SCHEDULES)
def test_warmup_matches_reference(schedule, batch_size):
    method = gk.Method(batch_size, 0.1, schedule=schedule, horizon=9.5, warmup=4.5)
    assert_matches_reference("logistic", 1, "float64", method)
    assert [method.compute_step_size(t) for t in range(12)] == pytest.approx(
        [reference.compute_step_size(method, t) for t in range(12)]
    )


@pytest.mark.parametrize(("rule", "batch_size"), [("sgd", 1), ("sgd", 8), ("saga", 8), ("svrg", 8)])
def test_sampling_with_replacement(rule, batch_size):
    descent = assert_matches_reference(
        "softmax", 10, "float64", gk.Method(batch_size, 0.01, gk.RULES[rule], replacement=True)
    )
    epochs = range(3, 203)
    row_orders = np.array(
        [descent.train_until(descent.updates_per_epoch * n) or descent.row_order for n in epochs]
    )
    assert np.mean([len(set(order)) for order in row_orders]) == pytest.approx(
        43 * (1 - (42 / 43) ** 43), rel=0.02
    )
    assert ((np.bincount(row_orders.ravel()) - 200) ** 2 / 200).sum() < 75  # χ² with 42 degrees of freedom


@pytest.mark.parametrize(
    "method",
    [
        gk.Method(8, 0.02, gk.RULES["adam"], {"momentum": 0.5}, "cosine", 7, warmup=3),
        gk.Method(1, 0.02),
        gk.Method(8, 0.02, gk.RULES["saga"]),
    ],
)
@pytest.mark.parametrize("initial_weights", [None, np.linspace(0, 1, 220)])
def test_reset_state_equals_new_run(method, initial_weights):
    problem = create_linear_problem(*reference.generate_data(43, 21, 10, "softmax"), "softmax", 10, l2=0.1)
    previous_weights = np.full(220, 0.1)
    reused = gk.Descent(problem, gk.Method(8, 0.01, gk.RULES["adam"]), previous_weights)
    reused.train_until(9)
    reused.reset_state(initial_weights, 7, method)
    new = gk.Descent(problem, method, previous_weights if initial_weights is None else initial_weights, 7)
    np.testing.assert_array_equal(reused.snapshots([0, 5, 20]), new.snapshots([0, 5, 20]))
