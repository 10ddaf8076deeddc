"""Counts the units of all ranks, in the whole dataset and in each slice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.inputs.units import SampleUnits, factorize
from lightning_evalkit.states.slices import SliceKey


class UnitCount(NamedTuple):
    """The units that have a sample in a slice, and those that have one outside it. A unit can be in both."""

    inside: int
    outside: int


def count_units(parts: Sequence[SampleUnits], groups: set[str]) -> dict[SliceKey, UnitCount]:
    names, unit_of_sample = factorize(arrays.concatenate_ids([part.units for part in parts]))
    counts: dict[SliceKey, UnitCount] = {None: UnitCount(len(names), 0)}
    for group in groups:
        values, value_of_sample = factorize(arrays.concatenate_ids([part.groups[group] for part in parts]))
        pairs, _ = factorize(unit_of_sample * len(values) + value_of_sample)
        unit, value = np.divmod(pairs, len(values))
        inside = np.bincount(value, minlength=len(values))
        only_inside = np.bincount(value[np.bincount(unit)[unit] == 1], minlength=len(values))
        for index, name in enumerate(values.tolist()):
            counts[group, str(name)] = UnitCount(int(inside[index]), len(names) - int(only_inside[index]))
    return counts
