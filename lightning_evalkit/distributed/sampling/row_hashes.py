"""Hashes and compares the rows of batches: which sample a row belongs to, and whether two ranks hold the same."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D
_ORDERED_COLUMNS = 256
_MAX_RENAMED = 256


class GatherHashes(NamedTuple):
    """Hashes of a first batch whose predictions may be those of all ranks."""

    inputs: int
    outputs: tuple[int, int]
    # Whether the predictions are one block, repeated for each rank.
    repeats: bool


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """The dense tensors that have a first axis, however the batch nests them."""
    for leaf in _leaves(batch):
        dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
        if dense and not (leaf.is_nested or leaf.is_complex()) and leaf.ndim:
            yield leaf


def _leaves(batch: Any) -> Iterator[Any]:
    """Tensors and lists of strings."""
    if isinstance(batch, Tensor) or (isinstance(batch, list | tuple) and all(isinstance(s, str) for s in batch)):
        yield batch
    elif is_dataclass(batch) and not isinstance(batch, Mapping):
        yield from _leaves([getattr(batch, field.name) for field in fields(batch)])
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)


def row_hashes(batch: Any, rows: int) -> Tensor | None:
    """An int64 per row, made on the device, that trailing zeros do not change."""
    parts = [_hashes(tensor) for tensor in _with_rows(batch, rows)] + _text_hashes(batch, rows)
    return _joint(parts) if parts else None


def sample_hashes(batch: Any, rows: int, preds: Any, target: Any) -> Tensor | None:
    """Row hashes that tell samples apart, which labels alone do not."""
    inputs = (tensor for tensor in _with_rows(batch, rows) if tensor.ndim > 1 or tensor.is_floating_point())
    if _text_hashes(batch, rows) or any(
        not (isinstance(target, Tensor) and equal(tensor, target)) for tensor in inputs
    ):
        return row_hashes(batch, rows)
    scores = [tensor for tensor in _with_rows(preds, rows) if tensor.is_floating_point() and _varies(tensor)]
    return row_hashes([batch, scores], rows) if scores else None


def gather_hashes(batch: Any, samples: int, preds: Any, target: Any, world_size: int) -> GatherHashes | None:
    """None unless there are rows for every rank, joined or stacked. Only then are values read from the device."""
    if not all(isinstance(tensor, Tensor) and tensor.ndim and tensor.numel() for tensor in (preds, target)):
        return None
    stacked = target.shape[:2] == (world_size, samples)
    if len(preds) % world_size or not (stacked or len(preds) > samples):
        return None
    if not _varies(preds.flatten(0, 1) if stacked and preds.ndim > 1 else preds):
        return None
    inputs = row_hashes(batch, samples)
    outputs = int(_hashes(preds).sum()), int(_hashes(target).sum())
    return GatherHashes(0 if inputs is None else int(inputs.sum()), outputs, not _varies(preds.reshape(world_size, -1)))


def _varies(rows: Tensor) -> bool:
    return bool((rows != rows[:1]).any())


def _text_hashes(batch: Any, rows: int) -> list[Tensor]:
    texts = (leaf for leaf in _leaves(batch) if not isinstance(leaf, Tensor) and len(leaf) == rows > 0)
    return [torch.tensor([zlib.crc32(text.encode(errors="replace")) for text in strings]) for strings in texts]


def is_time_first(preds: Any, target: Any, samples: int) -> bool:
    """Whether the samples lie along the second axis of token labels."""
    tensors = isinstance(preds, Tensor) and isinstance(target, Tensor)
    return tensors and preds.ndim > target.ndim > 1 and target.shape[1] == samples


def fingerprint(batch: Any, samples: int, preds: Any, target: Any) -> list[Tensor]:
    """Sums of row hashes, which add up over batches of any order and size.

    The first is of whole samples, or 0 if there are only labels, which different samples can share. The
    others are of single tensors.
    """
    tensors = _with_rows(batch, samples)
    if not any(tensor.ndim > 1 for tensor in tensors):
        tensors += _with_rows(preds, samples)
    parts = [_hashes(tensor) for tensor in tensors]
    labels = [_hashes(tensor) for tensor in tensors_in(target) if tensor.numel()]
    whole = torch.zeros((), dtype=torch.int64)
    if any(tensor.ndim > 1 or tensor.is_floating_point() for tensor in tensors):
        whole = _joint(parts + [part for part in labels if len(part) == samples] + _text_hashes(batch, samples)).sum()
    return [whole, *(part.sum() for part in labels + parts)]


def _with_rows(batch: Any, rows: int) -> list[Tensor]:
    return [tensor for tensor in tensors_in(batch) if len(tensor) == rows and tensor.numel()]


def _hashes(tensor: Tensor) -> Tensor:
    bits = tensor.detach().view(_SAME_WIDTH[tensor.element_size()]).reshape(len(tensor), -1)
    head = bits[:, :_ORDERED_COLUMNS].long()
    factors = _mix(torch.arange(1, head.shape[1] + 1, device=head.device))
    return _mix((head * factors).sum(1) + bits.sum(1, dtype=torch.int64))


def _joint(parts: list[Tensor]) -> Tensor:
    return reduce(lambda hashes, part: _mix(hashes * 3 + part.to(hashes.device)), parts)


def _mix(values: Tensor) -> Tensor:
    values = (values ^ (values >> 31)) * _ODD
    return (values ^ (values >> 29)) * _ODD


def is_flattened_by_sample(target: Tensor, batch: Any, samples: int) -> bool:
    """Whether `target` is provably a `[samples, T]` tensor of the batch, flattened sample by sample."""
    if not target.numel() or len(target) % samples:
        return False
    by_sample = target.reshape(samples, -1)
    by_step = target.reshape(len(target) // samples, samples, -1).transpose(0, 1).reshape(samples, -1)
    sources = [t.reshape(samples, -1) for t in tensors_in(batch) if len(t) == samples and t.numel()]
    one_row = len(target) == samples
    return any(
        fits(by_sample, source) and (one_row or not fits(by_step, source))
        for fits in (_matches, _renames)
        for source in sources
    )


def labels(target: Tensor, batch: Any) -> list[Tensor]:
    """Copies of a target with one value per row, and of the batch's tensors that it may come from."""
    sources = [tensor for tensor in tensors_in(batch) if tensor.numel() == len(tensor) == target.numel()]
    return [tensor.flatten().clone() for tensor in (target, *sources)] if sources else []


