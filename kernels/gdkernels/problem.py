"""The optimization problem: validated data, a model, a loss and an L2 penalty."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gdkernels.losses import Loss
from gdkernels.models import Model

MAX_DIMENSION = 2**31 - 1  # row and column indices are int32
DENSITY_SAMPLE_SIZE = 100_000  # entries of X


class Problem:
    """Minimize the mean loss plus `l2 · model.compute_penalty(weights)`.

    `X` is a 2-D array or a sparse matrix. float32 is preserved, and any other dtype becomes float64.
    `y` holds class indices or regression targets. With `sample_weight`, every mean over rows is weighted.
    """

    is_grid = False  # see `create_grid`

    def __init__(
        self, X: Any, y: Any, loss: Loss, model: Model, l2: float = 0.0, sample_weight: Any = None
    ) -> None:
        self.row_count, self.feature_count = map(int, X.shape)
        if np.shape(y) != (self.row_count,):
            raise ValueError(f"X has {self.row_count} rows but y has shape {np.shape(y)}.")
        if not all(0 < size <= MAX_DIMENSION for size in X.shape):
            raise ValueError(f"X has shape {X.shape}; expected 1 to {MAX_DIMENSION} rows and features.")
        if self.feature_count != model.features:
            raise ValueError(f"X has {self.feature_count} features, but the model has {model.features}.")
        if model.outputs != loss.count_outputs(model.outputs):
            raise ValueError(f"The {loss.name} loss does not support a model with {model.outputs} outputs.")
        self.loss, self.model, self.output_count, self.l2 = loss, model, model.outputs, float(l2)
        self.precision = "float32" if X.dtype == np.float32 else "float64"
        self.is_sparse = not isinstance(X, np.ndarray)
        self.X = X = validate_csr(X) if self.is_sparse else X
        self.values = _flatten_read_only(X.data if self.is_sparse else X, self.precision)
        self.indices = _flatten_read_only(X.indices if self.is_sparse else (), np.int32)
        self.indptr = _flatten_read_only(X.indptr if self.is_sparse else (), np.int64)
        self.y = self.labels = _flatten_read_only(y, self.precision)
        self.sample_weight: NDArray[Any] | None = None  # normalized to a mean of 1
        if sample_weight is not None:
            self.sample_weight = normalize_sample_weight(sample_weight, self.row_count).astype(self.precision)
            # The kernels read a row's label and weight from one cache line.
            self.labels = _flatten_read_only(np.column_stack([self.y, self.sample_weight]), self.precision)
        self.row_bytes: int = self.feature_count * self.values.itemsize
        self.values_per_row: float = len(self.values) / self.row_count  # the mean number of stored values

    @cached_property
    def density(self) -> float:
        """The fraction of nonzero entries in a dense `X`, estimated from evenly spaced rows."""
        sample = self.X[:: max(1, self.row_count * self.feature_count // DENSITY_SAMPLE_SIZE)]
        return float(np.count_nonzero(sample) / sample.size)

    @cached_property
    def _sparse_copy(self) -> "Problem":
        """This problem with its dense rows in CSR format. SciPy's conversion is several times slower."""
        sparse, is_nonzero = copy(self), self.X != 0
        columns = np.broadcast_to(np.arange(self.feature_count, dtype=np.int32), self.X.shape)
        sparse.values = _flatten_read_only(self.X[is_nonzero], self.precision)
        sparse.indices = _flatten_read_only(columns[is_nonzero], np.int32)
        sparse.indptr = _flatten_read_only(np.append(0, is_nonzero.sum(axis=1).cumsum()), np.int64)
        sparse.is_sparse, sparse.values_per_row = True, len(sparse.values) / self.row_count
        return sparse

    def create_grid(self, lane_count: int) -> tuple["Problem", NDArray[np.intp]]:
        """Return `lane_count` interleaved copies of the model, and each weight's index in their stack."""
        grid = copy(self if self.is_sparse else self._sparse_copy)
        grid.is_grid, grid.output_count = True, self.output_count * lane_count
        grid.model = replace(self.model, outputs=grid.output_count)
        [(matrices, biases)] = self.model.layers(np.arange(grid.model.size).reshape(lane_count, -1))
        return grid, np.append(matrices.swapaxes(0, 1), biases.T)


def normalize_sample_weight(sample_weight: Any, row_count: int) -> NDArray[np.float64]:
    """Return a copy of `sample_weight` with a mean of 1, or raise ValueError if it is invalid."""
    weights = np.array(sample_weight, np.float64)
    if weights.shape != (row_count,):
        raise ValueError(f"X has {row_count} rows but sample_weight has shape {weights.shape}.")
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise ValueError("sample_weight must be finite and non-negative, and not all zero.")
    weights /= weights.max()  # prevents overflow of the sum
    weights /= weights.mean()
    return weights


def balance_classes(y: Any, sample_weight: Any = 1.0) -> Any:
    """Return row weights, proportional to `sample_weight` within a class, that sum to 1 in each class."""
    classes, weights = np.asarray(y, np.intp), np.broadcast_to(sample_weight, len(y))
    return np.divide(weights, np.bincount(classes, weights)[classes], out=np.zeros(len(y)), where=weights > 0)


def _flatten_read_only(array: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Return a flat read-only view, so that all inputs have one Numba type. Copy only if necessary."""
    view: NDArray[Any] = np.require(array, dtype, ["C", "A", "E"]).reshape(-1)
    view.flags.writeable = False
    return view


def validate_csr(X: Any) -> Any:
    """Return the SciPy sparse matrix `X` in CSR format, or raise ValueError if its indices are invalid.

    The kernels do not check bounds. Neither does SciPy's conversion, so `X` is also checked before it.
    """
    if X.ndim != 2:
        raise ValueError(f"The sparse matrix must have two dimensions, got shape {X.shape}.")
    if X.format == "coo":
        for indices, size in zip(X.coords, X.shape, strict=True):
            _validate_indices(indices, X.data, size)
    elif X.format in ("csc", "bsr"):
        _validate_compressed(X)
    X = X.tocsr()
    _validate_compressed(X)
    return X


def _validate_compressed(X: Any) -> None:
    shape = np.floor_divide(X.shape, X.blocksize) if X.format == "bsr" else X.shape
    major_size, minor_size = shape[::-1] if X.format == "csc" else shape
    indptr = X.indptr
    is_monotonic = indptr.shape == (major_size + 1,) and indptr[0] == 0 and (indptr[:-1] <= indptr[1:]).all()
    if not is_monotonic or indptr[-1] > len(X.data):
        raise ValueError(
            f"Invalid sparse matrix: indptr must hold {major_size + 1:,} non-decreasing offsets from 0 "
            f"to at most {len(X.data):,}, the number of stored values."
        )
    _validate_indices(X.indices[: indptr[-1]], X.data[: indptr[-1]], minor_size)


def _validate_indices(indices: Any, values: Any, size: int) -> None:
    if indices.shape != (len(values),) or indices.dtype.kind not in "iu":
        raise ValueError("Invalid sparse matrix: expected one integer index per stored value.")
    # The unsigned view makes a negative index exceed `size`.
    if len(indices) and indices.view(f"u{indices.itemsize}").max() >= size:
        raise ValueError("Invalid sparse matrix: a row or column index is outside its shape.")
