"""`gdbench.fit` through its public interface, with inputs that broke other tools."""

import _thread
import runpy
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import coo_matrix, csr_array

import gdbench
import gdkernels as gk
import reference
from gdbench.training import loop

X, Y = reference.generate_data(60, 5, 1, "logistic")
LINE = np.arange(-20.0, 20, 2)[:, None]


def fit(X=X, y=Y, **options):
    return gdbench.fit(X, y, **{"loss": "logistic", "batch_size": 8, "step": 0.05, "epochs": 3, **options})


def fit_line(**options):
    y = (2.3 * LINE[:, 0]).round(2)
    return fit(
        LINE,
        y,
        **{"loss": "squared", "batch_size": None, "intercept": False, "tol": 1e-4, "epochs": 200, **options},
    )


def stack_weights(model):
    return np.column_stack([model.coef, model.intercept])


def test_line_fit_matches_reference_values():
    model = fit_line(step=0.001)
    assert (model.status, model.updates) == ("converged", 26)
    assert model.coef[0, 0] == pytest.approx(2.2993097, abs=5e-8)
    assert model.trace.train_cost.iloc[-1] == pytest.approx(6.3846e-5, rel=1e-4)
    np.testing.assert_allclose(model.predict([[10]]), [22.993097])


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    ("step", "epochs"), [(0.01, 200), (0.01, 2), (1e6, 200)], ids=["huge", "finite", "nan"]
)
def test_increasing_cost_has_status_diverged(step, epochs, trace):
    for tol in (1e-4, None):
        with pytest.warns(RuntimeWarning, match="diverged"):
            model = fit_line(step=step, epochs=epochs, trace=trace, tol=tol)
        assert model.status == "diverged"
        with pytest.raises(gdbench.InputError, match="diverged"):
            model.predict(LINE)


@pytest.mark.parametrize("batch_size", [1, 8, None])
def test_overshooting_l2_has_status_diverged(batch_size):
    with pytest.warns(RuntimeWarning, match="diverged"):
        assert fit(step=1, l2=3, batch_size=batch_size, epochs=20, tol=1e-3).status == "diverged"


def test_tol_applies_to_penalized_cost():
    model = fit(l2=5, batch_size=None, tol=1e-7, epochs=500)
    changes = model.trace.train_cost.diff().abs()
    assert model.status == "converged"
    assert changes.iloc[-1] < 1e-7 <= changes.iloc[1:-1].min()
    assert model.trace.train_cost.iloc[-1] == pytest.approx(
        reference.compute_cost(stack_weights(model), X, Y, "logistic", 5)
    )


def test_dense_and_sparse_agree_under_strong_l2():
    features, y = reference.generate_data(100, 30, 1, "logistic", density=0.2)
    dense, sparse = (
        fit(convert, y, l2=20, step=0.01, batch_size=1, epochs=1_000, trace=False)
        for convert in (features, coo_matrix(features))
    )
    assert dense.updates == 100_000
    assert abs(dense.coef).max() > 1e-3
    np.testing.assert_allclose(stack_weights(sparse), stack_weights(dense), atol=1e-12)


def test_short_last_batch_counts_once():
    model = fit(X[:5], [0, 1, 0, 1, 1], batch_size=4, epochs=1)
    expected = reference.compute_cost(stack_weights(model), X[:5], np.array([0, 1, 0, 1, 1]), "logistic", 0)
    assert model.updates == 2
    assert model.trace.train_cost.iloc[-1] == pytest.approx(expected)


def test_batch_size_above_row_count_is_full_batch():
    np.testing.assert_array_equal(stack_weights(fit(batch_size=10**12)), stack_weights(fit(batch_size=None)))
    np.testing.assert_array_equal(stack_weights(fit(batch_size="full")), stack_weights(fit(batch_size=None)))


@pytest.mark.parametrize("names", [(-1, 1), (1, 2), ("no", "yes"), (False, True)])
def test_binary_label_values_do_not_change_fit(names):
    names = np.array(names)
    model = fit(y=pd.Series(names[Y.astype(int)]))
    np.testing.assert_array_equal(stack_weights(model), stack_weights(fit()))
    assert list(model.predict(X)) == list(names[fit().predict(X).astype(int)])


