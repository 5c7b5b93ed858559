"""The generated code preprocesses the user's data as the study did, and trains a model for raw rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import gdbench
from gdbench.config import DataSpec
from gdbench.data import prepare_arrays, prepare_dataset
from gdbench.report.comparison.findings import generate_training_code
from gdbench.storage.tables import DatasetMetadata, Metadata

SETTINGS = {"batch_size": 32, "step": 0.05, "epochs": 2}
RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(5, 2, (80, 4)).round(2)
CLASSES = np.arange(80) % 2
IMAGES = RNG.integers(0, 256, (80, 3, 2), np.uint8)


def create_houses(row_count, seed):
    rng = np.random.default_rng(seed)
    area, town = rng.normal(900, 200, row_count).round(1), rng.choice(["Aa", "Bree", "Caer", None], row_count)
    price = 1e5 + 40 * area + 9e3 * (town == "Bree") + rng.normal(0, 2e3, row_count)
    area[rng.random(row_count) < 0.05] = np.nan
    return pd.DataFrame({"number": np.arange(row_count), "area": area, "town": town, "price": price})


def generate_code(data, settings=SETTINGS, **meta):
    dataset_metadata = DatasetMetadata(classes=list(data.classes), preparation=data.preparation_script)
    return generate_training_code(
        Metadata(format_version=2, kind="compare", name="", data=dataset_metadata, **meta), settings
    )


def execute_code(code, **namespace):
    exec(code, namespace)
    return namespace


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("label", ["price", "expensive"])
def test_trained_model_has_the_reported_error_on_new_raw_rows(tmp_path, label):
    table, new_table = create_houses(1500, 0), create_houses(1500, 1)
    if label == "expensive":
        for frame in (table, new_table):
            frame["expensive"] = np.where(frame.pop("price") > 1.38e5, "yes", "no")
    table.to_csv(tmp_path / "houses.csv", index=False)
    new_table.to_csv(tmp_path / "new.csv", index=False)
    results = gdbench.compare(
        tmp_path / "houses.csv", label=label, test=tmp_path / "new.csv", batch_sizes=[32], seeds=2
    )
    predicted = execute_code(results.findings.training_code)["model"].predict(new_table[["town", "area"]])
    error = (
        (predicted != new_table[label]).mean()
        if label == "expensive"
        else (predicted - new_table[label]).pow(2).mean() ** 0.5
    )
    assert error == pytest.approx(results.runs["test_error"].median(), rel=0.1)


@pytest.mark.parametrize(
    ("options", "to_storage"),
    [
        ({}, pd.DataFrame),
        ({"loss": "huber"}, np.asarray),
        ({"scale": "none"}, np.asarray),
        ({"pca": 2}, np.asarray),
        ({}, sparse.csr_array),
    ],
)
def test_settings_and_training_code_give_the_winners_model_on_raw_data(options, to_storage):
    features = (NUMBERS - 4) * ([1, 2, 1, 2] if "scale" in options else [0.01, 1, 100, 1e4])
    X, y = to_storage(features), 500 + 30 * (NUMBERS @ [1, -2, 1, 3] + np.sin(np.arange(80)))
    results = gdbench.compare(X, y, test=(X, y), batch_sizes="full", seeds=1, **options)
    pipeline = execute_code(results.findings.training_code, X=X, y=y)["model"]
    for model in (gdbench.fit(X, y, **results.settings), pipeline):
        error = np.mean((model.predict(X) - y) ** 2) ** 0.5
        assert error == pytest.approx(results.runs["test_error"].median(), rel=1e-3)


HOUSES = create_houses(80, 0)
IN_MEMORY_CASES = {
    "arrays": (NUMBERS, CLASSES, {}),
    "a column of row numbers": (np.c_[np.arange(80), NUMBERS], CLASSES, {"drop": [2]}),
    "components": (NUMBERS, CLASSES, {"pca": 2, "ones_column": True}),
    "unscaled": (NUMBERS, CLASSES, {"scale": "none"}),
    "sparse": (sparse.csr_array(np.where(NUMBERS > 5, NUMBERS, 0)), CLASSES, {}),
    "images": (IMAGES, np.eye(2)[CLASSES], {}),
    "a frame with its label": (HOUSES, None, {"label": "price"}),
    "a frame and its label": (HOUSES, HOUSES["price"], {}),
    "an unscaled label": (HOUSES, None, {"label": "price", "standardise_label": False}),
}


@pytest.mark.parametrize("case", IN_MEMORY_CASES)
def test_in_memory_data_is_preprocessed_as_in_the_study(case):
    X, y, options = IN_MEMORY_CASES[case]
    data = prepare_arrays(X, y, DataSpec(**options), "float32", (X, y))
    namespace = execute_code(generate_code(data), X=X, y=y)
    model = getattr(namespace["model"], "regressor_", namespace["model"])
    assert abs(model[0].transform(X) - data.X).max() == 0
    scaler = getattr(namespace["model"], "transformer_", None)
    assert (scaler.scale_[0] if scaler else 1) == pytest.approx(data.label_scale)
    assert namespace["model"].predict(X[:1]).shape == (1,)


@pytest.mark.parametrize("source", ["libsvm", "mnist-5k", "./mnist", 'it\'s "odd"\n.csv'])
def test_file_name_is_escaped_and_has_no_directory(tmp_path, source):
    label = "');raise SystemExit#\nlabel_scaler = 1"
    options = {"source": source if source == "mnist-5k" else str(tmp_path / source)}
    if source == "libsvm":
        dump_svmlight_file(NUMBERS, CLASSES, source)
    elif source != "mnist-5k":
        HOUSES.assign(**{label: CLASSES}).to_csv(source, index=False, encoding="cp1252")
        options |= {"label": label, "encoding": "cp1252", "drop": ["price"]}
    data = prepare_dataset(
        DataSpec(**options, test=None if source == "mnist-5k" else options["source"]), "float32"
    )
    code = generate_code(data, SETTINGS | {"epochs": 1})
    assert tmp_path.name not in code
    namespace = execute_code(code)
    features = namespace["model"][0].transform(namespace["rows"])
    assert features.max() == 1 if source == "mnist-5k" else abs(features - data.X).max() == 0


@pytest.mark.parametrize(("rule", "expected"), [("lion", "lion"), ("mine.py:lion", "'mine.py:lion'")])
def test_custom_rule_is_written_as_it_was_passed(rule, expected):
    data = prepare_arrays(NUMBERS, CLASSES, DataSpec(), "float32")
    assert f"(rule={expected})" in generate_code(data, {"rule": rule}, custom_rules={"lion": rule})


def test_results_without_a_preparation_script_give_no_code():
    assert generate_training_code(Metadata(format_version=1, kind="compare", name=""), SETTINGS) == ""
