"""The optimizer step of a rule that is not element-wise: the code of each stage, and the workspace."""

import ctypes
from contextlib import suppress
from functools import partial, reduce
from itertools import groupby
from operator import and_
from typing import Any

import numpy as np

from gdkernels.codegen.context import KernelContext, OptimizerStepEmitter, broadcast_like, emit_operation
from gdkernels.microkernels.gemm import add_outer_product, create_accumulators
from gdkernels.optimizers.fusion import plan_fusion
from gdkernels.optimizers.graph import FACTORIZATIONS, PARAMETER_INPUTS, REDUCTIONS, Shape
from gdkernels.runtime.buffers import allocate_aligned
from gdkernels.runtime.spec import KernelSpec, ceil_divide
from gdkernels.runtime.threads import partition_range, wait_at_barrier
from gdkernels.simd import (
    DOUBLE,
    INT32,
    Matrix,
    Register,
    Value,
    call_address,
    constant,
    create_lane_indices,
    loop,
    minimum,
    reduce_lanes,
    subroutine,
    transpose_vectors,
    when,
    where,
    zeros,
)

TILE_ROWS, TILE_VECTORS, BLOCK_DEPTH = 6, 2, 128  # of a matrix product
IDENTITIES = {"sum": 0.0, "max": -np.inf}


def _combine_values(name: str, a: Value, b: Value) -> Value:
    return a + b if name == "sum" else where((b > a) | (b != b), b, a)


@subroutine
def _multiply_matrices(
    spec: KernelSpec, c: Matrix, a: Matrix, b: Matrix, a_column_stride: Value, depth: Value, *bounds: Value
) -> None:
    """Emit the rows `start:stop` of c = a b, up to `band` below the diagonal. Tiles repeat the last row."""
    (start, stop, width, band), lanes = bounds, spec.lanes
    for block in loop(0, depth, BLOCK_DEPTH):
        for column in loop(0, width, TILE_VECTORS * lanes):
            for tile_row in loop(start, minimum(stop, column + band), TILE_ROWS):
                rows = [minimum(tile_row + i, stop - 1) for i in range(TILE_ROWS)]
                tile = [create_accumulators(spec, TILE_VECTORS) for _ in rows]
                outputs = [
                    (c.get_row(row) + column + v * lanes, total)
                    for row, totals in zip(rows, tile, strict=True)
                    for v, total in enumerate(totals)
                ]
                with when(block > 0):
                    for output, total in outputs:
                        total.set(output.load(0, lanes))
                for k in loop(block, minimum(block + BLOCK_DEPTH, depth)):
                    add_outer_product(
                        tile,
                        lambda i: a.get_row(rows[i])[k * a_column_stride].broadcast(lanes),
                        lambda v: b.get_row(k).load(column + v * lanes, lanes),
                    )
                for output, total in outputs:
                    output[0] = total.get()


@subroutine
def _transpose_matrix(lanes: int, result: Matrix, source: Matrix, *bounds: Value) -> None:
    """Emit the rows `start:stop` of the transpose, up to `band` above the diagonal."""
    start, stop, width, band = bounds
    for row in loop(start, stop, lanes):
        for column in loop(0, minimum(width, row + band), lanes):
            vectors = [source.get_row(minimum(column + i, width - 1)).load(row, lanes) for i in range(lanes)]
            # In reverse, so that the last row is stored after those that pass `stop`.
            for i, vector in reversed(list(enumerate(transpose_vectors(vectors)))):
                result.get_row(minimum(row + i, stop - 1))[column] = vector


