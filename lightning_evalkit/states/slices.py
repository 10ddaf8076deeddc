"""Splits samples by their groups."""

from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet

import numpy as np

from lightning_evalkit.batch.batch import Batch

# A group's name and one of its values as text, or None for all samples.
SliceKey = tuple[str, str] | None
MOST_SLICES = 256


def slice_values(keys: np.ndarray) -> set[str]:
    return set(map(str, set(keys.tolist())))


def check_slice_count(values: Mapping[str, AbstractSet[str]]) -> None:
    for name, seen in values.items():
        if len(seen) > MOST_SLICES:
            raise ValueError(
                f"groups[{name!r}] has {len(seen):,} distinct values so far, and at most {MOST_SLICES} slices are "
                "supported. Merge or bin its values. If they name single samples, pass them as ids."
            )


def in_order(values: AbstractSet[str]) -> list[str]:
    """Numbers by size, then words."""
    return sorted(values, key=lambda text: (0, int(text), text) if text.removeprefix("-").isdecimal() else (1, 0, text))


def split(batch: Batch) -> Iterator[tuple[SliceKey, Batch]]:
    """The batch itself, then each of its slices. With groups it must be on the host."""
    yield None, batch
    for name, keys in batch.groups.items():
        values, which = np.unique(keys, return_inverse=True)
        check_slice_count({name: set(values.tolist())})
        for index, value in enumerate(values.tolist()):
            yield (name, str(value)), batch.take(np.flatnonzero(which == index))
