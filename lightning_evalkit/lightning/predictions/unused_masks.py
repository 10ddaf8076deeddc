"""Warns of what looks like a mask in the batch, for a step that has no loss, or one that cannot be followed.

This is a guess from names and values, so it never changes a number. `data_flow/applied_masks.py` serves other steps.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import lgamma, log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor, is_readable, named_tensors
from lightning_evalkit.batches.masks import MaskRule, is_surely_padding, mask_rules, without_ones
from lightning_evalkit.lightning.predictions.label_samples import (
    MAX_STEPS,
    counted_labels,
    is_one_longer,
    is_zero_or_one,
    lined_up,
    some_values,
)
from lightning_evalkit.lightning.predictions.lookups import as_option
from lightning_evalkit.lightning.predictions.losses.loss_masks import unseen_mask_advice
from lightning_evalkit.lightning.predictions.returned import as_mapping
from lightning_evalkit.lightning.predictions.same_tensors import (
    are_whole_numbers,
    is_transposed_from,
    same_values,
    shares_memory,
)
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

_MAX_CANDIDATES = 8
# With fewer values, a mask can equal the labels or the predictions by chance.
_VALUES_TO_SHOW_A_COPY = 32
_ODDS_AGAINST_CHANCE = 10_000

# These names say that a tensor is true where a label counts, or where it does not.
_NAME_OF_KNOWN = re.compile(
    r"(is_)?(known|valid|labell?ed|annotated|measured|observed)(_masks?)?|(loss|labels?|targets?|y|attention)_mask",
    re.IGNORECASE,
)
_NAME_OF_UNKNOWN = re.compile(r"(is_)?(unknown|unlabell?ed|ignored?|pad|padding)(_masks?)?", re.IGNORECASE)
_NAME_OF_A_SAMPLES_MASK = re.compile(
    "mask|known|valid|labell?ed|has_|annotated|measured|observed|keep|ignore|pad|missing|weight", re.IGNORECASE
)


class _Values(NamedTuple):
    """Some of a step's labels, flattened, with what stands at their places."""

    labels: Tensor
    # Zero where a label may be unknown.
    mask: Tensor
    # Where the label counts already now: it is not ignored, and has a weight.
    counts: Tensor


@dataclass
class _Candidate:
    rule: MaskRule
    # Whether the step cuts off the first token, as a language model does.
    is_shifted: bool
    # Whether its name or its type leaves little doubt that it is a mask, whatever labels it hides.
    is_evident: bool
    values: list[_Values] = field(default_factory=list)


