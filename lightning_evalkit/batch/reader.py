"""Turns the arguments of `update` into rows. It looks at shapes and types only, so it never waits."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batch.layout import Layout, Shape, read_shapes
from lightning_evalkit.options import Options


class Form(NamedTuple):
    """How batches of one shape become rows."""

    layout: Layout
    axis: int | None
    rows_per_sample: int
    # Batches with equal keys can share a buffer.
    key: tuple[Any, ...]


class Rows(NamedTuple):
    """Unchecked values, possibly views of the caller's. `preds` is `[rows, columns]`."""

    preds: Array
    target: Array
    weights: Array | None
    ids: Array | None
    groups: dict[str, Array] | None
    form: Form


class Reader:
    def __init__(self, options: Options, ranks_only: bool) -> None:
        """With `ranks_only` no metric could use labels, so whole numbers beside a binary target are scores."""
        self.options, self._ranks_only = options, ranks_only
        self._last: tuple[Any, Form] | None = None
        self._last_plain: tuple[Any, Form] | None = None

    def read(
        self, preds: Any, target: Any, weights: Any, ids: Any, groups: Any, keep: Sequence[int] | None, axis: int | None
    ) -> Rows | None:
        """None for an empty batch. `axis` is the class axis of earlier batches."""
        look = None
        if weights is ids is groups is keep is None and type(preds) is type(target) is torch.Tensor:
            # Most batches look like the one before, and then nothing is left to check.
            look = (preds.shape, target.shape, preds.dtype, target.dtype, preds.device, target.device, axis)
            if self._last_plain is not None and self._last_plain[0] == look and preds.layout is torch.strided:
                return _as_rows(arrays.adopt(preds), arrays.adopt(target), None, None, None, self._last_plain[1])
            look = look if preds.ndim and target.ndim and preds.device == target.device else None
        preds, target = _pair(preds, target)
        if 0 in target.shape and 0 in preds.shape:
            return None
        if groups is not None:
            groups = _groups(groups, len(target))
        form = self._form(preds, target, weights is not None, ids is not None, tuple(groups or ()), axis)
        if look is not None:
            self._last_plain = look, form
        if weights is not None:
            weights = _weights(weights, preds, form)
            form = form._replace(key=(*form.key, weights.dtype))
        if ids is not None:
            ids = _keys("ids", ids, len(target))
        if keep is not None:
            if not len(keep):
                return None
            preds, target, weights, ids = (_kept(part, keep) for part in (preds, target, weights, ids))
            groups = groups and {name: _kept(values, keep) for name, values in groups.items()}
        return _as_rows(preds, target, weights, ids, groups, form)

    def _form(
        self, preds: Array, target: Array, weighted: bool, has_ids: bool, groups: tuple[str, ...], axis: int | None
    ) -> Form:
        types = (preds.dtype, target.dtype, arrays.device_of(preds))
        look = (preds.shape, target.shape, types, weighted, has_ids, groups, axis)
        if self._last is not None and self._last[0] == look:
            return self._last[1]
        options, whole = self.options, not arrays.is_float(preds)
        reading = read_shapes(tuple(preds.shape), tuple(target.shape), whole and not options.scores, options, axis)
        options.check_against(reading.task, reading.num_classes)
        if reading.task == "multiclass":
            are_labels = reading.axis is None
        else:
            are_labels = whole and not options.scores and (reading.task == "multilabel" or reading.columns == 1)
        whole_scores = are_labels and self._ranks_only and reading.task != "multiclass"
        layout = Layout(
            reading.task,
            reading.num_classes,
            0 if are_labels and not whole_scores else reading.columns,
            options.ignore_index,
            options.scores,
            options.class_names,
            weighted,
            has_ids,
            groups,
            whole_scores,
        )
        span = prod(preds.shape[1:]) // reading.columns
        form = Form(layout, reading.axis if preds.ndim > 2 else None, span, (span, *types))
        self._last = look, form
        return form


