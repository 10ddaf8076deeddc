"""Warns where batches have as many samples as tokens, and the first axis may be time.

The values are the same either way. But intervals resample the first axis, and ids, groups and weights belong to it.
"""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import default_collate

from lightning_evalkit.batches.contents import is_readable, tensors_in
from lightning_evalkit.batches.masks import is_surely_padding, looks_like_padding
from lightning_evalkit.internals.trainer import combined_loader
from lightning_evalkit.lightning.predictions.same_tensors import is_reading_step, is_transposed_from
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

_WARNING = (
    "Every batch has as many samples as tokens, and the first axis of the step's labels may be time. It is taken for "
    "the samples. If it is time, the intervals and what is given for each sample, such as groups, are wrong. To be "
    "sure, use another batch size, and let the step return its predictions and target with the samples first."
)


class SquareBatchCheck:
    """Serves one loader. `given` are the options that the user set."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.is_on = True
        # False once it is known that the loader's batches have their samples first.
        self.batch_may_be_time_first = True
        self._num_steps = 0
        self._is_in_doubt = False
        self._step_transposes = False

    def update(self, step: StepPredictions, batch: Any) -> None:
        """For a step that keeps both axes. One batch that is not square ends the check."""
        target = step.target
        if not self._holds_square_tokens(step) or not is_readable(target):
            self.is_on = self._is_in_doubt = False
            return
        self._num_steps += 1
        if is_reading_step(self._num_steps):
            labels = target.reshape(target.shape[:2])
            self._step_transposes |= is_transposed_from(labels, tensors_in(batch))
            is_real = labels != labels.min()
            self.is_on = not is_surely_padding(is_real) or looks_like_padding(is_real.T)
        self._is_in_doubt = self.is_on and (self.batch_may_be_time_first or self._step_transposes)

    def warning(self, axis_of_flattened_is_guessed: bool) -> str | None:
        """At the end of a pass."""
        is_in_doubt = self._is_in_doubt or (axis_of_flattened_is_guessed and self.batch_may_be_time_first)
        return _WARNING if is_in_doubt else None

    def _holds_square_tokens(self, step: StepPredictions) -> bool:
        shape = step.target.shape
        if len(shape) < 2 or not 1 < shape[0] == shape[1] or shape[2:].numel() > 1:
            return False
        options = {**step.inferred_options, **self._given}
        return step.preds.ndim > 2 or "num_classes" in options or options.get("task") in ("binary", "multiclass")


def may_get_time_first_batches(module: Any) -> bool:
    """torch's own collate_fn stacks the samples on the first axis. Another one, or a hook, may do anything."""
    trainer = module.trainer
    loaders = combined_loader(trainer).flattened
    if any(getattr(loader, "collate_fn", None) is not default_collate for loader in loaders):
        return True
    owners = [owner for owner in (module, trainer.datamodule) if owner is not None]
    hooks = [getattr(owner, f"on_{time}_batch_transfer") for owner in owners for time in ("before", "after")]
    return any(not getattr(hook, "__qualname__", "").startswith("DataHooks.") for hook in hooks)
