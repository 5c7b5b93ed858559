"""A rule that cannot be compiled raises RuleError with its file, its line and a hint."""

import runpy

import pytest

import gdkernels as gk


def get_error_message(tmp_path, source):
    path = tmp_path / "mine.py"
    path.write_text(f"import math, numpy as np\n{source}\n")
    with pytest.raises(gk.RuleError) as error_info:
        gk.Rule.from_function(runpy.run_path(str(path))["rule"])
    return str(error_info.value).replace(str(path), path.name)


@pytest.mark.parametrize(
    ("line", "expected_hint"),
    [
        ("if at.gradient > 0: pass", "np.where"),
        ("if at.gradient == 0: pass", "np.where"),
        ("if at.number == 1: pass", "np.where"),
        ("x = beta or 1", "np.where"),
        ("x = max(at.gradient, 0)", "np.maximum"),
        ("x = math.sqrt(beta)", "np.sqrt"),
        ("x = np.linalg.norm(at.gradient, 1)", "np.sum or np.max"),
        ("x = np.median(at.gradient)", "sum, max, min"),
        ("x = np.maximum.reduce(at.gradient)", "custom solver"),
        ("x = at.gradient @ mean", "(4, 5) and (4, 5) do not match"),
        ("x = np.linalg.eigh(mean)", "square_matrix"),
        ("x = mean.reshape(-1)", "axes of length 1"),
        ("mean.T[:] = 0", "read-only"),
        ("x = at.gradient[0]", "custom solver"),
        ("x = sum(at.gradient)", "custom solver"),
        ("x = mean + np.ones(3)", "shape mismatch"),
        ("mean[mean > 0] *= 2", "np.where"),
        ("x = np.asarray(mean)", "Remove np.array"),
        ("x = np.nextafter(mean, 1)", "custom solver"),
        ("at.weights *= 0.99", "its direction"),
        ("x = at.grad", "no attribute 'grad'"),
        ("x = undefined", "NameError"),
    ],
)
def test_unsupported_operation_reports_its_line(tmp_path, line, expected_hint):
    message = get_error_message(
        tmp_path, f"def rule(at, mean, *, beta=0.9):\n    {line}\n    return mean, mean"
    )
    assert f"mine.py, line 3: `{line}`" in message
    assert expected_hint in message


@pytest.mark.parametrize(
    ("source", "expected_hint"),
    [
        ("def rule(at, mean): return mean", "and 1 new state"),
        ("def rule(at): at.gradient", "got 0 value"),
        ("def rule(at, beta=0.9): return beta", "put `*,` before it"),
        ("def rule(at, *, beta): return beta", "finite number as its default"),
        ("def rule(at, *states): return 0", "variadic"),
        ("def rule(task): yield task.weights", "is a solver"),
        ("def rule(at): return at.gradient * np.random.rand()", "random numbers"),
        ("def rule(at): return np.random.normal(size=at.weights.shape)", "random numbers"),
        ("def rule(at, total=np.sum): return 0, total + at.gradient", "Expected a value of shape ()"),
        ("def rule(at, *, a=1): at.weights = at.weights * a; return 0", "its direction"),
    ],
)
def test_invalid_rule_function_reports_its_definition(tmp_path, source, expected_hint):
    message = get_error_message(tmp_path, source)
    assert "mine.py, line 2" in message
    assert expected_hint in message


def test_leaked_tracer_reports_the_line_in_the_helper(tmp_path):
    source = "saved = [0]\ndef helper(g):\n    saved[0] = g + saved[0]\n"
    source += "def rule(at): return helper(at.number) or 0"
    assert "line 4: `saved[0] = g + saved[0]`. A value leaked" in get_error_message(tmp_path, source)
