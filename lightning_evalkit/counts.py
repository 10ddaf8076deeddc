"""True and false positives and negatives: what the formula of a count metric takes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Counts:
    """Each class against the rest, shaped `[..., classes]`. Leading axes are thresholds or bootstrap replicates."""

    tp: np.ndarray
    fp: np.ndarray
    fn: np.ndarray
    tn: np.ndarray
    # Which classes occur at all, where weights of zero can hide that from the counts.
    occurs: np.ndarray | None = None

    @classmethod
    def from_totals(
        cls,
        tp: np.ndarray,
        predicted: np.ndarray,
        support: np.ndarray,
        total: np.ndarray,
        occurs: np.ndarray | None = None,
    ) -> Counts:
        fp = _without_rounding_error(predicted - tp, predicted)
        fn = _without_rounding_error(support - tp, support)
        tn = _without_rounding_error(total - predicted - support + tp, total)
        return cls(tp, fp, fn, tn, occurs)

    @property
    def support(self) -> np.ndarray:
        """The positive targets."""
        return self.tp + self.fn

    @property
    def negatives(self) -> np.ndarray:
        """The negative targets."""
        return self.tn + self.fp

    rest = negatives  # Its name in the first release, which users' formulas may use.

    @property
    def predicted(self) -> np.ndarray:
        """The positive predictions."""
        return self.tp + self.fp

    @property
    def total(self) -> np.ndarray:
        return self.tp + self.fp + self.fn + self.tn

    def matrices(self) -> np.ndarray:
        """`[..., classes, 2, 2]`, each `[[tn, fp], [fn, tp]]`."""
        return np.stack([self.tn, self.fp, self.fn, self.tp], -1).reshape(*self.tp.shape, 2, 2)

    def summed(self, included: np.ndarray) -> Counts:
        """One class that holds the sums of the included ones, for a micro average."""
        parts = (self.tp, self.fp, self.fn, self.tn)
        return Counts(*((part * included).sum(-1, keepdims=True) for part in parts))

    def as_binary_tasks(self) -> Counts:
        """Each class as a binary task of its own, `[..., classes, 2]`: the rest, then the class."""
        return Counts(
            tp=np.stack([self.tn, self.tp], -1),
            fp=np.stack([self.fn, self.fp], -1),
            fn=np.stack([self.fp, self.fn], -1),
            tn=np.stack([self.tp, self.tn], -1),
        )

    def with_negative_class(self) -> Counts:
        """From the positive class alone, `[..., 1]`, to both classes, `[..., 2]`."""
        both = self.as_binary_tasks()
        return Counts(*(part[..., 0, :] for part in (both.tp, both.fp, both.fn, both.tn)))


def _without_rounding_error(difference: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Sums of weights round, which must not leave a trace where the true count is zero."""
    return np.where(difference > 1e-14 * scale, difference, 0)
