"""Evidence from the batches: which sample a row belongs to, and whether two ranks hold the same."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D
_ORDERED_COLUMNS = 256


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """The dense tensors that have a first axis, however the batch nests them."""
    if isinstance(batch, Tensor):
        if batch.layout == torch.strided and not (batch.is_nested or batch.is_complex()) and batch.ndim:
            yield batch
    elif is_dataclass(batch) and not isinstance(batch, Mapping):
        yield from tensors_in([getattr(batch, field.name) for field in fields(batch)])
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(part)


def row_hashes(batch: Any, rows: int) -> Tensor | None:
    """An int64 per row, made on the device, that trailing zeros do not change."""
    parts = [_hashes(tensor) for tensor in _with_rows(batch, rows)]
    return _joint(parts) if parts else None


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
        whole = _joint(parts + [part for part in labels if len(part) == samples]).sum()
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
    return any(_matches(by_sample, source) and (one_row or not _matches(by_step, source)) for source in sources)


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
        sorted(a for a, _ in own) == sorted(b for _, b in own) and len(set(own)) > len(dict(own)) for own in pairs
    )


def _matches(target: Tensor, source: Tensor) -> bool:
    width = source.shape[1]
    if equal(target, source):
        return True
    # A language model's target is its source shifted by one, with or without a filler at the end.
    return width > 1 and target.shape[1] in (width - 1, width) and equal(target[:, : width - 1], source[:, 1:])


def equal(a: Tensor, b: Tensor) -> bool:
    """In values, whatever the dtypes and devices."""
    return a.shape == b.shape and bool((a == b.to(a.device)).all())
