"""Custom solvers end to end: tuned, compared and stored like any other variant."""

import numpy as np
import pytest

import gdbench
from gdbench import report
from gdbench.errors import InputError
from plugins.plain_solvers import descend, descend_with_restarts

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 8)) + 0.5 * RNG.normal(size=(600, 1))
Y = X @ RNG.normal(size=8) + RNG.normal(size=600)


def solve_exactly(task):
    return np.linalg.lstsq(np.column_stack([task.X, np.ones(len(task.y))]), task.y)[0]


def test_custom_full_batch_solver_matches_builtin_step_size_and_result():
    results = gdbench.compare(X, Y, batch_sizes="full", solvers=[descend, descend_with_restarts], seeds=1)
    runs = results.runs
    assert runs["variant"].tolist() == ["sgd full", "descend", "descend_with_restarts"]
    assert runs[["updates_to_target", "epochs_to_target", "batch_size"]].nunique(dropna=False).eq(1).all()
    np.testing.assert_allclose(runs["step"], runs["step"][0], rtol=0.05)  # a solver's grid is 9% apart
    assert runs["train_cost"][1] == runs["train_cost"][2]
    assert results.verdict.by == "passes"


def test_terminating_solver_keeps_weights_and_is_ranked_by_seconds():
    results = gdbench.compare(X, Y, batch_sizes="full", solvers=[solve_exactly], seeds=1)
    run = results.runs.iloc[-1]
    assert (run["status"], run["updates"], run["updates_to_target"]) == ("converged", 1, 1)
    assert np.isnan(run["step"])
    assert results.verdict.by == "seconds"


def test_passes_count_every_gradient():
    def take_two_gradients(task):
        assert task.budget == 20
        for rows in task.batches():
            yield task.weights + 0 * task.gradient(task.weights, rows) * task.gradient(task.weights, rows)

    variants = [{"solver": take_two_gradients, "batch_size": 48, "updates": 20}]
    assert gdbench.compare(X, Y, variants=variants, seeds=1).runs["epochs"].item() == 4


def test_solver_follows_variant_schedule_or_is_rejected():
    settings = {"schedule": "cosine", "horizon": 30, "warmup": 5, "step": 0.05, "updates": 8}
    runs = gdbench.compare(X, Y, variants=[settings, settings | {"solver": descend}], seeds=1).runs
    assert runs["train_cost"][1] == pytest.approx(runs["train_cost"][0], rel=1e-5)
    with pytest.raises(InputError, match=r"solve_exactly.*task\.schedule"):
        gdbench.compare(X, Y, variants=[{"solver": solve_exactly, "schedule": "cosine"}])


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_failing_solver_does_not_stop_other_variants(error):
    def raise_error(task, step):
        yield task.weights
        raise error("solver failure")

    results = gdbench.compare(X, Y, batch_sizes="full", solvers=[descend, raise_error], seeds=2)
    runs = results.runs
    assert results.verdict.by == "passes"
    assert runs["status"].tolist()[3:] == ["converged", "failed", "failed"]
    assert "solver failure (test_studies.py, line" in runs["message"].iloc[-1]


@pytest.mark.parametrize(
    ("source", "variant", "expected_text"),
    [
        ("def f(task", {}, "SyntaxError"),
        ("def f(task): pass", {"options": {"beta": 1}}, "beta"),
        ("def f(task): pass", {"tune": {"beta": [1, 2]}}, "beta"),
        ("def f(task): pass", {"step": 1}, "no parameter `step`"),
    ],
)
def test_uncallable_solver_is_rejected_before_running(tmp_path, source, variant, expected_text):
    (tmp_path / "custom.py").write_text(source)
    with pytest.raises(InputError, match=expected_text):
        gdbench.compare(X, Y, variants=[{"solver": f"{tmp_path}/custom.py:f"} | variant])


def test_editing_solver_helper_invalidates_stored_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)
    (tmp_path / "custom.py").write_text(
        "from local_helper import SHIFT\ndef f(task): return task.weights + SHIFT"
    )
    variants, costs = [{"solver": f"{tmp_path}/custom.py:f"}], []
    for shift in (0, 1):
        (tmp_path / "local_helper.py").write_text(f"SHIFT = {shift}")
        results = gdbench.compare(X, Y, variants=variants, seeds=1, out=tmp_path / "out")
        costs.append(results.runs["train_cost"].item())
    assert costs[0] < costs[1]
    assert gdbench.load(tmp_path / "out" / "earlier" / "1").runs["train_cost"].item() == costs[0]


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        OSError(12, "Cannot allocate memory"),
    ],
)
@pytest.mark.parametrize("failing_update", [0, 5], ids=["warm-up", "run"])
def test_failed_allocation_ends_study_instead_of_ranking(error, failing_update):
    def exhaust_memory(task):
        yield from [task.weights] * failing_update
        raise error

    with pytest.raises(InputError, match="Out of memory"):
        gdbench.compare(X, Y, batch_sizes="full", solvers=[exhaust_memory], seeds=1)
