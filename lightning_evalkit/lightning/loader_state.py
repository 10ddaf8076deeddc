"""One loader during one pass: each step's predictions go, without the sampler's padding, into the metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_evalkit.analysis.reporting import compute_report
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.loaders import Tracker
from lightning_evalkit.lightning.predictions.source import PredictionSource
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.report import Report


@dataclass(eq=False)
class LoaderState:
    """Call `update` after each step, and `compute` on every rank at the end."""

    name: str
    stage: str
    options: CallbackOptions
    source: PredictionSource
    tracker: Tracker
    # The tuned thresholds that a test applies.
    thresholds: Thresholds | None
    # With several ranks, an error waits for `compute`. Raising it at once would leave the others waiting.
    defers_errors: bool
    # Made at the first batch, which may show options that the user left out.
    _collection: MetricCollection | None = field(default=None, init=False)
    _deferred_error: str | None = field(default=None, init=False)

    def update(self, outputs: Any, batch: Any) -> None:
        """Read one step's predictions and add those that count."""
        if self._deferred_error is not None:
            return
        try:
            step, extras = self.source.read(outputs, batch, self.tracker.next_size)
            if step is None:
                self.tracker.skip()
                return
            if self._collection is None:
                self._collection = self._new_collection({**self.source.inferred_options, **step.inferred_options})
            # The rows that are not the sampler's padding.
            keep = self.tracker.keep(
                len(step.preds), target=step.target, preds=step.preds, ids=extras.get("ids"), batch=batch
            )
            self._collection.pipeline.update(step.preds, step.target, keep=keep, **extras)
        except Exception as error:
            if not self.defers_errors:
                raise
            self._deferred_error = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"

    @property
    def error(self) -> str | None:
        """What this rank has to raise when the pass is over."""
        return self._deferred_error or self.source.no_predictions_error

    def preview(self) -> Report | None:
        """This rank's report so far, if one can be made. It makes no collective."""
        if self._collection is None:
            return None
        try:
            report, _ = compute_report(self._collection, Ranks.alone())
        except ValueError:
            return None
        return report

    def compute(self, ranks: Ranks) -> tuple[Report | None, Thresholds | None]:
        """A collective. The report of all ranks, and the thresholds that it tuned."""
        collection = self._new_collection({}) if self._collection is None else self._collection
        self._collection = None  # Its memory is free before the next loader computes.
        if self.error is not None:
            collection.pipeline.defer_error(self.error)
        return compute_report(collection, ranks, self.tracker)

    def _new_collection(self, inferred: Mapping[str, Any]) -> MetricCollection:
        stage_options = self.options.for_stage(self.stage, inferred)
        return MetricCollection(self.options.metrics, stage_options, self.thresholds)
