"""Scores and gradients of dense rows. Both use a block while it is cached, so each row is read once."""

from collections.abc import Iterator

from gdkernels.microkernels.blocks import (
    BatchSlice,
    GradientSink,
    LabeledScores,
    RowBlock,
    SingleRow,
    VectorScores,
)
from gdkernels.microkernels.gemm import GemmBlock, TransposedBlock, create_accumulators
from gdkernels.runtime.spec import MAX_BLOCK_ROWS
from gdkernels.runtime.threads import all_reduce_sum
from gdkernels.simd import Pointer, Value, create_lane_indices, iterate_tiles, loop, minimum, sum_lanes, where


def write_row_major_scores(batch: BatchSlice, block: GemmBlock, parameters: Pointer, row_stride: int) -> None:
    """Write X Wᵀ to `scratch.scores`, as (rows, outputs). Stores may overrun a row, so rows need padding."""
    lanes, scores = batch.spec.lanes, batch.scratch.scores
    for output, start_row, tile in block.multiply_weights(parameters):
        for r, row_sums in enumerate(zip(*tile, strict=True)):
            for k in range(0, len(row_sums), lanes):
                scores[(start_row + r) * row_stride + output + k] = sum_lanes([*row_sums[k : k + lanes]])


class DenseRow(SingleRow):
    def __init__(self, batch: BatchSlice, position: Value, parameters: Pointer, with_gradient: bool) -> None:
        self._gemm = GemmBlock(batch, position, 1, with_gradient)
        write_row_major_scores(batch, self._gemm, parameters, 0)
        batch.sum_partitions(batch.scratch.scores, batch.spec.padded_outputs)
        super().__init__(batch, position, parameters)

    def add_coefficient_gradient(self, sink: GradientSink) -> None:
        self._gemm.multiply_residuals(self.output_stride, self.row_stride, sink)


class DenseBlock(RowBlock):
    """A block of dense rows, whose scores have one row per lane."""

    output_stride, row_stride = MAX_BLOCK_ROWS, 1

    def __init__(self, batch: BatchSlice, position: Value, parameters: Pointer, with_gradient: bool) -> None:
        self.batch, self.position = batch, position
        self.row_count = minimum(batch.data.block_rows, batch.stop - position)
        block_type = TransposedBlock if batch.spec.transposed else GemmBlock
        self._gemm = block_type(batch, position, self.row_count, with_gradient)
        if isinstance(self._gemm, TransposedBlock):
            self._gemm.write_scores(parameters)
        else:
            self._write_scores(parameters)

    def _write_scores(self, parameters: Pointer) -> None:
        spec, batch = self.batch.spec, self.batch
        intercepts, height = parameters + batch.data.intercept_offset, spec.tile_rows
        outputs_per_vector = spec.lanes // height
        for output, start_row, tile in self._gemm.multiply_weights(parameters):
            for k in range(len(tile)):
                if k % outputs_per_vector == 0:
                    sums = sum_lanes([vector for row in tile[k : k + outputs_per_vector] for vector in row])
                scores = sums.shuffle_lanes([k % outputs_per_vector * height + r for r in range(height)])
                intercept = intercepts[output + k]
                if spec.split_features:
                    intercept = where(batch.thread.partition > 0, 0, intercept)
                batch.scratch.scores[(output + k) * self.output_stride + start_row] = scores + intercept
        if spec.split_features:
            all_reduce_sum(batch.thread, batch.scratch.scores, self._iterate_score_offsets, spec.lanes)

    def _iterate_score_offsets(self) -> Iterator[Value]:
        for output in loop(0, self.batch.spec.output_count):
            for start_row, _ in self._iterate_row_vectors(self.batch.spec.row_lanes):
                yield output * self.output_stride + start_row

    def _iterate_row_vectors(self, width: int) -> Iterator[tuple[Value, Value]]:
        """Yield the first row of each vector, and the mask of its lanes that are not padding."""
        for start in loop(0, self.row_count, width):
            yield start, create_lane_indices(self.batch.spec.float_type, width) < self.row_count - start

    def iterate_scores(self) -> Iterator[LabeledScores]:
        spec, scratch = self.batch.spec, self.batch.scratch
        for start_row, row_mask in self._iterate_row_vectors(spec.row_lanes):
            scores = VectorScores(spec, scratch.scores + start_row, self.output_stride)
            yield LabeledScores(scores, self.batch.load_packed_labels(start_row, spec.row_lanes), row_mask)

    def add_gradient(self, gradient: Pointer, sink: GradientSink | None = None) -> None:
        self._gemm.multiply_residuals(self.output_stride, self.row_stride, sink or gradient.accumulate)
        spec, data, residuals = self.batch.spec, self.batch.data, self.batch.scratch.scores
        for output, output_count in iterate_tiles(spec.output_count, min(spec.lanes, 8)):
            totals = create_accumulators(spec, output_count)
            for start_row, row_mask in self._iterate_row_vectors(spec.lanes):
                for k, total in enumerate(totals):
                    residual = residuals.load((output + k) * self.output_stride + start_row, spec.lanes)
                    total.add(where(row_mask, residual, 0))
            sums = sum_lanes([total.get() for total in totals])
            gradient.accumulate(data.intercept_offset + output, sums.shuffle_lanes([*range(output_count)]))
