"""Tallies that sum a function of the predicted probabilities, in float64."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.states.tallies import Tally


def probabilities(scores: Tensor, target: Tensor, kind: str) -> Tensor:
    """A multiclass target has one dimension; any other has the shape of the scores."""
    if kind != "logits":
        return scores.clamp(0, 1)
    return scores.softmax(1) if target.ndim == 1 else scores.sigmoid()


@dataclass(frozen=True)
class _Sum(Tally):
    needs_scores = True
    whole = False

    def depends_on_kind(self, layout: Layout) -> bool:
        return True

    @staticmethod
    def tensors(batch: Batch, kind: str) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, targets, and the weight of each target: 0 where it is ignored."""
        target = torch.as_tensor(batch.target)
        scores = torch.as_tensor(batch.scores if target.ndim == 1 else batch.decision(kind)).double()
        weights = torch.ones(target.shape, dtype=torch.float64, device=target.device)
        if batch.weights is not None:
            weights = weights * torch.as_tensor(batch.weights).reshape(-1, *[1] * (target.ndim - 1))
        return scores, target, weights if batch.valid is None else weights * torch.as_tensor(batch.valid)


@dataclass(frozen=True)
class RowSum(_Sum):
    """The weighted sum of `function(scores, target, kind)`, and the sum of the weights."""

    function: Callable[[Tensor, Tensor, str], Tensor]

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return (2,)

    def add(self, total: Array, batch: Batch, layout: Layout, kind: str) -> None:
        scores, target, weights = self.tensors(batch, kind)
        values = self.function(scores, target, kind)
        if values.shape == target.shape[:1]:
            weights = weights.reshape(len(target), -1).amax(1)
        elif values.shape != target.shape:
            raise ValueError(f"it gave shape {tuple(values.shape)} for {len(target)} rows; give one value a row")
        sums = torch.stack([torch.where(weights > 0, values * weights, 0).sum(), weights.sum()])
        total += arrays.beside(sums.detach(), total)


@dataclass(frozen=True)
class CalibrationBins(_Sum):
    """`[3, labels, bins]`: the weight, the summed probability and the hits. Multiclass bins the top class."""

    bins: int

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return (3, layout.width if layout.task == "multilabel" else 1, self.bins)

    def add(self, total: Array, batch: Batch, layout: Layout, kind: str) -> None:
        scores, target, weights = self.tensors(batch, kind)
        stated, hit = probabilities(scores, target, kind), target
        if layout.task == "multiclass":
            hit = torch.as_tensor(batch.predicted) == target
            stated, hit, weights = stated.amax(1, keepdim=True), hit[:, None], weights[:, None]
        stated = stated.nan_to_num()  # an ignored row can hold anything
        edges = torch.arange(1, self.bins, dtype=torch.float64, device=stated.device) * (1 / self.bins)
        first_cells = torch.arange(stated.shape[1], device=stated.device) * self.bins
        cells = arrays.beside((torch.bucketize(stated.contiguous(), edges) + first_cells).ravel(), total)
        for index, amounts in enumerate((weights, weights * stated, weights * hit)):
            arrays.add_at(total[index].reshape(-1), cells, arrays.beside(amounts.ravel(), total))
