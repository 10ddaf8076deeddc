"""Chooses where a loader's predictions come from: `extract`, then what the step returned, then its loss."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_evalkit.lightning.predictions import returned
from lightning_evalkit.lightning.predictions.crosscheck import crosscheck
from lightning_evalkit.lightning.predictions.loss import LossCapture, NoLossError
from lightning_evalkit.lightning.predictions.restore_batch_dim import BatchDimRestorer
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.messages import listed

# How many steps may skip their batch before any has given predictions.
MAX_EMPTY_STEPS = 32


class PredictionSource:
    """Gets the predictions of one loader's steps, and remembers from pass to pass where they are.

    `given` are the options that the user set.
    """

    def __init__(
        self, extract: Callable[[Any, Any], Any] | None, loss_capture: LossCapture, given: Mapping[str, Any]
    ) -> None:
        self._extract = extract
        self._loss_capture = loss_capture
        self._given = given
        self._batch_dim = BatchDimRestorer(given)
        self._has_found_predictions = False
        self._has_used_loss = False
        self._num_empty_steps = 0
        # Whether a fit has checked this loader's set-up, in its sanity check or at the first step.
        self.setup_is_checked = False
        # Whether the next step's loss has to be watched.
        self.needs_loss = extract is None
        # What the first step's loss showed about the predictions that the step returned.
        self.inferred_options: dict[str, Any] = {}
        # Set while all steps so far have given nothing.
        self.no_predictions_error: str | None = None
        # For the user: how the predictions were found, and a likely mistake in the step.
        self.description: str | None = None
        self.warning: str | None = None

    def read(self, outputs: Any, batch: Any, num_samples: int | None) -> StepPredictions | None:
        """The step's predictions, or None if it skipped its batch."""
        result = outputs if self._extract is None else self._extract(outputs, batch)
        step = returned.find_predictions(result, batch, num_samples, expected=not self.needs_loss)
        if step is not None:
            if not self._has_found_predictions and self._extract is None:
                self._check_first_step(step, outputs, batch)
            # A step whose loss has been used before may return predictions for a few batches only.
            self.needs_loss = self._has_used_loss
        elif self.needs_loss:
            step = self._read_loss(outputs)
        elif not is_empty(result):
            raise ValueError(self._wrong_result_error(result))
        if step is None:
            return None
        is_plain_pair = type(result) is tuple and result is outputs
        if not is_plain_pair:
            step = step._replace(extras=returned.find_extras(outputs, result))
        step = self._batch_dim.restore(step, batch, num_samples)
        if not self._has_found_predictions:
            self._has_found_predictions = True
            self.no_predictions_error = None
            self.description = _describe_source(step)
        return step

    def _check_first_step(self, step: StepPredictions, outputs: Any, batch: Any) -> None:
        returned.check_single_target(outputs)
        losses = self._loss_capture.take_all()
        self.inferred_options, self.warning = crosscheck(step, losses, batch, self._given)

    def _read_loss(self, outputs: Any) -> StepPredictions | None:
        try:
            step = self._loss_capture.take()
        except ValueError as error:
            text = f"{error}\nThe step returned {returned.describe(outputs)}."
            if not self._has_found_predictions:
                self.no_predictions_error = text
                self._num_empty_steps += 1
            skipped_batch = isinstance(error, NoLossError) and is_empty(outputs)
            if skipped_batch and self._num_empty_steps <= MAX_EMPTY_STEPS:
                return None
            raise ValueError(text) from None
        self._has_used_loss = True
        if not self.warning:
            self.warning = step.warning
        return step

    def _wrong_result_error(self, result: Any) -> str:
        who = "The step" if self._extract is None else "extract"
        return (
            f"{who} returned {returned.describe(result)}. Return (preds, target) for every batch, or a dict with the "
            f"predictions under one of the keys {list(returned.PREDICTION_KEYS)} and the true classes under one of "
            f"{list(returned.TARGET_KEYS)}."
        )


def is_empty(outputs: Any) -> bool:
    """Lightning turns a training step's None into an empty dict."""
    return outputs is None or (type(outputs) is dict and not outputs)


def _describe_source(step: StepPredictions) -> str | None:
    extras = step.extras
    sentences = [step.description] if step.description else []
    if extras:
        sentences.append(f"The metrics use the returned {listed(extras)}. If a key means something else, rename it.")
    return " ".join(sentences) if sentences else None
