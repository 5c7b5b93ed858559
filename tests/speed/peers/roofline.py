"""Measure the hardware's lower bounds: multiply-add rate, memory bandwidth and update latency."""

from collections import defaultdict
from functools import cache

import numpy as np

import gdkernels as gk
from gdkernels.backends.linear.backend import LINEAR_BACKEND
from gdkernels.jit import Kernel, register_emitter
from gdkernels.microkernels.blocks import VectorScores
from gdkernels.runtime.buffers import allocate_aligned
from gdkernels.runtime.cpu import CACHE_LINE_BYTES, detect_target_cpu
from gdkernels.runtime.spec import KernelSpec
from gdkernels.simd import Register, loop, minimum, sum_lanes, zeros
from peers.timing import time_concurrent_calls

_measured_rates = defaultdict(list)


def _create_spec(dtype, loss="squared", output_count=1):
    name = np.dtype(dtype).name
    return KernelSpec(detect_target_cpu(), LINEAR_BACKEND, gk.LOSSES[loss], output_count, False, name, name)


@register_emitter
def _emit_multiply_adds(spec, memory, iterations):
    factor = memory.load(0, spec.lanes)
    sums = [Register(memory.load(index * spec.lanes, spec.lanes)) for index in range(spec.accumulator_count)]
    for _ in loop(0, iterations):
        for total in sums:
            total.set(total.get() * factor + factor)
    for index, total in enumerate(sums):
        memory[index * spec.lanes] = total.get()


@register_emitter
def _emit_row_reads(spec, X, y, order, row_count, width, prefetch_distance, output):
    """Emit a load of each label, and of one value in each cache line of each row."""
    total, values_per_line = Register(zeros(spec.float_type, 1)), CACHE_LINE_BYTES // X.itemsize
    for position in loop(0, row_count):
        index, prefetch_index = order[position], order[minimum(position + prefetch_distance, row_count - 1)]
        row, prefetch_row = X + index * width, X + prefetch_index * width
        (y + prefetch_index).prefetch()
        total.add(y.load(index, 1))
        for column in loop(0, width, values_per_line):
            (prefetch_row + column).prefetch()
            total.add(row.load(column, 1))
        (prefetch_row + (width - 1)).prefetch()
        total.add(row.load(width - 1, 1))
    output[0] = total.get()


@register_emitter
def _emit_dependent_updates(spec, memory, iterations):
    """Emit the dependency chain from one row's scores to the next row's, with one vector of features."""
    x = memory.load(0, spec.lanes)
    weights = [Register(x) for _ in range(min(spec.output_count, spec.output_lanes))]
    products, label = memory + spec.lanes, memory[0]
    for _ in loop(0, iterations):
        sums = sum_lanes([w.get() * x for w in weights])
        for offset in range(0, spec.padded_outputs, spec.output_lanes):
            products[offset] = sums
        spec.loss.differentiate(VectorScores(spec, products), label)
        for k, w in enumerate(weights):
            w.set(w.get() - x * products[k])


@Kernel
def run_multiply_adds(spec, memory, iterations):
    _emit_multiply_adds(spec, memory, iterations)


@Kernel
def read_rows(spec, X, y, order, row_count, width, prefetch_distance, output):
    _emit_row_reads(spec, X, y, order, row_count, width, prefetch_distance, output)


@Kernel
def run_dependent_updates(spec, memory, iterations):
    _emit_dependent_updates(spec, memory, iterations)


def _time_kernel(kernel, calls, repeat_count=7):
    return time_concurrent_calls(kernel.compile(*calls[0]), calls, repeat_count)


def measure_multiply_add_rate(dtype):
    """Return one core's highest multiply-adds per second so far, so contention cannot relax the bound."""
    spec, iterations = _create_spec(dtype), 2_000_000
    value_count = spec.accumulator_count * spec.lanes
    seconds = _time_kernel(run_multiply_adds, [(spec, allocate_aligned(value_count, dtype), iterations)], 30)
    _measured_rates[dtype].append(iterations * value_count / seconds)
    return max(_measured_rates[dtype])


def measure_read_seconds(X, shuffled, thread_count):
    """Return the seconds to only read each row of `X` once, at the best of a few prefetch distances."""
    order = (np.random.default_rng(0).permutation if shuffled else np.arange)(len(X)).astype(np.int32)
    pass_count = max(1, 4_000_000 // X.nbytes)  # amortize the call overhead on a small table
    parts = [np.tile(part, pass_count) for part in np.array_split(order, thread_count)]
    distances = {max(1, byte_count // X[0].nbytes) for byte_count in (2_000, 8_000, 32_000, 100_000)}
    spec, y = _create_spec(X.dtype), X[:, 0].copy()
    calls_by_distance = (
        [(spec, X, y, part, len(part), X.shape[1], distance, np.zeros(1, X.dtype)) for part in parts]
        for distance in distances
    )
    return min(_time_kernel(read_rows, calls, 3) for calls in calls_by_distance) / pass_count


@cache
def measure_update_latency(loss, output_count, dtype):
    """Return the seconds of one per-sample update that depends on the previous one."""
    spec, iterations = _create_spec(dtype, loss, output_count), 100_000
    memory = allocate_aligned(2 * spec.lanes + spec.padded_outputs, dtype)
    memory[:] = 0.01
    return _time_kernel(run_dependent_updates, [(spec, memory, iterations)]) / iterations
