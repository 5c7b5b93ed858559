"""Column type inference, label inference and one-hot encoding."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from gdbench.config import DataSpec
from gdbench.data import prepare_arrays, preprocessing
from gdbench.errors import InputError

ROWS = np.arange(300)
FRAME = pd.DataFrame({"size": ROWS % 7 + 0.5, "kind": np.array(["a", "b", "c"])[ROWS % 3], "label": ROWS % 2})


def prepare_data(frame, test=None, **options):
    return prepare_arrays(frame, None, DataSpec(**options), "float64", None if test is None else (test, None))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("PassengerId", ROWS + 1),
        ("key", [f"k{row}" for row in ROWS]),
        ("ticket", [f"PC {row}" if row % 4 == 0 else str(row) for row in ROWS]),
        ("family", [f"{row // 2}A" if row == 9 else str(row // 2) for row in ROWS]),
        ("day", pd.date_range("2020-01-01", periods=300)),
        ("day", pd.date_range("2020-01-01", periods=300).strftime("%d/%m/%Y")),
        ("day", pd.date_range("2020-01-01", periods=3).strftime("%d %b %Y")[ROWS % 3]),
        ("day", pd.date_range("2020-01-01", periods=3).date[ROWS % 3]),
        ("month", pd.date_range("2020-01-01", periods=300).strftime("%Y %b")),
        ("tags", [[1] * (row % 3) for row in ROWS]),
        ("blob", [bytes([255, row % 3]) for row in ROWS]),
        ("nothing", np.nan),
    ],
)
def test_ids_dates_and_free_text_are_excluded_and_reported(name, values):
    data = prepare_data(FRAME.assign(**{name: values}))
    assert data.digest == prepare_data(FRAME).digest
    assert any("Excluded" in note and repr(name) in note for note in data.notes)


def test_ordinal_values_become_categories_with_a_note():
    frame = FRAME.assign(children=np.array(["0", "1", "2", "3+"])[ROWS % 4])
    data = prepare_data(frame, test=FRAME[:2].assign(children=[2.0, 0.0]))
    assert "One-hot encoded as 7 features: 'kind' and 'children'" in data.notes[3]
    assert data.X_test[:, -4:].tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]


def test_text_among_few_integers_is_valid_in_features_but_not_labels():
    cylinders = np.where(ROWS == 9, "rotary", (4 + ROWS % 3).astype(str))
    assert "engine=rotary" in prepare_data(FRAME.assign(engine=cylinders)).feature_names
    with pytest.raises(InputError, match="'rotary' in 1 of 300 rows"):
        prepare_data(FRAME.assign(label=cylinders))


def test_rare_spellings_are_merged_also_in_the_test_rows():
    answers = np.array(["Yes", "yes", "YES", "Yes ", *["Yes", "No"] * 13])
    frame = FRAME.assign(kind=answers[ROWS % 30], label=answers[ROWS // 10])
    data = prepare_data(frame, frame[:2].assign(kind=["NO", "yes."], label=["yes.", "no"]))
    assert (data.feature_names, data.classes) == (("size", "kind=No", "kind=Yes"), ("No", "Yes"))
    assert (data.X_test[:, 1:].tolist(), data.y_test.tolist()) == ([[1, 0], [0, 1]], [1, 0])
    assert "Merged 'yes' and 'Yes' in 'kind'" in data.notes[0]


@pytest.mark.parametrize("values", [["AA", "Aa", "aa"], list("abcdefghijABCDEFGHIJ")])
def test_significant_case_is_preserved(values):
    assert prepare_data(FRAME.assign(label=np.resize(values, 300))).classes == tuple(sorted(values))


@pytest.mark.parametrize(
    ("columns", "label"),
    [
        (["price", "x", "y", "z"], None),
        (["price", "x", "y"], None),
        (["survived", "age", "class", "fare", "port"], None),
        (["x", "y"], "y"),
        (["x1", "x2", "y"], "y"),
        (["x", "y", "z", "target"], "target"),
        (["a", "b", "Label", "c", "d"], "Label"),
    ],
)
def test_ambiguous_label_column_raises_input_error(columns, label):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, len(columns))), columns=columns)
    if label:
        assert f"label {label!r}" in prepare_data(frame).notes[1]
    else:
        with pytest.raises(InputError, match=r"Cannot infer the label column .* --label"):
            prepare_data(frame)


@pytest.mark.parametrize("first_column", [ROWS % 3, FRAME["kind"]])
def test_categorical_first_column_without_header_requires_label(load_file, first_column):
    text = pd.DataFrame({0: first_column, 1: np.sin(ROWS), 2: np.cos(ROWS)}).to_csv(index=False, header=False)
    with pytest.raises(InputError, match="--label"):
        load_file(text)
    assert len(load_file(text, label=0).classes) == 3


def create_categorical_frame(rows, columns):
    rng = np.random.default_rng(0)
    values = [f"v{value:02}" for value in range(100)]
    texts = {
        f"c{index}": pd.Categorical.from_codes(rng.integers(0, 100, rows), values) for index in range(columns)
    }
    return pd.DataFrame({"size": rng.normal(9, 3, rows), **texts, "label": rng.integers(0, 2, rows)})


@pytest.mark.parametrize("options", [{}, {"ones_column": True}, {"scale": "none"}, {"pca": 3}])
def test_many_categories_are_sparse_with_the_same_values(monkeypatch, options):
    frame = create_categorical_frame(1000, 2)
    test = frame[:9].assign(c0="unseen", size=np.nan)
    data = prepare_data(frame, test, **options)
    monkeypatch.setattr(preprocessing, "MAX_SPARSE_DENSITY", 0)
    dense = prepare_data(frame, test, **options)
    for actual, expected in ((data.X, dense.X), (data.X_test, dense.X_test)):
        if "pca" not in options:
            assert (actual.format, actual.has_canonical_format, actual.indices.dtype) == (
                "csr",
                True,
                np.int32,
            )
            actual = actual.toarray()
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_sparse_rows_are_never_densified():
    frame = create_categorical_frame(20_000, 30)
    tracemalloc.start()
    data = prepare_data(frame)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.1 * 8 * np.prod(data.X.shape)


def test_everything_is_fitted_on_the_training_rows():
    test = pd.DataFrame({"LABEL": [1, 0], "extra": 1, "Kind": ["new", "b"], "size": [1000.0, np.nan]})
    data = prepare_data(FRAME, test)
    size = FRAME["size"]
    assert np.array_equal(data.X, prepare_data(FRAME, FRAME).X)
    np.testing.assert_allclose(
        data.X_test, [[(1000 - size.mean()) / size.std(ddof=0), 0, 0, 0], [0, 0, 1, 0]]
    )


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (FRAME.drop(columns="size"), "lacks columns .* 'size'"),
        (FRAME.drop(columns="label"), "no column 'label'"),
        (FRAME.assign(size="big"), "'size': 'big' is not"),
    ],
)
def test_mismatched_test_table_raises_input_error(test, message):
    with pytest.raises(InputError, match=f"the test data.*{message}"):
        prepare_data(FRAME, test)


def test_column_types_do_not_matter_and_the_frame_is_unchanged():
    frame = FRAME.assign(count=ROWS % 5, flag=ROWS % 4 == 0, size=FRAME["size"].mask(ROWS == 3))
    expected = prepare_data(frame).digest
    for other in (
        frame.convert_dtypes(),
        frame.convert_dtypes(dtype_backend="pyarrow"),
        frame.astype({"kind": "category", "size": "float32", "count": object}),
        frame.set_axis(ROWS[::-1] // 2),
    ):
        before = other.copy()
        assert prepare_data(other).digest == expected
        assert (
            prepare_arrays(other.drop(columns="label"), other["label"], DataSpec(), "float64").digest
            == expected
        )
        pd.testing.assert_frame_equal(other, before)


def test_declared_categories_are_never_numbers():
    frame = FRAME.assign(kind=pd.Categorical(ROWS % 2), label=pd.Categorical(ROWS % 30))
    data = prepare_data(frame)
    assert (data.feature_names, data.output_count) == (("size", "kind=0", "kind=1"), 30)


def test_note_length_is_bounded_for_wide_tables():
    wide = {f"{'long name ' * 20}{i}": FRAME["kind"] if i % 2 else ROWS.astype(str) + "x" for i in range(60)}
    notes = prepare_data(FRAME.join(pd.DataFrame(wide))).notes
    assert len(notes) == 5
    assert max(map(len, notes)) < 600
