"""The memory layout of a network's parameters and scratch buffers, as a table that is read at run time.

A weight matrix is stored transposed and in panels, as (panels, inputs, outputs of a panel). So the weights
of one input are a row of full vectors, which is skipped when that input is zero.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gdkernels.backends.mlp.gemm import MASK_BITS, PANEL_VECTORS, PREFETCHES_PER_ROW
from gdkernels.microkernels.blocks import allocate_prefetch_addresses, count_prefetch_lines
from gdkernels.problem import Problem
from gdkernels.runtime.buffers import PADDING, Array, KernelData, Scalar, WeightLayout, allocate_aligned
from gdkernels.runtime.cpu import CACHE_LINE_BYTES
from gdkernels.runtime.spec import MAX_BLOCK_ROWS, KernelSpec, ceil_divide, round_up
from gdkernels.simd import Index, Matrix, Pointer, Value, minimum

BLOCK_ROWS = MASK_BITS  # a block's rows are the inner dimension of its gradient's product
PER_SAMPLE_BLOCK_ROWS = 16  # per-sample updates that share one pass over the first matrix


class Units(NamedTuple):
    """The layout of a block's features, of one hidden layer's outputs or of the scores."""

    width: Scalar
    padded_width: Scalar  # a multiple of the lanes
    offset: Scalar  # in the activations, and in the residuals
    stride: Scalar  # between rows
    mask_offset: Scalar


class Layer(NamedTuple):
    inputs: Units
    outputs: Units
    weight_offset: Scalar
    bias_offset: Scalar  # relative to the first bias

    def to_table_row(self) -> list[int]:
        return [*self.inputs, *self.outputs, self.weight_offset, self.bias_offset]

    @classmethod
    def from_table(cls, table: Pointer, index: Index) -> "Layer":
        size = len(Units._fields)
        row_size = 2 * size + 2
        entries = [table[index * row_size + field] for field in range(row_size)]
        return cls(Units(*entries[:size]), Units(*entries[size : 2 * size]), *entries[2 * size :])

    def get_offset(self, column: Scalar, width: Scalar, row: Scalar = 0) -> Scalar:
        """Return the parameter offset of `row` in the panel of `width` outputs that starts at `column`."""
        return self.weight_offset + column * self.inputs.padded_width + row * width

    def get_panel(self, parameters: Pointer, column: Value, width: Value, row: Index = 0) -> Matrix:
        return Matrix(parameters + self.get_offset(column, width, row), width)

    def get_submatrix(self, spec: KernelSpec, parameters: Pointer, output: Value, row: Value) -> Matrix:
        """Return the weights from input `row` and from `output`, within the panel that contains `output`."""
        column = output // get_panel_width(spec) * get_panel_width(spec)
        width = minimum(self.outputs.padded_width - column, get_panel_width(spec))
        return self.get_panel(parameters + (output - column), column, width, row)


class LayerPlan(NamedTuple):
    layers: list[Layer]
    weight_count: int  # both counts include padding
    bias_count: int


class MlpScratch(NamedTuple):
    """One thread's scratch buffers."""

    layer_count: Scalar
    activations: Array
    residuals: Array  # the derivatives of the loss with respect to the pre-activations
    nonzero_masks: Array  # per 64 units and row, one bit for each nonzero activation
    transposed_masks: Array  # 64 of those masks, transposed
    gradient_tile: Array  # rows of a panel of the gradient; zero between uses
    transposed_tile: Array  # rows of a panel of a transposed weight matrix
    bias_gradient: Array
    gram_matrix: Array  # of the block's rows
    pending_update: Array  # of a sparse batch of several blocks; zero between uses
    labels: Array
    scores: Array
    prefetch_addresses: Array


def get_panel_width(spec: KernelSpec) -> int:
    return PANEL_VECTORS * spec.lanes


def plan_layers(spec: KernelSpec, widths: Sequence[int]) -> LayerPlan:
    """Return all layers' offsets. `widths` are the feature count, the hidden widths and the output count."""
    alignment = CACHE_LINE_BYTES // np.dtype(spec.precision).itemsize
    units, offset, mask_offset = [], 0, 0
    for width in reversed(widths):  # the features are stored last, because they have no residuals
        stride = padded_width = round_up(width, spec.lanes)
        if stride % (4 * alignment) == 0:
            stride += alignment  # otherwise a column would map to few cache sets
        units.append(Units(width, padded_width, offset, stride, mask_offset))
        offset += BLOCK_ROWS * stride
        mask_offset += BLOCK_ROWS * ceil_divide(width, MASK_BITS)
    layers: list[Layer] = []
    weight_offset = bias_offset = 0
    for inputs, outputs in pairwise(reversed(units)):
        layers.append(Layer(inputs, outputs, weight_offset, bias_offset))
        weight_offset += round_up(inputs.padded_width * outputs.padded_width, alignment)
        bias_offset += round_up(outputs.padded_width, alignment)
    return LayerPlan(layers, weight_offset, bias_offset)


