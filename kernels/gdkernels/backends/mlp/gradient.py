"""A network's weight gradients, and in-place SGD updates that skip zero inputs.

The SGD updates scale lazily: the matrices are `scale · parameters`, so the penalty decays one float64.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from gdkernels.backends.mlp.gemm import (
    MaskedMatrix,
    Nonzeros,
    estimate_product_costs,
    specialize_width,
)
from gdkernels.backends.mlp.layout import PER_SAMPLE_BLOCK_ROWS, Layer, Units
from gdkernels.backends.mlp.propagation import (
    ActivationBuffers,
    backpropagate_residuals,
    finish_forward_pass,
    iterate_chunks,
    multiply_first_layer,
)
from gdkernels.codegen.context import KernelContext, UpdateRange
from gdkernels.microkernels.blocks import BatchSlice, GradientSink, LabeledScores, RowBlock
from gdkernels.microkernels.gemm import create_accumulators
from gdkernels.simd import (
    Matrix,
    Number,
    Pointer,
    Register,
    Value,
    constant,
    create_low_mask,
    loop,
    minimum,
    sum_lanes,
    transpose_vectors,
    when,
    zeros,
)

TRANSPOSE_COST = 6  # per vector, in vector multiply-adds

Destination: TypeAlias = Pointer | GradientSink  # a buffer to add to, or a sink that gets each vector once


class MlpBlock(RowBlock):
    def __init__(self, batch: BatchSlice, position: Value, parameters: Pointer) -> None:
        self.batch, self._buffers, self._parameters = batch, ActivationBuffers(batch, position), parameters
        multiply_first_layer(self._buffers, parameters)
        finish_forward_pass(self._buffers, parameters, 1)

    def iterate_scores(self) -> Iterator[LabeledScores]:
        return self._buffers.iterate_scores()

    def add_gradient(self, gradient: Pointer, sink: GradientSink | None = None) -> None:
        is_in_place = sink is None and gradient.element == self.batch.spec.float_type
        backpropagate_residuals(self._buffers, self._parameters)
        _add_weight_gradients(self._buffers, gradient if is_in_place else sink or gradient.accumulate)
        _add_bias_gradients(self._buffers, gradient, 1)


def _add_bias_gradients(buffers: ActivationBuffers, destination: Pointer, factor: Number) -> None:
    data, lanes, gradient = buffers.batch.data, buffers.spec.lanes, buffers.scratch.bias_gradient
    for offset in loop(0, data.parameter_count - data.intercept_offset, lanes):
        destination.accumulate(data.intercept_offset + offset, gradient.load(offset, lanes) * factor)


def _add_weight_gradients(buffers: ActivationBuffers, destination: Destination, start_layer: int = 0) -> None:
    """Add the gradients of the weight matrices from `start_layer` on to `destination`."""
    sink = destination.accumulate if isinstance(destination, Pointer) else destination
    if buffers.spec.sparse and start_layer == 0:
        _scatter_rows(buffers, buffers.get_layer(0), buffers.iterate_csr_entries, sink)
        start_layer = 1
    for index in loop(start_layer, buffers.scratch.layer_count):
        layer = buffers.get_layer(index)
        with when(buffers.row_count == 1):
            if isinstance(destination, Pointer):
                _scatter_rows(buffers, layer, partial(buffers.iterate_nonzeros, layer.inputs), sink)
            else:
                _emit_dense_outer_product(buffers, layer, sink)
        with when(buffers.row_count > 1):
            _add_layer_gradient(buffers, layer, destination)


def _add_layer_gradient(buffers: ActivationBuffers, layer: Layer, destination: Destination) -> None:
    """Add one matrix's gradient, skipping either zero inputs or zero residuals, whichever costs less."""
    if not isinstance(destination, Pointer):
        _add_gradient_by_inputs(buffers, layer, destination)
        return
    inputs, outputs = layer.inputs, layer.outputs
    transpose_cost = inputs.padded_width * outputs.padded_width // buffers.spec.lanes * TRANSPOSE_COST
    saving = _estimate_cost(buffers, inputs, outputs) - _estimate_cost(buffers, outputs, inputs)
    with when(saving > transpose_cost):
        _add_gradient_by_residuals(buffers, layer, destination)
    with when(saving <= transpose_cost):
        _add_gradient_by_inputs(buffers, layer, destination)


def _estimate_cost(buffers: ActivationBuffers, rows: Units, columns: Units) -> Value:
    """Return the vector multiply-adds of a (`rows`, `columns`) gradient that skips the zeros of `rows`."""
    nonzero_count = Register(constant(0))
    for start, count in iterate_chunks(rows.width):
        activations = buffers.slice_columns(buffers.get_activations(rows), rows, start, count)
        nonzero_count.add(activations.count_nonzeros())
    vector_count = columns.padded_width // buffers.spec.lanes
    return minimum(*estimate_product_costs(rows.width, buffers.row_count, nonzero_count.get(), vector_count))


