"""Kernel selection and the cost model for linear models."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gdkernels.backends.linear import lazy_sgd
from gdkernels.backends.linear.layout import create_layout
from gdkernels.backends.linear.lazy_rules import create_records
from gdkernels.codegen.backend import MAX_FLOAT32_TERMS, MAX_PARTITIONS, ModelBackend
from gdkernels.codegen.context import KernelContext, UpdateRange
from gdkernels.method import Method
from gdkernels.microkernels.blocks import L2_CACHE_BYTES, BatchSlice, RowBlock
from gdkernels.microkernels.dense import DenseBlock, DenseRow
from gdkernels.microkernels.sparse import SparseRow
from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.problem import Problem
from gdkernels.runtime.spec import MAX_BLOCK_ROWS, SAMPLE_BLOCK_ROWS, KernelSpec, ceil_divide
from gdkernels.runtime.threads import choose_thread_count
from gdkernels.simd import Pointer, Value

SCORE_WORK = 60  # multiply-adds equivalent to the loss and overhead of one score
# Per-thread minimums that justify the synchronization. Work is in multiply-adds.
MIN_ROW_SPLIT_WORK, MIN_ROWS_PER_THREAD = 100_000, 64  # threads partition the rows and sum gradients
MIN_FEATURE_SPLIT_WORK, MIN_FEATURES_PER_THREAD = 30_000, 64  # threads partition the features and sum scores
MAX_FLOAT32_MEAN_TERMS = 2**16  # the terms of SAGA's running mean mostly cancel
MIN_TRANSPOSED_OUTPUTS, ALWAYS_TRANSPOSED_OUTPUTS = 4, 28

# The cost model, in nanoseconds on a core with 32-byte vectors. `tests/speed/estimates.py` checks it.
NOMINAL_VECTOR_BYTES = 32
ROW_NS, LOAD_NS, PRODUCT_NS, EXP_NS = 2.2, 0.54, 0.165, 0.6  # per row, vector, vector and output, and class
SPARSE_ROW_NS, SPARSE_ENTRY_NS = 8, 0.9  # per row; per entry and vector of outputs
SHUFFLE_NS, UNCACHED_ROW_NS, UNCACHED_LOAD_NS = 2.3, 1.2, 0.6  # per shuffled row; extra for cache misses
STORED_RESIDUAL_NS, SNAPSHOT_WEIGHT_NS = 1.2, 1.6
UPDATE_NS, DEPENDENCY_NS = 9.3, 9.1  # a per-sample update also waits for the previous one's probabilities
RULE_NS, RULE_VECTOR_NS = 8.5, 0.68  # per update; per vector of the weights or of one state
NONLINEAR_RULE_NS, NONLINEAR_VECTOR_NS = 30, 1.44  # extra for a nonlinear rule
DEFERRED_UPDATE_NS, CATCH_UP_ENTRY_NS, LAZY_SAGA_ENTRY_NS = 40, 5.5, 1


class LinearBackend(ModelBackend):
    create_layout = staticmethod(create_layout)

    def select_training_kernel(
        self, problem: Problem, method: Method, spec: KernelSpec, max_threads: int
    ) -> tuple[KernelSpec, int]:
        batch_size, storage = method.partition_rows(problem.row_count).max_size, method.rule.residual_storage
        is_sparse_batch = spec.sparse and batch_size * problem.values_per_row < 2 * problem.feature_count
        is_small_batch = batch_size <= (MAX_BLOCK_ROWS if spec.grid and spec.sparse else 1)
        benefits_from_lazy_l2 = is_small_batch or (is_sparse_batch and batch_size <= MAX_FLOAT32_TERMS)
        spec = replace(spec, lazy_l2=method.supports_lazy_sgd(problem.l2) and benefits_from_lazy_l2)
        if problem.is_sparse and not spec.lazy_l2 and not spec.grid and spec.rule.is_linear:
            deferred = replace(spec, deferred=True, precision="float64")
            reduces_variance = storage is not ResidualStorage.NEVER
            if reduces_variance and not method.average and method.supports_lazy_l2_scaling(problem.l2):
                deferred = replace(deferred, lazy_saga=True, per_sample=batch_size == 1)
            deferred_seconds = self.estimate_update_seconds(problem, method, deferred)
            if deferred_seconds < self.estimate_update_seconds(problem, method, spec):
                return deferred, 1
        if problem.precision == "float32":
            term_count = problem.row_count if storage is ResidualStorage.PER_EPOCH else batch_size
            if not problem.is_sparse:
                term_count //= spec.compute_block_rows(problem.row_bytes)
            is_long_epoch = problem.row_count // batch_size > MAX_FLOAT32_MEAN_TERMS
            float64_mean = storage is ResidualStorage.PER_UPDATE and is_long_epoch
            spec = replace(spec, float64_gradient=term_count > MAX_FLOAT32_TERMS, float64_mean=float64_mean)

        row_work = 2 * self.estimate_row_work(problem)
        max_threads = choose_thread_count(max_threads, problem.row_count * row_work)
        work_limit = int(batch_size * row_work // MIN_ROW_SPLIT_WORK)
        row_threads = max(1, min(max_threads, work_limit, batch_size // MIN_ROWS_PER_THREAD))
        # Two threads that sampled the same row would race to store its residual.
        if spec.lazy_l2 or (storage is ResidualStorage.PER_UPDATE and method.replacement):
            row_threads = 1
        if problem.is_sparse:
            return replace(spec, per_sample=batch_size == 1), row_threads

        # The optimizer step costs as much as about 3 rows, and the partitions divide that work too.
        block_rows = min(batch_size, spec.compute_block_rows(problem.row_bytes // 2)) + 3
        block_work = (SAMPLE_BLOCK_ROWS if spec.lazy_l2 else block_rows) * row_work
        feature_limit = min(problem.feature_count // MIN_FEATURES_PER_THREAD, MAX_PARTITIONS)
        partition_count = min(max_threads, int(block_work // MIN_FEATURE_SPLIT_WORK), feature_limit)
        has_fewer_scores_than_weights = batch_size < problem.feature_count  # breaks a tie
        split_features = partition_count > 1 and partition_count + has_fewer_scores_than_weights > row_threads
        if split_features:
            spec = replace(spec, split_features=True, sequential=False)
        elif batch_size > spec.lanes:
            spec = self.select_evaluation_kernel(problem, spec)
        row_bytes = problem.row_bytes // partition_count if split_features else problem.row_bytes
        if split_features or row_threads == 1:
            is_one_block = batch_size <= spec.compute_block_rows(row_bytes)
            spec = replace(spec, per_sample=batch_size == 1, fused_update=is_one_block)
        return spec, partition_count if split_features else row_threads

    def select_evaluation_kernel(self, problem: Problem, spec: KernelSpec) -> KernelSpec:
        # Transposing costs about as much per vector of a row as a horizontal sum does per output.
        vector_count = ceil_divide(problem.feature_count, spec.lanes)
        min_outputs = min(max(vector_count, MIN_TRANSPOSED_OUTPUTS), ALWAYS_TRANSPOSED_OUTPUTS)
        tile_fits_cache = problem.row_bytes * 2 * spec.lanes <= L2_CACHE_BYTES
        transposed = not problem.is_sparse and problem.output_count >= min_outputs and tile_fits_cache
        return replace(spec, transposed=transposed)

    def score_blocks(self, batch: BatchSlice, parameters: Pointer, with_gradient: bool) -> Iterator[RowBlock]:
        if batch.spec.sparse:
            return (SparseRow(batch, position, parameters) for position in batch.iterate_positions())
        block_type, step = (DenseRow, 1) if batch.spec.per_sample else (DenseBlock, batch.data.block_rows)
        return (block_type(batch, row, parameters, with_gradient) for row in batch.iterate_positions(step))

    def emit_updates(self, context: KernelContext, updates: UpdateRange) -> None:
        if context.spec.deferred:
            create_records(context).emit_updates(updates)
        elif context.spec.lazy_l2 and context.spec.sparse:
            lazy_sgd.emit_sparse_updates(context, updates)
        elif context.spec.lazy_l2:
            lazy_sgd.emit_dense_updates(context, updates)
        else:
            super().emit_updates(context, updates)

    def emit_snapshot(self, context: KernelContext, update: Value, snapshot: Pointer) -> None:
        if context.spec.deferred:
            create_records(context).emit_snapshot(update, snapshot)
        else:
            super().emit_snapshot(context, update, snapshot)

    def estimate_row_work(self, problem: Problem) -> float:
        # Loading a dense row costs as much as 4 outputs.
        value_work = max(problem.output_count, 8) * 4 if problem.is_sparse else max(problem.output_count, 4)
        return problem.values_per_row * value_work + SCORE_WORK * problem.output_count

    def estimate_update_seconds(self, problem: Problem, method: Method, spec: KernelSpec) -> float:
        batch_size: float = problem.row_count / method.partition_rows(problem.row_count).per_epoch
        row_ns = _estimate_row_ns(problem, product_count=2)
        if spec.rule.residual_storage is not ResidualStorage.NEVER:
            row_ns += STORED_RESIDUAL_NS * problem.output_count
        if spec.rule.residual_storage is ResidualStorage.PER_EPOCH:
            row_ns *= 2
        if method.shuffles_rows(problem.row_count):
            row_ns += SHUFFLE_NS
            if problem.values.nbytes > L2_CACHE_BYTES and not problem.is_sparse:
                row_ns += UNCACHED_ROW_NS + UNCACHED_LOAD_NS * _count_vectors(problem, problem.feature_count)
        if batch_size == 1 and problem.loss.is_classification:
            output_vectors = 0 if problem.output_count == 1 else _count_vectors(problem, problem.output_count)
            row_ns += DEPENDENCY_NS * (1 + output_vectors)
        return 1e-9 * (UPDATE_NS + batch_size * row_ns + _estimate_rule_ns(problem, spec, batch_size))

    def estimate_evaluation_seconds(self, problem: Problem) -> float:
        row_ns = _estimate_row_ns(problem, product_count=1)
        return 1e-9 * (problem.row_count * row_ns + SNAPSHOT_WEIGHT_NS * problem.model.size)


def _count_vectors(problem: Problem, value_count: int) -> int:
    return int(ceil_divide(value_count * problem.values.itemsize, NOMINAL_VECTOR_BYTES))


def _estimate_row_ns(problem: Problem, product_count: int) -> float:
    """Return the nanoseconds per row. `product_count` is 1 for scores, and 2 for a gradient."""
    if problem.is_sparse:
        output_vectors = _count_vectors(problem, problem.output_count)
        return SPARSE_ROW_NS + product_count * SPARSE_ENTRY_NS * problem.values_per_row * output_vectors
    exp_count = problem.output_count * problem.values.itemsize / 4 if problem.loss.is_classification else 0
    vector_ns = LOAD_NS + product_count * PRODUCT_NS * problem.output_count
    return ROW_NS + vector_ns * _count_vectors(problem, problem.feature_count) + EXP_NS * exp_count


def _estimate_rule_ns(problem: Problem, spec: KernelSpec, batch_size: float) -> float:
    """Return the nanoseconds of one optimizer step."""
    if spec.lazy_l2:
        return 0
    if spec.deferred:
        entry_ns = LAZY_SAGA_ENTRY_NS if spec.lazy_saga else CATCH_UP_ENTRY_NS
        output_vectors = math.ceil(problem.output_count / 4)
        return DEFERRED_UPDATE_NS + entry_ns * batch_size * problem.values_per_row * output_vectors
    if problem.is_sparse and problem.output_count > 1:
        vector_count = problem.feature_count * _count_vectors(problem, problem.output_count)
    else:
        vector_count = _count_vectors(problem, problem.feature_count) * problem.output_count
    cache_factor = 1 if vector_count * NOMINAL_VECTOR_BYTES < L2_CACHE_BYTES else 1.6
    nonlinear_ns = 0 if spec.rule.is_linear else NONLINEAR_RULE_NS + NONLINEAR_VECTOR_NS * vector_count
    return RULE_NS + RULE_VECTOR_NS * spec.values_per_weight * cache_factor * vector_count + nonlinear_ns


LINEAR_BACKEND = LinearBackend()
