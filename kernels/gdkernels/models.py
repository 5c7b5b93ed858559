"""Linear models and multilayer perceptrons in NumPy: weight shapes, initialization, scores and gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Weights: TypeAlias = NDArray[np.float64]  # (…, size): all matrices in row-major order, then all biases
Layers: TypeAlias = list[tuple[NDArray[Any], NDArray[Any]]]  # (matrix, biases) of each layer


@dataclass(frozen=True)
class Model:
    """Fully connected layers with ReLU between them. Without `hidden` layers, the model is linear.

    Biases are never penalized. With `intercept=False`, they keep their initial values.
    """

    features: int
    outputs: int
    hidden: tuple[int, ...] = ()
    intercept: bool = True

    def __post_init__(self) -> None:
        for width in (self.features, *self.hidden, self.outputs):
            if isinstance(width, bool) or not isinstance(width, Integral) or width < 1:
                raise ValueError(f"Layer width must be an integer >= 1, got {width!r}.")
        object.__setattr__(self, "features", int(self.features))
        object.__setattr__(self, "outputs", int(self.outputs))
        object.__setattr__(self, "hidden", tuple(map(int, self.hidden)))

    @property
    def is_convex(self) -> bool:
        return not self.hidden

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """The (fan_out, fan_in) of each weight matrix."""
        widths = (self.features, *self.hidden, self.outputs)
        return [(fan_out, fan_in) for fan_in, fan_out in pairwise(widths)]

    @cached_property
    def penalized_count(self) -> int:
        """The number of entries in all weight matrices."""
        return sum(fan_out * fan_in for fan_out, fan_in in self.shapes)

    @cached_property
    def size(self) -> int:
        return self.penalized_count + sum(self.hidden) + self.outputs

    def layers(self, weights: NDArray[Any]) -> Layers:
        """Return views of each layer's matrix and biases in `weights` (…, size)."""
        if weights.shape[-1:] != (self.size,):
            raise ValueError(f"Expected weights with last dimension {self.size}, got shape {weights.shape}.")
        layers, matrix_offset, bias_offset = [], 0, self.penalized_count
        for fan_out, fan_in in self.shapes:
            matrix = weights[..., matrix_offset : matrix_offset + fan_out * fan_in]
            biases = weights[..., bias_offset : bias_offset + fan_out]
            layers.append((matrix.reshape(*weights.shape[:-1], fan_out, fan_in), biases))
            matrix_offset, bias_offset = matrix_offset + fan_out * fan_in, bias_offset + fan_out
        return layers

    def list_tensors(self, weights: NDArray[Any]) -> list[NDArray[Any]]:
        """Return the views of `layers` in one list."""
        return [tensor for layer in self.layers(weights) for tensor in layer]

    def flatten_layers(self, layers: Sequence[tuple[ArrayLike, ArrayLike]]) -> Weights:
        actual_shapes = [(np.shape(matrix), np.shape(biases)) for matrix, biases in layers]
        expected_shapes = [(shape, shape[:1]) for shape in self.shapes]
        if actual_shapes != expected_shapes:
            raise ValueError(f"Expected layer shapes {expected_shapes}, got {actual_shapes}.")
        matrices, biases = zip(*layers, strict=True)
        return np.concatenate([*matrices, *biases], axis=None, dtype=np.float64)

    def create_constant_weights(self, scores: ArrayLike) -> Weights:
        """Return the weights that produce `scores` (outputs,) for every row."""
        weights = np.zeros(self.size)
        weights[-self.outputs :] = scores
        return weights

    def initialize_weights(self, constant_scores: ArrayLike, seed: int) -> Weights:
        """Return initial weights. A network cannot learn from zeros, so it gets He et al.'s (2015)."""
        weights = self.create_constant_weights(constant_scores)
        if self.hidden:
            rng = np.random.default_rng(seed)
            for matrix, _ in self.layers(weights):
                matrix[:] = rng.normal(0, np.sqrt(2 / matrix.shape[1]), matrix.shape)
        return weights

    def compute_penalty(self, weights: NDArray[Any]) -> Any:
        """Return ½ ‖matrices‖² for each vector in `weights` (…, size)."""
        entries = weights[..., : self.penalized_count]
        return np.einsum("...i,...i->...", entries, entries) / 2

    def compute_scores(self, weights: NDArray[Any], X: Any) -> NDArray[Any]:
        """Return the scores (rows, outputs), computed in float32 if `X` is float32 and else in float64."""
        weights = np.asarray(weights, np.float32 if X.dtype == np.float32 else np.float64)
        scores: NDArray[Any] = _compute_activations(self.layers(weights), X)[-1]
        return scores

    def compute_gradient(self, layers: Layers, X: Any, compute_residuals: Callable[[Any], Any]) -> Layers:
        """Return the gradient of the unpenalized mean loss on `X`. `compute_residuals` takes the scores."""
        *inputs, scores = _compute_activations(layers, X)
        residuals, gradients = compute_residuals(scores) / len(scores), []
        for depth in reversed(range(len(layers))):
            bias_gradient = residuals.sum(axis=0) if self.intercept else np.zeros_like(residuals[0])
            gradients.append((residuals.T @ inputs[depth], bias_gradient))
            if depth:
                residuals = np.where(inputs[depth] > 0, residuals @ layers[depth][0], 0)
        return gradients[::-1]

    def to_solver_format(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Return a copy for a custom solver. A linear model's is (outputs, features + 1), intercept last."""
        if self.hidden:
            return weights.copy()
        [(matrix, biases)] = self.layers(weights)
        return np.concatenate([matrix, biases[..., None]], axis=-1)

    def from_solver_format(self, result: Any) -> Weights:
        """Return a flat copy of a solver's `result`. For a linear model it may also be (coef, intercept)."""
        if self.is_convex and isinstance(result, tuple):
            coef, intercept = result
            result = np.column_stack([np.atleast_2d(coef), np.reshape(intercept, self.outputs)])
        shape = (self.size,) if self.hidden else (self.outputs, self.features + 1)
        weights = np.array(result if result is None else np.asarray(result), np.float64, ndmin=len(shape))
        if result is None or weights.shape != shape:
            received = "None" if result is None else f"shape {weights.shape}"
            raise ValueError(f"expected weights of shape {shape} from the solver, got {received}")
        return weights if self.hidden else np.concatenate([weights[:, :-1], weights[:, -1]], axis=None)


def _compute_activations(layers: Layers, X: Any) -> list[Any]:
    """Return the input of each layer, followed by the scores."""
    activations = [X]
    for matrix, biases in layers:
        outputs = activations[-1] @ matrix.T + biases
        activations.append(outputs if len(activations) == len(layers) else np.maximum(outputs, 0))
    return activations
