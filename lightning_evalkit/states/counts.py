"""States that count rows."""

from dataclasses import dataclass

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.states.base import SumState
from lightning_evalkit.states.by_sample import sum_by_sample, weights_by_sample

MAX_CONFUSION_CLASSES = 4096


@dataclass(frozen=True)
class SampleCounts(SumState):
    """The samples, the rows that are not ignored, and those of them that have any weight."""

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (3,)

    def dtype(self, input_format: InputFormat) -> str:
        return "int64"

    def depends_on_score_type(self, input_format: InputFormat) -> bool:
        return False

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        counted = None if batch.valid is None else arrays.any_in_row(batch.valid)
        weighted = counted
        if batch.weights is not None:
            weighted = batch.weights > 0 if counted is None else (batch.weights > 0) & counted
        total[0:1] += batch.num_samples
        total[1:2] += batch.num_rows if counted is None else counted.sum()
        total[2:3] += batch.num_rows if weighted is None else weighted.sum()


@dataclass(frozen=True)
class ClassCounts(SumState):
    """Each class's true and false positives and negatives. A formula gets `Counts`."""

    # None where the predictions need none.
    thresholds: Thresholds | None = None

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (4, input_format.task.num_ranked_classes)

    def predict(self, batch: Batch, input_format: InputFormat, score_type: str) -> Array:
        return input_format.task.predict(batch, self.thresholds, score_type)

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        reads_scores = self.needs_scores or input_format.task.uses_threshold
        for part in batch.in_row_parts() if reads_scores else [batch]:
            predicted = self.predict(part, input_format, score_type)
            input_format.task.add_counts(total, part, predicted)

    def read(self, total: np.ndarray, input_format: InputFormat) -> Counts:
        return input_format.task.read_counts(total, input_format.has_weights)


@dataclass(frozen=True)
class TopKCounts(ClassCounts):
    """Class counts in which the true class is predicted whenever it is among the `k` highest scores."""

    k: int = 2

    needs_scores = True

    def predict(self, batch: Batch, input_format: InputFormat, score_type: str) -> Array:
        num_classes = input_format.task.num_classes
        target = batch.target
        predicted: Array = batch.predicted
        true_score = arrays.gather(batch.scores, target)[:, None]
        # scikit-learn gives a tie to the higher class. But the predicted class always comes first, as in accuracy.
        classes = arrays.arange(num_classes, target)
        wins_tie = (classes > target[:, None]) | (classes == predicted[:, None])
        is_ahead = (batch.scores > true_score) | ((batch.scores == true_score) & wins_tie)
        in_top_k = (is_ahead.sum(1) < self.k) | (predicted == target)
        any_other_class = (target + 1) % num_classes
        return arrays.library(target).where(in_top_k, target, any_other_class)


@dataclass(frozen=True)
class ConfusionCounts(SumState):
    """The confusion matrix of a multiclass task. An update touches only its rows' cells."""

    is_sparse = True

    def unsupported_reason(self, input_format: InputFormat) -> str | None:
        num_classes = input_format.task.num_classes
        if num_classes <= MAX_CONFUSION_CLASSES:
            return None
        return (
            f"a confusion matrix of {num_classes:,} classes would take {num_classes**2 * 8 / 2**20:,.0f} MiB, and the "
            f"limit is {MAX_CONFUSION_CLASSES:,} classes. Use the per-class precision and recall, or merge classes"
        )

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (input_format.task.num_classes, input_format.task.num_classes)

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        cells = batch.target * input_format.task.num_classes + batch.predicted
        arrays.index_add(total.reshape(-1), cells, batch.row_weights())


@dataclass(frozen=True)
class ExactMatchCounts(SumState):
    """The samples with every label, token or pixel right, and all samples that have any that counts."""

    thresholds: Thresholds | None = None

    def shape(self, input_format: InputFormat) -> tuple[int, ...]:
        return (2,)

    def update(self, total: Array, batch: Batch, input_format: InputFormat, score_type: str) -> None:
        predicted = input_format.task.predict(batch, self.thresholds, score_type)
        is_wrong = predicted != batch.target
        if batch.valid is not None:
            is_wrong = is_wrong & batch.valid
        is_right = sum_by_sample(arrays.any_in_row(is_wrong), batch) == 0
        weights = weights_by_sample(batch)
        total[:1] += (weights * is_right).sum()
        total[1:] += weights.sum()
