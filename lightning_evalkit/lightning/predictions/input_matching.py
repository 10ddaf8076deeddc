"""Pairs what `inputs` names with the samples of a step, and notices where they may not belong together."""

from typing import Any

import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.batches.contents import as_tensor, named_tensors
from lightning_evalkit.inputs.sample_inputs import SampleInputs, as_sequence
from lightning_evalkit.lightning.predictions.same_tensors import shares_memory
from lightning_evalkit.lightning.predictions.step_predictions import FoundInputs, StepPredictions
from lightning_evalkit.messages import counted

_LABELS_COMPARED = 256
_FIX = (
    'Let the step return them in a dict, one for each prediction and in that order, as in {"logits": logits, '
    '"target": y, "image": x}, and name that key: inputs="image".'
)
_REORDERED = f"The step's predictions are in another order than the inputs in its batch. {_FIX}"
_UNCLEAR_AXIS = (
    "A batch of inputs is as long as it is wide, so it is unclear which axis has the samples. Use another batch "
    f"size, or say it yourself. {_FIX}"
)


class InputMatcher:
    """Serves one pass over one loader. One batch that does not match puts all the others in doubt too."""

    def __init__(self, has_decode: bool) -> None:
        self._has_decode = has_decode
        self._problem: str | None = None
        self._has_had_a_batch = False
        # Token ids can come with time first. None until a batch that is not square has shown their axis of samples.
        self._sample_axis: int | None = None
        self._has_assumed_first_axis = False
        # By the path of a tensor in the batch: whether it has held the step's labels in every batch so far, in the
        # same order and in any order.
        self._holds_labels: dict[str, Tensor] | None = None

    def match(self, step: StepPredictions, batch: Any, num_samples: int | None, may_raise: bool) -> SampleInputs:
        """An input for each sample of `step`. `num_samples` is the batch's size according to its sampler.

        With `may_raise`, a first batch whose inputs are missing or cannot be shown is a wrong set-up.
        """
        found = step.inputs
        assert found is not None
        num_predictions = len(step.preds)
        is_first_batch = not self._has_had_a_batch
        self._has_had_a_batch = True
        try:
            if found.error is not None:
                raise ValueError(found.error)
            values = self._samples_first(as_sequence(found.values), found, step, num_samples)
            if self._problem is None and len(values) != num_predictions:
                self._problem = _other_number(len(values), num_predictions)
            if self._problem is not None:
                return SampleInputs.unusable(self._problem, num_predictions)
            if not found.are_returned:
                self._compare_labels(step, batch)
            return SampleInputs.read(values, num_predictions, self._has_decode)
        except Exception as error:
            if is_first_batch and may_raise:
                raise
            return SampleInputs.unusable(str(error), num_predictions)

    def problem(self) -> str | None:
        """At the end of the pass: why its inputs may belong to other samples. This waits for the device."""
        if self._problem is not None:
            return self._problem
        if self._has_assumed_first_axis and self._sample_axis != 0:
            return _UNCLEAR_AXIS
        flags = [pair.tolist() for pair in (self._holds_labels or {}).values()]
        is_reordered = any(in_any_order for _, in_any_order in flags) and not any(same for same, _ in flags)
        return _REORDERED if is_reordered else None

    def _samples_first(self, values: Any, found: FoundInputs, step: StepPredictions, num_samples: int | None) -> Any:
        num_predictions = len(step.preds)
        if found.are_returned:
            is_squeezed = isinstance(values, Tensor) and num_predictions == 1 and len(values) != 1
            return values[None] if is_squeezed else values
        shape = _shape_of_token_ids(values)
        if shape is None:
            return values
        # Rows of labels that are no samples: the step keeps time first.
        if step.target.ndim > 1 and num_predictions != num_samples == shape[1] == step.target.shape[1]:
            self._problem = _other_number(shape[1], num_predictions)
        if self._sample_axis is None and shape[0] == shape[1]:
            self._has_assumed_first_axis |= num_predictions > 1
        elif self._sample_axis is None and num_predictions in shape:
            self._sample_axis = shape.index(num_predictions)
        if self._sample_axis != 1:
            return values
        # torch's own collate_fn turns lists of ids into a tensor for each position.
        return values.T if isinstance(values, Tensor) else torch.stack(list(values), 1)

    def _compare_labels(self, step: StepPredictions, batch: Any) -> None:
        """It does not wait for the device. Every batch is compared, as a sorted dataset begins with equal labels."""
        target = step.target
        labels = {
            path: tensor
            for path, tensor in named_tensors(batch)
            if tensor.numel() == target.numel() and tensor.shape[:1] == target.shape[:1]
        }
        if len(target) < 2 or any(shares_memory(tensor, step.uncopied_target) for tensor in labels.values()):
            return
        own = _checksums(target)
        flags = {}
        for path, tensor in labels.items():
            other = _checksums(tensor).to(own.device, non_blocking=not own.is_cpu)
            flags[path] = torch.stack([(own == other).all(), (own.sort().values == other.sort().values).all()])
        if flags and self._holds_labels is not None:
            flags = {path: flags[path] & earlier for path, earlier in self._holds_labels.items() if path in flags}
        if labels:
            self._holds_labels = flags


def _other_number(num_inputs: int, num_predictions: int) -> str:
    counts = f"{counted(num_inputs, 'input')} and predictions for {counted(num_predictions, 'sample')}"
    return f"A step has {counts}, so they cannot be paired. {_FIX}"


def _shape_of_token_ids(values: Any) -> tuple[int, int] | None:
    """For a matrix of integers, or a list of vectors of integers that have one length."""
    if isinstance(values, Tensor):
        return (len(values), values.shape[1]) if values.ndim == 2 and not arrays.is_float(values) else None
    if not isinstance(values, list | tuple) or not all(isinstance(item, Tensor) for item in values):
        return None
    lengths = {len(item) if item.ndim == 1 else None for item in values}
    if len(lengths) != 1 or None in lengths or arrays.is_float(values[0]):
        return None
    return len(values), len(values[0])


def _checksums(labels: Tensor) -> Tensor:
    """A number for each sample."""
    rows = as_tensor(labels).reshape(len(labels), -1)
    some = rows[:, :: rows.shape[1] // _LABELS_COMPARED + 1].float().nan_to_num()
    return (some * torch.arange(1, some.shape[1] + 1, device=some.device)).sum(1)
