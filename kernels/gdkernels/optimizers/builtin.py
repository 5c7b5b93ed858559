"""The built-in rules. Each is written like a custom rule, and returns its direction and its new state.

g is the gradient, w the weights, η the step size, β `momentum`, ρ `decay` and λ `weight_decay`.
"""

from functools import partial

import numpy as np

from gdkernels.composites import Numbers
from gdkernels.optimizers.tracing import UpdateContext

EPSILON, ADAGRAD_EPSILON, LAMB_EPSILON = 1e-8, 1e-10, 1e-6
INITIAL_DISTANCE = 1e-6  # Prodigy's d₀
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
MAX_PRECONDITIONED_LENGTH = 1024  # SOAP does not rotate a longer axis, whose cost grows with its square


def sgd(at: UpdateContext) -> Numbers:
    """direction = g"""
    return at.gradient


def momentum(at: UpdateContext, velocity: Numbers, *, momentum: float = 0.9) -> Numbers:
    """v ← β v + g; direction = v (Polyak, 1964)"""
    velocity = momentum * velocity + at.gradient
    return velocity, velocity


def nesterov(at: UpdateContext, velocity: Numbers, *, momentum: float = 0.9) -> Numbers:
    """v ← β v + g; direction = g + β v (Sutskever et al., 2013)"""
    velocity = momentum * velocity + at.gradient
    return at.gradient + momentum * velocity, velocity


def adagrad(at: UpdateContext, squares: Numbers) -> Numbers:
    """s ← s + g²; direction = g / (√s + ε) (Duchi et al., 2011)"""
    squares = squares + at.gradient**2
    return at.gradient / (np.sqrt(squares) + ADAGRAD_EPSILON), squares


def rmsprop(at: UpdateContext, squares: Numbers, *, decay: float = 0.99) -> Numbers:
    """s ← ρ s + (1 − ρ) g²; direction = g / (√s + ε) (Tieleman and Hinton, 2012)"""
    squares = decay * squares + (1 - decay) * at.gradient**2
    return at.gradient / (np.sqrt(squares) + EPSILON), squares


def adam(
    at: UpdateContext, mean: Numbers, squares: Numbers, *, momentum: float = 0.9, decay: float = 0.999
) -> Numbers:
    """m ← β m + (1 − β) g; s as in RMSProp; direction = m̂ / (√ŝ + ε) (Kingma and Ba, 2015)

    m̂ = m / (1 − βᵗ) and ŝ = s / (1 − ρᵗ).
    """
    mean = momentum * mean + (1 - momentum) * at.gradient
    squares = decay * squares + (1 - decay) * at.gradient**2
    # Both bias corrections are folded into scalars, which are computed once per update.
    correction = np.sqrt(1 - decay**at.number)
    direction = mean * (correction / (1 - momentum**at.number)) / (np.sqrt(squares) + EPSILON * correction)
    return direction, mean, squares


def svrg(at: UpdateContext, mean: Numbers) -> Numbers:
    """direction = g − g(snapshot) + the snapshot's mean gradient (Johnson and Zhang, 2013)"""
    return at.gradient + mean, mean


def saga(at: UpdateContext, mean: Numbers) -> Numbers:
    """direction = g − g(stored) + the mean of all stored gradients (Defazio et al., 2014)"""
    return at.gradient + mean, mean + at.batch_fraction * at.loss_gradient


def add_decay(at: UpdateContext, direction: Numbers, weight_decay: Numbers) -> Numbers:
    """Return `direction` + λ w for a matrix. Biases do not decay."""
    return direction + weight_decay * at.weights if at.weights.ndim == 2 else direction


def adamw(
    at: UpdateContext,
    mean: Numbers,
    squares: Numbers,
    *,
    momentum: float = 0.9,
    decay: float = 0.999,
    weight_decay: float = 0,
) -> Numbers:
    """direction = Adam's + λ w (Loshchilov and Hutter, 2019)"""
    direction, mean, squares = adam(at, mean, squares, momentum=momentum, decay=decay)
    return add_decay(at, direction, weight_decay), mean, squares


