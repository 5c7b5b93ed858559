"""Kernel selection and the cost model for multilayer perceptrons."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gdkernels.backends.mlp.gradient import MlpBlock, emit_batch_sgd_updates, emit_per_sample_sgd_updates
from gdkernels.backends.mlp.layout import BLOCK_ROWS, PER_SAMPLE_BLOCK_ROWS, create_layout, plan_layers
from gdkernels.codegen.backend import MAX_FLOAT32_TERMS, MAX_PARTITIONS, ModelBackend
from gdkernels.codegen.context import KernelContext, UpdateRange
from gdkernels.method import Method
from gdkernels.microkernels.blocks import BatchSlice, RowBlock
from gdkernels.optimizers.graph import ResidualStorage
from gdkernels.problem import Problem
from gdkernels.runtime.spec import KernelSpec, round_up
from gdkernels.runtime.threads import choose_thread_count
from gdkernels.simd import Pointer

# Per-thread minimums that justify the synchronization. Work is in multiply-adds.
MIN_ROW_SPLIT_WORK, MIN_ROWS_PER_THREAD = 500_000, 64  # threads partition the rows and sum gradients
MIN_FEATURE_SPLIT_WORK, MIN_FEATURES_PER_THREAD = 200_000, 64  # they partition the features and sum products

# The cost model. Times are for float32 on a nominal core, so estimates are the same on every machine.
NOMINAL_LANES = 8
ACTIVE_FRACTION = 0.7  # half of the ReLU units, plus the cost of skipping the others
UNIT_WORK, SCORE_WORK = 8, 60  # multiply-adds of overhead per unit and per score
MULTIPLY_ADD_SECONDS, LAYER_SECONDS = 2.3e-11, 4e-8
ACCESS_SECONDS = ((500_000, 3e-11), (8_000_000, 1.1e-10), (math.inf, 2.6e-10))  # by bytes: L2, L3, memory
MIN_RULE_SECONDS = 1.1e-10  # per weight, and again per state
PENDING_ACCESS_COUNT = 3  # per weight, when a sparse batch's update is buffered until its end


class MlpBackend(ModelBackend):
    create_layout = staticmethod(create_layout)

    def select_training_kernel(
        self, problem: Problem, method: Method, spec: KernelSpec, max_threads: int
    ) -> tuple[KernelSpec, int]:
        # Few choices are compile-time constants, so that few kernels cover all shapes and batch sizes.
        batch_size = method.partition_rows(problem.row_count).max_size
        row_threads, partition_count = self._count_threads(problem, batch_size, max_threads)
        # On a tie, minimize what the threads exchange: first-layer products or weight gradients.
        tie_prefers_features = partition_count == row_threads > 1 and batch_size < problem.feature_count
        split_features = partition_count > row_threads or tie_prefers_features
        spec = replace(spec, sequential=False, split_features=split_features)
        is_one_block = batch_size <= BLOCK_ROWS
        is_sparse_batch = problem.is_sparse and batch_size * problem.values_per_row < problem.feature_count
        benefits_from_lazy_l2 = is_one_block or (is_sparse_batch and batch_size <= MAX_FLOAT32_TERMS)
        if method.supports_lazy_sgd(problem.l2) and benefits_from_lazy_l2:
            per_sample = batch_size == 1 and not problem.is_sparse
            spec = replace(spec, lazy_l2=True, fused_update=is_one_block, per_sample=per_sample)
            return spec, partition_count if split_features else 1
        term_count = batch_size if problem.is_sparse else batch_size // BLOCK_ROWS
        needs_float64 = problem.precision == "float32" and term_count > MAX_FLOAT32_TERMS
        spec = replace(spec, fused_update=is_one_block and not spec.sparse, float64_gradient=needs_float64)
        return spec, partition_count if split_features else row_threads

    def _count_threads(self, problem: Problem, batch_size: int, max_threads: int) -> tuple[int, int]:
        """Return how many threads could partition a batch's rows, and how many its features."""
        row_work, upper_work = self._estimate_training_work(problem), _estimate_upper_layer_work(problem)
        first_layer_work = self.estimate_row_work(problem) - upper_work
        max_threads = choose_thread_count(max_threads, problem.row_count * row_work)
        work_limit = int(batch_size * row_work // MIN_ROW_SPLIT_WORK)
        row_threads = max(1, min(max_threads, work_limit, batch_size // MIN_ROWS_PER_THREAD))
        if problem.is_sparse or first_layer_work < 2 * upper_work:  # every partition repeats the upper layers
            return row_threads, 1
        block_work = 2 * first_layer_work * max(min(batch_size, BLOCK_ROWS), PER_SAMPLE_BLOCK_ROWS)
        feature_limit = min(problem.feature_count // MIN_FEATURES_PER_THREAD, MAX_PARTITIONS)
        return row_threads, min(max_threads, int(block_work // MIN_FEATURE_SPLIT_WORK), feature_limit)

    def get_unsupported_reason(self, method: Method) -> str | None:
        if method.rule.residual_storage is ResidualStorage.NEVER:
            return None
        return (
            f"{method.rule.name} cannot train a network: it stores one residual per row and output, which "
            "determines the gradient only for a linear model. Use momentum or adam."
        )

    def score_blocks(self, batch: BatchSlice, parameters: Pointer, with_gradient: bool) -> Iterator[RowBlock]:
        for position in batch.iterate_positions(batch.data.block_rows):
            yield MlpBlock(batch, position, parameters)

    def emit_updates(self, context: KernelContext, updates: UpdateRange) -> None:
        if not context.spec.lazy_l2:
            super().emit_updates(context, updates)
        elif context.spec.per_sample:
            emit_per_sample_sgd_updates(context, updates)
        else:
            emit_batch_sgd_updates(context, updates)

    def estimate_memory_bytes(self, problem: Problem, spec: KernelSpec, bytes_per_weight: int) -> int:
        # In narrow layers, the padding and a block's activations can far exceed the weights.
        plan = plan_layers(spec, (problem.feature_count, *problem.model.hidden, problem.output_count))
        activation_and_residual_bytes: int = 2 * plan.layers[0].inputs.offset * problem.values.itemsize
        return (plan.weight_count + plan.bias_count) * bytes_per_weight + activation_and_residual_bytes

    def estimate_row_work(self, problem: Problem) -> float:
        width = problem.model.hidden[0]
        if problem.is_sparse:  # each nonzero also loads its row of the weights
            access_seconds = _get_access_seconds(problem, problem.feature_count * width)
            input_count = problem.values_per_row * (1 + access_seconds / 2 / MULTIPLY_ADD_SECONDS)
        else:
            input_count = problem.feature_count * min(1, 0.1 + problem.density)
        work = (input_count + 1) * round_up(width, NOMINAL_LANES) + UNIT_WORK * problem.values_per_row
        return float(work) + _estimate_upper_layer_work(problem)

    def _estimate_training_work(self, problem: Problem) -> float:
        """Return a row's multiply-adds: forward, gradient, and backward through all layers but the first."""
        return 2 * self.estimate_row_work(problem) + _estimate_upper_layer_work(problem)

    def estimate_update_seconds(self, problem: Problem, method: Method, spec: KernelSpec) -> float:
        model, access_seconds = problem.model, _get_access_seconds(problem, problem.model.size)
        batch_size = problem.row_count / method.partition_rows(problem.row_count).per_epoch
        seconds = batch_size * self._estimate_training_work(problem) * MULTIPLY_ADD_SECONDS
        # A small batch has too little arithmetic per weight to hide loading it.
        upper_weight_count = model.size - problem.feature_count * model.hidden[0]
        seconds += upper_weight_count * _get_access_seconds(problem, upper_weight_count)
        if not spec.lazy_l2:
            seconds += (
                model.size
                * (1 + (spec.rule.state_count if spec.rule.is_elementwise else 0))
                * max(MIN_RULE_SECONDS, access_seconds)
            )
        elif not spec.fused_update:
            pending_count = batch_size * problem.values_per_row * model.hidden[0]
            seconds += pending_count * PENDING_ACCESS_COUNT * access_seconds
        return float(seconds * problem.values.itemsize / 4 + len(model.shapes) * LAYER_SECONDS)

    def estimate_evaluation_seconds(self, problem: Problem) -> float:
        work = problem.row_count * self.estimate_row_work(problem)
        return work * problem.values.itemsize * 7e-12 + problem.model.size * 1e-9


def _get_access_seconds(problem: Problem, array_size: int) -> float:
    """Return the seconds to access one element of an array of `array_size` elements."""
    array_bytes = array_size * problem.values.itemsize
    return next(seconds for max_bytes, seconds in ACCESS_SECONDS if array_bytes < max_bytes)


def _estimate_upper_layer_work(problem: Problem) -> float:
    """Return the multiply-adds of one row's forward pass after the first matrix."""
    work = sum(
        input_count * (ACTIVE_FRACTION * round_up(output_count, NOMINAL_LANES) + UNIT_WORK)
        for output_count, input_count in problem.model.shapes[1:]
    )
    return float(work + SCORE_WORK * problem.output_count)


MLP_BACKEND = MlpBackend()
