"""Checks the values of a batch on its device. Invalid ones are only counted here; the sync raises on every rank."""

import math

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import NOT_PROBABILITY, InvalidValueCounts
from lightning_evalkit.inputs.reader import RawBatch
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.options import IGNORE_NAN

# Rounded probabilities can exceed 1 slightly. Published ones were seen to do so by 1e-5.
PROBABILITY_TOLERANCE = 1e-4


def check_values(raw: RawBatch, invalid: InvalidValueCounts, samples_are_kept: bool) -> Batch:
    """Invalid labels become 0, so that the states can take the batch. `invalid` then prevents any result."""
    input_format = raw.layout.input_format
    task = input_format.task

    target = _widened(raw.target)
    mask = None if raw.mask is None else _check_mask(raw.mask, invalid)
    valid = _counted(target, mask, input_format.ignore_index)
    invalid.note_labels(target, valid, task)
    target = _check_labels("target", target, valid, task, invalid)

    if input_format.has_scores:
        scores = _as_floats(raw.preds)
        if mask is not None and samples_are_kept:
            # No metric reads masked scores, but they would be saved, and would decide what the bootstrap draws.
            scores = _zero_unless(mask.reshape(len(mask), -1), scores)
        predicted = task.top_classes(scores)
        for rows in arrays.row_parts(scores):
            valid_part = None if valid is None else valid[rows]
            problems = task.unusable_scores(scores[rows], None if predicted is None else predicted[rows])
            for problem, places in problems.items():
                invalid.add(problem, places, valid=valid_part)
            _check_probabilities(scores[rows], valid_part, input_format, invalid)
    else:
        scores = None
        labels = _widened(raw.preds.reshape(target.shape))
        predicted = _check_labels("preds", labels, valid, task, invalid)

    weights = raw.weights
    if weights is not None:
        if mask is not None:
            weights = _zero_unless(arrays.any_in_row(mask), weights)
        usable = (weights >= 0) & (weights < math.inf)
        invalid.add("weights", ~usable, weights)

    rows_per_sample = raw.layout.rows_per_sample
    sample_rows = None if rows_per_sample == 1 else np.full(len(target) // rows_per_sample, rows_per_sample)
    return Batch(target, scores, predicted, valid, weights, sample_rows, raw.ids, raw.groups, raw.units)


def _widened(labels: Array) -> Array:
    # Beside uint8 labels, torch would wrap ignore_index=-1 around to 255. Beside bfloat16 ones it would round it.
    return arrays.at_least_float32(labels) if arrays.is_numpy(labels) or arrays.is_float(labels) else labels.long()


def _check_mask(mask: Array, invalid: InvalidValueCounts) -> Array:
    """As new booleans: the mask can be a view of the buffer or of the user's tensor."""
    if arrays.is_bool(mask):
        return arrays.copy(mask)
    is_set = mask != 0
    invalid.add("mask", is_set & (mask != 1), mask)
    return is_set


def _counted(target: Array, mask: Array | None, ignore_index: int | str | None) -> Array | None:
    """The targets that are neither masked nor ignored. None where all are known to count."""
    valid = mask
    if ignore_index is not None:
        not_ignored = ~arrays.library(target).isnan(target) if ignore_index == IGNORE_NAN else target != ignore_index
        valid = not_ignored if mask is None else mask & not_ignored
    if valid is None or (arrays.is_numpy(valid) and valid.all()):
        return None
    return valid


def _zero_unless(keep: Array, values: Array) -> Array:
    """In the type of `values`."""
    zero = values.dtype.type(0) if arrays.is_numpy(values) else values.new_zeros(())
    return arrays.library(values).where(keep, values, zero)


def _as_floats(scores: Array) -> Array:
    if arrays.is_float(scores):
        return scores
    return arrays.cast(scores, "float64" if arrays.has_float64(arrays.device_of(scores)) else "float32")


def _check_labels(argument: str, labels: Array, valid: Array | None, task: Task, invalid: InvalidValueCounts) -> Array:
    library = arrays.library(labels)
    if valid is not None:
        labels = _zero_unless(valid, labels)
    if not (arrays.is_numpy(labels) and _all_are_labels(labels, task.num_label_values)):
        good = (labels >= 0) & (labels < task.num_label_values)
        if arrays.is_float(labels):
            good = good & (labels == library.floor(labels))
        invalid.add(argument, ~good, labels)
        labels = library.where(good, labels, 0)
    return task.cast_labels(labels)


def _all_are_labels(labels: np.ndarray, num_values: int) -> bool:
    """One quick pass, after which the CPU can skip the counting. False can also mean "not sure"."""
    if labels.dtype.kind == "f":
        return num_values == 2 and np.count_nonzero(labels == 1) + np.count_nonzero(labels == 0) == labels.size
    # Seen as unsigned, a negative label is a huge one.
    highest = int(labels.view(f"u{labels.itemsize}").max())
    value_bits = 8 * labels.itemsize - (1 if labels.dtype.kind == "i" else 0)
    return highest < min(num_values, 2**value_bits)


def _check_probabilities(
    scores: Array, valid: Array | None, input_format: InputFormat, invalid: InvalidValueCounts
) -> None:
    """Count the scores outside 0 to 1, for as long as the scores may be probabilities."""
    low = -PROBABILITY_TOLERANCE
    high = 1 + PROBABILITY_TOLERANCE
    parts = [slice(None)]
    if arrays.is_numpy(scores) and not input_format.declared_score_type:
        # The first row usually proves that they are logits, which spares a pass over all rows.
        parts.insert(0, slice(1))
    for rows in parts:
        if "probabilities" not in invalid.possible_score_types(input_format):
            return
        part = arrays.at_least_float32(scores[rows])
        if arrays.is_numpy(part) and part.min() >= low and part.max() <= high:
            continue
        invalid.add(NOT_PROBABILITY, (part < low) | (part > high), part, None if valid is None else valid[rows])
