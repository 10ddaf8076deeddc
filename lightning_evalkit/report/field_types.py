"""The types that schemas are made of. Each knows how to write a value as JSON, and how to check and read it."""

import base64
import copy
import io
import math
import re
import reprlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


class SchemaError(ValueError):
    """Stored data does not follow its schema. The text completes the sentence "The file is damaged: ..."."""


def _unexpected(stored: Any, where: str, expected: str) -> SchemaError:
    return SchemaError(f"{where} holds {reprlib.repr(stored)}, which is not {expected}")


def to_plain_json(value: Any) -> Any:
    """A value made of Python's own types. NaN and infinity, which JSON lacks, become `"nan"` and `"inf"`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: to_plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


class FieldType:
    """The base class of the types. By itself it stands for any JSON value."""

    def write(self, value: Any) -> Any:
        """The value as data that `json.dumps` takes."""
        return to_plain_json(value)

    def read(self, stored: Any, where: str) -> Any:
        """The value again, or a `SchemaError`. `where` names the value in that error."""
        return stored


class Scalar(FieldType):
    """A value of one of the given Python types."""

    def __init__(self, description: str, *python_types: type) -> None:
        self._description = description
        self._python_types = python_types

    def read(self, stored: Any, where: str) -> Any:
        if not isinstance(stored, self._python_types):
            raise _unexpected(stored, where, self._description)
        if isinstance(stored, int) and abs(stored) >= 2**64:
            raise _unexpected(stored, where, "within 64 bits")
        if isinstance(stored, float) and not math.isfinite(stored):
            raise _unexpected(stored, where, "a finite number")
        return stored


class Choice(FieldType):
    """One of a few words."""

    def __init__(self, *words: str) -> None:
        self._words = words

    def read(self, stored: Any, where: str) -> str:
        if stored not in self._words:
            raise _unexpected(stored, where, "one of " + ", ".join(self._words))
        return stored


class Float(FieldType):
    """A number, which can be NaN or infinite."""

    def read(self, stored: Any, where: str) -> float:
        try:
            return float(stored)
        except (OverflowError, TypeError, ValueError):
            raise _unexpected(stored, where, "a number") from None


class IntegerOrNan(FieldType):
    """A whole number, or NaN."""

    def read(self, stored: Any, where: str) -> int | float:
        return math.nan if stored == "nan" else INTEGER.read(stored, where)


ANY_JSON = FieldType()
TEXT = Scalar("text", str)
INTEGER = Scalar("a whole number", int)
BOOLEAN = Scalar("true or false", bool)
FLOAT = Float()


@dataclass(frozen=True)
class Nullable(FieldType):
    """A value, or None."""

    value_type: FieldType

    def write(self, value: Any) -> Any:
        return None if value is None else self.value_type.write(value)

    def read(self, stored: Any, where: str) -> Any:
        return None if stored is None else self.value_type.read(stored, where)


@dataclass(frozen=True)
class ListOf(FieldType):
    """A list of any length."""

    item_type: FieldType

    def write(self, value: Any) -> list[Any]:
        return [self.item_type.write(item) for item in value]

    def read(self, stored: Any, where: str) -> list[Any]:
        if not isinstance(stored, list):
            raise _unexpected(stored, where, "a list")
        where_item = f"{where}[...]"
        return [self.item_type.read(item, where_item) for item in stored]


@dataclass(frozen=True)
class PairOf(FieldType):
    """A tuple of two values."""

    item_type: FieldType

    def read(self, stored: Any, where: str) -> tuple[Any, ...]:
        if not isinstance(stored, list) or len(stored) != 2:
            raise _unexpected(stored, where, "a pair")
        return tuple(self.item_type.read(item, where) for item in stored)


@dataclass(frozen=True)
class OneOrListOf(FieldType):
    """One value, or a list of such values."""

    item_type: FieldType

    def read(self, stored: Any, where: str) -> Any:
        if isinstance(stored, list):
            return ListOf(self.item_type).read(stored, where)
        return self.item_type.read(stored, where)


@dataclass(frozen=True)
class DictOf(FieldType):
    """A dict whose keys are any text, such as the names of classes."""

    value_type: FieldType

    def write(self, value: Any) -> dict[str, Any]:
        return {key: self.value_type.write(item) for key, item in value.items()}

    def read(self, stored: Any, where: str) -> dict[str, Any]:
        if not isinstance(stored, dict):
            raise _unexpected(stored, where, "a JSON object")
        return {key: self.value_type.read(item, f"{where}[{key[:40]!r}]") for key, item in stored.items()}


class NumberArray(FieldType):
    """A short NumPy array, stored as nested lists that a person can read."""

    def write(self, value: np.ndarray) -> Any:
        return value.tolist() if np.isfinite(value).all() else to_plain_json(value)

    def read(self, stored: Any, where: str) -> np.ndarray:
        if not isinstance(stored, list):
            raise _unexpected(stored, where, "a list of numbers")
        # As objects first: NumPy would make every item as wide as the longest text in the list.
        items = np.array(stored, dtype=object)
        item_types = set(map(type, items.ravel()))
        try:
            if item_types <= {int}:
                return items.astype(np.int64)
            if item_types <= {int, float}:
                return items.astype(np.float64)
        except OverflowError:
            raise _unexpected(stored, where, "a list of numbers within 64 bits") from None
        numbers = [FLOAT.read(item, where) for item in items.ravel()]
        return np.array(numbers).reshape(items.shape)


class PackedArray(FieldType):
    """A long NumPy array, stored as its bytes in base64 with a checksum. That is many times quicker than digits."""

    def write(self, value: np.ndarray) -> dict[str, Any]:
        stored_dtype = value.dtype
        if stored_dtype.kind == "i" and value.min(initial=0) >= 0:
            stored_dtype = np.min_scalar_type(value.max(initial=0))
        stored_dtype = stored_dtype.newbyteorder("<")
        content = value.astype(stored_dtype, copy=False).tobytes()
        return {
            # Without the first character, which is the byte order.
            "dtype": value.dtype.str[1:],
            "shape": value.shape,
            "stored_as": stored_dtype.str,
            "base64": base64.b64encode(content).decode(),
            "crc32": zlib.crc32(content),
        }

    def read(self, stored: Any, where: str) -> np.ndarray:
        packed = _PACKED_ARRAY_FIELDS.read(stored, where)
        if not _is_packed_as(packed["dtype"], packed["stored_as"]):
            raise _unexpected([packed["dtype"], packed["stored_as"]], where, "the type of an array")
        content = base64.b64decode(packed["base64"], validate=True)
        if zlib.crc32(content) != packed["crc32"]:
            raise SchemaError(f"{where} does not match its checksum")
        array = np.frombuffer(content, packed["stored_as"]).reshape(packed["shape"])
        return array.astype(packed["dtype"])


def _is_packed_as(dtype: str, stored_as: str) -> bool:
    """Whether `PackedArray` writes this pair of types. Another pair could turn a few bytes into a huge array."""
    if re.fullmatch(r"i[1248]", dtype) and re.fullmatch(r"[<|]u[1248]", stored_as):
        return True
    is_number_or_text = re.fullmatch(r"[biufU][1-9][0-9]*", dtype) is not None
    return is_number_or_text and stored_as in (f"<{dtype}", f"|{dtype}")


@dataclass(frozen=True)
class ShortText(FieldType):
    """Text of a limited length."""

    max_characters: int

    def read(self, stored: Any, where: str) -> str:
        if not isinstance(stored, str) or len(stored) > self.max_characters:
            raise _unexpected(stored, where, f"text of at most {self.max_characters:,} characters")
        return stored


@dataclass(frozen=True)
class SmallImage(FieldType):
    """The bytes of a PNG or JPEG file, in base64. Its sides are limited too, as a few bytes can claim a huge image."""

    max_bytes: int
    max_side: int

    def write(self, value: bytes) -> str:
        return base64.b64encode(value).decode()

    def read(self, stored: Any, where: str) -> bytes:
        from PIL import JpegImagePlugin, PngImagePlugin  # Only files with images need them.

        expected = f"a PNG or JPEG file of at most {self.max_bytes:,} bytes and {self.max_side} pixels a side"
        if not isinstance(stored, str) or len(stored) > 4 * math.ceil(self.max_bytes / 3):
            raise _unexpected(stored, where, expected)
        try:
            content = base64.b64decode(stored, validate=True)
            is_png = content.startswith(b"\x89PNG")
            read_header = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
            size = read_header(io.BytesIO(content)).size
        except (OSError, SyntaxError, ValueError):
            raise _unexpected(stored, where, expected) from None
        if max(size) > self.max_side:
            raise _unexpected(stored, where, expected)
        return content


_REQUIRED = object()


@dataclass(frozen=True)
class Field:
    """A field of a `Struct`. If it has a default, stored data may lack it."""

    field_type: FieldType
    default: Any = _REQUIRED


@dataclass(frozen=True)
class Struct(FieldType):
    """A JSON object with fixed fields.

    Attributes:
        fields: The fields by name. Writing takes each from the attribute of that name, or from a dict's item.
        build: Reading calls this with the fields as keyword arguments.
    """

    fields: dict[str, Field]
    build: Callable[..., Any] = dict

    def write(self, value: Any) -> dict[str, Any]:
        stored = {}
        for name, field in self.fields.items():
            item = value[name] if isinstance(value, dict) else getattr(value, name)
            stored[name] = field.field_type.write(item)
        return stored

    def read(self, stored: Any, where: str) -> Any:
        if not isinstance(stored, dict):
            raise _unexpected(stored, where, "a JSON object")
        unknown_names = stored.keys() - self.fields.keys()
        if unknown_names:
            raise SchemaError(f"{where} has the unknown field {min(unknown_names)[:40]!r}")
        values = {}
        for name, field in self.fields.items():
            if name in stored:
                values[name] = field.field_type.read(stored[name], f"{where}.{name}")
            elif field.default is _REQUIRED:
                raise SchemaError(f"{where} lacks the field {name!r}")
            else:
                values[name] = copy.copy(field.default)
        return self.build(**values)


NUMBER_ARRAY = NumberArray()
PACKED_ARRAY = PackedArray()
_PACKED_ARRAY_FIELDS = Struct(
    {
        "dtype": Field(TEXT),
        "shape": Field(ListOf(INTEGER)),
        "stored_as": Field(TEXT),
        "base64": Field(TEXT),
        "crc32": Field(INTEGER),
    }
)
