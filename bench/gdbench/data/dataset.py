"""The data types: `RawDataset` as read, and `Dataset` as preprocessed for training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import gdkernels as gk
from gdkernels.cache import ChecksummedPickle, load_checksummed_pickle

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = "NDArray[np.floating[Any]] | csr_array[Any]"


def is_sparse(X: Any) -> bool:
    return hasattr(X, "tocsr")


def is_table(X: Any) -> bool:
    return hasattr(X, "columns")


@dataclass(frozen=True)
class ColumnFormat:
    """How a column's text is parsed. It is inferred from the training table, and reused for all others."""

    is_text: bool = False
    decimal: str | None = None
    unit: str | None = None
    """The decimal separator and the unit are None if the training table does not show them."""


Schema: TypeAlias = dict[str, ColumnFormat]


@dataclass(frozen=True)
class RawSplit:
    """The features and labels of one file, or of one pair of arguments."""

    name: str
    X: Any
    """A two-dimensional numeric array, a CSR matrix, or a DataFrame from `infer_dataset`."""
    y: Array
    """Numbers with NaN for a missing label, or strings (dtype object) with None."""


@dataclass(frozen=True)
class RawDataset:
    """A data source as read, before splitting and preprocessing."""

    train: RawSplit
    test: RawSplit | None = None
    label_name: str | None = None
    has_pixels: bool = False
    """The features are 8-bit pixel values, which have one common scale."""
    has_categorical_label: bool = False
    """The format declares the labels as classes, regardless of their number."""
    notes: tuple[str, ...] = ()
    schema: Schema = field(default_factory=dict)
    kept_columns: frozenset[str] = frozenset()
    """The names of the columns in `DataSpec.keep`."""


@dataclass(frozen=True)
class Dataset:
    """Training and test rows in the layout that the kernels require.

    X is C-contiguous or CSR, finite, and possibly read-only. y has X's dtype, and contains the class index,
    or the regression label as `(label - label_mean) / label_scale`.
    """

    name: str
    X: Matrix
    y: NDArray[np.floating[Any]]
    X_test: Matrix
    y_test: NDArray[np.floating[Any]]
    loss: str
    """A key of `gk.LOSSES`."""
    classes: tuple[str, ...]
    """Empty for regression."""
    feature_names: tuple[str, ...] | None
    label_mean: float
    label_scale: float
    notes: tuple[str, ...]
    """Messages for the user on what was read and inferred."""
    digest: str
    """SHA-256 of the arrays."""
    X_validation: "Matrix | None" = None
    y_validation: NDArray[np.floating[Any]] | None = None
    """None unless the study requests validation rows."""
    preparation_script: str = ""
    """Python source that reproduces the preprocessing on the user's data."""
    fit_keywords: dict[str, Any] = field(default_factory=dict)
    """The keywords with which `fit` reproduces it."""

    @property
    def output_count(self) -> int:
        return gk.LOSSES[self.loss].count_outputs(len(self.classes))


@dataclass(frozen=True)
class SharedDatasetHandle:
    """A picklable reference for a worker process: the dataset itself, or a file to memory-map."""

    content: Dataset | Path

    def load_dataset(self) -> Dataset:
        if isinstance(self.content, Dataset):
            return self.content
        dataset: Dataset = load_checksummed_pickle(self.content)
        return dataset


@contextmanager
def share_dataset(dataset: Dataset) -> Iterator[SharedDatasetHandle]:
    """Yield a handle through which local processes map one copy of `dataset`. Delete its file on exit."""
    handle = SharedDatasetHandle(dataset)
    with ExitStack() as stack:
        with suppress(OSError):  # If the file cannot be written, every process receives a copy.
            directory = stack.enter_context(TemporaryDirectory(prefix="gdbench-", ignore_cleanup_errors=True))
            ChecksummedPickle(dataset).write(Path(directory, "dataset"))
            handle = SharedDatasetHandle(Path(directory, "dataset"))
        yield handle
