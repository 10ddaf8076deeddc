"""Gives a batch of one sample back the dimension that `squeeze()` removed."""

from collections.abc import Mapping
from math import prod
from typing import Any

from torch import Tensor

from lightning_evalkit.lightning.predictions.batch_tensors import has_one_sample, same_values, tensors_in
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions


class BatchDimRestorer:
    """Serves one loader, whose first batch shows the shapes that the others should have.

    `given` are the options that the user set.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._task = given.get("task")
        if self._task is None and "num_labels" in given:
            self._task = "multilabel"
        # Of the first batch: the shapes of one sample's predictions and target, and the inferred options.
        self._sample_shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        self._inferred_options: dict[str, Any] = {}

    def restore(self, step: StepPredictions, batch: Any, num_samples: int | None) -> StepPredictions:
        """`step`, with a batch dimension if it has lost it."""
        if self._sample_shapes is None:
            if has_one_sample(batch, num_samples):
                step = self._restore_first_batch(step, batch)
            self._sample_shapes = (step.preds.shape[1:], step.target.shape[1:])
            self._inferred_options = step.inferred_options
            return step
        preds_shape, target_shape = self._sample_shapes
        if step.preds.ndim > len(preds_shape) or not has_one_sample(batch, num_samples):
            return step
        return step._replace(
            preds=_with_batch_dim(step.preds, preds_shape),
            target=_with_batch_dim(step.target, target_shape),
            inferred_options=self._inferred_options,
        )

    def _restore_first_batch(self, step: StepPredictions, batch: Any) -> StepPredictions:
        """With no earlier shapes to go by, the batch has to hold the target with one more dimension."""
        if len(step.preds) == 1 or not _holds_unsqueezed(batch, step.target):
            return step
        if step.preds.ndim == step.target.ndim == 1:
            if not self._is_multilabel(step, batch):
                return step
            step = step._replace(inferred_options={**step.inferred_options, "task": "multilabel"})
            if self._task is None:
                sentence = (
                    f"The first batch has one sample and {len(step.preds)} scores, which are read as a multilabel "
                    'task. If each score is a separate prediction, set task="binary".'
                )
                description = f"{step.description} {sentence}" if step.description else sentence
                step = step._replace(description=description)
        elif step.preds.ndim < 3 or "class_dim" in step.inferred_options:
            return step
        return step._replace(preds=step.preds[None], target=step.target[None])

    def _is_multilabel(self, step: StepPredictions, batch: Any) -> bool:
        """Whether a vector of scores holds the labels of one sample."""
        if self._task is not None:
            return self._task == "multilabel"
        if not step.preds.is_floating_point() or "num_classes" in step.inferred_options:
            return False
        return not _has_tokens(batch, step.target)


def _holds_unsqueezed(batch: Any, target: Tensor) -> bool:
    shape = (1, *target.shape)
    return any(tensor.shape == shape and same_values(tensor, target) for tensor in tensors_in(batch))


def _with_batch_dim(values: Tensor, sample_shape: tuple[int, ...]) -> Tensor:
    if values.ndim == len(sample_shape):
        return values[None]
    if values.ndim < len(sample_shape) and values.numel() == prod(sample_shape):
        return values.reshape(1, *sample_shape)
    return values


def _has_tokens(batch: Any, target: Tensor) -> bool:
    """Whether the batch has an input for each value of `target`. Those are then flattened tokens and not labels."""
    for tensor in tensors_in(batch):
        if tensor.shape[:2] != (1, len(target)) or same_values(tensor, target):
            continue
        # Embeddings are (1, tokens, features), and token ids are (1, tokens).
        ndim_of_tokens = 3 if tensor.is_floating_point() else 2
        if tensor.ndim == ndim_of_tokens:
            return True
    return False
