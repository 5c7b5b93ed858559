"""Time one study in gdbench and in benchopt: 3 batch sizes, 20 epochs, 5 seeds, evaluation and a report."""

import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

import gdbench
from gdbench.config import DataSpec
from gdbench.data import prepare_dataset
from peers.comparison import create_result_row
from peers.solutions import DATA
from peers.timing import time_python

GDBENCH_COMMAND = ("-m", "gdbench", "run", "study.toml")
BENCHOPT_COMMAND = ("-c", "from benchopt.cli import benchopt; benchopt()", "run", "peer")
STUDY = """
epochs = 20
seeds = 5
stop_at_target = false
checkpoints = "epoch"
data = {source = "mnist", rows = 42000, test_rows = 1000, pca = 300}
variants = [{batch_size = 1, step = 0.002}, {batch_size = 500, step = 1}, {batch_size = "full", step = 16}]
"""


def benchmark_harness(thread_count):
    data = prepare_dataset(DataSpec(**DATA, ones_column=True), "float32")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("study.toml").write_text(STUDY)
        for directory in ("cold", "warm"):
            total, _ = time_python(*GDBENCH_COMMAND, "--threads", thread_count, "--out", directory)
        training = gdbench.load("warm").runs.train_seconds.sum()

        shutil.copytree(Path(__file__).parent / "in_benchopt", "peer")
        y, y_test = data.y.astype(int), data.y_test.astype(int)
        np.savez("classic.npz", X=data.X, y=y, X_test=data.X_test, y_test=y_test)
        options = ("--max-runs", 20, "--n-repetitions", 5, "--no-timeout", "--no-display")
        peer_total, _ = time_python(*BENCHOPT_COMMAND, *options)
        (table,) = Path("peer/outputs").glob("*.parquet")
        assert list(Path("peer/outputs").glob("*.html"))
        peer_training = pd.read_parquet(table).query("stop_val == 20").time
        assert len(peer_training) == 15
    for name, seconds, peer_seconds in (
        ("total", total, peer_total),
        ("all but training", total - training, peer_total - peer_training.sum()),
    ):
        yield {"measurement": name} | create_result_row(seconds, "benchopt", peer_seconds)
