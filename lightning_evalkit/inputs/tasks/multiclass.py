"""The task in which each row has one of several classes, and the highest score is the prediction."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks.base import Task
from lightning_evalkit.inputs.thresholds import Thresholds, logit, sigmoid

# Between these two, logits are ranked by their softmax. Above, softmax soon rounds to 1, so they are ranked by the
# log-odds (over 6.9). Below, it soon underflows, so they are ranked by its logarithm (under -69).
_NEAR_ONE = 0.999
_NEAR_ZERO = 1e-30


@dataclass(frozen=True)
class Multiclass(Task):
    name = "multiclass"
    uses_threshold = False

    def target_as_rows(self, target: Array, preds: Array, class_axis: int | None, num_rows: int) -> Array:
        return target.reshape(num_rows)

    @property
    def num_label_values(self) -> int:
        return self.num_classes

    def cast_labels(self, labels: Array) -> Array:
        return arrays.cast(labels, "int64")

    def label_rule(self, argument: str, low: float, high: float) -> tuple[str, list[str]]:
        rule = f"With {self.num_classes} classes the labels are 0 to {self.num_classes - 1}."
        fixes = []
        if high >= self.num_classes:
            fixes.append("raise num_classes, or the number of the model's outputs")
        return rule, fixes

    def top_classes(self, scores: Array) -> Array | None:
        return arrays.argmax(scores)

    def unusable_scores(self, scores: Array, predicted: Array | None) -> dict[str, Array]:
        # argmax stops at a NaN, so the highest scores tell whether any row has one.
        highest = arrays.gather(scores, predicted)
        if arrays.is_numpy(scores) and np.isfinite(highest).all():
            return {}
        library = arrays.library(scores)
        return {"nan": library.isnan(scores), "infinite": library.isinf(highest)}

    def predict(self, batch: Batch, thresholds: Thresholds | None, score_type: str) -> Array:
        return batch.predicted

    def class_scores(self, batch: Batch, score_type: str) -> Array:
        return batch.scores

    def probabilities(self, class_scores: Tensor, score_type: str) -> Tensor:
        return class_scores.softmax(1) if score_type == "logits" else class_scores.clamp(0, 1)

    def calibration_pairs(self, batch: Batch, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        correct = torch.as_tensor(batch.predicted) == torch.as_tensor(batch.target)
        return probabilities.amax(1, keepdim=True), correct[:, None]

    def confidence_and_margin(
        self, batch: Batch, predicted: Array, cells: tuple[Array, Array], score_type: str
    ) -> tuple[np.ndarray, np.ndarray]:
        assert batch.scores is not None
        rows, _ = cells
        of_predicted = []
        of_true = []
        for part in Batch(batch.target[rows], batch.scores[rows], predicted[rows]).in_row_parts():
            scores = self.ranking_scores(part, score_type)
            of_predicted.append(arrays.gather(scores, part.predicted))
            of_true.append(arrays.gather(scores, part.target))
        confidence, true_probability = (
            self.ranking_to_probabilities(arrays.to_numpy(arrays.concatenate(parts)), score_type)
            for parts in (of_predicted, of_true)
        )
        return confidence, true_probability - confidence

    def margin_order(self, batch: Batch, score_type: str) -> Tensor:
        assert batch.scores is not None and batch.predicted is not None
        highest = arrays.at_least_float32(batch.scores.gather(1, batch.predicted[:, None]))
        if score_type != "logits":
            return batch.scores.gather(1, batch.target[:, None]) + (1 - highest)
        # The margin plus 1, from the odds of each other class against the predicted one.
        odds = (batch.scores - highest).exp_().scatter_(1, batch.predicted[:, None], 0.0)
        of_others = odds.sum(1, keepdim=True)
        return (of_others + odds.gather(1, batch.target[:, None])) / (of_others + 1)

    def ranking_scores(self, batch: Batch, score_type: str) -> Array:
        assert batch.scores is not None and batch.predicted is not None
        scores = arrays.at_least_float32(batch.scores)
        if score_type != "logits":
            return scores
        softmax = _unsaturated_softmax if arrays.is_numpy(scores) else _unsaturated_softmax_on_device
        return softmax(scores, batch.predicted)

    def ranking_to_probabilities(self, ranking_scores: np.ndarray, score_type: str) -> np.ndarray:
        if score_type != "logits":
            return ranking_scores.astype(float).clip(0, 1)
        is_logarithm = (ranking_scores > 1) | (ranking_scores < 0)
        return np.where(is_logarithm, sigmoid(ranking_scores), ranking_scores)

    def probabilities_to_ranking(self, probabilities: np.ndarray, score_type: str) -> np.ndarray:
        if score_type != "logits":
            return probabilities
        is_extreme = (probabilities > _NEAR_ONE) | (probabilities < _NEAR_ZERO)
        return np.where(is_extreme, logit(probabilities), probabilities)

    def positive_cells(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(target)), target

    def positive_mask(self, target: Tensor) -> Tensor:
        return target[:, None] == torch.arange(self.num_classes, device=target.device)

    def add_counts(self, total: Array, batch: Batch, predicted: Array) -> None:
        tp, predictions, targets, occurrences = (total[row] for row in range(4))
        weights = batch.row_weights()
        correct = predicted == batch.target
        arrays.index_add(tp, batch.target, correct if weights is None else correct * weights)
        arrays.index_add(predictions, predicted, weights)
        arrays.index_add(targets, batch.target, weights)
        if batch.weights is not None:
            # A class whose rows all weigh 0 still takes part in a macro average.
            arrays.index_add(occurrences, predicted, batch.valid)
            arrays.index_add(occurrences, batch.target, batch.valid)

    def read_counts(self, total: np.ndarray, has_weights: bool) -> Counts:
        tp, predictions, targets, occurrences = np.moveaxis(total.astype(float), -2, 0)
        occurs = occurrences > 0 if has_weights else None
        return Counts.from_totals(tp, predictions, targets, targets.sum(-1, keepdims=True), occurs)


def _unsaturated_softmax(logits: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    tensor = torch.from_numpy(np.ascontiguousarray(logits))
    scores = tensor.softmax(1).numpy()
    confident = np.flatnonzero(scores[np.arange(len(scores)), predicted] > _NEAR_ONE)
    # Written with `not`, so that a NaN in an ignored row does not hide the small values.
    if not scores.min() >= _NEAR_ZERO:
        np.copyto(scores, tensor.log_softmax(1).numpy(), where=scores < _NEAR_ZERO)
    if len(confident):
        top_class = predicted[confident]
        other_logits = logits[confident]
        other_logits[np.arange(len(confident)), top_class] = -np.inf
        log_of_rest = torch.from_numpy(other_logits).logsumexp(1).numpy()
        scores[confident, top_class] = logits[confident, top_class] - log_of_rest
    return scores


def _unsaturated_softmax_on_device(logits: Tensor, predicted: Tensor) -> Tensor:
    """The same numbers. It works out both extremes for all rows, as finding those that need them would wait."""
    scores = logits.softmax(1)
    scores = torch.where(scores < _NEAR_ZERO, logits.log_softmax(1), scores)
    is_top = predicted[:, None] == torch.arange(logits.shape[1], device=logits.device)
    log_of_rest = logits.masked_fill(is_top, -torch.inf).logsumexp(1, keepdim=True)
    log_odds = logits.gather(1, predicted[:, None]) - log_of_rest
    return torch.where(scores > _NEAR_ONE, log_odds, scores)
