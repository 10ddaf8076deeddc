"""Picks the best threshold of each class from its rank table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS, Binary, Multilabel
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.precision_recall_f1 import precision, recall, specificity
from lightning_evalkit.metrics.required_states import report_counts
from lightning_evalkit.metrics.tuning_goal import TuningGoal
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.report import codes
from lightning_evalkit.report.curves import GRID
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.rank_tables import RankTable

_CANDIDATES_AT_ONCE = 2**16
# Above this, a float64 probability no longer tells two logits apart well.
_SATURATED_LOGIT = 30
_RATES = {"precision": precision, "recall": recall, "specificity": specificity}


@dataclass(frozen=True, eq=False)
class Tuning:
    thresholds: Thresholds
    # The goal's metrics at these thresholds.
    values: dict[str, MetricValue]
    notes: dict[str, str]
    # `[[tn, fp], [fn, tp]]` at each threshold.
    confusion: np.ndarray


class _BestThreshold(NamedTuple):
    threshold: float
    # tp, fp, fn and tn at it.
    counts: np.ndarray
    meets_constraint: bool


def tune_thresholds(goal: TuningGoal, merged: MergedState, defaults: Thresholds) -> Tuning:
    """A label without positives or without negatives keeps its default threshold."""
    input_format = merged.input_format
    task = input_format.task
    tables = merged.states[Ranking()]
    names = input_format.ranked_class_names()

    thresholds = np.broadcast_to(defaults.for_score_type(merged.score_type), len(tables)).copy()
    untuned = merged.states[report_counts(input_format, defaults)]
    counts = np.array([untuned.tp, untuned.fp, untuned.fn, untuned.tn])[:, -len(tables) :]
    skipped = []
    unmet = []
    for index, table in enumerate(tables):
        if not (table.positives and table.negatives):
            skipped.append(names[index])
            continue
        choice = _best_threshold(goal, table, input_format)
        thresholds[index] = choice.threshold
        counts[:, index] = choice.counts
        if not choice.meets_constraint:
            unmet.append(names[index])

    tuned_counts = task.for_all_classes(Counts(*counts))
    values = {name: metric.from_states(input_format, tuned_counts) for name, metric in goal.metrics.items()}
    if goal.constrained and isinstance(task, Binary):
        # The constraint is on the positive class, whatever the evaluation's average.
        values = {name: _of_positive_class(value) for name, value in values.items()}

    notes = _notes(goal, skipped, unmet) | extreme_threshold_note(names, thresholds)
    tp, fp, fn, tn = counts if input_format.has_weights else counts.astype(np.int64)
    confusion = np.stack([tn, fp, fn, tp], axis=1).reshape(-1, 2, 2)
    return Tuning(Thresholds.at(thresholds, merged.score_type), values, notes, confusion)


def _of_positive_class(value: MetricValue) -> MetricValue:
    return MetricValue(np.asarray(value.per_class)[-1], value.per_class, POSITIVE_CLASS)


def _notes(goal: TuningGoal, skipped: list[str], unmet: list[str]) -> dict[str, str]:
    notes = {}
    if skipped:
        notes[codes.THRESHOLD_NOT_TUNED] = (
            f"The threshold of {listed(skipped)} is not tuned: that needs a positive and a negative target. "
            "Validate on data that has both."
        )
    if unmet:
        notes[codes.GOAL_NOT_MET] = (
            f"No threshold of {listed(unmet)} reaches {goal.text}, so the closest one was taken. Set an easier goal."
        )
    return notes


def extreme_threshold_note(names: list[str], thresholds: Iterable[float]) -> dict[str, str]:
    """`thresholds` are on the scale of the scores, one for each of `names`."""
    extreme = [name for name, threshold in zip(names, thresholds, strict=True) if threshold > _SATURATED_LOGIT]
    notes = {}
    if extreme:
        notes[codes.EXTREME_THRESHOLD] = (
            f"The best threshold of {listed(extreme)} predicts no positive at all, or is too near 1 to write as a "
            "probability. The callback applies it exactly, but if you apply report.tuned_threshold yourself, the "
            "counts can differ."
        )
    return notes


def _best_threshold(goal: TuningGoal, table: RankTable, input_format: InputFormat) -> _BestThreshold:
    """Of equally good thresholds, the highest wins."""
    # Between two positives a lower threshold only adds false positives, so the positives' scores are the candidates.
    # One more candidate predicts no positive at all.
    rows = np.flatnonzero(table.positives_at)
    tp = np.append(table.tp[rows], [0])
    fp = np.append(table.fp[rows], [0.0])

    shortfall = np.zeros(len(tp))
    merit = np.empty(len(tp))
    for start in range(0, len(tp), _CANDIDATES_AT_ONCE):
        span = slice(start, start + _CANDIDATES_AT_ONCE)
        candidates = table.counts_at(tp[span], fp[span])
        merit[span] = np.nan_to_num(_merit(goal, candidates, input_format), nan=-np.inf)
        if goal.constrained is not None:
            shortfall[span] = np.nan_to_num(_shortfall(goal.constrained, goal.bound, candidates), nan=np.inf)
    closest = np.flatnonzero(shortfall == shortfall.min())
    best = closest[np.argmax(merit[closest])]

    threshold = _middle_of_gap(table, rows[best]) if best < len(rows) else np.inf
    counts = table.counts_at(tp[best, None], fp[best, None])
    return _BestThreshold(threshold, np.ravel([counts.tp, counts.fp, counts.fn, counts.tn]), not shortfall[best])


def _merit(goal: TuningGoal, candidates: Counts, input_format: InputFormat) -> np.ndarray:
    """How good each candidate is. Higher is better."""
    if goal.constrained is not None:
        rate = precision if goal.constrained == "recall" else recall
        return rate(candidates)[:, 0]
    (metric,) = goal.metrics.values()
    if isinstance(input_format.task, Multilabel):
        input_format = replace(input_format, task=Multilabel(1))
        metric = metric.with_options(labels=None)
    result = metric.from_states(input_format, input_format.task.for_all_classes(candidates))
    values = np.asarray(result.per_class)[:, -1] if result.value is None else result.value
    return values if metric.higher_is_better else -values


def _shortfall(constrained: str, bound: float, candidates: Counts) -> np.ndarray:
    """By how much each candidate misses the constraint. 0 where it holds."""
    if constrained == "fpr":
        missing = candidates.fp / candidates.negatives - bound
    else:
        missing = bound - _RATES[constrained](candidates)
    return missing[:, 0].clip(0)


def _middle_of_gap(table: RankTable, row: int) -> float:
    """The middle of the thresholds known to give this row's counts, so that a new positive just below is kept."""
    highest = float(table.thresholds[row])
    below = slice(row + 1, row + 1 + len(GRID))
    adds_nothing = (table.positives_at[below] == 0) & (table.fp[below] == table.fp[row])
    same_counts = np.logical_and.accumulate(adds_nothing)
    lower = table.thresholds[below][same_counts & np.isfinite(table.thresholds[below])]
    if not len(lower) or not np.isfinite(highest):
        return highest
    return (highest + float(lower[-1])) / 2
