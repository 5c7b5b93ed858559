"""Custom solvers to race against the built-in variants: two in NumPy, and one of scikit-learn's."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge


def signum(task, step, momentum=0.9):
    """Step along the sign of the averaged gradient (Bernstein et al., 2018). gdbench tunes `step`."""
    weights, velocity = task.weights, np.zeros_like(task.weights)
    for update_number, rows in enumerate(task.batches(), 1):
        velocity += (1 - momentum) * (task.gradient(weights, rows) - velocity)
        weights -= step / update_number**0.5 * np.sign(velocity)
        yield weights


def polyak(task, step, scale=0.5):
    """Step by the Polyak step size for a minimum cost of 0, capped at `step` (Loizou et al., 2021)."""
    weights = task.weights
    for update, rows in enumerate(task.batches()):
        gradient = task.gradient(weights, rows)
        polyak_step_size = task.cost(weights, rows) / (scale * np.vdot(gradient, gradient))
        weights -= task.schedule(update) * min(polyak_step_size, step) * gradient
        yield weights


def scikit_learn(task, iterations):
    """Return (coef, intercept) after `iterations` of L-BFGS, or of LSQR for regression. Neither can yield."""
    if task.weights.ndim == 1 or task.loss not in ("squared", "logistic", "softmax"):
        raise ValueError("this example fits linear models, with a squared, logistic or softmax loss")
    penalty = task.l2 * len(task.y)  # scikit-learn sums the loss over the rows
    if task.loss == "squared":
        model = Ridge(alpha=penalty / 2, solver="lsqr", max_iter=iterations, tol=0)
    else:
        model = LogisticRegression(max_iter=iterations, tol=0, warm_start=True)
        if hasattr(model, "alpha"):  # from scikit-learn 1.10
            model.alpha = penalty
        else:
            model.C = 1 / penalty if penalty else np.inf
        model.coef_, model.intercept_ = task.weights[:, :-1], task.weights[:, -1]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(task.X, task.y, sample_weight=task.sample_weight)
    return model.coef_, model.intercept_
