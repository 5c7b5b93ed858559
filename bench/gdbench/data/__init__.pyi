from .dataset import Dataset, SharedDatasetHandle, share_dataset
from .loading import prepare_arrays, prepare_dataset, read
from .preparer import Preparer

__all__ = [
    "Dataset",
    "Preparer",
    "SharedDatasetHandle",
    "prepare_arrays",
    "prepare_dataset",
    "read",
    "share_dataset",
]
