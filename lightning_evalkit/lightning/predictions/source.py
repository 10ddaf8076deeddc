"""Reads a loader's steps: gets their predictions from `SourceChooser`, checks them, and adds what belongs to them."""

from typing import Any

from torch import Tensor, nn

from lightning_evalkit.arrays import with_fallback
from lightning_evalkit.internals.losses import close_all_recordings
from lightning_evalkit.internals.tensors import on_host
from lightning_evalkit.lightning.callback_options import CallbackOptions
from lightning_evalkit.lightning.predictions import extras, named_values, returned
from lightning_evalkit.lightning.predictions.axes.restore_batch_dim import BatchDimRestorer
from lightning_evalkit.lightning.predictions.axes.square_batches import SquareBatchCheck, may_get_time_first_batches
from lightning_evalkit.lightning.predictions.axes.task_choice import TaskEvidence
from lightning_evalkit.lightning.predictions.beside_loss.returned_and_loss import LossComparison
from lightning_evalkit.lightning.predictions.beside_loss.scores_behind_labels import ScoresBehindLabels
from lightning_evalkit.lightning.predictions.data_flow.applied_masks import (
    AppliedMaskCheck,
    shows_a_loss,
    shows_all_uses,
)
from lightning_evalkit.lightning.predictions.data_flow.step_flow import end_all_following
from lightning_evalkit.lightning.predictions.data_flow.step_follower import StepFollower
from lightning_evalkit.lightning.predictions.lookups import Places, look_up
from lightning_evalkit.lightning.predictions.same_tensors import is_reading_step
from lightning_evalkit.lightning.predictions.source_chooser import FROM_A_LOSS, Origin, SourceChooser
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions
from lightning_evalkit.lightning.predictions.unused_masks import UnusedMaskCheck
from lightning_evalkit.messages import listed


