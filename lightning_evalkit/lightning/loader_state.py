"""One loader during one pass: each step's predictions go, without the sampler's padding, into the metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_evalkit.analysis.reporting import check_setup, compute_report
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.loaders import AnyLoaderTracker
from lightning_evalkit.lightning.predictions.source import PredictionSource, is_empty
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.messages import describe_error
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.report import Report


class LoaderStatus(NamedTuple):
    """What the ranks tell each other about a loader before they compute its report."""

    # About a likely mistake in the step, or "".
    warning: str
    setup_is_wrong: bool
    input_format: InputFormat | None

    @classmethod
    def combine(cls, ranks: Sequence["LoaderStatus"]) -> "LoaderStatus":
        return cls(
            warning=next((rank.warning for rank in ranks if rank.warning), ""),
            setup_is_wrong=any(rank.setup_is_wrong for rank in ranks),
            input_format=next((rank.input_format for rank in ranks if rank.input_format), None),
        )


@dataclass(eq=False)
class LoaderState:
    """Call `update` after each step, and `compute` on every rank at the end."""

    name: str
    stage: str
    options: CallbackOptions
    source: PredictionSource
    tracker: AnyLoaderTracker
    # The tuned thresholds that a test applies.
    thresholds: Thresholds | None
    # With several ranks, an error waits for `compute`. Raising it at once would leave the others waiting.
    defers_errors: bool
    fitting: bool
    sanity_checking: bool
    # Whether a step that returns None skips its batch, as in training with automatic optimization.
    none_skips_batch: bool
    # Made at the first batch, which may show options that the user left out.
    _collection: MetricCollection | None = field(default=None, init=False)
    _deferred_error: str | None = field(default=None, init=False)
    setup_is_wrong: bool = field(default=False, init=False)

    def update(self, outputs: Any, batch: Any) -> None:
        """Read one step's predictions and add those that count."""
        if self._deferred_error is not None:
            return
        try:
            step = self.source.read(outputs, batch, self.tracker.next_size)
            if step is None or self._was_skipped_for_overflow(step, outputs):
                self.tracker.skip()
                return
            if self._collection is None:
                self._collection = self._new_collection({**self.source.inferred_options, **step.inferred_options})
                self._collection.pipeline.holds_batches = self.tracker.may_repeat_samples
            # The rows that are not the sampler's padding.
            keep = self.tracker.keep(
                len(step.preds), target=step.target, preds=step.preds, ids=step.extras.get("ids"), batch=batch
            )
            if self._checks_setup and not self.sanity_checking:
                self._check_first_step(self._collection, step, keep)
            self._collection.pipeline.update(step.preds, step.target, keep=keep, **step.extras)
        except Exception as error:
            self.setup_is_wrong = self._checks_setup
            costs_only_this_pass = self.fitting and not self.setup_is_wrong
            if not (self.defers_errors or costs_only_this_pass):
                raise
            self._deferred_error = describe_failure(error)

    @property
    def error(self) -> str | None:
        """Why this rank cannot evaluate the pass."""
        return self._deferred_error or self.source.no_predictions_error

    def status(self) -> LoaderStatus:
        """At the end of the pass."""
        return LoaderStatus(
            warning=self.source.warning or "",
            setup_is_wrong=self.setup_is_wrong or self.source.no_predictions_error is not None,
            input_format=None if self._collection is None else self._collection.pipeline.input_format,
        )

    def end_sanity_check(self) -> str | None:
        """What the sanity check's batches prove to be wrong on this rank."""
        if self.error is not None or self._collection is None:
            return self.error
        try:
            check_setup(self._collection, self._collection.pipeline)
        except Exception as error:
            return describe_failure(error)
        self.source.setup_is_checked = True
        return None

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

    @property
    def _checks_setup(self) -> bool:
        """Whether an error now ends a fit. Later ones cost only the results of their pass."""
        return self.fitting and not self.source.setup_is_checked

    def _check_first_step(self, collection: MetricCollection, step: StepPredictions, keep: list[int] | None) -> None:
        trial = collection.pipeline.for_one_batch()
        trial.update(step.preds, step.target, keep=keep, **step.extras)
        check_setup(collection, trial)
        self.source.setup_is_checked = True

    def _was_skipped_for_overflow(self, step: StepPredictions, outputs: Any) -> bool:
        """The step called its loss, saw NaN or infinity, and returned None. Only then are the values read."""
        if not (self.none_skips_batch and is_empty(outputs)):
            return False
        return bool((step.preds.isnan() | (step.preds == math.inf)).any())

    def _new_collection(self, inferred: Mapping[str, Any]) -> MetricCollection:
        stage_options = self.options.for_stage(self.stage, inferred)
        collection = MetricCollection(self.options.metrics, stage_options, self.thresholds)
        collection.pipeline.drops_oversized_groups = self.fitting and not self.sanity_checking
        return collection


def describe_failure(error: Exception) -> str:
    """Our own errors explain themselves. Any other needs its type."""
    return str(error) if isinstance(error, ValueError) else describe_error(error)
