"""Reads an argument of `evaluate` into a NumPy array, whatever it came as."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.evaluation_function import frames
from lightning_evalkit.messages import counted

# One of the user's own labels.
Label = int | str
_NUMBERS = (numbers.Real, np.bool_, Decimal)
_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)
# Whole numbers within this range are counted instead of sorted.
_COUNTED_RANGE = 2**20


@dataclass(frozen=True, eq=False)
class InputValues:
    """One argument. Its `array` holds booleans, numbers or text."""

    argument: str
    array: np.ndarray
    # Where a value is None, NaN or NA. The array has NaN or "" there.
    missing: np.ndarray
    # If the samples were sequences of different lengths, which are now padded along axis 1.
    lengths: np.ndarray | None = None
    # Those of a DataFrame's columns, or that of a Series. None if they only number the columns from 0.
    names: list[Label] | None = None
    # Of a categorical column, in their order and with the unused ones.
    categories: list[Label] | None = None

    @property
    def is_text(self) -> bool:
        return self.array.dtype.kind == "U"

    @property
    def is_float(self) -> bool:
        return self.array.dtype.kind == "f"

    def without_padding(self) -> np.ndarray:
        """A mask of the places that the user gave."""
        if self.lengths is None:
            return np.ones(self.array.shape, bool)
        is_given = np.arange(self.array.shape[1]) < self.lengths[:, None]
        return np.broadcast_to(is_given.reshape(is_given.shape + (1,) * (self.array.ndim - 2)), self.array.shape)

    def are_whole(self, where: np.ndarray) -> bool:
        """Whether there is nothing but whole numbers or text in these places."""
        if not self.is_float:
            return True
        values = self.array[where]
        return bool((np.isfinite(values) & (values == np.floor(values))).all())

    def distinct(self, where: np.ndarray) -> list[Label]:
        """The sorted labels in these places. Whole floats become integers."""
        values = self.array[where]
        if values.dtype.kind in "iu" and values.size and values.min() >= 0 and values.max() < _COUNTED_RANGE:
            counts = np.bincount(values.astype(np.intp, copy=False))
            return list(np.flatnonzero(counts).tolist())
        return [as_label(value) for value in np.unique(values).tolist()]

    def check_nothing_is_missing(self, where: np.ndarray | bool, advice: str) -> None:
        is_missing = self.missing & where
        count = int(np.count_nonzero(is_missing))
        if count:
            position = np.nonzero(is_missing)[0][0]
            raise ValueError(
                f"{self.argument} has {counted(count, 'missing value')} (None, NaN or NA), the first in the sample "
                f"at position {position}. {advice}"
            )


def as_label(value: Any) -> Label:
    """In the form that `InputValues.distinct` gives it: 1.0 is 1, and what is no whole number is text."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool):
        return value
    is_whole = isinstance(value, _NUMBERS) and float(value).is_integer()
    return int(value) if is_whole else _as_text(value)


def read_values(argument: str, value: Any) -> InputValues:
    """`argument` is what errors call it. A single column loses its second axis."""
    if frames.is_frame(value):
        return _from_frame(argument, value)
    if frames.is_column(value):
        column = frames.read_column(value)
        values = _from_anything(argument, column.values)
        names = None if column.name is None else [as_label(column.name)]
        categories = None if column.categories is None else [as_label(item) for item in column.categories]
        return replace(values, names=names, categories=categories)
    return _from_anything(argument, value)


def _from_frame(argument: str, frame: Any) -> InputValues:
    columns = [read_values(f"Column {name!r} of {argument}", column) for name, column in frames.columns_of(frame)]
    names = [as_label(name) for name, _ in frames.columns_of(frame)]
    if not columns:
        raise ValueError(f"{argument} is a DataFrame without columns. Select those that hold the values.")
    only_numbered = names in (list(range(len(names))), [f"column_{index}" for index in range(len(names))])
    if len(columns) == 1:
        return replace(columns[0], argument=argument, names=None if only_numbered else names)
    for column in columns:
        if column.is_text or column.array.ndim > 1:
            raise ValueError(
                f"{column.argument} holds {'text' if column.is_text else 'sequences'}, but a DataFrame needs one "
                "column of numbers for each class. Select only those columns, or only the column with the labels."
            )
    array = np.stack([column.array for column in columns], 1)
    missing = np.stack([column.missing for column in columns], 1)
    is_named_by_bools = isinstance(names[0], bool)  # False and True are equal to 0 and 1.
    return InputValues(argument, array, missing, names=None if only_numbered and not is_named_by_bools else names)