class UnusedMaskCheck:
    """Serves the first pass of one loader. Only the first step and `warning` wait for the device.

    `given` are the options that the user set.
    """

    def __init__(self, given: Mapping[str, Any], stage: str) -> None:
        self._given = given
        self._stage = stage
        self.is_on = True
        # None before the first step.
        self._candidates: list[_Candidate] | None = None
        self._is_image = False
        # Whether the predictions go into compiled code or TorchScript, which may do anything with the batch.
        self.loss_is_hidden = False
        # Whether the step swaps the axes of samples and time.
        self._transposes = False
        self._num_steps = 0
        self._warning: str | None = None

    def begin_pass(self) -> None:
        """The batches of a sanity check come again."""
        self._num_steps = 0
        for candidate in self._candidates or ():
            candidate.values.clear()

    def switch_off(self) -> None:
        """For when it is known which labels count."""
        self.is_on = False
        self._candidates = []

    def update(self, step: StepPredictions, result: Any, batch: Any, weights: Any = None) -> None:
        """Keep some of the step's labels, and the values of each possible mask at the same places."""
        if not (step.target.numel() and is_readable(step.target) and is_readable(step.preds)):
            return
        tensors = _tensors_by_path(result, batch)
        # Batches can hold anything, and a guess must not end the pass.
        with suppress(RuntimeError, IndexError, TypeError):
            if self._candidates is None:
                self._find_candidates(step, tensors)
            for candidate in self._candidates or ():
                self._keep_values(candidate, step, tensors, weights)
        self._num_steps += 1
        self.is_on = bool(self._candidates) and self._num_steps < MAX_STEPS

    def warning(self) -> str | None:
        """At the end of a pass."""
        if self._candidates and self._num_steps:
            # Where the step selects its rows, a mask fits them only now and then, by chance.
            fitting = [candidate for candidate in self._candidates if 2 * len(candidate.values) > self._num_steps]
            self._warning = next(filter(None, map(self._warning_of, fitting)), None)
            self.switch_off()
        return self._warning

    def _find_candidates(self, step: StepPredictions, tensors: Mapping[str, Tensor]) -> None:
        self._candidates = []
        rules = list(_possible_masks(step, tensors))[:_MAX_CANDIDATES]
        if not rules:
            return
        self._is_image = len(without_ones(step.target.shape[1:])) > 1
        self._transposes = is_transposed_from(step.target, list(tensors.values()))
        for rule in rules:
            tensor = tensors[rule.path]
            is_shifted = is_one_longer(tensor, step.target)
            self._candidates.append(_Candidate(rule, is_shifted, self._is_evidently_a_mask(_name_of(rule), tensor)))

    def _is_evidently_a_mask(self, name: str, tensor: Tensor) -> bool:
        # In an image, "mask" and "label_mask" are usually classes.
        if self._is_image and re.match("mask|label|target|y_", name, re.IGNORECASE):
            return False
        has_the_name = _is_name_of_a_mask(name) or name in ("mask", f"{self._stage}_mask")
        if tensor.numel() == len(tensor):  # A sample's "valid" may be about anything.
            return has_the_name and name.endswith("mask")
        is_matrix = tensor.ndim == 2 and tensor.shape[1] > 1 and not self._is_image
        may_be_for_the_loss = self.loss_is_hidden and is_zero_or_one(tensor)
        return has_the_name or (is_matrix and (tensor.dtype == torch.bool or may_be_for_the_loss))

    def _keep_values(
        self, candidate: _Candidate, step: StepPredictions, tensors: Mapping[str, Tensor], weights: Any
    ) -> None:
        target = step.target
        mask = _mask_of(candidate.rule, tensors, target, self._transposes)
        if mask is None or candidate.is_shifted != is_one_longer(tensors[candidate.rule.path], target):
            return
        counts = some_values(counted_labels(step, self._given, weights))
        candidate.values.append(_Values(some_values(target).float(), some_values(mask).float(), counts))

    def _warning_of(self, candidate: _Candidate) -> str | None:
        rule = candidate.rule
        columns = zip(*candidate.values, strict=True)
        labels, values, counts = (torch.cat([part.cpu() for part in column]) for column in columns)
        is_mask_as_it_is = rule.test == "true" and is_zero_or_one(values)
        if rule.test == "true" and not (is_mask_as_it_is or _is_named_weight(rule.path)):
            return None
        name = _name_of(rule)
        # A second structure in an image is on where the target is background, which looks like a negated mask.
        may_be_negated = rule.test == "true" and (_NAME_OF_UNKNOWN.search(name) or not self._is_image)
        as_it_is = _split(labels, counts, is_hidden=values == 0)
        negated = _split(labels, counts, is_hidden=values != 0) if may_be_negated else None
        is_evidently_negated = candidate.is_evident and _NAME_OF_UNKNOWN.search(name)
        if negated and (is_evidently_negated or self._are_fillers(*negated)):
            path = f"~{rule.path}"
        elif as_it_is and (candidate.is_evident or self._are_fillers(*as_it_is)):
            path = rule.path
        else:
            return None
        option = as_option("mask", path) if is_mask_as_it_is and not candidate.is_shifted else None
        return (
            f"Some labels seem to be unknown or padding, going by the batch's entry {rule.path!r}. The step has no "
            f"loss that shows whether they count, or one that cannot be followed, as in compiled code. "
            f"{unseen_mask_advice(option)}"
        )

    def _are_fillers(self, hidden: Tensor, kept: Tensor) -> bool:
        """Whether the hidden labels all have one value, and chance does not explain that."""
        filler = hidden[0]
        if (hidden != filler).any() or (filler == 1 and kept.max() <= 1):
            return False
        num_kept_fillers = int((kept == filler).sum())
        # The foreground of an image is no mask.
        if self._is_image and not num_kept_fillers and filler == 0:
            return False
        num_fillers = len(hidden) + num_kept_fillers
        log_odds = _log_choices(len(hidden) + len(kept), len(hidden)) - _log_choices(num_fillers, len(hidden))
        return log_odds > log(_ODDS_AGAINST_CHANCE)


def _split(labels: Tensor, counts: Tensor, is_hidden: Tensor) -> tuple[Tensor, Tensor] | None:
    """The labels that a mask would hide and keep. None if it hides what is ignored anyway, or keeps one class only."""
    hidden = labels[counts & is_hidden]
    kept = labels[counts & ~is_hidden]
    is_mostly_ignored = 2 * len(hidden) <= is_hidden.sum()
    return None if is_mostly_ignored or len(kept.unique()) < 2 else (hidden, kept)


