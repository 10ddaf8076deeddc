"""Reads the argument `inputs`: an image, a text, token ids or a vector of features for each sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from os import PathLike, fsdecode
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batches.contents import as_tensor, is_readable
from lightning_evalkit.inputs import thumbnails
from lightning_evalkit.messages import counted, describe_error

Decode = Callable[[list[int]], str]

MAX_CHARACTERS = 300
_MAX_TOKENS = 8192
_MAX_FEATURES = 100

_WHAT_IT_TAKES = "It takes an image, a string, token ids or a vector of features for each sample."
_NEEDS_DECODE = (
    "inputs holds whole numbers, which look like token ids, and there is no function to turn them into text. Add "
    "decode=tokenizer.decode to EvalCallback, Evaluator or evaluate. To see the numbers themselves, add decode=str."
)


class InputKind(Enum):
    IMAGE = "image"
    TEXT = "text"
    TOKENS = "tokens"
    FEATURES = "features"
    # The text then says why.
    UNUSABLE = "unusable"


class SmallInput(NamedTuple):
    """A copy of as much of one sample's input as a report can show."""

    kind: InputKind
    text: str = ""
    # On the input's device: "values", and for an image also "low" and "high". None for a text.
    tensors: dict[str, Tensor] | None = None


@dataclass(frozen=True, eq=False)
class SampleInputs:
    """The inputs of one batch. Nothing here waits for the device."""

    # An array with the samples on its first axis, or a sequence. It can be the user's own.
    values: Any
    has_decode: bool = False

    @classmethod
    def read(cls, value: Any, num_samples: int, has_decode: bool) -> SampleInputs:
        """Raises if `value` has another length, or if its first sample cannot be shown."""
        inputs = value if isinstance(value, SampleInputs) else cls(as_sequence(value), has_decode)
        if len(inputs.values) != num_samples:
            raise ValueError(
                f"inputs has {counted(len(inputs.values), 'item')} for {counted(num_samples, 'sample')}. Give one "
                "for each sample, in the order of the predictions, as in a tensor with the samples on its first axis."
            )
        first = inputs.values[0] if num_samples and inputs is not value else ""
        if not (_is_text(first) or isinstance(first, Image.Image)):
            _kind_of(_as_numbers(first)[None], has_decode)
        return inputs

    @classmethod
    def unusable(cls, reason: str, num_samples: int) -> SampleInputs:
        return cls([SmallInput(InputKind.UNUSABLE, reason)] * num_samples)

    def take(self, position: int) -> SmallInput:
        """It never raises, because the metrics of the batch are still right."""
        try:
            return _small_input(self.values[position], self.has_decode)
        except Exception as error:
            return SmallInput(InputKind.UNUSABLE, str(error) if type(error) is ValueError else describe_error(error))

    def small_copy(self) -> SampleInputs:
        """For use after the batch itself may have been overwritten."""

        def one_by_one() -> SampleInputs:
            return SampleInputs([self.take(position) for position in range(len(self.values))])

        def all_at_once() -> SampleInputs:
            return SampleInputs(_SmallBatch(*_reduce(self.values, self.has_decode)))

        return arrays.with_fallback(all_at_once, one_by_one) if isinstance(self.values, Tensor) else one_by_one()


@dataclass(frozen=True, eq=False)
class _SmallBatch:
    kind: InputKind
    tensors: dict[str, Tensor]

    def __getitem__(self, position: int) -> SmallInput:
        return SmallInput(self.kind, tensors={name: tensor[position] for name, tensor in self.tensors.items()})


def check_decode(decode: Any) -> None:
    if decode is not None and (not callable(decode) or hasattr(decode, "decode")):
        raise ValueError(
            f"decode must be a function from a list of token ids to their text, but is a {type(decode).__name__}. "
            "Pass the tokenizer's method, as in decode=tokenizer.decode."
        )


def as_sequence(value: Any) -> Any:
    """`value` as something that has a length and is indexed by position."""
    if isinstance(value, str | Image.Image):
        return [value]
    if hasattr(value, "to_numpy"):  # A Series or a DataFrame.
        value = value.to_numpy()
        is_table = value.ndim == 2 and value.dtype.kind != "f"
        return _TableRows(value) if is_table else value
    is_array = isinstance(value, np.ndarray) or (isinstance(value, Tensor) and is_readable(value))
    if (is_array and value.ndim) or (isinstance(value, Sequence) and not isinstance(value, bytes)):
        return value
    raise ValueError(f"inputs must be a dense tensor, an array or a list, but is {_describe(value)}. {_WHAT_IT_TAKES}")


