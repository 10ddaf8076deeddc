"""Hashes of batches, made on the device. Where no sampler shows it, they show whether two ranks hold the same."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor, named_values, tensors_in

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD_FACTOR = 0x2545F4914F6CDD1D
_ORDERED_COLUMNS = 256


class BatchHashes(NamedTuple):
    # One for each sample. None if the batch has only labels, which different samples can share.
    samples: Tensor | None
    # One for each tensor. They add up over batches of any order and size.
    tensors: list[Tensor]


class GatherHashes(NamedTuple):
    """Hashes of a first batch whose predictions may be those of all ranks."""

    inputs: int
    outputs: tuple[int, int]
    # Whether the predictions are one block, repeated for each rank.
    repeats: bool


def batch_hashes(batch: Any, num_samples: int, preds: Any, target: Any) -> BatchHashes:
    """The predictions stand in for inputs that the batch does not show."""
    tensors = _with_rows(batch, num_samples)
    if not any(tensor.ndim > 1 for tensor in tensors):
        tensors += _with_rows(preds, num_samples)
    parts = [hash_rows(tensor) for tensor in tensors]
    labels = [hash_rows(tensor) for tensor in tensors_in(target) if tensor.ndim and tensor.numel()]
    samples = None
    if any(tensor.ndim > 1 or tensor.is_floating_point() for tensor in tensors):
        sample_labels = [hashes for hashes in labels if len(hashes) == num_samples]
        samples = _combine(parts + sample_labels + _text_hashes(batch, num_samples))
    return BatchHashes(samples, [hashes.sum() for hashes in labels + parts])


def distinctive_hashes(batch: Any, num_samples: int, preds: Any, target: Any) -> list[int] | None:
    """One for each sample, or None if the samples show no difference but their labels. This waits for the device."""
    samples = batch_hashes(batch, num_samples, preds, target).samples
    if samples is None:
        texts = [hashes for hashes in _text_hashes(batch, num_samples) if _varies(hashes)]
        return _combine(texts).tolist() if texts else None
    num_labels = max((len(hash_rows(tensor).unique()) for tensor in _with_rows(target, num_samples)), default=0)
    has_inputs = any(tensor.ndim > 1 and tensor is not target for tensor in _with_rows(batch, num_samples))
    has_scores = any(_are_varied_scores(tensor) for tensor in _with_rows(preds, num_samples))
    return samples.tolist() if has_inputs or has_scores or len(samples.unique()) > num_labels else None


def gather_hashes(batch: Any, num_samples: int, preds: Any, target: Any, world_size: int) -> GatherHashes | None:
    """None unless there are rows for every rank, joined or stacked. Only then are values read from the device."""
    if not all(isinstance(tensor, Tensor) and tensor.ndim and tensor.numel() for tensor in (preds, target)):
        return None
    is_stacked = target.shape[:2] == (world_size, num_samples)
    if len(preds) % world_size or not (is_stacked or len(preds) > num_samples):
        return None
    rows = preds.flatten(0, 1) if is_stacked and preds.ndim > 1 else preds
    if not _varies(rows):
        return None
    inputs = [hash_rows(tensor) for tensor in _with_rows(batch, num_samples)] + _text_hashes(batch, num_samples)
    return GatherHashes(
        inputs=int(_combine(inputs).sum()) if inputs else 0,
        outputs=(int(hash_rows(preds).sum()), int(hash_rows(target).sum())),
        repeats=not _varies(preds.reshape(world_size, -1)),
    )


def _are_varied_scores(preds: Tensor) -> bool:
    """Predicted labels are whole numbers, whatever their type."""
    return preds.is_floating_point() and _varies(preds.frac())


def _varies(rows: Tensor) -> bool:
    return bool((rows != rows[:1]).any())


def _with_rows(batch: Any, num_rows: int) -> list[Tensor]:
    tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_complex()]
    return [tensor for tensor in tensors if tensor.shape[:1] == (num_rows,) and tensor.numel()]


def _text_hashes(batch: Any, num_rows: int) -> list[Tensor]:
    lists = [value for _, value in named_values(batch) if isinstance(value, list | tuple) and len(value) == num_rows]
    return [as_tensor(values) for values in lists if isinstance(values[0], str)]


def hash_rows(tensor: Tensor) -> Tensor:
    """An int64 for each row, which trailing zeros do not change."""
    bits = tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()]).reshape(len(tensor), -1)
    head = bits[:, :_ORDERED_COLUMNS].long()
    factors = _mix(torch.arange(1, head.shape[1] + 1, device=head.device))
    return _mix((head * factors).sum(1) + bits.sum(1, dtype=torch.int64))


def _combine(parts: list[Tensor]) -> Tensor:
    hashes = parts[0]
    for part in parts[1:]:
        hashes = _mix(hashes * 3 + part.to(hashes.device))
    return hashes


def _mix(values: Tensor) -> Tensor:
    values = (values ^ (values >> 31)) * _ODD_FACTOR
    return (values ^ (values >> 29)) * _ODD_FACTOR