def _add_gradient_by_inputs(buffers: ActivationBuffers, layer: Layer, destination: Destination) -> None:
    """Add inputsᵀ residuals, skipping zero inputs. A sink receives each tile while it is cached."""
    spec, tile = buffers.spec, buffers.scratch.gradient_tile
    for start, count in iterate_chunks(layer.inputs.width):
        inputs = buffers.slice_transposed(buffers.get_activations(layer.inputs), layer.inputs, start, count)
        for column, width in buffers.iterate_panels(layer.outputs):
            tile_offset = layer.get_offset(column, width, start)
            residuals = buffers.get_residuals(layer.outputs, column)
            if isinstance(destination, Pointer):
                buffers.add_product(Matrix(destination + tile_offset, width), inputs, residuals, width)
            else:
                buffers.add_product(Matrix(tile, width), inputs, residuals, width)
                for offset in loop(0, count * width, spec.lanes):
                    destination(tile_offset + offset, tile.load(offset, spec.lanes))
                    tile[offset] = zeros(spec.float_type, spec.lanes)


def _add_gradient_by_residuals(buffers: ActivationBuffers, layer: Layer, destination: Pointer) -> None:
    """Compute residualsᵀ inputs by tiles, skipping zero residuals, and add the transpose of each tile."""
    spec, lanes, outputs = buffers.spec, buffers.spec.lanes, layer.outputs
    for start, count in iterate_chunks(outputs.width):
        residuals = buffers.slice_transposed(buffers.get_residuals(outputs), outputs, start, count)
        for start_input, width in buffers.iterate_panels(layer.inputs):
            tile = Matrix(buffers.scratch.gradient_tile, width)
            buffers.add_product(tile, residuals, buffers.get_activations(layer.inputs, start_input), width)
            for column in loop(0, width, lanes):
                for output in loop(0, count, lanes):
                    vectors = [tile.get_row(output + i).load(column, lanes) for i in range(lanes)]
                    gradient = layer.get_submatrix(spec, destination, start + output, start_input + column)
                    for i, vector in enumerate(transpose_vectors(vectors)):
                        gradient.get_row(i).accumulate(0, vector)
                        tile.get_row(output + i)[column] = zeros(spec.float_type, lanes)


def _scatter_rows(
    buffers: ActivationBuffers, layer: Layer, iterate_inputs: Callable[[Value], Nonzeros], sink: GradientSink
) -> None:
    """Pass value · residuals to `sink`, for each row and each of its nonzero inputs."""
    lanes, outputs = buffers.spec.lanes, layer.outputs
    for column, width in buffers.iterate_panels(outputs):
        for vector_count in specialize_width(buffers.spec, width):
            for slot in loop(0, buffers.row_count):
                residuals = buffers.get_residuals(outputs, column).load_vectors(slot, vector_count, lanes)
                for unit, value in iterate_inputs(slot):
                    offset = layer.get_offset(column, vector_count * lanes, unit)
                    for v, residual in enumerate(residuals):
                        sink(offset + v * lanes, residual * value)


def _emit_dense_outer_product(buffers: ActivationBuffers, layer: Layer, sink: GradientSink) -> None:
    """Pass one row's gradient to `sink`, including its zeros, because a rule updates every weight."""
    lanes, inputs = buffers.spec.lanes, buffers.get_activations(layer.inputs).start
    for column, width in buffers.iterate_panels(layer.outputs):
        residuals = buffers.get_residuals(layer.outputs, column).start
        for unit in loop(0, layer.inputs.width):
            row_offset, value = layer.get_offset(column, width, unit), inputs[unit]
            for offset in loop(0, width, lanes):
                sink(row_offset + offset, residuals.load(offset, lanes) * value)


class _SgdStep:
    """One in-place SGD update. Construction applies its L2 decay to `scale`."""

    def __init__(self, context: KernelContext, update: Value, scale: Register) -> None:
        self._context, self._old_scale, step_size = context, scale.get(), context.compute_step_size(update)
        self._new_scale = self._old_scale * (1 - step_size * context.params.l2)
        self._factor = -step_size * context.params.row_weight / self._new_scale
        scale.set(self._new_scale)

    def add_update(self, buffers: ActivationBuffers, destination: Pointer, start_layer: int = 0) -> None:
        """Add the rows' parameter update to `destination`. `buffers` holds the first layer's products."""
        parameters, spec = self._context.state.parameters, buffers.spec
        finish_forward_pass(buffers, parameters, self._old_scale.astype(spec.float_type))
        for scores, labels, _ in buffers.iterate_scores():
            labels.differentiate_loss(spec.loss, scores)
        backpropagate_residuals(buffers, parameters, self._old_scale, self._factor)
        _add_weight_gradients(buffers, destination, start_layer)
        _add_bias_gradients(buffers, destination, self._new_scale * self._context.params.intercept)


