"""Decides whether the zeros that a step multiplies its loss by are a mask of known labels.

A focal loss has zeros too, and so has the mining of hard examples. What sets a mask apart is that it comes from the
batch, and not from the predictions.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_evalkit.batches.contents import named_tensors, tensors_in
from lightning_evalkit.batches.masks import masks_in, without_ones
from lightning_evalkit.internals.loss_uses import Factor, LossUses, Term
from lightning_evalkit.internals.losses import SOFTMAX_LOSSES, LossCall
from lightning_evalkit.lightning.predictions.label_samples import is_zero_or_one
from lightning_evalkit.lightning.predictions.lookups import mask_option
from lightning_evalkit.lightning.predictions.same_tensors import same_values

# A focal weight rounds to zero only below this loss, also in 16 bits.
_MAX_LOSS_OF_ROUNDED_WEIGHT = 0.01
_LOGIT_FILLER = -1000


class LossMaskReader:
    """Serves one loss of one loader. It reads a factor's values until that has proved to be a mask."""

    def __init__(self) -> None:
        # Positions in `LossUses.factors`.
        self._known_masks: set[int] = set()
        self.warning: str | None = None

    def read(self, calls: list[LossCall], batch: Any, check_values: bool) -> Tensor | None:
        """Where the loss counts, in the shape of its unreduced values. None if it counts everywhere.

        `calls` have equal arguments, as when a step computes its loss once more to log it.
        """
        if calls[0].scores.is_meta or not calls[0].scores.numel():
            return None
        uses = LossUses.of_several([call.uses for call in calls])
        call = replace(calls[0], uses=uses)
        mask = None if uses is None else self._observed_mask(call, uses, batch)
        if mask is None and check_values and self.warning is None:
            self.warning = _warning_of_hidden_mask(call, batch)
        return mask

    def _observed_mask(self, call: LossCall, uses: LossUses, batch: Any) -> Tensor | None:
        used = Term().union(*uses.terms)
        factors = {position: factor for position, factor in enumerate(uses.factors) if position in used}
        # Besides the labels, the batch would need a tensor of their shape to show that such a vector is a mask.
        if sum(tensor.shape == uses.shape for tensor in tensors_in(batch)) < 2:
            factors = {position: factor for position, factor in factors.items() if not factor.is_shared}
        if factors.keys() - self._known_masks:
            kept = _kept_by_any(uses.terms, factors)
            if kept.all():
                self.warning = self.warning or _warning_of_both_uses(call, uses.terms, factors, batch)
                return None
            self._find_masks(call, uses.terms, factors, kept, batch)
        masks = {position: factor for position, factor in factors.items() if position in self._known_masks}
        return _kept_by_any(uses.terms, masks) if masks else None

    def _find_masks(
        self, call: LossCall, terms: set[Term], factors: dict[int, Factor], kept: Tensor, batch: Any
    ) -> None:
        """Note the factors that are masks, and warn if others drop losses too. `kept` is what all of them leave."""
        losses = _unreduced(call).to(kept.device).reshape(kept.shape).nan_to_num(torch.inf)
        unexplained = []
        for position, factor in factors.items():
            if position in self._known_masks or factor.kept.all():
                continue
            largest_dropped = losses[~factor.kept].max()
            if _weighs_classes(factor, call):
                continue
            may_be_rounding = factor.values.is_floating_point() and bool(largest_dropped < _MAX_LOSS_OF_ROUNDED_WEIGHT)
            keeps_smaller_losses = bool((losses[factor.kept] < largest_dropped).any())
            if (keeps_smaller_losses or not may_be_rounding) and _comes_from_batch(factor, call, batch):
                self._known_masks.add(position)
            elif not (may_be_rounding or factor.is_shared):
                unexplained.append(factor)
        if not unexplained or self.warning is not None:
            return
        masks = {position: factor for position, factor in factors.items() if position in self._known_masks}
        dropped = ~kept & _kept_by_any(terms, masks) if masks else ~kept
        if (losses[dropped] >= _MAX_LOSS_OF_ROUNDED_WEIGHT).any():
            cause = (
                f"The step multiplies some values of its {call.name} by zero or leaves them out, and the batch does "
                "not show why."
            )
            self.warning = unseen_mask_warning(cause)


def _warning_of_both_uses(call: LossCall, terms: set[Term], factors: dict[int, Factor], batch: Any) -> str | None:
    """A step may log its loss both with a mask and without. Which one it means cannot be seen."""
    masked_terms = {term for term in terms if term & factors.keys()}
    if masked_terms == terms or _kept_by_any(masked_terms, factors).all():
        return None
    for factor in factors.values():
        if not factor.kept.all() and not _weighs_classes(factor, call) and _comes_from_batch(factor, call, batch):
            cause = f"The step reduces its {call.name} both with a mask and without."
            return unseen_mask_warning(cause, batch, factor.nonzero)
    return None


def unseen_mask_warning(cause: str, batch: Any = None, mask: Tensor | None = None) -> str:
    """`mask` is what may be a mask. If the batch holds it, the warning has its key."""
    paths = [path for path, tensor in named_tensors(batch) if mask is not None and same_values(tensor != 0, mask != 0)]
    return f"{cause} {unseen_mask_advice(mask_option(paths[0]) if paths else None)}"


def unseen_mask_advice(option: str | None) -> str:
    """`option` names the mask, if the batch holds it."""
    if option is not None:
        fix = f"add {option} to EvalCallback"
    else:
        fix = 'return it from the step as {"known": mask}, shaped like the target, and add mask="known" to EvalCallback'
    return (
        f"The metrics count all values. If a mask says which labels are known, {fix}. A mask is true where a "
        'label counts, and "~" before its name negates it. If all should count, add mask=False.'
    )


