"""The saved predictions as a table with one row for each sample, the lowest margin first.

A *cell* is one prediction: a row of a binary or multiclass task, or one label in a row of a multilabel task.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

# As in the metric log_loss.
_EPSILON = float(np.finfo(float).eps)
# The scores are widened to float64 in parts of this many.
_SCORES_AT_ONCE = 2**22
# The columns that need pandas to mark them as empty where nothing of a sample counts, and their type then.
_NULLABLE_TYPES = {"true": None, "predicted": None, "correct": "boolean", "position": "Int64"}


class PredictionContext(NamedTuple):
    """What a report knows about its saved predictions."""

    task: str
    # "logits", "probabilities" or "labels".
    score_type: str
    class_names: list[str]
    # In the type of the scores: one, or one for each label. None where no single threshold applies.
    thresholds: np.ndarray | None


class _CellResults(NamedTuple):
    """Each is `[rows, labels per row]`. The numbers are NaN if the model gave labels."""

    predicted: np.ndarray
    confidence: np.ndarray
    margin: np.ndarray
    loss: np.ndarray


def sample_table(saved: Mapping[str, Any], context: PredictionContext) -> Any:
    """`saved` has the fields of `Predictions`, whose `to_pandas` describes the result."""
    import pandas

    columns = _columns_of_results(saved, context)
    num_samples = len(columns["margin"])
    ids = np.arange(num_samples) if saved["ids"] is None else saved["ids"]
    identity = {"id": ids} if saved["units"] is None else {"id": ids, "unit": saved["units"]}
    is_counted = columns.pop("is_counted")
    for name, values in saved["groups"].items():
        while name in identity or name in columns:
            name = f"group {name}"
        identity[name] = values

    # Without scores there are no margins, and the mistakes come first. Samples in which nothing counts come last.
    margin = np.nan_to_num(columns["margin"], nan=0)
    confidence = np.nan_to_num(columns["confidence"], nan=0)
    order = np.lexsort((ids, -confidence, columns["correct"], margin, ~is_counted))
    table = pandas.DataFrame(identity | columns)
    if not is_counted.all():
        for name, dtype in _NULLABLE_TYPES.items():
            if name in columns:
                table[name] = table[name].astype(dtype or table[name].dtype).where(is_counted)
    return table.iloc[order].reset_index(drop=True)


def _columns_of_results(saved: Mapping[str, Any], context: PredictionContext) -> dict[str, np.ndarray]:
    """A sample is shown by its wrong cell with the lowest margin or, if all are right, by the lowest of those."""
    num_rows = len(saved["target"])
    target = saved["target"].reshape(num_rows, -1)
    labels_per_row = target.shape[1]
    with np.errstate(all="ignore"):
        cells = _CellResults(*(values.ravel() for values in _cells(saved, context)))
    valid = np.ones(target.size, bool) if saved["valid"] is None else saved["valid"].ravel()
    is_wrong = (cells.predicted != target.ravel()) & valid

    sample_rows = np.ones(num_rows, np.int64) if saved["sample_rows"] is None else saved["sample_rows"]
    sizes = sample_rows.astype(np.int64) * labels_per_row
    starts = np.cumsum(sizes) - sizes
    shown = _shown_cells(cells.margin, is_wrong, valid, starts, sizes)
    rows, label = np.divmod(shown, labels_per_row)

    columns = {
        "true": _class_names(target.ravel()[shown], label, context),
        "predicted": _class_names(cells.predicted[shown], label, context),
        "correct": ~is_wrong[shown],
        "confidence": np.where(valid[shown], cells.confidence[shown], np.nan),
        "margin": np.where(valid[shown], cells.margin[shown], np.nan),
        "loss": _mean_loss(cells.loss, valid, saved["weights"], starts),
    }
    if saved["sample_rows"] is not None:
        columns["position"] = rows - starts // labels_per_row
    if len(starts) < target.size:
        columns["errors"] = np.add.reduceat(is_wrong, starts, dtype=np.int64)
    return columns | {"is_counted": valid[shown]}


def _shown_cells(
    margin: np.ndarray, is_wrong: np.ndarray, valid: np.ndarray, starts: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    has_error = np.logical_or.reduceat(is_wrong, starts)
    is_candidate = np.where(np.repeat(has_error, sizes), is_wrong, valid)
    order = np.where(is_candidate, np.nan_to_num(margin, nan=0), np.inf)
    lowest = np.flatnonzero(order == np.repeat(np.minimum.reduceat(order, starts), sizes))
    return lowest[np.searchsorted(lowest, starts)]


def _mean_loss(loss: np.ndarray, valid: np.ndarray, weights: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
    """Weights count only within a sample, and not if all of its own are 0."""
    shares = valid.astype(float)
    if weights is not None:
        weighted = shares * np.repeat(weights, len(loss) // len(weights))
        has_weight = np.add.reduceat(weighted, starts) > 0
        shares = np.where(np.repeat(has_weight, np.diff(starts, append=len(loss))), weighted, shares)
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.where(shares > 0, loss, 0) * shares, starts) / np.add.reduceat(shares, starts)


def _class_names(values: np.ndarray, label: np.ndarray, context: PredictionContext) -> np.ndarray:
    names = np.array(context.class_names, dtype=object)
    if context.task != "multilabel":
        return names[values.astype(np.int64)]
    return np.where(values, names[label], ("not " + names)[label])


def _cells(saved: Mapping[str, Any], context: PredictionContext) -> _CellResults:
    target = saved["target"]
    scores = saved["scores"]
    if scores is None:
        unknown = np.full(target.shape, np.nan)
        return _CellResults(saved["predicted"], unknown, unknown, unknown)
    if context.task != "multiclass":
        return _threshold_cells(scores, target, context)
    predicted = scores.argmax(1) if saved["predicted"] is None else saved["predicted"]
    step = max(1, _SCORES_AT_ONCE // scores.shape[1])
    parts = [slice(start, start + step) for start in range(0, len(scores), step)]
    by_part = [_multiclass_cells(scores[rows], target[rows], predicted[rows], context.score_type) for rows in parts]
    return _CellResults(*map(np.concatenate, zip(*by_part, strict=True)))


def _multiclass_cells(scores: np.ndarray, target: np.ndarray, predicted: np.ndarray, score_type: str) -> _CellResults:
    rows = np.arange(len(scores))
    scores = scores.astype(float)
    if score_type == "logits":
        shifted = scores - scores.max(1, keepdims=True)
        exponentials = np.exp(shifted)
        totals = exponentials.sum(1)
        probabilities = exponentials / totals[:, None]
        loss = np.log(totals) - shifted[rows, target]
    else:
        probabilities = scores.clip(0, 1)
        loss = -np.log(probabilities[rows, target].clip(_EPSILON, 1 - _EPSILON))
    confidence = probabilities[rows, predicted]
    of_true = probabilities[rows, target]
    probabilities[rows, target] = -np.inf
    return _CellResults(predicted, confidence, of_true - probabilities.max(1), loss)


def _threshold_cells(scores: np.ndarray, target: np.ndarray, context: PredictionContext) -> _CellResults:
    if context.thresholds is None:
        raise ValueError(
            "These predictions were pooled from folds that each have a threshold of their own, so the table cannot "
            "say what was predicted. Join the tables of the folds' own reports with pandas.concat."
        )
    are_logits = context.score_type == "logits"
    scores = scores.astype(np.result_type(scores, np.float32), copy=False)
    if scores.shape[1] > target.shape[1]:  # A binary task with a column for each class.
        scores = scores[:, 1:] - scores[:, :1] if are_logits else scores[:, 1:]
    # In the scores' own precision, as the metrics compare them.
    predicted = scores >= context.thresholds.astype(scores.dtype)

    scores = scores.astype(float)
    if are_logits:
        of_positive = 1 / (1 + np.exp(-scores))
        loss = np.logaddexp(0, np.where(target, -scores, scores))
    else:
        of_positive = scores.clip(0, 1)
        loss = -np.log(np.where(target, of_positive, 1 - of_positive).clip(_EPSILON, 1 - _EPSILON))
    confidence = np.where(predicted, of_positive, 1 - of_positive)
    margin = np.where(predicted == target, 2 * confidence - 1, 1 - 2 * confidence)
    return _CellResults(predicted, confidence, margin, loss)
