"""Finds the predictions in what a step or `extract` returned."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit.lightning.predictions.batch_tensors import (
    count_copies,
    has_one_sample,
    same_values,
    shares_memory,
    tensors_in,
)
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

# Each key with the `scores` option that it implies. The first that a dict has is used. "preds" is last, because it
# often holds the argmax of the scores, which gives no AUROC.
PREDICTION_KEYS = {"logits": "logits", "probs": "probabilities", "scores": None, "preds": None}
TARGET_KEYS = ("target", "targets", "labels", "y")
EXTRA_KEYS = ("weights", "ids", "groups")


def find_predictions(outputs: Any, batch: Any, num_samples: int | None, expected: bool) -> StepPredictions | None:
    """None if `outputs` holds no predictions. `expected` says that this step is known to return them.

    Otherwise a pair of single numbers is taken for a loss and an accuracy, unless the batch has one sample.
    """
    if expected and type(outputs) is tuple and len(outputs) == 2:  # The common case, kept quick.
        preds, target = outputs
        if type(preds) is type(target) is Tensor and preds.ndim and target.ndim:
            return StepPredictions(preds, target, {})
    step = _from_keys(outputs)
    has_keys = step is not None
    if step is None:
        step = _from_pair(outputs)
    if step is None:
        return None
    preds = step.preds
    target = step.target
    # A mask can leave one row or none, and an accuracy is never an integer.
    is_not_a_loss = expected or preds.numel() != 1 or has_keys or not target.is_floating_point()
    if preds.ndim and target.ndim and is_not_a_loss:
        return step
    if not expected and not _is_single_prediction(preds, target, has_keys, batch, num_samples):
        return None
    # `squeeze()` removes the batch dimension from a batch of one sample.
    if not target.ndim and preds.numel() > 1:
        preds = preds.reshape(1, -1)
    return step._replace(preds=torch.atleast_1d(preds), target=torch.atleast_1d(target))


def _from_keys(outputs: Any) -> StepPredictions | None:
    named = _as_mapping(outputs)
    prediction_keys = [key for key in PREDICTION_KEYS if key in named and _is_array(named[key])]
    target_keys = [key for key in TARGET_KEYS if key in named and _is_array(named[key])]
    if not prediction_keys or not target_keys:
        return None
    key = prediction_keys[0]
    preds = _as_tensor(named[key])
    inferred = {}
    if PREDICTION_KEYS[key] and preds.is_floating_point():
        inferred["scores"] = PREDICTION_KEYS[key]
    description = None
    if len(prediction_keys) > 1:
        all_keys = " and ".join(map(repr, prediction_keys))
        description = f"The step returned {all_keys}. The metrics use {key!r}."
    return StepPredictions(preds, _as_tensor(named[target_keys[0]]), inferred, description)


def _from_pair(outputs: Any) -> StepPredictions | None:
    is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
    if not is_pair or not all(map(_is_array, outputs)):
        return None
    fields = list(_as_mapping(outputs))
    has_known_field = any(name == "loss" or name in PREDICTION_KEYS for name in fields)
    if has_known_field and fields[0] not in PREDICTION_KEYS:
        return None  # A named tuple that holds something else, such as (loss, logits).
    return StepPredictions(_as_tensor(outputs[0]), _as_tensor(outputs[1]), {})


def _is_single_prediction(preds: Tensor, target: Tensor, has_keys: bool, batch: Any, num_samples: int | None) -> bool:
    """Whether these are the prediction and the target of a batch of one sample, and not a loss and an accuracy."""
    if not has_one_sample(batch, num_samples):
        return False
    if preds.is_floating_point() and target.is_floating_point() and target.frac().any():
        return False
    if has_keys or (preds.ndim and target.ndim):
        return True
    if preds.numel() > 1:
        return count_copies(batch, target) > 0
    # One sample's accuracy is 0 or 1, like its label, so equal values prove nothing.
    return any(shares_memory(target, tensor) for tensor in tensors_in(batch))


def check_single_target(outputs: Any) -> None:
    """Raises if two keys could be the target, and their values differ."""
    named = _as_mapping(outputs)
    targets = {key: _as_tensor(named[key]) for key in TARGET_KEYS if _is_array(named.get(key))}
    keys = list(targets)
    for key in keys[1:]:
        if not same_values(targets[keys[0]], targets[key]):
            raise ValueError(
                f"The step returned {keys[0]!r} and {key!r}, which differ, and either could hold the true classes. "
                "Rename the key that does not, or pass `extract` to EvalCallback."
            )


def find_extras(*results: Any) -> dict[str, Any]:
    """The weights, ids and groups that were returned. A later result wins."""
    extras = {}
    for result in results:
        named = _as_mapping(result)
        for key in EXTRA_KEYS:
            if key in named and named[key] is not None:
                extras[key] = _with_batch_dim(named[key])
    return extras


def _with_batch_dim(values: Any) -> Any:
    if type(values) is dict:
        return {name: _with_batch_dim(group) for name, group in values.items()}
    if type(values) is Tensor and not values.ndim:
        return values[None]
    return values


def describe(outputs: Any) -> str:
    """What a step returned, in a few words for an error."""
    if outputs is None:
        return "None"
    if _is_array(outputs):
        return f"a tensor of shape {tuple(outputs.shape)}"
    if isinstance(outputs, Mapping):
        return f"a dict with the keys {list(outputs)}"
    if isinstance(outputs, tuple | list):
        parts = [describe(part) for part in outputs[:4]]
        if len(outputs) > 4:
            parts.append("...")
        return f"a {type(outputs).__name__} of ({', '.join(parts)})"
    return f"a {type(outputs).__name__}"


def _as_mapping(outputs: Any) -> Mapping[str, Any]:
    """The items of a dict or the fields of a named tuple. Empty for anything else."""
    if type(outputs) is tuple:
        return {}
    if isinstance(outputs, Mapping):
        return outputs
    return outputs._asdict() if hasattr(outputs, "_asdict") else {}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _as_tensor(value: Any) -> Tensor:
    if type(value) is Tensor:
        return value
    # Tensor parallelism can leave each rank with a slice of the classes.
    return value.full_tensor() if hasattr(value, "full_tensor") else torch.as_tensor(value)
