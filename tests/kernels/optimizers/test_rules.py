"""Compiled custom rules, against the same functions on NumPy arrays and against the published formulas."""

import runpy
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from scipy.sparse import eye_array
from scipy.special import expit

import gdkernels as gk
import reference
from gdkernels.composites import COMPOSITES
from gdkernels.optimizers.graph import PRIMITIVES
from kernels.checks import assert_matches_reference, create_linear_problem

EXAMPLES = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "rules.py"))


def create_numpy_optimizer(function, state_count=0):
    """Return a direction function for the reference, which calls `function` on NumPy arrays."""
    state, update_numbers = [], iter(range(1, 10_000))

    def compute_direction(g, W):
        previous = state or [np.zeros_like(g) for _ in range(state_count)]
        result, *state[:] = function(gk.UpdateContext(g.copy(), W.copy(), next(update_numbers)), *previous)
        return result

    return compute_direction


@pytest.mark.parametrize(("batch_size", "sparse"), [(1, False), (8, False), (8, True)])
def test_lion_with_custom_hyperparameters_matches_paper(batch_size, sparse):
    means = [0]

    def compute_lion_direction(g, _):
        means.append(0.95 * means[-1] + 0.05 * g)
        return np.sign(0.8 * means[-2] + 0.2 * g)

    method = gk.Method(
        batch_size, 0.01, gk.Rule.from_function(EXAMPLES["lion"]), {"decay": 0.95, "beta": 0.8}
    )
    assert_matches_reference(
        "softmax", 10, "float64", method, sparse=sparse, compute_direction=compute_lion_direction
    )


def test_adamw_equals_adam_plus_weight_decay():
    adam = reference.ReferenceOptimizer(gk.Method(8, 0.01, gk.RULES["adam"]))
    method = gk.Method(8, 0.01, gk.Rule.from_function(EXAMPLES["adamw"]), {"weight_decay": 0.3})
    assert_matches_reference(
        "logistic", 1, "float32", method, compute_direction=lambda g, W: adam(g, W) + 0.3 * W
    )


def normalize_gradient(at, count):
    """Return NaN where the gradient is zero, as it is in the padding and at a fixed intercept."""
    return at.gradient / abs(at.gradient) + count / 100, count + 1


@pytest.mark.parametrize(("batch_size", "average"), [(8, False), (100, True)])
def test_padding_and_fixed_intercept_are_not_updated(batch_size, average):
    method = gk.Method(batch_size, 0.01, gk.Rule.from_function(normalize_gradient), average=average)
    assert_matches_reference(
        "softmax",
        7,
        "float64",
        method,
        150,
        intercept=False,
        compute_direction=create_numpy_optimizer(normalize_gradient, 1),
    )


@pytest.mark.parametrize("name", [name for name, rule in gk.RULES.items() if rule.graph.is_elementwise])
def test_elementwise_builtin_rules_preserve_zeros(name):
    zeros, rule = np.zeros((1, 1)), gk.RULES[name]
    results = rule.function(gk.UpdateContext(zeros, zeros, 3, zeros, 0.1, 0.1), *rule.create_states(zeros))
    assert not any(result.any() for result in results if result.ndim)


def update_in_place(at, mean, counts, *, beta=0.5):
    alias, previous = mean, mean.copy()
    gradient_weight = beta
    gradient_weight -= 0.25
    mean *= beta
    np.add(mean, gradient_weight * at.gradient, out=mean)
    agrees = (at.gradient * previous > 0) | (at.number == 1)
    gradient = at.gradient
    gradient[~agrees] = 0
    counts[:] = counts + agrees.astype(gradient.dtype) + ((mean > 0) + (previous > 0))
    ratio = np.divide(alias, counts, out=np.zeros_like(mean), where=counts != 0)
    return ratio + at.gradient * (at.number % 3 != 0), mean, counts


def test_in_place_operations_aliases_and_masks_match_numpy():
    assert_matches_reference(
        "logistic",
        1,
        "float64",
        gk.Method(8, 0.1, gk.Rule.from_function(update_in_place)),
        compute_direction=create_numpy_optimizer(update_in_place, 2),
    )


