"""Finds which rows of a step's predictions belong to one sample of its batch.

A reading is one way in which a step may have made its targets from a tensor of the batch, and so says which sample
each row came from. It counts only if it reproduces the targets exactly, and all readings that count must agree.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_RENAMED_VALUES = 256
# Larger tensors are inputs, and are not searched for masks.
_MAX_MASK_SIZE = 2**24


class _Layout(NamedTuple):
    """Values of the batch, and for each the position of its sample."""

    values: np.ndarray
    samples: np.ndarray


def find_rows(
    target: np.ndarray,
    arrays: Sequence[np.ndarray],
    num_samples: int,
    sample: int,
    item_lengths: Sequence[np.ndarray] = (),
    time_first: bool = False,
) -> list[tuple[int, ...]]:
    """The sample's rows among flattened, masked or concatenated ones: each answer that some reading gives.

    Args:
        target: The step's targets.
        arrays: The contents of the batch.
        num_samples: The size of the batch.
        sample: The sample's position in the batch.
        item_lengths: The lengths of the items that a collate_fn may have concatenated.
        time_first: Whether the batch is known to have its samples on the second axis.
    """
    lengths = [*item_lengths, *_lengths_in(arrays, num_samples)]
    layouts = [layout for array in arrays for layout in _layouts(array, num_samples, lengths, time_first)]
    masks = _MaskFinder([layout.values for layout in layouts], lengths)
    flat_target = target.ravel()
    exact = set()
    renamed = set()
    for layout in layouts:
        for values, samples, is_filler in _readings(layout, target, masks):
            samples_by_row = samples.reshape(len(target), -1)
            if (samples_by_row != samples_by_row[:, :1]).any():
                continue
            rows = tuple(np.flatnonzero(samples_by_row[:, 0] == sample).tolist())
            if ((values == flat_target) | is_filler).all():
                exact.add(rows)
            elif _is_renamed(values, flat_target):
                renamed.add(rows)
    return list(exact or renamed)


def _lengths_in(arrays: Sequence[np.ndarray], num_samples: int) -> Iterator[np.ndarray]:
    """Each sample's number of rows, from a vector of lengths, of offsets (`ptr`), or of each row's sample (`batch`)."""
    for array in arrays:
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0:
            continue
        array = array.astype(np.int64)
        ascends_from_zero = array[0] == 0 and (np.diff(array) >= 0).all()
        if len(array) == num_samples:
            yield array
        if ascends_from_zero and len(array) == num_samples + 1:
            yield np.diff(array)
        if ascends_from_zero and array[-1] == num_samples - 1:
            yield np.bincount(array)


def _layouts(array: np.ndarray, num_samples: int, lengths: list[np.ndarray], time_first: bool) -> Iterator[_Layout]:
    """The ways in which the array can hold the samples: stacked on either axis, or concatenated."""
    positions = np.arange(num_samples)
    fits_second_axis = array.ndim > 1 and array.shape[1] == num_samples
    if fits_second_axis and (time_first or len(array) != num_samples):
        yield _along_first_axis(array.swapaxes(0, 1), positions)
    elif len(array) == num_samples:
        yield _along_first_axis(array, positions)
    for sizes in {tuple(sizes.tolist()) for sizes in lengths if sizes.sum() == len(array) != num_samples}:
        yield _along_first_axis(array, np.repeat(positions, sizes))


def _along_first_axis(values: np.ndarray, samples: np.ndarray) -> _Layout:
    column = samples.reshape(-1, *[1] * (values.ndim - 1))
    return _Layout(values, np.broadcast_to(column, values.shape))


class _MaskFinder:
    """The masks that a batch shows. Only those that select the right number of rows are made."""

    def __init__(self, arrays: list[np.ndarray], lengths: list[np.ndarray]) -> None:
        arrays = [array for array in arrays if array.size <= _MAX_MASK_SIZE]
        self._arrays = [array for array in arrays if array.dtype.kind != "f" or _has_few_values(array)]
        # A language model shifts its mask along with its labels, or along with its inputs.
        for array in list(self._arrays):
            if array.ndim == 2:
                self._arrays += [array[:, 1:], array[:, :-1]]
        self._lengths = lengths + [sizes - 1 for sizes in lengths]
        self._found: dict[tuple[Any, int], list[np.ndarray]] = {}

    def find(self, shape: tuple[int, ...], count: int) -> list[np.ndarray]:
        if (shape, count) not in self._found:
            masks = {mask.tobytes(): mask for mask in self._candidates(shape, count) if mask.sum() == count}
            self._found[shape, count] = list(masks.values())
        return self._found[shape, count]

    def _candidates(self, shape: tuple[int, ...], count: int) -> Iterator[np.ndarray]:
        for array in self._arrays:
            if array.squeeze().shape != tuple(size for size in shape if size != 1):
                continue
            array = array.reshape(shape)
            values, counts = np.unique(array, return_counts=True)
            yield array >= 0
            yield from (array == value for value in values[counts == count])
            yield from (array != filler for filler in values[counts == array.size - count])
        if len(shape) == 2:
            yield from (np.arange(shape[1]) < sizes[:, None] for sizes in self._lengths if len(sizes) == shape[0])


def _readings(
    layout: _Layout, target: np.ndarray, masks: _MaskFinder
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Flat values as many as the target's, their samples, and where the step has put a filler of its own."""
    no_filler = np.broadcast_to(False, layout.values.shape)
    variants = [(layout.values, layout.samples, no_filler)]
    if layout.values.ndim == 2 and layout.values.shape[1] > 1:
        # A language model's target is its source shifted by one, with or without a filler at the end.
        variants.append((layout.values[:, 1:], layout.samples[:, 1:], no_filler[:, 1:]))
        last_column = no_filler.copy()
        last_column[:, -1] = True
        if layout.values.size == target.size:
            variants.append((np.roll(layout.values, -1, 1), layout.samples, last_column))
    for variant in variants:
        values = variant[0]
        for mask in _selections(values, target, masks):
            values_read, samples, is_filler = (part[mask].ravel() for part in variant)
            yield values_read, samples, is_filler
            if mask.ndim > 1:
                swapped_mask = mask.swapaxes(0, 1)
                values_read, samples, is_filler = (part.swapaxes(0, 1)[swapped_mask].ravel() for part in variant)
                yield values_read, samples, is_filler


