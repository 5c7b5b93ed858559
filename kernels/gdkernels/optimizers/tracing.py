"""Trace a rule or loss: call it on symbolic values, and record its NumPy operations in a RuleGraph."""

from __future__ import annotations

import functools
import inspect
import math
import traceback
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from gdkernels.composites import (
    ARRAY_COMPOSITES,
    BOOLEAN_UFUNCS,
    COMPOSITES,
    Numbers,
    expand_power,
    is_small_exponent,
)
from gdkernels.losses import Loss, Term, get_score
from gdkernels.optimizers.graph import (
    COMPARISONS,
    ELEMENTWISE,
    FACTORIZATIONS,
    PARAMETER_INPUTS,
    REDUCTIONS,
    Operation,
    RuleGraph,
    Shape,
)

AVAILABLE_HINT = (
    f"Besides element-wise functions, a rule can use @, .T, [:, None], at.total, "
    f"{', '.join([*REDUCTIONS, *ARRAY_COMPOSITES, *FACTORIZATIONS])}. For more, write a custom solver."
)
READ_ONLY_MESSAGE = "at.weights and views are read-only. A rule must add a change / at.step to its direction."
SYMBOLIC_DTYPE = "the kernel's floating-point type"
MAX_ARRAY_SIZE = 2**31 - 1
_LIBRARY_DIRECTORIES = (Path(__file__).parents[1], Path(np.__file__).parent, Path(functools.__file__))


class RuleError(ValueError):
    """A rule cannot be compiled. The message gives the source location, the cause and an alternative."""


@dataclass
class UpdateContext:
    """The inputs of one update: a rule's first argument, `at`."""

    gradient: Numbers  # g, of the penalized cost over the batch
    weights: Numbers
    number: Numbers  # t, the update count, from 1
    loss_gradient: Numbers = None  # g without the penalty
    batch_fraction: Numbers = None  # batch size / row count
    step: Numbers = None  # η, the scheduled step size
    layer: int = 0
    layer_count: int = 1
    total: Callable[[Numbers], Numbers] = np.sum  # sums over the elements of all tensors


def _create_unsupported_method(message: str) -> Callable[..., NoReturn]:
    def raise_error(*_: Any, **__: Any) -> NoReturn:
        raise RuleError(message)

    return raise_error


class Tape:
    """The operations recorded so far, without duplicates."""

    def __init__(self, is_column_major: bool = False) -> None:
        self.is_column_major, self.is_elementwise = is_column_major, True
        self.operations: list[Operation] = []
        self.arrays: list[Any] = []
        self._indices: dict[str, int] = {}

    def get_memory_shape(self, shape: Shape) -> Shape:
        if len(shape) > 2 or not 0 < math.prod(shape) <= MAX_ARRAY_SIZE:
            raise RuleError(f"An array must have at most 2 axes and 1 to 2³¹ elements, got shape {shape}.")
        return (1, *shape) if len(shape) == 1 else shape[::-1] if self.is_column_major else shape

    def record(
        self,
        name: str,
        operands: Sequence[Tracer] = (),
        shape: Shape = (),
        number: float = 0,
        tensor: int = 0,
    ) -> Tracer:
        indices = tuple(operand.index for operand in operands)
        operation = Operation(name, indices, number, self.get_memory_shape(shape), tensor)
        index = self._indices.setdefault(repr(operation), len(self.operations))  # -0.0 differs from 0.0
        if index == len(self.operations):
            self.operations.append(operation)
        return Tracer(self, index, shape)

    def record_array(self, array: Any) -> Tracer:
        self.is_elementwise, memory_shape = False, self.get_memory_shape(array.shape)
        stored = np.array(array.T if self.is_column_major else array, float).reshape(memory_shape)
        matches = (index for index, other in enumerate(self.arrays) if np.array_equal(stored, other))
        if (index := next(matches, len(self.arrays))) == len(self.arrays):
            self.arrays.append(stored)
        return self.record("array", (), array.shape, index)


