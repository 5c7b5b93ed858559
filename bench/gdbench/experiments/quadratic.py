"""The objective of the line and paths experiments: a convex quadratic in one or two weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gdbench.storage.tables import Metadata


@dataclass(frozen=True)
class QuadraticObjective:
    """The mean squared error of `X @ w` against `y`, plus an L2 penalty. There is no intercept."""

    X: NDArray[np.float64]
    y: NDArray[np.float64]
    l2: float = 0.0

    @classmethod
    def from_metadata(cls, meta: Metadata) -> Self:
        assert meta.line is not None
        y = np.asarray(meta.line.y, float)
        return cls(np.asarray(meta.line.x, float).reshape(len(y), -1), y, meta.l2)

    @cached_property
    def hessian(self) -> NDArray[np.float64]:
        row_count, feature_count = self.X.shape
        return np.asarray(2 * self.X.T @ self.X / row_count + self.l2 * np.eye(feature_count))

    @cached_property
    def minimizer(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.lstsq(self.hessian, 2 * self.X.T @ self.y / len(self.y))[0], float)

    @property
    def min_cost(self) -> float:
        residuals = self.X @ self.minimizer - self.y
        return float(np.mean(residuals**2) + self.l2 / 2 * self.minimizer @ self.minimizer)

    @property
    def initial_suboptimality(self) -> float:
        """The suboptimality at zero weights, where every run starts."""
        return float(self.minimizer @ self.hessian @ self.minimizer / 2)

    @property
    def max_stable_step_size(self) -> float:
        """Full-batch gradient descent diverges at any larger step size."""
        return float(2 / np.linalg.eigvalsh(self.hessian)[-1])

    def compute_suboptimality(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the cost minus `min_cost` for each row of `weights`, of shape (points, features)."""
        offsets = weights - self.minimizer
        return np.asarray(np.einsum("ni,ij,nj->n", offsets, self.hessian, offsets) / 2)

    def compute_cost(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        return self.min_cost + self.compute_suboptimality(weights)
