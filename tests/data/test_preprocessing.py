"""Scaling, PCA and memory, compared with NumPy."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.utils.estimator_checks import check_estimator

from gdbench.config import DataSpec
from gdbench.data import Preparer, limits, prepare_arrays, prepare_dataset, preprocessing, scaling
from gdbench.errors import InputError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 6)) @ RNG.normal(size=(6, 6))


def prepare_data(X, precision="float64", **options):
    """Return a Dataset whose training rows are all rows of X, in order."""
    y = np.arange(X.shape[0]) % 2
    return prepare_arrays(X, y, DataSpec(**options), precision, (X[:5], y[:5]))


def standardize_columns(X):
    return (X - X.mean(0)) / X.std(0)


@pytest.mark.parametrize("shift", [0, 1e5, 1e9])
def test_large_feature_offset_loses_no_precision(shift):
    data = prepare_data(X + shift, "float32")
    assert (data.X.dtype, data.y.dtype, data.X.flags.c_contiguous) == (np.float32, np.float32, True)
    np.testing.assert_allclose(data.X, standardize_columns(X), atol=1e-6)


@pytest.mark.parametrize("values", [[14.62], np.float32([14.62]), [0.1 + 0.2, 0.3], [np.nan], [1e9, np.nan]])
def test_a_constant_column_becomes_zeros(values):
    data = prepare_data(np.resize(values, (1000, 1)))
    assert not data.X.any()
    assert "1 constant column" in data.notes[-1]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 40), st.floats(0, 0.8))
def test_moments_do_not_depend_on_the_blocks(seed, block_count, fraction):
    with_missing = np.where(np.random.default_rng(seed).random(X.shape) < fraction, np.nan, X + 50)
    mean, std, missing_count = scaling.compute_moments(np.array_split(with_missing.copy(), block_count), "t")
    np.testing.assert_allclose(mean, np.nanmean(with_missing, 0))
    np.testing.assert_allclose(std, np.where(np.isnan(with_missing), mean, with_missing).std(0))
    assert missing_count == np.isnan(with_missing).sum()


def test_memory_layout_is_irrelevant_and_input_is_unchanged():
    frozen = X.copy()
    frozen.flags.writeable = False
    layouts = [X.copy(), frozen, np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2], X.astype(">f8")]
    assert (
        len({prepare_data(container).digest for container in [*layouts, pd.DataFrame(X), X.astype(object)]})
        == 1
    )
    assert all(np.array_equal(container, X) for container in layouts)


def test_a_masked_value_is_missing():
    assert prepare_data(np.ma.masked_greater(X, 3)).digest == prepare_data(np.where(X > 3, np.nan, X)).digest


@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array, sparse.csr_array])
def test_sparse_stays_sparse_and_unchanged(container):
    dense = np.where(X > 1, X, 0)
    matrix = container(dense)
    data = prepare_data(matrix, "float32", ones_column=True)
    assert (type(data.X), data.X.dtype, data.X.nnz) == (sparse.csr_array, np.float32, matrix.nnz + 300)
    np.testing.assert_allclose(data.X.toarray(), np.c_[dense / dense.max(0), np.ones(300)], rtol=1e-6)
    assert np.array_equal(matrix.toarray(), dense)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_pca_matches_the_svd(monkeypatch, wide, is_sparse):
    monkeypatch.setattr(preprocessing, "MAX_COVARIANCE_FEATURES", 5 if wide else 6)
    monkeypatch.setattr(scaling, "VALUES_PER_BLOCK", 100)
    data = prepare_data(sparse.csr_array(X) if is_sparse else X, pca=3, ones_column=True)
    scaled = X / np.abs(X).max(0) if is_sparse else standardize_columns(X)
    expected = standardize_columns(np.linalg.svd(scaled - scaled.mean(0))[0][:, :3])
    np.testing.assert_allclose(data.X[:, :3], expected * np.sign(expected[0] * data.X[0, :3]), atol=1e-8)
    np.testing.assert_allclose(data.X_test, data.X[:5], atol=1e-12)
    assert (data.X[:, 3] == 1).all()
    assert data.feature_names == ("component 1", "component 2", "component 3", "ones")


@pytest.mark.parametrize("limit", [5, 100])
def test_pca_stops_at_the_rank(monkeypatch, limit):
    monkeypatch.setattr(preprocessing, "MAX_COVARIANCE_FEATURES", limit)
    data = prepare_data((X[:, :2] @ RNG.normal(size=(2, 9))).astype(np.float32), pca=50)
    assert data.X.shape == (300, 2)
    assert "below the requested 50" in data.notes[-1]


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (np.empty((0, 3)), {}, "no rows"),
        (np.empty((9, 0)), {}, "no feature"),
        (X * 1j, {}, "real numbers"),
        (X * 1e200, {}, "too large"),
        (np.ones((9, 3)), {"pca": 2}, "every feature is constant"),
        (np.broadcast_to(0.0, (10, 100_001)), {}, "limit for dense data is 100,000"),
        (sparse.csr_array((10, 2**40)), {}, "limit for sparse data is 10,000,000"),
        (np.broadcast_to(0.0, (1_000_000, 100_000)), {}, "needs 800,00.* MB of memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_raises_input_error(features, options, message):
    with pytest.raises(InputError, match=message):
        prepare_data(features, **options)


def test_float32_overflow_in_test_rows_raises_input_error():
    with pytest.raises(InputError, match="too large for float32"):
        prepare_arrays(X, X[:, 0] > 0, DataSpec(), "float32", (X * 1e60, X[:, 0] > 0))


@pytest.mark.parametrize("container", [np.asarray, lambda X: pd.DataFrame(X, copy=False)])
def test_preparing_makes_one_copy(container):
    large_matrix = RNG.random((50_000, 300), np.float32)
    features = container(large_matrix)
    tracemalloc.start()
    prepare_arrays(features, 2 * large_matrix[:, 0], DataSpec(), "float32")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.4 * large_matrix.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="caps are read on Linux")
def test_cgroup_memory_limit_is_enforced(monkeypatch, tmp_path):
    monkeypatch.setattr("gdkernels.runtime.cpu.CGROUP_ROOT", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 40000000\nfile 55000000\n")
    (tmp_path / "memory.max").write_text("100000000\n")
    with pytest.raises(InputError, match="Reading needs 70 MB of memory, but only 60 MB is available"):
        limits.require_memory(70e6, "Reading")
    (tmp_path / "memory.max").write_text("max\n")
    limits.require_memory(70e6, "Reading")


@pytest.mark.skipif(sys.platform != "linux", reason="caps are read on Linux")
def test_file_exceeding_ulimit_is_rejected_before_decompression(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", X=np.zeros((25_000, 1000), np.float32), y=np.arange(25_000) % 2)
    script = """
