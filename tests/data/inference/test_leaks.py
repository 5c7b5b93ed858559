"""Detection of ID columns and label copies."""

import numpy as np
import pandas as pd
import pytest

from gdbench.config import DataSpec
from gdbench.data import prepare_arrays
from gdbench.errors import InputError

RNG = np.random.default_rng(0)
ROWS = np.arange(200)
NOISE = pd.DataFrame(RNG.normal(size=(200, 2)), columns=["a", "b"])
SORTED = ROWS // 100


def prepare_data(X, y, test=None):
    return prepare_arrays(X, y, DataSpec(), "float64", test)


IDS = {
    "from 1": ROWS + 1,
    "from 1001, as floats": ROWS + 1001.0,
    "falling": ROWS[::-1],
}


@pytest.mark.parametrize("id_type", IDS)
def test_row_counter_is_excluded_if_rows_are_sorted_by_label(id_type):
    frame, expected = NOISE.assign(age=IDS[id_type]), prepare_data(NOISE, SORTED).digest
    for data in (prepare_data(frame, SORTED), prepare_data(frame.to_numpy(), SORTED)):
        assert data.digest == expected
        assert "Excluded as row numbers or IDs" in data.notes[3]


def test_row_numbers_in_headerless_file_are_excluded(load_file):
    text = NOISE.assign(label=SORTED).set_axis(ROWS + 1).to_csv(header=False)
    assert load_file(text).feature_names == ("1", "2")


def test_same_column_is_excluded_from_test_arrays():
    X = NOISE.assign(row=ROWS).to_numpy()
    data = prepare_data(X, SORTED, (X[:3], SORTED[:3]))
    np.testing.assert_array_equal(data.X_test, data.X[:3, :2])


@pytest.mark.parametrize(
    "values",
    [
        1820 + ROWS,
        1990 + ROWS // 10,
        ROWS % 50,
        np.sort(RNG.normal(size=200)),
        np.sort(RNG.choice(10**6, 200, replace=False)),
        RNG.integers(0, 1000, 200),
    ],
    ids=["years", "repeated years", "waves", "sorted sizes", "sorted counts", "counts"],
)
def test_sorted_measurement_is_not_excluded(values):
    assert "x" in prepare_data(NOISE.assign(x=values), ROWS % 2).feature_names


def test_the_only_feature_may_be_a_counter():
    assert prepare_data(ROWS[:, None], np.sin(ROWS)).X.shape[1] == 1


FRAME = NOISE.assign(price=RNG.uniform(1, 9, 200), kind=RNG.choice(["p", "q", "r"], 200))


@pytest.mark.parametrize(
    ("column", "y"),
    [
        ("price", FRAME["price"]),
        ("price", FRAME[["price"]]),
        ("price", FRAME["price"].to_numpy(np.float32)),
        ("price", np.log(FRAME["price"])),
        ("kind", FRAME["kind"].tolist()),
        ("kind", FRAME["kind"].map({"p": 2, "q": 0, "r": 1})),
    ],
)
def test_label_copy_is_excluded(column, y):
    data = prepare_data(FRAME, y)
    assert data.digest == prepare_data(FRAME.drop(columns=column), y).digest
    assert f"Excluded as the label itself: {column!r}" in data.notes[3]


def test_feature_with_only_the_label_name_is_not_excluded():
    assert "price" in prepare_data(FRAME, FRAME["price"] + RNG.normal(size=200)).feature_names


def test_permuted_label_index_raises_input_error():
    y = pd.Series(SORTED).sample(frac=1, random_state=0)
    for labels, test in ((y, None), (y.to_frame(), None), (SORTED, (NOISE, y))):
        with pytest.raises(InputError, match=r"another order.*y\.loc\[X\.index\]"):
            prepare_data(NOISE, labels, test)
    assert prepare_data(NOISE, y.loc[NOISE.index]).digest == prepare_data(NOISE, SORTED).digest
