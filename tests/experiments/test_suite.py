"""A study of several data sets, from end to end."""

import numpy as np
import pandas as pd
import pytest

import gdbench
from gdbench import report
from gdbench.errors import InputError


@pytest.fixture
def study(tmp_path):
    for name, row_count in (("small", 300), ("large", 900)):
        rng = np.random.default_rng(row_count)
        X = rng.normal(size=(row_count, 8)) + 0.5 * rng.normal(size=(row_count, 1))
        np.savez(tmp_path / f"{name}.npz", X=X, y=X @ rng.normal(size=8) + rng.normal(size=row_count))
    return {"by": "passes", "data": [str(tmp_path / f"{name}.npz") for name in ("small", "large", "missing")]}


def test_failed_dataset_is_excluded_and_others_resume(study, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)
    study |= {"seeds": 2, "sweep": {"batch_sizes": [500, "full"], "steps": [0.1]}}
    initial = gdbench.run(study, out=tmp_path / "out")
    assert initial.headline.startswith("On 2 of 3 data sets")
    assert initial.findings.notes[0].startswith("missing is excluded")
    assert initial.summary["ratio_small"].tolist() == [1, 1]  # batch size 500 covers every row
    pd.testing.assert_frame_equal(gdbench.load(tmp_path / "out").summary, initial.summary)

    (tmp_path / "missing.npz").write_bytes((tmp_path / "large.npz").read_bytes())
    resumed = gdbench.run(study, out=tmp_path / "out")
    assert resumed.verdict.data_sets == ("small", "large", "missing")
    pd.testing.assert_frame_equal(resumed.parts["large"].runs, initial.parts["large"].runs)


def test_beaten_variant_with_nonzero_score_gets_an_uncensored_ratio_in_suite(study):
    large = study["data"][1]
    study |= {"variants": [{"batch_size": 32, "step": step} for step in (0.08, 0.03)]}
    standalone = gdbench.run(study | {"data": {"source": large}}).summary
    in_suite = gdbench.run(study | {"data": [large]}).parts["large"].summary
    assert standalone["standing"].tolist() == in_suite["standing"].tolist() == ["leader", "beaten"]
    assert not in_suite["lag_at_least"].iloc[1]
    assert in_suite["seeds"].iloc[1] >= standalone["seeds"].iloc[1]


def test_archived_result_keeps_its_datasets_after_solver_edit(study, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)
    study |= {"seeds": 1, "by": "updates", "variants": [{"solver": f"{tmp_path}/solver.py:f"}]}
    costs = []
    for shift in (0, 1, 2):
        (tmp_path / "solver.py").write_text(f"def f(task): return task.weights + {shift}")
        costs.append(gdbench.run(study, out=tmp_path / "out").parts["large"].runs["train_cost"].item())
    archived = [gdbench.load(tmp_path / "out" / "earlier" / number) for number in "12"]
    assert [results.parts["large"].runs["train_cost"].item() for results in archived] == costs[:2]
    assert len(set(costs)) == 3


def test_interrupted_suite_counts_all_datasets_and_resumes(study, tmp_path, monkeypatch):
    def solve_or_interrupt(task):
        if len(task.y) > 500 and not (tmp_path / "out" / "meta.json").exists():
            raise KeyboardInterrupt
        return np.linalg.lstsq(np.column_stack([task.X, np.ones(len(task.y))]), task.y)[0]

    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)
    study |= {"seeds": 1, "by": "updates", "variants": [{"solver": solve_or_interrupt}]}
    with pytest.raises(KeyboardInterrupt) as error_info:
        gdbench.run(study, out=tmp_path / "out")
    assert error_info.value.results.headline.startswith("Partial result. On 1 of 3 data sets")
    assert gdbench.run(study, out=tmp_path / "out").verdict.data_sets == ("small", "large")
    assert not (tmp_path / "out" / "earlier").exists()


def test_rule_that_cannot_train_one_dataset_is_rejected_before_any_work(study, tmp_path):
    study["data"] = [{"source": study["data"][0]}, {"source": study["data"][1], "hidden": [4]}]
    with pytest.raises(InputError, match=r"large, saga .* cannot train a network"):
        gdbench.run(study | {"sweep": {"rules": ["sgd", "saga"]}}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_network_that_exceeds_memory_ends_suite(study, monkeypatch):
    monkeypatch.setattr("gdkernels.runtime.cpu._get_available_memory", lambda: 10**9)
    study["data"] = [{"source": study["data"][0], "hidden": [17_000, 17_000]}, {"source": study["data"][1]}]
    with pytest.raises(InputError, match=r"Out of memory\. Training .* only 1,000 MB"):
        gdbench.run(study)
