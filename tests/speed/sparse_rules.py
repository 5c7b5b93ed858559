"""Time per-sample epochs on wide sparse rows under each rule, against scikit-learn's saga."""

import warnings
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression

import gdkernels as gk
from peers.timing import time_minimum

ROW_COUNT, L2, EPOCHS = 20_000, 1e-4, 4


def generate_sparse_dataset(feature_count, nonzeros, dtype):
    """Return CSR `X` and labels. Each row has one value in each of `nonzeros` equal bands of columns."""
    rng, band_width = np.random.default_rng(0), feature_count // nonzeros
    indices = rng.integers(band_width, size=(ROW_COUNT, nonzeros)) + band_width * np.arange(nonzeros)
    values = (rng.standard_normal(ROW_COUNT * nonzeros) / nonzeros**0.5).astype(dtype)
    indptr = np.arange(ROW_COUNT + 1, dtype=np.int32) * nonzeros
    X = csr_array((values, indices.ravel().astype(np.int32), indptr), (ROW_COUNT, feature_count))
    return X, X @ rng.standard_normal(feature_count) > 0


def time_epoch(train):
    """Return milliseconds per epoch, from the difference of a long and a short `train(epochs)` call."""
    return (time_minimum(partial(train, EPOCHS + 1), 3) - time_minimum(partial(train, 1), 3)) / EPOCHS * 1e3


def train_epochs(descent, epochs):
    descent.train_until(descent.update_count + epochs * ROW_COUNT)


def report_epoch_times(feature_count, nonzeros, dtype):
    X, y = generate_sparse_dataset(feature_count, nonzeros, dtype)
    problem = gk.Problem(X, y, gk.LOSSES["logistic"], gk.Model(feature_count, 1), L2)
    peer = LogisticRegression(solver="saga", C=1 / (L2 * ROW_COUNT), tol=0)
    times = {"scikit-learn": time_epoch(lambda epochs: peer.set_params(max_iter=epochs).fit(X, y))}
    methods = {name: gk.Method(1, 0.01, gk.RULES[name]) for name in ("saga", "svrg", "momentum", "sgd")}
    for name, method in {**methods, "averaged": gk.Method(1, 0.01, average=True)}.items():
        times[name] = time_epoch(partial(train_epochs, gk.Descent(problem, method)))
    print(f"{feature_count:,} features, {nonzeros} non-zeros per row, {dtype}, ms per epoch:")
    print(" ", *(f"{name} {milliseconds:.1f};" for name, milliseconds in times.items()))
    print(f"  saga is {times['scikit-learn'] / times['saga']:.1f} times as fast as scikit-learn's")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn's ConvergenceWarning
    report_epoch_times(300_000, 50, "float64")
    report_epoch_times(300_000, 50, "float32")
    report_epoch_times(300_000, 10, "float64")
    report_epoch_times(20_000, 50, "float64")
