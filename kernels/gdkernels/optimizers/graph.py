"""The operation graph of a traced update rule, from which the kernels generate code."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
# The ufuncs that `gdkernels.simd` implements. `composites.py` builds the others from these and `where`.
PRIMITIVES = (
    *COMPARISONS,
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "copysign"),
    *("sqrt", "exp", "log", "power", "floor", "ceil", "trunc", "rint"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
)
ELEMENTWISE = (*PRIMITIVES, "where")
REDUCTIONS = ("sum", "max")  # over all elements, or over each row
FACTORIZATIONS = ("eigh", "qr", "svd")  # each result is a further operation, "factor"
PARAMETER_INPUTS = ("weights", "gradient", "loss_gradient", "state")  # stored in the backend's layout


class ResidualStorage(Enum):
    """When a variance-reduced rule stores each row's residual, to subtract it from that row's later ones."""

    NEVER = auto()
    PER_EPOCH = auto()  # in a full pass, which also writes the mean gradient to the rule's state (SVRG)
    PER_UPDATE = auto()  # whenever the row is in a batch (SAGA)


class Operation(NamedTuple):
    name: str  # a function, "constant", "array", "option", "state", "extra_state" or a field of UpdateContext
    operands: tuple[int, ...] = ()  # indices of earlier operations
    number: float = 0  # the value of a constant, or the index of an array, option, state or factor
    shape: Shape = ()  # the (rows, columns) in memory, or () for a scalar
    tensor: int = 0  # of an input: 2 · layer for the matrix, and one more for the biases


@dataclass(frozen=True, repr=False, eq=False)
class RuleGraph:
    """A rule's operations. Helpers and constants are inlined, so code keyed by `digest` is never stale.

    An element-wise graph covers one matrix and its biases, and serves every model. Any other covers all
    tensors of one model.
    """

    operations: tuple[Operation, ...]
    results: tuple[tuple[int, int], ...]  # operation indices: (weights, direction) or (state, new state)
    arrays: tuple[Any, ...] = ()  # the constant arrays
    is_elementwise: bool = True
    is_column_major: bool = False  # matrices are transposed in memory
    starts_at_zero: bool = True  # no state has an initializer
    evaluated_state: int | None = None  # the state that a snapshot copies instead of the weights
    residual_storage: ResidualStorage = ResidualStorage.NEVER
    preserves_zeros: bool = False  # known not to change a weight whose gradient and state are zero

    @cached_property
    def state_count(self) -> int:
        """The number of states that are shaped like every tensor. Each other is an "extra_state"."""
        return len({operation.number for operation in self.operations if operation.name == "state"})

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr([getattr(self, name) for name in self.__match_args__]).encode())
        for array in self.arrays:
            digest.update(array.tobytes())
        return digest.hexdigest()[:24]

    @cached_property
    def scalar_slots(self) -> list[int]:
        """The operations with a float64 in each thread's memory: scalar states and partial reductions."""
        names = ("extra_state", *REDUCTIONS)
        return [index for index, item in enumerate(self.operations) if item.name in names and not item.shape]

    def evaluate_counters(self, update_count: int, options: Sequence[float] | None = None) -> dict[int, Any]:
        """Return the values, per update, of the operations that depend only on `at.number` and options."""
        values: dict[int, Any] = {}
        for index, (name, operands, number, _, _) in enumerate(self.operations):
            if name == "number":
                values[index] = np.arange(1.0, update_count + 1)
            elif name in ("constant", "option"):
                values[index] = options[int(number)] if name == "option" and options else number
            elif name in ELEMENTWISE and all(operand in values for operand in operands):
                with np.errstate(all="ignore"):
                    values[index] = getattr(np, name)(*(values[operand] for operand in operands)) * 1.0
        return values

    @cached_property
    def is_linear(self) -> bool:
        """Whether every result is a linear combination of the gradient, the weights and the state."""
        linear: list[bool] = []
        for name, operands, _, shape, _ in self.operations:
            arrays = [index for index in operands if self.operations[index].shape]
            if name in ("add", "subtract", "negative"):
                preserves_linearity = len(arrays) == len(operands)
            elif name == "multiply":
                preserves_linearity = len(arrays) < len(operands)
            else:
                preserves_linearity = not operands or (name == "divide" and operands[1] not in arrays)
            linear.append(bool(shape) and preserves_linearity and all(linear[index] for index in arrays))
        return self.is_elementwise and self.starts_at_zero and all(linear[new] for _, new in self.results)

    def __repr__(self) -> str:
        return f"RuleGraph({self.digest})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RuleGraph) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)
