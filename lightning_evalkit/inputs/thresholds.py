"""Decision thresholds, and the conversion between probabilities and logits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array

DEFAULT_THRESHOLD = 0.5


def logit(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities) - np.log(1 - probabilities)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits.astype(float)))


class Thresholds(NamedTuple):
    """One threshold, or one per label, on both scales: a probability alone cannot tell logit 40 from 41."""

    probabilities: tuple[float, ...]
    logits: tuple[float, ...]

    @classmethod
    def at(cls, values: float | Sequence[float] | np.ndarray | None, score_type: str = "probabilities") -> Thresholds:
        """`values` are of this `score_type`. None is the default threshold."""
        given = np.atleast_1d(np.asarray(DEFAULT_THRESHOLD if values is None else values, float))
        if score_type == "logits":
            return cls.from_lists(_sigmoid_rounded_down(given), given)
        return cls.from_lists(given, logit(given.clip(0, 1)))

    @classmethod
    def from_lists(cls, probabilities: Iterable[float], logits: Iterable[float]) -> Thresholds:
        return cls(tuple(map(float, probabilities)), tuple(map(float, logits)))

    def for_score_type(self, score_type: str) -> tuple[float, ...]:
        return self.logits if score_type == "logits" else self.probabilities

    def for_report(self, per_label: bool) -> float | list[float]:
        """As probabilities: a list if `per_label` or if there are several, else one number."""
        values = np.clip(self.probabilities, 0, 1).tolist()
        return values if per_label or len(values) > 1 else values[0]

    def binarize(self, scores: Array, score_type: str) -> Array:
        """Which of the `[rows, labels]` scores are at or above their threshold."""
        # In the scores' own precision, so that a float32 0.7 reaches the threshold 0.7.
        dtype = np.float32 if scores.itemsize == 4 else np.float64
        values = np.array(self.for_score_type(score_type), dtype)
        threshold = values.item() if len(values) == 1 else arrays.to_device_of(values, scores)
        return scores >= threshold


def _sigmoid_rounded_down(logits: np.ndarray) -> np.ndarray:
    """Probabilities that, given as thresholds, still let these logits through after rounding."""
    probabilities = sigmoid(logits)
    for bits in range(53, 40, -1):
        too_high = logit(probabilities) > logits
        probabilities = np.where(too_high, probabilities * (1 - 2.0**-bits), probabilities)
    return probabilities
