"""Run-time support for kernels: the CPU, the compile-time specification, buffers and threads."""
