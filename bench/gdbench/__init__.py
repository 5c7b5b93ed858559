"""Compare gradient-descent variants on a CPU.

The names in `__init__.pyi` are imported lazily, so that `--help` and `fit` import only what they use.
"""

from contextlib import suppress
from importlib import import_module

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Numba is imported lazily and needs this module, which cannot be imported after the main thread has exited.
with suppress(RuntimeError):
    import_module("concurrent.futures.thread")
