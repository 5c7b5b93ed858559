"""Scale features and impute missing values, in row blocks that avoid a float64 copy of the matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gdbench.data.dataset import Array, is_sparse
from gdbench.errors import InputError
from gdbench.formatting import format_count

VALUES_PER_BLOCK = 500_000
ScaleMode = Literal["standard", "pixels", "none"]


@dataclass(frozen=True)
class FeatureScaler:
    """Computes `operation(X - offset, scale)` per feature. Sparse rows are never centered."""

    offset: Array
    scale: Array
    operation: np.ufunc = np.multiply
    """`np.multiply`, for which a scale of 0 zeroes a constant feature, or `np.divide`."""
    fill_value: Array | float = 0
    """The result of `transform_block` for a missing value in a dense block."""

    def transform(self, X: Any, *, copy: bool = True) -> Any:
        """Return an array or CSR matrix X scaled, in its dtype. With `copy=False`, X is overwritten."""
        scale = self.scale.astype(X.dtype, copy=False)
        if is_sparse(X):
            data = self.operation(X.data, scale[X.indices], out=None if copy else X.data)
            return type(X)((data, X.indices, X.indptr), X.shape) if copy else X
        X = np.subtract(X, self.offset.astype(X.dtype, copy=False), out=None if copy else X)
        return self.operation(X, scale, out=X)

    def transform_block(self, block: Any) -> Any:
        """Return `block` in float64, scaled and with missing values imputed. It may be overwritten."""
        if is_sparse(block):
            return self.transform(_canonicalize_csr(block), copy=False)
        block = self.transform(_convert_to_float64(block), copy=False)
        np.copyto(block, self.fill_value, where=np.isnan(block))
        return block


def fit_scaler(X: Any, rows: Array, mode: ScaleMode, name: str) -> tuple[FeatureScaler, str]:
    """Return a scaler fitted on the row indices `rows` of X, and a note that describes it."""
    zero, ones = np.array(0.0), np.ones(X.shape[1])
    if not X.shape[1]:
        return FeatureScaler(zero, ones), "One-hot features are not scaled"
    if mode == "pixels":
        return FeatureScaler(zero, ones / 255), "Pixels are divided by 255"
    if is_sparse(X):
        scale, note = _fit_max_abs_scale(X, np.sort(rows), mode)
        return FeatureScaler(zero, scale), note
    blocks = (_convert_to_float64(X[block_rows]) for block_rows in iter_row_blocks(np.sort(rows), len(ones)))
    mean, std, missing_count = compute_moments(blocks, name)
    imputation_note = _describe_imputation(missing_count, "the column mean")
    if mode == "none":
        return FeatureScaler(zero, ones, fill_value=mean), "Numeric features are not scaled" + imputation_note
    note = "Numeric features are standardized on the training rows"
    if constant_count := int((std == 0).sum()):
        note += f"; {format_count(constant_count, 'constant column')} became zeros"
    scale = np.divide(1, std, out=np.zeros(len(ones)), where=std > 0)
    return FeatureScaler(mean, scale), note + imputation_note


def _fit_max_abs_scale(X: Any, rows: Array, mode: ScaleMode) -> tuple[Array, str]:
    max_abs, missing_count = np.zeros(X.shape[1]), 0
    for block_rows in iter_row_blocks(rows, X.nnz / X.shape[0]):
        block = X[block_rows]
        missing_count += int(np.isnan(block.data).sum())
        block = _canonicalize_csr(block)
        np.maximum.at(max_abs, block.indices, np.abs(block.data))
    imputation_note = _describe_imputation(missing_count, "zero")
    if mode == "none":
        return np.ones(len(max_abs)), "The rows are sparse, and not scaled" + imputation_note
    note = "The rows are sparse, and each feature is divided by its largest training magnitude"
    return 1 / np.where(max_abs > np.finfo(float).tiny, max_abs, 1), note + imputation_note


def _describe_imputation(missing_count: int, fill: str) -> str:
    return f"; imputed {format_count(missing_count, 'missing value')} with {fill}" if missing_count else ""


def iter_row_blocks(rows: Array, values_per_row: float) -> Iterator[Array]:
    """Yield the indices `rows` in blocks whose values fit in the CPU cache."""
    block_size = max(1, int(VALUES_PER_BLOCK / max(1, values_per_row)))
    return (rows[start : start + block_size] for start in range(0, len(rows), block_size))


def compute_moments(blocks: Iterable[Array], name: str) -> tuple[Array, Array, int]:
    """Return the column means, the standard deviations after mean imputation, and the count of NaN.

    The sums are shifted by a value from the column, so a large offset loses no precision, and a constant
    column has a standard deviation of exactly zero. The blocks are overwritten.
    """
    shift, total, sum_of_squares, missing_counts = np.array(np.nan), np.array(0.0), np.array(0.0), np.array(0)
    row_count = 0
    with np.errstate(over="ignore", invalid="ignore"):
        for block in blocks:
            if np.isnan(shift).any():
                shift = np.where(np.isnan(shift), np.fmin.reduce(block), shift)
            block -= shift
            if (missing_mask := np.isnan(block)).any():
                block[missing_mask] = 0
                missing_counts = missing_counts + missing_mask.sum(0)
            total, sum_of_squares = total + block.sum(0), sum_of_squares + np.einsum("ij,ij->j", block, block)
            row_count += len(block)
    if not np.isfinite(sum_of_squares).all():
        raise InputError(f"{name} has values too large to standardize: their squares overflow.")
    shifted_mean = total / np.maximum(row_count - missing_counts, 1)
    mean = np.nan_to_num(shift) + shifted_mean
    std = np.sqrt(np.maximum(sum_of_squares - total * shifted_mean, 0) / row_count)
    std[std <= 2 * np.spacing(np.abs(mean))] = 0  # rounding error, as between 0.1 + 0.2 and 0.3
    return mean, std, int(missing_counts.sum())


def _convert_to_float64(block: Array) -> Array:
    return block.astype(np.float64, order="C", copy=False)


def _canonicalize_csr(block: Any) -> Any:
    """Return `block` in float64, with sorted unique indices and no explicit zero or NaN."""
    block = block.astype(np.float64, copy=False)
    block.sum_duplicates()
    np.nan_to_num(block.data, copy=False)
    block.eliminate_zeros()
    return block
