"""Decides which evaluations get their figures and PR curves in TensorBoard, when evaluations come quickly.

These take more disk than all else of an evaluation, and TensorBoard shows only a few of them.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from time import monotonic

from lightning_evalkit.report import Conditions
from lightning_evalkit.report.data import scalar_results
from lightning_evalkit.report.records import merit
from lightning_evalkit.writers.epoch_reports import StageReports

# As many as TensorBoard shows images of one tag.
FIRST_EVALUATIONS = 10
SECONDS_BETWEEN_PICTURES = 10.0

# Gives, for each checkpoint that monitors a value, something that changes whenever it has found a new best model.
BestModels = Callable[[], Mapping[Hashable, object]]


class PictureSchedule:
    """For one stage of one run.

    An evaluation's pictures are due if it is one of the first, or if none were for a while. Otherwise they are held for
    as long as it is the last or the best evaluation. Held pictures of the best are written before the next due ones,
    because TensorBoard drops what lies after a step that it gets late.
    """

    def __init__(self) -> None:
        self._count = 0
        self._last_due_time = -math.inf
        # By the evaluation's number.
        self._held: dict[int, StageReports] = {}
        # The number of the best evaluation, for each checkpoint, or else for each metric of each loader.
        self._best_for_checkpoint: dict[Hashable, int] = {}
        self._best_for_metric: dict[Hashable, int] = {}
        self._best_values: dict[Hashable, float] = {}
        self._best_models: BestModels = dict
        self._seen_models: Mapping[Hashable, object] = {}

    def add(self, stage_reports: StageReports, best_models: BestModels) -> list[StageReports]:
        """The evaluations whose pictures are to be written now, in their order. If there are any, this is the last."""
        self._best_models = best_models
        self._ask_checkpoints()
        self._count += 1
        self._held[self._count] = _without_predictions(stage_reports)
        now = monotonic()
        is_due = self._count <= FIRST_EVALUATIONS or now - self._last_due_time >= SECONDS_BETWEEN_PICTURES
        self._compare_metrics(stage_reports)
        self._keep_best_and_last()
        if not is_due:
            return []
        self._last_due_time = now
        return self._take_held()

    def finish(self) -> list[StageReports]:
        """The evaluations whose pictures are still to be written when the run ends."""
        self._ask_checkpoints()
        self._keep_best_and_last()
        return self._take_held()

    def _ask_checkpoints(self) -> None:
        """A checkpoint runs after this callback. So a new best model is that of the evaluation before."""
        models = self._best_models()
        for checkpoint, model in models.items():
            if model != self._seen_models.get(checkpoint):
                self._best_for_checkpoint[checkpoint] = self._count
        self._seen_models = models

    def _compare_metrics(self, stage_reports: StageReports) -> None:
        for loader_report in stage_reports.by_loader:
            for name, result in scalar_results(loader_report.report).items():
                key = loader_report.key, name
                value = merit(result, result.value or 0)
                if value > self._best_values.get(key, -math.inf):
                    self._best_values[key] = value
                    self._best_for_metric[key] = self._count

    def _keep_best_and_last(self) -> None:
        best = self._best_for_checkpoint or self._best_for_metric
        kept = {*best.values(), self._count}
        self._held = {number: reports for number, reports in self._held.items() if number in kept}

    def _take_held(self) -> list[StageReports]:
        held = list(self._held.values())
        self._held = {}
        return held


def _without_predictions(stage_reports: StageReports) -> StageReports:
    """They can take gigabytes, and no picture needs them."""
    reports = stage_reports.reports
    if not isinstance(reports, Conditions):
        return replace(stage_reports, reports=replace(reports, predictions=None))
    by_loader = {name: replace(report, predictions=None) for name, report in reports.items()}
    return replace(stage_reports, reports=Conditions(by_loader))
