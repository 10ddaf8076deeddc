"""Scores both what a step returns and what it passes to its losses, and warns where they disagree.

One comparison finds every kind of mistake in what is returned: a wrong column, unshifted labels, a swapped pair,
embeddings, and so on. It reads values, so it runs on the first batches of a few passes only.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lightning_evalkit.analysis.reporting import values_so_far
from lightning_evalkit.lightning.predictions.same_tensors import is_reading_step, same_values
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, StepPredictions
from lightning_evalkit.messages import counted
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.options import DATA_OPTIONS, Options

_METRICS = ["accuracy", "recall", "precision", "auroc"]
# Smaller differences can come from rounding.
_TOLERANCE = 0.02
_ENOUGH_ROWS = 1000
_MAX_STEPS = 32
_SCORES_LOOKED_UP = 8
# Sorting more scores than this would show in the time of the step.
_MAX_SCORES_RANKED = 1 << 20


class _MetricValues(NamedTuple):
    num_rows: int
    num_classes: int
    task: str
    values: dict[str, float]


class _Scorer:
    """The metrics of one side, over the batches so far."""

    def __init__(self) -> None:
        self._collection: MetricCollection | None = None
        self._has_failed = False

    def update(self, step: StepPredictions, options: Mapping[str, Any]) -> None:
        try:
            if self._collection is None:
                metrics = _METRICS if step.preds.numel() <= _MAX_SCORES_RANKED else _METRICS[:-1]
                self._collection = MetricCollection(metrics, Options.create(**options, zero_division=0))
            self._collection.pipeline.update(step.preds, step.target, mask=step.extras.get("mask"))
        except ValueError:  # If it is the side that counts, the evaluation itself says what is wrong.
            self._has_failed = True

    def result(self) -> _MetricValues | None:
        if self._collection is None or self._has_failed:
            return None
        try:
            num_rows, values = values_so_far(self._collection, self._collection.pipeline)
        except ValueError:
            return None
        input_format = self._collection.pipeline.input_format
        if input_format is None or not num_rows:
            return None
        numbers = {name: float(value.value) for name, value in values.items() if value.value is not None}
        return _MetricValues(num_rows, input_format.task.num_classes, input_format.task.name, numbers)

    @property
    def task(self) -> str | None:
        input_format = None if self._collection is None else self._collection.pipeline.input_format
        return None if input_format is None else input_format.task.name


class Crosscheck:
    """Serves one loader. `given` are the options that the user set."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = {name: value for name, value in given.items() if name in DATA_OPTIONS}
        self._num_passes = 0
        self._is_settled = False
        self.is_due = False
        self._num_steps = 0
        self._returned = _Scorer()
        self._losses: list[_Scorer] = []

    def begin_pass(self) -> None:
        """An untrained model is equally bad on both sides, so later passes are compared too."""
        self._num_passes += 1
        self._reset(is_due=not self._is_settled and is_reading_step(self._num_passes))

    def settle(self) -> None:
        """There is nothing more to compare."""
        self._is_settled = True
        self._reset(is_due=False)

    def compare(self, step: StepPredictions, losses: list[LossInputs], same_target: bool) -> str | None:
        """Add a step. Returns a sentence with both numbers if no loss agrees with what was returned.

        `same_target`: whether one of the losses has the step's target.
        """
        if self._losses and len(losses) != len(self._losses):
            return None
        self._losses = self._losses or [_Scorer() for _ in losses]
        self._num_steps += 1
        self._returned.update(step, step.inferred_options | self._given)
        for scorer, loss in zip(self._losses, losses, strict=True):
            scorer.update(loss.step, self._options_of(loss))
        if not is_reading_step(self._num_steps):
            return None

        returned = self._returned.result()
        results = [scorer.result() for scorer in self._losses]
        num_steps = self._num_steps
        if returned is None or returned.num_rows >= _ENOUGH_ROWS or num_steps >= _MAX_STEPS:
            self._reset(is_due=False)
        if returned is None:
            return None
        differences = {}
        for loss, result in zip(losses, results, strict=True):
            if result is not None and (same_target or not _is_other_head(step, loss, returned, result)):
                differences[loss.call] = _difference(returned, result)
                if differences[loss.call] is None:
                    return None
        if not differences:
            return None
        self.settle()
        call, difference = next(iter(differences.items()))
        return (
            f"What the step returns disagrees with what it passes to {call}. "
            f"After {counted(num_steps, 'batch')}, {difference}."
        )

    def _options_of(self, loss: LossInputs) -> dict[str, Any]:
        options = dict(loss.step.inferred_options)
        if "ignore_index" in self._given:
            options["ignore_index"] = self._given["ignore_index"]
        # Both sides need the same average.
        has_two_classes = loss.class_axis is not None and loss.step.preds.shape[loss.class_axis] == 2
        if has_two_classes and self._returned.task == "binary":
            options["task"] = "binary"
        return options

    def _reset(self, is_due: bool) -> None:
        self.is_due = is_due
        self._num_steps = 0
        self._returned = _Scorer()
        self._losses = []


def _is_other_head(step: StepPredictions, loss: LossInputs, returned: _MetricValues, of_loss: _MetricValues) -> bool:
    """For a loss with another target: whether nothing links it to what the step returns."""
    if returned.num_classes == of_loss.num_classes > 2 or same_values(step.preds, loss.step.target):
        return False
    preds = step.preds.float()
    scores = loss.step.preds.to(preds.device)
    forms = [scores, scores.sigmoid() if loss.class_axis is None else scores.softmax(loss.class_axis)]
    return not any(torch.isin(form.flatten()[:_SCORES_LOOKED_UP].float(), preds).all() for form in forms)


def _difference(returned: _MetricValues, loss: _MetricValues) -> str | None:
    """The largest difference in words, or None if they agree."""
    # One logit and two, or labels and their flattened cells, have the same accuracy but other averages.
    names = returned.values.keys() & loss.values.keys() if returned.task == loss.task else {"accuracy"}
    gaps = {name: abs(returned.values[name] - loss.values[name]) for name in _METRICS if name in names}
    large = {name: gap for name, gap in gaps.items() if not math.isnan(gap) and gap > _TOLERANCE}
    parts = []
    if large:
        name = "accuracy" if "accuracy" in large else max(large, key=large.__getitem__)
        parts.append(
            f"{name} is {returned.values[name]:.2f} for the returned predictions "
            f"and {loss.values[name]:.2f} for the loss's"
        )
    if returned.num_classes > loss.num_classes and returned.task == loss.task == "multiclass":
        parts.append(f"the step returns {returned.num_classes:,} classes and the loss has {loss.num_classes:,}")
    if returned.num_rows != loss.num_rows and returned.task == loss.task:
        parts.append(f"the step returns {counted(returned.num_rows, 'row')} and the loss counts {loss.num_rows:,}")
    return ", and ".join(parts) or None
