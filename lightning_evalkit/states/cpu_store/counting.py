"""Counts the negatives at and above given thresholds. This is where an evaluation spends its time.

Each function adds to `out`, `[2, thresholds]`: the negatives at or above each threshold, and those above it.
"""

from collections.abc import Sequence

import numpy as np

from lightning_evalkit.states.cpu_store.blocks import ScoreBlock, concatenate_weights
from lightning_evalkit.states.cpu_store.memory_pool import stack_neighbours
from lightning_evalkit.states.cpu_store.threads import map_in_threads
from lightning_evalkit.states.sorted_scores import count_before_nan, sort_scores, spans

# The scores that one thread sorts at a time: few enough for its cache, enough to outweigh Python.
TILE_SIZE = 2**18
_MAX_RANGES = 80
_SAMPLING_STRIDE = 256
_TITLE = "Ranking scores"


def count_sorted(scores: np.ndarray, weights: np.ndarray | None, thresholds: np.ndarray, out: np.ndarray) -> None:
    """For the sorted scores of one class."""
    if not len(scores):
        return
    left = scores.searchsorted(thresholds)
    # Ties are usually rare, and only they need the second search.
    right = left.copy()
    tied = (scores.take(left, mode="clip") == thresholds).nonzero()[0]
    right[tied] = scores.searchsorted(thresholds[tied], "right")
    if weights is None:
        out[0] += len(scores) - left
        out[1] += len(scores) - right
    else:
        weight_from = np.append(np.cumsum(weights[::-1])[::-1], [0])
        out[0] += weight_from[left]
        out[1] += weight_from[right]


def count_blocks(blocks: Sequence[ScoreBlock], thresholds: np.ndarray, bounds: list[int], out: np.ndarray) -> None:
    """For all classes. Each class's thresholds lie between two `bounds`, ascending from -inf."""
    num_rows = sum(block.num_rows for block in blocks)
    num_classes = len(bounds) - 1
    if not num_rows:
        return
    weights = concatenate_weights(blocks)
    if num_classes == 1 and weights is None:
        _count_one_class(blocks, thresholds, out)
        return
    classes_per_tile = max(1, TILE_SIZE // num_rows)
    # Each copy into a tile costs the threads a wait for the GIL, so the copies should be few.
    stacks = stack_neighbours(block.negatives for block in blocks)
    stack_columns = spans(np.cumsum([0, *(stack[0].size for stack in stacks)]))

    def count_tile(first_class: int) -> None:
        end_class = min(first_class + classes_per_tile, num_classes)
        tile = np.empty((end_class - first_class, num_rows), thresholds.dtype)
        for stack, columns in zip(stacks, stack_columns, strict=True):
            part = stack[first_class:end_class]
            tile[:, columns].reshape(part.shape)[...] = part
        tile_bounds = bounds[first_class : end_class + 1]
        if weights is None:
            tile.sort(axis=1)
            span = slice(tile_bounds[0], tile_bounds[-1])
            _count_sorted_rows(tile, thresholds[span], np.diff(tile_bounds), out[:, span])
        else:
            for scores, span in zip(tile, spans(tile_bounds), strict=True):
                count_sorted(*sort_scores(scores, weights), thresholds[span], out[:, span])

    map_in_threads(count_tile, range(0, num_classes, classes_per_tile), num_rows * num_classes, _TITLE)


def _count_sorted_rows(tile: np.ndarray, thresholds: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """`count_sorted` for each row of a tile, which has `sizes` thresholds. Few calls, as each frees the GIL."""
    row_length = tile.shape[1]
    row_of_threshold = np.repeat(np.arange(len(tile)), sizes)
    row_spans = spans(np.append([0], np.cumsum(sizes)))
    left = np.concatenate([row.searchsorted(thresholds[span]) for row, span in zip(tile, row_spans, strict=True)])

    right = left.copy()
    scores_at_left = tile.take(row_of_threshold * row_length + np.minimum(left, row_length - 1))
    tied = np.flatnonzero(scores_at_left == thresholds)
    for row in set(row_of_threshold[tied].tolist()):
        tied_in_row = tied[row_of_threshold[tied] == row]
        right[tied_in_row] = tile[row].searchsorted(thresholds[tied_in_row], "right")

    num_negatives = np.array([count_before_nan(row) for row in tile])[row_of_threshold]
    out[0] += num_negatives - left
    out[1] += num_negatives - right


def _count_one_class(blocks: Sequence[ScoreBlock], thresholds: np.ndarray, out: np.ndarray) -> None:
    """One long column: sort each block in place, so that the scores are never copied as a whole."""
    num_scores = sum(block.num_rows for block in blocks)
    map_in_threads(lambda block: block.negatives.sort(axis=1), blocks, num_scores, _TITLE)
    parts = []
    for block in blocks:
        scores = block.negatives[0]
        parts.append(scores[: count_before_nan(scores)].astype(thresholds.dtype, copy=False))
    searching_each_is_cheap = len(parts) == 1 or len(thresholds) * len(parts) * 8 < num_scores
    if searching_each_is_cheap:
        for scores in parts:
            count_sorted(scores, None, thresholds, out)
    else:
        _count_by_ranges(parts, thresholds, num_scores, out)


def _count_by_ranges(parts: list[np.ndarray], thresholds: np.ndarray, num_scores: int, out: np.ndarray) -> None:
    """Merge the sorted parts one range of values at a time, and count in each range."""
    sample = np.sort(np.concatenate([scores[::_SAMPLING_STRIDE] for scores in [*parts, thresholds]]))
    # Each range takes a slice of each part, so unless the ranges are few the work grows with the square of the size.
    scores_per_range = max(TILE_SIZE // 2, len(sample) * _SAMPLING_STRIDE // _MAX_RANGES)
    range_starts = np.unique(np.append(sample[:: scores_per_range // _SAMPLING_STRIDE], thresholds[0]))
    threshold_spans = spans([*thresholds.searchsorted(range_starts).tolist(), len(thresholds)])
    # `[parts, ranges + 1]`
    part_bounds = np.array([np.append(scores.searchsorted(range_starts), [len(scores)]) for scores in parts])
    in_higher_ranges = (part_bounds[:, -1:] - part_bounds[:, 1:]).sum(0).tolist()
    bound_lists = part_bounds.tolist()

    def count_range(index: int) -> None:
        span = threshold_spans[index]
        if span.start == span.stop:
            return
        pieces = [part[ends[index] : ends[index + 1]].data for part, ends in zip(parts, bound_lists, strict=True)]
        # np.concatenate would free the GIL after every piece.
        scores = np.frombuffer(bytearray().join(pieces), thresholds.dtype)
        scores.sort()
        count_sorted(scores, None, thresholds[span], out[:, span])
        out[:, span] += in_higher_ranges[index]

    map_in_threads(count_range, range(len(range_starts)), num_scores, _TITLE)
