"""NumPy helpers for scores that are sorted, or are about to be."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

_ALL_BUT_SIGN = np.int64(2**63 - 1)
_CODE_OF_MINUS_INFINITY = np.array(-np.inf).view(np.int64) ^ _ALL_BUT_SIGN


def spans(bounds: Sequence[int] | np.ndarray) -> list[slice]:
    """A slice between each two neighbouring bounds."""
    return [slice(start, stop) for start, stop in pairwise(np.asarray(bounds).tolist())]


def count_before_nan(sorted_scores: np.ndarray) -> int:
    return int(sorted_scores.searchsorted(sorted_scores.dtype.type(np.nan)))


def sort_scores(scores: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Ascending and without NaN, each score with its weight."""
    if weights is None:
        scores = np.sort(scores)
        return scores[: count_before_nan(scores)], None
    order = np.argsort(scores)
    scores = scores[order]
    count = count_before_nan(scores)
    return scores[:count], weights[..., order[:count]]


def sum_ties(
    sorted_scores: np.ndarray, weights: np.ndarray | None, breaks: np.ndarray | slice = slice(1)
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct scores, the weight or count of each, and where each starts. One also starts at each of `breaks`."""
    size = len(sorted_scores)
    is_new = np.empty(size, bool)
    np.not_equal(sorted_scores[1:], sorted_scores[:-1], out=is_new[1:])
    is_new[breaks] = True
    starts = is_new.nonzero()[0]
    if weights is not None:
        return sorted_scores[starts], np.add.reduceat(weights, starts, axis=-1), starts
    counts = np.empty(len(starts), np.int32 if size < 2**31 else np.int64)
    np.subtract(starts[1:], starts[:-1], out=counts[:-1], casting="unsafe")
    counts[-1:] = size - starts[-1:]
    return sorted_scores[starts], counts, starts


def sortable_bits(bits: np.ndarray) -> np.ndarray:
    """From the bits of a float64 to an integer that sorts as the float does, or back."""
    return bits ^ ((bits >> 63) & _ALL_BUT_SIGN)


def to_codes(scores: np.ndarray) -> np.ndarray:
    """Integers that sort as the scores do."""
    values = np.add(scores, 0.0, dtype=float)  # -0.0 becomes 0.0
    return sortable_bits(values.view(np.int64))


def from_codes(codes: np.ndarray) -> np.ndarray:
    """The scores of these codes. The lower edge of the lowest bin lies below the code of -inf, and becomes -inf."""
    return sortable_bits(np.maximum(codes, _CODE_OF_MINUS_INFINITY)).view(float)


def drop_bits(codes: np.ndarray, dropped_bits: int | np.ndarray) -> np.ndarray:
    return codes & np.left_shift(-1, np.asarray(dropped_bits, np.int64), dtype=np.int64)


def bin_edges(scores: np.ndarray, dropped_bits: int | np.ndarray) -> np.ndarray:
    """The lower edge of each score's histogram bin. A bin holds the scores that differ only in their last bits."""
    return from_codes(drop_bits(to_codes(scores), dropped_bits))
