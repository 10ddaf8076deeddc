"""Finds the values in a batch or in a dataset's item, however they are nested."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import Dataset

from lightning_evalkit.internals.tensors import plain

_MAX_DEPTH = 6


def named_tensors(batch: Any) -> Iterator[tuple[str, Tensor]]:
    """Each readable tensor of a batch, with the dotted path that leads to it.

    Args:
        batch: Tensors in any nesting of mappings, tuples, lists, dataclasses and objects with attributes.

    Yields:
        The path and the tensor. The path of a batch that is itself a tensor is empty.

    Example:
        >>> batch = (torch.zeros(2, 3), {"label": torch.ones(2)})
        >>> [path for path, _ in named_tensors(batch)]
        ['0', '1.label']
    """
    for path, value in named_values(batch):
        if isinstance(value, Tensor):
            yield path, value


def tensors_in(batch: Any) -> list[Tensor]:
    """The readable tensors of a batch."""
    return [tensor for _, tensor in named_tensors(batch)]


def named_values(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Like `named_tensors`, and also arrays, numbers, strings, and whole lists of numbers or of strings."""
    if isinstance(value, Tensor):
        if is_readable(value):
            yield ".".join(path), value
    elif isinstance(value, np.ndarray | Real | str) or _is_flat_list(value):
        yield ".".join(path), value
    elif len(path) < _MAX_DEPTH:
        for name, part in _parts(value):
            yield from named_values(part, (*path, str(name)))


def all_as_tensors(batch: Any) -> dict[str, Tensor]:
    """By path, all values of a batch as plain tensors of real numbers. Strings become checksums."""
    tensors = {path: as_tensor(value) for path, value in named_values(batch)}
    return {path: tensor for path, tensor in tensors.items() if not tensor.is_complex()}


def as_tensor(value: Any) -> Tensor:
    """A tensor without its gradient and its subclass, or a copy of anything that `named_values` yields."""
    if isinstance(value, Tensor):
        tensor = plain(value)
        # torch has few operations for the wide unsigned types.
        return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        checksums = [zlib.crc32(str(text).encode(errors="replace")) for text in array.flat]
        array = np.array(checksums, np.int64).reshape(array.shape)
    return as_tensor(torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C")))


def has_one_sample(batch: Any, num_samples: int | None) -> bool:
    """`num_samples` is the batch's size according to its sampler. Without it, the first tensor decides."""
    return (num_samples or first_length(batch, 0)) == 1


def first_length(batch: Any, default: int) -> int:
    """The length of the batch's first tensor."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), default)


def is_readable(tensor: Tensor) -> bool:
    """Whether it is dense, and all its values are on this rank."""
    if type(tensor) is not Tensor and is_lazy(tensor):
        return False
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or hasattr(tensor, "full_tensor")
    return tensor.layout is torch.strided and not is_special


def _is_flat_list(value: Any) -> bool:
    if type(value) not in (list, tuple) or not value or not isinstance(value[0], str | Real):
        return False
    element_type = str if isinstance(value[0], str) else Real
    return all(isinstance(element, element_type) for element in value)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from zip(getattr(value, "_fields", range(len(value))), value, strict=False)
    elif isinstance(value, type | torch.nn.Module | Dataset):
        return
    elif is_dataclass(value):
        yield from ((field.name, getattr(value, field.name, None)) for field in fields(value))
    else:
        yield from _attributes(value)


def _attributes(owner: Any) -> Iterator[tuple[Any, Any]]:
    """Under their public names. A graph keeps `graph.y` in a private mapping."""
    attributes = dict(getattr(owner, "__dict__", {}))
    for name in getattr(type(owner), "__slots__", ()):
        attributes[name] = getattr(owner, name, None)
    for name, value in attributes.items():
        if not name.startswith("_"):
            yield name, value
        elif isinstance(value, Mapping) and all(_shows(owner, key, part) for key, part in value.items()):
            yield from value.items()
        elif isinstance(value, Tensor) and _shows(owner, name.lstrip("_"), value):
            yield name.lstrip("_"), value


def _shows(owner: Any, key: Any, value: Any) -> bool:
    """Whether `owner.key` or `owner[key]` is this very value."""
    try:
        return (isinstance(key, str) and getattr(owner, key, None) is value) or owner[key] is value
    except Exception:  # The lookup is the object's own code.
        return False
