"""Turns each argument of `update` into a NumPy array or a tensor, or says what is wrong with it."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array


def convert_preds_and_target(preds: Any, target: Any) -> tuple[Array, Array]:
    """Both on one device, and each with a batch dimension."""
    preds = _numbers("preds", preds)
    target = _numbers("target", target)
    if not (preds.ndim and target.ndim):
        preds = _with_batch_dim(preds)
        target = _with_batch_dim(target)
        holds_scores_of_one_sample = preds.ndim == 1 and len(preds) > 1 and len(target) == 1
        if holds_scores_of_one_sample:
            preds = preds[None]
    if arrays.is_numpy(preds):
        preds = arrays.to_device_of(preds, target)
    return preds, arrays.to_device_of(target, preds)


def convert_weights(value: Any, preds: Array, rows_per_sample: int) -> Array:
    """A copy with one weight for each row."""
    weights = _with_batch_dim(_numbers("weights", value))
    weights = arrays.at_least_float32(arrays.to_device_of(weights, preds))
    num_samples = len(preds)
    if len(weights) != num_samples or prod(weights.shape[1:]) not in (1, rows_per_sample):
        if weights.shape == preds.shape:
            raise ValueError(
                f"weights has one value for each class or label, {tuple(weights.shape)}, but all labels of a sample "
                f"share one weight. Give one per sample, ({num_samples},), or one per token or pixel. To leave out "
                'unknown labels, give a mask instead: update(..., mask=weights > 0), or EvalCallback(mask="key").'
            )
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but preds has shape {tuple(preds.shape)}. Give one weight "
            f"per sample, ({num_samples},), or one per token or pixel."
        )
    by_sample = weights.reshape(num_samples, -1)
    by_row = arrays.library(weights).broadcast_to(by_sample, (num_samples, rows_per_sample))
    return arrays.copy(by_row).reshape(-1)


def convert_mask(value: Any, preds: Array) -> Array:
    """On the device of `preds`, and with a batch dimension."""
    mask = _with_batch_dim(_numbers("mask", value))
    return arrays.to_device_of(mask, preds)


def convert_ids(name: str, value: Any, num_samples: int) -> Array:
    """A copy of the integers or strings that name each sample, or its group."""
    if isinstance(value, torch.Tensor):
        ids = arrays.copy(arrays.from_tensor(value))
    else:
        ids = np.array(value)
        if ids.dtype.kind == "O" and all(isinstance(item, str) for item in ids.ravel()):
            ids = ids.astype(str)
    ids = _with_batch_dim(ids)
    if arrays.is_float(ids) or (arrays.is_numpy(ids) and ids.dtype.kind not in "biuU"):
        raise ValueError(f"{name} must hold integers or strings, but holds {ids.dtype}. Convert or bin the values.")
    if len(ids) != num_samples or prod(ids.shape) != num_samples:
        raise ValueError(f"{name} has shape {tuple(ids.shape)} for {num_samples} samples. Give one value per sample.")
    return ids.reshape(num_samples)


def convert_groups(groups: Any, num_samples: int) -> dict[str, Array]:
    """Sorted by name, so that all batches and ranks have the same order."""
    if not isinstance(groups, Mapping) or not all(isinstance(name, str) for name in groups):
        raise ValueError(f"groups must be a dict such as {{'site': sites}}, but is {_describe(groups)}.")
    return {name: convert_ids(f"groups[{name!r}]", groups[name], num_samples) for name in sorted(groups)}


def to_host(value: Any) -> Any:
    """An argument of `update`, with its tensors on the CPU."""
    if isinstance(value, Mapping):
        return {name: to_host(values) for name, values in value.items()}
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def accelerator_of(*values: Any) -> torch.device | None:
    """The device of the first of these arguments that is a tensor and not on the CPU."""
    return next((value.device for value in values if isinstance(value, torch.Tensor) and not value.is_cpu), None)


def _with_batch_dim(array: Array) -> Array:
    """`squeeze()` on a last batch of one sample removes it."""
    return array if array.ndim else array[None]


def _numbers(name: str, value: Any) -> Array:
    array = _from_tensor(name, value) if isinstance(value, torch.Tensor) else _from_sequence(value)
    if array is None:
        raise ValueError(f"{name} must be a tensor, array or list of real numbers, but is {_describe(value)}.")
    return array


def _from_tensor(name: str, tensor: torch.Tensor) -> Array | None:
    try:
        return None if tensor.is_complex() else arrays.from_tensor(tensor)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read as a plain dense tensor ({error}). Convert it first.") from error


def _from_sequence(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.dtype.kind not in "biuf":
        return None
    # torch takes only writable arrays in this machine's byte order.
    dtype = np.dtype(np.float32) if array.dtype == np.float16 else array.dtype.newbyteorder("=")
    return np.require(array, dtype, ["C", "W"])


def _describe(value: Any) -> str:
    dtype = getattr(value, "dtype", None)
    if dtype is not None:
        return f"a {type(value).__name__} of {dtype}"
    return f"a {type(value).__name__}: {str(value)[:60]}"
