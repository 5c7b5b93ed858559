"""In-place SGD with lazy L2 scaling, whose cost is proportional to the batch and not to the model.

The coefficients are `scale · parameters`, so the penalty decays one float64 instead of every weight.
"""

from gdkernels.codegen.context import KernelContext, UpdateRange
from gdkernels.microkernels.blocks import Labels, VectorScores
from gdkernels.microkernels.dense import write_row_major_scores
from gdkernels.microkernels.gemm import GemmBlock
from gdkernels.microkernels.sparse import multiply_row, scatter_row
from gdkernels.runtime.spec import SAMPLE_BLOCK_ROWS
from gdkernels.simd import Pointer, Value, loop, minimum, sum_lanes, when


def _compute_residuals(context: KernelContext, products: Pointer, scale: Value, label: Labels) -> None:
    """Replace a row's `products` with the unscaled parameters by its residuals."""
    scores = VectorScores(context.spec, products)
    intercepts = context.state.parameters + context.data.intercept_offset
    scale = scale.astype(products.element)
    for offset, _ in scores.iterate_vectors():
        products[offset] = products.load(offset, scores.width) * scale + intercepts.load(offset, scores.width)
    label.differentiate_loss(context.spec.loss, scores)


def _apply_step_size(context: KernelContext, residuals: Pointer, step_size: Value, scale: Value) -> None:
    """Update the intercepts, and replace `residuals` by the multiples of the row to add to the parameters."""
    scores, dtype = VectorScores(context.spec, residuals), residuals.element
    intercepts = context.state.parameters + context.data.intercept_offset
    for offset, _ in scores.iterate_vectors():
        residual = residuals.load(offset, scores.width)
        intercepts.accumulate(offset, residual * (-(step_size * context.params.intercept)).astype(dtype))
        residuals[offset] = residual * (-(step_size / scale)).astype(dtype)


def emit_sparse_updates(context: KernelContext, updates: UpdateRange) -> None:
    parameters, stride = context.state.parameters, context.spec.padded_outputs
    for update, start, stop in context.iterate_batches(updates):
        batch, step_size = context.slice_rows(start, stop), context.compute_step_size(update)
        with context.open_lazy_scale() as scale:
            for position in loop(start, stop):
                scores = context.scratch.scores + (position - start) * stride
                multiply_row(batch, position, parameters, scores)
                _compute_residuals(context, scores, scale.get(), batch.load_label(batch.get_row(position)))
            scale.set(scale.get() * (1 - step_size * context.params.l2))
            for position in loop(start, stop):
                factors = context.scratch.scores + (position - start) * stride
                _apply_step_size(context, factors, step_size * context.params.row_weight, scale.get())
                scatter_row(batch, position, factors, parameters.accumulate)


def emit_dense_updates(context: KernelContext, updates: UpdateRange) -> None:
    """Emit per-sample updates in blocks of rows, equivalent to applying them in sequence.

    Row i's update adds factorsᵢ · xᵢ to the weights, and so factorsᵢ · (xᵢ · xⱼ) to a later row's scores.
    With these Gram entries, the mini-batch micro-kernels read and write the weights once per block.
    """
    spec, parameters, scores = context.spec, context.state.parameters, context.scratch.scores
    batch = context.slice_rows(updates.batch_index, updates.batch_index + updates.length)
    stride = spec.padded_outputs + spec.lanes
    gram_start = SAMPLE_BLOCK_ROWS * stride  # the Gram entries follow the rows' scores
    for start in batch.iterate_positions(SAMPLE_BLOCK_ROWS):
        with context.open_lazy_scale() as scale:
            row_count = minimum(batch.stop - start, SAMPLE_BLOCK_ROWS)
            block = GemmBlock(batch, start, SAMPLE_BLOCK_ROWS, with_gradient=True)
            write_row_major_scores(batch, block, parameters, stride)
            gram_offsets = {}
            for index, (pair, sums) in enumerate(block.compute_gram_entries().items(), gram_start):
                scores[index], gram_offsets[pair] = sum_lanes([sums]), index
            batch.sum_partitions(scores, gram_start + len(gram_offsets))
            for j in range(SAMPLE_BLOCK_ROWS):
                with when(row_count > j):
                    row_scores = scores + j * stride
                    step_size = context.compute_step_size(updates.start + (start - batch.start) + j)
                    for offset, _ in VectorScores(spec, row_scores).iterate_vectors():
                        for i in range(j):
                            factors = scores.load(offset + i * stride, spec.output_lanes)
                            row_scores.accumulate(offset, factors * scores[gram_offsets[i, j]])
                    _compute_residuals(context, row_scores, scale.get(), batch.load_packed_labels(j))
                    scale.set(scale.get() * (1 - step_size * context.params.l2))
                    _apply_step_size(context, row_scores, step_size, scale.get())
            for padding_offset in loop(row_count * stride, gram_start):
                scores[padding_offset] = 0
            block.multiply_residuals(1, stride, parameters.__setitem__, addend=parameters)
