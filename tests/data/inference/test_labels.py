"""Labels, the loss that they imply, and the split."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdkernels as gk
from gdbench.config import DataSpec
from gdbench.data import prepare_arrays
from gdbench.data.pipeline import split_rows
from gdbench.errors import InputError

ROWS = np.arange(200)


def prepare_data(y, test=None, precision="float64", **options):
    test = test and (np.zeros((len(test), 1)), test)
    return prepare_arrays(np.sqrt(np.arange(len(y)) + 0.5)[:, None], y, DataSpec(**options), precision, test)


@pytest.mark.parametrize(
    "pair", [(-1, 1), (1, 2), (1.0, 2.0), ("no", "yes"), (b"no", b"yes"), (False, True), ("+", "-")]
)
def test_any_two_labels_give_the_same_problem(pair):
    data = prepare_data(np.array(pair)[ROWS % 2])
    assert (data.loss, data.output_count, data.digest) == ("logistic", 1, prepare_data(ROWS % 2).digest)


@pytest.mark.parametrize(
    ("y", "loss", "override"),
    [
        (ROWS % 20, "softmax", "squared"),
        (ROWS % 21 + 30, "squared", "softmax"),
        (ROWS % 2 / 2, "squared", "logistic"),
    ],
)
def test_the_note_names_the_loss_that_overrides(y, loss, override):
    data = prepare_data(y)
    assert data.loss == loss
    assert f"--loss {override}" in data.notes[1]
    assert prepare_data(y, loss=override).loss == override


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "y", "loss"),
    [
        ("target", 120 + np.arange(20) % 14, "squared"),
        ("target", RNG.normal(130, 3, 100).round(), "squared"),
        ("visits", RNG.geometric(0.3, 900) - 1, "squared"),
        ("label", RNG.normal(40, 9, 900).round(), "squared"),
        ("quality", np.repeat(range(3, 10), [2, 16, 145, 219, 88, 17, 1]), "softmax"),
        ("target", [0, 1, 2] * 3, "softmax"),
        ("class", RNG.integers(0, 26, 500), "softmax"),
        ("Label", RNG.integers(1, 101, 500), "softmax"),
        ("product_class", 100 + 7 * RNG.geometric(0.1, 500), "softmax"),
    ],
)
def test_task_is_inferred_from_integer_labels(name, y, loss):
    assert prepare_data(pd.Series(y, name=name)).loss == loss


@pytest.mark.parametrize("loss", gk.LOSSES.values(), ids=gk.LOSSES)
def test_loss_determines_label_encoding(loss):
    data = prepare_data(ROWS % 2, loss=loss.name)
    assert (data.loss, bool(data.classes)) == (loss.name, loss.is_classification)
    assert data.output_count == loss.count_outputs(len(data.classes))
    assert (data.label_scale != 1) == loss.scales_label


def test_na_is_a_class_only_among_two_letter_codes(load_file):
    def create_csv(labels):
        return "x,label\n" + "".join(f"{np.sin(row)},{label}\n" for row, label in enumerate(labels))

    data = load_file(create_csv(["EU", "NA", "AS"] * 9), test=create_csv(["NA", "NA", "", "EU"]))
    assert (data.classes, len(data.y), data.y_test.tolist()) == (("AS", "EU", "NA"), 27, [2, 2, 1])
    assert load_file(create_csv(["male", "female"] * 9 + ["NA"])).classes == ("female", "male")
    assert prepare_data(pd.Categorical(["null", "other"] * 9)).classes == ("null", "other")


def test_classes_are_in_numeric_order():
    assert prepare_data(np.array([10.0, 2.0, -1.0])[ROWS % 3]).classes == ("-1", "2", "10")


def test_test_rows_share_the_training_rows_mapping():
    assert prepare_data(list("abc") * 5, test=["b", "b"]).y_test.tolist() == [1, 1]
    assert prepare_data(["1", "2", "x", "z"] * 5, test=[2.0]).y_test.tolist() == [1]


@pytest.mark.parametrize("shift", [0, 1e5, 1e9])
def test_large_label_offset_loses_no_precision(shift):
    y = np.sin(ROWS) + shift
    data = prepare_data(y, test=list(y[:5]), precision="float32")
    np.testing.assert_allclose(data.y, (np.sin(ROWS) - np.sin(ROWS).mean()) / np.sin(ROWS).std(), atol=1e-6)
    restored = data.y_test.astype(float) * data.label_scale + data.label_mean
    np.testing.assert_allclose(restored, y[:5], rtol=0, atol=1e-6)


def test_label_standardization_can_be_disabled():
    data = prepare_data(ROWS / 2, test=[7.5], standardise_label=False)
    assert (data.y_test[0], data.label_mean, data.label_scale) == (7.5, 0, 1)


@pytest.mark.parametrize("y", [[0, 1, np.nan, 1] * 5, ["a", "b", None, "b"] * 5, ["a", "b", "?", "b"] * 5])
def test_rows_without_a_label_are_dropped_and_counted(y):
    data = prepare_data(y)
    assert len(data.y) + len(data.y_test) == 15
    assert "dropped 5 rows without a label" in data.notes[0]


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([3] * 9, {}, "single class, '3'"),
        ([0, np.inf, 1], {}, "row 2: the label is infinite"),
        (ROWS % 3, {"loss": "logistic"}, "invalid for --loss logistic"),
        (ROWS % 26, {}, "could be classes or quantities. Specify --loss softmax"),
        (["Asia", "Europe", "NA"] * 9, {}, "'NA' in 9 of 27 rows. Specify --keep 'y'"),
        (["a", "b"] * 5, {"loss": "squared"}, "needs numbers"),
        ([f"c{i}" for i in range(1001)] * 3, {}, "1,001 classes; the limit is 1,000"),
        (list("abcde"), {}, "5 rows are too few"),
        (ROWS % 2, {"test_rows": 200}, "too few to hold out 200"),
        (list("ab") * 5, {"test": ["c"]}, "no training row has: 'c'"),
        (ROWS / 2, {"test": ["c"]}, "labels are text"),
        (np.ones((9, 2)), {}, "one label per row"),
        (np.arange(9) * 1j, {}, "complex"),
    ],
)
def test_invalid_input_raises_input_error(y, options, message):
    with pytest.raises(InputError, match=message):
        prepare_data(y, **options)


@pytest.mark.parametrize("seed", range(3))
def test_rare_positives_occur_in_both_splits(seed):
    data = prepare_data((np.arange(5000) < 15) * 1, seed=seed)
    assert (data.y.sum(), data.y_test.sum()) == (12, 3)


def test_a_class_too_rare_to_split_stays_in_training():
    data = prepare_data(["a", "b"] * 50 + ["rare"])
    assert (2 in data.y, 2 in data.y_test) == (True, False)
    assert "only in the training rows: 'rare'" in data.notes[2]


def test_the_seed_decides_the_split():
    assert (
        prepare_data(ROWS % 2).digest
        == prepare_data(ROWS % 2).digest
        != prepare_data(ROWS % 2, seed=1).digest
    )


@pytest.mark.parametrize(("total", "sizes"), [(900, (420, 80)), (400, (320, 80)), (50, (40, 10))])
def test_split_sizes_adapt_to_fewer_rows(total, sizes):
    data = prepare_data(np.arange(total) % 2, rows=500, test_rows=80)
    assert (len(data.y), len(data.y_test)) == sizes


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 200), max_size=8), st.integers(0, 99))
def test_a_split_is_a_proportional_partition(sizes, seed):
    sizes = np.array([50, *sizes])
    strata = np.repeat(np.arange(len(sizes)), sizes)
    train, test = split_rows(strata, DataSpec(seed=seed), "t", hold_out=True)
    assert sorted([*train, *test]) == list(range(len(strata)))
    assert len(set(strata[train])) == len(sizes)
    assert np.abs(np.bincount(strata[test], minlength=len(sizes)) - sizes / 5).max() < 3
