"""A second evaluation of a pass whose scores may be binary tokens or several labels: that of the labels."""

from dataclasses import replace
from typing import Any

from lightning_evalkit.distributed.coverage import CoverageResult, Tracker
from lightning_evalkit.lightning.predictions.axes.label_matrix import as_multilabel
from lightning_evalkit.lightning.predictions.axes.task_choice import TaskEvidence
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.lightning.second_collection import NewCollection, SecondCollection


class MultilabelCollection(SecondCollection):
    """It takes the place of the binary evaluation if `choose_task` says so."""

    def __init__(self) -> None:
        super().__init__()
        # Whether it was given the scores behind the step's predicted labels.
        self._uses_scores = False

    def update(
        self,
        step: StepPredictions,
        scores: StepPredictions | None,
        keep: list[int] | None,
        holds_batches: bool,
        new_collection: NewCollection,
    ) -> StepPredictions | None:
        """Returns what was added, if anything. `scores` are those behind the step's labels."""
        if self._has_given_up or not step.is_label_matrix:
            return None
        if scores is not None and scores.is_label_matrix:
            self._uses_scores = True
            step = scores
        step = as_multilabel(step)
        return step if self._add(step, keep, holds_batches, new_collection) else None

    def complete(self, evidence: TaskEvidence) -> TaskEvidence:
        """A copy of what the batches have shown, with how this evaluation went."""
        input_format = None if self.collection is None else self.collection.pipeline.input_format
        return replace(evidence, input_format=input_format, uses_scores=self._uses_scores)


class WithoutIndices:
    """A tracker whose recorded indices cannot serve as ids, because the evaluation lacks some of its batches."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def record(self) -> Any:
        return self._tracker.record()

    def check_coverage(self, records: list[Any], distinct_ids: int | None, can_drop: bool = False) -> CoverageResult:
        return replace(self._tracker.check_coverage(records, distinct_ids, False), recorded_ids={})
