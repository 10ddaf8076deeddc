"""For a step that has both predictions and a loss: takes what the loss settles, and checks the rest against it."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_evalkit.inputs.thresholds import DEFAULT_THRESHOLD
from lightning_evalkit.lightning.predictions.beside_loss import loss_match
from lightning_evalkit.lightning.predictions.beside_loss.crosscheck import Crosscheck
from lightning_evalkit.lightning.predictions.beside_loss.loss_match import LossMatch, Relation
from lightning_evalkit.lightning.predictions.beside_loss.returned_masks import ReturnedMasks
from lightning_evalkit.lightning.predictions.beside_loss.scores_behind_labels import ScoresBehindLabels, scores_behind
from lightning_evalkit.lightning.predictions.lookups import as_option
from lightning_evalkit.lightning.predictions.losses.loss_input_check import looks_like_sigmoid_output
from lightning_evalkit.lightning.predictions.same_tensors import are_whole_numbers, value_sample
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, StepPredictions

_MAX_SCORES_KEPT = 4096
_PROBABILITIES_AS_LOGITS = (
    'The step returns probabilities under the key "logits", as its loss shows. Because of the key, they are '
    'read as logits. Rename the key to "probs", or pass scores="probabilities".'
)
_LABELS_AS_FLOATS = (
    "The step returns predicted labels as floats, which would be read as scores. So the metrics use the loss's "
    "scores, which give the same labels."
)


class LossComparison:
    """Serves one loader. `given` are the options that the user set.

    `looks_for_mask` is False if the user has said which rows count. The two sides may then differ.
    """

    def __init__(self, given: Mapping[str, Any], looks_for_mask: bool) -> None:
        self._masks = ReturnedMasks() if looks_for_mask else None
        self._given = given
        self._match: LossMatch | None = None
        self._crosscheck = Crosscheck(given)
        if not looks_for_mask:
            self._crosscheck.settle()
        self._takes_scores = False
        self._scores_seen = torch.empty(0, device="cpu")
        # Whether the loss has shown that the scores are logits, even if all lie between 0 and 1.
        self.shows_logits = False

    @property
    def needs_losses(self) -> bool:
        """Whether the next step's losses have to be watched."""
        may_be_masked = self._masks is not None and self._masks.needs_losses
        return self._match is None or may_be_masked or self._takes_scores or self._crosscheck.is_due

    @property
    def has_seen_the_mask(self) -> bool:
        """Whether a call with the step's target has shown its mask, or that it has none."""
        return self._masks is not None and self._masks.has_found_the_loss

    def begin_pass(self) -> None:
        self._crosscheck.begin_pass()

    def read(
        self, step: StepPredictions, losses: list[LossInputs], batch: Any, is_chosen: bool
    ) -> tuple[StepPredictions, ScoresBehindLabels | None]:
        """`step` with what its loss settles, and the loss's scores if the step has only their labels.

        `is_chosen`: whether the user named the predictions or gave them to a metric. They may then differ from the
        loss's on purpose, and only another target is a likely mistake.
        """
        if self._match is None and (step.preds.is_meta or not step.preds.numel() or not step.target.numel()):
            return step, None
        all_losses = losses
        losses = [loss for loss in losses if loss.step.target.numel()]
        is_first_step = self._match is None
        if self._match is None:
            self._match = LossMatch(step, losses, batch, self._given)
        loss = self._match.matching_loss(step, losses)
        step = self._match.apply(step)
        if self._masks is not None:
            step = self._masks.apply(step, all_losses, batch)
        if is_first_step:
            self._takes_scores = self._are_labels_of(loss, step)
            if not losses:
                self._crosscheck.settle()
        scores = None
        if self._takes_scores and loss is not None:
            scores = scores_behind(step, loss, self._given)
        if self._crosscheck.is_due and losses and step.preds.numel():
            step = step._replace(warning=step.warning or self._check(step, loss, losses, is_chosen))
        return step, scores

    def _are_labels_of(self, loss: LossInputs | None, step: StepPredictions) -> bool:
        assert self._match is not None
        if loss is None or self._match.relation is not Relation.SAME:
            return False
        # The user's threshold would make other labels of the scores.
        if "scores" in self._given or self._given.get("threshold", DEFAULT_THRESHOLD) != DEFAULT_THRESHOLD:
            return False
        if not are_whole_numbers(step.preds) or loss_match.is_source_of(loss, step.preds):
            return False
        scores = scores_behind(step, loss, self._given)
        return scores is not None and bool(scores.match)

    def _is_activation_output(self, loss: LossInputs) -> bool:
        """Whether a softmax or sigmoid went to a loss that takes logits. The values then decide, as usual."""
        scores = loss.step.preds
        self._scores_seen = torch.cat([self._scores_seen[:_MAX_SCORES_KEPT], value_sample(scores)])
        is_activation = looks_like_sigmoid_output(self._scores_seen)
        if loss.class_axis is not None and is_activation is not True and self._scores_seen.min() >= 0:
            row_sums = value_sample(scores.sum(loss.class_axis))
            is_activation = bool(((row_sums - 1).abs() < 0.01).all()) or is_activation
        self.shows_logits = not is_activation
        if is_activation is False:
            self._crosscheck.settle()
        return bool(is_activation)

    def _check(
        self, step: StepPredictions, loss: LossInputs | None, losses: list[LossInputs], is_chosen: bool
    ) -> str | None:
        """A warning, if the two sides disagree. Where they are the same tensors, nothing has to be scored."""
        score_type = self._given.get("scores", step.inferred_options.get("scores"))
        type_in_loss = None if loss is None else loss.step.inferred_options.get("scores")
        has_scores = loss is not None and loss_match.has_scores_of(loss, step.preds)
        if loss is not None and has_scores and type_in_loss != "probabilities":
            if score_type is not None or type_in_loss is None:
                self._crosscheck.settle()
                return None
            if not self._is_activation_output(loss):
                return None
        elif loss is not None and loss_match.has_probabilities_of(loss, step.preds):
            self._crosscheck.settle()
            return _PROBABILITIES_AS_LOGITS if score_type == "logits" and "scores" not in self._given else None
        has_same_labels = self._takes_scores and not step.preds.is_floating_point()
        if loss is not None and (has_same_labels or (is_chosen and not has_scores)):
            self._crosscheck.settle()
            return None

        difference = self._crosscheck.compare(step, losses, same_target=loss is not None)
        if difference is None:
            return None
        if self._takes_scores:
            return f"{difference} {_LABELS_AS_FLOATS}"
        advice = 'The metrics use what is returned. To use what the loss gets, add preds="loss" to EvalCallback.'
        if loss is not None and step.preds_path is not None:
            advice += f" If they differ on purpose, add {as_option('preds', step.preds_path)}."
        return f"{difference} {advice}"
