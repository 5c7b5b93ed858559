"""Networks, update by update against the NumPy reference, at widths that leave partial tiles.

Widths, depth, batch size and schedule are run-time values, so the tests share few kernels. Each loss and
each rule is tested once; GDBENCH_TEST_ALL=1 tests every combination of loss, rule and batch type.
"""

import os
from itertools import cycle, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

import gdkernels as gk
import network_reference
import reference
from gdkernels.runtime import cpu
from kernels.checks import assert_deterministic

TOLERANCE = {"float32": 2e-5, "float64": 1e-9}
HIDDEN_WIDTHS = [(13,), (67, 5), (9, 21, 11), (3, 70, 1, 7)]
BATCH_SIZES = {"one block": (1, 3, 30), "several blocks": (70, 150)}
RULES = [name for name in reference.RULES if name not in ("saga", "svrg")]
if os.environ.get("GDBENCH_TEST_ALL"):
    COMBINATIONS = list(product(RULES, gk.LOSSES, BATCH_SIZES))
    OTHER_CPUS = list(product([(16, 16), (32, 16), (64, 32)], TOLERANCE, (1, 30, 70)))
else:
    losses = sorted(set(gk.LOSSES) - {"softmax"})
    COMBINATIONS = list(zip(RULES[1:], cycle(losses), cycle(BATCH_SIZES)))
    OTHER_CPUS = [((64, 32), "float32", 30), ((16, 16), "float64", 1)]


def assert_matches_reference(
    method,
    hidden=(13, 9),
    loss="softmax",
    dtype="float64",
    *,
    row_count=150,
    feature_count=21,
    density=1.0,
    sparse=False,
    thread_count=1,
    l2=0.1,
    intercept=True,
    output_count=None,
    compute_direction=None,
):
    output_count = output_count or reference.LOSSES[loss].outputs
    X, y = reference.generate_data(row_count, feature_count, output_count, loss, dtype, density=density)
    model, widths = (
        gk.Model(feature_count, output_count, hidden, intercept),
        (feature_count, *hidden, output_count),
    )
    noise = np.random.default_rng(1).normal(0, 0.05, model.size)  # ReLU is not differentiable at a zero bias
    initial_weights = (model.initialize_weights(0, seed=2) * 0.7 + noise).astype(dtype).astype(float)
    problem = gk.Problem(csr_array(X) if sparse else X, y, gk.LOSSES[loss], model, l2)
    descent = gk.Descent(problem, method, initial_weights, seed=5, thread_count=thread_count)
    # Square numbers split the per-sample kernel's blocks at many offsets, and leave some unsplit.
    per_epoch = descent.updates_per_epoch
    checkpoints = np.union1d(np.arange(1, per_epoch**0.5, dtype=int) ** 2, [per_epoch])
    snapshots, orders = [], []
    for epoch in range(2):
        snapshots.extend(descent.snapshots(checkpoints + epoch * per_epoch))
        orders.append(descent.row_order)
    expected = network_reference.run_descent(
        X, y, loss, widths, initial_weights, orders, method, l2, intercept, compute_direction
    )
    assert abs(expected[-1] - initial_weights).max() > 50 * TOLERANCE[dtype]
    expected_snapshots = expected[np.concatenate([checkpoints, checkpoints + per_epoch]) - 1]
    np.testing.assert_allclose(snapshots, expected_snapshots, atol=TOLERANCE[dtype], rtol=0)
    return descent


@pytest.mark.parametrize(("rule", "loss", "batch_type"), COMBINATIONS)
def test_rules_and_losses_match_reference_at_all_depths(rule, loss, batch_type):
    for hidden, batch_size in product(HIDDEN_WIDTHS, BATCH_SIZES[batch_type]):
        assert_matches_reference(gk.Method(batch_size, 0.001, gk.RULES[rule]), hidden, loss)


@settings(max_examples=60)
@given(
    row_count=st.integers(1, 200),
    feature_count=st.integers(1, 140),
    hidden=st.lists(st.integers(1, 140), min_size=1, max_size=4),
    batch_size=st.sampled_from([1, 2, 6, 7, 32, 64, 65, 500]),
    density=st.sampled_from([0.1, 0.6, 1]),
    intercept=st.booleans(),
)
def test_any_shape_matches_the_reference(batch_size, hidden, **shape):
    assert_matches_reference(gk.Method(batch_size, 0.01), hidden, **shape)


@pytest.mark.parametrize("batch_size", [1, 32, 150])
def test_float32_on_data_large_enough_to_prefetch(batch_size):
    assert_matches_reference(
        gk.Method(batch_size, 0.002 * batch_size**0.5),
        (75, 10),
        dtype="float32",
        feature_count=701,
        density=0.2,
    )


@pytest.mark.parametrize(("target", "dtype", "batch_size"), OTHER_CPUS)
def test_other_vector_widths_match_reference(monkeypatch, target, dtype, batch_size):
    """LLVM splits vectors that are wider than this CPU's."""
    monkeypatch.setattr(cpu, "detect_target_cpu", lambda: cpu.Cpu(*target))
    for hidden in [(5, 150), (77, 49, 20)]:
        descent = assert_matches_reference(
            gk.Method(batch_size, 0.002 * batch_size**0.5), hidden, dtype=dtype, feature_count=70, density=0.7
        )
        assert descent.spec.cpu == target


