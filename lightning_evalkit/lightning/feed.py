"""Carries one loader's predictions from its steps into an `MetricCollection`, for one pass."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_evalkit.analysis.reporting import compute_report
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import CombinedLoaderTracker, LoaderTracker
from lightning_evalkit.lightning.capture import LossCapture, NoLoss
from lightning_evalkit.lightning.crosscheck import crosscheck
from lightning_evalkit.lightning.outputs import (
    PREDICTION_KEYS,
    TARGET_KEYS,
    Found,
    check_one_target,
    describe,
    extras,
    find,
)
from lightning_evalkit.lightning.squeezed import SampleAxis
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.collection import MetricCollection
from lightning_evalkit.report import Report

_FORMS = f"(preds, target), or a dict with one of the keys {list(PREDICTION_KEYS)} and one of {list(TARGET_KEYS)}"
# Steps that may skip their batch before any has given predictions.
MOST_EMPTY_STEPS = 32


class Reader:
    """Gets the predictions of one loader's steps, and remembers from pass to pass where they are.

    `given` are the options that the user set.
    """

    def __init__(
        self, extract: Callable[[Any, Any], Any] | None, capture: LossCapture, given: Mapping[str, Any]
    ) -> None:
        self._extract, self._capture, self._given = extract, capture, given
        self._axis = SampleAxis(given)
        self.needs_loss = extract is None
        self._from_loss = self._served = False
        self._empty_steps = 0
        # What the first step's loss told about the predictions that the step returned.
        self.told: dict[str, Any] = {}
        # The error for a loader whose steps have all been empty so far.
        self.unserved: str | None = None
        self.description: str | None = None
        self.warning: str | None = None

    def read(self, outputs: Any, batch: Any, samples: int | None) -> tuple[Found | None, dict[str, Any]]:
        """No predictions where the step skipped its batch."""
        given = outputs if self._extract is None else self._extract(outputs, batch)
        found = find(given, not self.needs_loss, samples, batch)
        if found is not None:
            if not self._served and self._extract is None:
                check_one_target(outputs)
                self.told, self.warning = crosscheck(found, self._capture.watched(), batch, self._given)
            # A step whose loss has served before may return predictions for a few batches only.
            self.needs_loss = self._from_loss
        elif self.needs_loss:
            found = self._take_loss(outputs)
        elif not _is_nothing(given):
            who = "The step" if self._extract is None else "extract"
            raise ValueError(f"{who} returned {describe(given)}. Return {_FORMS} for every batch.")
        if found is None:
            return None, {}
        found = self._axis.restore(found, batch, samples)
        more = {} if type(given) is tuple and given is outputs else extras(outputs, given)
        if not self._served:
            self._served, self.unserved = True, None
            used = more and f"The metrics use the returned {listed(more)}; rename a key that means something else."
            self.description = " ".join(text for text in (found.description, used) if text) or None
        return found, more

    def _take_loss(self, outputs: Any) -> Found | None:
        try:
            taken = self._capture.take()
        except ValueError as error:
            text = f"{error}\nThe step returned {describe(outputs)}."
            if not self._served:
                self.unserved, self._empty_steps = text, self._empty_steps + 1
            if isinstance(error, NoLoss) and _is_nothing(outputs) and self._empty_steps <= MOST_EMPTY_STEPS:
                return None
            raise ValueError(text) from None
        self._from_loss, self.warning = True, self.warning or taken.warning
        return Found(taken.preds, taken.target, taken.options, taken.description)


def _is_nothing(outputs: Any) -> bool:
    """Lightning turns a training step's None into an empty dict."""
    return outputs is None or (type(outputs) is dict and not outputs)


class Feed:
    """`build` makes the `MetricCollection` from what the first batch tells about the predictions."""

    def __init__(
        self,
        reader: Reader,
        coverage: LoaderTracker | CombinedLoaderTracker,
        build: Callable[[dict[str, Any]], MetricCollection],
        ranks: Ranks,
        together: bool,
    ) -> None:
        self.reader, self.coverage = reader, coverage
        self._build, self._ranks, self._together = build, ranks, together
        self._evaluation: MetricCollection | None = None
        self.error: str | None = None

    def add(self, outputs: Any, batch: Any) -> None:
        if self.error is not None:
            return
        try:
            self._add(outputs, batch)
        except Exception as error:
            if not self._together:
                raise
            # To raise now would leave the other ranks waiting for this one.
            self.error = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"

    def _add(self, outputs: Any, batch: Any) -> None:
        found, more = self.reader.read(outputs, batch, self.coverage.next_size)
        if found is None:
            self.coverage.skip()
            return
        if self._evaluation is None:
            self._evaluation = self._build({**self.reader.told, **found.options})
        keep = self.coverage.keep(len(found.preds), "ids" in more, found.target, batch, found.preds)
        self._evaluation.pipeline.update(found.preds, found.target, keep=keep, **more)

    @property
    def failure(self) -> str | None:
        """What this rank has to raise, once the pass is over."""
        return self.error or self.reader.unserved

    def preview(self) -> Report | None:
        """This rank's report so far, if it can be made. No collective."""
        try:
            return compute_report(self._evaluation, Ranks.alone())[0] if self._evaluation else None
        except ValueError:
            return None

    def finish(self) -> tuple[Report | None, Any]:
        """The report of all ranks, and the thresholds that it tuned."""
        evaluation, self._evaluation = self._evaluation or self._build({}), None
        if self.failure is not None:
            evaluation.pipeline.defer_error(self.failure)
        return compute_report(evaluation, self._ranks, self.coverage)
