"""The .npz, LIBSVM and IDX readers, and consistency across formats."""

import bz2
import gzip
import io

import numpy as np
import pandas as pd
import pytest

from gdbench.config import DataSpec
from gdbench.data import prepare_arrays, prepare_dataset
from gdbench.errors import InputError

RNG = np.random.default_rng(0)
IMAGES, DIGITS = RNG.integers(0, 256, (60, 4, 3), np.uint8), np.arange(60, dtype=np.uint8) % 3
X = RNG.normal(size=(60, 3))
SPARSE = "".join(f"{(-1) ** i:+} {1 + i % 3}:{i + 1} 5:-2\n" for i in range(20))


def create_npz(save=np.savez, **arrays):
    result = io.BytesIO()
    save(result, **arrays)
    return result.getvalue()


def test_parquet_npz_csv_and_arrays_agree(load_file):
    frame = pd.DataFrame(X, columns=list("abc")).assign(label=DIGITS)
    expected = prepare_arrays(X, DIGITS, DataSpec(), "float64").digest
    assert load_file(frame.set_axis(np.arange(60) ** 2).to_parquet(), "t.parquet").digest == expected
    assert load_file(frame.to_parquet(), "no-extension").digest == expected
    assert load_file(frame.to_csv(index=False)).digest == expected
    assert load_file(create_npz(X=X, y=DIGITS), "t.npz").digest == expected
    assert load_file(create_npz(np.savez_compressed, x=X, Y=np.eye(3)[DIGITS]), "t.npz").digest == expected


def test_keras_kaggle_and_idx_images_are_divided_by_255(load_file, write_file, encode_idx, tmp_path):
    pixels = IMAGES.reshape(60, -1)
    keras = create_npz(
        x_train=IMAGES[:50], y_train=DIGITS[:50, None], x_test=IMAGES[50:], y_test=DIGITS[50:, None]
    )
    kaggle = pd.DataFrame(pixels).add_prefix("pixel").assign(label=DIGITS)
    for part, rows in (("train", slice(50)), ("t10k", slice(50, None))):
        write_file(f"set/{part}-images-idx3-ubyte.gz", gzip.compress(encode_idx(IMAGES[rows])))
        write_file(f"set/{part}-labels.idx1-ubyte", encode_idx(DIGITS[rows]))
    for data in (
        load_file(keras, "mnist.npz"),
        load_file(kaggle[:50].to_csv(index=False), test=kaggle[50:].to_csv(index=False)),
        prepare_dataset(DataSpec(source=str(tmp_path / "set")), "float64"),
    ):
        np.testing.assert_allclose(np.vstack([data.X, data.X_test]), pixels / 255)
        assert data.y_test.tolist() == DIGITS[50:].tolist()


def test_idx_labels_are_always_classes(write_file, encode_idx, tmp_path):
    write_file("set/letters-train-images-idx3-ubyte", encode_idx(IMAGES))
    write_file("set/letters-train-labels-idx1-ubyte", encode_idx(np.arange(60) % 26))
    assert prepare_dataset(DataSpec(source=str(tmp_path / "set")), "float32").output_count == 26


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-5], "declares 720 bytes .* truncated after 715"),
        (lambda content: content + b"x", "contains more"),
        (lambda content: content[:9], "inside its header"),
        (lambda content: b"<html>", "IDX magic number"),
        (lambda content: content[:4] + b"\xff" * 12, "MB of memory"),
    ],
)
def test_corrupt_idx_file_raises_input_error(write_file, encode_idx, tmp_path, corrupt, message):
    write_file("set/train-images-idx3-ubyte", corrupt(encode_idx(IMAGES)))
    write_file("set/train-labels-idx1-ubyte", encode_idx(DIGITS))
    with pytest.raises(InputError, match=f"train-images-idx3-ubyte.*{message}"):
        prepare_dataset(DataSpec(source=str(tmp_path / "set")), "float32")


def test_empty_directory_and_missing_path_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="lacks the IDX file train-images"):
        prepare_dataset(DataSpec(source=str(tmp_path)), "float32")
    with pytest.raises(InputError, match=r"'minst' is neither a file.*mnist-5k"):
        prepare_dataset(DataSpec(source="minst"), "float32")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.npz", create_npz(X=X.astype(object), y=DIGITS), "'X.npy' .* never unpickled"),
        ("t.npz", create_npz(a=X, b=DIGITS), "contains 'a' and 'b'. It needs X and y"),
        ("t.npz", create_npz(X=X, y=DIGITS[:-1]), "60 rows, but y has 59"),
        ("t.npz", create_npz(X=X, y=DIGITS)[:-99], "not a zip"),
        ("t.npz", b"a,b\n1,2\n", "not a zip"),
        (
            "t.npz",
            create_npz(X=np.where(X.max() == X, np.inf, X), y=DIGITS),
            r"row \d+, feature \d: .* infinite",
        ),
        ("t.parquet", pd.DataFrame({"y": DIGITS}).to_parquet()[:-20], "Parquet"),
        ("t.parquet", pd.DataFrame({"y": DIGITS}).to_parquet(), "no feature"),
        ("t.parquet", b"", "empty"),
        ("t", SPARSE + "1 2:", "line 21"),
        ("t", SPARSE + "1 3:1 2:1\n" + SPARSE, "line 21: .* sorted"),
        ("t", SPARSE + "1 2:inf\n", "row 21, feature 2: .* infinite"),
        ("t", SPARSE + f"1 {2**40}:1\n", "line 21: .* limit of 10,000,000"),
        ("t", f"1 {2**30}:1\n" + SPARSE, "line 1: .* limit of 10,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_error_reports_file_name(load_file, name, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        load_file(content, name)
    assert name in str(error_info.value)


def test_libsvm_stays_sparse(load_file):
    data = load_file(SPARSE, "heart", test=SPARSE)
    assert (data.X.format, data.classes, data.loss) == ("csr", ("-1", "1"), "logistic")
    np.testing.assert_allclose(data.X[:2].toarray(), [[1 / 19, 0, 0, 0, -1], [0, 2 / 20, 0, 0, -1]])
    windows = "\ufeff# made by hand\r\n" + SPARSE.replace("\n", " \r\n")
    assert load_file(bz2.compress(windows.encode()), "heart.bz2").digest == load_file(SPARSE, "heart").digest


@pytest.mark.parametrize("zero_in_training", [True, False])
def test_libsvm_files_share_one_index_base_and_width(load_file, zero_in_training):
    with_zero, without = "1 0:1 2:1\n-1 1:1\n", "1 2:1\n-1 1:1 3:1\n"
    train, test = (with_zero, without) if zero_in_training else (without, with_zero)
    data = load_file(train, "t", test=test)
    first, second = (data.X, data.X_test) if zero_in_training else (data.X_test, data.X)
    assert first.toarray().tolist() == [[1, 0, 1, 0], [0, 1, 0, 0]]
    assert second.toarray().tolist() == [[0, 0, 1, 0], [0, 1, 0, 1]]


def test_unsupported_options_raise_input_error(load_file, write_file):
    with pytest.raises(InputError, match="--label selects a column"):
        load_file(SPARSE, "t", label="y")
    with pytest.raises(InputError, match=r"--header does not apply to t\.npz"):
        load_file(create_npz(X=X, y=DIGITS), "t.npz", header=False)
    with pytest.raises(InputError, match=r"b\.csv is a table, but a is a sparse matrix"):
        prepare_dataset(
            DataSpec(source=write_file("a", SPARSE), test=write_file("b.csv", "x,y\n1,1\n2,-1\n")), "float32"
        )
