"""Custom code runs on Dask workers, which cannot import it, with the same results as in one process."""

import numpy as np
import pandas as pd
import pytest

import gdbench
from gdbench.errors import InputError

PLUGIN_SOURCE = """
from local_helper import blend

def smooth_gradient(at, mean, *, beta=0.5):
    mean = blend(beta, mean, at.gradient)
    return mean, mean

def descend_with_momentum(task, step, beta=0.5):
    weights, mean = task.weights, 0
    for rows in task.batches():
        mean = blend(beta, mean, task.gradient(weights, rows))
        weights -= step * mean
        yield weights
"""


def test_custom_rule_and_solver_run_on_workers_with_their_helper(tmp_path):
    pytest.importorskip("distributed")
    (tmp_path / "custom.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "local_helper.py").write_text(
        "def blend(beta, old, new): return beta * old + (1 - beta) * new"
    )
    for seed in (0, 1):
        X = np.random.default_rng(seed).normal(size=(200, 3))
        np.savez(tmp_path / f"set-{seed}.npz", X=X, y=X.sum(axis=1) + np.sin(9 * X[:, 0]))
    study = {
        "seeds": 2,
        "data": [str(tmp_path / f"set-{seed}.npz") for seed in (0, 1)],
        "tune": {"beta": [0.1, 0.6]},
        "variants": [
            {"rule": f"{tmp_path}/custom.py:smooth_gradient", "step": 0.1},
            {"solver": f"{tmp_path}/custom.py:descend_with_momentum", "step": 0.1},
        ],
    }
    serial, distributed = gdbench.run(study), gdbench.run(study, workers=1)
    assert (distributed.verdict.outcome, distributed.verdict.data_sets) == ("tie", ("set-0", "set-1"))
    for name, part in distributed.parts.items():
        columns = ["run", "options", "updates_to_target", "train_cost"]
        pd.testing.assert_frame_equal(part.runs[columns], serial.parts[name].runs[columns], check_exact=True)


def test_memory_error_on_worker_ends_suite(tmp_path, data_file):
    pytest.importorskip("distributed")
    source = "def f(task):\n    yield from [task.weights] * 5\n    raise MemoryError\n"
    (tmp_path / "custom.py").write_text(source)
    study = {"data": [str(data_file)] * 2, "variants": [{"solver": f"{tmp_path}/custom.py:f"}]}
    with pytest.raises(InputError, match="Out of memory"):
        gdbench.run(study, workers=1)
