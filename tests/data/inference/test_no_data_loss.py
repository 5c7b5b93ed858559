"""Inference removes a row or a column only on proof, and raises InputError where a value is ambiguous."""

import io
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

import gdbench
from gdbench.config import DataSpec
from gdbench.data import Preparer, loading, pipeline, prepare_arrays, read
from gdbench.errors import InputError

RNG = np.random.default_rng(0)
ROWS = np.arange(48)
VALUES = RNG.normal(0, 30, 48).round(2)
FRAME = pd.DataFrame({"a": RNG.normal(size=48).round(3), "b": VALUES, "label": np.resize(["no", "yes"], 48)})


def create_csv(**columns):
    return FRAME.assign(**columns).to_csv(index=False)


@pytest.fixture
def read_text(write_file):
    return lambda text, **options: read(write_file("t.csv", text), **options)


FACTORIAL = pd.DataFrame([*itertools.product([-1, 1], repeat=3), *[(0, 0, 0)] * 4], columns=list("abc")) + 5
DATA_ONLY_TABLES = {
    "class named average": FRAME.assign(label=np.repeat(["good", "poor", "average"], [20, 20, 8])),
    "keyword beside gaps": FRAME.assign(
        rating=np.where(ROWS % 9, "low", "above average"), a=FRAME["a"].where(ROWS % 9 > 0)
    ),
    "center points": FACTORIAL.assign(label=[1, 2, 3, 4, 6, 7, 8, 9, 5, 5, 5, 5]),
    "center points named mean": FACTORIAL.assign(label=["corner"] * 8 + ["mean"] * 4),
    "category named total": pd.DataFrame(
        {"a": 1 + ROWS % 5 // 2, "label": np.resize(["part", "part", "total"], 48)}
    ),
    "name with a keyword": pd.DataFrame({"name": [*"abcdef", "Max Roe"], "a": 1, "label": [0, 1] * 3 + [1]}),
    "total that is no sum": FRAME.assign(site=np.where(ROWS == 47, "Total", "east")),
    "class without features": FRAME[["label", "a", "b"]].assign(
        a=np.where(ROWS, 1, np.nan), b=np.where(ROWS, 2, np.nan)
    ),
}


@pytest.mark.parametrize("table", DATA_ONLY_TABLES)
def test_data_rows_are_never_skipped(read_text, table):
    frame = DATA_ONLY_TABLES[table]
    assert read_text(frame.to_csv(index=False))[1].tolist() == frame["label"].tolist()


@pytest.mark.parametrize(
    ("values", "label"),
    [
        (ROWS + 1, ROWS / 9 + RNG.normal(size=48)),
        (RNG.permutation(48) + 1, ROWS // 24),
        (ROWS + 18, ROWS // 24),
        (10 * ROWS, ROWS // 24),
    ],
    ids=["time index", "rank", "age", "dose"],
)
def test_unique_integers_are_features(load_file, values, label):
    assert load_file(create_csv(b=values, label=label)).feature_names == ("a", "b")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", RNG.permutation(48)),
        ("number", ROWS),
        ("code", ROWS % 2 + 7),
        ("remark", [f"text {row}" for row in ROWS]),
        ("day", pd.date_range("2024-01-01", periods=48)),
    ],
)
def test_keep_overrides_an_exclusion(load_file, name, values):
    text = create_csv(**{name: values})
    assert load_file(text).feature_names == ("a", "b")
    data = load_file(text, keep=name, test=text)
    assert data.feature_names[2].startswith(name)
    np.testing.assert_array_equal(data.X_test, data.X)


def test_repeated_text_with_many_values_is_a_feature():
    frame = pd.DataFrame({"town": [f"t{row % 150}" for row in range(900)], "label": np.arange(900) % 7})
    assert prepare_arrays(frame, None, DataSpec(), "float64").X.shape[1] == 150


@pytest.mark.parametrize("classes", [["C", "G", "c", "g"], ["MW", "mW"]])
def test_common_symbols_stay_distinct(load_file, classes):
    assert load_file(create_csv(label=np.resize(classes, 48))).classes == tuple(classes)


@pytest.mark.parametrize(
    ("classes", "message", "options"),
    [
        (["250.1", "250.10", "401.9"], "'250.1' and '250.10'.* --loss softmax", {"loss": "softmax"}),
        (["MPa", "mPa"], "'MPa' and 'mPa'.* --keep 'label'", {"keep": "label"}),
        (["Asia", "NA"], "'NA' in 24 of 48 rows.* --keep 'label'", {"keep": "label"}),
    ],
)
def test_ambiguous_classes_require_an_option(load_file, classes, message, options):
    text = create_csv(label=np.resize(classes, 48))
    with pytest.raises(InputError, match=message):
        load_file(text)
    data = load_file(text, test=text, **options)
    assert (data.classes, data.y_test.tolist()) == (tuple(classes), (ROWS % len(classes)).tolist())


def test_unquoted_na_among_quoted_strings_is_missing(read_text):
    text = create_csv(label=np.resize(["no", "yes", "NA"], 48))
    assert len(read_text(text.replace("no", '"no"').replace("yes", '"yes"'))[1]) == 32


@pytest.mark.parametrize(
    "format_value",
    [
        "{} kg".format,
        "{}%".format,
        "'{}".format,
        lambda value: f"({-value})" if value < 0 else f"{value}",
        lambda value: f"(${-value})" if value < 0 else f"${value}",
        lambda value: f"R$ {value}".replace(".", ","),
    ],
    ids=["unit", "percent", "apostrophe", "accounting", "accounting with currency", "real"],
)
def test_formatted_numbers_are_parsed(read_text, format_value):
    cells = list(map(format_value, VALUES))
    rows, labels = read_text(FRAME.assign(b=cells, label=cells).to_csv(index=False))
    assert rows["b"].tolist() == labels.tolist() == VALUES.tolist()


@pytest.mark.parametrize(("marker", "period"), [("unknown", 3), ("-999", 10), ("9999", 10), ("<0.5", 10)])
def test_undeclared_marker_requires_na_values(load_file, read_text, marker, period):
    missing_mask = ROWS % period < 2
    text = create_csv(b=np.where(missing_mask, marker, VALUES.astype(str)))
    with pytest.raises(InputError, match=f"row 1, column 'b': '?{marker}.*--na-values.*--keep"):
        load_file(text)
    rows, _ = read_text(text, na_values=f"other,{marker}")
    np.testing.assert_array_equal(rows["b"], np.where(missing_mask, np.nan, VALUES))
    assert load_file(text, keep="b").feature_names[1].startswith("b")


def test_na_values_apply_to_arrays_without_modifying_them():
    X, y = np.c_[np.where(ROWS, VALUES, -999), FRAME["a"]], np.where(ROWS == 5, -999, VALUES + 0.5)
    with pytest.raises(InputError, match="--na-values=-999"):
        prepare_arrays(X, y, DataSpec(), "float64")
    rows, labels = read(X, y, na_values=-999)
    assert (len(labels), rows.isna().sum().tolist(), X[0, 0]) == (47, [1, 0], -999)


@pytest.mark.parametrize("cells", [["50%", "0.5"], [f"{row} {'kg' if row % 2 else 'lb'}" for row in ROWS]])
def test_mixed_units_raise_input_error(load_file, cells):
    with pytest.raises(InputError, match=r"row \d, column 'b': .* unlike other values"):
        load_file(create_csv(b=np.resize(cells, 48)))


def test_intervals_are_categories(load_file):
    assert len(load_file(create_csv(b=[f"({row % 6},{row % 6 + 1}]" for row in ROWS])).feature_names) == 7


def test_spreadsheet_error_is_missing(read_text):
    assert read_text(create_csv(b=np.where(ROWS, VALUES.astype(str), "#NAME?")))[0]["b"].isna().sum() == 1


def test_number_format_is_fitted_once(load_file):
    train, test = "a;b;label\n" + "1.100;0,5;x\n2.200;1,5;y\n" * 3, "a;b;label\n1.100;3;x\n"
    assert load_file(train, test=test, scale="none").X_test.tolist() == [[1100, 3]]
    train_rows, test_rows = (pd.read_csv(io.StringIO(text), sep=";", dtype=str) for text in (train, test))
    assert Preparer(drop="label", scale="none").fit(train_rows).transform(test_rows).tolist() == [[1100, 3]]
    with pytest.raises(InputError, match="'3' is not a number in '%'"):
        load_file(train.replace(",5", "%"), test=test)


def test_late_decimal_comma_applies_to_all_columns(read_text):
    assert read_text("a;b;label\n" + "1.100;2;x\n" * 90 + "2.200;1,5;y\n")[0]["a"].max() == 2200


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(index=False, sep="\t").replace("\tyes", "\t\tyes", 5),
        "a,b\n" + FRAME[["label", "a", "b"]].to_csv(index=False, header=False),
        FRAME.to_csv(index=False, sep=";", decimal=",").replace("\n", ";;\n").replace("label;;", "label,,"),
    ],
    ids=["doubled tab", "class as row name", "padded with commas"],
)
def test_irregular_delimiters_are_read(read_text, text):
    rows, labels = read_text(text, label="label" if "label" in text else 0)
    pd.testing.assert_frame_equal(rows.assign(label=labels), FRAME)


def test_raw_dataset_is_picklable_and_reusable(write_file):
    spec = DataSpec(source=write_file("t.csv", create_csv(id=ROWS, site=np.resize(list("pqr"), 48))))
    raw = loading._read_from_path(spec)
    digests = [
        pipeline.build_dataset(source, DataSpec(seed=seed), "float64", "").digest
        for source, seed in ((raw, 0), (raw, 1), (raw, 0), (pickle.loads(pickle.dumps(raw)), 0))
    ]
    assert digests[0] == digests[2] == digests[3] != digests[1]


def test_printed_results_list_the_exclusions():
    results = gdbench.compare(FRAME.assign(id=ROWS), batch_sizes="full", step=0.1, seeds=1, epochs=1)
    assert "Excluded as row numbers or IDs: 'id'" in repr(results)


@pytest.mark.parametrize("cell", ["", "2024-01-01"])
def test_excluded_column_is_not_parsed_in_the_test_file(load_file, cell):
    data = load_file(create_csv(other=cell), test=create_csv(other="unknown"))
    np.testing.assert_array_equal(data.X_test, data.X)
