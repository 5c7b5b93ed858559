"""Cut a rule's graph into stages: fused loops, with matrix products and factorizations between them.

Each operation runs as late as possible, so that few values cross a stage. Those that do get a buffer in
the workspace, which is reused after their last use.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from gdkernels.optimizers.graph import ELEMENTWISE, FACTORIZATIONS, REDUCTIONS, Operation, RuleGraph, Shape

# The cost model, in nanoseconds on a nominal core. The first three are per element in float32.
OPERATION_NS, ACCESS_NS, MULTIPLY_ADD_NS, STAGE_NS = 0.015, 0.06, 0.023, 15
FACTORIZATION_NS = {
    "qr": (30_000, 25, 0.07),
    "eigh": (15_000, 90, 0.1),
    "svd": (15_000, 160, 0.3),
}  # 1, n², n³
SAMPLED_UPDATES = 1000  # to estimate how often a conditional stage runs


class Stage(NamedTuple):
    level: int  # the highest level runs first, and threads synchronize between levels
    shape: Shape  # of a fused loop
    conditions: frozenset[tuple[int, bool]]  # it runs only if each of these operations has this truth value
    call: int | None = None  # its only operation, unless it is a fused loop


class FusionPlan:
    """The stages of one update, and the workspace offset of each array that is stored."""

    def __init__(self, graph: RuleGraph, lanes: int) -> None:
        self.graph, self._lanes = graph, lanes
        changed = [
            pair
            for pair in graph.results
            if pair[0] != pair[1] or graph.operations[pair[0]].name == "weights"
        ]
        stores = [Operation("store", pair, shape=graph.operations[pair[0]].shape) for pair in changed]
        self.operations = [*graph.operations, *stores]
        self._stage_of: dict[int, Stage] = {}
        self._uses: dict[int, list[tuple[int, frozenset[tuple[int, bool]]]]] = defaultdict(list)
        self._assign_stages()
        self.targets: dict[int, int] = {}  # the state that a value overwrites as soon as it is computed
        for index in range(len(graph.operations), len(self.operations)):
            self._store_early(index)
        self.stages: dict[Stage, list[int]] = defaultdict(list)  # in execution order
        for index, stage in sorted(self._stage_of.items(), key=lambda item: (-item[1].level, item[0])):
            if stage.shape and self.operations[index].operands:
                self.stages[stage].append(index)
        self.offsets: dict[int, int] = {}
        self.workspace_size = 0
        self._allocate_buffers()

    def _assign_stages(self) -> None:
        counters = self.graph.evaluate_counters(1)
        for index, (name, operands, _, shape, _) in reversed(list(enumerate(self.operations))):
            uses = self._uses[index]
            if not uses and name != "store":
                continue
            conditions = frozenset.intersection(*(required for _, required in uses)) if uses else frozenset()
            loop_shape = self.operations[operands[0]].shape if name in REDUCTIONS else shape
            stage = Stage(
                0, loop_shape, conditions, None if name in (*ELEMENTWISE, *REDUCTIONS, "store") else index
            )
            for consumer in (self._stage_of[user] for user, _ in uses):
                is_fused = name in ELEMENTWISE and (not shape or consumer[1:] == stage[1:])
                stage = stage._replace(level=max(stage.level, consumer.level + (not is_fused)))
            self._stage_of[index] = stage
            # Periodic work: a branch of `where` is skipped if the update's number decides the condition.
            is_branch = name == "where" and operands[0] in counters
            for position, operand in enumerate(operands):
                branch = {(operands[0], position == 1)} if is_branch and position else set()
                self._uses[operand].append((index, conditions | branch))

    def _store_early(self, store: int) -> None:
        """Write a new state in place in the loop that computes it, if no later stage reads the old one."""
        state, value = self.operations[store].operands
        stage, operation = self._stage_of[value], self.operations[value]
        if (
            self.operations[state].name == "weights"
            or operation.name not in ELEMENTWISE
            or not operation.shape
        ):
            return
        readers = [self._stage_of[user] for user, _ in self._uses[state] if user != store]
        consumers = [self._stage_of[user] for user, _ in self._uses[value]]
        is_unread = all(reader == stage or reader.level > stage.level for reader in readers)
        is_streamed = all(other.call is None and other.shape == stage.shape for other in consumers)
        has_valid_layout = is_streamed or self.operations[state].name == "extra_state"
        if is_unread and has_valid_layout and value not in self.targets:
            self.targets[value] = state
            self._stage_of[store] = stage._replace(shape=())  # a stage without a shape is not emitted

    def is_symmetric(self, product: int) -> bool:
        """Return whether `product` is Xᵀ X or X Xᵀ, of which only one triangle needs multiply-adds."""
        _, (left, right), is_transposed, _, _ = self.operations[product]
        return left == right if is_transposed else self.operations[right][:2] == ("transpose", (left,))

    def get_stride(self, index: int) -> int:
        """Return the elements between rows: an odd count of register tiles, to avoid cache conflicts."""
        return (math.ceil(self.operations[index].shape[1] / (2 * self._lanes)) | 1) * 2 * self._lanes

    def _allocate_buffers(self) -> None:
        last_levels: dict[tuple[int, int], float] = {}  # by the size and offset of each buffer

        def allocate_buffer(index: int, first_level: float, last_level: float) -> None:
            size = self.operations[index].shape[0] * self.get_stride(index)
            free = [key for key, level in last_levels.items() if key[0] == size and level > first_level]
            _, self.offsets[index] = key = free[0] if free else (size, self.workspace_size)
            last_levels[key], self.workspace_size = last_level, max(self.workspace_size, sum(key))

        for index, operation in enumerate(self.operations):
            if operation.name in ("array", "extra_state") and operation.shape:
                allocate_buffer(index, math.inf, -math.inf)
        for stage, indices in self.stages.items():
            for index in indices:
                levels = [
                    other.level for user, _ in self._uses[index] if (other := self._stage_of[user]) != stage
                ]
                if levels and self.operations[index].shape and index not in self.targets:
                    allocate_buffer(index, stage.level, min(levels))

    def estimate_seconds(self, options: Sequence[float], itemsize: int) -> float:
        """Return the mean seconds per update on a nominal core, in which periodic work counts by its rate."""
        counters, total_ns = self.graph.evaluate_counters(SAMPLED_UPDATES, options), 0.0
        for stage, indices in self.stages.items():
            name, operands, *_ = self.operations[indices[0]]
            size = stage.shape[0] * max(stage.shape[1], self._lanes) * itemsize / 4
            if name == "matmul":
                stage_ns = size * self.operations[operands[1]].shape[0] * MULTIPLY_ADD_NS
                stage_ns *= 0.65 if self.is_symmetric(indices[0]) else 1
            elif name in FACTORIZATIONS:
                (short, long), (fixed, square, cubic) = (
                    sorted(self.operations[operands[0]].shape),
                    FACTORIZATION_NS[name],
                )
                stage_ns = fixed + short * long * (square + cubic * short)
            else:
                inputs = {operand for index in indices for operand in self.operations[index].operands} - {
                    *indices
                }
                access_count = 1 + sum(bool(self.operations[index].shape) for index in inputs)
                stage_ns = size * (OPERATION_NS * len(indices) + ACCESS_NS * access_count)
            masks = ((counters[index] != 0) == value for index, value in stage.conditions)
            total_ns += float(np.mean(reduce(np.logical_and, masks, np.True_))) * (STAGE_NS + stage_ns)
        return 1e-9 * total_ns


plan_fusion = lru_cache(maxsize=64)(FusionPlan)
