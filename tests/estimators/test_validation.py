"""Input that would silently produce a wrong model is aligned or rejected."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import gdbench

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.standard_normal((400, 3)), columns=list("abc"))
X, Y = FRAME.to_numpy(), FRAME["a"] - FRAME["c"] > 0


def fit(X=FRAME, y=Y, **options):
    return gdbench.fit(X, y, **{"loss": "logistic", "batch_size": 8, "step": 0.1, **options})


def test_columns_are_matched_by_name():
    model = fit()
    assert np.mean(model.predict(FRAME[["c", "b", "a"]]) == Y) > 0.97
    np.testing.assert_allclose(model.predict_proba(FRAME[["b", "c", "a"]]), model.predict_proba(X))
    np.testing.assert_array_equal(fit(X).predict(FRAME), model.predict(FRAME))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("abd", "lacks the fitted columns 'c'"),
        ("abcd", "not fitted: 'd'"),
        ("abca", "duplicate column names"),
    ],
)
def test_mismatched_columns_are_rejected(columns, message):
    with pytest.raises(gdbench.InputError, match=message):
        fit().predict(pd.DataFrame(np.ones((2, len(columns))), columns=list(columns)))


def test_permuted_label_index_is_rejected():
    with pytest.raises(gdbench.InputError, match="order"):
        fit(y=Y[::-1])


@pytest.mark.parametrize("y", [FRAME["a"], np.exp(FRAME["a"])])
def test_label_among_features_is_rejected(y):
    with pytest.raises(gdbench.InputError, match="'a'"):
        fit(y=y, loss="squared")


@pytest.mark.parametrize("dtype", [int, float, object])
def test_integer_regression_targets_require_explicit_loss(dtype):
    y = (100 + 15 * X[:, 0]).round().astype(int).astype(dtype)
    with pytest.raises(gdbench.InputError, match='loss="squared"'):
        gdbench.fit(X, y)
    assert abs(fit(X, y, loss="squared", step=0.01).predict(X) - y).max() < 1


def test_labels_that_float32_cannot_resolve_are_rejected():
    y = 1e9 + X[:, 0]
    with pytest.raises(gdbench.InputError, match="float64"):
        gdbench.fit(X.astype(np.float32), y, "squared")
    assert np.mean((gdbench.fit(X, y, "squared").predict(X) - y) ** 2) < 1e-6


def test_masked_values_are_rejected():
    masked = np.ma.masked_greater(X, 2)
    for call in (lambda: fit(masked), lambda: fit(y=masked[:, 0] > 0), lambda: fit().predict(masked)):
        with pytest.raises(gdbench.InputError, match="masked"):
            call()
    np.testing.assert_array_equal(fit(np.ma.masked_greater(X, 99)).coef, fit().coef)


@pytest.mark.parametrize(("attribute", "value"), [("indptr", 50_000_000), ("indices", 7), ("indices", -1)])
def test_corrupt_sparse_matrix_is_rejected(attribute, value):
    corrupt_matrix = csr_array(X[:4])
    getattr(corrupt_matrix, attribute)[1] = value
    for call in (lambda: fit(corrupt_matrix, [0, 1, 0, 1]), lambda: fit().predict(corrupt_matrix)):
        with pytest.raises(gdbench.InputError, match="sparse matrix"):
            call()
