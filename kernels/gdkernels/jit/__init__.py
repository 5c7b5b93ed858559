"""Just-in-time compilation of kernels. Numba is imported only to compile; cached code loads without it."""

from gdkernels.jit.kernel import Kernel, compile_in_parallel
from gdkernels.jit.signature import register_emitter

__all__ = ["Kernel", "compile_in_parallel", "register_emitter"]
