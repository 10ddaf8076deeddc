"""The keys of the positives, which become the thresholds of the rank tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np


def spans(bounds: Sequence[int] | np.ndarray) -> list[slice]:
    return [slice(*pair) for pair in pairwise(np.asarray(bounds).tolist())]


def sum_equal(
    keys: np.ndarray, weights: np.ndarray | None, breaks: np.ndarray | slice = slice(1)
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values of sorted keys, the weight or count of each, and where each starts.

    A new value also starts at each of `breaks`.
    """
    changes = np.empty(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=changes[1:])
    changes[breaks] = True
    starts = changes.nonzero()[0]
    if weights is not None:
        return keys[starts], np.add.reduceat(weights, starts, axis=-1), starts
    counts = np.empty(len(starts), np.int32 if len(keys) < 2**31 else np.int64)
    np.subtract(starts[1:], starts[:-1], out=counts[:-1], casting="unsafe")
    counts[-1:] = len(keys) - starts[-1:]
    return keys[starts], counts, starts


class ClassThresholds(NamedTuple):
    """All classes' ascending thresholds in a row, the positives at each, and where each class begins."""

    keys: np.ndarray
    hits: np.ndarray
    bounds: np.ndarray

    def including(self, extra: np.ndarray) -> ClassThresholds:
        """With these distinct, ascending keys in every class, whether or not a positive has them."""
        places = np.stack([self.keys[span].searchsorted(extra) for span in spans(self.bounds)]) + self.bounds[:-1, None]
        new = places >= self.bounds[1:, None]
        new[~new] = self.keys[places[~new]] != np.broadcast_to(extra, new.shape)[~new]
        keys = np.insert(self.keys, places[new], np.broadcast_to(extra, new.shape)[new])
        return ClassThresholds(
            keys, np.insert(self.hits, places[new], 0), self.bounds + np.append(0, np.cumsum(new.sum(1)))
        )


@dataclass(frozen=True, eq=False)
class Positives:
    keys: np.ndarray
    classes: np.ndarray
    weights: np.ndarray | None = None

    @staticmethod
    def join(parts: Sequence[Positives]) -> Positives:
        parts = [part for part in parts if len(part.keys)]
        if len(parts) <= 1:
            return parts[0] if parts else Positives(np.empty(0, np.float32), np.empty(0, np.uint8))
        keys, classes = np.concatenate([p.keys for p in parts]), np.concatenate([p.classes for p in parts])
        return Positives(
            keys, classes, None if parts[0].weights is None else np.concatenate([p.weights for p in parts])
        )

    def by_class(self, width: int) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Copies of the keys and weights, sorted by class and then by key, and where each class begins."""
        sizes = np.bincount(self.classes, minlength=width) if width > 1 else [len(self.keys)]
        bounds = np.append(0, np.cumsum(sizes))
        if self.weights is not None:
            order = np.argsort(self.keys)
            order = order[np.argsort(self.classes[order], kind="stable")] if width > 1 else order
            return self.keys[order], self.weights[order], bounds
        # Sorting values is several times quicker than finding their order.
        keys = self.keys[np.argsort(self.classes, kind="stable")] if width > 1 else self.keys.copy()
        for span in spans(bounds):
            keys[span].sort()
        return keys, None, bounds

    def thresholds(self, width: int) -> ClassThresholds:
        keys, weights, bounds = self.by_class(width)
        distinct, hits, starts = sum_equal(keys, weights, bounds[bounds < len(keys)])
        return ClassThresholds(distinct, hits, starts.searchsorted(bounds))
