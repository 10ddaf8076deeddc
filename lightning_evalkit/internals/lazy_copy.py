"""Copies a step's scores, so that the step may go on to change them in place."""

from contextlib import suppress

import torch
from torch import Tensor

from lightning_evalkit.internals.followed_tensors import note_copy

# Scores with at least this many values are copied only when they are written to.
MIN_VALUES_FOR_LAZY_COPY = 1 << 18


def copy_on_write(scores: Tensor) -> Tensor:
    """A copy, put off where possible. Copying a language model's scores takes a tenth of its step on the CPU."""
    copy = _copy(scores)
    note_copy(copy, scores)
    return copy


def _copy(scores: Tensor) -> Tensor:
    if scores.numel() >= MIN_VALUES_FOR_LAZY_COPY and scores.is_cpu and type(scores) is Tensor:
        storage = scores.untyped_storage()
        # Memory that NumPy shares is not resizable, and a write through NumPy would go unnoticed.
        if storage.resizable() and storage.nbytes() <= 2 * scores.nbytes:
            with suppress(AttributeError, RuntimeError):
                return torch._lazy_clone(scores)
    try:
        return scores.clone()
    except torch.cuda.OutOfMemoryError:  # The step itself may just fit. Its memory is free again when it has ended.
        return scores.cpu()
