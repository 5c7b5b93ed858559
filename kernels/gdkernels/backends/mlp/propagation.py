"""The forward pass and backpropagation for one block of rows."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import reduce
from operator import mul
from typing import cast

from gdkernels.backends.mlp.gemm import (
    MASK_BITS,
    PREFETCHES_PER_ROW,
    MaskedMatrix,
    Nonzeros,
    add_product,
    multiply_sparse_row,
    specialize_width,
)
from gdkernels.backends.mlp.layout import BLOCK_ROWS, Layer, MlpScratch, Units, get_panel_width
from gdkernels.microkernels.blocks import BatchSlice, LabeledScores, VectorScores, fill_zeros
from gdkernels.simd import (
    INT32,
    Index,
    Matrix,
    Number,
    Pointer,
    Register,
    Value,
    add,
    compute_nonzero_mask,
    constant,
    create_lane_indices,
    create_low_mask,
    loop,
    maximum,
    minimum,
    sum_lanes,
    transpose_bits,
    transpose_vectors,
    when,
    where,
    zeros,
)

MAX_DOT_PRODUCT_ROWS = 6  # too few rows to amortize transposing a weight matrix


def iterate_chunks(total: Value, size: int = MASK_BITS) -> Iterator[tuple[Value, Value]]:
    """Yield the start and length of each chunk of `range(total)`, in a run-time loop."""
    for start in loop(0, total, size):
        yield start, minimum(total - start, size)


class ActivationBuffers:
    """The activations and residuals of the block at `position`. A slot is a row's index within the block."""

    def __init__(self, batch: BatchSlice, position: Value) -> None:
        self.batch, self.position, self.spec = batch, position, batch.spec
        self.scratch = cast(MlpScratch, batch.scratch)
        self.row_count = minimum(batch.data.block_rows, batch.stop - position)
        self.score_stride = 1 if batch.spec.per_sample else BLOCK_ROWS  # between outputs
        self._start_slot = constant(0)
        batch.list_prefetch_addresses(position + batch.data.prefetch_distance, self.row_count)
        self._address_count = self.row_count * batch.data.cache_lines_per_row
        self._prefetched_count = Register(constant(0))

    def select_row(self, slot: Value) -> "ActivationBuffers":
        """Return a view of the single row at `slot`."""
        view = copy(self)
        view.position, view._start_slot, view.row_count = self.position + slot, slot, constant(1)
        return view

    def get_row(self, slot: Value) -> Value:
        return self.batch.get_row(self.position + slot)

    def get_layer(self, index: Index) -> Layer:
        return Layer.from_table(self.batch.data.shape_table, index)

    def get_last_layer(self) -> Layer:
        return self.get_layer(self.scratch.layer_count - 1)

    def iterate_panels(self, units: Units) -> Iterator[tuple[Value, Value]]:
        """Yield the first column and the width of each panel."""
        return iterate_chunks(units.padded_width, get_panel_width(self.spec))

    def get_activations(self, units: Units, column: Index = 0) -> Matrix:
        return self._get_matrix(self.scratch.activations, units, column)

    def get_residuals(self, units: Units, column: Index = 0) -> Matrix:
        return self._get_matrix(self.scratch.residuals, units, column)

    def _get_matrix(self, buffer: Pointer, units: Units, column: Index) -> Matrix:
        return Matrix(buffer + (units.offset + self._start_slot * units.stride + column), units.stride)

    def _get_masks(self, units: Units, column: Value) -> Pointer:
        offset = units.mask_offset + column // MASK_BITS * BLOCK_ROWS + self._start_slot
        return cast(Pointer, self.scratch.nonzero_masks + offset)

    def clear_matrix(self, matrix: Matrix) -> None:
        fill_zeros(self.spec, matrix.start, 0, self.row_count * matrix.stride)

    def store_activations(
        self, units: Units, slot: Value, load: Callable[[Value, int, Value | None], Value]
    ) -> None:
        """Store a row's activations and nonzero masks. `load(column, width, mask)` returns each vector."""
        row, lanes = self.get_activations(units).get_row(slot), self.spec.lanes
        tail_start = units.width // MASK_BITS * MASK_BITS
        for column in loop(0, tail_start, MASK_BITS):
            row[column] = vector = load(column, MASK_BITS, None)
            self._get_masks(units, column)[slot] = compute_nonzero_mask(vector)
        with when(tail_start < units.width):
            bits = Register(constant(0))
            for column in loop(tail_start, units.width, lanes):
                mask = create_lane_indices(INT32, lanes) < units.width - column
                row[column] = vector = load(column, lanes, mask)
                bits.add(compute_nonzero_mask(vector) << (column - tail_start))
            self._get_masks(units, tail_start)[slot] = bits.get()

    def iterate_csr_entries(self, slot: Value) -> Nonzeros:
        data, row = self.batch.data, self.get_row(slot)
        for entry in loop(data.row_pointers[row], data.row_pointers[row + 1]):
            yield data.column_indices[entry], data.values[entry]

    def iterate_nonzeros(self, units: Units, slot: Value) -> Nonzeros:
        for start, count in iterate_chunks(units.width):
            activations = self.slice_columns(self.get_activations(units), units, start, count)
            for index, value in activations.iterate_nonzeros(slot):
                yield start + index, value

    def slice_columns(self, matrix: Matrix, units: Units, start: Value, count: Value) -> MaskedMatrix:
        """Return `matrix[:, start : start + count]`, for the activations or residuals of `units`."""
        masks = self._get_masks(units, start)
        return MaskedMatrix(matrix.start + start, self.row_count, matrix.stride, count, constant(1), masks)

    def slice_transposed(self, matrix: Matrix, units: Units, start: Value, count: Value) -> MaskedMatrix:
        """Return the transpose of `slice_columns`, with one row per unit."""
        masks = self.scratch.transposed_masks
        transpose_bits(self._get_masks(units, start), masks, count, create_low_mask(self.row_count))
        return MaskedMatrix(matrix.start + start, count, constant(1), self.row_count, matrix.stride, masks)

    def add_product(self, c: Matrix, a: MaskedMatrix, b: Matrix, width: Value) -> None:
        """Emit c += a b, and prefetch part of the next block: the hardware cannot predict shuffled rows."""
        prefetched = self._prefetched_count
        add_product(self.spec, c, a, b, width, self.scratch.prefetch_addresses + prefetched.get())
        prefetched.set(minimum(prefetched.get() + a.row_count * PREFETCHES_PER_ROW, self._address_count))

    def iterate_scores(self) -> Iterator[LabeledScores]:
        spec, scratch = self.spec, self.scratch
        if spec.per_sample:
            scores = VectorScores(spec, scratch.scores)
            yield LabeledScores(scores, self.batch.load_packed_labels(0), scores.create_first_lane_mask())
            return
        for slot in loop(0, self.row_count, spec.lanes):
            scores = VectorScores(spec, scratch.scores + slot, self.score_stride)
            row_mask = create_lane_indices(spec.float_type, spec.lanes) < self.row_count - slot
            yield LabeledScores(scores, self.batch.load_packed_labels(slot, spec.lanes), row_mask)


