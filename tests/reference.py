"""Gradient descent in plain float64 NumPy, sharing no code with the kernels.

Weights here are (outputs, features + 1), with the intercept last.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special


class Formulas(NamedTuple):
    """A loss's reference functions, of scores z (rows, outputs) and labels y (rows, 1)."""

    value: Callable
    derivative: Callable
    error: Callable
    labels: Callable  # maps noisy scores of about unit variance to valid labels
    outputs: int = 1


def rmse(predicted, y):
    return np.sqrt(np.mean((predicted - y) ** 2))


LOSSES = {
    "squared": Formulas(lambda z, y: (z - y) ** 2, lambda z, y: 2 * (z - y), rmse, lambda z: z),
    "logistic": Formulas(
        value=lambda z, y: np.logaddexp(0, z) - y * z,
        derivative=lambda z, y: special.expit(z) - y,
        error=lambda z, y: np.mean((z > 0) != y),
        labels=lambda z: z > 0,
    ),
    "softmax": Formulas(
        value=lambda z, y: -np.take_along_axis(special.log_softmax(z, axis=1), y.astype(int), axis=1),
        derivative=lambda z, y: special.softmax(z, axis=1) - np.eye(z.shape[1])[y[:, 0].astype(int)],
        error=lambda z, y: np.mean(z.argmax(1) != y[:, 0]),
        labels=lambda z: z.argmax(1),
        outputs=10,
    ),
    "huber": Formulas(
        value=lambda z, y: special.huber(1, z - y),
        derivative=lambda z, y: np.where(abs(z - y) < 1, z - y, np.sign(z - y)),
        error=rmse,
        labels=lambda z: 1.5 * z,
    ),
    "poisson": Formulas(
        value=lambda z, y: special.kl_div(y, np.exp(z)),
        derivative=lambda z, y: np.exp(z) - y,
        error=lambda z, y: rmse(np.exp(z), y),
        labels=lambda z: np.floor(np.exp(np.tanh(z))),
    ),
}


def generate_data(row_count, feature_count, output_count, loss, dtype=np.float64, seed=0, density=1.0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, feature_count)) * (rng.random((row_count, feature_count)) < density)
    scores = X @ rng.standard_normal((feature_count, output_count))
    scores += rng.standard_normal((row_count, output_count))
    return X.astype(dtype), LOSSES[loss].labels(scores / feature_count**0.5).ravel().astype(dtype)


def append_ones(X):
    return np.column_stack([X.astype(float), np.ones(len(X))])


def _compute_loss_inputs(W, X, y):
    return append_ones(X) @ W.T, y.astype(float)[:, None]


def compute_mean_loss(W, X, y, loss):
    return np.mean(LOSSES[loss].value(*_compute_loss_inputs(W, X, y)))


def compute_cost(W, X, y, loss, l2):
    return compute_mean_loss(W, X, y, loss) + l2 / 2 * np.sum(W[:, :-1] ** 2)


def compute_error(W, X, y, loss):
    return LOSSES[loss].error(*_compute_loss_inputs(W, X, y))


def compute_row_gradients(W, X, y, loss):
    """Return the gradient of each row's loss, of shape (rows, outputs, features + 1)."""
    return LOSSES[loss].derivative(*_compute_loss_inputs(W, X, y))[:, :, None] * append_ones(X)[:, None, :]


def compute_step_size(method, t):
    factor = {
        "constant": 1,
        "inverse-time": 1 / (1 + t / method.horizon),
        "linear": max(0, 1 - t / method.horizon),
        "cosine": (1 + np.cos(np.pi * min(t / method.horizon, 1))) / 2,
    }[method.schedule]
    return method.step * factor * (min(1, (t + 1) / method.warmup) if method.warmup else 1)


RULES = ("sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "svrg", "saga")
"""kernels/optimizers/test_tensor_rules.py has the references of the other rules."""


class ReferenceOptimizer:
    """Maps each update's gradient g and weights W to a direction. An unknown rule fails the test."""

    def __init__(self, method):
        self.rule, self.options = method.rule.name, method.options
        self.mean, self.squares, self.t = 0, 0, 0

    def __call__(self, g, W):
        rule, self.t = self.rule, self.t + 1
        beta = self.options.get("momentum", 0.9)
        rho = self.options.get("decay", 0.999 if rule == "adam" else 0.99)
        if rule in ("momentum", "nesterov"):
            self.mean = beta * self.mean + g
            return self.mean if rule == "momentum" else g + beta * self.mean
        if rule == "adagrad":
            self.squares = self.squares + g**2
            return g / (np.sqrt(self.squares) + 1e-10)
        self.mean = beta * self.mean + (1 - beta) * g
        self.squares = rho * self.squares + (1 - rho) * g**2
        if rule == "adam":
            return self.mean / (1 - beta**self.t) / (np.sqrt(self.squares / (1 - rho**self.t)) + 1e-8)
        if rule == "rmsprop":
            return g / (np.sqrt(self.squares) + 1e-8)
        assert rule in ("sgd", "svrg", "saga"), f"{rule} has no reference"
        return g


def run_descent(X, y, loss, initial_weights, orders, method, l2=0.0, intercept=True, directions=None):
    """Return the weights after each update, training one epoch for each row order in `orders`."""
    W, rule, iterates = initial_weights.copy(), method.rule.name, []
    stored = np.zeros((len(X), *W.shape))
    compute_direction = directions or ReferenceOptimizer(method)
    for order in orders:
        if rule == "svrg":
            stored = compute_row_gradients(W, X, y, loss)
        batches = np.array_split(order, np.ceil(len(X) / method.batch_size))
        for batch in batches:
            rows = np.unique(batch) if rule == "saga" else batch  # a duplicate row stores nothing new
            gradients = compute_row_gradients(W, X[rows], y[rows], loss)
            g = (gradients - stored[rows]).sum(0) / (len(X) / len(batches))
            if rule in ("svrg", "saga"):
                g += stored.mean(0)
            if rule == "saga":
                stored[rows] = gradients
            g[:, :-1] += l2 * W[:, :-1]
            W = W - compute_step_size(method, len(iterates)) * compute_direction(g, W)
            if not intercept:
                W[:, -1] = initial_weights[:, -1]
            iterates.append(W)
    iterates = np.array(iterates)
    return iterates.cumsum(0) / np.arange(1, len(iterates) + 1)[:, None, None] if method.average else iterates
