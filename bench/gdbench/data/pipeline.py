"""Build a Dataset from a RawDataset: infer the task, split the rows and preprocess the features."""

import hashlib
from typing import Any

import numpy as np

from gdbench.config import DataSpec, Precision
from gdbench.data.dataset import Array, Dataset, RawDataset, RawSplit, is_sparse, is_table
from gdbench.data.inference.labels import LabelEncoder, find_labeled_rows, fit_label_encoder
from gdbench.data.inference.leaks import find_leaking_columns
from gdbench.data.preprocessing import PreprocessingOptions, fit_preprocessor
from gdbench.data.scaling import compute_moments
from gdbench.data.values import quote_values
from gdbench.errors import InputError
from gdbench.formatting import format_count

_READ_OPTIONS = {"drop", "keep", "na_values", "header", "encoding", "sheet", "loss"}


def build_dataset(raw: RawDataset, spec: DataSpec, precision: Precision, read_arguments: str) -> Dataset:
    """Return `raw` preprocessed. `read_arguments` is the source text of its arguments to `data.read`."""
    name = raw.train.name
    raw_test = raw.test if spec.test_rows is None else None
    labeled_rows = find_labeled_rows(raw.train)
    encoder = fit_label_encoder(raw, raw.train.y[labeled_rows], spec.loss)
    y = encoder.transform(raw.train.y[labeled_rows], name)
    strata = y if encoder.loss.is_classification else np.zeros(len(y), int)
    train_rows, test_rows = split_rows(strata, spec, name, hold_out=raw_test is None)
    validation_rows = None
    if spec.validation:
        remaining, held_out = split_rows(strata[train_rows], DataSpec(seed=spec.seed), name, hold_out=True)
        train_rows, validation_rows = train_rows[remaining], train_rows[held_out]

    leaks = find_leaking_columns(raw, labeled_rows)
    scale = "pixels" if raw.has_pixels and spec.scale == "standard" else spec.scale
    options = PreprocessingOptions(scale, spec.pca, spec.ones_column, precision)
    X = _get_features(raw.train, leaks)
    preprocessor, encoded = fit_preprocessor(
        X, labeled_rows[train_rows], name, options, leaks, raw.kept_columns
    )
    scales_label = encoder.loss.scales_label and spec.standardise_label
    label_mean, label_scale = _fit_label_scale(y[train_rows], name) if scales_label else (0.0, 1.0)

    def scale_labels(labels: Array) -> Array:
        labels = (labels.astype(np.float64) - label_mean) / label_scale
        if np.abs(labels).max() > np.finfo(precision).max:
            raise InputError(f"{name} has a label too large for {precision}.")
        return labels.astype(precision)

    def transform_rows(rows: Array) -> tuple[Any, Array]:
        return preprocessor.transform(encoded, labeled_rows[rows], name), scale_labels(y[rows])

    X_train, y_train = transform_rows(train_rows)
    unlabeled_count = len(raw.train.y) - len(labeled_rows)
    if raw_test is None:
        X_test, y_test = transform_rows(test_rows)
        split_note = _describe_split(encoder, y[test_rows], len(train_rows), spec.seed)
    else:
        test_rows, test_name = find_labeled_rows(raw_test), raw_test.name
        y_test = scale_labels(encoder.transform(raw_test.y[test_rows], test_name))
        X_test = preprocessor.transform(
            preprocessor.encode_features(_get_features(raw_test, leaks), test_name), test_rows, test_name
        )
        unlabeled_count += len(raw_test.y) - len(test_rows)
        split_note = f"There are {len(y_train):,} training rows, "
        split_note += f"and {len(y_test):,} test rows from {test_name}."
    X_validation, y_validation = (None, None) if validation_rows is None else transform_rows(validation_rows)
    if validation_rows is not None:
        split_note += f" Another {len(validation_rows):,} are validation rows."

    size_note = (
        f"Read {format_count(X.shape[0], 'row')} and {format_count(X.shape[1], 'feature')} from {name}"
    )
    if unlabeled_count:
        size_note += f"; dropped {format_count(unlabeled_count, 'row')} without a label"
    return Dataset(
        name=name,
        X=X_train,
        y=y_train,
        X_test=X_test,
        y_test=y_test,
        loss=encoder.loss.name,
        classes=encoder.classes,
        feature_names=preprocessor.feature_names,
        label_mean=label_mean,
        label_scale=label_scale,
        notes=(" ".join([size_note + ".", *raw.notes]), encoder.note, split_note, *preprocessor.notes),
        digest=_compute_digest(X_train, y_train, X_test, y_test, X_validation, y_validation),
        X_validation=X_validation,
        y_validation=y_validation,
        fit_keywords=preprocessor.fit_keywords | ({"standardise_label": True} if scales_label else {}),
        preparation_script=_generate_script(read_arguments, raw, spec, options, list(leaks), scales_label),
    )