def text_of(kind: InputKind, values: np.ndarray, decode: Decode | None) -> str:
    """Of token ids or features."""
    if kind is InputKind.FEATURES:
        return _shortened(", ".join(f"{value:.4g}" for value in values.tolist()))
    assert decode is not None
    text = decode(_without_padding(values, decode).tolist())
    if not isinstance(text, str):
        raise TypeError(f"it returned {_describe(text)}, and not a string")
    return _shortened(text)


@dataclass(frozen=True, eq=False)
class _TableRows:
    """The rows of a DataFrame with text or whole numbers, which are no token ids."""

    cells: np.ndarray

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, position: int) -> str:
        return ", ".join(map(str, self.cells[position, :_MAX_FEATURES]))


def _small_input(item: Any, has_decode: bool) -> SmallInput:
    if isinstance(item, SmallInput):
        return item
    if _is_text(item):
        text = fsdecode(item) if isinstance(item, str | PathLike) else " ".join(item[:MAX_CHARACTERS])
        return SmallInput(InputKind.TEXT, _shortened(str(text)))
    if isinstance(item, Image.Image):
        return _SmallBatch(InputKind.IMAGE, thumbnails.shrink(thumbnails.pixels_of(item)[None]))[0]
    values = _as_numbers(item)[None]
    reduced = arrays.with_fallback(lambda: _reduce(values, has_decode), lambda: _reduce(values.cpu(), has_decode))
    return _SmallBatch(*reduced)[0]


def _is_text(item: Any) -> bool:
    """A string, a path, or a list of words."""
    is_list = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
    return isinstance(item, str | PathLike) or (is_list and all(isinstance(word, str) for word in item))


def _as_numbers(item: Any) -> Array:
    if isinstance(item, Tensor) and is_readable(item) and not item.is_complex():
        return item
    try:
        values = np.asarray(item)
    except (TypeError, ValueError, RuntimeError):
        values = None
    if values is None or values.dtype.kind not in "biuf":
        raise ValueError(f"inputs holds {_describe(item)}, which cannot be shown. {_WHAT_IT_TAKES}")
    return values


def _kind_of(batch: Array, has_decode: bool) -> InputKind:
    shape = tuple(batch.shape[1:])
    are_integers = not (arrays.is_float(batch) or arrays.is_bool(batch))
    if are_integers and not shape:
        raise ValueError(f"inputs has a single whole number for each sample, as labels and ids do. {_WHAT_IT_TAKES}")
    if are_integers and has_decode:
        return InputKind.TOKENS
    if sum(size > 1 for size in shape) > 1 and 0 not in shape:
        return InputKind.IMAGE
    are_bytes = str(batch.dtype).endswith("uint8")
    if are_integers and not are_bytes:
        raise ValueError(_NEEDS_DECODE)
    return InputKind.FEATURES


def _reduce(batch: Array, has_decode: bool) -> tuple[InputKind, dict[str, Tensor]]:
    kind = _kind_of(batch, has_decode)
    if kind is InputKind.IMAGE:
        return kind, thumbnails.shrink(thumbnails.as_pictures(batch))
    limit = _MAX_TOKENS if kind is InputKind.TOKENS else _MAX_FEATURES
    return kind, {"values": as_tensor(batch.reshape(len(batch), -1)[:, :limit]).clone()}


def _without_padding(ids: np.ndarray, decode: Decode) -> np.ndarray:
    """If `decode` is the method of a tokenizer that names its padding. Padding at the start could fill the text."""
    tokenizer = getattr(getattr(decode, "func", decode), "__self__", None)
    real = np.flatnonzero(ids != getattr(tokenizer, "pad_token_id", None))
    return ids[real[0] : real[-1] + 1] if len(real) else ids


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 1] + "…"


def _describe(value: Any) -> str:
    dtype = getattr(value, "dtype", None)
    return f"a {type(value).__name__}" + ("" if dtype is None else f" of {dtype}")
