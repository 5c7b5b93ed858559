"""Read, split and prepare data. Names resolve on first use, so that `limits` alone stays light."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gdbench.data import cache, limits
    from gdbench.data.dataset import Dataset
    from gdbench.data.loading import prepare, prepare_arrays

__all__ = ["Dataset", "cache", "limits", "prepare", "prepare_arrays"]


def __getattr__(name: str) -> Any:
    if name in ("cache", "limits"):
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(import_module(f"{__name__}.loading"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