@pytest.mark.parametrize("batch_size", [1, 8, 70])
@pytest.mark.parametrize("schedule", gk.SCHEDULES)
def test_schedules_with_warmup_and_replacement(schedule, batch_size):
    assert_matches_reference(
        gk.Method(batch_size, 0.02, schedule=schedule, horizon=9.5, warmup=3, replacement=True)
    )


@pytest.mark.parametrize("batch_size", [1, 8, 150])
def test_rows_are_sequential_without_shuffling(batch_size):
    descent = assert_matches_reference(gk.Method(batch_size, 0.02, shuffle=False))
    assert (descent.row_order == np.arange(150)).all()


@pytest.mark.parametrize("batch_size", [1, 8])
def test_lazy_scale_is_applied_before_underflow(batch_size):
    assert_matches_reference(gk.Method(batch_size, 0.1), l2=4.9, row_count=300)


@pytest.mark.parametrize("batch_size", [1, 30])
def test_custom_rule_with_averaging_and_many_classes(batch_size):
    def add_constant_drift(at, mean, *, drift=0.01):
        """Return a direction that is nonzero even for a zero gradient, as in the padding."""
        mean = 0.5 * mean + at.gradient
        return mean - drift + 0.1 * at.weights, mean

    means = [0]

    def compute_direction(gradient, weights):
        means.append(0.5 * means[-1] + gradient)
        return means[-1] - 0.01 + 0.1 * weights

    assert_matches_reference(
        gk.Method(batch_size, 0.01, gk.Rule.from_function(add_constant_drift), average=True),
        output_count=71,
        compute_direction=compute_direction,
    )


@pytest.mark.parametrize(
    ("rule", "batch_size", "lazy"),
    [("sgd", 1, True), ("sgd", 30, True), ("sgd", 150, True), ("adam", 8, False)],
)
@pytest.mark.parametrize("hidden", [(5,), (67, 9)])
def test_sparse_rows(rule, batch_size, lazy, hidden):
    method = gk.Method(batch_size, 0.005, gk.RULES[rule])
    descent = assert_matches_reference(method, hidden, feature_count=500, density=0.004, sparse=True)
    assert descent.spec.lazy_l2 == lazy


@pytest.mark.parametrize("sparse", [False, True])
def test_long_float32_sum_stays_accurate(sparse):
    X, model = np.ones((2**21, 1), np.float32), gk.Model(1, 1, (2,))
    problem = gk.Problem(csr_array(X) if sparse else X, X[:, 0], gk.LOSSES["squared"], model)
    initial_weights, widths = np.full(model.size, 0.3), (1, 2, 1)
    descent = gk.Descent(problem, gk.Method(len(X), 1), initial_weights)
    descent.train_until(1)
    gradient = network_reference.compute_gradient_sum(initial_weights, widths, X[:1], X[0], "squared")
    np.testing.assert_allclose(initial_weights - descent.weights, gradient, rtol=1e-5)


@pytest.mark.parametrize("thread_count", [2, 3])
@pytest.mark.parametrize(
    ("rule", "batch_size", "split"), [("sgd", 700, False), ("sgd", 1, True), ("adam", 20, True)]
)
def test_multithreaded_run_matches_reference_and_is_deterministic(rule, batch_size, split, thread_count):
    method = gk.Method(batch_size, 0.001, gk.RULES[rule])
    descent = assert_matches_reference(
        method, (45, 7), row_count=700, feature_count=601, thread_count=thread_count
    )
    assert (descent.thread_count, descent.spec.split_features) == (thread_count, split)
    assert_deterministic(descent)


def create_mlp_problem(hidden, row_count=20, feature_count=4):
    X, y = reference.generate_data(row_count, feature_count, 10, "softmax")
    return gk.Problem(X, y, gk.LOSSES["softmax"], gk.Model(feature_count, 10, hidden))


@pytest.mark.parametrize("rule", ["saga", "svrg"])
def test_variance_reduction_is_rejected_with_reason(rule):
    method = gk.Method(4, 0.1, gk.RULES[rule])
    assert "only for a linear model" in gk.get_unsupported_reason(create_mlp_problem((5,)), method)
    with pytest.raises(ValueError, match=f"{rule} cannot train a network"):
        gk.Descent(create_mlp_problem((5,)), method)


@pytest.mark.parametrize("hidden", [(10**6, 10**6), (10**30,), (1, 10**9, 1)])
def test_network_too_large_for_memory_is_rejected(hidden):
    with pytest.raises(ValueError, match="MB of memory"):
        gk.Descent(create_mlp_problem(hidden), gk.Method(4, 0.1))


@pytest.mark.parametrize("batch_size", [1, 8, 70])
def test_divergence_is_visible_in_cost(batch_size):
    problem = create_mlp_problem((13, 70), row_count=140)
    descent = gk.Descent(problem, gk.Method(batch_size, 1e150), problem.model.initialize_weights(0, seed=0))
    descent.train_until(200)
    assert not gk.Evaluator(problem)(descent.weights[None]).cost[0] < 1e100
