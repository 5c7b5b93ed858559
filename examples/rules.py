"""Update rules in plain NumPy. Race them with `gdbench compare mnist-5k --rules adam,rules.py:lars`."""

import numpy as np


def lion(at, mean, *, beta=0.9, decay=0.99):
    """Return the sign of the interpolated momentum, and the new moving average (Chen et al., 2023)."""
    direction = np.sign(beta * mean + (1 - beta) * at.gradient)
    return direction, decay * mean + (1 - decay) * at.gradient


def adamw(at, mean, mean_square, *, momentum=0.9, decay=0.999, weight_decay=0.01):
    """Return Adam's direction with decoupled weight decay, and both moments (Loshchilov and Hutter, 2019)."""
    mean = momentum * mean + (1 - momentum) * at.gradient
    mean_square = decay * mean_square + (1 - decay) * at.gradient**2
    denominator = np.sqrt(mean_square * (1 / (1 - decay**at.number))) + 1e-8
    corrected_mean = mean * (1 / (1 - momentum**at.number))
    return corrected_mean / denominator + weight_decay * at.weights, mean, mean_square


def cautious_adamw(at, mean, mean_square, *, momentum=0.9, decay=0.999):
    """Return Adam's direction where its sign is the gradient's, rescaled per tensor (Liang et al., 2024)."""
    direction, mean, mean_square = adamw(
        at, mean, mean_square, momentum=momentum, decay=decay, weight_decay=0
    )
    agrees = direction * at.gradient > 0
    return direction * agrees / np.maximum(agrees.mean(), 1e-3), mean, mean_square


def lars(at, velocity, *, momentum=0.9):
    """Return momentum on each matrix's gradient, scaled to the norm of its weights (You et al., 2017)."""
    gradient = at.gradient
    if gradient.ndim == 2:
        gradient = gradient * (np.linalg.norm(at.weights) + 1e-3) / (np.linalg.norm(gradient) + 1e-12)
    velocity = momentum * velocity + gradient
    return velocity, velocity


def adafactor(at, rows=lambda w: np.zeros(len(w)), columns=lambda w: np.zeros(w.shape[-1])):
    """Return RMSProp's direction with a second moment of rank one (Shazeer and Stern, 2018)."""
    decay, squares = 1 - at.number**-0.8, at.gradient**2 + 1e-30
    if squares.ndim == 2:
        rows = decay * rows + (1 - decay) * squares.mean(axis=1)
        columns = decay * columns + (1 - decay) * squares.mean(axis=0)
        direction = at.gradient * np.outer((rows / rows.mean()) ** -0.5, columns**-0.5)
    else:
        rows = decay * rows + (1 - decay) * squares
        direction = at.gradient / np.sqrt(rows)
    direction = direction / np.maximum(1, np.sqrt(np.mean(direction**2)))
    return direction * np.maximum(1e-3, np.sqrt(np.mean(at.weights**2))), rows, columns


def create_left(weights):
    return 1e-4 * np.eye(len(weights))


def create_right(weights):
    return create_left(weights.T)


def shampoo(
    at, left=create_left, right=create_right, left_root=create_left, right_root=create_right, *, period=10
):
    """Return L^(-1/4) g R^(-1/4), with the roots recomputed every `period` updates (Gupta et al., 2018)."""

    def update_root(moment, root):
        values, vectors = np.linalg.eigh(moment)
        new_root = (vectors * np.maximum(values, 1e-4) ** -0.25) @ vectors.T
        return np.where((at.number - 1) % period == 0, new_root, root)

    g = at.gradient
    if g.ndim == 1:
        left = left + np.outer(g, g)
        left_root = update_root(left, left_root)
        return left_root @ (left_root @ g), left, right, left_root, right_root
    left, right = left + g @ g.T, right + g.T @ g
    left_root, right_root = update_root(left, left_root), update_root(right, right_root)
    return left_root @ g @ right_root, left, right, left_root, right_root
