"""Every registered loss in NumPy against the reference, and optima against scikit-learn's solvers."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import PoissonRegressor, SGDRegressor

import gdkernels as gk
import reference
from gdkernels.optimizers.tracing import compute_loss_digest
from kernels.checks import LOSS_CASES, create_linear_problem

PARAMETRIZE_LOSSES = pytest.mark.parametrize(("name", "output_count"), LOSS_CASES)


@PARAMETRIZE_LOSSES
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_values_residuals_and_errors_match_reference(name, output_count, dtype, tolerance):
    loss, formulas = gk.LOSSES[name], reference.LOSSES[name]
    _, y = reference.generate_data(200, 5, output_count, name)
    z = np.random.default_rng(1).normal(0, 1.5, (200, output_count)).astype(dtype)
    losses, residuals = loss.compute_losses(z, y), loss.compute_residuals(z, y)
    assert losses.dtype == residuals.dtype == dtype
    assert (losses >= 0).all()
    float64_inputs, tolerances = (z.astype(float), y[:, None]), {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(losses, formulas.value(*float64_inputs).ravel(), **tolerances)
    np.testing.assert_allclose(residuals, formulas.derivative(*float64_inputs), **tolerances)
    assert loss.compute_mean_error(z, y) == pytest.approx(formulas.error(*float64_inputs), rel=tolerance)
    error = np.mean(loss.predict(z) != y) if loss.is_classification else reference.rmse(loss.predict(z), y)
    assert error == pytest.approx(formulas.error(*float64_inputs), rel=tolerance)


@PARAMETRIZE_LOSSES
def test_fitted_constant_has_zero_gradient(name, output_count):
    _, y = reference.generate_data(300, 5, output_count, name)
    scores = np.tile(gk.LOSSES[name].fit_constant(y, output_count), (300, 1))
    assert gk.LOSSES[name].get_label_error(y) is None
    np.testing.assert_allclose(reference.LOSSES[name].derivative(scores, y[:, None]).mean(0), 0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "output_count"), [case for case in LOSS_CASES if gk.LOSSES[case[0]].is_classification]
)
def test_probabilities_agree_with_the_loss(name, output_count):
    _, y = reference.generate_data(50, 5, output_count, name)
    z = np.random.default_rng(1).normal(0, 3, (50, output_count))
    probabilities = gk.LOSSES[name].predict_proba(z)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(
        -np.log(probabilities[range(50), y.astype(int)]), gk.LOSSES[name].compute_losses(z, y)
    )


@pytest.mark.parametrize(
    ("name", "y", "expected_text"),
    [("logistic", [0, 1, 2], "two classes"), ("poisson", [1, -2], "negative"), ("poisson", [0, 0], "zero")],
)
def test_invalid_labels_are_reported(name, y, expected_text):
    assert expected_text in gk.LOSSES[name].get_label_error(np.array(y))


@pytest.mark.parametrize(
    ("name", "solver", "tolerance"),
    [
        ("poisson", PoissonRegressor(alpha=0.1, tol=1e-12), 1e-6),
        (
            "huber",
            SGDRegressor("huber", epsilon=1, alpha=0.1, max_iter=2_000, tol=None, random_state=0),
            3e-3,
        ),
    ],
)
def test_optima_agree_with_scikit_learn(name, solver, tolerance):
    X, y = reference.generate_data(300, 6, 1, name)
    objective = gk.Objective(create_linear_problem(X, y, name, l2=0.1))
    optimum = minimize(objective, np.zeros(7), jac=True, method="L-BFGS-B", tol=1e-14).x
    solver.fit(X, y)
    np.testing.assert_allclose(optimum, np.append(solver.coef_, solver.intercept_), atol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_overflowing_poisson_score_never_has_low_cost(dtype):
    evaluator = gk.Evaluator(create_linear_problem(np.ones((3, 1), dtype), np.arange(3), "poisson"))
    assert not (evaluator(np.array([[1e30, 0], [1e3, 0], [-1e30, 0]])).cost < 1e20).any()


@pytest.mark.parametrize("name", gk.LOSSES)
def test_subclass_of_each_loss_can_be_traced(name):
    assert compute_loss_digest(type("Custom", (type(gk.LOSSES[name]),), {})())


def test_edited_custom_loss_is_compiled_again():
    class Scaled(type(gk.LOSSES["squared"])):
        def differentiate(self, scores, y):
            scores.update(lambda z, _: factor * (z - y))

    X, y = reference.generate_data(20, 3, 1, "squared")
    weights = {}
    for factor in (2, 6):
        descent = gk.Descent(gk.Problem(X, y, Scaled(), gk.Model(3, 1)), gk.Method(20, 0.1))
        weights[factor] = descent.snapshots([1])[0]
    assert weights[2].any()
    np.testing.assert_allclose(weights[6], 3 * weights[2], rtol=1e-5)
