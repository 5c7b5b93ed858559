"""The compile-time specification of a kernel, and the tile sizes that follow from it and from the CPU."""

from dataclasses import dataclass
from typing import Any

from gdkernels.losses import Loss
from gdkernels.optimizers.graph import RuleGraph
from gdkernels.optimizers.rules import RULES
from gdkernels.optimizers.tracing import compute_loss_digest
from gdkernels.runtime.cpu import Cpu
from gdkernels.simd import FLOAT_TYPES

MAX_BLOCK_ROWS = 64
SAMPLE_BLOCK_ROWS = 4
BLOCK_BYTES = 10_000  # a block of rows is read several times, so it should fit in the L1 cache


def ceil_divide(count: Any, divisor: Any) -> Any:
    """Return ⌈count / divisor⌉, for Python integers and integer Values."""
    return (count + (divisor - 1)) // divisor


def round_up(count: Any, multiple: Any) -> Any:
    return ceil_divide(count, multiple) * multiple


@dataclass(frozen=True)
class KernelSpec:
    """Compile-time constants. Each distinct value is compiled to a separate kernel."""

    cpu: Cpu
    backend: Any  # a ModelBackend, which a higher layer defines
    loss: Loss
    output_count: int
    sparse: bool
    data_dtype: str
    precision: str  # the dtype of the arithmetic
    rule: RuleGraph = RULES["sgd"].graph
    weighted: bool = False  # each row has a sample weight
    loss_digest: str = ""  # of a custom loss's trace
    grid: bool = False  # each lane is a separate model, and `output_count` counts the outputs of all
    average: bool = False
    per_sample: bool = False
    fused_update: bool = False  # a batch is one block, so its gradient goes from registers to the rule
    sequential: bool = False  # the rows are never shuffled
    split_features: bool = False  # threads partition the features, and all-reduce their scores
    lazy_l2: bool = False  # plain SGD updates the weights in place, with L2 decay as a pending scale factor
    transposed: bool = False  # dense rows are scored with one row per SIMD lane
    deferred: bool = False  # a linear rule updates a weight only when a sparse row has its feature
    lazy_saga: bool = False  # with `deferred`: the faster closed form for SAGA and SVRG
    float64_gradient: bool = False  # the gradient has too many terms to be summed in float32
    float64_mean: bool = False  # likewise for SAGA's running mean gradient
    with_gradient: bool = False  # evaluation also computes the gradient

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Trace the loss again, because a compiler process imports its file, which may have been edited."""
        vars(self).update(state, loss_digest=compute_loss_digest(state["loss"]))

    @property
    def float_type(self) -> Any:
        return FLOAT_TYPES[self.precision]

    @property
    def lanes(self) -> int:
        return self.cpu.vector_bytes // (4 if self.precision == "float32" else 8)

    @property
    def row_lanes(self) -> int:
        """The width of a vector of rows. LLVM splits a double-width vector in two, and latencies overlap."""
        return 2 * self.lanes if self.transposed else self.lanes

    @property
    def output_lanes(self) -> int:
        """The width of a vector of one row's outputs."""
        if self.sparse and self.output_count > 1 and not self.rule.is_elementwise:
            return self.lanes  # its loops store full vectors of one feature's weights
        return min(self.lanes, 1 << (self.output_count - 1).bit_length())

    @property
    def scalar_stride(self) -> int:
        """The float64 scalars of the rule per thread, in full cache lines."""
        return int(round_up(len(self.rule.scalar_slots), 8))

    @property
    def padded_outputs(self) -> int:
        return int(round_up(self.output_count, self.output_lanes))

    @property
    def updates_all_weights(self) -> bool:
        """Whether each update applies the rule to every weight."""
        return not (self.lazy_l2 or self.deferred)

    @property
    def values_per_weight(self) -> int:
        """The number of values that persist between updates: the weight, its states and its iterate sum."""
        return 1 + self.rule.state_count + int(self.average)

    @property
    def feature_stride(self) -> int:
        """The elements in a sparse feature's record, padded so that no small one straddles a cache line."""
        if not self.deferred:
            return self.padded_outputs
        if self.lazy_saga:
            return self.values_per_weight * self.padded_outputs
        record_size = (self.values_per_weight + 1) * self.padded_outputs + 1
        return int(round_up(record_size, 4 if record_size <= 4 else 8))

    @property
    def accumulator_count(self) -> int:
        """The number of vector registers for accumulators. The others hold operands."""
        return self.cpu.register_count * 3 // 4

    @property
    def tile_outputs(self) -> int:
        """The outputs in a register tile: at most six, and balanced across the tiles."""
        return int(ceil_divide(self.output_count, ceil_divide(self.output_count, 6)))

    @property
    def tile_rows(self) -> int:
        return min(self.lanes, 4 if 4 * self.tile_outputs <= self.accumulator_count else 2)

    @property
    def tile_vectors(self) -> int:
        return min(4, self.accumulator_count // self.tile_outputs)

    def compute_block_rows(self, row_bytes: int) -> int:
        """Return the rows per block. A block makes one pass over the gradient, which grows with outputs."""
        min_rows = SAMPLE_BLOCK_ROWS if self.output_count == 1 else 16 if self.output_count <= 3 else 32
        rows_in_cache = 1 << max(BLOCK_BYTES // row_bytes, 1).bit_length() - 1
        return min(max(rows_in_cache, min_rows), MAX_BLOCK_ROWS)
