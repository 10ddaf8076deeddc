"""Finds the mask with which a step selects its loss's rows, as in `loss(logits[known], y[known])`.

It reads values. Such a selection has made the step wait for the device already.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import named_tensors
from lightning_evalkit.batches.masks import MaskRule, mask_rules
from lightning_evalkit.lightning.predictions.same_tensors import same_values

# Fewer labels can fit a wrong mask by chance.
_MIN_LABELS_TO_SHOW_A_MASK = 16


class Selection(NamedTuple):
    """How to make the mask from a batch."""

    rule: MaskRule
    # The mask has this many of the target's axes.
    ndim: int

    def mask(self, target: Tensor, batch: Any) -> Tensor | None:
        """None if this batch lacks the tensor."""
        tensor = dict(named_tensors(batch)).get(self.rule.path)
        try:
            return None if tensor is None else self.rule.apply(tensor, target.shape[: self.ndim]).to(target.device)
        except RuntimeError:
            return None


def find_selection(
    target: Tensor,
    selected: Tensor,
    batch: Any,
    is_expected: bool,
    has_the_scores: Callable[[Tensor], bool] | None = None,
) -> Selection | None:
    """The mask of the batch for which `target[mask]` is `selected`. `has_the_scores` confirms a mask.

    `is_expected`: whether `selected` is known to come from `target`. Otherwise a fit may be chance.
    """
    if selected.numel() >= target.numel():
        return None
    found = list(_fitting_masks(target, selected, batch))
    confirmed = next((selection for selection, mask in found if has_the_scores and has_the_scores(mask)), None)
    if confirmed is not None or not found:
        return confirmed
    all_agree = all(torch.equal(mask, found[0][1]) for _, mask in found)
    is_varied = selected.numel() >= _MIN_LABELS_TO_SHOW_A_MASK and len(selected.unique()) > 1
    return found[0][0] if is_varied or (is_expected and all_agree) else None


def _fitting_masks(target: Tensor, selected: Tensor, batch: Any) -> Iterator[tuple[Selection, Tensor]]:
    tensors = dict(named_tensors(batch))
    for ndim in sorted({target.ndim, 1}, reverse=True):
        for rule in mask_rules(tensors, target.shape[:ndim]):
            mask = rule.apply(tensors[rule.path], target.shape[:ndim]).to(target.device)
            if same_values(target[mask], selected):
                yield Selection(rule, ndim), mask
