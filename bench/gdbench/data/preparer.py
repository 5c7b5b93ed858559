"""A study's preprocessing as a scikit-learn transformer."""

from collections.abc import Sequence
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from gdbench.config import DataSpec, Precision
from gdbench.data.arrays import convert_features, is_image_array
from gdbench.data.dataset import Array, RawDataset, RawSplit, is_sparse, is_table
from gdbench.data.preprocessing import PreprocessingOptions, fit_preprocessor
from gdbench.data.readers import COLUMN_OPTIONS
from gdbench.data.scaling import ScaleMode
from gdbench.errors import InputError


class Preparer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Transforms raw rows into features exactly as `gdbench.compare` does.

    X is a DataFrame, an array, images or a sparse matrix. `transform` matches a table's columns by name, and
    ignores those that `fit` did not see. `drop`, `keep` and `na_values` are as in `compare`.
    `scale` is "standard", "none", or "pixels" to divide by 255.
    """

    def __init__(
        self,
        *,
        drop: Sequence[str | int] = (),
        keep: Sequence[str | int] = (),
        na_values: Sequence[str | float] = (),
        scale: ScaleMode = "standard",
        pca: int | None = None,
        ones_column: bool = False,
        precision: Precision = "float32",
    ) -> None:
        self.drop = drop
        self.keep = keep
        self.na_values = na_values
        self.scale = scale
        self.pca = pca
        self.ones_column = ones_column
        self.precision = precision

    def fit(self, X: Any, y: Any = None) -> Self:
        for option, choices in (("scale", get_args(ScaleMode)), ("precision", get_args(Precision))):
            if getattr(self, option) not in choices:
                raise InputError(f"{option} must be one of {choices}, not {getattr(self, option)!r}.")
        if self.pca is not None and self.pca < 1:
            raise InputError(f"pca must be at least 1, not {self.pca!r}.")
        scale = "pixels" if self.scale == "standard" and is_image_array(X) else self.scale
        options = PreprocessingOptions(scale, self.pca, self.ones_column, self.precision)
        self.spec_ = DataSpec.model_validate({key: getattr(self, key) for key in COLUMN_OPTIONS})
        raw = convert_features(X := _validate_rows(X), "X", self.spec_)
        rows, keep = raw.train.X, raw.kept_columns
        self.preprocessor_, _ = fit_preprocessor(rows, np.arange(rows.shape[0]), "X", options, {}, keep)
        self.n_features_in_ = int(np.prod(X.shape[1:]))
        self.columns_ = list(X.columns) if is_table(X) else None
        self.sparse_ = is_sparse(rows)
        columns = self.preprocessor_.encoder.columns if self.preprocessor_.encoder else ()
        schema = {column: raw.schema[column] for column in columns}
        self.formats_ = RawDataset(RawSplit("X", None, raw.train.y), schema=schema, kept_columns=keep)
        return self

    def transform(self, X: Any) -> Any:
        """Return the features: an array, or a CSR matrix if a study would train on one."""
        check_is_fitted(self)
        X = _validate_rows(X)
        if self.columns_ is None and (count := int(np.prod(X.shape[1:]))) != self.n_features_in_:
            raise InputError(
                f"X has {count} features, but Preparer is expecting {self.n_features_in_} features as input."
            )
        rows = convert_features(self._convert_to_fitted_container(X), "X", self.spec_, self.formats_).train.X
        encoded = self.preprocessor_.encode_features(rows, "X")
        return self.preprocessor_.transform(encoded, np.arange(rows.shape[0]), "X")

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        indices = map(str, range(self.preprocessor_.feature_count))
        default_names = [*indices, *(["ones"] if self.ones_column else [])]
        return np.array(self.preprocessor_.feature_names or default_names, object)

    def _convert_to_fitted_container(self, X: Any) -> Any:
        """Return X in the container type that `fit` saw. Unnamed columns are matched by position."""
        if is_sparse(X) or hasattr(X, "sparse"):
            return X if self.sparse_ else X.toarray()
        if not self.formats_.schema:
            X = X.to_numpy(np.float64) if is_table(X) else X
            return csr_array(X) if self.sparse_ else X
        if not is_table(X) and self.columns_ is not None and X.shape[1:] == (len(self.columns_),):
            return pd.DataFrame(X, columns=self.columns_)
        return X

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = [self.precision]
        return tags


def _validate_rows(X: Any) -> Any:
    """Return X with at least two dimensions, one row and one feature."""
    if is_table(X) or np.ma.isMaskedArray(X):
        return X
    return check_array(X, accept_sparse=True, dtype=None, ensure_all_finite=False, allow_nd=True)
