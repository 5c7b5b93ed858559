"""The scikit-learn estimators."""

import inspect
import pickle

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import gdbench
from gdbench import GDClassifier, GDRegressor

X = np.random.default_rng(0).standard_normal((120, 4))
LABELS = np.where(X[:, 0] > X[:, 1], "up", "down")


@pytest.mark.parametrize("estimator", [GDClassifier(), GDRegressor()], ids=repr)
def test_estimator_passes_scikit_learn_checks(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    assert [
        (result["check_name"], result["exception"]) for result in results if result["status"] == "failed"
    ] == []
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("estimator", [GDClassifier, GDRegressor])
def test_estimator_has_keywords_and_defaults_of_fit(estimator):
    _, _, *keywords, _ = inspect.signature(gdbench.fit).parameters.values()
    defaults = estimator().get_params()
    overrides = {name: defaults[name] for name in ("loss", "trace")}
    assert defaults == {keyword.name: keyword.default for keyword in keywords} | overrides


def test_estimator_matches_fit():
    settings = {"loss": "logistic", "batch_size": 8, "step": 0.1, "rule": "momentum", "start": "constant"}
    estimator = pickle.loads(pickle.dumps(GDClassifier(**settings).fit(X, LABELS)))
    model = gdbench.fit(X, LABELS, **settings)
    np.testing.assert_array_equal(estimator.coef_, model.coef)
    np.testing.assert_array_equal(estimator.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("loss", ["softmax", "logistic"])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"up": 3}])
def test_binary_classifier_matches_logistic_regression(loss, class_weight):
    rng = np.random.default_rng(1)
    y, sample_weight = np.where(X[:, 0] + rng.standard_normal(120) > 0.5, "up", "down"), rng.random(120)
    expected = LogisticRegression(C=1e12, tol=1e-10, class_weight=class_weight).fit(X, y, sample_weight)
    estimator = GDClassifier(loss=loss, class_weight=class_weight).fit(X, y, sample_weight)
    np.testing.assert_allclose(estimator.coef_, expected.coef_, atol=1e-5, strict=True)
    np.testing.assert_allclose(estimator.intercept_, expected.intercept_, atol=1e-5, strict=True)
    np.testing.assert_allclose(
        estimator.decision_function(X), expected.decision_function(X), atol=1e-4, strict=True
    )


def test_grid_search_over_pipeline_selects_network():
    y = X[:, 0] * X[:, 1] > 0
    pipeline = make_pipeline(StandardScaler(), GDClassifier(loss="logistic"))
    search = GridSearchCV(pipeline, {"gdclassifier__hidden": [(), (24,)]}, cv=2).fit(X, y)
    assert (search.best_params_, search.score(X, y) > 0.9) == ({"gdclassifier__hidden": (24,)}, True)
    assert not hasattr(search.best_estimator_[-1], "coef_")


@pytest.mark.parametrize(
    ("estimator", "rows", "message"),
    [
        (GDRegressor(loss="softmax"), X, "squared"),
        (GDClassifier(loss="squared"), X, "logistic"),
        (GDRegressor(), np.ma.masked_greater(X, 2), "masked"),
    ],
)
def test_invalid_loss_or_input_is_rejected(estimator, rows, message):
    with pytest.raises(gdbench.InputError, match=message):
        estimator.fit(rows, X[:, 0] > 0)
