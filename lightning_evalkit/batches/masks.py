"""The boolean masks that a step can make from its batch."""

from collections.abc import Iterator, Mapping, Sequence
from math import comb, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import named_tensors
from lightning_evalkit.internals.tensors import plain

# With more distinct values than this, a tensor holds tokens or measurements, and not every value can be its filler.
_FEW_VALUES = 16
# Larger tensors are inputs, and are not worth sorting.
_MAX_VALUES = 2**24
_ODDS_AGAINST_CHANCE = 200

_DESCRIPTIONS = {
    "true": "{name}",
    "false": "the negation of {name}",
    "not nan": "{name} where it is not NaN",
    ">=": "{name} >= {value:g}",
    "!=": "{name} != {value:g}",
    "==": "{name} == {value:g}",
    "lengths": "the lengths in {name}",
    "lengths, time first": "the lengths in {name}",
}


class MaskRule(NamedTuple):
    """How a mask is made from one tensor of a batch. It can be applied to later batches too."""

    path: str
    # A key of `_DESCRIPTIONS`.
    test: str
    value: float = 0

    def __str__(self) -> str:
        name = f'"{self.path}"' if self.path else "the batch"
        return _DESCRIPTIONS[self.test].format(name=name, value=self.value)

    def apply(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The mask of this shape, from the tensor at `path`. This does not wait for the device."""
        tensor = plain(tensor)
        if self.test == "lengths":
            return (torch.arange(shape[1], device=tensor.device) < tensor[:, None]).reshape(shape)
        if self.test == "lengths, time first":
            return (torch.arange(shape[0], device=tensor.device)[:, None] < tensor).reshape(shape)
        tensor = tensor.reshape(shape)
        if self.test == "not nan":
            return ~tensor.isnan()
        if self.test == ">=":
            return tensor >= self.value
        return tensor != self.value if self.test in ("true", "!=") else tensor == self.value


def masks_in(batch: Any, shape: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
    """Each boolean mask of this shape that the batch shows. This reads values, so it waits for the device.

    A mask is a boolean or 0/1 tensor or its negation, a tensor's values that are not NaN, not negative or not a
    filler, or the positions within a vector of lengths. Labels of 0 and 1 look like a mask too, so the caller has to
    check each against what the step did.

    Args:
        batch: The batch, as for `named_tensors`.
        shape: The shape of the masks. Axes of size 1 do not have to match.

    Yields:
        A few words that describe the mask, and the mask.

    Example:
        >>> batch = {"label": torch.tensor([[1.0, float("nan")], [0.0, 1.0]])}
        >>> description, mask = next(masks_in(batch, (2, 2)))
        >>> description, mask.tolist()
        ('"label" where it is not NaN', [[True, False], [True, True]])
    """
    tensors = dict(named_tensors(batch))
    for rule in mask_rules(tensors, shape):
        yield str(rule), rule.apply(tensors[rule.path], shape)


def mask_rules(tensors: Mapping[str, Tensor], shape: Sequence[int], count: int | None = None) -> Iterator[MaskRule]:
    """The rules behind `masks_in`, the likeliest first. Any value may be the filler if it leaves `count` values."""
    rules: list[MaskRule] = []
    for path, tensor in tensors.items():
        tensor = plain(tensor)
        if tensor.is_complex() or not 0 < tensor.numel() <= _MAX_VALUES:
            continue
        if without_ones(tensor.shape) == without_ones(shape):
            rules += _rules_from_values(path, tensor, count)
        if tensor.ndim == 1 and len(shape) > 1 and not without_ones(shape[2:]):
            rules += _rules_from_lengths(path, tensor, shape)
    order = list(_DESCRIPTIONS)
    yield from sorted(rules, key=lambda rule: (tensors[rule.path].dtype != torch.bool, order.index(rule.test)))


def looks_like_padding(mask: Tensor) -> bool:
    """Whether a matrix leaves out only the ends of its rows, or only their starts."""
    steps = mask.int().diff(dim=1)
    return bool((steps <= 0).all() or (steps >= 0).all())


def is_surely_padding(mask: Tensor) -> bool:
    """Whether it looks like padding, and scattered gaps would hardly do so."""
    odds = prod(comb(mask.shape[1], count) for count in mask.sum(1).tolist())
    return looks_like_padding(mask) and odds > _ODDS_AGAINST_CHANCE


def without_ones(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape that `squeeze()` leaves."""
    return tuple(size for size in shape if size != 1)


def _rules_from_values(path: str, tensor: Tensor, count: int | None) -> Iterator[MaskRule]:
    values = tensor.flatten()
    if values.is_floating_point():
        is_nan = values.isnan()
        if is_nan.any():
            yield MaskRule(path, "not nan")
            values = values[~is_nan]
        # Measurements have no filler. Their first values tell, because an image is not worth sorting.
        if len(values[: 64 * _FEW_VALUES].unique()) > _FEW_VALUES:
            return
    distinct, counts = values.unique(return_counts=True)
    occurrences = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
    if len(values) == tensor.numel() and occurrences.keys() <= {0, 1}:
        yield from (MaskRule(path, "true"), MaskRule(path, "false"))
        return
    if min(occurrences, default=0) < 0:
        yield MaskRule(path, ">=")
    if len(occurrences) <= _FEW_VALUES:
        fillers = set(occurrences)
    else:
        fillers = {min(occurrences), max(occurrences), max(occurrences, key=occurrences.__getitem__)}
    if count is not None:
        fillers |= {value for value, times in occurrences.items() if tensor.numel() - times == count}
        yield from (MaskRule(path, "==", value) for value, times in occurrences.items() if times == count)
    yield from (MaskRule(path, "!=", filler) for filler in sorted(fillers) if float(filler).is_integer())


def _rules_from_lengths(path: str, lengths: Tensor, shape: Sequence[int]) -> Iterator[MaskRule]:
    if lengths.is_floating_point() or lengths.dtype == torch.bool or len(lengths) not in shape[:2]:
        return
    shortest, longest = int(lengths.min()), int(lengths.max())
    if shortest >= 0 and len(lengths) == shape[0] and longest <= shape[1]:
        yield MaskRule(path, "lengths")
    if shortest >= 0 and len(lengths) == shape[1] and longest <= shape[0]:
        yield MaskRule(path, "lengths, time first")
