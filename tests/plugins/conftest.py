import numpy as np
import pytest

import gdkernels as gk


@pytest.fixture
def create_problem():
    """A factory for a small problem and random initial weights."""

    def create_random_problem(loss="squared", hidden=(), row_count=50, convert=np.asarray, dtype=np.float64):
        rng, loss = np.random.default_rng(0), gk.LOSSES[loss]
        X, outputs = rng.normal(size=(row_count, 4)).astype(dtype), loss.count_outputs(3)
        y = rng.integers(max(outputs, 2), size=row_count) * 1.0
        model = gk.Model(4, outputs, hidden)
        return gk.Problem(convert(X), y, loss, model, 0.3), rng.normal(size=model.size) / 2

    return create_random_problem
