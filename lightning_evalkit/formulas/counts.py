"""Metrics of true and false positives and negatives."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Counts:
    """Each class against the rest, shaped `[..., classes]`."""

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray
    tn: np.ndarray
    # Which classes occur at all, where weights of zero can hide that from the counts.
    occurs: np.ndarray | None = None

    @classmethod
    def from_margins(
        cls,
        tp: np.ndarray,
        predicted: np.ndarray,
        support: np.ndarray,
        total: np.ndarray,
        occurs: np.ndarray | None = None,
    ) -> Counts:
        # Sums of weights round, which must not leave a trace where the true count is zero.
        fp, fn, tn = (
            np.where(difference > 1e-14 * scale, difference, 0)
            for difference, scale in (
                (predicted - tp, predicted),
                (support - tp, support),
                (total - predicted - support + tp, total),
            )
        )
        return cls(tp, fp, fn, tn, occurs)

    @property
    def support(self) -> np.ndarray:
        return self.tp + self.fn

    @property
    def predicted(self) -> np.ndarray:
        return self.tp + self.fp

    @property
    def rest(self) -> np.ndarray:
        return self.tn + self.fp

    @property
    def total(self) -> np.ndarray:
        return self.tp + self.fp + self.fn + self.tn

    def matrices(self) -> np.ndarray:
        """`[..., classes, 2, 2]`, each `[[tn, fp], [fn, tp]]`."""
        return np.stack([self.tn, self.fp, self.fn, self.tp], -1).reshape(*self.tp.shape, 2, 2)

    def pooled(self, included: np.ndarray) -> Counts:
        """One class that holds the sums of the included ones."""
        tp, fp, fn, tn = ((part * included).sum(-1, keepdims=True) for part in (self.tp, self.fp, self.fn, self.tn))
        return Counts(tp, fp, fn, tn)

    def two_sided(self) -> Counts:
        """Each class as a task of its own, `[..., classes, 2]`: the rest, then the class."""
        sides = ((self.tn, self.tp), (self.fn, self.fp), (self.fp, self.fn), (self.tp, self.tn))
        return Counts(*(np.stack(pair, -1) for pair in sides))

    def as_binary(self) -> Counts:
        """From the positive class alone, `[..., 1]`, to both classes, `[..., 2]`."""
        both = self.two_sided()
        return Counts(*(part[..., 0, :] for part in (both.tp, both.fp, both.fn, both.tn)))


def precision(counts: Counts) -> np.ndarray:
    return counts.tp / counts.predicted


def recall(counts: Counts) -> np.ndarray:
    return counts.tp / counts.support


def specificity(counts: Counts) -> np.ndarray:
    return counts.tn / counts.rest


def fbeta(counts: Counts, beta: float) -> np.ndarray:
    return (1 + beta**2) * counts.tp / (beta**2 * counts.support + counts.predicted)


def jaccard(counts: Counts) -> np.ndarray:
    return counts.tp / (counts.support + counts.fp)


def cell_accuracy(counts: Counts) -> np.ndarray:
    return (counts.tp + counts.tn) / counts.total


# The formulas below give one number for all classes together.


def balanced_accuracy(counts: Counts) -> np.ndarray:
    return np.nansum(recall(counts), -1) / (counts.support > 0).sum(-1)


def _covariance(matches: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of two labelings with these class sizes, times the squared total. Exactly 0 where one is constant."""
    return (matches * second.sum(-1, keepdims=True) - first * second).sum(-1)


def mcc(counts: Counts) -> np.ndarray:
    true, predicted = counts.support, counts.predicted
    spread = _covariance(true, true, true) * _covariance(predicted, predicted, predicted)
    return np.where(spread > 0, _covariance(counts.tp, true, predicted) / np.sqrt(spread), np.nan)


def kappa(counts: Counts) -> np.ndarray:
    true, predicted = counts.support, counts.predicted
    return _covariance(counts.tp, true, predicted) / _covariance(true, true, predicted)


def weighted_kappa(matrix: np.ndarray, power: int) -> np.ndarray:
    classes = np.arange(matrix.shape[-1], dtype=float)
    cost = np.abs(classes[:, None] - classes) ** power
    true, predicted = matrix.sum(-1), matrix.sum(-2)
    by_chance = ((true @ cost) * predicted).sum(-1) / true.sum(-1)
    return 1 - (matrix * cost).sum((-2, -1)) / by_chance