class TensorStepEmitter(OptimizerStepEmitter):
    """Emits the stages of one update, whose gradient sum is in the first thread's buffer.

    Threads partition the rows of each stage. Padding may hold any value, and never reaches a result.
    """

    def __init__(self, context: KernelContext, update: Value) -> None:
        super().__init__(context, update)
        self._plan = plan_fusion(self._graph, context.spec.lanes)
        self._operations, self._lanes = self._plan.operations, context.spec.lanes

    def emit_stages(self) -> None:
        thread = self._context.thread
        for _, level in groupby(self._plan.stages.items(), lambda item: item[0].level):
            reductions = []
            for stage, indices in level:
                conditions = [
                    (self._scalars[index] != 0) == float(value) for index, value in sorted(stage.conditions)
                ]
                with when(reduce(and_, conditions, constant(0) == 0)):
                    if stage.call is None:
                        self._emit_loop(stage.shape, indices)
                    else:
                        self._emit_call(stage.call)
                reductions += [index for index in indices if index in self._graph.scalar_slots]
            subroutine(wait_at_barrier)(thread)
            for index in reductions:  # every thread combines the partial results in rank order
                total = Register(self._get_scalar_slot(index, 0)[0])
                for rank in loop(1, thread.group_size):
                    total.set(
                        _combine_values(
                            self._operations[index].name, total.get(), self._get_scalar_slot(index, rank)[0]
                        )
                    )
                self._scalars[index] = total.get()
            self._emit_scalars()
        self._store_scalar_states()

    def _get_matrix(self, index: int) -> Matrix:
        start = self._context.state.workspace + self._plan.offsets[self._plan.targets.get(index, index)]
        return Matrix(start, constant(self._plan.get_stride(index)))

    def _emit_call(self, index: int) -> None:
        context, (name, operands, is_transposed, shape, _) = self._context, self._operations[index]
        result, inputs = self._get_matrix(index), [self._get_matrix(operand) for operand in operands]
        height, width = map(constant, shape)
        block_rows = partition_range(context.thread, 0, height, self._lanes)
        if name == "matmul":
            (a, b), one, depth = inputs, constant(1), constant(self._operations[operands[1]].shape[0])
            a, column_stride = (Matrix(a.start, one), a.stride) if is_transposed else (a, one)
            rows, is_symmetric = (
                partition_range(context.thread, 0, height, TILE_ROWS),
                self._plan.is_symmetric(index),
            )
            band = constant(TILE_VECTORS * self._lanes) if is_symmetric else height
            _multiply_matrices(context.spec, result, a, b, column_stride, depth, *rows, width, band)
            if is_symmetric:
                subroutine(wait_at_barrier)(context.thread)
                _transpose_matrix(self._lanes, result, result, *block_rows, width, constant(0))
        elif name == "transpose":
            _transpose_matrix(self._lanes, result, inputs[0], *block_rows, width, width)
        else:
            with when(context.thread.rank == 0):
                call_address(context.state.callback_address, constant(index))

    def _locate_vector(self, index: int, row: Value, column: Value) -> Any:
        """Return the pointer to the vector of the array `index` at (`row`, `column`)."""
        index, state = self._plan.targets.get(index, index), self._context.state
        name, _, number, shape, tensor = self._operations[index]
        if name not in PARAMETER_INPUTS:
            return self._get_matrix(index).get_row(row if shape[0] > 1 else 0) + (
                column if shape[1] > 1 else 0
            )
        offset = state.vector_offsets[tensor][
            row * ceil_divide(shape[1], self._lanes) + column // self._lanes
        ]
        if name == "state":
            return state.rule_states + self._context.data.parameter_count * int(number) + offset
        return (state.parameters if name == "weights" else state.gradients) + offset

    def _load_vector(self, index: int, row: Value, column: Value) -> Value:
        name, _, _, shape, tensor = self._operations[index]
        pointer, lanes = self._locate_vector(index, row, column), self._lanes
        vector: Value = pointer.load(0, lanes) if shape[1] > 1 else pointer[0].broadcast(lanes)
        vector = vector.astype(self._context.spec.float_type)
        if name not in ("gradient", "loss_gradient"):
            return vector
        weights = self._load_vector(
            self._operations.index(self._operations[index]._replace(name="weights")), row, column
        )
        return self._compute_inputs(vector, weights, penalized=tensor % 2 == 0)[name]

    def _emit_loop(self, shape: Shape, indices: list[int]) -> None:
        context, lanes, (height, width) = self._context, self._lanes, shape
        template = zeros(context.spec.float_type, lanes)
        reductions = {i: self._operations[i].name for i in indices if self._operations[i].name in REDUCTIONS}
        totals = {
            index: Register(zeros(DOUBLE, lanes) + IDENTITIES[name]) for index, name in reductions.items()
        }
        for row in loop(*partition_range(context.thread, 0, height, 1)):
            row_totals = {index: Register(template + IDENTITIES[name]) for index, name in reductions.items()}
            for column in loop(0, constant(width), lanes):
                is_valid = create_lane_indices(INT32, lanes) < (width - column if width % lanes else lanes)
                for pointer, vector in self._emit_vector(indices, row, column, is_valid, row_totals):
                    pointer[0] = broadcast_like(vector, template)
            for index, name in reductions.items():
                vector = row_totals[index].get()
                if self._operations[index].shape:
                    self._get_matrix(index).get_row(row)[0] = reduce_lanes(
                        partial(_combine_values, name), vector
                    )
                else:  # the rows are summed in float64
                    totals[index].set(_combine_values(name, totals[index].get(), vector.astype(DOUBLE)))
        for index, name in reductions.items():
            if not self._operations[index].shape:
                total = reduce_lanes(partial(_combine_values, name), totals[index].get())
                self._get_scalar_slot(index, context.thread.rank)[0] = total.get_first_lane()

    def _emit_vector(
        self, indices: list[int], row: Value, column: Value, is_valid: Value, totals: dict[int, Register]
    ) -> list[tuple[Any, Value]]:
        """Emit a fused loop's body, and return its stores, which must follow all of its loads."""
        values, stores = dict(self._scalars), []
        template = zeros(self._context.spec.float_type, self._lanes)
        for index in indices:
            name, operands, *_ = operation = self._operations[index]
            values |= {i: self._load_vector(i, row, column) for i in operands if i not in values}
            value = broadcast_like(values[operands[-1]], template)
            if name in REDUCTIONS:
                totals[index].set(
                    _combine_values(name, totals[index].get(), where(is_valid, value, IDENTITIES[name]))
                )
            elif name == "store":
                target = self._operations[operands[0]]
                if target.name == "weights":
                    is_trained = (
                        is_valid & (self._context.params.intercept > 0) if target.tensor % 2 else is_valid
                    )
                    value = values[operands[0]] - self._step_size * where(is_trained, value, 0)
                stores.append((self._locate_vector(operands[0], row, column), value))
            else:
                values[index] = emit_operation(operation, values, template)
                if index in self._plan.offsets or index in self._plan.targets:
                    stores.append((self._locate_vector(index, row, column), values[index]))
        return stores


