"""The two tasks in which each label is 0 or 1, and a threshold turns its score into a prediction."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks.base import POSITIVE_CLASS, Task
from lightning_evalkit.inputs.thresholds import Thresholds, logit, sigmoid


@dataclass(frozen=True)
class ThresholdTask(Task):
    """What binary and multilabel tasks share. Their targets are `[rows, labels]` booleans."""

    uses_threshold = True

    def target_as_rows(self, target: Array, preds: Array, class_axis: int | None, num_rows: int) -> Array:
        return target.reshape(num_rows, -1)

    @property
    def num_label_values(self) -> int:
        return 2

    def cast_labels(self, labels: Array) -> Array:
        return labels != 0

    def label_rule(self, argument: str, low: float, high: float) -> tuple[str, list[str]]:
        fixes = []
        if high >= 2:
            fixes.append("for more classes set task='multiclass' and num_classes")
        if argument == "preds":
            fixes.append("for whole-number scores set scores='logits'")
        if low == -1 and self.labels_per_row == 1:
            fixes.append(f"for the classes -1, 0 and 1 pass ({argument} + 1), with task='multiclass' and num_classes=3")
        return f"A {self.name} label is 0 or 1.", fixes

    def top_classes(self, scores: Array) -> Array | None:
        return None

    def unusable_scores(self, scores: Array, predicted: Array | None) -> dict[str, Array]:
        two_columns = scores.shape[1] > self.num_ranked_classes
        if arrays.is_numpy(scores) and np.isfinite(scores.min()) and not (two_columns and np.isinf(scores.max())):
            return {}
        library = arrays.library(scores)
        masks = {"nan": library.isnan(scores)}
        if two_columns:
            # One infinite logit can be ranked, but the difference of two equal ones cannot.
            masks["infinite"] = library.isinf(scores[:, :1]) & (scores[:, :1] == scores[:, 1:])
        return masks

    def predict(self, batch: Batch, thresholds: Thresholds | None, score_type: str) -> Array:
        if batch.scores is None:
            predicted = batch.predicted
        else:
            assert thresholds is not None
            predicted = thresholds.binarize(self.class_scores(batch, score_type), score_type)
        return predicted if batch.valid is None else predicted & batch.valid

    def class_scores(self, batch: Batch, score_type: str) -> Array:
        assert batch.scores is not None
        scores = arrays.at_least_float32(batch.scores)
        if scores.shape[1] == self.num_ranked_classes:
            return scores
        # A binary task with a column for each class.
        return scores[:, 1:] - scores[:, :1] if score_type == "logits" else scores[:, 1:]

    def probabilities(self, class_scores: Tensor, score_type: str) -> Tensor:
        return class_scores.sigmoid() if score_type == "logits" else class_scores.clamp(0, 1)

    def calibration_pairs(self, batch: Batch, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        return probabilities, torch.as_tensor(batch.target)

    def confidence_and_margin(
        self, batch: Batch, predicted: Array, cells: tuple[Array, Array], score_type: str
    ) -> tuple[np.ndarray, np.ndarray]:
        scores = arrays.to_numpy(self.ranking_scores(batch, score_type)[cells])
        of_positive = self.ranking_to_probabilities(scores, score_type)
        confidence = np.where(arrays.to_numpy(predicted[cells]), of_positive, 1 - of_positive)
        return confidence, 1 - 2 * confidence

    def margin_order(self, batch: Batch, score_type: str) -> Tensor:
        scores = self.class_scores(batch, score_type)
        return torch.where(batch.target, scores, -scores if score_type == "logits" else 1 - scores)

    def ranking_scores(self, batch: Batch, score_type: str) -> Array:
        return self.class_scores(batch, score_type)

    def ranking_to_probabilities(self, ranking_scores: np.ndarray, score_type: str) -> np.ndarray:
        return sigmoid(ranking_scores) if score_type == "logits" else ranking_scores.astype(float).clip(0, 1)

    def probabilities_to_ranking(self, probabilities: np.ndarray, score_type: str) -> np.ndarray:
        return logit(probabilities) if score_type == "logits" else probabilities

    def positive_cells(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cells = np.flatnonzero(target)
        if self.num_ranked_classes == 1:
            return cells, np.zeros(len(cells), np.uint8)
        return np.divmod(cells, self.num_ranked_classes)

    def positive_mask(self, target: Tensor) -> Tensor:
        return target

    def add_counts(self, total: Array, batch: Batch, predicted: Array) -> None:
        tp = arrays.column_sums(predicted & batch.target, batch.weights)
        predictions = arrays.column_sums(predicted, batch.weights)
        positives = arrays.column_sums(batch.target, batch.weights)
        if batch.valid is None and batch.weights is None:
            negatives = batch.num_rows - positives
        else:
            is_negative = ~batch.target if batch.valid is None else batch.valid & ~batch.target
            negatives = arrays.column_sums(is_negative, batch.weights)
        for row, amounts in enumerate((tp, predictions, positives, negatives)):
            total[row] += amounts

    def read_counts(self, total: np.ndarray, has_weights: bool) -> Counts:
        tp, predictions, positives, negatives = np.moveaxis(total.astype(float), -2, 0)
        return self.for_all_classes(Counts.from_totals(tp, predictions, positives, positives + negatives))


@dataclass(frozen=True)
class Binary(ThresholdTask):
    """One label for each row. It has two classes: the negative one, then the positive one."""

    num_classes: int = 2

    name = "binary"
    default_average = POSITIVE_CLASS

    @property
    def num_ranked_classes(self) -> int:
        return 1

    def for_all_classes(self, counts: Counts) -> Counts:
        return counts.with_negative_class()


@dataclass(frozen=True)
class Multilabel(ThresholdTask):
    """Several labels for each row, each a binary task of its own."""

    name = "multilabel"
    class_noun = "label"
    class_noun_plural = "labels"

    @property
    def labels_per_row(self) -> int:
        return self.num_classes

    def ignored_class(self, ignore_index: int | str | None) -> int | None:
        return None

    def label_name(self, class_names: list[str], column: int, value: int) -> str:
        return class_names[column] if value else f"not {class_names[column]}"

    def target_as_rows(self, target: Array, preds: Array, class_axis: int | None, num_rows: int) -> Array:
        if class_axis == 1:
            target = arrays.library(target).moveaxis(target.reshape(preds.shape), 1, -1)
        return target.reshape(num_rows, -1)

    def present_classes(self, counts: Counts) -> np.ndarray:
        """As in scikit-learn: every label that has a counted row."""
        return counts.total > 0

    def accuracy_terms(self, counts: Counts) -> tuple[np.ndarray, np.ndarray]:
        return counts.tp + counts.tn, counts.total
