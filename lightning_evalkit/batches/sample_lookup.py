"""Copies some values of each sample before a batch can be reordered, and finds them again in the batch afterwards."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_evalkit.batches.concatenated import samples_of_concatenated
from lightning_evalkit.batches.contents import all_as_tensors

_VALUES_PER_SAMPLE = 256
# A class is a whole number below this. A token is one of a larger vocabulary.
_FEW_CLASSES = 10
_SMALLEST_VOCABULARY = 100


class FieldCopy(NamedTuple):
    """One field of all samples of a batch, such as the image or the label: the shape of each, and some values."""

    shapes: list[tuple[int, ...]]
    values: list[np.ndarray]

    @classmethod
    def of_items(cls, items: Sequence[Tensor]) -> "FieldCopy":
        items = [torch.atleast_1d(item) for item in items]
        return cls([tuple(item.shape) for item in items], [_pick(item[None], item.shape)[0][0] for item in items])

    @classmethod
    def of_rows(cls, tensor: Tensor) -> "FieldCopy":
        rows = tensor if tensor.ndim > 1 else tensor[:, None]
        return cls([tuple(rows.shape[1:])] * len(rows), list(_pick(rows, rows.shape[1:])[0]))

    @property
    def size(self) -> int:
        """The most values that a sample has."""
        return max(map(prod, set(self.shapes)))

    def in_order(self, order: Sequence[int]) -> "FieldCopy":
        return FieldCopy([self.shapes[sample] for sample in order], [self.values[sample] for sample in order])

    def contents(self) -> list[bytes]:
        """Equal for samples that look alike."""
        return [values.tobytes() for values in self.values]

    def may_be_classes(self) -> bool:
        """Whether it has so few possible values that another tensor can hold the same ones by chance."""
        values = np.concatenate(self.values)
        return self.size < _FEW_CLASSES and bool(((values == values.round()) & (abs(values) < _FEW_CLASSES)).all())


class FieldMatch(NamedTuple):
    """Where a batch holds a field."""

    # `[samples looked up, positions in the batch]`: whether that position holds that sample's values.
    fits: np.ndarray
    is_time_first: bool = False
    # The rows of each position, if the samples are concatenated.
    sizes: list[int] | None = None

    def holds_at(self, positions: np.ndarray) -> bool:
        """Whether the samples that were looked up are at these positions."""
        return bool(self.fits[np.arange(len(positions)), positions].all())


def copy_items(items: Sequence[Any]) -> dict[str, FieldCopy]:
    """By path, the fields that all items of a dataset have."""
    # A tuple of numbers holds several fields, and not one vector.
    copies = [all_as_tensors(dict(enumerate(item)) if type(item) is tuple else item) for item in items]
    paths = [path for path in copies[0] if all(path in copy for copy in copies)]
    fields = {path: FieldCopy.of_items([copy[path] for copy in copies]) for path in paths}
    return {path: field for path, field in fields.items() if field.size and len(set(map(len, field.shapes))) == 1}


def copy_rows(batch: Any, num_samples: int) -> dict[str, FieldCopy]:
    """By path, the fields of a batch whose samples are stacked."""
    tensors = all_as_tensors(batch).items()
    stacked = {path: tensor for path, tensor in tensors if tensor.shape[:1] == (num_samples,) and tensor.numel()}
    return {path: FieldCopy.of_rows(tensor) for path, tensor in stacked.items()}


def find_field(
    field: FieldCopy, samples: np.ndarray, tensors: Mapping[str, Tensor], paths: Sequence[str]
) -> FieldMatch | None:
    """Look up these samples in the tensors at `paths`. A tensor that has them in place wins over one that has not."""
    found = None
    for match in _matches(field, samples, tensors, paths):
        if match.holds_at(samples):
            return match
        found = found or match
    return found


def _matches(
    field: FieldCopy, samples: np.ndarray, tensors: Mapping[str, Tensor], paths: Sequence[str]
) -> Iterator[FieldMatch]:
    num_samples = len(field.shapes)
    for path in paths:
        for rows, options in _arrangements(field, tensors, path):
            fits = _find_rows(field, samples, rows, options.pop("from_end", False))
            if fits is not None and "sizes" in options:
                fits &= np.equal.outer([field.shapes[sample][0] for sample in samples], options["sizes"])
            if fits is not None and fits.any(1).all():
                yield FieldMatch(fits, **options)
    if len(paths) >= num_samples and not field.may_be_classes():
        # The batch may hold a tensor for each sample, as after `tuple(zip(*items))`.
        contents = np.array(field.contents(), object)
        parts = FieldCopy.of_items([tensors[path] for path in paths]).contents()
        known = set(contents)
        parts = [part for part in parts if part in known]
        if sorted(parts) == sorted(contents):
            yield FieldMatch(contents[samples, None] == np.array(parts, object))


def _arrangements(field: FieldCopy, tensors: Mapping[str, Tensor], path: str) -> Iterator[tuple[Tensor, dict]]:
    """Each way in which this tensor could hold the field, as a tensor with the samples on its first axis."""
    tensor = tensors[path]
    num_samples = len(field.shapes)
    shape = field.shapes[0]
    is_ragged = len(set(field.shapes)) > 1
    if not tensor.ndim or not tensor.numel():
        return
    if len(tensor) == num_samples and not is_ragged and tensor[0].numel() == prod(shape):
        yield tensor.reshape(num_samples, *shape), {}
    elif field.size > 1 and len(tensor) == num_samples:
        is_sequence = len(shape) == 1 and tensor[0].squeeze().ndim < 2
        rows = tensor.reshape(num_samples, -1) if is_sequence else tensor
        if rows.ndim == len(shape) + 1:
            yield from [(rows, {}), (rows, {"from_end": True})]
    if field.size > 1 and tensor.ndim == len(shape) + 1 and tensor.shape[1] == num_samples:
        yield tensor.transpose(0, 1), {"is_time_first": True}
    lengths = [shape[0] for shape in field.shapes]
    if field.size > 1 and tensor.ndim == len(shape) and len(tensor) == sum(lengths):
        orders = [lengths, sorted(lengths, reverse=True), sorted(lengths)]
        for samples in samples_of_concatenated(tensors, path, num_samples, orders):
            sizes = samples.bincount(minlength=num_samples).tolist()
            parts = tensor[samples.argsort(stable=True)].split(sizes)
            yield pad_sequence(list(parts), batch_first=True), {"sizes": sizes}


def _find_rows(field: FieldCopy, samples: np.ndarray, rows: Tensor, from_end: bool) -> np.ndarray | None:
    """`[samples, rows]`: which rows hold each sample. A row may be padded or cut short."""
    if field.size == 1:
        # A label is in some row of almost any tensor, so all labels must be there equally often.
        found = _pick(rows, field.shapes[0])[0][:, 0]
        expected = _rounded_like(np.concatenate(field.values), rows)
        has_same_values = np.array_equal(np.sort(found), np.sort(expected), equal_nan=True)
        return _equal(expected[samples, None], found) if has_same_values else None

    # A collate_fn may mask some tokens. Then the row that has most of them is the sample's.
    is_text = rows.ndim == 2 and rows.dtype == torch.int64 and np.concatenate(field.values).max() > _SMALLEST_VOCABULARY
    picked = {}
    shares = np.empty((len(samples), len(rows)))
    for number, sample in enumerate(samples):
        shape = field.shapes[sample]
        if shape not in picked:
            picked[shape] = _pick(rows, shape, max(rows.shape[1] - shape[0], 0) if from_end else 0)
        values, is_inside = picked[shape]
        expected = _rounded_like(field.values[sample][is_inside], rows)
        if not is_inside.all() and len(expected) < _FEW_CLASSES and (abs(expected) < _FEW_CLASSES).all():
            return None  # A few classes are the start of any row.
        shares[number] = _equal(values, expected).mean(1) if len(expected) else 1
        if shares[number].max() < 1 and not is_text:
            return None
    best = shares.max(1)
    if best.min() < 1:
        typical = np.sort(shares)[:, (len(rows) - 1) // 2]
        return shares == best[:, None] if best.mean() >= max(0.5, 2 * typical.mean()) else None

    fits = shares == 1
    if len(samples) == len(rows) and not fits.any(0).all():
        return None
    # A short sequence can be the start of a longer one, whose row is then not its own.
    lengths = np.array([field.shapes[sample][0] for sample in samples])
    for number in np.flatnonzero(fits.sum(1) > 1).tolist():
        own_rows = fits[number] & ~fits[(lengths > lengths[number]) & (fits.sum(1) == 1)].any(0)
        if own_rows.any():
            fits[number] = own_rows
    return fits


def _pick(rows: Tensor, shape: Sequence[int], start: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """From each row, the values that are copied of a sample of this shape, and which of those the row has room for."""
    coordinates = _coordinates(tuple(shape)).copy()
    coordinates[0] += start
    is_inside = np.less(coordinates.T, rows.shape[1:]).all(1)
    values = rows[(slice(None), *torch.from_numpy(coordinates[:, is_inside]))]
    return values.cpu().double().numpy(), is_inside


@lru_cache(1024)
def _coordinates(shape: tuple[int, ...]) -> np.ndarray:
    """`[axes, values]`, evenly spread."""
    size = prod(shape)
    if not size:
        return np.empty((len(shape), 0), np.int64)
    positions = np.linspace(0, size - 1, min(size, _VALUES_PER_SAMPLE)).round().astype(np.int64)
    return np.array(np.unravel_index(positions, shape))


def _rounded_like(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """The batch may have a lower precision than its items."""
    if not tensor.is_floating_point():
        return values
    return torch.from_numpy(values).to(tensor.dtype).double().numpy()


def _equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first == second) | (np.isnan(first) & np.isnan(second))
