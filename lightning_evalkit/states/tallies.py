"""States of a fixed size that merge by sum. A tally is the frozen specification; equal ones share a total."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas.counts import Counts
from lightning_evalkit.inputs.thresholds import Thresholds


@dataclass(frozen=True)
class Tally:
    # Whether predicted labels are not enough.
    needs_scores: ClassVar[bool] = False
    # Whether it sums whole numbers, as long as there are no weights.
    whole: ClassVar[bool] = True
    # Whether most cells stay empty, so that ranks send only the others.
    sparse: ClassVar[bool] = False

    def shape(self, layout: Layout) -> tuple[int, ...]:
        raise NotImplementedError

    def depends_on_kind(self, layout: Layout) -> bool:
        """If so, it is kept for logits and for probabilities until the epoch has shown which they are."""
        return layout.task != "multiclass"

    def add(self, total: Array, batch: Batch, layout: Layout, kind: str) -> None:
        raise NotImplementedError

    def read(self, total: np.ndarray, layout: Layout) -> Any:
        """What formulas take. `total` can have leading axes."""
        return total

    def dtype(self, layout: Layout) -> str:
        return "int64" if self.whole and not layout.weighted else "float64"


def fired(batch: Batch, cuts: Thresholds | None, kind: str) -> Array:
    """The positive predictions of a binary or multilabel batch."""
    if batch.scores is None:
        positive = batch.predicted
    else:
        assert cuts is not None
        scores, values = batch.decision(kind), cuts.logits if kind == "logits" else cuts.probabilities
        # In the scores' own precision, so that a float32 0.7 reaches the threshold 0.7.
        cut = np.array(values, np.float32 if scores.itemsize == 4 else np.float64)
        positive = scores >= (cut.item() if len(cut) == 1 else arrays.beside(cut, scores))
    return positive if batch.valid is None else positive & batch.valid


@dataclass(frozen=True)
class Sizes(Tally):
    """Samples, rows that are not ignored, and those of them that have any weight."""

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return (3,)

    def depends_on_kind(self, layout: Layout) -> bool:
        return False

    def dtype(self, layout: Layout) -> str:
        return "int64"

    def add(self, total: Array, batch: Batch, layout: Layout, kind: str) -> None:
        rows = len(batch.target)
        total[:1] += batch.num_samples
        counted = None if batch.valid is None else batch.valid.reshape(rows, -1).any(1)
        weighty = counted if batch.weights is None else (batch.weights > 0) & (True if counted is None else counted)
        for index, mask in ((1, counted), (2, weighty)):
            total[index : index + 1] += rows if mask is None else mask.sum()


@dataclass(frozen=True)
class ClassCounts(Tally):
    """For each class: hits, predictions, targets, and either occurrences (multiclass) or negatives."""

    cuts: Thresholds | None = None

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return (4, layout.width)

    def predictions(self, batch: Batch, layout: Layout, kind: str) -> Array:
        return batch.predicted if layout.task == "multiclass" else fired(batch, self.cuts, kind)

    def add(self, total: Array, batch: Batch, layout: Layout, kind: str) -> None:
        positive = self.predictions(batch, layout, kind)
        if layout.task == "multiclass":
            self._add_classes(total, batch, positive)
            return
        masks = (positive & batch.target, positive, batch.target)
        sums = [arrays.column_sums(mask, batch.weights) for mask in masks]
        if batch.valid is None and batch.weights is None:
            sums.append(len(positive) - sums[2])
        else:
            negative = ~batch.target if batch.valid is None else batch.valid & ~batch.target
            sums.append(arrays.column_sums(negative, batch.weights))
        for index, amounts in enumerate(sums):
            total[index] += amounts

    @staticmethod
    def _add_classes(total: Array, batch: Batch, predicted: Array) -> None:
        weights, hit = batch.row_weights(), predicted == batch.target
        arrays.add_at(total[0], batch.target, hit if weights is None else hit * weights)
        arrays.add_at(total[1], predicted, weights)
        arrays.add_at(total[2], batch.target, weights)
        if batch.weights is not None:
            arrays.add_at(total[3], predicted, batch.valid)
            arrays.add_at(total[3], batch.target, batch.valid)

    def read(self, total: np.ndarray, layout: Layout) -> Counts:
        tp, predicted, support, last = np.moveaxis(total.astype(float), -2, 0)
        if layout.task == "multiclass":
            occurs = last > 0 if layout.weighted else None
            return Counts.from_margins(tp, predicted, support, support.sum(-1, keepdims=True), occurs)
        counts = Counts.from_margins(tp, predicted, support, support + last)
        return counts.as_binary() if layout.task == "binary" else counts


@dataclass(frozen=True)
class TopCounts(ClassCounts):
    """Class counts in which the true class is predicted whenever it is among the `k` highest scores."""

    k: int = 2
    needs_scores = True

    def predictions(self, batch: Batch, layout: Layout, kind: str) -> Array:
        scores, target = batch.scores, batch.target
        own = arrays.pick(scores, target)[:, None]
        # scikit-learn gives a tie to the higher class.
        later = arrays.positions(layout.num_classes, target) > target[:, None]
        ahead = ((scores > own) | ((scores == own) & later)).sum(1)
        other = (target + 1) % layout.num_classes
        return arrays.library(target).where(ahead < self.k, target, other)


@dataclass(frozen=True)
class ConfusionCounts(Tally):
    """The confusion matrix of a multiclass task. An update touches only its rows' cells."""

    sparse = True

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return (layout.num_classes, layout.num_classes)

    def add(self, total: Array, batch: Batch, layout: Layout, kind: str) -> None:
        arrays.add_at(total.reshape(-1), batch.target * layout.num_classes + batch.predicted, batch.row_weights())


@dataclass(frozen=True)
class WholeSamples(Tally):
    """Samples with every label, token or pixel right, and samples with any that counts."""

    cuts: Thresholds | None = None

    def shape(self, layout: Layout) -> tuple[int, ...]:
        return (2,)

    def add(self, total: Array, batch: Batch, layout: Layout, kind: str) -> None:
        predicted = ClassCounts(self.cuts).predictions(batch, layout, kind)
        valid = batch.target == batch.target if batch.valid is None else batch.valid
        wrong, counted = (mask.reshape(len(mask), -1).any(1) for mask in ((predicted != batch.target) & valid, valid))
        weights = counted if batch.weights is None else counted * batch.weights
        if batch.sample_rows is not None:
            sample = arrays.beside(batch.sample_of_row(), wrong)
            sums = arrays.zeros((3, batch.num_samples), self.dtype(layout), wrong)
            for index, amounts in enumerate((wrong, counted, weights)):
                arrays.add_at(sums[index], sample, amounts)
            wrong = sums[0] > 0
            weights = sums[1] > 0 if batch.weights is None else sums[2] / sums[1].clip(1)
        total[:1] += (weights * ~wrong).sum()
        total[1:] += weights.sum()