def multiply_first_layer(buffers: ActivationBuffers, parameters: Pointer) -> None:
    """Emit the product of the block's rows with the first weight matrix."""
    spec, data, layer = buffers.spec, buffers.batch.data, buffers.get_layer(0)
    dtype = spec.float_type
    if spec.sparse:
        for column, width in buffers.iterate_panels(layer.outputs):
            panel = layer.get_panel(parameters, column, width)
            products = buffers.get_activations(layer.outputs, column)
            for vector_count in specialize_width(spec, width):
                for slot in loop(0, buffers.row_count):
                    entries = buffers.iterate_csr_entries(slot)
                    for v, vector in enumerate(multiply_sparse_row(spec, entries, panel, vector_count)):
                        products.get_row(slot)[v * spec.lanes] = vector
    else:
        # A packed row has the kernel's precision and nonzero masks, so the first layer is like any other.
        for slot in loop(0, buffers.row_count):
            row = data.values + buffers.get_row(slot) * data.row_stride
            buffers.store_activations(layer.inputs, slot, lambda *args: row.load(*args).astype(dtype))
        _multiply_layer(buffers, layer, parameters)
    products = buffers.get_activations(layer.outputs)
    buffers.batch.sum_partitions(products.start, buffers.row_count * products.stride)


def finish_forward_pass(buffers: ActivationBuffers, parameters: Pointer, scale: Number) -> None:
    """Compute the scores from the first layer's products. Every weight matrix is multiplied by `scale`."""
    data, scratch = buffers.batch.data, buffers.scratch
    biases, last_layer = parameters + data.intercept_offset, buffers.get_last_layer()
    for index in loop(1, scratch.layer_count):
        _apply_bias_and_relu(buffers, buffers.get_layer(index - 1), biases, scale)
        _multiply_layer(buffers, buffers.get_layer(index), parameters)
    for slot in loop(0, buffers.row_count):
        buffers.batch.pack_label(slot, buffers.get_row(slot))
        products = buffers.get_activations(last_layer.outputs).get_row(slot)
        for output in loop(0, buffers.spec.output_count):
            score = products[output] * scale + biases[last_layer.bias_offset + output]
            scratch.scores[output * buffers.score_stride + slot] = score


def _multiply_layer(buffers: ActivationBuffers, layer: Layer, parameters: Pointer) -> None:
    buffers.clear_matrix(buffers.get_activations(layer.outputs))
    for column, width in buffers.iterate_panels(layer.outputs):
        products = buffers.get_activations(layer.outputs, column)
        for start, count in iterate_chunks(layer.inputs.width):
            inputs = buffers.slice_columns(buffers.get_activations(layer.inputs), layer.inputs, start, count)
            buffers.add_product(products, inputs, layer.get_panel(parameters, column, width, start), width)


