"""The state of metrics that score each sample by itself, and then take the mean: Dice, and `average="samples"`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.states.base import SumState
from lightning_evalkit.states.by_sample import CountsBySample, count_by_sample, weights_by_sample

# The most pairs of a sample and a class that are counted at a time.
_CELLS_AT_ONCE = 2**20

# Which of a sample's classes get a score.
IN_EITHER = "in the target or the prediction"
IN_TARGET = "in the target"
EVERY_CLASS = "every class"


class ScoreSums(NamedTuple):
    """Sums over the samples, with w for a sample's weight and x for its score. Each is `[..., columns]`.

    The last column is of the samples as a whole. Those before it, if any, are of the classes.
    """

    w: Array
    wx: Array
    # For the variance of the mean.
    ww: Array
    wwx: Array
    wwxx: Array
    # The weight of the samples whose score is or includes 0/0.
    undefined: Array
    # The weight of the samples whose target has the class, or any of the classes.
    in_target: Array


class _ScoreTable(NamedTuple):
    """Each is `[samples, columns]`."""

    values: Array
    # Whether the value is part of the mean.
    counts: Array
    is_undefined: Array
    in_target: Array


@dataclass(frozen=True)
class SampleScores(SumState):
    """Sums of tp / (tp + fp_cost * fp + fn_cost * fn) within each sample. A formula gets `ScoreSums`.

    With the right costs this is precision, recall, any F-score or the Jaccard index.
    """

    thresholds: Thresholds | None
    fp_cost: float
    fn_cost: float
    # The classes that a sample's score covers. None for all.
    classes: tuple[int, ...] | None
    # How they become one score: "macro", "weighted" or "micro".
    average: str
    # IN_EITHER, IN_TARGET or EVERY_CLASS.
    scored: str
    # The score for 0/0, and of a sample in which no class is scored. None leaves these out.
    zero_division: float | None
    per_class: bool = True

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        num_classes = input_format.task.num_classes if self.per_class else 0
        return (len(ScoreSums._fields), num_classes + 1)

    def dtype(self, input_format: InputFormat) -> str:
        return "float64"

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        task = input_format.task
        for part in _in_parts(batch, task.num_classes):
            counts = count_by_sample(part, task.predict(part, self.thresholds, score_type), task)
            total += _sum_over_samples(self._score_samples(counts), weights_by_sample(part))

    def read(self, total: np.ndarray, input_format: InputFormat) -> ScoreSums:
        return ScoreSums(*np.moveaxis(total, -2, 0))

    def _score_samples(self, counts: CountsBySample) -> _ScoreTable:
        covered = counts
        if self.classes is not None:
            columns = arrays.to_device_of(np.array(self.classes), counts.tp)
            covered = CountsBySample(*(part[:, columns] for part in counts))
        overall = self._score_overall(covered)
        if not self.per_class:
            return overall
        join = arrays.library(counts.tp).concatenate
        return _ScoreTable(*(join(pair, 1) for pair in zip(self._score_classes(counts), overall, strict=True)))

    def _score_classes(self, counts: CountsBySample) -> _ScoreTable:
        tp, fp, fn, has_rows = counts
        where = arrays.library(tp).where
        in_target = tp + fn > 0
        is_scored = {IN_EITHER: in_target | (fp > 0), IN_TARGET: in_target, EVERY_CLASS: has_rows}[self.scored]
        denominator = tp + self.fp_cost * fp + self.fn_cost * fn
        is_defined = denominator > 0
        values = where(is_defined, tp / where(is_defined, denominator, 1), self.zero_division or 0)
        is_counted = is_scored & is_defined if self.zero_division is None else is_scored
        return _ScoreTable(values, is_counted, is_scored & ~is_defined, in_target)

    def _score_overall(self, counts: CountsBySample) -> _ScoreTable:
        """One column, from all the classes of `counts`."""
        where = arrays.library(counts.tp).where
        has_rows = _any_class(counts.has_rows)
        if self.average == "micro":
            counts = CountsBySample(_sum_classes(counts.tp), _sum_classes(counts.fp), _sum_classes(counts.fn), has_rows)
        classes = self._score_classes(counts)

        weights = arrays.cast(classes.counts, "float64")
        if self.average == "weighted":
            by_support = weights * (counts.tp + counts.fn)
            weights = where(_sum_classes(by_support) > 0, by_support, weights)
        total_weight = _sum_classes(weights)
        has_score = total_weight > 0
        means = _sum_classes(classes.values * weights) / where(has_score, total_weight, 1)
        return _ScoreTable(
            values=where(has_score, means, self.zero_division or 0),
            counts=has_score if self.zero_division is None else has_rows,
            is_undefined=_any_class(classes.is_undefined) | (has_rows & ~has_score),
            in_target=_any_class(classes.in_target),
        )


def _sum_classes(values: Array) -> Array:
    return values.sum(1)[:, None]


def _any_class(flags: Array) -> Array:
    return flags.any(1)[:, None]


def _sum_over_samples(scores: _ScoreTable, sample_weights: Array) -> Array:
    """The fields of `ScoreSums`, stacked."""
    weights = arrays.cast(sample_weights, "float64")[:, None]
    w = weights * scores.counts
    wx = w * scores.values
    terms = ScoreSums(w, wx, w * w, w * wx, wx * wx, weights * scores.is_undefined, weights * scores.in_target)
    return arrays.library(w).stack(tuple(terms)).sum(1)


def _in_parts(batch: Batch, num_classes: int) -> Iterable[Batch]:
    """Whole samples, and few enough at a time to keep the temporary memory small."""
    num_row_parts = len(arrays.row_parts(batch.target if batch.scores is None else batch.scores))
    step = min(math.ceil(batch.num_samples / num_row_parts), max(1, _CELLS_AT_ONCE // num_classes))
    if step >= batch.num_samples:
        return [batch]
    return batch.split([*range(0, batch.num_samples, step), batch.num_samples])
