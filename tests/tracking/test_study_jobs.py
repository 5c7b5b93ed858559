"""Test in this process that a study's jobs measure the variants that `gdbench run` compares."""

from pathlib import Path

import numpy as np
import pytest

import gdbench
from gdbench.config import Thresholds
from gdbench.tracking.accuracy import Accuracy
from gdbench.tracking.clock import time_round
from gdbench.tracking.study_jobs import create_study_jobs
from gdbench.tracking.summary import format_markdown
from gdbench.tracking.verdicts import WorkloadResult, classify_accuracy
from gdbench.tracking.workloads import generate_dataset

DATA = 'precision = "float64"\n[data]\nsource = "rows.npz"\n'
SOLVER = '[[variants]]\nsolver = "custom.py:polyak"\n'
CODE = """
import numpy as np

def polyak(task, step):
    weights = task.weights
    for rows in task.batches():
        gradient = task.gradient(weights, rows)
        weights -= min(task.cost(weights, rows) / np.square(gradient).sum(), step) * gradient
        yield weights

def damped(at, *, scale=0.5):
    return scale * at.gradient
"""


@pytest.fixture
def job_factory(tmp_path):
    X, y = generate_dataset(120, 5, 1, "squared", "float64")
    np.savez(tmp_path / "rows.npz", X=X, y=y)

    def create_jobs(study, code=CODE, root=tmp_path):
        root.mkdir(exist_ok=True)
        (root / "study.toml").write_text(study)
        (root / "custom.py").write_text(code)
        return create_study_jobs(root, tmp_path, Path("study.toml"), 1)

    return create_jobs


def measure_accuracy(jobs):
    [job] = jobs.values()
    return Accuracy.from_rows(job.results())


def test_solver_change_is_detected_at_tuned_step_size(job_factory, tmp_path):
    study = DATA + SOLVER + "batch_size = 32\n"
    before = measure_accuracy(job_factory(study))
    [step_size] = set(gdbench.run(tmp_path / "study.toml").runs["step"])
    assert before.tuned_step == pytest.approx(step_size)
    reordered = measure_accuracy(
        job_factory(study, CODE.replace(", step) * gradient", ", step) * (3 * gradient) / 3"))
    )
    assert classify_accuracy(before, reordered, Thresholds()) == "same"
    after = measure_accuracy(job_factory(study, CODE.replace("min(task.cost(weights, rows)", "min(np.inf")))
    assert (after.train_cost, classify_accuracy(before, after, Thresholds())) == (
        before.train_cost,
        "changed",
    )
    row = format_markdown("study", [WorkloadResult("polyak", after=after)], Thresholds()).splitlines()[4]
    assert list(map(float, row.split("|")[-3:-1])) == pytest.approx([after.step, after.tuned_step], rel=0.01)


def test_solver_runs_at_sweep_batch_sizes(job_factory):
    names = job_factory(DATA + '[sweep]\nbatch_sizes = [8, 32, 500, "full"]\n' + SOLVER)
    built_in = ["sgd batch 8", "sgd batch 32", "sgd full"]
    assert list(names) == [*built_in, "polyak batch 8", "polyak batch 32", "polyak"]


def test_custom_rule_is_loaded_from_each_revision(job_factory, tmp_path):
    study = DATA + f'[[variants]]\nrule = "{(tmp_path / "custom.py").as_posix()}:damped"\nstep = 0.1\n'
    before = measure_accuracy(job_factory(study))
    after = measure_accuracy(job_factory(study, CODE.replace("scale=0.5", "scale=0.4")))
    assert classify_accuracy(before, after, Thresholds()) == "less accurate"
    assert measure_accuracy(job_factory(study, root=tmp_path / "revision")) == before


def test_each_dataset_has_separate_jobs_and_model(job_factory):
    sets = '[[data]]\nsource = "rows.npz"\n[[data]]\nsource = "rows.npz"\nname = "deep"\nhidden = [8]\n'
    jobs = job_factory('precision = "float64"\n' + sets + "[[variants]]\nbatch_size = 32\nstep = 0.02\n")
    assert list(jobs) == ["rows: sgd batch 32 step 0.02", "deep: sgd batch 32 step 0.02"]
    linear, deep = (Accuracy.from_rows(job.results()) for job in jobs.values())
    assert 0 < linear.train_cost != deep.train_cost < np.inf
    assert all(time_round(job.run, 1, 1) > 0 for job in jobs.values())


def test_timed_round_is_as_long_as_accuracy_run(job_factory):
    code = (
        CODE.replace("        yield", "        polyak.update_count += 1\n        yield")
        + "polyak.update_count = 0"
    )
    [job] = job_factory(DATA + SOLVER + "batch_size = 1\nstep = 0.01\n", code).values()
    time_round(job.run, 1, 1)  # includes the warm-up
    function = job.variant.solver.function
    function.update_count = 0
    time_round(job.run, 1, 1)
    assert function.update_count == Thresholds().epochs * job.contexts.speed.problem.row_count