SPECIAL_CASES = {
    "expit": lambda x, y: expit(x),
    "clip": lambda x, y: np.clip(x, -1, 2) + x.clip(min=0),
    "round": lambda x, y: np.round(x, 1),
    "full_like": lambda x, y: np.full_like(x, 3),
    "nan_to_num": lambda x, y: np.nan_to_num(x / 0, posinf=7, neginf=-7),
    "small powers": lambda x, y: x**3 + abs(x) ** -1.5 + y**0,
    "integer powers": lambda x, y: x ** np.rint(y),
    "constant base": lambda x, y: 0.9**x,
}


def apply_function(name, x, y):
    if name in SPECIAL_CASES:
        return SPECIAL_CASES[name](x, y)
    function = getattr(np, name)
    return function(*(x, y)[: getattr(function, "nin", 1)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@np.errstate(all="ignore")
def test_every_function_agrees_with_numpy(dtype, tolerance):
    names = [*dict.fromkeys([*PRIMITIVES, *COMPOSITES, *SPECIAL_CASES])]

    def select_function(at, *, function_index=0):
        x, y, result = at.gradient, at.weights, 0
        for index, name in enumerate(names):
            result = np.where(function_index == index, apply_function(name, x, y), result)
        return result

    # X is the identity, so the labels can make the gradient exactly x.
    x = np.array([0, 0, 1, -1, 2**-20, -(2**-30), 0.25, -0.75, 2.5, -3, 20, -70, 80, -200, 800, 2], dtype)
    w = np.array([0, 2, 1, 3, 0, 0, -0.5, 0.5, -2, -3, 1.5, 4, -1, 0.75, 2, 0], dtype)
    problem = create_linear_problem(eye_array(16, dtype=dtype), w - 8 * x, "squared", intercept=False)
    rule = gk.Rule.from_function(select_function)
    step_size = 2.0**40  # so large that the direction dominates the weight
    descent = gk.Descent(problem, gk.Method(16, 1, rule), np.append(w, 0))
    for index, name in enumerate(names):
        descent.reset_state(method=gk.Method(16, step_size, rule, {"function_index": index}))
        descent.train_until(1)
        expected = w - step_size * apply_function(name, x, w).astype(dtype)
        np.testing.assert_allclose(descent.weights[:16], expected, tolerance, 1e-30, err_msg=name)


def test_editing_a_helper_or_constant_recompiles():
    problem, namespace = create_linear_problem(np.ones((1, 1)), [1.0], "squared"), {"FACTOR": 1}
    exec("def helper(g): return FACTOR * g\ndef rule(at): return helper(at.gradient)", namespace)

    def run_one_update():
        descent = gk.Descent(problem, gk.Method(1, 0.25, gk.Rule.from_function(namespace["rule"])))
        return descent.snapshots([1])[0, 0], descent.method.rule.digest

    results = [run_one_update()]
    for edit in ("FACTOR = 3", "def helper(g): return -g"):
        exec(edit, namespace)
        results.append(run_one_update())
    weights, digests = zip(*results, strict=True)
    assert weights == (0.5, 1.5, -0.5)
    assert len(set(digests)) == 3


def test_rule_metadata_survives_pickling():
    lion = cloudpickle.loads(cloudpickle.dumps(gk.Rule.from_function(EXAMPLES["lion"])))
    assert (lion.name, lion.state_count, lion.defaults) == ("lion", 1, {"beta": 0.9, "decay": 0.99})
    assert lion.is_adaptive
    assert lion == gk.Rule.from_function(EXAMPLES["lion"])
    assert [name for name, rule in gk.RULES.items() if not rule.is_adaptive] == [
        "sgd",
        "momentum",
        "nesterov",
        "svrg",
        "saga",
    ]
    assert all(rule.graph.is_linear != rule.is_adaptive for rule in gk.RULES.values())


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("sgd", {"momentum": 0.95}, "use the rule momentum or nesterov or adam"),
        ("adam", {"beta": 0.9}, "its options are momentum, decay"),
        ("adam", {"decay": 1}, "below 1"),
        ("lion", {"ema": 1}, "below 1"),
        ("sgd", {"clip_norm": -1}, "at least 0"),
        ("soap", {"period": 0}, "at least 1"),
        ("momentum", {"momentum": np.nan}, "finite"),
    ],
)
def test_unknown_or_out_of_range_option_raises_value_error(rule, options, message):
    with pytest.raises(ValueError, match=message):
        gk.Method(1, 0.1, gk.RULES[rule], options)
