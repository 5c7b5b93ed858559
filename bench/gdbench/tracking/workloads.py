"""The workloads that track gdbench's kernels: seeded synthetic data sets, and the fits measured on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray
from scipy.sparse import csr_array

import gdkernels as gk
from gdbench.estimators.model import FittedModel
from gdbench.estimators.training import fit
from gdbench.tracking.accuracy import DIVERGED, SEEDS, Accuracy, AccuracyRow
from gdbench.training.timing import Timer

L2 = 1e-3
TRAIN_ROW_COUNT, TEST_ROW_COUNT, ACCURACY_EPOCHS = 2_990, 1_000, 10
"""The size of the accuracy runs. The uneven row count produces batches of two sizes."""
DEFAULT_TARGET_FRACTION = 0.8
"""The target as a fraction of the initial cost, for a data set without `target_cost`."""


def generate_dataset(
    row_count: int,
    feature_count: int,
    output_count: int,
    loss: str,
    dtype: DTypeLike = np.float32,
    seed: int = 0,
    nonzeros_per_row: int | None = None,
    zero_fraction: float = 0.0,
) -> tuple[Any, NDArray[Any]]:
    """Return standard normal features X, and labels y from a noisy linear model.

    With `nonzeros_per_row`, X is a CSR array. Otherwise it is dense with `zero_fraction` zeros, like images.
    """
    rng = np.random.default_rng(seed)
    float_type: Any = np.dtype(dtype)
    X: Any
    if nonzeros_per_row is None:
        X = rng.standard_normal((row_count, feature_count), dtype=float_type)
        if zero_fraction:
            X *= rng.random(X.shape, np.float32) >= zero_fraction
    else:
        # Draw one column from each of `nonzeros_per_row` ranges, so a row's indices are sorted and distinct.
        width = feature_count // nonzeros_per_row
        indices = rng.integers(width, size=(row_count, nonzeros_per_row)) + width * np.arange(
            nonzeros_per_row
        )
        indptr = np.arange(row_count + 1, dtype=np.int32) * nonzeros_per_row
        values = rng.standard_normal(row_count * nonzeros_per_row, dtype=float_type)
        X = csr_array((values, indices.ravel().astype(np.int32), indptr), shape=(row_count, feature_count))
    weights = rng.standard_normal((feature_count, output_count)) / (nonzeros_per_row or feature_count) ** 0.5
    scores = X @ weights.astype(float_type) + 0.3 * rng.standard_normal((row_count, output_count))
    y = gk.LOSSES[loss].predict(scores)
    return X, y if gk.LOSSES[loss].is_classification else y.astype(float_type)


@dataclass(frozen=True)
class SyntheticDataset:
    """The arguments of `generate_dataset`, and a training cost that a short run on the data reaches."""

    row_count: int
    feature_count: int
    output_count: int
    loss: str
    dtype: str
    target_cost: float | None = None
    nonzeros_per_row: int | None = None
    zero_fraction: float = 0.0

    def generate_arrays(self) -> tuple[Any, NDArray[Any]]:
        shape = (self.row_count, self.feature_count, self.output_count)
        return generate_dataset(*shape, self.loss, self.dtype, 0, self.nonzeros_per_row, self.zero_fraction)


@dataclass(frozen=True)
class Workload:
    """A named call of `fit(*dataset.generate_arrays(), **fit_options)`."""

    name: str
    dataset: SyntheticDataset
    batch_size: int | None
    step_size: float
    """Well inside the stable range, so that rounding errors do not grow."""
    rule: str = "sgd"
    epochs: int = 1
    trace: bool = False
    """Whether to evaluate every epoch and time the entire call, instead of only the training."""
    hidden: tuple[int, ...] = ()

    @property
    def fit_options(self) -> dict[str, Any]:
        options = {key: getattr(self, key) for key in ("batch_size", "rule", "epochs", "trace", "hidden")}
        return {"loss": self.dataset.loss, "l2": L2, "step": self.step_size, **options}

    def create_descent(self, X: Any, y: Any, thread_count: int = 1) -> gk.Descent:
        """Return the `Descent` that `fit` would train, so that training can be timed alone."""
        model = gk.Model(self.dataset.feature_count, self.dataset.output_count, self.hidden)
        problem = gk.Problem(X, y, gk.LOSSES[self.dataset.loss], model, L2)
        method = gk.Method(self.batch_size or problem.row_count, self.step_size, gk.RULES[self.rule])
        return gk.Descent(problem, method, model.initialize_weights(0, seed=0), thread_count=thread_count)


HEADLINE = SyntheticDataset(40_000, 300, 10, "softmax", "float32", target_cost=1.5)
SPARSE = SyntheticDataset(10_000, 5_000, 1, "logistic", "float64", target_cost=0.5, nonzeros_per_row=50)
SOFTMAX = SyntheticDataset(4_000, 100, 10, "softmax", "float64", target_cost=1.2)
LOGISTIC = SyntheticDataset(10_000, 100, 1, "logistic", "float64", target_cost=0.45)
SQUARED = SyntheticDataset(10_000, 100, 1, "squared", "float64", target_cost=0.2)
PIXELS = SyntheticDataset(4_000, 784, 10, "softmax", "float32", zero_fraction=0.8)
NARROW = SyntheticDataset(4_000, 30, 3, "softmax", "float64")
TWO_FEATURES = SyntheticDataset(10_000, 2, 1, "squared", "float64")  # one gradient fixes the eigenvectors

# Most use float64, so that their speed and accuracy runs need only one compiled kernel.
_EXPLICIT_WORKLOADS = (
    Workload("headline-full", HEADLINE, None, 1.0),
    Workload("headline-500", HEADLINE, 500, 0.3),
    Workload("headline-32", HEADLINE, 32, 0.02),
    Workload("headline-1", HEADLINE, 1, 0.0005),
    Workload("sparse-1", SPARSE, 1, 0.005),
    Workload("sparse-32", SPARSE, 32, 0.2),
    Workload("squared-1", SQUARED, 1, 0.0002, epochs=2),
    Workload("squared-full-traced", SQUARED, None, 0.1, epochs=3, trace=True),
    Workload("momentum-32", SQUARED, 32, 0.0005, "momentum", epochs=2),
    Workload("nesterov-full", LOGISTIC, None, 0.5, "nesterov", epochs=4),
    Workload("adagrad-32", LOGISTIC, 32, 0.01, "adagrad", epochs=2),
    Workload("rmsprop-500", SOFTMAX, 500, 0.01, "rmsprop", epochs=3),
    Workload("adam-32", SOFTMAX, 32, 0.002, "adam", epochs=2),
    Workload("svrg-32", SOFTMAX, 32, 0.05, "svrg", epochs=3),
    Workload("saga-1", LOGISTIC, 1, 0.0005, "saga"),
    Workload("lamb-32", SQUARED, 32, 0.02, "lamb", epochs=2),
    Workload("prodigy-32", LOGISTIC, 32, 0.3, "prodigy", epochs=2),
    Workload("soap-32", TWO_FEATURES, 32, 0.005, "soap", epochs=2),
    Workload("network-sgd-32", PIXELS, 32, 0.02, hidden=(128,)),
    Workload("network-adam-500", PIXELS, 500, 0.001, "adam", hidden=(128,)),
    Workload("network-sgd-1", NARROW, 1, 0.0005, hidden=(64, 64)),
    Workload("network-adam-32", NARROW, 32, 0.0005, "adam", hidden=(64, 64)),
    Workload("network-muon-32", NARROW, 32, 0.0005, "muon", hidden=(64, 64)),
)


def _create_default_workloads() -> Iterator[Workload]:
    """Yield a workload for each loss and rule without an explicit one, so that new ones are tracked too."""
    for name, loss in gk.LOSSES.items():
        if all(workload.dataset.loss != name for workload in _EXPLICIT_WORKLOADS):
            dataset = SyntheticDataset(10_000, 100, loss.count_outputs(10), name, "float64")
            yield Workload(f"{name}-32", dataset, 32, 0.005, epochs=2)
    for name in gk.RULES:
        if all(workload.rule != name for workload in _EXPLICIT_WORKLOADS):
            yield Workload(f"{name}-32", replace(SQUARED, target_cost=None), 32, 0.001, name, epochs=2)


WORKLOADS = (*_EXPLICIT_WORKLOADS, *_create_default_workloads())


@dataclass(frozen=True)
class FitJob:
    """The `jobs.Job` that measures a `Workload`."""

    workload: Workload
    thread_count: int
    temp_directory: Path

    def run(self, timer: Timer) -> None:
        X, y = _load_shared_arrays(self.workload.dataset, self.temp_directory)
        if self.workload.trace:
            with timer:
                fit(X, y, **self.workload.fit_options, threads=self.thread_count)
            return
        descent = self.workload.create_descent(X, y, self.thread_count)
        with timer:
            descent.train_until(self.workload.epochs * descent.updates_per_epoch)

    def results(self) -> list[AccuracyRow]:
        dataset = replace(self.workload.dataset, row_count=TRAIN_ROW_COUNT + TEST_ROW_COUNT, dtype="float64")
        X, y = dataset.generate_arrays()
        options = self.workload.fit_options
        options |= {"epochs": ACCURACY_EPOCHS, "trace": True, "threads": self.thread_count}
        models = [fit(X[:TRAIN_ROW_COUNT], y[:TRAIN_ROW_COUNT], **options, seed=seed) for seed in SEEDS]
        X_test, y_test = X[TRAIN_ROW_COUNT:], y[TRAIN_ROW_COUNT:]
        return [astuple(self._evaluate_model(model, X_test, y_test)) for model in models]

    def _evaluate_model(self, model: FittedModel, X: Any, y: Any) -> Accuracy:
        if model.status == "diverged":
            return DIVERGED
        predicted = model.predict(X)
        error = np.sqrt(np.mean((predicted - y) ** 2)) if model.classes is None else np.mean(predicted != y)
        updates, costs = zip(*((point.update, point.train_cost) for point in model.checkpoints), strict=True)
        target = self.workload.dataset.target_cost or DEFAULT_TARGET_FRACTION * costs[0]
        return Accuracy(costs[-1], float(error), interpolate_updates_to_target(updates, costs, target))


def interpolate_updates_to_target(updates: Sequence[int], costs: Sequence[float], target: float) -> float:
    """Return the update at which the linearly interpolated cost last falls to `target`, or infinity."""
    indices_above = [index for index, cost in enumerate(costs) if not cost <= target]
    if not indices_above:
        return 0
    index = indices_above[-1]
    if index + 1 == len(costs):
        return math.inf
    return float(np.interp(target, [costs[index + 1], costs[index]], [updates[index + 1], updates[index]]))


@cache
def _load_shared_arrays(dataset: SyntheticDataset, temp_directory: Path) -> tuple[Any, Any]:
    """Return X and y. A dense X is generated once per check and mapped, so workers read the same memory."""
    if dataset.nonzeros_per_row:
        return dataset.generate_arrays()
    # The worker of the other revision must derive the same file names.
    stem = "-".join(map(str, astuple(dataset)))
    paths = [temp_directory / f"{stem}-{name}.npy" for name in "Xy"]
    with FileLock(temp_directory / "data.lock"):
        if not paths[-1].exists():
            for path, array in zip(paths, dataset.generate_arrays(), strict=True):
                np.save(path, array)
    return np.load(paths[0], mmap_mode="r"), np.load(paths[1])
