"""Check that gdbench and its peers compute the same weights, and time them in alternating rounds."""

import time
from functools import partial
from statistics import median

import numpy as np

import gdbench
from peers.linear_peers import L2, fit_sklearn
from peers.timing import time_marginal_epoch, time_median

PRUNE_RATIO = 1.5  # a peer this many times slower than the fastest is not timed again


def fit_job(job, epochs, threads, **options):
    options = {"intercept": False, "l2": L2, "trace": False, "threads": threads, **options}
    return gdbench.fit(job.X, job.y, job.loss, job.batch_size, job.step_size, epochs, **options)


def assert_same_weights(name, actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3 * abs(expected).max(), err_msg=name)


def time_peer_epoch(run_epoch, row_count, batch_size):
    create_order = np.arange if batch_size == row_count else np.random.default_rng(0).permutation
    return time_median(lambda: run_epoch(create_order(row_count)))


def create_result_row(seconds, peer, peer_seconds):
    return {"gdbench": seconds, "peer": peer, "peer time": peer_seconds, "speed-up": peer_seconds / seconds}


def time_alternating(train, timers, thread_count, round_count, extra_epochs=20):
    """Return a row of median seconds per epoch, with shuffling, of `train(epochs)` and each peer's timer."""
    train(1)
    gdbench_times, peer_times = [], {name: [] for name in timers}
    for _ in range(round_count):
        gdbench_times.append(time_marginal_epoch(train, extra_epochs))
        for name, timer in timers.items():
            peer_times[name].append(timer())
            if thread_count > 1 and name.startswith(("NumPy", "PyTorch", "MLPClassifier")):
                time.sleep(0.15)  # idle BLAS threads spin for a while, and would slow the next measurement
        threshold = PRUNE_RATIO * min(map(min, peer_times.values()))
        timers = {name: timer for name, timer in timers.items() if min(peer_times[name]) < threshold}
    epoch_seconds, call_seconds = np.median(gdbench_times, axis=0)
    medians = {name: median(times) for name, times in peer_times.items()}
    peer = min(medians, key=medians.get)
    return create_result_row(epoch_seconds, peer, medians[peer]) | {"first call": call_seconds} | medians


def compare_linear_peers(job, peers, thread_count, round_count, **options):
    """Return the result row of `job`. `peers` maps a name to its `run_epoch(order)`."""
    row_count, timers = job.X.shape[0], {}
    expected = fit_job(job, 1, thread_count, shuffle=False, **options).coef
    for name, run_epoch in peers.items():
        assert_same_weights(name, run_epoch(np.arange(row_count)), expected)
        timers[name] = partial(time_peer_epoch, run_epoch, row_count, job.batch_size)
    if job.batch_size == 1 and job.output_count == 1:  # scikit-learn's SGD has neither batches nor softmax
        assert_same_weights("scikit-learn", fit_sklearn(job, 1, shuffle=False), expected)
        timers["scikit-learn"] = lambda: time_marginal_epoch(partial(fit_sklearn, job, shuffle=True), 3)[0]
    train = partial(fit_job, job, threads=thread_count, **options)
    return time_alternating(train, timers, thread_count, round_count)
