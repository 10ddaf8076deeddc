"""Curves as a report keeps them: exact counts at a bounded number of thresholds."""

from dataclasses import dataclass

import numpy as np

# Up to GRID_CLASSES classes, every curve has a point at each of these probabilities.
GRID = np.arange(101) / 100
GRID_CLASSES = 100


@dataclass(frozen=True, eq=False)
class Reliability:
    """For each non-empty bin of predicted probability: its mean, how often it came true, and its size."""

    predicted: np.ndarray
    observed: np.ndarray
    count: np.ndarray

    @classmethod
    def from_grid(cls, tp: np.ndarray, fp: np.ndarray) -> "Reliability":
        hits, rows = (-np.diff(np.append(side[:-1], 0)).reshape(10, -1) for side in (tp, tp + fp))
        middles = (GRID[:-1] + np.diff(GRID) / 2).reshape(10, -1)
        count = rows.sum(1)
        used = count > 0
        return cls((rows * middles).sum(1)[used] / count[used], hits.sum(1)[used] / count[used], count[used])


@dataclass(frozen=True, eq=False)
class Curve:
    """One class against the rest. `thresholds` are probabilities, descending; saturated ones can repeat.

    `tp` and `fp` count the scores at or above each threshold, `tp_above` and `fp_above` those above it.
    `grid` holds the index of each of GRID's thresholds, or is None where the curve lacks them.
    """

    thresholds: np.ndarray
    tp: np.ndarray
    fp: np.ndarray
    tp_above: np.ndarray
    fp_above: np.ndarray
    positives: float
    negatives: float
    grid: np.ndarray | None = None

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """False- and true-positive rates from (0, 0) to (1, 1); NaN where a side has no samples."""
        tp, fp = self._corners()
        with np.errstate(invalid="ignore"):
            return fp / self.negatives, tp / self.positives

    def pr(self) -> tuple[np.ndarray, np.ndarray]:
        """Recall, ascending, and precision."""
        tp, fp = self._corners()
        fired = tp + fp > 0
        with np.errstate(invalid="ignore"):
            return tp[fired] / self.positives, tp[fired] / (tp + fp)[fired]

    def on_grid(self) -> tuple[np.ndarray, np.ndarray]:
        """`tp` and `fp` at GRID's thresholds; without `grid`, those of the nearest kept point above."""
        if self.grid is not None:
            return self.tp[self.grid], self.fp[self.grid]
        reached = np.searchsorted(-self.thresholds, -GRID, side="right")
        tp, fp = np.append(0, self.tp)[reached], np.append(0, self.fp)[reached]
        tp[0], fp[0] = self.positives, self.negatives
        return tp, fp

    def reliability(self) -> Reliability | None:
        """Ten bins read off the grid: sizes and outcomes are exact, the means are within 0.005."""
        return None if self.grid is None else Reliability.from_grid(*self.on_grid())

    def _corners(self) -> tuple[np.ndarray, np.ndarray]:
        points = np.zeros((2, 2 * len(self.tp) + 2))
        points[:, 1:-1:2], points[:, 2:-1:2] = (self.tp_above, self.fp_above), (self.tp, self.fp)
        points[:, -1] = self.positives, self.negatives
        moved = np.ones(points.shape[1], bool)
        moved[1:] = (points[:, 1:] > points[:, :-1]).any(0)
        return points[0, moved], points[1, moved]
