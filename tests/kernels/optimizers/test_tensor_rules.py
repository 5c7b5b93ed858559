"""Rules on whole tensors, against the same functions on NumPy arrays, the papers' formulas and optax."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

import gdkernels as gk
from gdkernels.optimizers.rules import call_rule

EXAMPLES = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "rules.py"))


def create_problem(widths, dtype="float64", is_sparse=False, intercept=True, row_count=60, l2=0.01):
    """Return a problem and its initial weights."""
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(row_count, widths[0])) * (rng.random((row_count, widths[0])) < 0.7)).astype(dtype)
    y = rng.integers(max(2, widths[-1]), size=row_count)
    model = gk.Model(widths[0], widths[-1], widths[1:-1], intercept)
    loss = gk.LOSSES["softmax" if widths[-1] > 1 else "logistic"]
    problem = gk.Problem(csr_array(X) if is_sparse else X, y, loss, model, l2)
    return problem, rng.normal(0, 0.3, model.size).astype(dtype).astype(float)


def compute_gradients(problem, tensors, method, update):
    """Return the gradient of each tensor on the batch of the zero-based `update`, without shuffling."""
    bounds = gk.compute_batch_bounds(problem.row_count, method.batch_size)
    rows = slice(*bounds[update % (len(bounds) - 1) :][:2])

    def compute_residuals(scores):
        if scores.shape[1] == 1:
            return 1 / (1 + np.exp(-scores)) - problem.y[rows, None]
        exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
        one_hot = np.eye(scores.shape[1])[problem.y[rows].astype(int)]
        return exponentials / exponentials.sum(axis=1, keepdims=True) - one_hot

    layers = list(zip(tensors[::2], tensors[1::2], strict=True))
    gradients = problem.model.compute_gradient(layers, problem.X[rows], compute_residuals)
    return [g for (W, _), (gW, gb) in zip(layers, gradients, strict=True) for g in (gW + problem.l2 * W, gb)]


def flatten_tensors(tensors):
    return np.concatenate([*tensors[::2], *tensors[1::2]], axis=None)


@np.errstate(all="ignore")
def run_on_arrays(problem, weights, method, update_count):
    """Return the evaluated weights after calling the rule's function on NumPy arrays."""
    rule, tensors, history = method.rule, problem.model.list_tensors(weights), []
    states = [rule.create_states(tensor) for tensor in tensors]
    function = partial(rule.function, **dict(zip(rule.defaults, method.option_values, strict=True)))

    def create_arguments(i):
        at = gk.UpdateContext(gradients[i].copy(), tensors[i], update + 1, step=np.float64(step))
        return [at, *map(np.copy, states[i])]

    for update in range(update_count):
        gradients, step = (
            compute_gradients(problem, tensors, method, update),
            method.compute_step_size(update),
        )
        results = call_rule(function, len(tensors), create_arguments)
        states = [result[1:] for result in results]
        tensors = [
            tensor - step * result[0] if tensor.ndim == 2 or problem.model.intercept else tensor
            for tensor, result in zip(tensors, results, strict=True)
        ]
        named_states = [dict(zip(rule.initializers, row, strict=True)) for row in states]
        history.append([row.get("evaluated", w) for row, w in zip(named_states, tensors, strict=True)])
    history = [flatten_tensors(tensors) for tensors in history]
    return np.mean(history, axis=0) if method.average else history[-1]


def assert_matches_arrays(problem, weights, method, update_count=25, thread_count=1, tolerance=1e-9):
    descent = gk.Descent(problem, method, weights, thread_count=thread_count)
    np.testing.assert_array_equal(descent.weights, weights)
    expected = run_on_arrays(problem, weights, method, update_count)
    assert abs(expected - weights).max() > 100 * tolerance
    descent.train_until(3)
    descent.reset_state()
    np.testing.assert_allclose(descent.snapshots([2, update_count])[1], expected, rtol=0, atol=tolerance)
    return descent


def create_method(rule, step=0.01, options=None, batch_size=20, **keywords):
    rule = gk.RULES[rule] if isinstance(rule, str) else gk.Rule.from_function(rule)
    return gk.Method(batch_size, step, rule, options or {}, shuffle=False, **keywords)


