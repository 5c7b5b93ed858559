"""Benchmark the tracked workloads with pytest-benchmark. Every round is a new `fit` from the same state."""

import pytest

import gdbench
import gdkernels as gk
from gdbench.tracking.workloads import WORKLOADS


@pytest.mark.parametrize("thread_count", sorted({1, gk.count_usable_cores()}))
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_fit_workload(benchmark, workload, thread_count):
    X, y = workload.dataset.generate_arrays()
    options = workload.fit_options | {"threads": thread_count}
    expected = gdbench.fit(X, y, **options)
    benchmark.group = workload.name
    model = benchmark.pedantic(gdbench.fit, (X, y), options, rounds=30, warmup_rounds=2)
    assert model.checkpoints[-1].train_cost == expected.checkpoints[-1].train_cost
    assert model.status == "budget"
    final_row = model.trace.iloc[-1]
    benchmark.extra_info.update(
        threads=thread_count,
        cost=final_row.train_cost,
        error=final_row.train_error,
        rows_per_second=len(y) * workload.epochs / benchmark.stats.stats.median,
    )
