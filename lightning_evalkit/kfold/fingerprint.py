"""A fingerprint of a dataset's inputs, so that a run is not resumed on other data with the same labels."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_evalkit.lightning.folds import seeded

# Manifests store a hash of the fingerprint. After a change to what is read here, they would not resume.
_NUM_SAMPLES = 4
_MAX_VALUES = 256


def fingerprint(dataset: Any) -> np.ndarray | None:
    """Some values of a few samples, or None if they change from one reading to the next."""
    first = _read_samples(dataset)
    second = _read_samples(dataset)
    return np.array(first, str) if first == second else None


def _read_samples(dataset: Any) -> list[str]:
    indices = np.linspace(0, len(dataset) - 1, _NUM_SAMPLES).astype(int)
    values: list[str] = []
    with seeded(0):
        for index in indices.tolist():
            values.extend(_values_as_text(dataset[index]))
    return values


def _values_as_text(item: Any) -> Iterator[str]:
    is_dense_tensor = type(item) is torch.Tensor and item.layout is torch.strided
    if isinstance(item, Mapping):
        yield from _values_as_text(list(item.values()))
    elif isinstance(item, list | tuple):
        for part in list(item)[:_MAX_VALUES]:
            yield from _values_as_text(part)
    elif isinstance(item, np.ndarray) or is_dense_tensor:
        flat = item.reshape(-1)
        step = len(flat) // _MAX_VALUES + 1
        yield from _values_as_text(flat[::step].tolist())
    elif isinstance(item, int | float):
        # Only three digits, because another machine may round the last ones differently.
        yield f"{item:.3g}"
    elif isinstance(item, str):
        yield item[:_MAX_VALUES]
