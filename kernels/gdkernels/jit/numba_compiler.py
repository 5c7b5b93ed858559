"""Compile a kernel to object code that runs without Numba. No other module imports Numba."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.core import cgutils, compiler, config
from numba.core import types as numba_types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from gdkernels.jit.signature import (
    IGNORED_VARIABLES,
    PENDING_EMITTERS,
    ArgumentType,
    ArrayType,
    ScalarType,
    Signature,
)
from gdkernels.runtime.cpu import get_cpu_features, read_numba_settings
from gdkernels.simd import Pointer, Value
from gdkernels.simd.values import BUILDER

types: Any = numba_types  # its stubs omit most of the type classes


class SpecType(types.Type):  # type: ignore[misc]
    """A Numba type that carries a spec, so that SIMD code can read it at compile time."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        super().__init__(repr(spec))


register_model(SpecType)(models.OpaqueModel)


class SinglePassLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A library that skips Numba's per-function pass, which only adds a third to the compile time."""

    def _optimize_functions(self, module: Any) -> None:
        pass


def compile_object_code(signature: Signature) -> bytes:
    function = getattr(import_module(signature.module_name), signature.kernel_name).function
    argument_types = (SpecType(signature.spec), *map(_get_numba_type, signature.argument_types))
    flags = compiler.Flags()
    flags.error_model, flags.nrt = "numpy", False
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    with global_compiler_lock, _disable_gc():
        while PENDING_EMITTERS:
            _register_lowering(PENDING_EMITTERS.pop())
        typing, context = cpu_target.typing_context, cpu_target.target_context
        library = SinglePassLibrary(context.codegen(), signature.symbol)
        library.enable_object_caching()
        result = compiler.compile_extra(typing, context, function, argument_types, None, flags, {}, library)
        library.add_ir_module(_create_entry_point(result.target_context, result.fndesc, signature.symbol))
        library.finalize()
        _, _, (object_code, _) = library.serialize_using_object_code()
    return bytes(object_code)


def matches_cache_key() -> bool:
    """Return whether Numba uses the settings in the cache key. It may have read them at another time."""
    expected, actual = read_numba_settings(), config._env_reloader.old_environ
    _, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return (
        all(expected.get(name) == actual.get(name) for name in {*expected, *actual} - {*IGNORED_VARIABLES})
        and cpu_name == expected.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
        and (features == get_cpu_features() or not config.ENABLE_AVX)
    )


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection. IR objects live until the end, so it only adds 10% to the compile time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _get_numba_type(argument: ArgumentType) -> Any:
    if isinstance(argument, ScalarType):
        return from_dtype(np.dtype(argument.dtype))
    if isinstance(argument, ArrayType):
        return types.CPointer(from_dtype(np.dtype(argument.dtype)))
    return types.BaseTuple.from_types(list(map(_get_numba_type, argument.members)), argument.tuple_class)


def _register_lowering(function: Callable[..., object]) -> None:
    class VariadicTemplate(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)

        def generic(self, argument_types: Any, _: Any) -> Any:
            return types.void(*argument_types)

    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        token = BUILDER.set(builder)
        try:
            function(*(_wrap_value(context, *pair) for pair in zip(signature.args, arguments, strict=True)))
        finally:
            BUILDER.reset(token)
        return context.get_dummy_value()

    infer_global(function, types.Function(VariadicTemplate))
    lower_builtin(function, types.VarArg(types.Any))(lower_call)


def _wrap_value(context: Any, numba_type: Any, raw: Any) -> Any:
    """Return a Numba value as SIMD code receives it: a spec, Pointer, Value or tuple of them."""
    if isinstance(numba_type, SpecType):
        return numba_type.spec
    if isinstance(numba_type, types.CPointer):
        return Pointer(raw, context.get_data_type(numba_type.dtype), numba_type.dtype.bitwidth // 8)
    if isinstance(numba_type, types.BaseTuple):
        raw_members = cgutils.unpack_tuple(BUILDER.get(), raw)
        members = [_wrap_value(context, *pair) for pair in zip(numba_type, raw_members, strict=True)]
        return (
            numba_type.instance_class(*members) if isinstance(numba_type, types.BaseNamedTuple) else members
        )
    return Value(raw)


def _create_entry_point(context: Any, descriptor: Any, symbol: str) -> Any:
    """Return a module that defines `bool symbol(PyObject *arguments)`. Numba's wrapper would need Numba."""
    module = context.create_module(symbol)
    entry = ir.Function(module, ir.FunctionType(cgutils.int8_t, [cgutils.voidptr_t]), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    python_api = context.get_python_api(builder)
    unboxed = _unbox_argument(context, python_api, types.Tuple(descriptor.argtypes), entry.args[0])
    arguments = cgutils.unpack_tuple(builder, unboxed)
    with builder.if_then(python_api.c_api_error()):  # ctypes raises it
        builder.ret(cgutils.int8_t(1))
    thread_state = python_api.save_thread()
    kernel = context.declare_function(module, descriptor)
    status, _ = context.call_conv.call_function(
        builder, kernel, descriptor.restype, descriptor.argtypes, arguments, attrs=("noinline",)
    )
    python_api.restore_thread(thread_state)
    builder.ret(builder.zext(status.is_error, cgutils.int8_t))
    return module


def _unbox_argument(context: Any, python_api: Any, numba_type: Any, boxed: Any) -> Any:
    """Emit the conversion of the Python object `boxed` to a native value, and return that value."""
    builder = python_api.builder
    if isinstance(numba_type, SpecType):
        return context.get_dummy_value()
    if isinstance(numba_type, types.BaseTuple):
        members = [
            _unbox_argument(context, python_api, member_type, python_api.tuple_getitem(boxed, index))
            for index, member_type in enumerate(numba_type)
        ]
        return context.make_tuple(builder, numba_type, members)
    if isinstance(numba_type, types.CPointer):
        # NumPy's C API guarantees that the data pointer is the first field after the object header.
        field_type = context.get_value_type(numba_type).as_pointer()
        return builder.load(cgutils.pointer_add(builder, boxed, object.__basicsize__, field_type))
    if isinstance(numba_type, types.Boolean):
        return cgutils.is_not_null(builder, python_api.object_istrue(boxed))
    if isinstance(numba_type, types.Integer):
        return context.cast(builder, python_api.long_as_longlong(boxed), types.int64, numba_type)
    return context.cast(builder, python_api.float_as_double(boxed), types.float64, numba_type)
