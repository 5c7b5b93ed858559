"""weight_decay, clip_norm and ema reach a study's names, budgets, settings and the fitted models."""

import pickle

import numpy as np
import pytest

import gdbench
import gdkernels as gk
from gdbench.execution.variants import VariantPlan, resolve_variants

X = np.random.default_rng(0).normal(size=(200, 5))
y = X[:, 0] + X[:, 1] + np.random.default_rng(1).normal(size=200) > 0


def lion(at, *, weight_decay=0.5):
    return at.gradient + weight_decay * at.weights


def test_options_reach_the_name_the_settings_and_fit():
    options = {"rules": "adamw", "batch_sizes": 32, "clip_norm": 1, "ema": 0.5, "seeds": 2}
    results = gdbench.compare(X, y, tune={"weight_decay": [0.001, 0.002]}, **options)
    assert results.summary["variant"][0] == "adamw batch 32 clip_norm 1 ema 0.5"
    assert any("weight_decay is not part of the cost" in note for note in results.findings.notes)
    settings = results.settings
    assert settings["options"].keys() == {"weight_decay", "clip_norm", "ema"}
    expected = gdbench.fit(X, y, **settings).coef
    keywords = settings.pop("options")
    np.testing.assert_array_equal(
        gdbench.GDClassifier(**settings, **keywords).fit(X, y).model_.coef, expected
    )
    assert (gdbench.fit(X, y, **settings).coef != expected).any()


def test_tuned_option_counts_in_the_estimated_seconds():
    problem, seconds = gk.Problem(X, y, gk.LOSSES["logistic"], gk.Model(5, 1)), []
    for tune in ({}, {"clip_norm": [0, 1]}):
        study = gdbench.Study(sweep={"batch_sizes": [1]}, tune=tune)
        seconds.append(VariantPlan.from_variant(resolve_variants(study)[0], study, problem).update_seconds)
    assert seconds[1] > 2 * seconds[0]


def test_custom_rule_keeps_its_own_option_and_may_share_a_builtin_name():
    rule = gk.Rule.from_function(lion)
    assert gk.Method(1, 1, rule, {"weight_decay": 0.1}).rule is rule
    assert resolve_variants(gdbench.Study(sweep={"rules": ["adam", lion]}))[-1].rule == rule
    with pytest.raises(gdbench.InputError, match="both named lion"):
        resolve_variants(gdbench.Study(variants=[{"rule": "lion"}, {"rule": lion, "batch_size": 8}]))


@pytest.mark.parametrize("rule", ["prodigy", "lamb", "schedule-free-adamw"])
def test_automatic_fit_converges_and_pickles(rule):
    model = pickle.loads(pickle.dumps(gdbench.fit(X, y, "logistic", rule=rule)))
    np.testing.assert_allclose(model.coef, gdbench.fit(X, y, "logistic").coef, atol=0.02)
