"""Lazy updates on sparse rows match the NumPy reference."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import gdkernels as gk
import reference
from kernels.checks import assert_matches_reference, create_linear_problem

WIDE_SPARSE_DATA = {"row_count": 150, "feature_count": 2_500, "sparse": True, "density": 0.004}
LINEAR_RULES = [name for name, rule in gk.RULES.items() if rule.graph.is_linear]


def assert_deferred_run_matches(*args, **options):
    descent = assert_matches_reference(*args, **options, **WIDE_SPARSE_DATA)
    assert descent.spec.deferred


@pytest.mark.parametrize("schedule", gk.SCHEDULES)
@pytest.mark.parametrize("l2", [0, 0.5])
@pytest.mark.parametrize("rule", LINEAR_RULES)
def test_linear_rules_match_reference(rule, l2, schedule):
    for batch_size in (1, 3):
        method = gk.Method(
            batch_size, 0.02, gk.RULES[rule], {}, schedule, 200, warmup=9, average=rule == "sgd"
        )
        assert_deferred_run_matches("logistic", 1, "float64", method, l2=l2)


@pytest.mark.parametrize("l2", [4.9, 5.1, 10])
def test_l2_decay_around_lazy_scaling_limit(l2):
    assert_deferred_run_matches("logistic", 1, "float64", gk.Method(1, 0.1, gk.RULES["saga"]), l2=l2)


@pytest.mark.parametrize(
    ("rule", "options", "average"),
    [("nesterov", {"momentum": 0.0}, True), ("svrg", {}, True), ("saga", {}, False)],
)
def test_many_classes_in_float32_without_an_intercept(rule, options, average):
    method = gk.Method(2, 0.02, gk.RULES[rule], options, average=average, replacement=True)
    assert_deferred_run_matches("softmax", 10, "float32", method, intercept=False)


def test_custom_linear_rule_is_deferred():
    def scale_by_inverse_sqrt(at):
        return at.gradient / np.sqrt(at.number) + 0.1 * at.weights

    update_numbers = iter(range(1, 1_000))
    method = gk.Method(1, 0.1, gk.Rule.from_function(scale_by_inverse_sqrt))
    compute_direction = lambda g, W: scale_by_inverse_sqrt(gk.UpdateContext(g, W, next(update_numbers)))  # noqa: E731
    assert_deferred_run_matches(
        "logistic", 1, "float64", method, intercept=False, compute_direction=compute_direction
    )


@pytest.mark.parametrize("rule", ["momentum", "saga"])
def test_long_sparse_run_equals_dense_run_for_any_checkpoints(rule):
    # This density leaves empty rows and unused features.
    X, y = reference.generate_data(300, 3_000, 1, "logistic", density=0.001)
    method = gk.Method(1, 0.01, gk.RULES[rule])
    dense, sparse = (
        gk.Descent(create_linear_problem(data, y, "logistic", l2=0.01), method) for data in (X, csr_array(X))
    )
    weights = sparse.snapshots([20_000])
    np.testing.assert_allclose(weights, dense.snapshots([20_000]), atol=1e-11)
    sparse.reset_state()
    np.testing.assert_array_equal(sparse.snapshots(range(0, 20_001, 125))[-1:], weights)


def test_nonlinear_rules_report_slow_path_reason():
    X, y = reference.generate_data(300, 3_000, 1, "logistic", density=0.001)
    problem = create_linear_problem(csr_array(X), y, "logistic")
    for name in (*reference.RULES, "lamb"):
        rule = gk.RULES[name]
        reason = gk.get_slow_path_reason(problem, gk.Method(1, 0.1, rule))
        assert reason is None if name in LINEAR_RULES else "3,000 features" in reason
        assert gk.get_slow_path_reason(problem, gk.Method(300, 0.1, rule)) is None
