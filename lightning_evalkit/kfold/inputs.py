"""A fingerprint of a dataset's inputs, so that a run is not resumed on other data with the same labels."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_evalkit.kfold.fit import seeded

_SAMPLES, _VALUES = 4, 256


def fingerprint(dataset: Any) -> np.ndarray | None:
    """Some values of a few samples; None if they change from one reading to the next."""
    readings = []
    for _ in range(2):
        with seeded(0):
            indices = np.linspace(0, len(dataset) - 1, _SAMPLES).astype(int).tolist()
            readings.append([value for index in indices for value in _values(dataset[index])])
    return np.array(readings[0], str) if readings[0] == readings[1] else None


def _values(item: Any) -> Iterator[str]:
    if isinstance(item, Mapping | list | tuple):
        for part in list(item.values() if isinstance(item, Mapping) else item)[:_VALUES]:
            yield from _values(part)
    elif isinstance(item, np.ndarray) or (type(item) is torch.Tensor and item.layout is torch.strided):
        flat = item.reshape(-1)
        yield from _values(flat[:: len(flat) // _VALUES + 1].tolist())
    elif isinstance(item, int | float):
        # Few digits, as another machine may round the last ones otherwise.
        yield f"{item:.3g}"
    elif isinstance(item, str):
        yield item[:_VALUES]
