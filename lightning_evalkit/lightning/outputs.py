"""Finds the predictions in what a step or `extract` returned."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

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


def find(outputs: Any, sure: bool, samples: int | None, batch: Any) -> Found | None:
    """None if `outputs` holds no predictions.

    A pair of single numbers is a loss and an accuracy, unless we are `sure` that this step returns
    predictions, or the `batch` has as many `samples`.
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
    if not sure and not _is_one_sample(preds, target, bool(keys), samples, batch):
        return None
    # `squeeze()` takes the sample axis from a batch of one.
    if not target.ndim and preds.numel() > 1:
        preds = preds.reshape(1, -1)
    return Found(torch.atleast_1d(preds), torch.atleast_1d(target), options, description)


def _is_one_sample(preds: Tensor, target: Tensor, named: bool, samples: int | None, batch: Any) -> bool:
    if (samples or batch_size(batch)) != 1 or _both_fractions(preds, target):
        return False
    if named or (preds.ndim and target.ndim):
        return True
    if preds.numel() > 1:
        return copies_in(batch, target) > 0
    # One sample's accuracy is 0 or 1, like its label, so equal values prove nothing.
    return any(shares_memory(target, tensor) for tensor in tensors_in(batch))


def check_one_target(outputs: Any) -> None:
    named = _by_name(outputs)
    targets = {key: _tensor(named[key]) for key in TARGET_KEYS if _is_array(named.get(key))}
    keys = list(targets)
    for key in keys[1:]:
        if not equal(targets[keys[0]], targets[key]):
            raise ValueError(
                f"The step returned {keys[0]!r} and {key!r}, which differ, and either could be the true classes. "
                "Rename the one that is not, or pass `extract`."
            )


def extras(*sources: Any) -> dict[str, Any]:
    """The weights, ids and groups that came with the predictions. Later sources win."""
    return {
        key: _unsqueezed(named[key])
        for named in map(_by_name, sources)
        for key in EXTRA_KEYS
        if key in named and named[key] is not None
    }


def _unsqueezed(values: Any) -> Any:
    if type(values) is dict:
        return {name: _unsqueezed(own) for name, own in values.items()}
    return values[None] if type(values) is Tensor and not values.ndim else values


def tensors_in(batch: Any) -> list[Tensor]:
    leaves: list[Any] = []
    for leaf in tree_leaves(batch):
        leaves += tensors_in(list(leaf.values())) if isinstance(leaf, Mapping) else [leaf]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and is_readable(leaf)]


def is_readable(tensor: Tensor) -> bool:
    """Dense, and whole on this rank."""
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or hasattr(tensor, "full_tensor")
    return tensor.layout is torch.strided and not special


def batch_size(batch: Any) -> int | None:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), None)


def equal(first: Tensor, second: Tensor) -> bool:
    """But for the shape, the dtype and the device."""
    return first.numel() == second.numel() and bool((first.flatten().cpu() == second.flatten().cpu()).all())


def copies_in(batch: Any, values: Tensor) -> int:
    return sum(equal(tensor, values) for tensor in tensors_in(batch))


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.data_ptr() == second.data_ptr()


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