def test_softmax_predicts_original_labels():
    features, y = reference.generate_data(500, 20, 10, "softmax", np.float32)
    labels = np.array(list("abcdefghij"))[y.astype(int)]
    model = gdbench.fit(features, labels, loss="softmax", batch_size=32, step=0.5)
    assert (model.coef.shape, model.coef.dtype) == ((10, 20), np.float32)
    assert np.mean(model.predict(features) != labels) == pytest.approx(model.trace.train_error.iloc[-1])
    assert model.trace.train_error.iloc[-1] < 0.2


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        pd.DataFrame,
        np.ndarray.tolist,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: X.astype(">f8"),
    ],
)
def test_memory_layout_does_not_change_fit(convert):
    np.testing.assert_array_equal(stack_weights(fit(convert(X))), stack_weights(fit()))


def test_input_is_not_mutated():
    read_only, writable = X.copy(), X.copy()
    read_only.flags.writeable = False
    np.testing.assert_array_equal(stack_weights(fit(read_only)), stack_weights(fit(writable)))
    assert writable.flags.writeable
    np.testing.assert_array_equal(writable, X)


def test_integer_features_become_float64():
    assert fit((X * 3).astype(np.int8)).coef.dtype == np.float64


def test_tracing_changes_only_trace():
    traced, untraced = fit(batch_size=1), fit(batch_size=1, trace=False)
    np.testing.assert_array_equal(stack_weights(traced), stack_weights(untraced))
    assert (list(traced.trace.epoch), list(untraced.trace.epoch)) == ([0, 1, 2, 3], [0, 3])
    assert (traced.status, traced.seconds) == ("budget", traced.trace.seconds.iloc[-1])
    assert not np.array_equal(stack_weights(traced), stack_weights(fit(batch_size=1, seed=1)))


@pytest.mark.parametrize("name", gk.LOSSES)
def test_every_loss_reports_cost_and_error(name):
    rows, y = reference.generate_data(200, 5, reference.LOSSES[name].outputs, name)
    model = fit(rows, y, loss=name, l2=0.01)
    first, last = model.checkpoints[0], model.checkpoints[-1]
    assert (
        first.train_cost
        > last.train_cost
        == pytest.approx(reference.compute_cost(stack_weights(model), rows, y, name, 0.01))
    )
    predicted = model.predict(rows)
    error = reference.rmse(predicted, y) if model.classes is None else np.mean(predicted != y)
    assert error == pytest.approx(last.train_error)


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_probabilities_match_cost_and_do_not_overflow(loss):
    model = fit(loss=loss)
    label_probabilities = model.predict_proba(X)[np.arange(60), Y.astype(int)]
    assert -np.log(label_probabilities).mean() == pytest.approx(model.checkpoints[-1].train_cost)
    np.testing.assert_allclose(model.predict_proba(X * 1e6).sum(axis=1), 1)
    with pytest.raises(gdbench.InputError, match="regression"):
        fit_line(step=0.001).predict_proba(LINE)


@pytest.mark.parametrize("hidden", [(), (6, 4)])
def test_fit_resumes_from_layers(hidden):
    first_half = fit(hidden=hidden, shuffle=False, epochs=2)
    resumed, uninterrupted = (
        fit(hidden=hidden, shuffle=False, epochs=2, start=first_half.layers),
        fit(hidden=hidden, shuffle=False, epochs=4),
    )
    assert [matrix.shape for matrix, _ in uninterrupted.layers] == list(
        zip((*hidden, 1), (5, *hidden), strict=True)
    )
    np.testing.assert_allclose(resumed.scores(X), uninterrupted.scores(X), atol=1e-12)


def test_path_has_weights_for_each_trace_row():
    model = fit(trace="weights", trace_every=1, epochs=1, start="constant")
    assert list(model.trace["update"]) == list(range(9))
    assert model.path[0][0][1] == pytest.approx(np.log(Y.mean() / (1 - Y.mean())))
    for [layer], cost in zip(model.path, model.trace.train_cost, strict=True):
        assert reference.compute_cost(np.column_stack(layer), X, Y, "logistic", 0) == pytest.approx(cost)
    assert not hasattr(fit(), "path")


