"""Transform raw rows into dense or CSR features: one-hot encoding, scaling and optional PCA.

scikit-learn's transformers would add a second of import time and full-size copies, so only PCA of very
wide data uses one.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from gdbench.config import Precision
from gdbench.data.dataset import Array, is_sparse, is_table
from gdbench.data.limits import require_memory, validate_feature_count
from gdbench.data.scaling import FeatureScaler, ScaleMode, fit_scaler, iter_row_blocks
from gdbench.data.values import quote_value
from gdbench.errors import InputError
from gdbench.formatting import format_count

if TYPE_CHECKING:
    from gdbench.data.encoding import TableEncoder

MAX_SPARSE_DENSITY, CSR_ROW_OVERHEAD = 1 / 8, 4
"""One-hot rows train faster as CSR up to this density, with a row's overhead counted in nonzeros."""
MAX_COVARIANCE_FEATURES = 2_500
"""With more features, the eigendecomposition of the covariance is slower than a truncated SVD."""
MIN_VARIANCE_RATIO = 1e-10
"""A component with a smaller fraction of the first component's variance is rounding error."""


@dataclass(frozen=True)
class PreprocessingOptions:
    scale: ScaleMode
    pca: int | None
    ones_column: bool
    precision: Precision


@dataclass(frozen=True)
class PcaProjection:
    """Computes `X @ components - offset`. `components` has the shape (features, components)."""

    components: Array
    offset: Array

    def transform(self, block: Any) -> Array:
        projected: Array = block @ self.components - self.offset
        return projected


@dataclass(frozen=True)
class Preprocessor:
    """All steps from raw rows to features, fitted on the training rows."""

    options: PreprocessingOptions
    encoder: "TableEncoder | None"
    feature_count: int
    """The number of features before PCA."""
    uses_csr: bool
    """Whether the features before PCA are stored as CSR."""
    scaler: FeatureScaler
    scaler_note: str
    projection: PcaProjection | None = None

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        names = self.encoder.feature_names if self.encoder else None
        if self.projection:
            names = tuple(f"component {index + 1}" for index in range(len(self.projection.offset)))
        return (*names, "ones") if names and self.options.ones_column else names

    @property
    def fit_keywords(self) -> dict[str, Any]:
        """The keywords with which `fit` repeats these steps. It has none for one-hot encoding."""
        if self.encoder and self.encoder.categories:
            return {}
        return {"scale": self.options.scale} | ({"pca": self.options.pca} if self.options.pca else {})

    @property
    def notes(self) -> tuple[str, ...]:
        note = self.scaler_note
        if self.projection:
            component_count = len(self.projection.offset)
            noun = ("" if self.options.scale == "none" else "standardized ") + "principal component"
            note += f". The features are {format_count(component_count, noun)} of the training rows"
            if component_count != self.options.pca:
                note += f", whose rank is below the requested {self.options.pca:,}"
        elif self.uses_csr and self.encoder:
            note += "; the rows are stored as sparse"
        note += "; a column of ones is added." if self.options.ones_column else "."
        return (self.encoder.note, note) if self.encoder and self.encoder.note else (note,)

    def encode_features(self, X: Any, name: str) -> Any:
        """Return a `RawSplit.X` as the input of `transform`: an array, a CSR matrix or an EncodedTable."""
        if not self.encoder and X.shape[1] != self.feature_count:
            raise InputError(
                f"{name} has {X.shape[1]:,} features, but the training rows have {self.feature_count:,}."
            )
        return _encode_features(X, name, self.encoder)

    def transform(self, encoded: Any, rows: Array, name: str) -> Any:
        """Return the features of the row indices `rows`: C-ordered, or CSR with sorted indices."""
        options, feature_count = self.options, self.feature_count
        byte_count: float = _compute_dense_bytes(len(rows), feature_count, options)
        if self.uses_csr and not options.pca:  # values and 32-bit indices, and a working copy of both
            entry_bytes = np.dtype(options.precision).itemsize + 4
            byte_count = 2 * entry_bytes * len(rows) * _count_row_values(encoded)
        require_memory(byte_count, f"Preparing {name}")
        blocks = self.iter_scaled_blocks(encoded, rows)
        try:
            with np.errstate(over="raise"):
                if self.projection:
                    blocks, feature_count = (
                        map(self.projection.transform, blocks),
                        len(self.projection.offset),
                    )
                elif self.uses_csr:
                    return _stack_csr_blocks(blocks, options)
                return _stack_dense_blocks(blocks, len(rows), feature_count, options)
        except FloatingPointError:
            raise InputError(f"{name} has a value too large for {options.precision} after scaling.") from None

    def iter_scaled_blocks(self, encoded: Any, rows: Array) -> Iterator[Any]:
        """Yield float64 blocks of the row indices `rows`, before PCA."""
        values_per_row: float = self.feature_count
        if self.uses_csr:
            values_per_row = _count_row_values(encoded) + (self.options.pca or 0)
        for block_rows in iter_row_blocks(rows, values_per_row):
            block = self.scaler.transform_block(encoded[block_rows])
            if self.encoder and self.encoder.categories:
                block = _append_one_hot(block, encoded.one_hot_indices[block_rows], self.feature_count)
            yield block.toarray() if is_sparse(block) and not self.uses_csr else block


