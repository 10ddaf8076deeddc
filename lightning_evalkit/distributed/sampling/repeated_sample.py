"""Padding repeats the first sample of another rank, so that sample shows whether the padding has moved."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_CORNER = 8
# Two rows count as one sample where chance would bring them so close about once in this many passes.
_ODDS = 1000
# What another batch size can change in a float32 output, as a fraction of the largest.
_ROUNDING = 1e-3
_MASKED = 9e3
_MAX_PAIRS = 1 << 24


class BatchExcerpt(NamedTuple):
    """A few values of each sample in a batch that holds padding, or the sample that padding repeats."""

    # Where the sampler put that sample.
    row: int
    preds: Tensor | np.ndarray | None
    labels: Tensor | np.ndarray | None

    @classmethod
    def of(cls, row: int, samples: int, preds: object, target: object) -> "BatchExcerpt":
        corner = labels = None
        if isinstance(preds, Tensor) and preds.ndim and preds.numel() and not len(preds) % samples:
            by_sample = preds.detach().unflatten(0, (samples, -1))
            corner = by_sample[(slice(None), *[slice(_CORNER)] * preds.ndim)].clone()
        if isinstance(target, Tensor) and target.numel() == samples:
            labels = target.detach().flatten().clone()
        return cls(row, corner, labels)

    def on_host(self) -> "BatchExcerpt":
        preds, labels = (part.cpu().double().numpy() if isinstance(part, Tensor) else part for part in self[1:])
        return BatchExcerpt(self.row, preds, labels)


def has_moved(padded: BatchExcerpt, original: BatchExcerpt, trust_labels: bool) -> bool:
    """Whether there is evidence that the padding's row holds another sample."""
    alike = None
    if padded.labels is not None and original.labels is not None:
        alike = torch.as_tensor(padded.labels)[:, None] == torch.as_tensor(original.labels)
    repeated_row = _find_repeated_row(padded, original, alike)
    if repeated_row is not None:
        return repeated_row != padded.row
    return trust_labels and alike is not None and not alike[padded.row, original.row]


def _find_repeated_row(padded: BatchExcerpt, original: BatchExcerpt, alike: Tensor | None) -> int | None:
    """The row of `padded` that repeats a row of `original`, where the predictions show it."""
    if padded.preds is None or original.preds is None or padded.preds.ndim != original.preds.ndim:
        return None
    common = (slice(None), *map(slice, map(min, padded.preds.shape[1:], original.preds.shape[1:])))
    a, b = (torch.as_tensor(part[common]).flatten(1).nan_to_num(0, 0, 0) for part in (padded.preds, original.preds))
    values = torch.cat([a, b])
    # Masked classes have huge logits, which say nothing about the size of the others.
    values = values[values.abs() < _MASKED]
    if not values.any() or len(a) * len(b) > _MAX_PAIRS:
        return None
    distances, step, scale = torch.cdist(a, b, p=torch.inf), _precision(values), float(values.abs().max())
    if alike is not None:
        distances[~alike] = torch.inf
    tolerance = max(_ROUNDING, 2 * step) * scale
    if distances[padded.row, original.row] <= tolerance:
        return padded.row
    closest = float(distances.min())
    # A match by chance is rarer in more dimensions. Probabilities have one less than they have columns.
    reach = max(closest, step * scale) * _ODDS ** (1 / min(max(a.shape[1] - 1, 1), 3))
    pairs = (distances <= reach).nonzero()
    # Whole numbers are hard labels or saturated probabilities, which many samples share.
    return int(pairs[0, 0]) if closest <= tolerance and len(pairs) == 1 and a[pairs[0, 0]].frac().any() else None


def _precision(values: Tensor) -> float:
    """That of the narrowest format that holds the values, as outputs are often cast to a wider one."""
    narrow = (dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(values.to(dtype).double(), values))
    return torch.finfo(next(narrow, torch.float32)).eps
