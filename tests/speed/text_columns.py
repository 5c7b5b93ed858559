"""Measure tables of text columns: epoch times on dense and CSR rows, and the memory of preprocessing.

python tests/speed/text_columns.py [storage | memory]
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import gdbench
from gdbench.data import Preparer, preprocessing
from peers.timing import time_python

PREPARE_SCRIPT = """
import resource, sys
from gdbench.config import DataSpec
from gdbench.data import prepare_dataset
dataset = prepare_dataset(DataSpec(source=sys.argv[1]), "float32")
print(dataset.X.shape, f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f} MB")
"""
SHAPES = [(3, 5), (3, 10), (3, 30), (30, 4), (30, 7), (30, 10), (30, 20), (30, 100)]  # columns, categories


def generate_table(row_count, column_count, category_count):
    names = [f"v{index}" for index in range(category_count)]
    codes = np.random.default_rng(0).integers(0, category_count, (column_count, row_count))
    columns = [pd.Categorical.from_codes(column_codes, names) for column_codes in codes]
    return pd.DataFrame(dict(enumerate(columns))).add_prefix("c")


def compare_storage_formats():
    print("columns categories classes: dense / CSR time, for sgd at batch 1, 32, 500, full, and adam at 32")
    preprocessing.MAX_SPARSE_DENSITY = 2  # always produce CSR
    for column_count, category_count in SHAPES:
        csr = Preparer().fit_transform(generate_table(10_000, column_count, category_count))
        for class_count, loss in ((2, "logistic"), (10, "softmax")):
            y, ratios = np.arange(10_000) % class_count, []
            for rule, batch_size in [("sgd", 1), ("sgd", 32), ("sgd", 500), ("sgd", "full"), ("adam", 32)]:
                options = {"rule": rule, "threads": 1, "trace": False}
                dense_seconds, sparse_seconds = (
                    min(gdbench.fit(X, y, loss, batch_size, 1e-3, 3, **options).seconds for _ in range(2))
                    for X in (csr.toarray(), csr)
                )
                ratios.append(f"{dense_seconds / sparse_seconds:6.2f}")
            print(f"{column_count:7} {category_count:10} {class_count:7}:", *ratios)


def measure_peak_memory():
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        generate_table(200_000, 30, 100).assign(label=np.arange(200_000) % 2).to_csv(path, index=False)
        environment = os.environ | {"GDBENCH_CACHE": directory}
        seconds, stdout = time_python("-c", PREPARE_SCRIPT, path, env=environment)
    print(f"200,000 rows x 30 columns x 100 categories: {stdout.strip()} peak, {seconds:.1f} s")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["storage", "memory"]:
        {"storage": compare_storage_formats, "memory": measure_peak_memory}[part]()
