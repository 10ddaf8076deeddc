"""Gives a step's predictions back the axes that it squeezed away or flattened."""

from collections.abc import Mapping
from math import prod
from typing import Any

from torch import Tensor

from lightning_evalkit.batches.contents import has_one_sample, tensors_in
from lightning_evalkit.batches.masks import without_ones
from lightning_evalkit.lightning.predictions.axes.last_layers import LastLayers
from lightning_evalkit.lightning.predictions.axes.task_choice import TaskEvidence
from lightning_evalkit.lightning.predictions.axes.unflatten import Unflattener
from lightning_evalkit.lightning.predictions.same_tensors import same_values
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions


class BatchDimRestorer:
    """Serves one loader, whose first batch shows the shapes that the others should have.

    `given` are the options that the user set.
    """

    def __init__(self, given: Mapping[str, Any], last_layers: LastLayers | None = None) -> None:
        self._may_be_one_channel = given.get("task") != "multilabel" and not given.keys() & {"num_labels", "class_dim"}
        self._unflattener = Unflattener(given, last_layers or LastLayers())
        # Of the first batch: the shapes of one sample's predictions and target, and the inferred options.
        self._sample_shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        self._inferred_options: dict[str, Any] = {}
        # Set if the step squeezes images of one channel: their number of axes.
        self._image_ndim: int | None = None

    @property
    def warning(self) -> str | None:
        """What is in doubt after the batches so far. A later batch may clear it."""
        return self._unflattener.warning

    @property
    def task_evidence(self) -> TaskEvidence:
        """Whether a vector of scores holds tokens or labels."""
        return self._unflattener.task_evidence

    @property
    def has_guessed_the_axis(self) -> bool:
        """Whether flattened tokens came from square labels only, whose first axis was taken for the samples."""
        return self._unflattener.has_guessed_the_axis

    def begin_pass(self, stream_batch_size: int | None) -> None:
        self._unflattener.begin_pass(stream_batch_size)

    def restore(self, step: StepPredictions, batch: Any, num_samples: int | None) -> StepPredictions:
        """`step` with the samples on its first axis, where the batch shows them.

        `num_samples` is the batch's size according to its sampler, or None.
        """
        if self._sample_shapes is None:
            step = self._restore_first_batch(step, batch, num_samples)
            self._sample_shapes = (step.preds.shape[1:], step.target.shape[1:])
            self._inferred_options = step.inferred_options
        elif self._image_ndim is not None:
            step = _as_one_channel(step, self._image_ndim)
        elif step.preds.ndim <= len(self._sample_shapes[0]) and has_one_sample(batch, num_samples):
            step = step._replace(
                preds=_with_batch_dim(step.preds, self._sample_shapes[0]),
                target=_with_batch_dim(step.target, self._sample_shapes[1]),
                inferred_options=self._inferred_options,
            )
        return self._unflattener.unflatten(step, batch, num_samples)

    def _restore_first_batch(self, step: StepPredictions, batch: Any, num_samples: int | None) -> StepPredictions:
        """With no earlier shapes to go by, the batch has to hold the target with more axes of size 1."""
        target = step.target
        tensors = tensors_in(batch)
        larger = [tensor for tensor in tensors if tensor.ndim > target.ndim > 0]
        same_size = [tensor for tensor in larger if without_ones(tensor.shape) == without_ones(target.shape)]
        labels = next((tensor for tensor in same_size if same_values(tensor, target)), None)
        if labels is None:
            return step
        if self._may_be_one_channel and step.preds.shape == target.shape == without_ones(target.shape):
            self._image_ndim = _image_ndim(labels, tensors)
        if self._image_ndim is not None:
            return _as_one_channel(step, self._image_ndim)
        lacks_batch_dim = len(labels) == 1 and len(step.preds) > 1 and has_one_sample(batch, num_samples)
        if lacks_batch_dim and step.preds.ndim >= 3 and "class_dim" not in step.inferred_options:
            return step._replace(preds=step.preds[None], target=target[None])
        return step


def _image_ndim(labels: Tensor, tensors: list[Tensor]) -> int | None:
    """2 for masks `(N, 1, H, W)`, 3 for volumes, and None for other labels. `(1, H, W)` needs its image beside it."""
    if labels.ndim >= 4 and labels.shape[1] == 1 and 1 not in labels.shape[2:]:
        return labels.ndim - 2
    has_image = any(tensor.ndim == 4 and tensor.shape[2:] == labels.shape[1:] for tensor in tensors)
    return 2 if labels.ndim == 3 and len(labels) == 1 and has_image else None


def _as_one_channel(step: StepPredictions, image_ndim: int) -> StepPredictions:
    """Without their channel, the rows of an image look like samples with many labels."""
    shape = (-1, 1, *step.preds.shape[-image_ndim:])
    inferred = {name: value for name, value in step.inferred_options.items() if name not in ("task", "class_dim")}
    extras = dict(step.extras)
    for name in ("mask", "weights"):
        if getattr(extras.get(name), "shape", None) == step.target.shape:
            extras[name] = extras[name].reshape(shape)
    return step._replace(
        preds=step.preds.reshape(shape), target=step.target.reshape(shape), inferred_options=inferred, extras=extras
    )


def _with_batch_dim(values: Tensor, sample_shape: tuple[int, ...]) -> Tensor:
    if values.ndim == len(sample_shape):
        return values[None]
    if values.ndim < len(sample_shape) and values.numel() == prod(sample_shape):
        return values.reshape(1, *sample_shape)
    return values
