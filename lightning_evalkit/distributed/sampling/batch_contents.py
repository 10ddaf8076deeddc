"""Finds the values in a batch or in a dataset's item, however they are nested."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils.data import Dataset

_MAX_DEPTH = 6


def leaves(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Tensors, arrays, packed sequences, numbers, strings, and lists of numbers or of strings."""
    if isinstance(value, Tensor):
        is_special = value.is_nested or value.is_complex() or value.is_quantized
        if value.layout == torch.strided and not is_special:
            yield value
    elif isinstance(value, np.ndarray | PackedSequence | Real | str) or _is_flat_list(value):
        yield value
    elif depth:
        for part in _parts(value):
            yield from leaves(part, depth - 1)


def tensors_in(batch: Any) -> list[Tensor]:
    """The tensors that have a first axis."""
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]


def texts_in(batch: Any) -> list[np.ndarray]:
    """The lists of strings, as checksums."""
    return [as_numbers(leaf) for leaf in leaves(batch) if _is_flat_list(leaf) and isinstance(leaf[0], str)]


def arrays_in(batch: Any) -> list[np.ndarray]:
    """All that has a first axis, as numbers on the CPU. This waits for the device."""
    found = []
    for leaf in leaves(batch):
        if isinstance(leaf, PackedSequence):
            found += [as_numbers(part) for part in pad_packed_sequence(leaf, batch_first=True)]
        else:
            found.append(as_numbers(leaf))
    return [array for array in found if array.ndim and array.size]


def as_numbers(value: Any) -> np.ndarray:
    """Strings become checksums. The result may share the memory of `value`."""
    if isinstance(value, Tensor):
        tensor = value.detach().as_subclass(Tensor).cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    checksums = [zlib.crc32(str(text).encode(errors="replace")) for text in array.flat]
    return np.array(checksums, np.int64).reshape(array.shape)


def _is_flat_list(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], str | Real):
        return False
    element_type = str if isinstance(value[0], str) else Real
    return all(isinstance(element, element_type) for element in value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, type | torch.nn.Module | Dataset):
        return []
    # An object that holds its tensors as attributes, such as a graph.
    return list(getattr(value, "__dict__", {}).values())
