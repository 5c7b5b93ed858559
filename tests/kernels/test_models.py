"""Model's NumPy methods: gradients, weight formats and initialization."""

import subprocess
import sys

import numpy as np
import pytest
from scipy.sparse import csr_array

import gdkernels as gk
import reference

PARAMETRIZE_HIDDEN = pytest.mark.parametrize("hidden", [(), (5,), (4, 3)])


@PARAMETRIZE_HIDDEN
@pytest.mark.parametrize("convert_matrix", [np.asarray, csr_array])
def test_gradient_matches_finite_differences(hidden, convert_matrix):
    X, y = reference.generate_data(30, 6, 3, "softmax")
    model, loss = gk.Model(6, 3, hidden), gk.LOSSES["softmax"]
    weights = np.random.default_rng(0).normal(0, 0.5, model.size)
    gradient = model.compute_gradient(
        model.layers(weights), convert_matrix(X), lambda z: loss.compute_residuals(z, y)
    )
    perturbations = 1e-6 * np.eye(model.size)
    above, below = (
        [loss.compute_losses(model.compute_scores(w, X), y).mean() for w in weights + h]
        for h in (perturbations, -perturbations)
    )
    np.testing.assert_allclose(model.flatten_layers(gradient), np.subtract(above, below) / 2e-6, atol=1e-8)
    float32_inputs = model.layers(weights.astype(np.float32)), convert_matrix(X.astype(np.float32))
    assert model.compute_gradient(*float32_inputs, np.sign)[0][0].dtype == np.float32


@PARAMETRIZE_HIDDEN
def test_weight_formats_round_trip(hidden):
    model = gk.Model(6, 3, hidden)
    weights = np.arange(float(model.size))
    np.testing.assert_array_equal(model.flatten_layers(model.layers(weights)), weights)
    np.testing.assert_array_equal(model.from_solver_format(model.to_solver_format(weights)), weights)
    assert model.compute_penalty(weights) == sum((matrix**2).sum() for matrix, _ in model.layers(weights)) / 2
    np.testing.assert_array_equal(
        model.compute_scores(model.create_constant_weights([1, 2, 3]), np.eye(6)), [[1, 2, 3]] * 6
    )


def test_network_uses_he_initialization():
    model = gk.Model(200, 2, (300,))
    (hidden_matrix, biases), (output_matrix, intercepts) = model.layers(
        model.initialize_weights([1, 2], seed=3)
    )
    assert (hidden_matrix.std(), output_matrix.std()) == pytest.approx(
        ((2 / 200) ** 0.5, (2 / 300) ** 0.5), rel=0.1
    )
    assert not biases.any()
    assert list(intercepts) == [1, 2]
    assert (model.initialize_weights(0, 3) == model.initialize_weights(0, 3)).all()
    assert (model.initialize_weights(0, 3) != model.initialize_weights(0, 4)).any()


@pytest.mark.parametrize("width", [0, -1, 2.5, True, "8"])
def test_invalid_width_raises_value_error(width):
    with pytest.raises(ValueError, match="width"):
        gk.Model(3, 1, (width,))


def test_numpy_definitions_do_not_import_llvmlite():
    script = "import sys, gdkernels as gk; gk.LOSSES, gk.RULES, gk.SCHEDULES, gk.Model(1, 1), gk.Method(1, 1)"
    subprocess.run([sys.executable, "-c", f"{script}; assert 'llvmlite' not in sys.modules"], check=True)
