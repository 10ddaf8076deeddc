"""Whether a step that gives one row for each sample keeps the batch's order, as far as its targets show."""

from collections import Counter
from collections.abc import Sequence
from math import exp, lgamma, log
from typing import NamedTuple

import numpy as np

# Of a longer row, such as a segmentation mask, this many values show which it is.
_MAX_COMPARED_VALUES = 2**16
_FEW_VALUES = 4
# Among fewer rows, unrelated labels often have the same counts.
_MIN_ROWS_TO_COMPARE_COUNTS = 10


class BatchLabels(NamedTuple):
    """A step's targets, and the arrays of its batch that they may come from. Each row is its bytes."""

    target: list[bytes]
    sources: list[list[bytes]]

    @classmethod
    def of(cls, target: np.ndarray, arrays: Sequence[np.ndarray]) -> "BatchLabels":
        sizes = (len(target), target.size)
        sources = [_row_bytes(array) for array in arrays if len(array) == len(target) and array.size in sizes]
        return cls(_row_bytes(target), sources)

    def sources_with_same_rows(self) -> list[list[bytes]]:
        """In any order."""
        return [source for source in self.sources if sorted(source) == sorted(self.target)]

    def find_distinct_row(self, sample: int) -> int | None:
        """The sample's row, if no two rows are equal and the batch shows them."""
        if len(set(self.target)) < len(self.target):
            return None
        if self.target in self.sources:
            return sample
        rows = {self.target.index(source[sample]) for source in self.sources_with_same_rows()}
        return rows.pop() if len(rows) == 1 else None


def is_reordered(batches: Sequence[BatchLabels]) -> bool:
    """Whether the targets are the batches' labels in another order, as after a step that sorts by length."""
    if len({len(batch.sources) for batch in batches}) > 1:
        return any(is_reordered([batch]) for batch in batches)
    target = [row for batch in batches for row in batch.target]
    has_moved = False
    for parts in zip(*(batch.sources for batch in batches), strict=True):
        source = [row for part in parts for row in part]
        # Labels that were only renamed, as by `1 - y` or `y > 0`, are a function of their source.
        num_values = len(set(source))
        is_function = len(set(zip(source, target, strict=True))) == num_values
        has_same_counts = _counts(source) == _counts(target)
        has_same_counts &= all(_counts(part) == _counts(one.target) for part, one in zip(parts, batches, strict=True))
        has_same_values = sorted(source) == sorted(target)
        # Any target is a function of values that hardly repeat.
        has_few_values = num_values <= max(len(source) / 2, _FEW_VALUES)
        is_renamed = is_function and num_values < len(source) and (has_few_values or has_same_counts)
        if source == target or is_renamed:
            return False
        if is_function:
            has_moved |= has_same_values and len(target) > _FEW_VALUES
        elif len(target) < _MIN_ROWS_TO_COMPARE_COUNTS:
            has_moved |= has_same_values and has_same_counts
        else:
            has_moved |= has_same_counts
    return has_moved


def chance_of_same_counts(batches: Sequence[BatchLabels]) -> float:
    """About how often unrelated labels would, in every batch, have each value as often as the targets do."""
    log_chance = 0.0
    for batch in batches:
        size = len(batch.target)
        log_chance += lgamma(size + 1)
        log_chance += sum(count * log(count / size) - lgamma(count + 1) for count in _counts(batch.target))
    return exp(log_chance)


def _row_bytes(array: np.ndarray) -> list[bytes]:
    """Equal for rows of equal values, whatever the dtype."""
    rows = array.reshape(len(array), -1)
    rows = rows[:, :: 1 + rows.shape[1] // _MAX_COMPARED_VALUES]
    is_whole = rows.dtype.kind != "f" or (rows == rows.round()).all()
    with np.errstate(invalid="ignore"):
        return [row.tobytes() for row in rows.astype(np.int64 if is_whole else np.float32)]


def _counts(rows: list[bytes]) -> list[int]:
    return sorted(Counter(rows).values())