class PredictionSource:
    """Gets the predictions of one loader's steps, and remembers from pass to pass where they are."""

    def __init__(self, options: CallbackOptions, stage: str) -> None:
        self._extract = options.extract
        self._lookups = options.lookups.for_stage(stage)
        self._chooser = SourceChooser(options, self._lookups)
        self._watcher = self._chooser.watcher
        self._names_nothing = self._extract is None and self._lookups.preds is None and not self._lookups.paths
        given = options.given()
        self._comparison = LossComparison(given, self._lookups.looks_for_mask)
        self._follower = StepFollower(needs_last_layers=not given.keys() & {"task", "num_labels"})
        self._batch_dim = BatchDimRestorer(given, self._follower.last_layers)
        self._batch_dim_of_scores = BatchDimRestorer(given, self._follower.last_layers)
        self._square_batches = SquareBatchCheck(given)
        # Whether it matters which axis has the samples.
        of_stage = options.for_stage(stage, {})
        self._uses_samples = bool(of_stage.intervals or of_stage.save_predictions)
        self._unused_masks = UnusedMaskCheck(given, stage)
        self._applied_masks = AppliedMaskCheck(given)
        if not self._lookups.looks_for_mask:
            self._stop_looking_for_masks()
        self._values_before_step: dict[str, Any] = {}
        self._has_checked_returned_mask = False
        # Whether a fit has checked this loader's set-up, in its sanity check or at the first step.
        self.setup_is_checked = False
        # The groups that a fit has seen, in that check or in any rank's earlier passes. Later batches may lack them.
        self.group_names: tuple[str, ...] = ()
        # For the user: how the predictions were found, and likely mistakes in the step, each by its first words.
        self.description: str | None = None
        self.warnings: dict[str, str] = {}

    @property
    def no_predictions_error(self) -> str | None:
        """Set while all steps so far have given nothing."""
        return self._chooser.no_predictions_error

    @property
    def shows_logits(self) -> bool:
        """Whether the loss has shown that the returned scores are logits."""
        return self._comparison.shows_logits

    @property
    def warning_at_end(self) -> str | None:
        """For the end of a pass, because a later batch may show what an earlier one left open."""
        warning = self._batch_dim.warning
        if warning is None and self._uses_samples:
            warning = self._square_batches.warning(self._batch_dim.has_guessed_the_axis)
        applied, guessed = self._applied_masks.warning(), self._unused_masks.warning()
        return " ".join(filter(None, [applied or guessed, warning])) or None

    @property
    def task_evidence(self) -> TaskEvidence:
        """Whether a vector of scores holds tokens or labels."""
        return self._batch_dim.task_evidence

    def declare_multilabel(self) -> None:
        """From now on, the cells of a matrix are labels, as if the user had set the task."""
        self._batch_dim.task_evidence.is_declared = self._batch_dim_of_scores.task_evidence.is_declared = True

    def begin_pass(self, stream_batch_size: int | None = None) -> None:
        """`stream_batch_size` is that of a loader over an `IterableDataset`."""
        self._batch_dim.begin_pass(stream_batch_size)
        self._batch_dim_of_scores.begin_pass(stream_batch_size)
        self._comparison.begin_pass()
        self._watcher.begin_pass()
        self._follower.begin_pass()
        self._unused_masks.begin_pass()
        self._applied_masks.begin_pass()

    def before_step(self, module: nn.Module, batch: Any) -> None:
        """Start to watch the step for what may hold its predictions."""
        if not self._chooser.num_steps:
            self._square_batches.batch_may_be_time_first = may_get_time_first_batches(module)
        self._values_before_step = self._lookups.in_batch(batch)
        self._watcher.start(module, self._chooser.what_to_watch(self._comparison.needs_losses))
        self._follower.start(module, batch, self._applied_masks.wants_next_step)

    def stop_watching(self) -> None:
        self._follower.stop()
        self._watcher.stop()

    def read(
        self, outputs: Any, batch: Any, num_samples: int | None
    ) -> tuple[StepPredictions | None, ScoresBehindLabels | None]:
        """The step's predictions, or None if it skipped its batch. If they are labels, also the scores behind them."""
        end_all_following()
        close_all_recordings()
        self._chooser.num_steps += 1
        if type(outputs) is tuple and self._needs_only_the_pair and self._follower.flow is None:
            # The common case, which must cost microseconds: nothing was watched, and a plain tuple has no extras.
            step = returned.find_predictions(outputs, batch, num_samples, expected=True)
            if step is not None:
                step, _ = self._comparison.read(step, [], batch, is_chosen=False)
                self._add_warning(step.warning)
                self._keep_for_the_end(step, outputs, batch, {})
                return self._batch_dim.restore(step, batch, num_samples), None
        try:
            return with_fallback(
                lambda: self._read(outputs, batch, num_samples), lambda: self._read_on_host(outputs, batch, num_samples)
            )
        finally:
            self._watcher.forget()
            self._follower.forget()
            self._values_before_step = {}

    @property
    def _needs_only_the_pair(self) -> bool:
        is_returned = self._chooser.origin is Origin.RETURNED
        return is_returned and self._names_nothing and not self._comparison.needs_losses

    def _read(
        self, outputs: Any, batch: Any, num_samples: int | None
    ) -> tuple[StepPredictions | None, ScoresBehindLabels | None]:
        result = outputs if self._extract is None else self._extract(outputs, batch)
        places = Places([result, outputs], self._values_before_step, batch)
        chooser = self._chooser
        is_first_step = chooser.origin is None
        step, origin = chooser.find(outputs, result, places, num_samples)
        if step is None:
            return None, None
        self._add_warning(chooser.warning)

        scores = None
        # A step whose loss has been used before may return predictions for a few batches only.
        is_from_a_loss = origin in FROM_A_LOSS or chooser.origin in FROM_A_LOSS
        if not is_from_a_loss and self._extract is None:
            losses = chooser.calls_beside(origin, batch) if self._comparison.needs_losses else []
            is_chosen = origin is Origin.METRIC or chooser.preds_path is not None
            step, scores = self._comparison.read(step, losses, batch, is_chosen)
        if is_first_step:
            chooser.stay_with(origin)
        self._follower.note_predictions(step)
        if is_first_step:
            flow = self._follower.flow
            self._unused_masks.loss_is_hidden = flow is None or flow.hides_preds(step)
        if self._unused_masks.is_on and self._shows_its_masks(step, origin):
            self._unused_masks.switch_off()

        has_extras = not self._names_nothing or not (outputs is None or isinstance(outputs, Tensor))
        user_extras = extras.find(self._lookups, places, needs_all_groups=not self.group_names) if has_extras else {}
        if not self._has_checked_returned_mask:
            self._check_returned_mask(step, places)
        self._add_warning(step.warning)
        self._keep_for_the_end(step, result, batch, user_extras)
        step = extras.restore_with(self._batch_dim, step, user_extras, batch, num_samples)
        if scores is not None:
            restored = extras.restore_with(self._batch_dim_of_scores, scores.step, user_extras, batch, num_samples)
            scores = scores._replace(step=restored)
        if self._values_before_step and is_reading_step(chooser.num_steps):
            self._check_order(step, result, batch)
        if is_first_step:
            self.description = _describe_source(step, scores, extras.returned_names(self._lookups, places))
        return step, scores

    def _read_on_host(
        self, outputs: Any, batch: Any, num_samples: int | None
    ) -> tuple[StepPredictions | None, ScoresBehindLabels | None]:
        self._watcher.move_to_host()
        self._values_before_step = on_host(self._values_before_step)
        return self._read(on_host(outputs), on_host(batch), num_samples)

    def _shows_its_masks(self, step: StepPredictions, origin: Origin) -> bool:
        """Whether the step's loss was seen to have a mask, or to have none. Nothing has to be guessed then."""
        flow = self._follower.flow
        if "mask" in step.extras:
            return True
        if flow is None or not shows_all_uses(step, flow):
            return False
        is_beside_torch_loss = self._watcher.torch_losses.count() and self._comparison.has_seen_the_mask
        return origin is Origin.TORCH_LOSS or bool(is_beside_torch_loss) or shows_a_loss(step, flow)

    def _stop_looking_for_masks(self) -> None:
        self._unused_masks.switch_off()
        self._applied_masks.switch_off()

    def _keep_for_the_end(self, step: StepPredictions, result: Any, batch: Any, user_extras: dict[str, Any]) -> None:
        """Show the step to the checks that warn at the end of the pass."""
        if self._applied_masks.is_on:
            self._applied_masks.update(step, self._follower.flow, batch, user_extras.get("weights"))
        if self._unused_masks.is_on:
            self._unused_masks.update(step, result, batch, user_extras.get("weights"))
        self._uses_samples |= bool(user_extras)
        if self._uses_samples and self._square_batches.is_on:
            self._square_batches.update(step, batch)

    def _check_returned_mask(self, step: StepPredictions, places: Places) -> None:
        mask = extras.returned_mask(self._lookups, places)
        # Whether the loss uses it shows only in a batch in which it masks something.
        if isinstance(mask, Tensor) and self._watcher.torch_losses.may_be_masked() and mask.all():
            return
        self._has_checked_returned_mask = True
        if mask is not None:
            self._add_warning(extras.unused_mask_warning(mask, step))

    def _check_order(self, step: StepPredictions, result: Any, batch: Any) -> None:
        paths = self._values_before_step.keys() & set(self._lookups.paths_of_extras) - {self._lookups.target}
        takes_from_batch = any(look_up(result, path) is None for path in paths)
        if takes_from_batch and named_values.is_reordered(step.target, batch):
            self._add_warning(named_values.REORDERED)

    def _add_warning(self, text: str | None) -> None:
        if text:
            self.warnings.setdefault(text[:40], text)
            if "mask=False" in text:  # One warning about masks is enough.
                self._stop_looking_for_masks()


def _describe_source(
    step: StepPredictions, scores: ScoresBehindLabels | None, returned_extras: list[str]
) -> str | None:
    sentences = [step.description] if step.description else []
    if scores is not None:
        sentences.append(
            "The predictions are labels, so the scores behind them are taken from the step's loss or metrics."
        )
    if returned_extras:
        names = listed(returned_extras)
        sentences.append(f"The metrics use the returned {names}. If a key means something else, rename it.")
    return " ".join(sentences) if sentences else None