def _pair(preds: Any, target: Any) -> tuple[Array, Array]:
    """On one device, each with a batch axis."""
    preds, target = _numbers("preds", preds), _numbers("target", target)
    if not (preds.ndim and target.ndim):
        preds, target = _restore_batch_axis(preds), _restore_batch_axis(target)
        preds = preds[None] if len(preds) > 1 and preds.ndim == 1 == len(target) else preds
    preds = arrays.beside(preds, target) if arrays.on_host(preds) else preds
    return preds, arrays.beside(target, preds)


def _as_rows(preds: Array, target: Array, weights: Array, ids: Array, groups: Any, form: Form) -> Rows:
    multilabel = form.layout.task == "multilabel"
    if form.axis == 1:
        if multilabel:
            target = arrays.library(target).moveaxis(target.reshape(preds.shape), 1, -1)
        preds = arrays.library(preds).moveaxis(preds, 1, -1)
    rows = preds.shape[0] * form.rows_per_sample
    target = target.reshape(rows, -1) if multilabel else target.reshape(rows)
    return Rows(preds.reshape(rows, -1), target, None if weights is None else weights.reshape(rows), ids, groups, form)


def _restore_batch_axis(array: Array) -> Array:
    """`squeeze()` on a last batch of one sample removes it."""
    return array if array.ndim else array[None]


def _numbers(name: str, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        try:
            if not value.is_complex():
                return arrays.adopt(value)
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"{name} cannot be read as a plain dense tensor ({error}). Convert it first.") from error
    else:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            array = np.asarray(None)
        if array.dtype.kind in "biuf":
            return np.require(
                array, np.float32 if array.dtype == np.float16 else array.dtype.newbyteorder("="), ["C", "W"]
            )
    raise ValueError(f"{name} must be a tensor, array or list of real numbers, but is {_described(value)}.")


def _described(value: Any) -> str:
    dtype = getattr(value, "dtype", None)
    return f"a {type(value).__name__}" + (f" of {dtype}" if dtype is not None else f": {str(value)[:60]}")


def _weights(value: Any, preds: Array, form: Form) -> Array:
    weights = arrays.beside(_restore_batch_axis(_numbers("weights", value)), preds)
    shape: Shape = (len(preds), form.rows_per_sample)
    if len(weights) != shape[0] or prod(weights.shape[1:]) not in (1, shape[1]):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but preds has shape {tuple(preds.shape)}. Give one weight "
            f"per sample, ({shape[0]},), or one per token or pixel."
        )
    return arrays.copy(arrays.library(weights).broadcast_to(weights.reshape(shape[0], -1), shape))


def _keys(name: str, value: Any, samples: int) -> Array:
    """A copy of the integers or strings that name each sample."""
    if isinstance(value, torch.Tensor):
        keys = arrays.copy(arrays.adopt(value))
    else:
        keys = np.array(value)
        if keys.dtype.kind == "O" and all(isinstance(key, str) for key in keys.ravel()):
            keys = keys.astype(str)
    keys = _restore_batch_axis(keys)
    if arrays.is_float(keys) or (arrays.on_host(keys) and keys.dtype.kind not in "biuU"):
        raise ValueError(f"{name} must hold integers or strings, but holds {keys.dtype}. Convert or bin the values.")
    if len(keys) != samples or prod(keys.shape) != samples:
        raise ValueError(f"{name} has shape {tuple(keys.shape)} for {samples} samples. Give one value per sample.")
    return keys.reshape(samples)


def _groups(groups: Any, samples: int) -> dict[str, Array] | None:
    if not isinstance(groups, Mapping) or not all(isinstance(name, str) for name in groups):
        raise ValueError(f"groups must be a dict such as {{'site': sites}}, but is {_described(groups)}.")
    return {name: _keys(f"groups[{name!r}]", groups[name], samples) for name in sorted(groups)} or None


def _kept(array: Array | None, keep: Sequence[int]) -> Array:
    return None if array is None else array[arrays.beside(np.asarray(keep, np.int64), array)]
