"""The SIMD element-wise functions against NumPy's."""

import numpy as np
import pytest

from gdkernels.jit import Kernel, register_emitter
from gdkernels.simd import exp, log, loop


@register_emitter
def _emit_exp_and_log(x, exps, logs, count):
    for offset in loop(0, count, 4):
        exps[offset], logs[offset] = exp(x.load(offset, 4)), log(x.load(offset, 4))


@Kernel
def compute_exp_and_log(spec, x, exps, logs, count):
    _emit_exp_and_log(x, exps, logs, count)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-6), ("float64", 2e-14)])
def test_exp_and_log_match_numpy(dtype, tolerance):
    x = np.array([np.linspace(-59, 59, 4_000), np.geomspace(1e-30, 1e30, 4_000)], dtype)
    exps, logs = np.empty((2, *x.shape), dtype)
    arguments = dtype, x.ravel(), exps.ravel(), logs.ravel(), x.size
    compute_exp_and_log.compile(*arguments)(*arguments)
    np.testing.assert_allclose(exps[0], np.exp(x[0].astype(float)), rtol=tolerance)
    np.testing.assert_allclose(logs[1], np.log(x[1].astype(float)), rtol=tolerance)


def compute_formula(z, y):
    """Return a formula with boolean arithmetic, two constant branches, powers and a scalar label."""
    hinge = np.where(z * y < 1, -1, 0) + 2 * (z > y) - 0.3 + np.where(y > 0, 1.5, z)
    return hinge + np.sign(z) * (z - y) ** 2 + 2**z + abs(z) ** 1.3 + np.clip(z, None, 1) + np.log1p(z * z)


@register_emitter
def _emit_formula(z, y):
    z[0] = compute_formula(z.load(0, 4), y[0])


@Kernel
def apply_formula(spec, z, y):
    _emit_formula(z, y)


def test_numpy_formula_matches_on_vectors():
    z, y = np.array([-2, 0, 0.7, 3], np.float32), np.array([0.5], np.float32)
    expected = compute_formula(z, y[0])
    apply_formula.compile("float32", z, y)("float32", z, y)
    np.testing.assert_allclose(z, expected, rtol=1e-6)