def lion(at: UpdateContext, mean: Numbers, *, momentum: float = 0.9, decay: float = 0.99) -> Numbers:
    """direction = sign(β m + (1 − β) g); m ← ρ m + (1 − ρ) g (Chen et al., 2023)"""
    return np.sign(momentum * mean + (1 - momentum) * at.gradient), decay * mean + (1 - decay) * at.gradient


def lamb(
    at: UpdateContext,
    mean: Numbers,
    squares: Numbers,
    *,
    momentum: float = 0.9,
    decay: float = 0.999,
    weight_decay: float = 0,
) -> Numbers:
    """u = AdamW's direction; direction = u ‖w‖ / ‖u‖ per tensor, or u if a norm is 0 (You et al., 2020)"""
    _, mean, squares = adam(at, mean, squares, momentum=momentum, decay=decay)
    denominator = np.sqrt(squares * (1 / (1 - decay**at.number))) + LAMB_EPSILON
    update = add_decay(at, mean * (1 / (1 - momentum**at.number)) / denominator, weight_decay)
    weight_norm, update_norm = np.linalg.norm(at.weights), np.linalg.norm(update)
    return update * np.where(weight_norm * update_norm == 0, 1, weight_norm / update_norm), mean, squares


def prodigy(
    at: UpdateContext,
    mean: Numbers,
    squares: Numbers,
    gradient_sum: Numbers,
    start: Numbers = np.copy,
    distance: Numbers = lambda _: INITIAL_DISTANCE,
    numerator: Numbers = lambda _: 0.0,
    *,
    momentum: float = 0.9,
    decay: float = 0.999,
    weight_decay: float = 0,
) -> Numbers:
    """Adam on d g, times d, which estimates the distance to the solution (Mishchenko and Defazio, 2024)

    r ← √ρ r + η d² ⟨g, w₀ − w⟩; z ← √ρ z + η d² g; d ← max(d, r / ‖z‖₁). η includes Adam's bias correction.
    """
    scale = distance * np.sqrt(1 - decay**at.number) / (1 - momentum**at.number)
    mean = momentum * mean + (1 - momentum) * distance * at.gradient
    squares = decay * squares + (1 - decay) * distance**2 * at.gradient**2
    weight = at.step * scale * distance / INITIAL_DISTANCE
    numerator = np.sqrt(decay) * numerator + weight * at.total(at.gradient * (start - at.weights))
    gradient_sum = np.sqrt(decay) * gradient_sum + weight * at.gradient
    distance = np.fmax(distance, numerator / at.total(abs(gradient_sum)))
    direction = scale * add_decay(at, mean / (np.sqrt(squares) + distance * EPSILON), weight_decay)
    return direction, mean, squares, gradient_sum, start, distance, numerator


def schedule_free_adamw(
    at: UpdateContext,
    squares: Numbers,
    evaluated: Numbers = np.copy,
    max_step: Numbers = lambda _: 0.0,
    weight_sum: Numbers = lambda _: 0.0,
    *,
    momentum: float = 0.9,
    decay: float = 0.999,
    weight_decay: float = 0,
) -> Numbers:
    """z ← z − η (g / (√ŝ + ε) + λ w); x ← x + c (z − x); w = β x + (1 − β) z (Defazio et al., 2024)

    x is evaluated: the mean of all z, weighted by the square of the largest η so far. z follows from w and x.
    """
    squares, correction = decay * squares + (1 - decay) * at.gradient**2, np.sqrt(1 - decay**at.number)
    update = add_decay(at, at.gradient * correction / (np.sqrt(squares) + EPSILON * correction), weight_decay)
    max_step = np.maximum(max_step, at.step)
    weight_sum = weight_sum + max_step**2
    rate = np.where(at.step > 0, max_step**2 / weight_sum / at.step, 0)  # c / η
    change = (at.weights - evaluated) * (1 / (1 - momentum)) - at.step * update  # z − x
    direction = (1 - momentum) * update - momentum * rate * change
    return direction, squares, evaluated + rate * at.step * change, max_step, weight_sum


