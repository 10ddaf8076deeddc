"""The scores of the positives. They become the thresholds at which the negatives are counted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_evalkit.states.sorted_scores import spans, sum_ties


class ClassThresholds(NamedTuple):
    """The ascending thresholds of all classes, one class after another."""

    values: np.ndarray
    # The number or weight of the positives that have exactly this score.
    positives_at: np.ndarray
    # Where each class begins, and where the last one ends.
    bounds: np.ndarray

    def including(self, extra: np.ndarray) -> ClassThresholds:
        """With these distinct, ascending thresholds in every class, whether or not a positive has them."""
        within_class = np.stack([self.values[span].searchsorted(extra) for span in spans(self.bounds)])
        places = within_class + self.bounds[:-1, None]
        wanted = np.broadcast_to(extra, places.shape)
        is_new = places >= self.bounds[1:, None]
        inside = ~is_new
        is_new[inside] = self.values[places[inside]] != wanted[inside]
        return ClassThresholds(
            np.insert(self.values, places[is_new], wanted[is_new]),
            np.insert(self.positives_at, places[is_new], 0),
            self.bounds + np.append([0], np.cumsum(is_new.sum(1))),
        )

    def support(self) -> np.ndarray:
        """The number or weight of each class's positives."""
        return np.add.reduceat(self.positives_at, self.bounds[:-1]).astype(float)


@dataclass(frozen=True, eq=False)
class Positives:
    """For each positive target: its ranking score, its class and its weight. Single negatives take this form too."""

    scores: np.ndarray
    classes: np.ndarray
    weights: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return self.scores.nbytes + self.classes.nbytes + (0 if self.weights is None else self.weights.nbytes)

    @staticmethod
    def concatenate(parts: Sequence[Positives]) -> Positives:
        parts = [part for part in parts if len(part.scores)]
        if not parts:
            return Positives(np.empty(0, np.float32), np.empty(0, np.uint8))
        if len(parts) == 1:
            return parts[0]
        return Positives(
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.classes for part in parts]),
            None if parts[0].weights is None else np.concatenate([part.weights for part in parts]),
        )

    def sorted_by_class(self, num_classes: int) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Copies of the scores and weights, sorted by class and then by score, and where each class begins.

        With `num_classes=1` all classes count as one.
        """
        pooled = num_classes == 1
        sizes = [len(self.scores)] if pooled else np.bincount(self.classes, minlength=num_classes)
        bounds = np.append([0], np.cumsum(sizes))
        if self.weights is not None:
            order = np.argsort(self.scores)
            if not pooled:
                order = order[np.argsort(self.classes[order], kind="stable")]
            return self.scores[order], self.weights[order], bounds
        # Sorting values is several times quicker than finding their order.
        scores = self.scores.copy() if pooled else self.scores[np.argsort(self.classes, kind="stable")]
        for span in spans(bounds):
            scores[span].sort()
        return scores, None, bounds

    def to_thresholds(self, num_classes: int) -> ClassThresholds:
        scores, weights, bounds = self.sorted_by_class(num_classes)
        distinct, positives_at, starts = sum_ties(scores, weights, breaks=bounds[bounds < len(scores)])
        return ClassThresholds(distinct, positives_at, starts.searchsorted(bounds))