def test_custom_rules_accept_options(tmp_path):
    source = "def heavy_ball(at, velocity, *, beta=0.9):\n    return (beta * velocity + at.gradient,) * 2\n"
    (tmp_path / "custom.py").write_text(source)
    expected = stack_weights(fit(rule="momentum", momentum=0.5))
    assert not np.allclose(expected, stack_weights(fit(rule="momentum")))
    for rule in (
        f"{tmp_path / 'custom.py'}:heavy_ball",
        runpy.run_path(tmp_path / "custom.py")["heavy_ball"],
    ):
        np.testing.assert_allclose(stack_weights(fit(rule=rule, options={"beta": 0.5})), expected, atol=1e-12)


def test_warmup_and_horizon_are_in_epochs():
    model = fit(shuffle=False, schedule="cosine", horizon=4, warmup=1.5)
    method = gk.Method(8, 0.05, schedule="cosine", horizon=32, warmup=12)
    expected = reference.run_descent(X, Y, "logistic", np.zeros((1, 6)), [np.arange(60)] * 3, method)[-1]
    np.testing.assert_allclose(stack_weights(model), expected, atol=1e-12)
    assert not np.allclose(stack_weights(fit(replacement=True)), stack_weights(fit()))


def test_peak_memory_does_not_grow_with_epochs(monkeypatch):
    monkeypatch.setattr(loop, "MAX_SNAPSHOT_BYTES", 1)
    wide = csr_array(X)
    wide.resize(60, 100_000)
    peaks = []
    for epochs in (1, 2, 12):
        tracemalloc.start()
        fit(wide, epochs=epochs)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_one_additional_row_changes_cost_little():
    rows, y = reference.generate_data(4_001, 5, 1, "logistic")
    costs = [fit(rows[:n], y[:n], batch_size=500, step=2).checkpoints[-1].train_cost for n in (4_000, 4_001)]
    assert costs[1] == pytest.approx(costs[0], rel=0.02)


@pytest.mark.parametrize("hidden", [(), (6,)])
@pytest.mark.parametrize("step", [0.05, None])
@pytest.mark.parametrize("loss", ["logistic", "huber"])
def test_integer_weights_equal_repeated_rows_at_full_batch(loss, step, hidden):
    counts = np.random.default_rng(0).integers(0, 4, 60)
    options = {"loss": loss, "step": step, "hidden": hidden, "batch_size": None, "epochs": 10}
    weighted, repeated = (
        fit(sample_weight=counts, **options),
        fit(X.repeat(counts, 0), Y.repeat(counts), **options),
    )
    np.testing.assert_allclose(weighted.scores(X), repeated.scores(X), atol=1e-9)


