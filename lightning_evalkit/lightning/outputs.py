"""Finds the predictions in what a step or `extract` returned."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Scores come before "preds", which often holds their argmax and would leave no AUROC.
PREDICTION_KEYS = {"logits": "logits", "probs": "probabilities", "scores": None, "preds": None}
TARGET_KEYS = ("target", "targets", "labels", "y")
EXTRA_KEYS = ("weights", "ids", "groups")


class Found(NamedTuple):
    preds: Tensor
    target: Tensor
    # What the source tells about the predictions, as `Evaluator` options.
    options: dict[str, Any]
    # Worth saying once.
    description: str | None = None


def find(outputs: Any, sure: bool, samples: int | None) -> Found | None:
    """None if `outputs` holds no predictions.

    A pair of single numbers is a loss and an accuracy, unless we are `sure` that this step returns
    predictions, or the batch has as many `samples`.
    """
    if sure and type(outputs) is tuple and len(outputs) == 2:  # The common case, kept quick.
        preds, target = outputs
        if type(preds) is type(target) is Tensor and preds.ndim and target.ndim:
            return Found(preds, target, {})
    named = _by_name(outputs)
    keys = [key for key in PREDICTION_KEYS if key in named and _is_array(named[key])]
    target = next((named[key] for key in TARGET_KEYS if key in named and _is_array(named[key])), None)
    options, description = {}, None
    if keys and target is not None:
        preds = _tensor(named[keys[0]])
        if PREDICTION_KEYS[keys[0]] and preds.is_floating_point():
            options = {"scores": PREDICTION_KEYS[keys[0]]}
        if len(keys) > 1:
            description = f"The step returned {' and '.join(map(repr, keys))}; {keys[0]!r} is evaluated."
    elif isinstance(outputs, tuple | list) and len(outputs) == 2 and all(map(_is_array, outputs)):
        if any(key in named for key in ("loss", *PREDICTION_KEYS)) and next(iter(named)) not in PREDICTION_KEYS:
            return None  # A named tuple that says it holds something else.
        preds, target = _tensor(outputs[0]), outputs[1]
    else:
        return None
    target = _tensor(target)
    if preds.ndim and target.ndim and (sure or preds.numel() > 1):
        return Found(preds, target, options, description)
    if not sure and (samples != 1 or not preds.ndim or not target.ndim or _both_fractions(preds, target)):
        return None
    # `squeeze()` takes the sample axis from a batch of one.
    if not target.ndim and preds.numel() > 1:
        preds = preds.reshape(1, -1)
    return Found(torch.atleast_1d(preds), torch.atleast_1d(target), options, description)


def extras(*sources: Any) -> dict[str, Any]:
    """The weights, ids and groups that came with the predictions. Later sources win."""
    return {
        key: named[key]
        for named in map(_by_name, sources)
        for key in EXTRA_KEYS
        if key in named and named[key] is not None
    }


def describe(outputs: Any) -> str:
    if _is_array(outputs):
        return f"a tensor of shape {tuple(outputs.shape)}"
    if isinstance(outputs, Mapping):
        return f"a dict with the keys {list(outputs)}"
    if isinstance(outputs, tuple | list):
        parts = [*map(describe, outputs[:4]), *["..."] * (len(outputs) > 4)]
        return f"a {type(outputs).__name__} of ({', '.join(parts)})"
    return "None" if outputs is None else f"a {type(outputs).__name__}"


def _both_fractions(preds: Tensor, target: Tensor) -> bool:
    return preds.is_floating_point() and target.is_floating_point() and bool(target.frac().any())


def _by_name(outputs: Any) -> Mapping[str, Any]:
    if type(outputs) is tuple:
        return {}
    if isinstance(outputs, Mapping):
        return outputs
    return outputs._asdict() if hasattr(outputs, "_asdict") else {}


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _tensor(value: Any) -> Tensor:
    if type(value) is Tensor:
        return value
    # Tensor parallelism can leave each rank with a slice of the classes.
    return value.full_tensor() if hasattr(value, "full_tensor") else torch.as_tensor(value)
