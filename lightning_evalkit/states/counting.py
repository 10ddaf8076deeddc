"""Counts the negatives at and above given thresholds. This is where an evaluation spends its time."""

from collections.abc import Sequence

import numpy as np

from lightning_evalkit.progress import in_threads
from lightning_evalkit.states.histograms import sort_keys
from lightning_evalkit.states.positives import spans
from lightning_evalkit.states.runs import Run, stacked

# Keys that one thread sorts at a time: few enough for its cache, enough to outweigh Python.
_TILE = 2**18
_MOST_RANGES = 80
_TITLE = "Ranking scores"


def count_sorted(keys: np.ndarray, weights: np.ndarray | None, thresholds: np.ndarray, into: np.ndarray) -> None:
    """Adds to `into`, `[2, thresholds]`, the weight of sorted keys at or above each threshold, and above it."""
    if not len(keys):
        return
    left = keys.searchsorted(thresholds)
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


def count_runs(runs: Sequence[Run], thresholds: np.ndarray, bounds: list[int], into: np.ndarray) -> None:
    """Each class's thresholds lie between two `bounds`, ascending from -inf."""
    rows, width = sum(run.negatives.shape[1] for run in runs), len(bounds) - 1
    if not rows:
        return
    if width == 1 and runs[0].weights is None:
        _count_one_class(runs, thresholds, into)
        return
    weights = None if runs[0].weights is None else np.concatenate([run.weights for run in runs])
    step, stacks = max(1, _TILE // rows), stacked(runs)
    places = spans(np.cumsum([0, *(stack[0].size for stack in stacks)]))

    def count_tile(first: int) -> None:
        tile = np.empty((min(step, width - first), rows), thresholds.dtype)
        for stack, place in zip(stacks, places, strict=True):
            part = stack[first : first + step]
            tile[:, place].reshape(part.shape)[...] = part
        own = bounds[first : first + step + 1]
        if weights is None:
            tile.sort(axis=1)
            _count_sorted_rows(tile, thresholds[own[0] : own[-1]], np.diff(own), into[:, own[0] : own[-1]])
        else:
            for keys, span in zip(tile, spans(own), strict=True):
                count_sorted(*sort_keys(keys, weights), thresholds[span], into[:, span])

    in_threads(count_tile, range(0, width, step), rows * width, _TITLE)


def _count_sorted_rows(tile: np.ndarray, thresholds: np.ndarray, sizes: np.ndarray, into: np.ndarray) -> None:
    """`count_sorted` for each row of a tile, in few calls: threads contend for the GIL after each."""
    row, parts = np.repeat(np.arange(len(tile)), sizes), spans(np.append(0, np.cumsum(sizes)))
    left = np.concatenate([keys.searchsorted(thresholds[part]) for keys, part in zip(tile, parts, strict=True)])
    right = left.copy()
    tied = np.flatnonzero(tile.take(row * tile.shape[1] + np.minimum(left, tile.shape[1] - 1)) == thresholds)
    for index in set(row[tied].tolist()):
        own = tied[row[tied] == index]
        right[own] = tile[index].searchsorted(thresholds[own], "right")
    nan = tile.dtype.type(np.nan)
    counts = np.array([keys.searchsorted(nan) for keys in tile])[row]
    into[0] += counts - left
    into[1] += counts - right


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
    # Each range takes a slice of each run, so unless the ranges are few the work grows with the square of the size.
    per_range = max(_TILE // 2, len(sample) * stride // _MOST_RANGES)
    pivots = np.unique(np.append(sample[:: per_range // stride], thresholds[0]))
    cuts = np.array([np.append(keys.searchsorted(pivots), len(keys)) for keys in columns])
    beyond = (cuts[:, -1:] - cuts[:, 1:]).sum(0).tolist()
    ranges, bounds = spans([*thresholds.searchsorted(pivots).tolist(), len(thresholds)]), cuts.tolist()

    def count_range(index: int) -> None:
        span = ranges[index]
        if span.start < span.stop:
            parts = [keys[cut[index] : cut[index + 1]].data for keys, cut in zip(columns, bounds, strict=True)]
            # np.concatenate would hand the GIL over after every part.
            keys = np.frombuffer(bytearray().join(parts), thresholds.dtype)
            keys.sort()
            count_sorted(keys, None, thresholds[span], into[:, span])
            into[:, span] += beyond[index]

    in_threads(count_range, range(len(pivots)), size, _TITLE)