def is_reordered(target: Tensor, *sources: Tensor) -> bool:
    """Whether `target` holds a source's labels in another order, as after a step that sorts by length."""
    if any(equal(target, source) for source in sources):
        return False
    # Labels that were only renamed, as by `1 - y`, can have the same counts too.
    pairs = [list(zip(source.tolist(), target.tolist(), strict=True)) for source in sources]
    return any(
        sorted(a for a, _ in paired) == sorted(b for _, b in paired) and len(set(paired)) > len(dict(paired))
        for paired in pairs
    )


def _matches(target: Tensor, source: Tensor) -> bool:
    width = source.shape[1]
    if equal(target, source):
        return True
    # A language model's target is its source shifted by one, with or without a filler at the end.
    return width > 1 and target.shape[1] in (width - 1, width) and equal(target[:, : width - 1], source[:, 1:])


def _renames(target: Tensor, source: Tensor) -> bool:
    """Whether each of a few values of `source` has one value in `target`, as after `mask / 255` or `mask > 0`."""
    if target.shape != source.shape:
        return False
    source, target = source.cpu().flatten(), target.cpu().flatten()
    if len(source[: 16 * _MAX_RENAMED].unique()) > _MAX_RENAMED:  # An image is not worth sorting.
        return False
    values, codes = source.unique(return_inverse=True)
    names = target.new_zeros(len(values)).scatter(0, codes, target)
    # Values that hardly repeat would fit any target.
    return 4 * len(values) <= len(source) and equal(names[codes], target)


def equal(a: Tensor, b: Tensor) -> bool:
    """In values, whatever the dtypes and devices."""
    return a.shape == b.shape and bool((a == b.to(a.device)).all())