def replace_element(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": replace_element(X, (7, 4), np.nan)}, "X contains NaN or infinity, first in row 7"),
        ({"X": replace_element(X, (59, 0), -np.inf), "loss": "softmax"}, "first in row 59"),
        ({"X": csr_array(replace_element(X, (7, 0), np.nan))}, "first in row 7"),
        ({"y": replace_element(Y, 3, np.nan)}, "y contains NaN or infinity, first in row 3"),
        ({"y": replace_element(Y.astype(object), 3, None)}, "missing labels"),
        ({"y": [[0], [1, 1]] * 30}, "shape"),
        ({"y": Y[1:]}, "60 rows, but y has the shape"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": X[:, 0]}, "reshape"),
        ({"X": X.astype(str)}, "real numbers"),
        ({"X": csr_array(X * 1j)}, "real numbers"),
        ({"y": Y * 0}, "single class"),
        ({"y": np.arange(60) % 3}, "two classes, got 3"),
        ({"y": X[:, 0], "loss": "softmax"}, "regression"),
        ({"y": Y * 1e200, "loss": "squared"}, "too large"),
        ({"step": 0}, "step must be positive"),
        ({"step": -1}, "step must be positive"),
        ({"step": np.nan}, "step must be positive"),
        ({"batch_size": 0}, "batch_size must be an integer"),
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"l2": -1}, "l2 must be non-negative"),
        ({"momentum": 1}, "below 1"),
        ({"loss": "hinge"}, "squared, logistic, softmax"),
        ({"rule": "adma"}, "adam"),
        ({"schedule": "cos"}, "cosine"),
        ({"momentum": 0.95}, "sgd has no option momentum.*use the rule momentum"),
        ({"rule": "momentum", "decay": 0.5}, "has no option decay"),
        ({"rule": "adam", "options": {"beta": 0.5}}, "has no option beta"),
        ({"rule": "adam", "momentum": 0.5, "options": {"momentum": 0.6}}, "twice"),
        ({"rule": lambda at: at.gradient if at.gradient > 0 else 0}, "np.where"),
        ({"rule": "missing.py:lion"}, "Cannot load"),
        ({"horizon": 2}, "horizon requires a schedule"),
        ({"warmup": -1}, "warmup must be"),
        ({"replacement": True, "shuffle": False}, "shuffle"),
        ({"epochs": True}, "epochs must be"),
        ({"epochs": 10**19}, "updates"),
        ({"average": "often"}, "average must be True or False"),
        ({"hidden": [8, 0]}, "hidden must be"),
        ({"hidden": [10**7, 10**7]}, "memory"),
        ({"hidden": [8], "rule": "saga"}, "saga"),
        ({"hidden": [8], "X": replace_element(X, (7, 4), np.nan)}, "first in row 7"),
        ({"start": "zero"}, "start must be"),
        ({"start": [(np.ones((5, 1)), np.ones(1))]}, "start does not match"),
        ({"start": [(np.ones((1, 5)), [np.nan])]}, "start contains NaN"),
        ({"start": [(np.ones((1, 5)), [1])], "intercept": False}, "must be zero"),
        ({"sample_weight": Y[1:]}, "sample_weight has shape"),
        ({"sample_weight": Y - 1}, "sample_weight must be"),
        ({"class_weight": {"yes": 2}}, "not in y: 'yes'"),
        ({"class_weight": {0: -1}}, "class_weight must be"),
        ({"class_weight": "balanced", "loss": "squared"}, "requires a classification"),
        ({"early_stopping": True, "validation_fraction": 0.01}, "holds out none"),
        ({"scale": "robust"}, "scale must be"),
        ({"trace_every": 3, "tol": 0.1}, "divide"),
    ],
)
def test_invalid_argument_error_names_cause(arguments, message):
    with pytest.raises(gdbench.InputError, match=message):
        fit(**arguments)


@pytest.mark.parametrize("batch_size", [1, 500])
def test_keyboard_interrupt_stops_long_run(batch_size):
    features, y = reference.generate_data(4_000, 100, 10, "softmax", np.float32)
    options = {"batch_size": batch_size, "step": 0.05, "trace": False, "threads": 2}
    before = gdbench.fit(features, y, **options)
    timer = threading.Timer(0.3, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        gdbench.fit(features, y, epochs=10**9, **options)
    timer.join()
    np.testing.assert_array_equal(gdbench.fit(features, y, **options).coef, before.coef)


def test_multithreaded_fits_run_concurrently():
    features, y = reference.generate_data(4_000, 100, 10, "softmax", np.float32)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: gdbench.fit(features, y, step=0.05, threads=2).coef, range(3))
    assert all(np.array_equal(first, other) for other in others)


LATE_FIT = """
import sys, threading
import numpy as np

def fit_after_main_thread():
    threading.main_thread().join()
    import gdbench
    X = np.random.default_rng(0).standard_normal((4_000, 100), np.float32)
    models = [gdbench.fit(X, X[:, :10].argmax(axis=1), threads=threads) for threads in (None, 2)]
    print(*(model.status for model in models), *sys.modules)

threading.Thread(target=fit_after_main_thread).start()
"""


def test_fit_after_main_thread_exit_works_and_imports_no_heavy_library():
    process = subprocess.run([sys.executable, "-c", LATE_FIT], capture_output=True, text=True, check=True)
    assert process.stdout.startswith("budget budget"), process.stderr
    assert not {"matplotlib", "sklearn", "pandas"} & set(process.stdout.split())