def _selections(values: np.ndarray, target: np.ndarray, masks: _MaskFinder) -> Iterator[np.ndarray]:
    """Masks over the leading axes of `values` that leave as many values as the target has."""
    if values.size == target.size:
        is_token_axis = values.ndim > 1 and len(target) != len(values)
        is_square = values.ndim > 1 and values.shape[0] == values.shape[1]
        yield np.ones(values.shape[: 2 if is_token_axis or is_square else 1], bool)
    elif values.size > target.size and (values.dtype.kind != "f" or _has_few_values(values)):
        for num_axes in range(1, values.ndim + 1):
            count, rest = divmod(target.size, int(np.prod(values.shape[num_axes:])))
            if not rest and count >= len(target):
                yield from masks.find(values.shape[:num_axes], count)


def _is_renamed(values: np.ndarray, target: np.ndarray) -> bool:
    """Whether each of a few values has one value in `target`, as after `mask / 255` or `mask > 0`."""
    if not _has_few_values(values):
        return False
    distinct, first_positions, codes = np.unique(values, return_index=True, return_inverse=True)
    # Values that hardly repeat would fit any target.
    return 4 * len(distinct) <= len(values) and np.array_equal(target[first_positions][codes], target)


def _has_few_values(array: np.ndarray) -> bool:
    """Judged by the start, because an image is not worth sorting."""
    return len(np.unique(array.flat[: 16 * _MAX_RENAMED_VALUES])) <= _MAX_RENAMED_VALUES
