"""Carries one loader's predictions from its steps into an `Evaluation`, for one pass."""

from collections.abc import Callable
from typing import Any

from lightning_evalkit.evaluation import Evaluation
from lightning_evalkit.lightning.capture import LossCapture
from lightning_evalkit.lightning.outputs import PREDICTION_KEYS, TARGET_KEYS, Found, describe, extras, find
from lightning_evalkit.report import Report
from lightning_evalkit.sampling import CombinedCoverage, Coverage
from lightning_evalkit.sync import Ranks

_FORMS = f"(preds, target), or a dict with one of the keys {list(PREDICTION_KEYS)} and one of {list(TARGET_KEYS)}"


class Reader:
    """Gets the predictions of one loader's steps, and remembers from pass to pass where they are."""

    def __init__(self, extract: Callable[[Any, Any], Any] | None, capture: LossCapture) -> None:
        self._extract, self._capture = extract, capture
        self.needs_loss = extract is None
        self._from_loss = False
        self.description: str | None = None
        self.warning: str | None = None

    def read(self, outputs: Any, batch: Any, samples: int | None) -> tuple[Found | None, dict[str, Any]]:
        """No predictions where the step skipped its batch."""
        given = outputs if self._extract is None else self._extract(outputs, batch)
        found = find(given, not self.needs_loss, samples)
        if found is not None:
            # A step whose loss has served before may return predictions for a few batches only.
            self.needs_loss = self._from_loss
        elif self.needs_loss:
            try:
                taken = self._capture.take()
            except ValueError as error:
                raise ValueError(f"{error}\nThe step returned {describe(outputs)}.") from None
            found = Found(taken.preds, taken.target, taken.options, taken.description)
            self._from_loss, self.warning = True, self.warning or taken.warning
        elif given is not None:
            who = "The step" if self._extract is None else "extract"
            raise ValueError(f"{who} returned {describe(given)}. Return {_FORMS} for every batch.")
        if found is not None and self.description is None:
            self.description = found.description
        if type(given) is tuple and given is outputs:
            return found, {}
        return found, extras(outputs, given)


class Feed:
    """`build` makes the `Evaluation` from what the first batch tells about the predictions."""

    def __init__(
        self,
        reader: Reader,
        coverage: Coverage | CombinedCoverage,
        build: Callable[[dict[str, Any]], Evaluation],
        ranks: Ranks,
        together: bool,
    ) -> None:
        self.reader, self.coverage = reader, coverage
        self._build, self._ranks, self._together = build, ranks, together
        self._evaluation: Evaluation | None = None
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
            self._evaluation = self._build(found.options)
        keep = self.coverage.keep(len(found.preds), "ids" in more, found.target, batch, found.preds)
        self._evaluation.update(found.preds, found.target, keep=keep, **more)

    def finish(self) -> tuple[Report | None, Any]:
        """The report of all ranks, and the thresholds that it tuned."""
        evaluation, self._evaluation = self._evaluation or self._build({}), None
        if self.error is not None:
            evaluation.refuse(self.error)
        return evaluation.compute(self._ranks, self.coverage), evaluation.tuned
