"""Benchmark reading text files against pandas: Kaggle-style MNIST, and tables of numbers and strings."""

import numpy as np
import pandas as pd
import pytest

from gdbench.config import DataSpec
from gdbench.data import readers

READERS = {
    "gdbench": lambda path, separator=",": readers.read_source(path, DataSpec()).train.X,
    "pandas": lambda path, separator=",": pd.read_csv(path, sep=separator).drop(columns="label"),
}


@pytest.fixture(scope="module", params=[4_200, 42_000])
def digits(request, tmp_path_factory):
    """A CSV's path, row count and 420 repeating rows. As in MNIST, a fifth of the pixels are non-zero."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(1, 256, (420, 784)) * (rng.random((420, 784)) < 0.19)
    frame = pd.DataFrame(pixels).add_prefix("pixel")
    frame.insert(0, "label", np.arange(420) % 10)
    header, body = frame.to_csv(index=False, lineterminator="\n").encode().split(b"\n", 1)
    path = tmp_path_factory.mktemp("reading") / "train.csv"
    path.write_bytes(header + b"\n" + body * (request.param // 420))
    return path, request.param, pixels


@pytest.mark.parametrize("reader", READERS)
def test_read_csv(benchmark, digits, reader):
    path, row_count, pixels = digits
    benchmark.group = f"read {row_count:,} x 785 CSV"
    benchmark.extra_info["rows"] = row_count
    table = benchmark.pedantic(READERS[reader], (path,), rounds=5, warmup_rounds=1)
    assert table.shape == (row_count, 784)
    assert np.array_equal(table.iloc[-420:], pixels)


def generate_numbers(rng, row_count):
    return pd.DataFrame(rng.normal(size=(row_count, 30)).round(4)).add_prefix("x")


def generate_strings(rng, row_count):
    return pd.DataFrame(rng.integers(0, 100, (row_count, 30))).add_prefix("c").map("v{}".format)


def generate_mixed(rng, row_count):
    """Return numbers with missing values, strings, and a unique key per row."""
    numbers = generate_numbers(rng, row_count).iloc[:, :10].mask(rng.random((row_count, 10)) < 0.02)
    strings = generate_strings(rng, row_count).iloc[:, :5]
    return numbers.join(strings).assign(key=[f"k{row}" for row in range(row_count)])


TABLES = [(generate_numbers, ","), (generate_numbers, " "), (generate_strings, ","), (generate_mixed, ",")]


@pytest.fixture(scope="module", params=TABLES)
def table(request, tmp_path_factory):
    (generate_table, separator), rng, row_count = request.param, np.random.default_rng(0), 100_000
    path = tmp_path_factory.mktemp("reading") / "table.txt"
    frame = generate_table(rng, row_count).assign(label=np.arange(row_count) % 2)
    frame.to_csv(path, sep=separator, index=False)
    return path, separator, f"read {row_count:,} rows from {generate_table.__name__}, separator {separator!r}"


@pytest.mark.parametrize("reader", READERS)
def test_read_table(benchmark, table, reader):
    path, separator, benchmark.group = table
    features = benchmark.pedantic(READERS[reader], (path, separator), rounds=3, warmup_rounds=1)
    assert len(features) == 100_000
