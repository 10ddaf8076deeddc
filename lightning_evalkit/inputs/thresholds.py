"""Between probabilities and logits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


def logit(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities) - np.log(1 - probabilities)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits.astype(float)))


def _reaching(logits: np.ndarray) -> np.ndarray:
    """Probabilities that, given as thresholds, still let these logits through after rounding."""
    probabilities = sigmoid(logits)
    for bits in range(53, 40, -1):
        probabilities = np.where(logit(probabilities) > logits, probabilities * (1 - 2.0**-bits), probabilities)
    return probabilities


class Thresholds(NamedTuple):
    """One threshold, or one per label, on both scales: a probability alone cannot tell logit 40 from 41."""

    probabilities: tuple[float, ...]
    logits: tuple[float, ...]

    @classmethod
    def at(cls, values: float | tuple[float, ...] | np.ndarray, kind: str = "probabilities") -> Thresholds:
        given = np.atleast_1d(np.asarray(values, float))
        pair = (_reaching(given), given) if kind == "logits" else (given, logit(given.clip(0, 1)))
        return cls(*(tuple(scale.tolist()) for scale in pair))

    def shown(self, per_label: bool) -> float | list[float]:
        values = np.clip(self.probabilities, 0, 1).tolist()
        return values if per_label or len(values) > 1 else values[0]
