"""The fastest known implementations of an SGD epoch on a linear model without gdbench.

Each factory returns `run_epoch(order)`, which starts from zero weights, has no intercept, and per batch sets
W = (1 − step_size · L2) W − step_size · mean gradient. The batch size divides the row count.
"""

from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
from sklearn.linear_model import SGDClassifier, SGDRegressor

L2 = 1e-2
HAS_TORCH = find_spec("torch") is not None


class Job(NamedTuple):
    X: Any
    y: np.ndarray
    loss: str
    output_count: int
    batch_size: int
    step_size: float

    @property
    def decay(self):
        return 1 - self.step_size * L2

    def create_zero_weights(self):
        return np.zeros((self.output_count, self.X.shape[1]), self.X.dtype)


def create_numpy_epoch(job, block_rows=None):
    """Return `run_epoch`. `block_rows` rows at a time stay in the cache between the two matrix products."""
    X, y, loss, _, batch_size, step_size = job
    block_rows = min(block_rows or batch_size, batch_size)
    row_indices, decay = np.arange(block_rows), job.decay
    target = y if loss == "softmax" else y.astype(X.dtype)

    def compute_gradient(W, x, t):
        z = np.ascontiguousarray((x @ W.T).T)
        if loss == "softmax":
            z -= z.max(0)
            np.exp(z, out=z)
            z /= z.sum(0)
            z[t, row_indices[: len(t)]] -= 1
        else:
            z = 1 / (1 + np.exp(-z)) - t if loss == "logistic" else 2 * (z - t)
        return z @ x

    def run_epoch(order):
        W = job.create_zero_weights()
        for start in range(0, len(X), batch_size):
            G = 0
            for offset in range(start, start + batch_size, block_rows):
                rows = slice(offset, min(offset + block_rows, start + batch_size))
                if batch_size < len(X):
                    G = G + compute_gradient(W, X.take(order[rows], 0), target[order[rows]])
                else:
                    G = G + compute_gradient(W, X[rows], target[rows])
            W *= decay
            W -= step_size / batch_size * G
        return W

    return run_epoch


def compute_jax_residuals(job, W, x, t):
    z = x @ W.T
    if job.loss == "softmax":
        return jax.nn.softmax(z) - jax.nn.one_hot(t, job.output_count, dtype=z.dtype)
    return jax.nn.sigmoid(z) - t[:, None] if job.loss == "logistic" else 2 * (z - t[:, None])


def create_jax_epoch(job):
    jax.config.update("jax_enable_x64", job.X.dtype == np.float64)

    def apply_update(W, x, t):
        return job.decay * W - job.step_size / job.batch_size * (compute_jax_residuals(job, W, x, t).T @ x)

    @jax.jit
    def run_updates(W, X, y, order):
        if job.batch_size == len(X):
            return apply_update(W, X, y)
        batches = order.reshape(-1, job.batch_size)
        return jax.lax.scan(lambda W, rows: (apply_update(W, X[rows], y[rows]), None), W, batches)[0]

    data = jnp.array(job.create_zero_weights()), jnp.array(job.X), jnp.array(job.y)
    return lambda order: np.asarray(run_updates(*data, order))


def create_torch_epoch(job):
    import torch

    X, y, loss, output_count, batch_size, step_size = job
    A = torch.from_numpy(X)
    T = torch.from_numpy((np.eye(output_count)[y] if loss == "softmax" else y[:, None]).astype(X.dtype))
    link = {"softmax": lambda z: z.softmax(0), "logistic": torch.sigmoid, "squared": lambda z: z}[loss]
    scale, decay = -step_size / batch_size * (2 if loss == "squared" else 1), job.decay

    @torch.inference_mode()
    def run_epoch(order):
        W = torch.from_numpy(job.create_zero_weights())
        for rows in torch.from_numpy(order).split(batch_size):
            x, t = (A, T) if batch_size == len(X) else (A.index_select(0, rows), T.index_select(0, rows))
            W.addmm_(link(W @ x.T).sub_(t.T), x, beta=decay, alpha=scale)
        return W.numpy()

    return run_epoch


@numba.njit(fastmath=True, error_model="numpy")
def _run_loops(X, y, order, W, loss_index, batch_size, step_size, decay):
    G, z = np.zeros_like(W), np.zeros(len(W), W.dtype)
    zero, one = W.dtype.type(0), W.dtype.type(1)
    for start in range(0, len(order), batch_size):
        for i in order[start : start + batch_size]:
            x = X[i]
            for k in range(len(W)):
                score = zero
                for d in range(len(x)):
                    score += W[k, d] * x[d]
                z[k] = score
            if loss_index == 0:
                max_score, total = z.max(), zero
                for k in range(len(W)):
                    z[k] = np.exp(z[k] - max_score)
                    total += z[k]
                for k in range(len(W)):
                    z[k] /= total
                z[int(y[i])] -= one
            else:
                z[0] = one / (one + np.exp(-z[0])) - y[i] if loss_index == 1 else 2 * (z[0] - y[i])
            for k in range(len(W)):
                r = z[k]
                if batch_size == 1:
                    for d in range(len(x)):
                        W[k, d] = decay * W[k, d] - step_size * r * x[d]
                else:
                    for d in range(len(x)):
                        G[k, d] += r * x[d]
        if batch_size > 1:
            for k in range(len(W)):
                for d in range(W.shape[1]):
                    W[k, d] = decay * W[k, d] - step_size * G[k, d]
                    G[k, d] = zero
    return W


def create_numba_epoch(job):
    """Return `run_epoch` as naive loops, which LLVM auto-vectorizes."""
    float_type, target = job.X.dtype.type, job.y.astype(job.X.dtype)
    loss_index = ("softmax", "logistic", "squared").index(job.loss)
    settings = loss_index, job.batch_size, float_type(job.step_size / job.batch_size), float_type(job.decay)
    return lambda order: _run_loops(job.X, target, order, job.create_zero_weights(), *settings)


def fit_sklearn(job, epochs, shuffle):
    """Return the weights. Its squared loss has a factor 1/2, so the step size doubles and `alpha` halves."""
    loss_factor = 2 if job.loss == "squared" else 1
    estimator = SGDRegressor() if job.loss == "squared" else SGDClassifier("log_loss")
    estimator.set_params(learning_rate="constant", eta0=job.step_size * loss_factor, alpha=L2 / loss_factor)
    estimator.set_params(fit_intercept=False, max_iter=epochs, tol=None, shuffle=shuffle)
    return estimator.fit(job.X, job.y).coef_.reshape(1, -1)


def create_linear_peers(job):
    """Return {name: run_epoch}. Interpreted loops are omitted at batch sizes where they are far slower."""
    peers = {"JAX": create_jax_epoch(job), "Numba loops": create_numba_epoch(job)}
    if job.batch_size >= 16:
        peers["NumPy"] = create_numpy_epoch(job)
    if job.batch_size >= 16 and HAS_TORCH:
        peers["PyTorch"] = create_torch_epoch(job)
    if job.batch_size > 256:
        peers["NumPy blocked"] = create_numpy_epoch(job, block_rows=256)
    return peers
