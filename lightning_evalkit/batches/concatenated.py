"""Which sample each row of a concatenated or packed tensor belongs to."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor


def samples_of_concatenated(
    tensors: Mapping[str, Tensor], path: str, num_samples: int, item_sizes: Sequence[Sequence[int]] = ()
) -> Iterator[Tensor]:
    """For each row of the tensor at `path`, the position of its sample: each answer that the batch allows.

    `item_sizes` are further candidates for the samples' numbers of rows.
    """
    num_rows = len(tensors[path])
    prefix = path.removesuffix("data")
    if prefix != path and f"{prefix}batch_sizes" in tensors:
        # A `PackedSequence` holds the first token of every sample, longest sample first, then the second ones.
        longest_first = tensors.get(f"{prefix}sorted_indices", torch.arange(num_samples)).cpu()
        if len(longest_first) == num_samples:
            yield torch.cat([longest_first[:size] for size in tensors[f"{prefix}batch_sizes"].tolist()])
    elif num_rows != num_samples:
        candidates = [*item_sizes, *_sizes_in(tensors, num_samples, num_rows)]
        for sizes in dict.fromkeys(tuple(sizes) for sizes in candidates if sum(sizes) == num_rows):
            yield torch.repeat_interleave(torch.tensor(sizes))


def _sizes_in(tensors: Mapping[str, Tensor], num_samples: int, num_rows: int) -> Iterator[list[int]]:
    """From a vector of lengths, of offsets (`ptr`), or of each row's sample (`batch`)."""
    for tensor in tensors.values():
        is_integer = not tensor.is_floating_point() and tensor.dtype != torch.bool
        if not is_integer or tensor.shape not in ((num_samples,), (num_samples + 1,), (num_rows,)):
            continue
        values = tensor.long().cpu()
        if not len(values) or values.min() < 0:
            continue
        ascends_from_zero = values[0] == 0 and (values.diff() >= 0).all()
        if len(values) == num_samples:
            yield values.tolist()
        if ascends_from_zero and len(values) == num_samples + 1:
            yield values.diff().tolist()
        if ascends_from_zero and len(values) == num_rows and values[-1] == num_samples - 1:
            yield values.bincount().tolist()
