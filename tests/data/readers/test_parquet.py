import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gdbench.config import DataSpec
from gdbench.data import prepare_dataset, read
from gdbench.errors import InputError

ROWS = np.arange(90)
X = np.random.default_rng(0).normal(size=(90, 3)).round(2)
FRAME = pd.DataFrame({"x": X[:, 0], "label": ROWS % 3})


@pytest.fixture
def load_with_columns(tmp_path):
    def load_with_columns(**columns):
        pq.write_table(pa.table({**FRAME.to_dict("list"), **columns}), path := tmp_path / "t.parquet")
        return prepare_dataset(DataSpec(source=str(path), test=str(path), scale="none"), "float64")

    return load_with_columns


@pytest.mark.parametrize(
    "values",
    [
        [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2), None],
        [datetime.time(9), datetime.time(10), datetime.time(11)],
        [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)] * 3,
        [b"\xff\x00", b"\xfe", None],
        [b"a", b"b", b"c"],
        [[1.0], [1.0, 2.0], []],
        [["a"], ["b"], ["c"]],
        [None] * 3,
    ],
    ids=["dates", "times", "instants", "binary", "readable binary", "ragged lists", "tags", "nulls"],
)
def test_unusable_column_is_excluded(load_with_columns, values):
    data = load_with_columns(other=values * 30)
    assert data.feature_names == ("x",)
    assert "Excluded as" in data.notes[3]


@pytest.mark.parametrize(
    ("values", "names"),
    [
        (X[:, 1:].tolist(), ("v[0]", "v[1]")),
        (pa.array(X[:, 1:].tolist(), pa.list_(pa.float64(), 2)), ("v[0]", "v[1]")),
        ([{"a": a, "b": b} for a, b in X[:, 1:]], ("v.a", "v.b")),
        ([decimal.Decimal(f"{value:.2f}") for value in X[:, 1]], ("v",)),
    ],
    ids=["lists", "fixed lists", "structs", "decimals"],
)
def test_numbers_in_other_types_are_features(load_with_columns, values, names):
    data = load_with_columns(v=values)
    assert data.feature_names == ("x", *names)
    np.testing.assert_allclose(data.X, X[:, : 1 + len(names)])


def test_integer_categories_are_classes(load_with_columns, load_file):
    codes = 100 + ROWS % 30
    assert len(load_with_columns(label=pa.array(codes).dictionary_encode()).classes) == 30
    data = load_file(
        FRAME.assign(label=pd.Categorical(codes), zone=pd.Categorical(ROWS % 2)).to_parquet(), "u.pq"
    )
    assert (len(data.classes), data.feature_names) == (30, ("x", "zone=0", "zone=1"))


def test_partitioned_directory_is_one_table(tmp_path, write_file):
    FRAME.assign(site=np.array(["a", "b"])[ROWS % 2]).to_parquet(
        tmp_path / "set", partition_cols=["site", "label"]
    )
    write_file("set/_SUCCESS", "")
    spec = DataSpec(source=str(tmp_path / "set"))
    data = prepare_dataset(spec, "float32")
    assert (data.feature_names, data.classes, len(data.y)) == (("x", "site=a", "site=b"), ("0", "1", "2"), 72)
    (tmp_path / "set/site=b").rename(tmp_path / "set/site=c")
    assert prepare_dataset(spec, "float32").feature_names[-1] == "site=c"


@pytest.mark.parametrize(
    "files",
    [
        {"train": FRAME, "test": FRAME},
        {"train": FRAME, "validation-0": FRAME},
        {"a": FRAME, "b": FRAME.assign(z=1)},
    ],
)
def test_directory_of_different_tables_raises_input_error(tmp_path, write_file, files):
    for name, frame in files.items():
        write_file(f"set/{name}.parquet", frame.to_parquet())
    with pytest.raises(InputError, match="more than one table"):
        prepare_dataset(DataSpec(source=str(tmp_path / "set")), "float32")


@pytest.mark.parametrize("first_values", [ROWS % 2 == 0, ROWS % 2], ids=["bool", "int"])
def test_types_of_parts_are_promoted(tmp_path, write_file, first_values):
    for index, values in enumerate([first_values, 2.5]):
        write_file(f"set/part-{index}.parquet", FRAME.assign(x=values).to_parquet())
    assert read(tmp_path / "set")[0]["x"].tolist() == [*first_values, *[2.5] * 90]


@pytest.mark.parametrize("index", [pd.Index(X[:, 1], name="dose"), pd.RangeIndex(0, 450, 5, name="dose")])
def test_named_index_is_a_column(write_file, index):
    assert read(write_file("t.parquet", FRAME.set_axis(index).to_parquet()))[0]["dose"].tolist() == list(
        index
    )
