"""The Rule type, the options that compose with any rule, and the table of built-in rules."""

from __future__ import annotations

import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np

from gdkernels.models import Model
from gdkernels.optimizers import builtin
from gdkernels.optimizers.graph import PARAMETER_INPUTS, ResidualStorage, RuleGraph, Shape
from gdkernels.optimizers.tracing import READ_ONLY_MESSAGE, RuleError, Tape, UpdateContext, locate_errors

SIGNATURE_HINT = "Write it as `def rule(at, state, *, option=0.9)`, with any number of states and options."
COMMON_OPTIONS = ("weight_decay", "clip_norm", "ema")  # every rule takes these; 0 disables each
_PROBE_MODEL = Model(5, 3, (4,))  # a rule is traced on it when it is loaded


@dataclass(frozen=True, eq=False)
class Rule:
    """A function from a tensor's gradient and state to a direction: w ← w − step_size · direction."""

    name: str
    function: Callable[..., Any] = field(repr=False)
    initializers: dict[str, Callable[..., Any] | None]  # of each state, from the weights; None for zeros
    defaults: dict[str, float]  # of the hyperparameters
    residual_storage: ResidualStorage = ResidualStorage.NEVER
    is_builtin: bool = False  # then it preserves zeros, and its `momentum` and `decay` lie in [0, 1)
    initial_step_size: float | None = None  # where tuning starts, if that does not depend on the data
    requires_hidden_layer: bool = False
    _cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_function(cls, function: Callable[..., Any] | Rule) -> Rule:
        """Return `function` traced with its current globals. Raise RuleError if it cannot be compiled."""
        if isinstance(function, Rule):
            return function
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        with locate_errors(function, name):
            rule = cls(name, function, *_parse_signature(function))
            if rule != replace(rule):
                raise RuleError(
                    "Two calls recorded different operations, but a rule is traced once and then compiled. "
                    "Count with at.number or a state. For random numbers, write a custom solver."
                )
            _ = rule.is_adaptive  # also checks that the function runs on real arrays
        return rule

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and (self.name, self.digest) == (other.name, other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def create_states(self, weights: Any) -> list[Any]:
        """Return the initial states of the tensor `weights`."""
        initializers = self.initializers.values()
        return [np.asarray((create or np.zeros_like)(weights.copy()), float) for create in initializers]

    def _trace_model(self, model: Model, is_column_major: bool = False) -> RuleGraph:
        tape, tensors = Tape(is_column_major), _create_probe_weights(model)
        states = [self.create_states(tensor) for tensor in tensors]
        shapes = [
            [value.shape for value in (tensor, *row)] for tensor, row in zip(tensors, states, strict=True)
        ]
        results, full_states = trace_rule(self.function, shapes, list(self.defaults), tape)
        extra_states = [values for k, values in enumerate(zip(*states, strict=True)) if k not in full_states]
        is_uniform = all(
            not value.ndim and value == values[-1].flat[0] for values in extra_states for value in values
        )
        evaluated = self._evaluated_index
        if evaluated is not None and evaluated not in full_states:
            raise RuleError("The state `evaluated` must have the shape of the weights.")
        return RuleGraph(
            tuple(tape.operations),
            tuple(results),
            tuple(tape.arrays),
            is_elementwise=tape.is_elementwise and is_uniform,
            is_column_major=is_column_major,
            starts_at_zero=not any(self.initializers.values()),
            evaluated_state=None if evaluated is None else full_states.index(evaluated),
            residual_storage=self.residual_storage,
            preserves_zeros=self.is_builtin,
        )

    @property
    def _evaluated_index(self) -> int | None:
        return list(self.initializers).index("evaluated") if self.initializers.get("evaluated") else None

    @cached_property
    def graph(self) -> RuleGraph:
        """The graph for every model if it is element-wise, and else the graph for a small network."""
        graph = self._trace_model(_PROBE_MODEL)
        return self._trace_model(replace(_PROBE_MODEL, hidden=())) if graph.is_elementwise else graph

    def trace(self, model: Model, is_sparse: bool) -> RuleGraph:
        """Return the graph that trains `model`. Raise RuleError if the rule fails on its shapes."""
        if self.graph.is_elementwise:
            return self.graph
        key = model, bool(model.hidden) or (is_sparse and model.outputs > 1)  # as the backends store matrices
        if key not in self._cache:
            with locate_errors(self.function, self.name):
                self._cache[key] = replace(self._trace_model(*key), is_elementwise=False)
        graph: RuleGraph = self._cache[key]
        return graph

    @property
    def state_count(self) -> int:
        return len(self.initializers)

    @cached_property
    def digest(self) -> str:
        """A hash of the rule's operations, initial states and defaults, independent of its name and text."""
        tensors = _create_probe_weights(_PROBE_MODEL)
        states = [state.tolist() for tensor in tensors for state in self.create_states(tensor)]
        return hashlib.sha256(repr((self.graph, self.defaults, states)).encode()).hexdigest()[:16]

    @cached_property
    def is_adaptive(self) -> bool:
        """Whether the direction's magnitude is not proportional to the gradient's."""
        with np.errstate(all="ignore"):
            return self._measure_magnitude(1.0) < 10 * self._measure_magnitude(0.01)

    def _measure_magnitude(self, gradient_scale: float) -> float:
        """Return the first matrix's mean direction, summed over 12 updates with synthetic NumPy gradients."""
        # A trust ratio needs nonzero weights, while they would only add the decay to an element-wise rule.
        weights = [tensor * (not self.graph.is_elementwise) for tensor in _create_probe_weights(_PROBE_MODEL)]
        states, magnitude = [self.create_states(tensor) for tensor in weights], 0.0

        def create_arguments(index: int) -> list[Any]:
            angles = np.arange(weights[index].size).reshape(weights[index].shape) ** 2 * number
            gradient = gradient_scale * (np.sin(angles) + 0.5)
            at = UpdateContext(
                gradient, weights[index].copy(), np.float64(number), gradient.copy(), 0.1, 0.01
            )
            return [at, *(state.copy() for state in states[index])]

        for number in range(1, 13):  # noqa: B007
            results = call_rule(self.function, len(weights), create_arguments)
            states = [
                [np.zeros_like(old) + new for old, new in zip(row, result[1:], strict=True)]
                for row, result in zip(states, results, strict=True)
            ]
            magnitude += float(np.abs(results[0][0]).mean())
        return magnitude

    def compose(self, options: Mapping[str, Any]) -> Rule:
        """Return this rule with each of COMMON_OPTIONS that `options` enables and that it lacks."""
        names = tuple(name for name in COMMON_OPTIONS if options.get(name) and name not in self.defaults)
        if names and names not in self._cache:
            initializers = self.initializers
            if "ema" in names:
                initializers = {f"inner_{name}": create for name, create in initializers.items()} | {
                    "evaluated": np.copy
                }
            function, defaults = (
                partial(self._apply_common_options, names),
                self.defaults | dict.fromkeys(names, 0.0),
            )
            self._cache[names] = replace(
                self, function=function, initializers=initializers, defaults=defaults
            )
            vars(self._cache[names])["is_adaptive"] = self.is_adaptive
        return self._cache[names] if names else self

    def _apply_common_options(
        self, names: Sequence[str], at: UpdateContext, /, *states: Any, **options: Any
    ) -> Any:
        common = {name: options.pop(name) for name in names}

        def clip_norm(gradient: Any) -> Any:
            norm, limit = np.sqrt(at.total(gradient * gradient)), common["clip_norm"]
            return gradient * np.where((norm > limit) & (limit > 0), limit / norm, 1)

        # The gradient estimate of a variance-reduced rule is its direction.
        clips_direction = self.residual_storage is not ResidualStorage.NEVER
        if "clip_norm" in names and not clips_direction:
            at.gradient = clip_norm(at.gradient)
        returned = self.function(at, *states[: self.state_count], **options)
        direction, *new_states = unpack_results(returned, self.state_count)
        if "clip_norm" in names and clips_direction:
            direction = clip_norm(direction)
        if "weight_decay" in names:
            direction = builtin.add_decay(at, direction, common["weight_decay"])
        if "ema" in names:
            index, rate = self._evaluated_index, (1 - common["ema"]) / (1 - common["ema"] ** at.number)
            latest = at.weights - at.step * direction if index is None else new_states[index]
            new_states.append(states[-1] + rate * (latest - states[-1]))
        return direction, *new_states

    def validate_options(self, options: Mapping[str, Any]) -> None:
        """Raise ValueError for an option that is unknown to this rule, or out of range."""
        for name, value in options.items():
            if name not in (*self.defaults, *COMMON_OPTIONS):
                valid = (
                    f"its options are {', '.join(self.defaults)}" if self.defaults else "it takes no options"
                )
                alternatives = " or ".join(rule.name for rule in RULES.values() if name in rule.defaults)
                hint = f" For {name}, use the rule {alternatives}." if alternatives else ""
                raise ValueError(f"The rule {self.name} has no option {name}: {valid}.{hint}")
            if not isinstance(value, Real) or not math.isfinite(value):
                raise ValueError(f"{name} must be a finite number, got {value!r}.")
            if name in self.defaults and not self.is_builtin:
                continue
            if name in ("momentum", "decay", "ema") and not 0 <= float(value) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, got {value}.")
            if float(value) < (minimum := 1 if name == "period" else 0):
                raise ValueError(f"{name} must be at least {minimum}, got {value}.")


class _TracedContext(UpdateContext):
    def __getattribute__(self, name: str) -> Any:
        if name in ("layer", "layer_count"):
            self.weights.tape.is_elementwise = False
        return super().__getattribute__(name)


def unpack_results(returned: Any, state_count: int) -> list[Any]:
    """Return [direction, *new_states]. A stateless rule may return its direction without a tuple."""
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    result_count = sum(result is not None for result in results)
    if not len(results) == result_count == 1 + state_count:
        raise RuleError(
            f"Expected the direction and {state_count} new state(s), got {result_count} value(s)."
        )
    return results


def call_rule(
    function: Callable[..., Any], tensor_count: int, create_arguments: Callable[[int], Sequence[Any]]
) -> list[list[Any]]:
    """Return each tensor's results, on real or symbolic arrays. `create_arguments` returns (at, *states).

    The n-th call of `at.total` needs a term from every tensor, so each one costs another round of calls.
    """
    totals: list[Any] = []

    def get_total(tensor_terms: list[Any], value: Any) -> Any:
        tensor_terms.append(np.sum(value))
        return totals[len(tensor_terms) - 1] if len(tensor_terms) <= len(totals) else tensor_terms[-1]

    while True:
        results, terms = [], list[list[Any]]([] for _ in range(tensor_count))
        for tensor in range(tensor_count):
            at, *states = create_arguments(tensor)
            at.total, at.layer, at.layer_count = (
                partial(get_total, terms[tensor]),
                tensor // 2,
                tensor_count // 2,
            )
            weights = at.weights
            results.append(unpack_results(function(at, *states), len(states)))
            if at.weights is not weights:
                raise RuleError(READ_ONLY_MESSAGE)
        if not (pending := [values[len(totals)] for values in terms if len(values) > len(totals)]):
            return results
        totals.append(sum(pending))


def trace_rule(
    function: Callable[..., Any], shapes: Sequence[Sequence[Shape]], option_names: Sequence[str], tape: Tape
) -> tuple[list[tuple[int, int]], list[int]]:
    """Return `RuleGraph.results`, and the states that are shaped like every tensor.

    `shapes` holds, for each tensor, its shape followed by those of its states.
    """
    full_states = [k for k in range(len(shapes[0]) - 1) if all(row[k + 1] == row[0] for row in shapes)]
    options = {name: tape.record("option", number=index) for index, name in enumerate(option_names)}

    def create_arguments(tensor: int) -> list[Any]:
        shape, *state_shapes = shapes[tensor]
        inputs: dict[str, Any] = {
            name: tape.record(name, (), shape, 0, tensor) for name in PARAMETER_INPUTS if name != "state"
        }
        inputs |= {name: tape.record(name) for name in ("number", "batch_fraction", "step")}
        inputs["weights"].read_only = True
        states = [
            tape.record("state", (), shape, full_states.index(k), tensor)
            if k in full_states
            else tape.record("extra_state", (), state_shape, k, tensor)
            for k, state_shape in enumerate(state_shapes)
        ]
        return [_TracedContext(**inputs), *states]

    results = []
    for tensor, values in enumerate(call_rule(partial(function, **options), len(shapes), create_arguments)):
        at, *states = create_arguments(tensor)
        for target, value in zip([at.weights, *states], map(at.weights.lift_operand, values), strict=True):
            results.append((target.index, (target._broadcast_value(value) if value.ndim else value).index))
    return results, full_states


def _create_probe_weights(model: Model) -> list[Any]:
    """Return fixed nonzero weights for each tensor of `model`."""
    return model.list_tensors(np.cos(np.arange(model.size)) / 2)


def _parse_signature(function: Callable[..., Any]) -> tuple[dict[str, Any], dict[str, float]]:
    """Return the initializer of each state, and the default of each hyperparameter."""
    positional, defaults = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if parameter.kind is parameter.KEYWORD_ONLY:
            if not isinstance(default, Real) or not math.isfinite(default):
                raise RuleError(f"The hyperparameter {name} needs a finite number as its default.")
            defaults[name] = float(default)
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise RuleError(f"A rule cannot take the variadic parameter {parameter}. {SIGNATURE_HINT}")
        elif not callable(default):
            raise RuleError(
                f"If {name} is a hyperparameter, put `*,` before it. If it is a state, its default must be "
                f"a function of the weights, such as `lambda weights: {default!r}`."
            )
        else:
            positional.append((name, None if default is parameter.empty else default))
    if not positional or inspect.isgeneratorfunction(function):
        raise RuleError(
            f"A rule takes `at` and returns a direction; a generator is a solver. {SIGNATURE_HINT}"
        )
    return dict(positional[1:]), defaults


def _create_builtin(name: str, **properties: Any) -> Rule:
    function = getattr(builtin, name.replace("-", "_"))
    return Rule(name, function, *_parse_signature(function), is_builtin=True, **properties)


_BUILTINS = (
    *map(_create_builtin, ("sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam")),
    _create_builtin("svrg", residual_storage=ResidualStorage.PER_EPOCH),
    _create_builtin("saga", residual_storage=ResidualStorage.PER_UPDATE),
    *map(_create_builtin, ("adamw", "lion", "lamb", "schedule-free-adamw", "soap")),
    _create_builtin("prodigy", initial_step_size=1.0),
    _create_builtin("muon", requires_hidden_layer=True),
)
RULES = {rule.name: rule for rule in _BUILTINS}