def _tensors_by_path(result: Any, batch: Any) -> dict[str, Tensor]:
    """Of the step's result only what is named like a mask. The rest may be made from the predictions."""
    tensors = dict(named_tensors(batch))
    for key, value in as_mapping(result).items():
        if _is_name_of_a_mask(str(key)) and isinstance(value, Tensor) and is_readable(value):
            tensors[key] = value
    return tensors


def _possible_masks(step: StepPredictions, tensors: Mapping[str, Tensor]) -> Iterator[MaskRule]:
    """The ways to make a mask from this batch. It need not leave out anything yet. This waits for the device."""
    target = step.target
    for path, tensor in tensors.items():
        if tensor.is_complex() or not tensor.numel() or shares_memory(tensor, step.preds):
            continue
        tensor = as_tensor(tensor)
        if shares_memory(tensor, target) and tensor.numel() == target.numel():
            continue
        if _may_be_lengths(tensor, target):
            yield MaskRule(path, "lengths")
        if lined_up(tensor, target) is None or _is_plain_flag(path, tensor, target):
            continue
        if _is_named_weight(path):
            yield MaskRule(path, "true")
        elif are_whole_numbers(some_values(tensor)) and not _is_copy(tensor, step):
            yield from _rules_from_values(path, tensor)


def _is_plain_flag(path: str, tensor: Tensor, target: Tensor) -> bool:
    """One value a sample, such as "sex" or "abnormal". Such a flag often goes with one label, and is no mask."""
    name = path.rpartition(".")[2]
    if not tensor.numel() == len(tensor) == len(target) or _NAME_OF_A_SAMPLES_MASK.search(name):
        return False
    # A position in a tuple tells nothing, so it stays a candidate where the target has one value a sample too.
    return not name.isdigit() or target.numel() > len(target)


def _rules_from_values(path: str, tensor: Tensor) -> Iterator[MaskRule]:
    """For a tensor of zeros and ones, labels with a mark for unknown, and padded tokens."""
    if is_zero_or_one(tensor):
        yield MaskRule(path, "true")
        return
    for rule in mask_rules({path: tensor}, tensor.shape):
        is_padding = rule.test == "!=" and tensor.ndim == 2 and is_surely_padding(rule.apply(tensor, tensor.shape))
        if is_padding or rule.test in ("not nan", ">="):
            yield rule


def _may_be_lengths(tensor: Tensor, target: Tensor) -> bool:
    if tensor.ndim != 1 or tensor.is_floating_point() or target.ndim > 2 or target.numel() % len(tensor):
        return False
    width = target.numel() // len(tensor)
    return width > 1 and int(tensor.min()) > 0 and 1 < int(tensor.max()) <= width


def _is_copy(tensor: Tensor, step: StepPredictions) -> bool:
    """Whether it is the step's target or its predictions, in another dtype."""
    is_evident = tensor.numel() >= _VALUES_TO_SHOW_A_COPY and bool((tensor != tensor.flatten()[0]).any())
    return is_evident and (same_values(tensor, step.target) or same_values(tensor, step.preds))


def _mask_of(rule: MaskRule, tensors: Mapping[str, Tensor], target: Tensor, transposes: bool) -> Tensor | None:
    """In the target's shape. None if this batch lacks the tensor, or it does not fit."""
    if rule.path not in tensors:
        return None
    mask = as_tensor(tensors[rule.path])
    if rule.test == "lengths":
        mask = rule.apply(mask, (len(mask), target.numel() // max(len(mask), 1)))
        return lined_up(mask, target)
    if rule.test != "true":
        mask = rule.apply(mask, mask.shape)
    return lined_up(mask.transpose(0, 1) if transposes and mask.ndim > 1 else mask, target)


def _name_of(rule: MaskRule) -> str:
    return rule.path.rpartition(".")[2]


def _is_name_of_a_mask(name: str) -> bool:
    return bool(_NAME_OF_KNOWN.fullmatch(name) or _NAME_OF_UNKNOWN.fullmatch(name))


def _is_named_weight(path: str) -> bool:
    return "weight" in path.lower()


def _log_choices(total: int, chosen: int) -> float:
    """The logarithm of the binomial coefficient."""
    return lgamma(total + 1) - lgamma(chosen + 1) - lgamma(total - chosen + 1)
