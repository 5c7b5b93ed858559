"""The line experiment against its closed-form solution."""

import numpy as np
import pytest

import gdbench


def test_line_converges_to_expected_coefficient():
    results = gdbench.reproduce("line")
    run = results.runs.iloc[0]
    assert (run["status"], run["updates"]) == ("converged", 26)
    assert run["train_cost"] == pytest.approx(6.3846e-5, rel=1e-4)
    trace = results.traces[results.traces["run"] == run["run"]]
    np.testing.assert_allclose(trace["coef"], 2.3 * (1 - (1 - 0.268) ** np.arange(27)))
    assert trace["coef"].iloc[-1] == pytest.approx(2.2993097, abs=1e-7)
    assert results.runs["status"].tolist()[1:] == ["budget", "converged", "diverged"]
    assert "converged after 26 updates, at coefficient 2.2993097 and cost 6.3846e-05" in results.headline
    assert "0.00746" in results.findings.details[0]


@pytest.mark.parametrize("step", [0.01, 1e200])
def test_increasing_cost_is_reported_as_divergence(step):
    results = gdbench.reproduce("line", step=step)
    assert results.runs["status"][0] == "diverged"
    assert results._repr_html_().count("<figure") == 2


def test_too_many_features_raise_input_error():
    with pytest.raises(gdbench.InputError, match="feature count of 1"):
        gdbench.run({"kind": "line", "data": {"source": "plane"}, "variants": [{"step": 0.1}]})


def test_unknown_experiment_error_lists_valid_names():
    with pytest.raises(gdbench.InputError, match="classic, line or paths"):
        gdbench.reproduce("clasic")
