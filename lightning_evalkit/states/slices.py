"""Splits samples by their groups. A slice is the samples that have one value in one group."""

from collections.abc import Iterator, Mapping
from collections.abc import Set as AbstractSet

import numpy as np

from lightning_evalkit.inputs.batch import Batch

# A group's name and one of its values as text, or None for all samples.
SliceKey = tuple[str, str] | None
MAX_SLICES = 256


def distinct_values(values: np.ndarray) -> set[str]:
    return set(map(str, set(values.tolist())))


def check_slice_count(values_by_group: Mapping[str, AbstractSet[str]]) -> None:
    for name, values in values_by_group.items():
        if len(values) > MAX_SLICES:
            raise ValueError(
                f"groups[{name!r}] has {len(values):,} distinct values so far, and at most {MAX_SLICES} slices are "
                "supported. Merge or bin its values. If they name single samples, pass them as ids."
            )


def slice_keys(values_by_group: Mapping[str, AbstractSet[str]]) -> list[SliceKey]:
    """The whole dataset, then each group's slices: numbers by size, then words."""
    keys: list[SliceKey] = [None]
    for name, values in values_by_group.items():
        keys += [(name, value) for value in sorted(values, key=_numbers_first)]
    return keys


def _numbers_first(text: str) -> tuple[int, int, str]:
    is_integer = text.removeprefix("-").isdecimal()
    return (0, int(text), text) if is_integer else (1, 0, text)


def split_into_slices(batch: Batch) -> Iterator[tuple[SliceKey, Batch]]:
    """The batch itself, then each of its slices. With groups it must be on the CPU."""
    yield None, batch
    for name, group in batch.groups.items():
        values, value_of_sample = np.unique(group, return_inverse=True)
        check_slice_count({name: set(values.tolist())})
        for index, value in enumerate(values.tolist()):
            yield (name, str(value)), batch.take(np.flatnonzero(value_of_sample == index))
