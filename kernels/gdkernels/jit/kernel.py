"""Kernels: compiled once per spec, cached on disk as object code, and called through ctypes."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import llvmlite.binding as llvm

from gdkernels.cache import Cache
from gdkernels.jit.signature import Signature, infer_type
from gdkernels.jit.workers import compile_signatures

KERNEL_CACHE = Cache[bytes]("kernels", max_bytes=200_000_000)
_ENTRY_POINT_TYPE = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.py_object)  # argument tuple -> error flag
_DEFERRED_KERNELS: ContextVar[list["CompiledKernel"] | None] = ContextVar("deferred_kernels", default=None)
_LOAD_LOCK = threading.RLock()  # so that threads that need the same kernel compile it once


class CompiledKernel:
    """The machine code for one signature. A call releases the GIL, and does not check argument types."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.entry_point: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self.entry_point is None:
            _load_kernels([self])
        if self.entry_point(arguments):
            raise RuntimeError(f"The kernel {self.signature.kernel_name} raised an exception.")

    def link_object_code(self, object_code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)  # owns the code's memory
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.entry_point = _ENTRY_POINT_TYPE(self._engine.get_function_address(self.signature.symbol))


class Kernel:
    """A Numba function whose first argument is a spec, which also determines the other arguments' types.

    The spec's repr is part of the cache key, so it must be complete, and the same in every process.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._specializations: dict[Any, CompiledKernel] = {}

    def compile(self, spec: Any, *arguments: Any) -> Callable[..., None]:
        """Return the machine code for `spec` and the types of `arguments`. Call it with both."""
        if (compiled := self._specializations.get(spec)) is None:
            argument_types = tuple(map(infer_type, arguments))
            signature = Signature(self.function.__module__, self.function.__name__, spec, argument_types)
            compiled = self._specializations.setdefault(spec, CompiledKernel(signature))
        if compiled.entry_point is None:
            if (deferred_kernels := _DEFERRED_KERNELS.get()) is None:
                _load_kernels([compiled])
            else:
                deferred_kernels.append(compiled)
        return compiled


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """Defer the compilations that this thread requests in the block, then run them on all cores."""
    deferred_kernels: list[CompiledKernel] = []
    token = _DEFERRED_KERNELS.set(deferred_kernels)
    try:
        yield
    finally:
        _DEFERRED_KERNELS.reset(token)
    _load_kernels(deferred_kernels)


def _load_kernels(kernels: list[CompiledKernel]) -> None:
    """Link each kernel from the disk cache, and compile those that are missing from it."""
    with _LOAD_LOCK:
        uncached = {}
        for kernel in dict.fromkeys(kernel for kernel in kernels if kernel.entry_point is None):
            if (object_code := KERNEL_CACHE.load(kernel.signature.symbol)) is None:
                uncached[kernel.signature] = kernel
            else:
                kernel.link_object_code(object_code)

        def store_and_link(signature: Signature, object_code: bytes) -> None:
            from gdkernels.jit.numba_compiler import matches_cache_key

            if matches_cache_key():
                KERNEL_CACHE.store(signature.symbol, object_code)
            uncached[signature].link_object_code(object_code)

        if uncached:
            compile_signatures(list(uncached), store_and_link)
