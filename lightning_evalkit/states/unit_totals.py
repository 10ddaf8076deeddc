"""Pools the probabilities of each unit, for the option `aggregate`. The totals stay on the data's device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.inputs.units import factorize
from lightning_evalkit.messages import counted, listed
from lightning_evalkit.states.probability_sums import float64_scores

# The last digits of a sum depend on the order of its terms. Without them, equal units tie on any number of ranks.
_PROBABILITY_DIGITS = 13
_LOGIT_DECIMALS = 11


@dataclass(frozen=True, eq=False)
class UnitTotals:
    """Each array has a row for each of `names`. A name can occur several times, until `merge` joins its rows."""

    names: np.ndarray
    groups: dict[str, np.ndarray]
    # In float64, and with a column for each label or class. The scores are under their score type.
    sums: dict[str, Tensor]
    maxima: dict[str, Tensor]
    # The groups that have several values within a unit.
    mixed_groups: frozenset[str] = frozenset()

    @classmethod
    def of_rows(cls, batch: Batch, task: Task, aggregate: str, score_types: Sequence[str]) -> UnitTotals:
        """Each row as a unit of its own. The batch's units and groups must be on the host."""
        target = torch.as_tensor(batch.target).reshape(batch.num_rows, -1).double()
        weights = torch.ones_like(target)
        counts = None
        sums = {}
        if batch.valid is not None:
            weights = torch.as_tensor(batch.valid).reshape(target.shape).double()
        if batch.weights is not None:
            row_weights = torch.as_tensor(batch.weights).double()[:, None]
            weights = weights * row_weights
            sums["row weights"] = weights.amax(1, keepdim=True)
            sums["rows"] = (sums["row weights"] > 0).double()
        if batch.valid is not None or batch.weights is not None:
            counts = weights > 0

        def where_counted(values: Tensor, other: float) -> Tensor:
            return values if counts is None else torch.where(counts, values, other)

        sums["weights"] = weights
        maxima = {"target": where_counted(target, -math.inf), "minus target": where_counted(-target, -math.inf)}
        for score_type in score_types:
            scores = float64_scores(batch, task, score_type)
            if aggregate == "max":
                is_softmax = score_type == "logits" and not task.uses_threshold
                maxima[score_type] = where_counted(scores.log_softmax(1) if is_softmax else scores, -math.inf)
                continue
            sums[score_type] = where_counted(task.probabilities(scores, score_type) * weights, 0)
            if score_type == "logits" and task.uses_threshold:
                # Summed by itself, the other side's probability keeps large logits apart.
                sums["minus logits"] = where_counted(torch.sigmoid(-scores) * weights, 0)

        def for_rows(values: np.ndarray) -> np.ndarray:
            return values if batch.sample_rows is None else np.repeat(values, batch.sample_rows)

        groups = {name: for_rows(values) for name, values in batch.groups.items()}
        assert batch.units is not None
        return cls(for_rows(batch.units), groups, sums, maxima)

    @staticmethod
    def merge(parts: Sequence[UnitTotals]) -> UnitTotals:
        """With each name once, in ascending order, on the device of the last part."""
        names, index = factorize(arrays.concatenate_ids([part.names for part in parts]))
        groups = {}
        mixed_groups = frozenset().union(*(part.mixed_groups for part in parts))
        for name in parts[0].groups:
            values = arrays.concatenate_ids([part.groups[name] for part in parts])
            groups[name] = np.empty(len(names), values.dtype)
            groups[name][index] = values
            if not np.array_equal(groups[name][index], values):
                mixed_groups |= {name}

        device = parts[-1].sums["weights"].device
        indices = torch.as_tensor(arrays.to_device(index, device)).split([len(part.names) for part in parts])
        sums = _reduce([part.sums for part in parts], indices, len(names), "sum")
        maxima = _reduce([part.maxima for part in parts], indices, len(names), "amax")
        return UnitTotals(names, groups, sums, maxima, mixed_groups)

    def to(self, device: torch.device) -> UnitTotals:
        sums = {key: values.to(device) for key, values in self.sums.items()}
        return replace(self, sums=sums, maxima={key: values.to(device) for key, values in self.maxima.items()})

    def as_samples(self, input_format: InputFormat, aggregate: str, score_type: str) -> Batch:
        """One sample for each unit, with its name as the id. Logits stay logits. For merged totals on the CPU."""
        task = input_format.task
        valid = self.sums["weights"].numpy() > 0
        target = np.where(valid, self.maxima["target"].numpy(), 0)
        if not (aggregate == "max" and task.uses_threshold):
            self._check_targets_agree(valid & (target != -self.maxima["minus target"].numpy()), task)
        scores = np.where(valid, self._scores(task, aggregate, score_type), 0)
        if not task.uses_threshold:
            target = target[:, 0]
            valid = valid[:, 0]
        weights = None
        if input_format.has_weights:
            weights = (self.sums["row weights"] / self.sums["rows"].clamp(min=1))[:, 0].numpy()
        return Batch(
            target=task.cast_labels(target),
            scores=scores,
            predicted=task.top_classes(scores),
            valid=None if valid.all() else valid,
            weights=weights,
            ids=self.names,
            groups={name: values for name, values in self.groups.items() if name not in self.mixed_groups},
        )

    def _scores(self, task: Task, aggregate: str, score_type: str) -> np.ndarray:
        if aggregate == "max":
            highest = self.maxima[score_type].numpy()
            if score_type == "logits":
                return highest
            if task.uses_threshold:
                return highest.astype(np.float32) if _are_float32(highest) else highest
            return highest / np.maximum(highest.sum(1, keepdims=True), np.finfo(float).tiny)
        mean = (self.sums[score_type] / self.sums["weights"]).numpy()
        if score_type != "logits":
            if task.uses_threshold and _are_float32(mean):
                return mean.astype(np.float32)
            exponents = np.floor(np.log10(np.maximum(mean, 1e-280)))
            scales = 10 ** (_PROBABILITY_DIGITS - 1 - exponents)
            return np.round(mean * scales) / scales
        logits = np.log(mean)
        if task.uses_threshold:
            logits -= np.log((self.sums["minus logits"] / self.sums["weights"]).numpy())
        return logits.round(_LOGIT_DECIMALS)

    def _check_targets_agree(self, differs: np.ndarray, task: Task) -> None:
        names = self.names[differs.any(1)].tolist()
        if not names:
            return
        advice = "Give each unit one target, or leave out aggregate to evaluate the samples."
        if task.uses_threshold:
            advice += ' With aggregate="max", any positive sample makes its unit positive.'
        raise ValueError(
            f"aggregate needs one target for each unit, but the targets differ within {counted(len(names), 'unit')}: "
            f"{listed(names)}. {advice}"
        )


def _are_float32(probabilities: np.ndarray) -> bool:
    """Then they stay so: float32's 0.7 reaches a threshold of 0.7, but the same number in float64 does not."""
    return np.array_equal(probabilities.astype(np.float32), probabilities, equal_nan=True)


def _reduce(
    parts: Sequence[Mapping[str, Tensor]], indices: Sequence[Tensor], num_units: int, how: str
) -> dict[str, Tensor]:
    """Only what all parts have: a score type is dropped once it is ruled out."""
    totals = {}
    for key in set(parts[0]).intersection(*parts):
        shape = (num_units, parts[0][key].shape[1])
        start = 0 if how == "sum" else -math.inf
        total = torch.full(shape, start, dtype=torch.float64, device=indices[0].device)
        for part, index in zip(parts, indices, strict=True):
            values = part[key].to(total.device)
            total.scatter_reduce_(0, index[:, None].expand_as(values), values, how)
        totals[key] = total
    return totals
