"""Infer classification or regression from the labels, and encode them as numbers."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

import gdkernels as gk
from gdbench.data.dataset import Array, RawDataset, RawSplit
from gdbench.data.limits import MAX_CLASSES
from gdbench.data.values import find_category_indices, quote_value, quote_values
from gdbench.errors import InputError

MAX_UNAMBIGUOUS_CLASSES = 10
MAX_INTEGER_CLASSES = 20
"""More distinct integers are classes only with further evidence."""
_CLASS_NAME = re.compile(r"(?i)(.*[ _.-])?(class|category|digit|letter|cluster|species)([ _.-]?(id|label))?")
_GENERIC_NAME = re.compile(r"(?i)\d*|y|(.*[ _.-])?(target|outcome|labels?|id|code|type|group|subject)")
_LABEL_NAME = re.compile(r"(?i)(.*[ _.-])?labels?")


@dataclass(frozen=True)
class LabelEncoder:
    """The loss and the classes that the training labels imply."""

    loss: gk.Loss
    classes: tuple[str, ...]
    """Sorted by value; empty for regression."""
    note: str

    def transform(self, y: Array, name: str) -> Array:
        """Return the class indices of y, or y itself for regression."""
        if self.loss.is_classification:
            values, inverse = _find_unique_labels(y)
            indices = np.array(find_category_indices(map(_format_class_name, values), self.classes))
            if (indices < 0).any():
                unseen = quote_values(map(_format_class_name, values[indices < 0]))
                raise InputError(
                    f"{name} has labels that no training row has: {unseen}. "
                    f"The training rows have {quote_values(self.classes)}."
                )
            y = indices[inverse]
        elif y.dtype == object:
            raise InputError(f"{name}: the labels are text, but those of the training rows are numbers.")
        if message := self.loss.get_label_error(y):
            raise InputError(f"{name}: the label is invalid for --loss {self.loss.name}. {message}")
        return y


def find_labeled_rows(split: RawSplit) -> Array:
    """Return the indices of the rows whose label is not missing."""
    y = split.y
    if y.dtype != object and (infinite_rows := np.flatnonzero(np.isinf(y))).size:
        raise InputError(f"{split.name}, row {infinite_rows[0] + 1:,}: the label is infinite.")
    rows = np.flatnonzero([value is not None for value in y] if y.dtype == object else ~np.isnan(y))
    if not rows.size:
        raise InputError(f"{split.name} has no row with a label.")
    return rows


def fit_label_encoder(raw: RawDataset, y: Array, loss_name: str | None) -> LabelEncoder:
    """Return an encoder for the non-missing labels y. If `loss_name` is None, infer the loss from y."""
    label = "label" if raw.label_name is None else f"label {quote_value(raw.label_name)}"
    subject = f"{raw.train.name}: the {label}"
    values, inverse = _find_unique_labels(y)
    count, is_text = len(values), y.dtype == object
    if count == 1:
        class_name = quote_value(_format_class_name(values[0]))
        raise InputError(f"{subject} has a single class, {class_name}; expected at least two.")
    classification_loss = "logistic" if count == 2 else "softmax"
    if loss_name is None:
        is_classification: bool | None = True
        if not is_text and not raw.has_categorical_label:
            is_classification = infer_is_classification(values, np.bincount(inverse), raw.label_name or "")
        if is_classification is None:
            raise InputError(
                f"{subject} has {count:,} distinct integers, which could be classes or quantities. "
                f"Specify --loss {classification_loss} for classification, or --loss squared for regression."
            )
        loss_name = classification_loss if is_classification else "squared"
    loss = gk.LOSSES[loss_name]

    if not loss.is_classification:
        if is_text:
            raise InputError(f"{subject} has {quote_values(values)}, but --loss {loss.name} needs numbers.")
        note = f"The {label} has {count:,} distinct values: regression with {loss.name} loss"
        hint = f"; --loss {classification_loss} would treat them as classes" if count <= MAX_CLASSES else ""
        return LabelEncoder(loss, (), f"{note}{hint}.")
    if count > MAX_CLASSES:
        hint = "Specify another --label" if is_text else "--loss squared treats it as a number"
        raise InputError(f"{subject} has {count:,} classes; the limit is {MAX_CLASSES:,}. {hint}.")
    classes = tuple(map(_format_class_name, values))
    note = f"The {label} has {count:,} classes ({quote_values(classes, 3)}): {loss.name} loss"
    note += "." if is_text else "; --loss squared would treat it as a number."
    return LabelEncoder(loss, classes, note)


def infer_is_classification(values: Array, counts: Array, label_name: str = "") -> bool | None:
    """Return whether sorted unique `values`, with `counts` rows each, are classes; None if ambiguous."""
    value_count, mean_count = len(values), counts.mean()
    if (values % 1).any() or value_count > MAX_CLASSES:
        return False
    if value_count == 2:
        return True
    span = float(values[-1]) - float(values[0]) + 1
    is_enumerated = values[0] in (0, 1) and value_count >= 0.9 * span
    has_label_name = _LABEL_NAME.fullmatch(label_name)
    has_class_name = bool(_CLASS_NAME.fullmatch(label_name) or (is_enumerated and has_label_name))
    if mean_count >= 2 and (has_class_name or (is_enumerated and value_count <= MAX_UNAMBIGUOUS_CLASSES)):
        return True
    if mean_count < 5 and counts.min() < 3:
        return None if has_class_name else False
    if value_count <= MAX_UNAMBIGUOUS_CLASSES:
        return True
    is_balanced = counts.std() <= 0.6 * mean_count  # A quantity's distribution has thin tails.
    is_range = values[0] > 1 and value_count >= span / 2  # such as ages from 18 to 35
    if value_count <= MAX_INTEGER_CLASSES and not is_range:
        return bool(is_balanced or counts.min() >= max(3, mean_count / 10))
    if not _GENERIC_NAME.fullmatch(label_name):
        is_balanced = counts.var() <= mean_count / 4  # balanced by design, not by chance
    return None if is_balanced and (is_enumerated or has_label_name) else False


def _format_class_name(value: Any) -> str:
    """Return the same string for 1, 1.0 and "1", so that training and test files share one mapping."""
    return str(int(value)) if isinstance(value, np.floating) and value.is_integer() else str(value)


def _find_unique_labels(y: Array) -> tuple[Array, Array]:
    """Return `np.unique(y, return_inverse=True)`. For strings, sort only the unique values."""
    if y.dtype != object:
        return np.unique(y, return_inverse=True)
    indices = {value: index for index, value in enumerate(sorted(set(y)))}
    return np.array(list(indices), object), np.array([indices[value] for value in y])