def _orthogonalize_rows(x: Numbers) -> Numbers:
    """Return the Newton–Schulz iterate X ← (a I + b G + c G²) X, with G = X Xᵀ, for ‖X‖ ≤ 1."""
    (a, b, c), identity = NEWTON_SCHULZ_COEFFICIENTS, np.eye(len(x))
    gram, product = x @ x.T, None
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = a * identity + b * gram + c * (gram @ gram.T)
        if x.shape[1] > 1.5 * len(x):  # iterating on the small G costs less, and X is multiplied once
            gram, product = factor @ gram @ factor, factor if product is None else factor @ product
        else:
            x = factor @ x
            gram = x @ x.T
    return x if product is None else product @ x


def muon(
    at: UpdateContext, mean: Numbers, squares: Numbers, *, momentum: float = 0.95, decay: float = 0.999
) -> Numbers:
    """direction = 0.2 √max(shape) · orthogonalize(Nesterov's m̂) (Jordan et al., 2024; Liu et al., 2025)

    Biases and the output layer use Adam, with β = 0.9.
    """
    if at.weights.ndim == 1 or at.layer == at.layer_count - 1:
        return adam(at, mean, squares, decay=decay)
    mean = momentum * mean + (1 - momentum) * at.gradient
    x = momentum / (1 - momentum ** (at.number + 1)) * mean
    x = x + (1 - momentum) / (1 - momentum**at.number) * at.gradient
    x = x * (1 / (np.linalg.norm(x) + EPSILON))
    x = _orthogonalize_rows(x) if x.shape[0] <= x.shape[1] else _orthogonalize_rows(x.T).T
    return 0.2 * np.sqrt(max(x.shape)) * x, mean, squares


def _create_preconditioner(axis: int, weights: Numbers) -> Numbers:
    """Return a zero matrix for `axis`, or the scalar 0 if SOAP does not rotate that axis."""
    is_rotated = weights.ndim == 2 and 1 < weights.shape[axis] <= MAX_PRECONDITIONED_LENGTH
    return np.zeros((weights.shape[axis],) * 2) if is_rotated else 0.0


_LEFT, _RIGHT = partial(_create_preconditioner, 0), partial(_create_preconditioner, 1)


def _rotate_matrix(left: Numbers, x: Numbers, right: Numbers) -> Numbers:
    x = left @ x if np.ndim(left) else x
    return x @ right if np.ndim(right) else x


def soap(
    at: UpdateContext,
    mean: Numbers,
    squares: Numbers,
    left: Numbers = _LEFT,
    right: Numbers = _RIGHT,
    left_basis: Numbers = _LEFT,
    right_basis: Numbers = _RIGHT,
    *,
    momentum: float = 0.95,
    decay: float = 0.95,
    period: float = 10,
) -> Numbers:
    """direction = U Adam(Uᵀ g V) Vᵀ, with the eigenvectors of the mean g gᵀ and gᵀ g (Vyas et al., 2025)

    The first update only computes U and V. One QR iteration refreshes them after every `period` more.
    """
    count, gradient = at.number - 1, at.gradient
    rotated = (count > 0) * _rotate_matrix(np.transpose(left_basis), gradient, right_basis)
    rotated_at = UpdateContext(rotated, at.weights, np.maximum(count, 1))
    direction, mean, squares = adam(rotated_at, mean, squares, momentum=momentum, decay=decay)
    direction, unrotated_mean = (
        _rotate_matrix(left_basis, x, np.transpose(right_basis)) for x in (direction, mean)
    )
    is_due = count % period == 0

    def update_side(moment: Numbers, basis: Numbers, x: Numbers) -> Numbers:
        if not np.ndim(moment):
            return moment, basis
        moment = decay * moment + (1 - decay) * (x @ x.T)
        refreshed = np.where(count == 0, np.linalg.eigh(-moment)[1], np.linalg.qr(moment @ basis)[0])
        return moment, np.where(is_due, refreshed, basis)

    left, left_basis = update_side(left, left_basis, gradient)
    right, right_basis = update_side(right, right_basis, gradient.T)
    mean = np.where(is_due, _rotate_matrix(np.transpose(left_basis), unrotated_mean, right_basis), mean)
    return direction, mean, squares, left, right, left_basis, right_basis
