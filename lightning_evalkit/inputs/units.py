"""Numbers the units. A unit, such as a patient, has any number of samples and is named by an integer or a string."""

from typing import NamedTuple

import numpy as np

# Integers that span at most this many times their number are looked up in a table instead of being sorted.
_MAX_SPAN_PER_VALUE = 8


class SampleUnits(NamedTuple):
    """One value for each sample, on the host."""

    units: np.ndarray
    groups: dict[str, np.ndarray]


def factorize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in ascending order, and the index of each value among them. Quicker than `np.unique`."""
    if values.dtype.kind == "U" and len(values):
        # The samples of a unit often come one after another.
        starts_run = np.append([True], values[1:] != values[:-1])
        names, index_of_run = _factorize_text(values[starts_run])
        return names, index_of_run[np.cumsum(starts_run) - 1]
    if values.dtype.kind in "iu" and len(values):
        lowest = values.min()
        span = int(values.max()) - int(lowest) + 1
        if span <= min(_MAX_SPAN_PER_VALUE * len(values), np.iinfo(values.dtype).max):
            offsets = (values - lowest).astype(np.int64, copy=False)
            occurs = np.zeros(span, bool)
            occurs[offsets] = True
            return np.flatnonzero(occurs).astype(values.dtype) + lowest, (np.cumsum(occurs) - 1)[offsets]
    return np.unique(values, return_inverse=True)


def _factorize_text(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorts a hash of each string, and then only the distinct strings."""
    letters = np.ascontiguousarray(values).view(np.uint32).reshape(len(values), -1)
    factors = np.random.default_rng(0).integers(2**64, size=letters.shape[1], dtype=np.uint64)
    hashes, index = np.unique(np.einsum("ij,j->i", letters, factors, dtype=np.uint64), return_inverse=True)
    any_position = np.empty(len(hashes), np.int64)
    any_position[index] = np.arange(len(values))
    names = values[any_position]
    if not np.array_equal(names[index], values):  # Two strings share a hash.
        return np.unique(values, return_inverse=True)
    names, rank = np.unique(names, return_inverse=True)
    return names, rank[index]