def _apply_bias_and_relu(buffers: ActivationBuffers, layer: Layer, biases: Pointer, scale: Number) -> None:
    """Replace a layer's products with its activations. The padding stays zero even after divergence."""
    for slot in loop(0, buffers.row_count):
        products = buffers.get_activations(layer.outputs).get_row(slot)

        def compute_activations(column: Value, width: int, mask: Value | None) -> Value:
            sums = products.load(column, width) * scale + biases.load(layer.bias_offset + column, width)
            return maximum(sums if mask is None else where(mask, sums, 0), 0)

        buffers.store_activations(layer.outputs, slot, compute_activations)


def backpropagate_residuals(
    buffers: ActivationBuffers, parameters: Pointer, scale: Number = 1, factor: Number = 1
) -> None:
    """Compute each layer's residuals and bias gradient, times `factor`. `scale` is as in the forward pass."""
    scratch, score_units = buffers.scratch, buffers.get_last_layer().outputs
    for slot in loop(0, buffers.row_count):
        for output in loop(0, buffers.spec.output_count):
            residual = scratch.scores[output * buffers.score_stride + slot]
            buffers.get_residuals(score_units).get_row(slot)[output] = residual
    _finalize_residuals(buffers, buffers.get_last_layer(), factor, has_relu=False)
    for depth in loop(1, scratch.layer_count):
        layer = buffers.get_layer(scratch.layer_count - depth)
        buffers.clear_matrix(buffers.get_residuals(layer.inputs))
        with when(buffers.row_count <= MAX_DOT_PRODUCT_ROWS):
            _backpropagate_by_dot_products(buffers, layer, parameters)
        with when(buffers.row_count > MAX_DOT_PRODUCT_ROWS):
            _backpropagate_by_gemm(buffers, layer, parameters)
        _finalize_residuals(buffers, buffers.get_layer(scratch.layer_count - depth - 1), scale, has_relu=True)


def _finalize_residuals(buffers: ActivationBuffers, layer: Layer, factor: Number, has_relu: bool) -> None:
    """Multiply a layer's residuals by `factor` and ReLU's derivative, and sum them into its bias gradient."""
    spec, outputs = buffers.spec, layer.outputs
    for column in loop(0, outputs.padded_width, spec.lanes):
        total = Register(zeros(spec.float_type, spec.lanes))
        for slot in loop(0, buffers.row_count):
            residuals = buffers.get_residuals(outputs).get_row(slot)
            residual = residuals.load(column, spec.lanes) * factor
            if has_relu:
                activation = buffers.get_activations(outputs).get_row(slot).load(column, spec.lanes)
                residual = residual * (activation > 0)  # `where` would compile to a slow masked store
            residuals[column] = residual
            total.add(residual)
        buffers.scratch.bias_gradient[layer.bias_offset + column] = total.get()


def _backpropagate_by_dot_products(buffers: ActivationBuffers, layer: Layer, parameters: Pointer) -> None:
    """Emit one dot product per nonzero input. ReLU's derivative is zero for the other inputs."""
    lanes, outputs = buffers.spec.lanes, layer.outputs
    for column, width in buffers.iterate_panels(outputs):
        weights = layer.get_panel(parameters, column, width)
        for vector_count in specialize_width(buffers.spec, width):
            for slot in loop(0, buffers.row_count):
                residuals = buffers.get_residuals(outputs, column).load_vectors(slot, vector_count, lanes)
                for unit, _ in buffers.iterate_nonzeros(layer.inputs, slot):
                    sums = reduce(add, map(mul, weights.load_vectors(unit, vector_count, lanes), residuals))
                    input_residuals = buffers.get_residuals(layer.inputs).get_row(slot)
                    input_residuals.accumulate(unit, sum_lanes([sums]).get_first_lane())


def _backpropagate_by_gemm(buffers: ActivationBuffers, layer: Layer, parameters: Pointer) -> None:
    """Transpose each tile of the weight matrix on demand, and multiply by it while it is cached."""
    lanes, outputs = buffers.spec.lanes, layer.outputs
    for start_input, width in buffers.iterate_panels(layer.inputs):
        tile = Matrix(buffers.scratch.transposed_tile, width)
        for start, count in iterate_chunks(outputs.width):
            for output in loop(start, start + count, lanes):
                weights = layer.get_submatrix(buffers.spec, parameters, output, start_input)
                for row in loop(0, width, lanes):
                    vectors = [weights.get_row(row + i).load(0, lanes) for i in range(lanes)]
                    for i, vector in enumerate(transpose_vectors(vectors)):
                        tile.get_row(output - start + i)[row] = vector
            residuals = buffers.slice_columns(buffers.get_residuals(outputs), outputs, start, count)
            buffers.add_product(buffers.get_residuals(layer.inputs, start_input), residuals, tile, width)