class Tracer(NDArrayOperatorsMixin):
    """A symbolic array or scalar: the result of the operation at `index` on `tape`.

    An in-place operation changes `index`, so aliases see the change as they do in NumPy.
    """

    dtype = SYMBOLIC_DTYPE

    def __init__(self, tape: Tape, index: int, shape: Shape) -> None:
        self.tape, self.index, self._shape, self.ndim = tape, index, shape, len(shape)
        self.is_boolean = self.read_only = False

    @property
    def shape(self) -> Shape:
        self.tape.is_elementwise = False
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def lift_operand(self, operand: Any) -> Tracer:
        """Return `operand` as a Tracer on this tape. A number or a NumPy array is recorded as a constant."""
        if isinstance(operand, Tracer):
            if operand.tape is not self.tape:
                raise RuleError("A value leaked from an earlier call. Return it as state instead.")
            return operand
        if not isinstance(operand, Real | np.ndarray | np.generic):
            raise RuleError(f"A constant must be a number or a NumPy array, got {type(operand).__name__}.")
        array = np.asarray(operand)
        result = (
            self.tape.record_array(array) if array.ndim else self.tape.record("constant", number=float(array))
        )
        result.is_boolean = _is_boolean(operand)
        return result

    def _record_call(self, name: str, operands: Sequence[Any], **keywords: Any) -> Any:
        """Record the NumPy function `name` as primitives, and return its result."""
        if name in BOOLEAN_UFUNCS and all(_is_boolean(operand) for operand in operands):
            name = BOOLEAN_UFUNCS[name]
        if name == "power" and is_small_exponent(operands[1]):
            return self.lift_operand(expand_power(operands[0], operands[1]))
        if name in COMPOSITES:
            return self.lift_operand(COMPOSITES[name](*operands, **keywords))
        if name in _ARRAY_FUNCTIONS:
            return _ARRAY_FUNCTIONS[name](self.lift_operand(operands[0]), *operands[1:], **keywords)
        if name not in ELEMENTWISE or (name == "where" and len(operands) != 3):
            raise RuleError(f"{name} cannot be compiled. {AVAILABLE_HINT}")
        tracers = [self.lift_operand(operand) for operand in operands]
        shape = np.broadcast_shapes(*(tracer._shape for tracer in tracers))
        result = self.tape.record(name, [tracer._align_axes(shape) for tracer in tracers], shape)
        selects_booleans = name == "where" and tracers[1].is_boolean and tracers[2].is_boolean
        result.is_boolean = name in COMPARISONS or selects_booleans
        return result

    def _align_axes(self, shape: Shape) -> Any:
        """Return this array as an operand of a loop over `shape`."""
        if self._shape in ((), shape):
            return self
        # The copy is stored before any loop overwrites a state.
        return self.reshape((1,) * (len(shape) - self.ndim) + self.shape).copy()

    def _pack_input(self) -> Tracer:
        """Return this array in the workspace, instead of the backend's layout."""
        return self.copy() if self.tape.operations[self.index].name in PARAMETER_INPUTS else self

    def _create_view(self, shape: Shape, is_transposed: bool) -> Tracer:
        operation, index = self.tape.operations[self.index], self.index
        if is_transposed and operation.name == "transpose":
            index = operation.operands[0]
        elif is_transposed:
            index = self.tape.record("transpose", [self._pack_input()], shape).index
        view = Tracer(self.tape, index, shape)
        view.is_boolean, view.read_only = self.is_boolean, True
        return view

    @property
    def T(self) -> Tracer:
        return self._create_view(self.shape[::-1], is_transposed=True) if self.ndim == 2 else self

    def reshape(self, *lengths: Any) -> Any:
        shape = np.broadcast_to(0, self.shape).reshape(*lengths).shape
        if [length for length in shape if length > 1] != [length for length in self.shape if length > 1]:
            raise RuleError(
                f"A reshape can only add or remove axes of length 1, got {self.shape} to {shape}."
            )
        if not shape or not self.ndim:
            return self.sum() + np.zeros(shape)
        return self._create_view(
            shape, self.tape.get_memory_shape(shape) != self.tape.get_memory_shape(self.shape)
        )

    def _record_reduction(self, axis: Any = None, *, keepdims: bool = False, name: str) -> Any:
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        shape = [1 if index in axes else length for index, length in enumerate(self.shape)]
        if not axes:
            return self.copy()
        if len(axes) == self.ndim:
            result = self.tape.record(name, [self])
        elif axes[0] == self.tape.is_column_major:  # a kernel reduces only the contiguous axis
            result = self.T._record_reduction(1 - axes[0], keepdims=True, name=name)
        else:
            result = self.tape.record(name, [self], tuple(shape))
        return result.reshape([n for index, n in enumerate(shape) if keepdims or index not in axes]).copy()

    def _record_product(self, other: Any) -> Any:
        other = self.lift_operand(other)
        if not self.ndim or self.shape[-1:] != other.shape[:1]:
            raise RuleError(f"The shapes {self.shape} and {other.shape} do not match in a matrix product.")
        left, right = self.reshape(-1, len(other)), other.reshape(len(other), -1)
        shape = len(left), right.shape[1]
        left, right = (right, left) if self.tape.is_column_major else (left, right)
        is_transposed = self.tape.operations[left.index].name == "transpose"  # then it is read with strides
        operands = [(left.T if is_transposed else left)._pack_input(), right._pack_input()]
        product = self.tape.record("matmul", operands, shape, is_transposed)
        result = product.reshape(self.shape[:-1] + other.shape[1:])
        result.read_only = False
        return result

    def _record_factorization(self, *, name: str, **keywords: Any) -> Any:
        expected_keywords = {"full_matrices": False} if name == "svd" else {}
        if self.ndim != 2 or keywords != expected_keywords or (name == "eigh" and len(set(self.shape)) > 1):
            raise RuleError("Expected eigh(square_matrix), qr(matrix) or svd(matrix, full_matrices=False).")
        (m, n), k = self.shape, min(self.shape)
        shapes: Any = {
            "eigh": {"eigenvalues": (n,), "eigenvectors": (n, n)},
            "qr": {"Q": (m, k), "R": (k, n)},
            "svd": {"U": (m, k), "S": (k,), "Vh": (k, n)},
        }[name]
        call = self.tape.record(name, [self._pack_input()], (1,))
        factors = [self.tape.record("factor", [call], shape, i) for i, shape in enumerate(shapes.values())]
        return namedtuple("Factors", shapes)(*factors)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        name, (target,), mask = ufunc.__name__, keywords.pop("out", [None])[:1], keywords.pop("where", True)
        if method != "__call__":
            raise RuleError(f"np.{name}.{method} cannot be compiled. {AVAILABLE_HINT}")
        if keywords or (target is None and mask is not True):
            raise RuleError(f"np.{name} supports only the keyword out=, optionally with where=.")
        result = self._record_call(name, operands)
        return result if target is None else self.lift_operand(target)._assign_value(result, mask)

    def __array_function__(self, function: Any, _: Any, operands: Any, keywords: Any) -> Any:
        target = keywords.pop("out", None)
        result = self._record_call(function.__name__, operands, **keywords)
        return result if target is None else self.lift_operand(target)._assign_value(result)

    def _assign_value(self, value: Any, mask: Any = True) -> Tracer:
        if self.read_only:
            raise RuleError(READ_ONLY_MESSAGE)
        result = self.lift_operand(value if mask is True else np.where(mask, value, self))
        if not self.ndim:  # scalars are immutable: `x += 1` creates a new one
            return result
        self.index = self._broadcast_value(result).index
        return self

    def _broadcast_value(self, value: Tracer) -> Tracer:
        """Return `value` with the shape of this array."""
        result = value if value._shape == self._shape else self._record_call("full_like", (self, value))
        if result._shape != self._shape:
            raise RuleError(f"Expected a value of shape {self._shape}, got {value._shape}.")
        return result

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(
            part is None or part is ... or (type(part) is slice and part == slice(None)) for part in parts
        ):
            raise RuleError(f"Indexing cannot be compiled. For a mask, use np.where. {AVAILABLE_HINT}")
        return self.reshape(np.broadcast_to(0, self.shape)[key].shape) if None in parts else self

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, Tracer) and key.is_boolean and not self.lift_operand(value).ndim:
            self._assign_value(value, mask=key)
        else:
            self[key]._assign_value(value)

    def copy(self) -> Tracer:
        result: Tracer = self._record_call("multiply", (self, 1.0))
        result.is_boolean = self.is_boolean
        return result

    def __deepcopy__(self, _: Any) -> Tracer:
        return self.copy()

    def astype(self, dtype: Any) -> Any:
        kind = "f" if dtype is SYMBOLIC_DTYPE else np.dtype(dtype).kind
        return self != 0 if kind == "b" else +self if kind == "f" else np.trunc(self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name not in (*COMPOSITES, *_ARRAY_FUNCTIONS):
            raise RuleError(f".{name} cannot be compiled. {AVAILABLE_HINT}")
        return lambda *operands, **keywords: self._record_call(name, (self, *operands), **keywords)

    __bool__ = _create_unsupported_method(
        "Python cannot branch on a value that is only known while training. Write np.where(condition, a, b) "
        "for `if`; &, | and ~ for `and`, `or` and `not`; and np.maximum or np.minimum for max or min."
    )
    __float__ = __int__ = __index__ = __round__ = _create_unsupported_method(
        "This value is only known while training, so it cannot be converted to a Python number. "
        "Use NumPy's function, such as np.sqrt for math.sqrt or np.floor for int."
    )
    __array__ = _create_unsupported_method("This is an array. Remove np.array or np.asarray, or use .copy().")
    __iter__ = _create_unsupported_method(f"An array cannot be iterated. {AVAILABLE_HINT}")


_ARRAY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ARRAY_COMPOSITES,
    **{name: partial(Tracer._record_reduction, name=name) for name in REDUCTIONS},
    **{name: partial(Tracer._record_factorization, name=name) for name in FACTORIZATIONS},
    "matmul": Tracer._record_product,
    "reshape": Tracer.reshape,
    "transpose": lambda x: x.T,
}


