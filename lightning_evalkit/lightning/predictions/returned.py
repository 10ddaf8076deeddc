"""Finds the predictions in what a step or `extract` returned."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit.batches.contents import has_one_sample, tensors_in
from lightning_evalkit.internals.tensors import plain
from lightning_evalkit.lightning.predictions.same_tensors import same_values, shares_memory
from lightning_evalkit.lightning.predictions.step_predictions import StepPredictions

# Each key with the `scores` option that it implies. The first that a dict has is used. "preds" is last, because it
# often holds the argmax of the scores, which gives no AUROC.
PREDICTION_KEYS = {"logits": "logits", "probs": "probabilities", "scores": None, "preds": None}
TARGET_KEYS = ("target", "targets", "labels", "y")
# These count only where the step's loss does not have the predictions.
OTHER_PREDICTION_KEYS = {
    **PREDICTION_KEYS,
    "logit": "logits",
    "probabilities": "probabilities",
    **dict.fromkeys(("prob", "y_prob", "y_score", "y_hat", "y_pred", "pred", "predictions", "prediction")),
}
OTHER_TARGET_KEYS = (*TARGET_KEYS, "label", "y_true")


def find_predictions(outputs: Any, batch: Any, num_samples: int | None, expected: bool) -> StepPredictions | None:
    """None if `outputs` holds no predictions. `expected` says that this step is known to return them.

    Otherwise a pair of single numbers is taken for a loss and an accuracy, unless the batch has one sample.
    """
    if expected and type(outputs) is tuple and len(outputs) == 2:  # The common case, kept quick.
        preds, target = outputs
        if type(preds) is type(target) is Tensor and preds.ndim and target.ndim:
            return StepPredictions(preds, target, {}, preds_path="0")
    step = _from_keys(outputs, None, None, any_key=False)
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
    return _with_batch_dim(step)


def complete(
    outputs: Any, preds: Tensor | None, target: Tensor | None, preds_path: str | None, any_key: bool = False
) -> StepPredictions | None:
    """The predictions and the target that the user named, with the step's result for the one that is None.

    `any_key` also allows the less usual keys.
    """
    step = _from_keys(outputs, preds, target, any_key)
    pair = _from_pair(outputs)
    if step is None and pair is not None and pair.preds.ndim and pair.target.ndim:
        step = pair._replace(preds=pair.preds if preds is None else preds)
    if step is None and target is not None and _is_array(outputs) and outputs.ndim and any_key:
        step = StepPredictions(as_tensor("preds", outputs), target, {})
    if step is None:
        return None
    if preds is not None and preds.is_floating_point() and PREDICTION_KEYS.get(preds_path or ""):
        step = step._replace(inferred_options={"scores": PREDICTION_KEYS[preds_path or ""]})
    return _with_batch_dim(step)


def _with_batch_dim(step: StepPredictions) -> StepPredictions:
    """`squeeze()` removes the batch dimension from a batch of one sample."""
    preds = step.preds
    if not step.target.ndim and preds.numel() > 1:
        preds = preds.reshape(1, -1)
    return step._replace(preds=torch.atleast_1d(preds), target=torch.atleast_1d(step.target))


def _from_keys(outputs: Any, preds: Tensor | None, target: Tensor | None, any_key: bool) -> StepPredictions | None:
    """Only what is None is looked for."""
    named = as_mapping(outputs)
    if target is None:
        target_keys = [key for key in (OTHER_TARGET_KEYS if any_key else TARGET_KEYS) if _is_array(named.get(key))]
        if not target_keys:
            return None
        target = as_tensor("target", named[target_keys[0]])
    if preds is not None:
        return StepPredictions(preds, target, {})

    score_types = OTHER_PREDICTION_KEYS if any_key else PREDICTION_KEYS
    keys = [key for key in score_types if _is_array(named.get(key))]
    if not keys:
        return None
    key = keys[0]
    if any_key:  # Any of these keys may hold the argmax of another.
        key = max(keys, key=lambda key: as_tensor("preds", named[key]).is_floating_point())
    preds = as_tensor("preds", named[key])
    inferred = {}
    if score_types[key] and preds.is_floating_point():
        inferred["scores"] = score_types[key]
    description = None
    if len(keys) > 1:
        description = f"The step returned {' and '.join(map(repr, keys))}. The metrics use {key!r}."
    return StepPredictions(preds, target, inferred, description, preds_path=key)


def _from_pair(outputs: Any) -> StepPredictions | None:
    is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
    if not is_pair or not all(map(_is_array, outputs)):
        return None
    fields = list(as_mapping(outputs))
    has_known_field = any(name == "loss" or name in PREDICTION_KEYS for name in fields)
    if has_known_field and fields[0] not in PREDICTION_KEYS:
        return None  # A named tuple that holds something else, such as (loss, logits).
    return StepPredictions(as_tensor("preds", outputs[0]), as_tensor("target", outputs[1]), {}, preds_path="0")


def _is_single_prediction(preds: Tensor, target: Tensor, has_keys: bool, batch: Any, num_samples: int | None) -> bool:
    """Whether these are the prediction and the target of a batch of one sample, and not a loss and an accuracy."""
    if not has_one_sample(batch, num_samples):
        return False
    if preds.is_floating_point() and target.is_floating_point() and target.frac().any():
        return False
    if has_keys or (preds.ndim and target.ndim):
        return True
    if preds.numel() > 1:
        return any(same_values(tensor, target) for tensor in tensors_in(batch))
    # One sample's accuracy is 0 or 1, like its label, so equal values prove nothing.
    return any(shares_memory(target, tensor) for tensor in tensors_in(batch))


def check_single_target(outputs: Any, any_key: bool = False) -> None:
    """Raises if two keys could be the target, and their values differ."""
    named = as_mapping(outputs)
    targets = {
        key: as_tensor("target", named[key])
        for key in (OTHER_TARGET_KEYS if any_key else TARGET_KEYS)
        if _is_array(named.get(key))
    }
    keys = list(targets)
    for key in keys[1:]:
        if not same_values(targets[keys[0]], targets[key]):
            raise ValueError(
                f"The step returned {keys[0]!r} and {key!r}, which differ, and either could hold the true classes. "
                f'Say which does, as in EvalCallback(target="{keys[0]}").'
            )


def is_empty(outputs: Any) -> bool:
    """Lightning turns a training step's None into an empty dict."""
    return outputs is None or (type(outputs) is dict and not outputs)


def wrong_result_error(result: Any, who: str) -> str:
    return (
        f"{who} returned {describe(result)}. Return (preds, target) for every batch, or a dict with the predictions "
        f"under one of the keys {list(PREDICTION_KEYS)} and the true classes under one of {list(TARGET_KEYS)}."
    )


def describe(outputs: Any) -> str:
    """What a step returned, in a few words for an error."""
    if outputs is None:
        return "None"
    if is_empty(outputs):
        return "None or an empty dict"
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


def as_mapping(outputs: Any) -> Mapping[str, Any]:
    """The items of a dict or the fields of a named tuple. Empty for anything else."""
    if type(outputs) is tuple:
        return {}
    if isinstance(outputs, Mapping):
        return outputs
    return outputs._asdict() if hasattr(outputs, "_asdict") else {}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def as_tensor(option: str, value: Any) -> Tensor:
    """`option` is "preds" or "target", for the error."""
    if type(value) is Tensor:
        return value
    # Tensor parallelism can leave each rank with a slice of the classes.
    if hasattr(value, "full_tensor"):
        return value.full_tensor()
    try:
        return plain(torch.as_tensor(value))
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"`{option}` has to name numbers, but names {describe(value)}. Name a tensor inside it, after a dot."
        ) from None
