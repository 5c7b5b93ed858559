"""The fastest known implementations of an epoch on a ReLU network without gdbench.

Each factory returns `run_epoch(order)`, which starts from the job's layers, applies one `sgd` or `adam`
update per batch on the mean softmax loss, and returns the first matrix. The batch size divides the row count.
"""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sklearn
from sklearn.neural_network import MLPClassifier

from peers.linear_peers import HAS_TORCH

STEP_SIZE, MOMENTUM, DECAY, EPSILON = 1e-3, 0.9, 0.999, 1e-8


class NetworkJob(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    layers: list  # (W, b), with W shaped (outputs, inputs)
    batch_size: int
    rule: str

    @property
    def hidden(self):
        return [len(b) for _, b in self.layers[:-1]]


def create_numpy_epoch(job, block_rows=1_000):
    X, y, layers, batch_size, rule = job
    block_rows = min(block_rows, batch_size)
    row_indices = np.arange(block_rows)

    def compute_gradients(matrices, biases, x, labels):
        inputs = [x]
        for W, b in zip(matrices, biases, strict=True):
            z = inputs[-1] @ W.T
            z += b
            inputs.append(z if W is matrices[-1] else np.maximum(z, 0, out=z))
        residuals = np.exp(inputs.pop() - z.max(1, keepdims=True))
        residuals /= residuals.sum(1, keepdims=True)
        residuals[row_indices[: len(labels)], labels] -= 1
        residuals /= batch_size
        matrix_gradients, bias_gradients = [], []
        for W, layer_input in zip(matrices[::-1], inputs[::-1], strict=True):
            matrix_gradients.insert(0, residuals.T @ layer_input)
            bias_gradients.insert(0, residuals.sum(0))
            if layer_input is not x:
                residuals = (residuals @ W) * (layer_input > 0)
        return matrix_gradients + bias_gradients

    def run_epoch(order):
        matrices, biases = ([part.copy() for part in parts] for parts in zip(*layers, strict=True))
        means, squares = ([np.zeros_like(part) for part in matrices + biases] for _ in range(2))
        for t, start in enumerate(range(0, len(X), batch_size), 1):
            total = None
            for offset in range(start, start + batch_size, block_rows):
                rows = slice(offset, min(offset + block_rows, start + batch_size))
                rows = rows if batch_size == len(X) else order[rows]
                gradients = compute_gradients(matrices, biases, X[rows], y[rows])
                if total:
                    gradients = [np.add(a, b, out=a) for a, b in zip(total, gradients, strict=True)]
                total = gradients
            for w, g, m, s in zip(matrices + biases, total, means, squares, strict=True):
                if rule == "adam":
                    m += (1 - MOMENTUM) * (g - m)
                    s += (1 - DECAY) * (g * g - s)
                    g = m / (1 - MOMENTUM**t) / (np.sqrt(s / (1 - DECAY**t)) + EPSILON)
                g *= STEP_SIZE
                w -= g
        return matrices[0]

    return run_epoch


def create_jax_epoch(job):
    jax.config.update("jax_enable_x64", False)
    tree_map = jax.tree.map

    def compute_loss(layers, x, labels):
        for W, b in layers[:-1]:
            x = jax.nn.relu(x @ W + b)
        log_probs = jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])
        return -jnp.mean(jnp.sum(log_probs * jax.nn.one_hot(labels, log_probs.shape[1]), 1))

    def apply_update(state, x, labels):
        w, m, s, n = state
        g = jax.grad(compute_loss)(w, x, labels)
        if job.rule == "adam":
            n = n + 1
            m = tree_map(lambda m, g: MOMENTUM * m + (1 - MOMENTUM) * g, m, g)
            s = tree_map(lambda s, g: DECAY * s + (1 - DECAY) * g * g, s, g)
            g = tree_map(lambda m, s: m / (1 - MOMENTUM**n) / (jnp.sqrt(s / (1 - DECAY**n)) + EPSILON), m, s)
        return tree_map(lambda w, g: w - STEP_SIZE * g, w, g), m, s, n

    @jax.jit
    def run_updates(w, X, y, order):
        state = w, tree_map(jnp.zeros_like, w), tree_map(jnp.zeros_like, w), jnp.float32(0)
        if job.batch_size == len(X):
            return apply_update(state, X, y)[0]
        batches = order.reshape(-1, job.batch_size)
        return jax.lax.scan(lambda state, r: (apply_update(state, X[r], y[r]), None), state, batches)[0][0]

    data = [(jnp.array(W.T), jnp.array(b)) for W, b in job.layers], jnp.array(job.X), jnp.array(job.y)
    return lambda order: np.asarray(run_updates(*data, order)[0][0]).T


def create_torch_epoch(job):
    """Return `run_epoch` with autograd and the fused optimizers."""
    import torch
    from torch.nn.functional import cross_entropy, linear

    X, y = torch.from_numpy(job.X), torch.from_numpy(job.y)

    def run_epoch(order):
        layers = [[torch.tensor(part, requires_grad=True) for part in layer] for layer in job.layers]
        optimizer_class = torch.optim.Adam if job.rule == "adam" else torch.optim.SGD
        optimizer = optimizer_class([part for layer in layers for part in layer], lr=STEP_SIZE, fused=True)
        for rows in torch.from_numpy(order).split(job.batch_size):
            x, labels = (X, y) if len(rows) == len(X) else (X.index_select(0, rows), y.index_select(0, rows))
            for W, b in layers[:-1]:
                x = linear(x, W, b).relu_()
            optimizer.zero_grad()
            cross_entropy(linear(x, *layers[-1]), labels).backward()
            optimizer.step()
        return layers[0][0].detach().numpy()

    return run_epoch


def create_sklearn_epoch(job):
    """Return `run_epoch` with scikit-learn's shuffling. An initial fit enables the warm start."""
    network = MLPClassifier(job.hidden, solver=job.rule, alpha=0, momentum=0, learning_rate_init=STEP_SIZE)
    network.set_params(batch_size=job.batch_size, max_iter=1, warm_start=True)

    def fit_network(X, y):
        # It warns that one epoch has not converged, and of the first fit's short batch.
        with warnings.catch_warnings(action="ignore"), sklearn.config_context(assume_finite=True):
            return network.fit(X, y).coefs_[0].T

    classes, examples = np.unique(job.y, return_index=True)
    fit_network(job.X[examples], classes)

    def run_epoch(order):
        network.coefs_ = [W.T.copy() for W, _ in job.layers]
        network.intercepts_ = [b.copy() for _, b in job.layers]
        network.shuffle = bool((np.diff(order) < 0).any())
        return fit_network(job.X, job.y)

    return run_epoch


def create_network_peers(job):
    """Return {name: run_epoch}."""
    factories = {"JAX": create_jax_epoch, "NumPy": create_numpy_epoch, "MLPClassifier": create_sklearn_epoch}
    if HAS_TORCH:
        factories["PyTorch"] = create_torch_epoch
    return {name: create_epoch(job) for name, create_epoch in factories.items()}