def fit_preprocessor(
    X: Any,
    rows: Array,
    name: str,
    options: PreprocessingOptions,
    leaks: Mapping[str, str],
    keep: Collection[str],
) -> tuple[Preprocessor, Any]:
    """Return a Preprocessor fitted on the `rows` of X without the columns `leaks`, and all of X encoded."""
    encoder, feature_count, uses_csr = None, X.shape[1], is_sparse(X)
    if is_table(X):
        from gdbench.data.encoding import TableEncoder  # imports pandas, which arrays do not need

        encoder = TableEncoder.from_frame(X, rows, leaks, keep, name)
        feature_count = len(encoder.feature_names)
        uses_csr = len(encoder.columns) + CSR_ROW_OVERHEAD <= MAX_SPARSE_DENSITY * feature_count
    validate_feature_count(feature_count, name, sparse=uses_csr)
    if not uses_csr:  # Fail before the first pass over the data.
        require_memory(_compute_dense_bytes(len(rows), feature_count, options), f"Preparing {name}")
    encoded = _encode_features(X, name, encoder)
    has_pixels = options.scale == "standard" and encoder is not None and encoder.has_pixel_columns(encoded)
    options = replace(options, scale="pixels") if has_pixels else options
    scaler, scaler_note = fit_scaler(encoded, rows, options.scale, name)
    preprocessor = Preprocessor(options, encoder, feature_count, uses_csr, scaler, scaler_note)
    if options.pca:
        blocks = preprocessor.iter_scaled_blocks(encoded, rows)
        projection = _fit_pca(blocks, (len(rows), feature_count), options.pca, name, options.scale != "none")
        preprocessor = replace(preprocessor, projection=projection)
    return preprocessor, encoded


def _encode_features(X: Any, name: str, encoder: "TableEncoder | None") -> Any:
    """Return X as a numeric matrix. Raise InputError for an infinity; NaN is a missing value."""
    encoded = encoder.transform(X, name) if encoder else X
    if all(dtype.kind != "f" for dtype in (X.dtypes if encoder else [X.dtype])):
        return encoded
    for rows in iter_row_blocks(np.arange(encoded.shape[0]), _count_row_values(encoded)):
        block = encoded[rows]
        if np.isinf(block.data if is_sparse(block) else block).any():
            entries = sparse.coo_array(block)
            offset = np.isinf(entries.data).argmax()
            row, index = rows[entries.row[offset]], entries.col[offset]
            column = (
                f"column {quote_value(encoder.numeric_columns[index])}"
                if encoder
                else f"feature {index + 1:,}"
            )
            raise InputError(f"{name}, row {row + 1:,}, {column}: the value is infinite.")
    return encoded


def _compute_dense_bytes(row_count: int, feature_count: int, options: PreprocessingOptions) -> int:
    return np.dtype(options.precision).itemsize * row_count * min(feature_count, options.pca or feature_count)


def _count_row_values(encoded: Any) -> float:
    """Return the mean number of stored values per row."""
    if is_sparse(encoded):
        return float(encoded.nnz / encoded.shape[0])
    text_column_count = encoded.one_hot_indices.shape[1] if hasattr(encoded, "one_hot_indices") else 0
    return float(encoded.shape[1] + text_column_count)