def _kept_by_any(terms: set[Term], factors: dict[int, Factor]) -> Tensor:
    """A value counts if any term of the loss keeps it, as when positives and negatives are summed apart."""
    everywhere = torch.ones_like(next(iter(factors.values())).kept)
    masks_by_term = [[factors[position].kept for position in term if position in factors] for term in terms]
    return reduce(torch.logical_or, [reduce(torch.logical_and, masks, everywhere) for masks in masks_by_term])


def _weighs_classes(factor: Factor, call: LossCall) -> bool:
    """Whether the factor is `class_weights[y]`, which changes the loss and not the metrics."""
    values = factor.values
    if not call.has_classes or values.numel() != call.target.numel() or is_zero_or_one(values):
        return False
    pairs = torch.stack([call.target.flatten().float(), values.flatten().float().to(call.target.device)], 1)
    return len(pairs.unique(dim=0)) == len(call.target.unique())


def _unreduced(call: LossCall) -> Tensor:
    if call.row_losses is not None:
        return call.row_losses.float()
    scores = call.scores.float().to(call.target.device)
    if call.name in SOFTMAX_LOSSES:
        has_indices = call.target.ndim < scores.ndim
        target = call.target.long() if has_indices else call.target.float()
        return F.cross_entropy(scores, target, ignore_index=call.ignore_index, reduction="none")
    logits = scores.logit() if call.name == "binary_cross_entropy" else scores
    return F.softplus(torch.where(call.target > 0.5, -logits, logits))


def _comes_from_batch(factor: Factor, call: LossCall, batch: Any) -> bool:
    """Whether the factor is zero exactly where one or two masks of the batch are."""
    if _picks_one_class(factor.kept, call, batch):
        return False
    nonzero = factor.kept if factor.is_shared else factor.nonzero
    wanted = nonzero.flatten()
    around = []
    for mask in _batch_masks(batch, nonzero.shape):
        mask = mask.flatten().to(wanted.device)
        if torch.equal(mask, wanted):
            return True
        if bool((mask | ~wanted).all()):
            around.append(mask)
    return any(torch.equal(first & second, wanted) for first in around for second in around)


def _picks_one_class(kept: Tensor, call: LossCall, batch: Any) -> bool:
    """A loss on the positives alone does not make the negatives unknown."""
    if kept.numel() != call.target.numel() or not kept.any():
        return False
    labels = call.target.flatten()
    kept = kept.flatten().to(labels.device)
    if not torch.equal(kept, labels == labels[kept][0]):
        return False
    # In a small batch, a real mask can be the same by chance. The batch then has both.
    return sum(same_values(tensor != 0, kept) or same_values(tensor == 0, kept) for tensor in tensors_in(batch)) < 2


def _batch_masks(batch: Any, shape: torch.Size) -> Iterator[Tensor]:
    """Those with as many values as `shape`. The step may have flattened, transposed or shifted them."""
    tensors = tensors_in(batch)
    size = shape.numel()
    yield from (tensor != 0 for tensor in tensors if tensor.numel() == size)
    shapes = {tuple(shape), *(tuple(tensor.shape) for tensor in tensors if tensor.numel() == size)}
    for candidate in shapes:
        for _, mask in masks_in(batch, candidate):
            yield mask
            if mask.ndim == 2:
                yield mask.T
    for sequences in {tuple(tensor.shape) for tensor in tensors if tensor.ndim == 2}:
        if sequences[0] * (sequences[1] - 1) == size:
            for _, mask in masks_in(batch, sequences):
                yield from (mask[:, 1:], mask[:, :-1])


def _warning_of_hidden_mask(call: LossCall, batch: Any) -> str | None:
    """For a step that may apply one of its batch's masks where that cannot be observed."""
    is_softmax = call.has_classes
    kept = None if is_softmax else _mask_of_arguments(call, batch)
    if kept is not None:
        return unseen_mask_warning(f"The step seems to mask the scores before its {call.name}.", batch, kept)
    if call.uses is None or (call.uses.terms and not call.uses.was_lost):
        return None
    is_one_hot = is_softmax and call.target.numel() == call.scores.numel()
    num_losses = call.target[:, 0].numel() if is_one_hot else call.target.numel()
    for tensor in tensors_in(batch):
        has_a_value_each = tensor.numel() == num_losses or without_ones(tensor.shape) == (len(call.scores),)
        if has_a_value_each and _may_be_mask(tensor) and not same_values(tensor, call.target):
            cause = f"The step does not reduce its {call.name} at once, and what it does with it cannot be observed."
            return unseen_mask_warning(cause, batch, tensor if not tensor.isnan().any() else ~tensor.isnan())
    return None


def _mask_of_arguments(call: LossCall, batch: Any) -> Tensor | None:
    """As in `BCE(logits * mask, y * mask)`, or with `logits.masked_fill(~mask, -1e4)`."""
    is_filled = ((call.scores == 0) | (call.scores <= _LOGIT_FILLER)).to(call.target.device)
    if not 2 <= int(is_filled.sum()) < is_filled.numel() or call.target.reshape(is_filled.shape)[is_filled].any():
        return None
    kept = ~is_filled
    return kept if _comes_from_batch(Factor(kept, kept, kept), call, batch) else None


def _may_be_mask(tensor: Tensor) -> bool:
    """Zeros and ones with a zero among them, or labels of which some are NaN or -1."""
    is_zero = tensor == 0
    is_unknown = tensor.isnan() | (tensor == -1 if tensor.is_signed() else False)
    return bool((is_zero | (tensor == 1) | is_unknown).all()) and bool((is_zero | is_unknown).any())