import psutil
from gdbench.data import pipeline, prepare_dataset
from gdbench.config import DataSpec
process = psutil.Process()
process.rlimit(psutil.RLIMIT_AS, [process.memory_info().vms + 60_000_000] * 2)
prepare_dataset(DataSpec(source="big.npz"), "float32")
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "Out of memory. Reading big.npz needs 100 MB of memory" in run.stderr


def test_line_dataset_is_unscaled():
    data = prepare_dataset(DataSpec(source="line"), "float64")
    assert data.X[:, 0].tolist() == list(range(-20, 20, 2))
    assert (data.y[1], data.loss, data.label_scale) == (-41.4, "squared", 1)
    assert np.array_equal(data.X, data.X_test)


def test_scale_none_only_imputes_missing_values():
    with_missing = np.where(X > 3, np.nan, X)
    expected = np.where(X > 3, np.nanmean(with_missing, 0), X)
    np.testing.assert_allclose(prepare_data(with_missing, scale="none").X, expected)
    assert np.array_equal(prepare_data(sparse.csr_array(X), scale="none").X.toarray(), X)


def test_validation_rows_are_split_off_before_anything_is_fitted():
    data = prepare_arrays(X, 2 * X[:, 0], DataSpec(validation=True), "float64")
    assert (len(data.y), len(data.y_validation), len(data.y_test)) == (192, 48, 60)
    np.testing.assert_allclose(data.X.mean(0), 0, atol=1e-12)
    np.testing.assert_allclose(data.X_validation[:, 0], data.y_validation)
    assert len({*data.y, *data.y_validation, *data.y_test}) == 300


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_scaler_returns_a_copy_in_the_input_dtype(container):
    original, scale = X.astype(np.float32), np.arange(1.0, 7.0)
    features = container(original.copy())
    scaled = scaling.FeatureScaler(np.zeros(6), scale, np.divide).transform(features)
    assert scaled.dtype == np.float32
    assert (scaled != container(original / scale.astype(np.float32))).sum() == 0
    assert (features != container(original)).sum() == 0


def test_preparer_passes_the_estimator_checks():
    results = check_estimator(Preparer(), on_fail=None, on_skip=None)
    assert not [result["check_name"] for result in results if result["status"] == "failed"]