def _append_one_hot(numeric: Array, one_hot_indices: Array, feature_count: int) -> Any:
    """Return CSR rows of `numeric`, followed by a 1 at every non-negative index in `one_hot_indices`."""
    data = np.hstack([numeric, one_hot_indices >= 0])
    indices = np.hstack([np.indices(numeric.shape, np.int32)[1], np.maximum(one_hot_indices, 0)])
    indptr = np.arange(len(data) + 1, dtype=np.int32) * data.shape[1]
    block = sparse.csr_array((data.ravel(), indices.ravel(), indptr), (len(data), feature_count))
    block.eliminate_zeros()
    return block


def _stack_dense_blocks(
    blocks: Iterable[Array], row_count: int, feature_count: int, options: PreprocessingOptions
) -> Array:
    X = np.empty((row_count, feature_count + options.ones_column), options.precision)
    X[:, feature_count:] = 1
    start = 0
    for block in blocks:
        X[start : start + len(block), :feature_count] = block
        start += len(block)
    return X


def _stack_csr_blocks(blocks: Iterable[Any], options: PreprocessingOptions) -> Any:
    """Return one CSR matrix, with 32-bit indices if they suffice, regardless of the input's index dtype."""
    X: Any = sparse.vstack([block.astype(options.precision) for block in blocks], format="csr")
    if options.ones_column:
        ones: Any = sparse.csr_array(np.ones((X.shape[0], 1), options.precision))
        X = sparse.hstack([X, ones], format="csr")
    dtype = np.int32 if X.nnz < 2**31 else np.int64
    return sparse.csr_array((X.data, X.indices.astype(dtype, copy=False), X.indptr.astype(dtype)), X.shape)


def _fit_pca(
    blocks: Iterator[Any], shape: tuple[int, int], component_count: int, name: str, whiten: bool
) -> PcaProjection:
    """Return the PCA of a matrix of `shape`, from dense or CSR `blocks`. `whiten` gives unit variances."""
    if shape[1] <= MAX_COVARIANCE_FEATURES:
        mean, variances, components = _decompose_covariance(blocks, shape, component_count)
    else:
        mean, variances, components = _compute_truncated_svd(blocks, shape, component_count, name)
    keep_mask = variances > MIN_VARIANCE_RATIO * max(variances[0], MIN_VARIANCE_RATIO)
    if not keep_mask.any():
        raise InputError(f"{name}: every feature is constant, so there are no principal components.")
    components = components[:, keep_mask]
    largest_loadings = components[np.abs(components).argmax(0), np.arange(components.shape[1])]
    components = components * np.sign(largest_loadings)  # LAPACK's signs are arbitrary.
    if whiten:
        components /= np.sqrt(variances[keep_mask])
    return PcaProjection(components, mean @ components)


def _decompose_covariance(
    blocks: Iterator[Any], shape: tuple[int, int], component_count: int
) -> tuple[Array, Array, Array]:
    """Return the mean, and the leading eigenvalues and eigenvectors (as columns) of the covariance."""
    shift, total, gram = None, np.array(0.0), np.array(0.0)
    for block in blocks:
        for rows in iter_row_blocks(np.arange(block.shape[0]), shape[1]):
            dense = block[rows].toarray() if is_sparse(block) else block[rows[0] : rows[-1] + 1]
            shift = dense.mean(0) if shift is None else shift  # avoids cancellation with a large offset
            dense -= shift
            total, gram = total + dense.sum(0), gram + dense.T @ dense
    shifted_mean = total / shape[0]
    variances, components = np.linalg.eigh(gram / shape[0] - np.outer(shifted_mean, shifted_mean))
    return shift + shifted_mean, variances[::-1][:component_count], components[:, ::-1][:, :component_count]


def _compute_truncated_svd(
    blocks: Iterator[Any], shape: tuple[int, int], component_count: int, name: str
) -> tuple[Array, Array, Array]:
    """Return the same as `_decompose_covariance`, without forming the covariance."""
    from sklearn.decomposition import PCA

    (row_count, feature_count), first_block = shape, next(blocks)
    component_count = min(component_count, row_count - 1, feature_count - 1)
    matrix_bytes = 0 if is_sparse(first_block) else 16 * row_count * feature_count
    solver_bytes = 8 * (4 * component_count + 40) * (row_count + feature_count)
    require_memory(matrix_bytes + solver_bytes, f"PCA of {name}")
    X = (sparse.vstack if is_sparse(first_block) else np.vstack)([first_block, *blocks])
    pca = PCA(component_count, svd_solver="arpack", copy=False, random_state=0).fit(X)
    return pca.mean_, pca.explained_variance_ * (row_count - 1) / row_count, pca.components_.T