def create_layout(
    problem: Problem, spec: KernelSpec, batch_size: int, partition: int, partition_count: int
) -> WeightLayout:
    """Return the layout of one partition: a range of the features, and a copy of all later parameters."""
    start, stop = (problem.feature_count * index // partition_count for index in (partition, partition + 1))
    plan = plan_layers(spec, (stop - start, *problem.model.hidden, problem.output_count))
    block_rows = PER_SAMPLE_BLOCK_ROWS if spec.per_sample else min(batch_size, BLOCK_ROWS)
    data = KernelData(
        problem.values[start:],
        problem.indices,
        problem.indptr,
        problem.labels,
        problem.row_count,
        feature_count=stop - start,
        row_stride=problem.feature_count,
        weight_stride=0,
        intercept_offset=plan.weight_count,
        parameter_count=plan.weight_count + plan.bias_count,
        block_rows=block_rows,
        prefetch_distance=block_rows,
        cache_lines_per_row=count_prefetch_lines(problem, stop - start),
        shape_table=np.array([layer.to_table_row() for layer in plan.layers], np.int64).ravel(),
    )
    indices = _pack_indices(problem, spec, plan, slice(start, stop))
    return WeightLayout(data, indices, partial(_allocate_scratch, spec, data, plan))


def _pack_indices(problem: Problem, spec: KernelSpec, plan: LayerPlan, features: slice) -> NDArray[np.intp]:
    """Return each parameter's index in the flat weights, or PADDING."""
    indices = np.full(plan.weight_count + plan.bias_count, PADDING)
    (first_matrix, first_biases), *upper_layers = problem.model.layers(np.arange(problem.model.size))
    layer_indices = [(first_matrix[:, features], first_biases), *upper_layers]
    for layer, (matrix, biases) in zip(plan.layers, layer_indices, strict=True):
        indices[plan.weight_count + layer.bias_offset :][: len(biases)] = biases
        for column in range(0, len(matrix), get_panel_width(spec)):
            width = min(layer.outputs.padded_width - column, get_panel_width(spec))
            panel = indices[layer.get_offset(column, width) :][: layer.inputs.width * width]
            panel.reshape(-1, width)[:, : len(matrix) - column] = matrix[column : column + width].T
    return indices


def _allocate_scratch(spec: KernelSpec, data: KernelData, plan: LayerPlan) -> MlpScratch:
    features, scores, dtype = plan.layers[0].inputs, plan.layers[-1].outputs, spec.precision
    packed_rows = 0 if spec.sparse else data.block_rows
    mask_count = features.mask_offset + BLOCK_ROWS * ceil_divide(features.width, MASK_BITS)
    masks = allocate_aligned(mask_count, np.int64)
    for chunk, output in enumerate(range(0, scores.width, MASK_BITS)):  # no score's residual is skipped
        full_mask = 2 ** min(scores.width - output, MASK_BITS) - 1
        masks.view(np.uint64)[scores.mask_offset + chunk * BLOCK_ROWS :][:BLOCK_ROWS] = full_mask
    # The size of `scores` also sets the capacity of the all-reduce buffer.
    reduce_width = plan.layers[0].outputs.stride if spec.split_features else 0
    address_count = data.block_rows * data.cache_lines_per_row + MASK_BITS * PREFETCHES_PER_ROW
    pending_count = data.parameter_count if spec.lazy_l2 and not spec.fused_update else 0
    return MlpScratch(
        layer_count=len(plan.layers),
        activations=allocate_aligned(features.offset + packed_rows * features.stride, dtype),
        residuals=allocate_aligned(features.offset, dtype),
        nonzero_masks=masks,
        transposed_masks=allocate_aligned(MASK_BITS, np.int64),
        gradient_tile=allocate_aligned(MASK_BITS * get_panel_width(spec), dtype),
        transposed_tile=allocate_aligned(MASK_BITS * get_panel_width(spec), dtype),
        bias_gradient=allocate_aligned(plan.bias_count, dtype),
        gram_matrix=allocate_aligned(PER_SAMPLE_BLOCK_ROWS**2, dtype),
        pending_update=allocate_aligned(pending_count, dtype),
        labels=allocate_aligned(2 * MAX_BLOCK_ROWS, dtype),
        scores=allocate_aligned(BLOCK_ROWS * max(scores.width, reduce_width, PER_SAMPLE_BLOCK_ROWS), dtype),
        prefetch_addresses=allocate_prefetch_addresses(address_count),
    )
