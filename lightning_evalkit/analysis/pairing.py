"""Brings the saved predictions of two reports into one order, and makes sure that they are of the same samples."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.analysis.from_predictions import saved_samples
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.units import factorize
from lightning_evalkit.messages import listed
from lightning_evalkit.report import Report

_ADVICE = "Evaluate both models on the same data, with ids if the order can differ."


def pair_samples(a: Report, b: Report) -> tuple[Batch, Batch]:
    """If only one report has units, the other's samples get them too."""
    first, second = _in_one_order(a, b)
    units = [factorize(samples.units)[1] for samples in (first, second) if samples.units is not None]
    if not units:
        return first, second
    # Other names are no problem, as long as the same samples belong together.
    num_pairs = len(np.unique(units[0] * len(units[0]) + units[-1]))
    if not num_pairs == units[0].max() + 1 == units[-1].max() + 1:
        raise ValueError(f"The reports are of different samples or orders: their units differ. {_ADVICE}")
    return replace(first, units=units[0]), replace(second, units=units[0])


def samples_in_order_of(reference: Report, report: Report) -> Batch:
    """The samples of `report`, in the order that pairs `reference` with itself. So any number of reports pair up."""
    first, second = pair_samples(reference, report)
    if first.ids is None:
        return second
    # Pairing by position leaves the reference in its own order, while pairing by id sorts it.
    order = np.argsort(np.asarray(first.ids).astype(str), kind="stable")
    return second.take(order)


def can_pair(*reports: Report) -> bool:
    """Whether all have their predictions, and tell which rows belong together."""
    saved = [report.predictions for report in reports if report.predictions is not None]
    has_units = any(predictions.units is not None for predictions in saved)
    return len(saved) == len(reports) and (has_units or not any(report.flattened for report in reports))


def check_same_data(a: Report, b: Report) -> None:
    """Raises unless both reports are of the same samples, as far as they show it with or without predictions."""
    _check_same_size(a, b)
    support = b.support
    has_names = [report.class_names != list(map(str, range(len(report.class_names)))) for report in (a, b)]
    class_in_a = _classes_by_name(a, b)
    if class_in_a is not None:
        support = np.bincount(class_in_a, b.support, len(a.class_names))[: len(a.class_names)]
    elif all(has_names) and a.class_names != b.class_names:
        raise ValueError(
            f"The reports have different classes: {listed(a.class_names)} against {listed(b.class_names)}. "
            "Evaluate both models with the same class names, in the same order."
        )
    if a.num_rows != b.num_rows or not np.allclose(a.support, support, rtol=1e-6):
        raise ValueError(f"The reports are of different samples: the sizes of their classes differ. {_ADVICE}")
    if can_pair(a, b):
        pair_samples(a, b)


def _classes_by_name(a: Report, b: Report) -> np.ndarray | None:
    """For each class of `b` its index in `a`, or a new one. None unless that is what tells their classes apart.

    Two models of one dataset can have their columns in other orders, and one can predict a label that the other lacks.
    """
    if not a.task == b.task == "multiclass" or a.class_names == b.class_names:
        return None
    true_a, true_b = ({r.class_names[index] for index in np.flatnonzero(r.support)} for r in (a, b))
    if true_a != true_b:
        return None
    index_of = {name: index for index, name in enumerate(dict.fromkeys([*a.class_names, *b.class_names]))}
    return np.array([index_of[name] for name in b.class_names])


def _check_same_size(a: Report, b: Report) -> None:
    if bool(a.aggregate) != bool(b.aggregate):
        raise ValueError("One report is of pooled units, and the other of samples. Evaluate both with aggregate.")
    if a.num_samples == b.num_samples and _classes_by_name(a, b) is not None:
        return
    # Flattened rows include padding, which can differ with the batch size.
    if _describe(a) != _describe(b) and not (a.flattened and b.flattened and a.support.shape == b.support.shape):
        raise ValueError(f"The reports are of different samples: {_describe(a)} against {_describe(b)}. {_ADVICE}")


def _in_one_order(a: Report, b: Report) -> tuple[Batch, Batch]:
    first = saved_samples(a, "Report a")
    second = saved_samples(b, "Report b")
    if not can_pair(a, b):
        raise ValueError(
            "The rows are flattened tokens or pixels, which are not independent. Evaluate them as (B, T, C)."
        )
    _check_same_size(a, b)
    class_in_a = _classes_by_name(a, b)
    if class_in_a is None:
        return _pair(a, b, first, second)
    first, second = _pair(a, b, first, replace(second, target=class_in_a[second.target]))
    class_in_b = np.zeros(class_in_a.max() + 1, np.int64)
    class_in_b[class_in_a] = np.arange(len(class_in_a))
    return first, replace(second, target=class_in_b[second.target])


def _pair(a: Report, b: Report, first: Batch, second: Batch) -> tuple[Batch, Batch]:
    if first.ids is None or second.ids is None:
        return _pair_by_position(first, second)
    if not (a.ids_are_indices or b.ids_are_indices):
        return _pair_by_id(first, second)
    # The same sample can have another index in a copy of the dataset, and a user's ids need not be indices at all.
    if a.ids_are_indices and b.ids_are_indices:
        preferred, fallback = _pair_by_id, _pair_by_position
    else:
        preferred, fallback = _pair_by_position, _pair_by_id
    try:
        return preferred(first, second)
    except ValueError:
        with suppress(ValueError):
            return fallback(first, second)
        raise


def _pair_by_id(first: Batch, second: Batch) -> tuple[Batch, Batch]:
    first_ids = np.asarray(first.ids).astype(str)
    second_ids = np.asarray(second.ids).astype(str)
    unmatched = np.setxor1d(first_ids, second_ids)
    if len(unmatched):
        raise ValueError(
            f"The reports are of different samples: only one has the ids {listed(unmatched.tolist())}. {_ADVICE}"
        )
    return _pair_by_position(first.take(np.argsort(first_ids)), second.take(np.argsort(second_ids)))


def _pair_by_position(first: Batch, second: Batch) -> tuple[Batch, Batch]:
    second_truth = _ground_truth(second)
    for name, values in _ground_truth(first).items():
        if not np.array_equal(values, second_truth[name]):
            raise ValueError(
                f"The reports are of different samples, or in different orders: their {name} differ. {_ADVICE}"
            )
    for name in first.groups.keys() & second.groups.keys():
        if not np.array_equal(first.groups[name].astype(str), second.groups[name].astype(str)):
            raise ValueError(f"The reports are of different samples or orders: group {name!r} differs. {_ADVICE}")
    return first, second


def _describe(report: Report) -> str:
    return f"{report.num_samples:,} {report.task} samples of {len(report.class_names)} classes"


def _ground_truth(samples: Batch) -> dict[str, np.ndarray]:
    """What must be equal in two reports, leaving out ignored rows: padding can differ with the batch size."""
    valid = samples.valid_mask()
    counted = arrays.any_in_row(valid)
    weights = np.ones(samples.num_rows) if samples.weights is None else samples.weights
    return {
        "rows": samples.sample_of_row()[counted],
        "targets": np.where(valid, samples.target, -1)[counted],
        "weights": weights[counted],
    }
