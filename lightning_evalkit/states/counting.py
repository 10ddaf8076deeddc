"""Counts the negatives at and above given thresholds. This is where an evaluation spends its time."""

from collections.abc import Sequence

import numpy as np

from lightning_evalkit.states.histograms import sort_keys
from lightning_evalkit.states.runs import Run
from lightning_evalkit.work import in_threads

# Keys that one thread sorts at a time: few enough for its cache, enough to outweigh Python.
_TILE = 2**18
_TITLE = "Ranking scores"


def count_sorted(
    keys: np.ndarray, weights: np.ndarray | None, thresholds: np.ndarray, into: np.ndarray
) -> None:
    """Adds to `into`, `[2, thresholds]`, the weight of sorted keys at or above each threshold, and above it."""
    if not len(keys):
        return
    left = keys.searchsorted(thresholds)
    if len(thresholds) < 256:
        right = keys.searchsorted(thresholds, "right")
    else:
        # Ties are usually rare, and only they need the second search.
        right = left.copy()
        tied = (keys.take(left, mode="clip") == thresholds).nonzero()[0]
        right[tied] = keys.searchsorted(thresholds[tied], "right")
    if weights is None:
        into[0] += len(keys) - left
        into[1] += len(keys) - right
    else:
        from_here_on = np.append(np.cumsum(weights[::-1])[::-1], 0)
        into[0] += from_here_on[left]
        into[1] += from_here_on[right]


def count_runs(runs: Sequence[Run], thresholds: Sequence[np.ndarray], into: Sequence[np.ndarray]) -> None:
    """For each class, with ascending thresholds that start at -inf."""
    if not runs:
        return
    if len(thresholds) == 1 and runs[0].weights is None:
        _count_one_class(runs, thresholds[0], into[0])
        return
    rows = sum(run.negatives.shape[1] for run in runs)
    weights = None if runs[0].weights is None else np.concatenate([run.weights for run in runs])
    step = max(1, _TILE // max(rows, 1))

    def count_tile(first: int) -> None:
        tile = np.concatenate(
            [run.negatives[first : first + step] for run in runs], 1, dtype=thresholds[0].dtype
        )
        if weights is None:
            tile.sort(axis=1)
        for index, keys in enumerate(tile, first):
            column = (_without_nan(keys), None) if weights is None else sort_keys(keys, weights)
            count_sorted(*column, thresholds[index], into[index])

    in_threads(count_tile, range(0, len(thresholds), step), rows * len(thresholds), _TITLE)


def _without_nan(keys: np.ndarray) -> np.ndarray:
    return keys[: keys.searchsorted(keys.dtype.type(np.nan))]


def _count_one_class(runs: Sequence[Run], thresholds: np.ndarray, into: np.ndarray) -> None:
    """One long column: sort each run in place, then merge one range of values at a time, so no copy is whole."""
    size = sum(run.negatives.size for run in runs)
    in_threads(lambda run: run.negatives.sort(axis=1), runs, size, _TITLE)
    columns = [_without_nan(run.negatives[0]).astype(thresholds.dtype, copy=False) for run in runs]
    if len(columns) == 1 or len(thresholds) * len(columns) * 8 < size:
        for keys in columns:
            count_sorted(keys, None, thresholds, into)
        return
    stride = 256
    sample = np.sort(np.concatenate([keys[::stride] for keys in [*columns, thresholds]]))
    pivots = np.unique(np.append(sample[:: _TILE // 2 // stride], thresholds[0]))
    cuts = np.array([np.append(keys.searchsorted(pivots), len(keys)) for keys in columns])
    beyond = (cuts[:, -1:] - cuts[:, 1:]).sum(0).tolist()
    spans, bounds = [*thresholds.searchsorted(pivots).tolist(), len(thresholds)], cuts.tolist()

    def count_range(index: int) -> None:
        span = slice(*spans[index : index + 2])
        if span.start < span.stop:
            keys = np.concatenate(
                [keys[cut[index] : cut[index + 1]] for keys, cut in zip(columns, bounds, strict=True)]
            )
            keys.sort()
            count_sorted(keys, None, thresholds[span], into[:, span])
            into[:, span] += beyond[index]

    in_threads(count_range, range(len(pivots)), size, _TITLE)