def _is_boolean(operand: Any) -> bool:
    return operand.is_boolean if isinstance(operand, Tracer) else np.asarray(operand).dtype == bool


class TracedScores:
    """`losses.Scores` that records each operation on `tape`."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._score, self._output_index = (
            tape.record("score", (), (1,)),
            tape.record("output_index", (), (1,)),
        )

    def _record_term(self, name: str, term: Term) -> Tracer:
        result = self._score.lift_operand(term(self._score, self._output_index))
        return self._tape.record(name, [result], (1,))

    def sum(self, term: Term = get_score) -> Numbers:
        return self._record_term("sum", term)

    def max(self, term: Term = get_score) -> Numbers:
        return self._record_term("max", term)

    def update(self, term: Term) -> None:
        self._score = self._record_term("update", term)


def compute_loss_digest(loss: Loss) -> str:
    """Return a hash of a custom loss's compiled operations. The source digest covers the built-in losses."""
    if type(loss).__module__ == Loss.__module__:
        return ""
    tape = Tape()
    y = tape.record("label", (), (1,))
    metrics = [y.lift_operand(metric(TracedScores(tape), y)) for metric in (loss.value, loss.compute_error)]
    loss.differentiate(TracedScores(tape), y)
    return RuleGraph(tuple(tape.operations), tuple((y.index, metric.index) for metric in metrics)).digest


@contextmanager
def locate_errors(function: Callable[..., Any], name: str) -> Iterator[None]:
    """Convert any exception to a RuleError that cites the innermost user frame, or else the `def` line."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        user_frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not any(map(Path(frame.filename).is_relative_to, _LIBRARY_DIRECTORIES))
        ]
        if user_frames:
            frame = user_frames[-1]
            location = f"{frame.filename}, line {frame.lineno}" + (f": `{frame.line}`" if frame.line else "")
        elif code := getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None):
            location = f"{code.co_filename}, line {code.co_firstlineno}"
        else:
            location = "its definition"
        cause = error if isinstance(error, RuleError) else f"{type(error).__name__}: {error}"
        raise RuleError(f"The rule {name} cannot be compiled, at {location}. {cause}") from error