def emit_batch_sgd_updates(context: KernelContext, updates: UpdateRange) -> None:
    """Emit mini-batch updates. A batch of several blocks, always sparse, buffers its update until its end."""
    parameters, is_one_block = context.state.parameters, context.spec.fused_update
    for update, start, stop in context.iterate_batches(updates):
        batch = context.slice_rows(start, stop)
        with context.open_lazy_scale() as scale:
            sgd_step = _SgdStep(context, update, scale)
            for position in batch.iterate_positions(context.data.block_rows):
                buffers = ActivationBuffers(batch, position)
                multiply_first_layer(buffers, parameters)
                sgd_step.add_update(buffers, parameters if is_one_block else buffers.scratch.pending_update)
            if not is_one_block:
                _flush_pending_update(batch, parameters)


def _flush_pending_update(batch: BatchSlice, parameters: Pointer) -> None:
    """Add the pending update to `parameters` and zero it, skipping features absent from `batch`."""
    buffers, spec = ActivationBuffers(batch, batch.start), batch.spec

    def flush_range(start: Value, stop: Value) -> None:
        for offset in loop(start, stop, spec.lanes):
            parameters.accumulate(offset, buffers.scratch.pending_update.load(offset, spec.lanes))
            buffers.scratch.pending_update[offset] = zeros(spec.float_type, spec.lanes)

    layer = buffers.get_layer(0)
    for column, width in buffers.iterate_panels(layer.outputs):
        for slot in loop(0, batch.stop - batch.start):
            for row, _ in buffers.iterate_csr_entries(slot):
                flush_range(layer.get_offset(column, width, row), layer.get_offset(column, width, row + 1))
    flush_range(buffers.get_layer(1).weight_offset, batch.data.parameter_count)


def emit_per_sample_sgd_updates(context: KernelContext, updates: UpdateRange) -> None:
    """Emit sequential per-sample updates on dense rows, which access the first matrix once per block.

    Row i's update adds residualsᵢ · xᵢ to that matrix, and so residualsᵢ · (xᵢ · xⱼ) to row j's products.
    """
    parameters = context.state.parameters
    batch = context.slice_rows(updates.batch_index, updates.batch_index + updates.length)
    for position in batch.iterate_positions(PER_SAMPLE_BLOCK_ROWS):
        with context.open_lazy_scale() as scale:
            buffers = ActivationBuffers(batch, position)
            multiply_first_layer(buffers, parameters)
            _compute_gram_matrix(buffers)
            for slot in loop(0, buffers.row_count):
                with when(slot > 0):
                    _correct_products(buffers, slot)
                sgd_step = _SgdStep(context, updates.start + (position - batch.start) + slot, scale)
                sgd_step.add_update(buffers.select_row(slot), parameters, start_layer=1)
            _add_layer_gradient(buffers, buffers.get_layer(0), parameters)


def _compute_gram_matrix(buffers: ActivationBuffers) -> None:
    """Write xⱼ · xᵢ to `scratch.gram_matrix[j, i]`, for all i < j."""
    lanes, features, gram = buffers.spec.lanes, buffers.get_layer(0).inputs, buffers.scratch.gram_matrix
    rows = buffers.get_activations(features)
    for j in loop(1, buffers.row_count):
        for i in loop(0, j, lanes):
            totals = create_accumulators(buffers.spec, lanes)
            for column in loop(0, features.padded_width, lanes):
                values = rows.get_row(j).load(column, lanes)
                for lane, total in enumerate(totals):
                    total.add(rows.get_row(i + lane).load(column, lanes) * values)
            gram[j * PER_SAMPLE_BLOCK_ROWS + i] = sum_lanes([total.get() for total in totals])
    buffers.batch.sum_partitions(gram, buffers.row_count * PER_SAMPLE_BLOCK_ROWS)


def _correct_products(buffers: ActivationBuffers, slot: Value) -> None:
    """Add the effect of the block's earlier updates to the first-layer products of the row at `slot`."""
    scratch, units, one = buffers.scratch, buffers.get_layer(0).outputs, constant(1)
    scratch.transposed_masks[0] = create_low_mask(slot)
    gram_start = scratch.gram_matrix + slot * PER_SAMPLE_BLOCK_ROWS
    gram_row = MaskedMatrix(gram_start, one, one, slot, one, scratch.transposed_masks)
    for column, width in buffers.iterate_panels(units):
        products = buffers.select_row(slot).get_activations(units, column)
        buffers.add_product(products, gram_row, buffers.get_residuals(units, column), width)