def _from_anything(argument: str, value: Any) -> InputValues:
    if isinstance(value, torch.Tensor):
        value = _from_tensor(argument, value)
    elif isinstance(value, np.ma.MaskedArray):
        value = np.where(np.ma.getmaskarray(value), None, value.data) if value.mask.any() else value.data  # type: ignore[call-overload]
    elif hasattr(value, "toarray"):  # SciPy's sparse matrices.
        value = value.toarray()
    elif not isinstance(value, list | tuple | range) and not hasattr(value, "__array__"):
        raise ValueError(
            f"{argument} must be a tensor, array, list, Series or DataFrame with a value for each sample, but is a "
            f"{type(value).__name__}: {str(value)[:60]}."
        )

    if isinstance(value, list | tuple | range):
        return _from_items(argument, value)
    array = np.atleast_1d(np.asarray(value))
    if array.dtype.kind in "biufU":
        return _from_array(argument, array)
    if array.dtype.kind in "mM":
        return InputValues(argument, array.astype(str), np.isnat(array))
    return _from_items(argument, array.tolist())


def _from_tensor(argument: str, tensor: torch.Tensor) -> Any:
    try:
        if tensor.is_nested:
            return list(tensor.unbind())
        return arrays.to_numpy(arrays.from_tensor(tensor))
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"{argument} cannot be read as a plain dense tensor ({error}). Convert it first.") from error


def _from_array(argument: str, array: np.ndarray) -> InputValues:
    return InputValues(argument, array, np.isnan(array) if array.dtype.kind == "f" else np.zeros(array.shape, bool))


def _from_items(argument: str, items: Sequence[Any]) -> InputValues:
    """NumPy alone would turn 1 or NaN beside text into text."""
    types = set(map(type, items))
    if any(issubclass(item_type, torch.Tensor | np.ndarray) for item_type in types):
        items = [_unwrapped(argument, item) for item in items]
        types = set(map(type, items))
    if any(issubclass(item_type, set | frozenset | dict | complex) for item_type in types):
        raise ValueError(
            f"{argument} holds sets, dicts or complex numbers. Give one label or score for each sample. Where a "
            "sample has several labels, give a column of 0 and 1 for each label."
        )
    if any(map(_is_sequence_type, types)):
        return _from_sequences(argument, items)
    if all(issubclass(item_type, numbers.Real | np.bool_) for item_type in types):
        array = np.array(items)
        return _from_array(argument, array.astype(float) if array.dtype.kind == "O" else array)

    missing = np.array([frames.is_missing(item) for item in items], bool)
    given = [item for item, is_missing in zip(items, missing.tolist(), strict=True) if not is_missing]
    is_number = [issubclass(item_type, _NUMBERS) for item_type in set(map(type, given))]
    if all(is_number):
        array = np.full(len(items), np.nan)
        array[~missing] = given
        return InputValues(argument, array, missing)
    if any(is_number):
        number = next(item for item in given if isinstance(item, _NUMBERS))
        text = next(item for item in given if not isinstance(item, _NUMBERS))
        raise ValueError(f"{argument} mixes numbers and text, such as {number!r} and {text!r}. Convert it to one type.")
    texts = np.array([_as_text(item) for item in given])
    array = np.zeros(len(items), texts.dtype)
    array[~missing] = texts
    return InputValues(argument, array, missing)


def _unwrapped(argument: str, item: Any) -> Any:
    """A tensor as an array, and an array without axes as its value."""
    if isinstance(item, torch.Tensor):
        item = _from_tensor(argument, item)
    return item[()] if isinstance(item, np.ndarray) else item


def _is_sequence_type(item_type: type) -> bool:
    return issubclass(item_type, _SEQUENCES) or frames.is_column_type(item_type)


def _from_sequences(argument: str, sequences: Sequence[Any]) -> InputValues:
    """Each sample is a sequence: its scores, or its tokens."""
    num_others = sum(not _is_sequence_type(type(item)) for item in sequences)
    if num_others:
        raise ValueError(
            f"{argument} holds sequences, but {counted(num_others, 'sample')} with a single or missing value. Give "
            "every sample the same form, or drop those."
        )
    lengths = np.array([len(sequence) for sequence in sequences])
    joined = _joined(argument, [sequence for sequence in sequences if len(sequence)])
    if joined.lengths is not None:
        raise ValueError(
            f"{argument} has sequences that differ in more than their length. Each must be (tokens,) or (tokens, "
            "classes). Flatten images of different sizes to (pixels,) and (pixels, classes)."
        )
    shape = (len(lengths), int(lengths.max()), *joined.array.shape[1:])
    if lengths.min() == lengths.max():
        return InputValues(argument, joined.array.reshape(shape), joined.missing.reshape(shape))

    is_given = np.arange(shape[1]) < lengths[:, None]
    array = np.zeros(shape, joined.array.dtype)
    missing = np.zeros(shape, bool)
    array[is_given] = joined.array
    missing[is_given] = joined.missing
    return InputValues(argument, array, missing, lengths)


def _joined(argument: str, sequences: Sequence[Any]) -> InputValues:
    """The items of all sequences, one after the other."""
    are_numeric_arrays = all(isinstance(item, np.ndarray) and item.dtype.kind in "biuf" for item in sequences)
    if are_numeric_arrays and len({sequence.shape[1:] for sequence in sequences}) == 1:
        return _from_array(argument, np.concatenate(sequences))
    return _from_items(argument, [item for sequence in sequences for item in sequence])


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # An enum that is also a string would print as the name of its class and member.
    return str.__str__(value) if isinstance(value, str) else str(value)
