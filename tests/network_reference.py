"""A ReLU network and its gradient descent in plain float64 NumPy, sharing no code with the kernels.

Weights are flat: every matrix, as (outputs, inputs), and then every layer's biases.
"""

from itertools import pairwise

import numpy as np

import reference


def split_weights(weights, widths):
    shapes = [(fan_out, fan_in) for fan_in, fan_out in pairwise(widths)]
    shapes += [(width,) for width in widths[1:]]
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    parts = [part.reshape(shape) for part, shape in zip(np.split(weights, ends[:-1]), shapes, strict=True)]
    return parts[: len(widths) - 1], parts[len(widths) - 1 :]


def get_penalty_mask(weights, widths):
    return np.arange(len(weights)) < len(weights) - sum(widths[1:])


def run_forward(weights, widths, X):
    """Return the input of each layer, and the scores."""
    inputs = [X.astype(float)]
    for W, b in zip(*split_weights(weights, widths), strict=True):
        outputs = inputs[-1] @ W.T + b
        inputs.append(np.maximum(outputs, 0))
    return inputs[:-1], outputs


def compute_cost(weights, widths, X, y, loss, l2):
    losses = reference.LOSSES[loss].value(run_forward(weights, widths, X)[1], y.astype(float)[:, None])
    return losses.mean() + l2 / 2 * np.sum(weights[get_penalty_mask(weights, widths)] ** 2)


def compute_error(weights, widths, X, y, loss):
    return reference.LOSSES[loss].error(run_forward(weights, widths, X)[1], y.astype(float)[:, None])


def compute_gradient_sum(weights, widths, X, y, loss):
    inputs, scores = run_forward(weights, widths, X)
    residuals = reference.LOSSES[loss].derivative(scores, y.astype(float)[:, None])
    matrix_gradients, bias_gradients = [], []
    for W, layer_input in zip(split_weights(weights, widths)[0][::-1], inputs[::-1], strict=True):
        matrix_gradients.insert(0, residuals.T @ layer_input)
        bias_gradients.insert(0, residuals.sum(0))
        residuals = residuals @ W * (layer_input > 0)
    return np.concatenate(matrix_gradients + bias_gradients, axis=None)


def run_descent(X, y, loss, widths, initial_weights, orders, method, l2=0.0, intercept=True, directions=None):
    """Return the weights after each update, training one epoch for each row order in `orders`."""
    weights, iterates, penalty_mask = initial_weights, [], get_penalty_mask(initial_weights, widths)
    compute_direction = directions or reference.ReferenceOptimizer(method)
    for order in orders:
        batches = np.array_split(order, np.ceil(len(X) / method.batch_size))
        for rows in batches:
            gradient = compute_gradient_sum(weights, widths, X[rows], y[rows], loss) / (len(X) / len(batches))
            direction = compute_direction(gradient + l2 * weights * penalty_mask, weights)
            change = reference.compute_step_size(method, len(iterates)) * direction
            weights = weights - (change if intercept else change * penalty_mask)
            iterates.append(weights)
    iterates = np.array(iterates)
    return iterates.cumsum(0) / np.arange(1, len(iterates) + 1)[:, None] if method.average else iterates
