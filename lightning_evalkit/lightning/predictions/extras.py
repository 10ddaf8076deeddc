"""Finds a step's mask, weights, ids, groups, unit and inputs: in its result, or where the user says."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.lightning.predictions.axes.restore_batch_dim import BatchDimRestorer
from lightning_evalkit.lightning.predictions.lookups import Lookups, Places
from lightning_evalkit.lightning.predictions.named_values import like_target, without_applied_mask
from lightning_evalkit.lightning.predictions.returned import as_mapping
from lightning_evalkit.lightning.predictions.same_tensors import same_values
from lightning_evalkit.lightning.predictions.step_predictions import FoundInputs, StepPredictions
from lightning_evalkit.states.slices import MISSING_VALUE

# Not "mask", which may as well be the target of a segmentation.
RETURNED_KEYS = ("weights", "ids", "groups", "unit")


def find(lookups: Lookups, places: Places, needs_all_groups: bool) -> dict[str, Any]:
    """The further arguments of `Evaluator.update`. What the user names wins."""
    extras = _returned(lookups, places)
    named = lookups.extras(places, needs_all_groups)
    if "groups" in named and isinstance(extras.get("groups"), Mapping):
        named["groups"] = {**extras["groups"], **named["groups"]}
    if lookups.inputs is not None:
        named["inputs"] = places.find_inputs(lookups.inputs)
    return {name: _with_batch_dim(values) for name, values in (extras | named).items()}


def with_these_groups(groups: Mapping[str, Any], names: Iterable[str], num_samples: int) -> dict[str, Any]:
    """The groups in `names`. One that is missing or holds a None is set to `MISSING_VALUE`, and so gets no slices."""
    return {
        name: np.full(num_samples, MISSING_VALUE) if _has_none(groups.get(name)) else groups[name] for name in names
    }


def _has_none(values: Any) -> bool:
    holds_objects = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return values is None or (holds_objects and any(value is None for value in values))


def returned_names(lookups: Lookups, places: Places) -> list[str]:
    """The keys that are used though the user did not name them."""
    return list(_returned(lookups, places))


def restore_with(
    restorer: BatchDimRestorer, step: StepPredictions, extras: Mapping[str, Any], batch: Any, num_samples: int | None
) -> StepPredictions:
    """`step` with these extras, and with the axis of the samples where the step has removed it."""
    extras = dict(extras)
    inputs: FoundInputs | None = extras.pop("inputs", None)
    if not extras:
        return restorer.restore(step, batch, num_samples)._replace(inputs=inputs)
    step = restorer.restore(step._replace(extras={**step.extras, **extras}), batch, num_samples)
    fitted = {name: like_target(step.extras[name], step.target, batch) for name in extras.keys() & {"mask", "weights"}}
    extras = {**step.extras, **fitted}
    selected = without_applied_mask(extras, step.target)
    if inputs is not None and selected is not extras and extras["mask"].ndim == 1:
        of_samples = without_applied_mask({"mask": extras["mask"], "inputs": inputs.values}, step.target)
        inputs = inputs._replace(values=of_samples["inputs"])
    return step._replace(extras=selected, inputs=inputs)


def returned_mask(lookups: Lookups, places: Places) -> Any:
    """What the step returns under "mask", unless the user has said what that is or which rows count."""
    if not lookups.looks_for_mask or "mask" in (*lookups.paths, lookups.preds):
        return None
    masks = [as_mapping(result).get("mask") for result in places.results]
    return next((mask for mask in masks if mask is not None), None)


def unused_mask_warning(mask: Any, step: StepPredictions) -> str | None:
    """For a returned mask that is neither the target nor the mask of the loss."""
    used = [step.target, step.extras.get("mask")]
    if isinstance(mask, Tensor) and any(other is not None and same_values(mask, other) for other in used):
        return None
    return (
        'The step returns a "mask", and the metrics do not use it. If it says which labels are known (true where a '
        'label counts), add mask="mask" to EvalCallback. If it holds the true classes of a segmentation, add '
        'target="mask". If it is neither, add mask=False.'
    )


def _returned(lookups: Lookups, places: Places) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    for result in reversed(places.results):
        named = as_mapping(result)
        if not named:
            continue
        # A key that the user named for something else, as in mask="weights", keeps only that meaning.
        keys = [key for key in RETURNED_KEYS if key not in lookups.paths and named.get(key) is not None]
        if "unit" in keys and not _could_name_samples(named["unit"]):
            keys.remove("unit")
        extras |= {key: named[key] for key in keys if key == "groups" or getattr(lookups, key) is None}
    return extras


def _could_name_samples(values: Any) -> bool:
    """A step may return something else as "unit", such as "mm" or a layer's activations."""
    if isinstance(values, list | tuple):
        return all(isinstance(value, int | str) for value in values)
    return getattr(values, "ndim", 0) == 1 and not arrays.is_float(values)


def _with_batch_dim(values: Any) -> Any:
    if type(values) is dict:
        return {name: _with_batch_dim(group) for name, group in values.items()}
    if type(values) is Tensor and not values.ndim:
        return values[None]
    return values
