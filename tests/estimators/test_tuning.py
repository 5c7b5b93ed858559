"""Without a step size, `fit` gives a usable model of data in any units."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning

import gdbench
import gdkernels as gk
from gdbench.estimators import tuning

UNITS = np.array([1e-3, 0.1, 1, 300, 1e5])
OFFSETS = np.array([0, 2, -13, 750, 4e6])


def generate_features(row_count=180, seed=0):
    """Return standard normal features, and a copy with the scales and offsets of a real table."""
    standard = np.random.default_rng(seed).standard_normal((row_count, 5))
    return standard, standard * UNITS + OFFSETS


STANDARD, RAW = generate_features()
SIGNAL = STANDARD @ [1, -1, 0.5, 0.5, 0.2]
CLASSES = (SIGNAL > 0).astype(int)


def compute_r2(model, X, y):
    return 1 - np.mean((model.predict(X) - y) ** 2) / y.var()


def test_multiclass_fit_with_mixed_feature_scales():
    y = STANDARD[:, :3].argmax(axis=1)
    model = gdbench.fit(RAW, y)
    standard, raw = generate_features(seed=1)
    assert np.mean(model.predict(raw) == standard[:, :3].argmax(axis=1)) > 0.9
    assert model.trace.train_error.iloc[-1] == pytest.approx(np.mean(model.predict(RAW) != y))


@pytest.mark.parametrize("rule", ["sgd", "momentum", "adam"])
@pytest.mark.parametrize("batch_size", [8, None])
def test_step_size_adapts_to_rule(rule, batch_size):
    model = gdbench.fit(RAW, CLASSES, "logistic", batch_size, rule=rule)
    assert np.mean(model.predict(RAW) == CLASSES) > 0.97


@pytest.mark.parametrize("name", [name for name, loss in gk.LOSSES.items() if not loss.is_classification])
@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_step_size_adapts_to_loss_and_label_scale(name, unit):
    y = unit * gk.LOSSES[name].predict(SIGNAL[:, None] / 2 + 3)
    assert compute_r2(gdbench.fit(RAW, y, name), RAW, y) > 0.98


@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_separable_classes_do_not_inflate_weights(rule):
    separable = STANDARD + 4 * CLASSES[:, None]
    assert 0.3 < abs(gdbench.fit(separable, CLASSES, "logistic", rule=rule).coef).max() < 10


def test_step_size_adapts_to_network():
    y = (STANDARD[:, 0] * STANDARD[:, 3] > 0).astype(int)
    assert np.mean(gdbench.fit(RAW, y, "logistic", hidden=[24]).predict(RAW) == y) > 0.9


def test_sparse_input_is_scaled_without_mutation():
    X = csr_array(STANDARD * UNITS)
    before = X.data.copy()
    assert np.mean(gdbench.fit(X, CLASSES, "logistic").predict(X) == CLASSES) > 0.97
    np.testing.assert_array_equal(X.data, before)


@pytest.mark.parametrize("intercept", [True, False])
def test_standardization_preserves_optimum(intercept):
    X = np.column_stack([STANDARD * UNITS, np.zeros(180)]) + 0.5 * intercept
    y = SIGNAL + 7 + np.random.default_rng(2).standard_normal(180)
    model = gdbench.fit(X, y, "squared", intercept=intercept)
    design = np.column_stack([X, np.ones(180)]) if intercept else X
    assert model.standardised
    np.testing.assert_allclose(model.predict(X), design @ np.linalg.lstsq(design, y)[0], atol=1e-5)


def test_l2_penalizes_unscaled_coefficients():
    X = STANDARD * [1, 2, 3, 2, 1] + 50
    model = gdbench.fit(X, SIGNAL, "squared", l2=0.5)
    centered = X - X.mean(axis=0)
    ridge = np.linalg.solve(2 * centered.T @ centered / 180 + 0.5 * np.eye(5), 2 * centered.T @ SIGNAL / 180)
    np.testing.assert_allclose(model.coef[0], ridge, atol=1e-6)
    with pytest.warns(ConvergenceWarning, match='scale="standard"'):
        gdbench.fit(RAW, SIGNAL, "squared", l2=0.5)


@pytest.mark.parametrize("hidden", [(), (8,)])
@pytest.mark.parametrize("name", gk.LOSSES)
def test_fit_does_not_depend_on_units_offsets_or_storage(name, hidden):
    loss, noisy_signal = gk.LOSSES[name], SIGNAL + np.random.default_rng(2).standard_normal(180)
    y = noisy_signal > 0 if loss.is_classification else loss.predict(noisy_signal[:, None] / 4)
    label_unit, label_offset = 1 if loss.is_classification else 1e-3, 7 * loss.scales_label
    expected, *models = (
        gdbench.fit(X, labels, name, hidden=hidden, epochs=30)
        for X, labels in [(STANDARD, y), (RAW, y), (csr_array(RAW), y * label_unit + label_offset)]
    )
    np.testing.assert_allclose(models[0].scores(RAW), expected.scores(STANDARD), atol=1e-6)
    predicted = (models[1].predict(RAW) - label_offset) / label_unit
    np.testing.assert_allclose(predicted, expected.predict(STANDARD), atol=1e-6)
    np.testing.assert_allclose(models[1].trace.train_error, expected.trace.train_error * label_unit)


@pytest.mark.parametrize("row_count", [300, 30_000], ids=["trained as dense", "trained as sparse"])
def test_year_column_beside_one_hot_columns_fits_in_any_storage(row_count):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(1990, 2020, row_count), np.eye(40)[rng.integers(40, size=row_count)]])
    y = X @ np.r_[0.1, rng.standard_normal(40)]
    dense, sparse = (gdbench.fit(rows, y, "squared") for rows in (X, csr_array(X)))
    np.testing.assert_allclose(sparse.predict(X), dense.predict(X))
    assert compute_r2(sparse, X, y) > 0.999


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_collinear_features_reach_the_optimum_or_warn(monkeypatch, dtype):
    standard, _ = generate_features(2_000)
    X, y = (standard[:, :1] + 0.001 * standard).astype(dtype), standard @ [0, 1, -1, 2, 1]
    assert compute_r2(gdbench.fit(X, y, "squared"), X, y) > 0.999
    monkeypatch.setattr(tuning, "MAX_WHITENED_FEATURES", 0)
    with pytest.warns(ConvergenceWarning, match="far from the optimum"):
        gdbench.fit(X, y, "squared")


@pytest.mark.parametrize("seed", range(5))
def test_default_network_fits_diabetes_on_every_seed(seed):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    assert compute_r2(gdbench.fit(X, y, "squared", hidden=[32, 32], seed=seed), X, y) > 0.5


@pytest.mark.parametrize("trace", [True, False])
def test_network_that_explodes_and_dies_has_status_diverged(trace):
    with pytest.warns(RuntimeWarning, match="diverged"):
        model = gdbench.fit(STANDARD, SIGNAL, "squared", None, 0.5, 300, hidden=[8], trace=trace, seed=3)
    assert model.status == "diverged"
    assert model.checkpoints[-1].train_cost < model.checkpoints[0].train_cost


@pytest.mark.parametrize("options", [{}, {"step": 0.05, "epochs": 500, "early_stopping": True}])
def test_early_stopping_restores_the_best_weights(options):
    y = SIGNAL + np.random.default_rng(2).standard_normal(180)
    model = gdbench.fit(STANDARD, y, "squared", hidden=[32], trace="weights", **options)
    best_index = (model.trace.validation_cost + model.trace.train_cost / 18**0.5).argmin()
    assert (model.status, 0 < best_index < len(model.trace) - 1) == ("converged", True)
    np.testing.assert_array_equal(model.layers[0][0], model.path[best_index][0][0])
    best = model.trace.iloc[best_index]
    assert np.mean((model.predict(STANDARD) - y) ** 2) == pytest.approx(
        0.9 * best.train_cost + 0.1 * best.validation_cost
    )


@pytest.mark.parametrize(
    "options", [{"epochs": 3}, {"step": 0.01}, {"early_stopping": False}, {"hidden": ()}]
)
def test_early_stopping_is_default_only_for_automatic_networks(options):
    model = gdbench.fit(STANDARD, SIGNAL, "squared", **{"hidden": [8], "tol": 1e-3} | options)
    assert "validation_cost" not in model.trace


def test_default_network_does_not_depend_on_the_label_unit():
    first, second = (gdbench.fit(RAW, unit * SIGNAL, "squared", hidden=[8]) for unit in (1, 2**-10))
    np.testing.assert_allclose(second.predict(RAW), 2**-10 * first.predict(RAW), atol=1e-9)


def test_network_without_signal_predicts_the_mean_of_all_rows():
    model = gdbench.fit(np.ones((180, 1)), SIGNAL, "squared", hidden=[8])
    np.testing.assert_allclose(model.predict([[1]]), SIGNAL.mean())


def test_validation_labels_affect_only_the_stopping_point():
    def fit_first_epochs(y):
        return gdbench.fit(RAW[:20], y, "squared", epochs=5, hidden=[8], early_stopping=True).trace.train_cost

    expected = fit_first_epochs(SIGNAL[:20])
    assert sum(fit_first_epochs(SIGNAL[:20] + 50 * change).equals(expected) for change in np.eye(20)) == 2


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_feature_scales_whose_squares_overflow_or_underflow(unit):
    assert (
        np.mean(gdbench.fit(STANDARD * unit, CLASSES, "logistic").predict(STANDARD * unit) == CLASSES) > 0.97
    )


def test_start_and_path_use_original_units():
    start = [(np.array([1 / UNITS]), np.array([-3.0]))]
    model = gdbench.fit(RAW, SIGNAL, "squared", start=start, epochs=2, trace="weights")
    np.testing.assert_allclose(model.path[0][0][0], start[0][0])
    for [(matrix, bias)], cost in zip(model.path, model.trace.train_cost, strict=True):
        assert np.mean((RAW @ matrix[0] + bias - SIGNAL) ** 2) == pytest.approx(cost)


def test_diverging_step_size_is_backed_off(monkeypatch):
    monkeypatch.setattr(tuning, "search_step_size", lambda *_: 20.0)
    model = gdbench.fit(STANDARD, SIGNAL, "squared")
    assert (model.step, compute_r2(model, STANDARD, SIGNAL) > 0.99) == (20 / 64, True)


def test_explicit_step_size_skips_scaling_and_search(monkeypatch):
    monkeypatch.delattr(tuning, "search_step_size")
    monkeypatch.delattr(tuning, "standardize_features")
    assert gdbench.fit(RAW, CLASSES, "logistic", step=1e-15).updates == 10


@pytest.mark.parametrize(
    ("X", "y"),
    [(STANDARD, np.full(180, 3.0)), (np.zeros((180, 5)), SIGNAL), (np.full((180, 5), 1e9), SIGNAL)],
)
def test_uninformative_data_predicts_mean(X, y):
    model = gdbench.fit(X, y, "squared")
    np.testing.assert_allclose(model.predict(X), y.mean())
    assert 1e-6 < model.step < 100
