"""The paths experiment, against plain NumPy."""

from itertools import pairwise

import numpy as np
import pytest

import gdbench


@pytest.fixture(scope="module")
def paths():
    return gdbench.reproduce("paths")


def get_training_points(results):
    return np.array(results.meta["line"]["x"]), np.array(results.meta["line"]["y"])


def get_weight_path(results, variant):
    run = results.runs.set_index("variant")["run"][variant]
    return results.traces.loc[results.traces["run"] == run, ["coef", "coef_2"]].to_numpy()


@pytest.mark.parametrize(
    ("part", "variant", "step_size"),
    [
        (None, "full batch", 0.08),
        ("unscaled", "full batch", 0.005),
        ("rules", "plain", 0.057),
        ("rules", "momentum", 0.025),
        ("rules", "Adam", 0.4),
    ],
)
def test_full_batch_path_matches_numpy_reference(paths, part, variant, step_size):
    results = paths.parts[part] if part else paths
    (X, y), path = get_training_points(results), get_weight_path(results, variant)
    weights, velocity, second_moment = np.zeros((3, 2))
    for update, stored_weights in enumerate(path, 1):
        np.testing.assert_allclose(stored_weights, weights, atol=1e-9)
        gradient = 2 * X.T @ (X @ weights - y) / len(y)
        velocity, second_moment = 0.6 * velocity + gradient, 0.999 * second_moment + 0.001 * gradient**2
        adam = 0.4 * velocity / (1 - 0.6**update) / (np.sqrt(second_moment / (1 - 0.999**update)) + 1e-8)
        weights = weights - step_size * {"momentum": velocity, "Adam": adam}.get(variant, gradient)
    assert len(path) > 30


def test_per_sample_update_uses_gradient_of_one_row(paths):
    (X, y), path = get_training_points(paths), get_weight_path(paths, "per-sample")
    for before, after in pairwise(path):
        candidates = before - 0.08 * 2 * X * (X @ before - y)[:, None]
        assert np.abs(candidates - after).max(axis=1).min() < 1e-9


def test_only_scaled_paths_reach_the_minimum(paths):
    assert "full batch, mini-batch and per-sample came near the minimum" in paths.headline
    unscaled, rules = paths.findings.details
    assert "full batch, mini-batch and per-sample did not come near" in unscaled
    assert "plain, momentum and Adam came near" in rules


def test_seed_changes_only_stochastic_paths(paths):
    reseeded = gdbench.reproduce("paths", seed=1)
    np.testing.assert_allclose(get_weight_path(reseeded, "full batch"), get_weight_path(paths, "full batch"))
    assert not np.allclose(get_weight_path(reseeded, "per-sample"), get_weight_path(paths, "per-sample"))


@pytest.mark.parametrize("step_size", [3, 1e200])
def test_diverging_paths_are_reported_and_drawn(step_size):
    results = gdbench.reproduce("paths", step=step_size)
    assert results.headline.endswith("full batch, mini-batch and per-sample diverged.")
    assert results._repr_html_().count("<figure") == 3


def test_page_animates_every_path_without_javascript(paths, tmp_path):
    page = (paths.save(tmp_path / "paths") / "report.html").read_text(encoding="utf-8")
    assert page.count('class="trail"') == 3 + 6 + 3
    assert "<script" not in page
    assert len(page.encode()) < 300_000
    figure_names = {file.stem for file in (tmp_path / "paths" / "figures").glob("*.png")}
    assert figure_names == {"paths", "scaling", "rules"}
    assert gdbench.load(tmp_path / "paths").findings.details == paths.findings.details


def test_other_data_source_raises_input_error():
    with pytest.raises(gdbench.InputError, match="plane"):
        gdbench.run({"kind": "paths", "data": {"source": "line"}, "variants": [{"step": 0.1}]})