NETWORK = (21, 9, 11, 3)  # Muon iterates on the Gram matrix of the first layer, and on the tall second one
OPTAX_CASES = [
    ("adamw", 0.01, {"weight_decay": 0.1}),
    ("adamw", 0.01, {"weight_decay": 0.1, "clip_norm": 0.5}),
    ("lion", 0.003, {"weight_decay": 0.1}),
    ("lamb", 0.01, {"weight_decay": 0.1}),
    ("prodigy", 1, {"weight_decay": 0.1}),
    ("schedule-free-adamw", 0.01, {"weight_decay": 0.1}),
    ("muon", 0.01, {"weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "step", "options"), OPTAX_CASES)
def test_builtin_rule_matches_arrays_and_optax(name, step, options):
    (problem, weights), method = create_problem(NETWORK), create_method(name, step, options)
    descent = assert_matches_arrays(problem, weights, method, 50)
    jax = pytest.importorskip("jax")
    pytest.importorskip("optax")
    from speed.peers.optax_reference import create_optimizer

    with jax.enable_x64(True):
        optimizer, evaluate = create_optimizer(name, step, **options)
        tensors = problem.model.list_tensors(weights)
        state, compute_changes = optimizer.init(tensors), jax.jit(optimizer.update)
        for update in range(50):
            changes, state = compute_changes(
                compute_gradients(problem, tensors, method, update), state, tensors
            )
            tensors = [tensor + np.asarray(change) for tensor, change in zip(tensors, changes, strict=True)]
        np.testing.assert_allclose(
            descent.weights, flatten_tensors(evaluate(state, tensors)), rtol=0, atol=1e-8
        )


def iterate_soap_directions(shape, beta=0.95, period=10):
    """Receive each gradient of one matrix, and yield its direction by Algorithm 3 of Vyas et al."""
    g = yield
    L, R, M, V = (1 - beta) * g @ g.T, (1 - beta) * g.T @ g, 0, 0
    QL, QR = (np.linalg.eigh(moment)[1][:, ::-1] for moment in (L, R))
    g = yield np.zeros(shape)
    for t in range(1, 1000):
        M, V = beta * M + (1 - beta) * g, beta * V + (1 - beta) * (QL.T @ g @ QR) ** 2
        direction = QL @ (QL.T @ M @ QR / (1 - beta**t) / (np.sqrt(V / (1 - beta**t)) + 1e-8)) @ QR.T
        L, R = beta * L + (1 - beta) * g @ g.T, beta * R + (1 - beta) * g.T @ g
        if t % period == 0:
            QL, QR = np.linalg.qr(L @ QL)[0], np.linalg.qr(R @ QR)[0]
        g = yield direction


def test_soap_matches_paper():
    # With at most one zero eigenvalue, the eigenvectors are unique up to their signs.
    (problem, weights), method = create_problem((10, 9, 9), l2=0.1), create_method("soap")
    tensors = problem.model.list_tensors(weights)
    generators = {index: iterate_soap_directions(tensors[index].shape) for index in (0, 2)}
    moments = {index: np.zeros((2, len(tensors[index]))) for index in (1, 3)}
    for generator in generators.values():
        next(generator)
    for t in range(50):
        for index, g in enumerate(compute_gradients(problem, tensors, method, t)):
            if index in generators:
                tensors[index] = tensors[index] - 0.01 * generators[index].send(g)
            elif t:
                moments[index] = 0.95 * moments[index] + 0.05 * np.array([g, g * g])
                mean, squares = moments[index] / (1 - 0.95**t)
                tensors[index] = tensors[index] - 0.01 * mean / (np.sqrt(squares) + 1e-8)
    trained = gk.Descent(problem, method, weights).snapshots([50])[0]
    np.testing.assert_allclose(trained, flatten_tensors(tensors), rtol=0, atol=1e-8)


def test_common_options_match_their_formulas():
    problem, weights = create_problem((9, 3))
    options = {"weight_decay": 0.3, "clip_norm": 0.4, "ema": 0.8}
    method = create_method("momentum", 0.1, options, schedule="linear", horizon=25)
    (W, b), velocities, average, norms = problem.model.list_tensors(weights), [0, 0], 0, []
    for t in range(20):
        gradients, step = compute_gradients(problem, [W, b], method, t), 0.1 * (1 - t / 25)
        norms.append(np.linalg.norm(flatten_tensors(gradients)))
        velocities = [
            0.9 * v + g * min(1, 0.4 / norms[-1]) for v, g in zip(velocities, gradients, strict=True)
        ]
        W, b = W - step * (velocities[0] + 0.3 * W), b - step * velocities[1]
        average = 0.8 * average + 0.2 * flatten_tensors([W, b])
    assert min(norms) < 0.4 < max(norms)
    trained = gk.Descent(problem, method, weights).snapshots([20])[0]
    np.testing.assert_allclose(trained, average / (1 - 0.8**20), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "widths", "keywords"),
    [
        ("cautious_adamw", (37, 1), {"is_sparse": True, "intercept": False}),
        ("lars", (37, 7), {}),
        ("adafactor", (37, 7), {}),
        ("adafactor", (13, 70, 1), {"is_sparse": True}),
        ("shampoo", (13, 2), {"is_sparse": True}),
    ],
)
def test_example_rule_matches_arrays(name, widths, keywords):
    assert_matches_arrays(*create_problem(widths, **keywords), create_method(EXAMPLES[name]))


def use_array_functions(at, scale=np.linalg.norm, first=np.copy, second=np.ones_like):
    g = at.gradient.reshape(len(at.gradient), -1)
    u, s, vh = np.linalg.svd(g, full_matrices=False)
    direction = u @ np.diag(np.sqrt(s)) @ vh + g.max(axis=0) - np.min(g, axis=1, keepdims=True) + g.std()
    direction += np.trace(g.T @ g) + np.diag(g @ g.T)[:, None] + (g > 0.1).any() + np.linalg.norm(g, axis=0)
    direction = direction.reshape(at.gradient.shape) + np.vdot(first, second) / at.total(abs(second))
    return direction / (scale + at.layer), 0.9 * scale + at.step, second, first + at.gradient


@pytest.mark.parametrize("widths", [(11, 5), (6, 9, 3)])
def test_array_functions_and_swapped_states_match_arrays(widths):
    assert_matches_arrays(*create_problem(widths), create_method(use_array_functions, 0.003), 10)


@pytest.mark.parametrize(("name", "batch_size"), [("schedule-free-adamw", 1), ("lamb", 1), ("lamb", 60)])
def test_averaging_and_ema_with_fixed_intercept_and_finished_schedule(name, batch_size):
    method = create_method(name, 0.01, {"ema": 0.5}, batch_size, average=True, schedule="linear", horizon=15)
    assert_matches_arrays(*create_problem((9, 3), intercept=False), method)


@pytest.mark.parametrize(("name", "options"), [("muon", {"clip_norm": 0.5}), ("schedule-free-adamw", {})])
def test_threads_in_float32_match_arrays(name, options):
    problem, weights = create_problem((300, 70, 3), "float32", row_count=600)
    method = create_method(name, 0.002, options, batch_size=300)
    descent = assert_matches_arrays(problem, weights, method, 6, thread_count=2, tolerance=2e-5)
    assert descent.thread_count == 2


def test_lazy_sparse_updates_take_weight_decay_but_not_clipping():
    problem, weights = create_problem((5, 1))
    X = csr_array((problem.X[:, 0], (np.arange(60), np.arange(60) * 7)), shape=(60, 3000))
    problem, weights = gk.Problem(X, problem.y, problem.loss, gk.Model(3000, 1), 0.01), np.full(3001, 0.1)
    for options, is_lazy in (({"weight_decay": 0.2}, True), ({"clip_norm": 0.1}, False)):
        descent = assert_matches_arrays(
            problem, weights, create_method("momentum", 0.1, options, batch_size=2)
        )
        assert descent.spec.deferred == is_lazy


def test_clipped_svrg_converges_to_the_optimum():
    problem, weights = create_problem((9, 3), l2=0.5)
    trained = gk.Descent(problem, create_method("svrg", 0.3, {"clip_norm": 0.02}), weights).snapshots([2000])[
        0
    ]
    gradients = compute_gradients(problem, problem.model.list_tensors(trained), gk.Method(60, 1), 0)
    assert abs(flatten_tensors(gradients)).max() < 1e-9


def test_diverged_factorization_gives_nan_weights():
    problem, weights = create_problem((10, 9, 9), l2=0.1)
    assert np.isnan(gk.Descent(problem, create_method("soap"), weights * np.nan).snapshots([12])).all()


def test_estimates_count_the_work_of_the_graph():
    problem, _ = create_problem((784, 128, 10), "float32")
    seconds = {name: gk.update_seconds(problem, create_method(name)) for name in ("adamw", "muon", "soap")}
    assert 10 * seconds["adamw"] < seconds["muon"] < seconds["soap"]
    assert gk.update_seconds(problem, create_method("soap", options={"period": 1})) > 3 * seconds["soap"]


def test_grid_refuses_rules_whose_lanes_would_interact():
    problem, _ = create_problem((9, 3))
    methods = [create_method(name) for name in ("lamb", "prodigy", "schedule-free-adamw", "soap")]
    methods += [create_method("sgd", options={name: 0.5}) for name in ("clip_norm", "ema")]
    methods.append(create_method(lambda at: at.gradient / (1 + at.step)))
    assert all(gk.estimate_grid_seconds(problem, method, 4) == np.inf for method in methods)
    method = create_method("adamw", options={"weight_decay": 0.5})
    grid = gk.GridDescent(problem, method, [0.1, 0.01]).snapshots([9])[0]
    np.testing.assert_allclose(grid[1], gk.Descent(problem, method).snapshots([9])[0], atol=1e-12)


def test_unsupported_model_or_size_is_refused():
    problem, _ = create_problem((9, 3))
    assert "needs a hidden layer" in gk.get_unsupported_reason(problem, create_method("muon"))
    wide = gk.Problem(csr_array((60, 200_000)), problem.y, problem.loss, gk.Model(200_000, 3))
    assert gk.get_unsupported_reason(wide, create_method("soap")) is None
    assert "line" in gk.get_unsupported_reason(wide, create_method(EXAMPLES["shampoo"]))