class Workspace:
    """The arrays of a FusionPlan, and the callback through which a kernel runs NumPy's LAPACK on them."""

    def __init__(self, spec: KernelSpec) -> None:
        plan = plan_fusion(spec.rule, spec.lanes)
        self.buffer = allocate_aligned(plan.workspace_size, spec.precision)
        self.buffer[:] = 0  # trigger the page faults before training is timed
        self.views = views = dict[int, Any]()
        for index, offset in plan.offsets.items():
            (name, _, number, (height, width), _), stride = plan.operations[index], plan.get_stride(index)
            view = self.buffer[offset : offset + height * stride].reshape(height, stride)[:, :width]
            if name == "array":
                view[:] = spec.rule.arrays[int(number)]
            views[index] = view.T if spec.rule.is_column_major else view
        factors: dict[int, Any] = {}

        def run_operation(index: int) -> None:
            name, (operand,), number, _, _ = plan.operations[index]
            operand = plan.targets.get(operand, operand)
            if name in FACTORIZATIONS:
                factors[index] = None
                with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
                    if np.isfinite(views[operand]).all():
                        keywords = {"full_matrices": False} if name == "svd" else {}
                        factors[index] = getattr(np.linalg, name)(views[operand], **keywords)
            elif factors[operand] is None:
                views[index][:] = np.nan  # a diverged run stays diverged
            else:
                views[index][:] = factors[operand][int(number)].reshape(views[index].shape)

        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(run_operation)
        self.callback_address = ctypes.cast(self._callback, ctypes.c_void_p).value
