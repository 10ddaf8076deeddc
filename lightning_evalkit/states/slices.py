"""Splits samples by their groups. A slice is the samples that have one value in one group."""

from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch

# A group's name and one of its values as text, or None for all samples.
SliceKey = tuple[str, str] | None
MAX_SLICES = 256
# Stands for the values of a batch that lacks a group.
MISSING_VALUE = "<missing from this batch>"


def distinct_values(values: np.ndarray) -> set[str]:
    return set(map(str, set(values.tolist())))


def unsliced_groups(values_by_group: Mapping[str, AbstractSet[str]]) -> dict[str, str]:
    """For each group that cannot have slices, a message that says why."""
    messages = {}
    for name, values in values_by_group.items():
        if MISSING_VALUE in values:
            messages[name] = missing_group_message(name)
        elif len(values) > MAX_SLICES:
            messages[name] = (
                f"groups[{name!r}] has at least {len(values):,} distinct values, and at most {MAX_SLICES} slices are "
                "supported. Merge or bin its values. If they name single samples, pass them as ids."
            )
    return messages


def missing_group_message(name: str) -> str:
    return f"groups[{name!r}] is missing or None in some batches. Give every sample a value."


def without_slices_note(messages: Iterable[str]) -> str:
    """The warning during a fit, where a group that cannot have slices is no error."""
    return f"{' '.join(messages)} Until then there are no slices for it. All other results are complete."


def check_slice_count(values_by_group: Mapping[str, AbstractSet[str]]) -> None:
    messages = unsliced_groups(values_by_group)
    if messages:
        raise ValueError(" ".join(messages.values()))


def slice_keys(values_by_group: Mapping[str, AbstractSet[str]]) -> list[SliceKey]:
    """The whole dataset, then each group's slices: numbers by size, then words."""
    keys: list[SliceKey] = [None]
    for name, values in values_by_group.items():
        keys += [(name, value) for value in sorted(values, key=_numbers_first)]
    return keys


def _numbers_first(text: str) -> tuple[int, int, str]:
    is_integer = text.removeprefix("-").isdecimal()
    return (0, int(text), text) if is_integer else (1, 0, text)


def groups_in(keys: Iterable[SliceKey]) -> set[str]:
    return {key[0] for key in keys if key is not None}


def split_into_slices(batch: Batch, groups: AbstractSet[str]) -> Iterator[tuple[SliceKey, Batch]]:
    """The batch itself, then each of its slices in these groups. This waits for values on a device."""
    yield None, batch
    for name, group in batch.groups.items():
        if name not in groups:
            continue
        values, value_of_sample = np.unique(arrays.to_numpy(group), return_inverse=True)
        for index, value in enumerate(values.tolist()):
            yield (name, str(value)), batch.take(np.flatnonzero(value_of_sample == index))