def split_rows(strata: Array, spec: DataSpec, name: str, *, hold_out: bool) -> tuple[Array, Array]:
    """Return the training and test indices of a stratified split. Every stratum has a training row."""
    total = len(strata)
    row_count = min(total, spec.rows or total)
    if row_count == total and not hold_out:
        return np.arange(total), np.arange(0)
    test_count = _count_test_rows(row_count, spec) if hold_out else 0
    train_count, sizes = row_count - test_count, np.bincount(strata)
    if train_count < max(2, len(sizes)):
        purpose = f"train on {len(sizes):,} classes" if len(sizes) > 1 else "train"
        raise InputError(f"{name}: {row_count:,} rows are too few to hold out {test_count:,} and {purpose}.")

    permutation = np.random.default_rng(spec.seed).permutation(total)
    strata = strata[permutation]
    rank = np.empty(total)
    rank[np.argsort(strata, kind="stable")] = np.arange(total) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Distribute every stratum evenly over [0, 1), so that both ends of the order are stratified samples.
    quantile = np.where(rank == 0, 0, (rank + 0.5) / sizes[strata])
    order = np.argsort(quantile, kind="stable")
    return permutation[np.sort(order[:train_count])], permutation[np.sort(order[total - test_count :])]


def _count_test_rows(row_count: int, spec: DataSpec) -> int:
    default_count = max(1, round(row_count / 5))
    if spec.test_rows is None:
        return default_count
    # A study that expects more rows than exist must not use most of them for testing.
    return min(spec.test_rows, default_count) if row_count < (spec.rows or 0) else spec.test_rows


def _describe_split(encoder: LabelEncoder, y_test: Array, train_count: int, seed: int) -> str:
    method = "stratified" if encoder.classes else "random"
    sizes = f"{train_count:,} training rows and {len(y_test):,} test rows"
    note = f"A {method} split with seed {seed} gives {sizes}."
    if encoder.classes and len(rare_classes := np.delete(np.array(encoder.classes, object), y_test)):
        note += f" Too rare to split, and so only in the training rows: {quote_values(rare_classes)}."
    return note


def _get_features(split: RawSplit, leaks: dict[str, str]) -> Any:
    """Return `split.X`, as a DataFrame if there are `leaks`: only a table's columns can be excluded."""
    if not leaks or is_table(split.X):
        return split.X
    from gdbench.data.inference.tables import create_frame

    return create_frame(split.X, split.name)


def _fit_label_scale(y: Array, name: str) -> tuple[float, float]:
    """Return the mean and standard deviation of the training labels."""
    mean, std, _ = compute_moments([y.astype(np.float64)[:, None]], name)
    if std[0] == 0:
        raise InputError(f"{name}: the label is constant in the training rows.")
    return float(mean[0]), float(std[0])


def _compute_digest(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if array is not None:
            digest.update(f"{array.shape}{array.dtype}".encode())
            for buffer in (array.data, array.indices, array.indptr) if is_sparse(array) else (array,):
                digest.update(buffer)
    return digest.hexdigest()


def _generate_script(
    read_arguments: str,
    raw: RawDataset,
    spec: DataSpec,
    options: PreprocessingOptions,
    leaks: list[str],
    scales_label: bool,
) -> str:
    """Return Python source that defines `rows`, `labels`, `preparer` and, if needed, `label_scaler`."""
    read_options = spec.model_dump(mode="json", include=_READ_OPTIONS, exclude_defaults=True)
    read_keywords = _format_keywords(
        label=None if read_arguments == "X, y" else raw.label_name, **read_options
    )
    preparer_keywords = _format_keywords(
        drop=leaks or None,
        keep=sorted(raw.kept_columns - {raw.label_name or "y"}) or None,
        scale=None if options.scale == "standard" else options.scale,
        pca=options.pca,
        ones_column=options.ones_column or None,
        precision=None if options.precision == "float32" else options.precision,
    )
    comment = "  # the arguments passed to compare" if read_arguments in ("X", "X, y") else ""
    lines = [
        "from gdbench.data import Preparer, read",
        f"rows, labels = read({', '.join([read_arguments, *read_keywords])}){comment}",
        f"preparer = Preparer({', '.join(preparer_keywords)})",
    ]
    if scales_label:
        lines.insert(0, "from sklearn.preprocessing import StandardScaler")
        lines.append("label_scaler = StandardScaler()")
    return "\n".join(lines)


def _format_keywords(**keywords: object) -> list[str]:
    return [f"{name}={value!r}" for name, value in keywords.items() if value is not None]
