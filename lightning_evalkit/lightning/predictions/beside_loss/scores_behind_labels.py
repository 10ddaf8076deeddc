"""For a step that returns predicted labels: the scores that they were made from, which its loss got.

The scores give the same counts as the labels, and AUROC and the curves too. But a step may make its labels in another
way, as with a threshold of its own, and any later batch may be the first to show that. So each batch is compared.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_evalkit.inputs.shapes import infer_task
from lightning_evalkit.lightning.predictions.step_predictions import LossInputs, StepPredictions
from lightning_evalkit.options import DATA_OPTIONS, Options


class ScoresBehindLabels(NamedTuple):
    step: StepPredictions
    # Whether the scores predict the step's labels. It stays on the device until the pass ends.
    match: Tensor


def scores_behind(labels: StepPredictions, loss: LossInputs, given: Mapping[str, Any]) -> ScoresBehindLabels | None:
    """The loss's scores in the shape of the labels. None if the shapes do not fit. `given` are the user's options."""
    predicted = labels.preds.to(loss.step.preds.device)
    scores = loss.step.preds
    if not predicted.numel() == labels.target.numel() == loss.step.target.numel() > 0:
        return None
    task = _task_of_labels(labels, given)
    score_type = loss.step.inferred_options.get("scores")
    options = {name: value for name, value in labels.inferred_options.items() if name == "ignore_index"}
    if score_type is not None:
        options["scores"] = score_type

    if loss.class_axis is None:
        if task == "multiclass":
            return None
        scores = scores.reshape(predicted.shape)
        if score_type is None:  # The values of the whole pass will decide.
            as_logits = ((scores >= 0) == predicted).all()
            are_probabilities = ((scores >= 0) & (scores <= 1)).all()
            scores, as_probabilities = _split_at_the_boundary(scores, predicted, "probabilities")
            match = as_logits | (are_probabilities & as_probabilities)
        else:
            scores, match = _split_at_the_boundary(scores, predicted, score_type)
        options = loss.step.inferred_options | options if task is None else labels.inferred_options | options
    else:
        scores = scores.movedim(loss.class_axis, -1).reshape(*labels.target.shape, -1)
        match = (scores.argmax(-1).flatten() == predicted.flatten()).all()
        if scores.ndim > 2:
            options["class_dim"] = -1
        # Two labels are a binary task, and with the scores the values stay those of the positive class.
        is_binary = task == "binary" and scores.shape[-1] == 2
        if is_binary and score_type == "logits":
            wide = scores if scores.dtype == torch.float64 else scores.float()
            margin = (wide[..., 1] - wide[..., 0]).reshape(predicted.shape)
            scores, _ = _split_at_the_boundary(margin, predicted, "logits")
            options.pop("class_dim", None)
        elif is_binary:
            match &= (scores[..., 1] != scores[..., 0]).all()
        if is_binary:
            options["task"] = "binary"
    return ScoresBehindLabels(labels._replace(preds=scores, inferred_options=options), match)


def _task_of_labels(labels: StepPredictions, given: Mapping[str, Any]) -> str | None:
    """The task that the labels alone would be evaluated as."""
    values = {name: value for name, value in {**labels.inferred_options, **given}.items() if name in DATA_OPTIONS}
    are_labels = not labels.preds.is_floating_point()
    try:
        options = Options.create(**values)
        return infer_task(tuple(labels.preds.shape), tuple(labels.target.shape), are_labels, options, None).task.name
    except ValueError:
        return None


def _split_at_the_boundary(scores: Tensor, predicted: Tensor, score_type: str) -> tuple[Tensor, Tensor]:
    """The scores, and whether they predict the labels.

    A score on the boundary is positive for us, and negative for `> 0` and `argmax`. It follows the step's label.
    """
    # A sigmoid in the scores' precision rounds logits this close to zero to one half.
    rounding = 4 * torch.finfo(scores.dtype).eps if score_type == "logits" else 0
    scores = scores if scores.dtype == torch.float64 else scores.float()
    limits = torch.finfo(scores.dtype)
    boundary = 0 if score_type == "logits" else 0.5
    just_below = -limits.tiny if score_type == "logits" else 0.5 - limits.eps / 4
    is_near = (scores - boundary).abs() <= rounding
    agrees = ((scores > boundary) == predicted) | is_near | scores.isnan()
    return scores.masked_fill((scores == boundary) & (predicted == 0), just_below), agrees.all()
