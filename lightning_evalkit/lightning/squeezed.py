"""Gives a batch of one sample back the axis that `squeeze()` took from it."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from lightning_evalkit.lightning.outputs import Found, batch_size, equal, tensors_in


class SampleAxis:
    """Of one loader, whose first batch shows the shapes that the others should have."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._task = given.get("task") or ("multilabel" if "num_labels" in given else None)
        self._tails: tuple[tuple[int, ...], ...] = ()
        self._options: dict[str, Any] = {}

    def restore(self, found: Found, batch: Any, samples: int | None) -> Found:
        if not self._tails:
            if (samples or batch_size(batch)) == 1:
                found = self._restore_first(found, batch)
            self._tails, self._options = (found.preds.shape[1:], found.target.shape[1:]), found.options
        elif found.preds.ndim <= len(self._tails[0]) and (samples or batch_size(batch)) == 1:
            preds, target = map(_with_axis, (found.preds, found.target), self._tails)
            found = found._replace(preds=preds, target=target, options=self._options)
        return found

    def _restore_first(self, found: Found, batch: Any) -> Found:
        preds, target, options, description = found
        if len(preds) == 1 or not any(t.shape == (1, *target.shape) and equal(t, target) for t in tensors_in(batch)):
            return found
        if preds.ndim == target.ndim == 1:
            labels = preds.is_floating_point() and "num_classes" not in options and not _has_tokens(batch, target)
            if not (self._task == "multilabel" or (self._task is None and labels)):
                return found
            options = {**options, "task": "multilabel"}
            if self._task is None:
                said = f'The {len(preds)} scores of one sample are read as its labels; for rows, set task="binary".'
                description = f"{description} {said}" if description else said
        elif preds.ndim < 3 or "class_dim" in options:
            return found
        return Found(preds[None], target[None], options, description)


def _with_axis(values: Tensor, tail: tuple[int, ...]) -> Tensor:
    if values.ndim == len(tail):
        return values[None]
    return values.reshape(1, *tail) if values.ndim < len(tail) and values.numel() == prod(tail) else values


def _has_tokens(batch: Any, target: Tensor) -> bool:
    """Whether the batch holds an input per entry of `target`, which then are flattened rows and not labels."""
    inputs = [t for t in tensors_in(batch) if t.shape[:2] == (1, len(target)) and not equal(t, target)]
    return any(t.ndim == (3 if torch.is_floating_point(t) else 2) for t in inputs)
