"""Reports as versioned JSON. The fields of the dataclasses are the format: changing one needs a new version."""

import base64
import dataclasses
import json
import math
import types
import typing
import uuid
import zlib
from functools import cache
from os import PathLike, fspath
from typing import Any, TypeVar

import numpy as np

from lightning_evalkit.report.curves import Curve
from lightning_evalkit.report.parts import Predictions

FORMAT = "lightning-evalkit-report"
VERSION = 1

T = TypeVar("T")


def locate(path: str | PathLike[str]) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path within it."""
    import fsspec

    location = fspath(path)
    # A local name may hold "::", which fsspec would take for a chain of protocols.
    return fsspec.core.url_to_fs(location) if "://" in location else (fsspec.filesystem("file"), location)


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Readers find the old file or the new one, never a part."""
    system, target = locate(path)
    folder = system._parent(target)
    system.makedirs(folder, exist_ok=True)
    if system.isdir(target):
        raise IsADirectoryError(f"{fspath(path)} is a folder. Give the path of a file.")
    draft = f"{folder}/.{uuid.uuid4().hex}.tmp"
    try:
        system.pipe_file(draft, content)
        system.mv(draft, target)
    finally:
        if system.exists(draft):
            system.rm_file(draft)


def read_bytes(path: str | PathLike[str]) -> bytes:
    system, target = locate(path)
    return system.cat_file(target)


def save(report: object, path: str | PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, **_encode(report)}
    write_atomically(path, json.dumps(document, allow_nan=False, separators=(",", ":")).encode())


def load(kind: type[T], path: str | PathLike[str]) -> T:
    content = read_bytes(path)
    damaged = f"{fspath(path)} is damaged: {{}}. Restore it from a copy, or evaluate again."
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(damaged.replace("{}", f"it is not valid JSON ({error})")) from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ValueError(f"{fspath(path)} is not a lightning-evalkit report. Give a file written by report.save().")
    version = document.pop("version", None)
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{fspath(path)} has report format version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade lightning-evalkit."
        )
    try:
        if version != VERSION:
            raise ValueError(f"its format version is {version!r}")
        return _decode(kind, document, "report")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(damaged.replace("{}", str(error))) from None


def _encode(value: Any, packed: bool = False) -> Any:
    if dataclasses.is_dataclass(value):
        packed = isinstance(value, Predictions | Curve)
        return {field.name: _encode(getattr(value, field.name), packed) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray):
        return _encode_array(value, packed)
    if isinstance(value, dict):
        return {key: _encode(item, packed) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    # JSON has no NaN or infinity.
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _encode_array(array: np.ndarray, packed: bool) -> Any:
    """Long arrays are `packed` as bytes, which is exact too and many times quicker than digits."""
    if not packed:
        return array.tolist() if np.isfinite(array).all() else _encode(array.tolist())
    stored = array.dtype
    if stored.kind == "i" and array.min(initial=0) >= 0:
        stored = np.min_scalar_type(array.max(initial=0))
    stored = stored.newbyteorder("<")
    content = array.astype(stored, copy=False).tobytes()
    return {
        "dtype": array.dtype.str[1:],
        "shape": array.shape,
        "stored_as": stored.str,
        "base64": base64.b64encode(content).decode(),
        "crc32": zlib.crc32(content),
    }


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        choices = [choice for choice in arguments if isinstance(value, _json_types(choice))]
        return _decode((choices or arguments)[0], value, where)
    fits = isinstance(value, _json_types(kind))
    if not fits:
        raise TypeError(f"{where} holds {str(value)[:40]!r}")
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        if "finding_codes" in fields:
            value.setdefault("finding_codes", [])
        if value.keys() != fields.keys():
            raise ValueError(f"{where} has missing or unknown fields: {sorted(value.keys() ^ fields.keys())}")
        return kind(**{name: _decode(fields[name], item, f"{where}.{name}") for name, item in value.items()})
    if kind is np.ndarray:
        return _decode_array(value)
    if origin is dict:
        return {key: _decode(arguments[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    if origin in (list, tuple):
        return origin(_decode(arguments[0], item, where) for item in value)
    return float(value) if kind is float else value


def _json_types(kind: Any) -> tuple[type, ...]:
    plain = typing.get_origin(kind) or kind
    if dataclasses.is_dataclass(plain):
        return (dict,)
    return {np.ndarray: (list, dict), tuple: (list,), float: (float, int, str)}.get(plain, (plain,))


def _decode_array(value: Any) -> np.ndarray:
    if isinstance(value, dict):
        content = base64.b64decode(value["base64"], validate=True)
        if zlib.crc32(content) != value["crc32"]:
            raise ValueError("an array does not match its checksum")
        return np.frombuffer(content, value["stored_as"]).reshape(value["shape"]).astype(value["dtype"])
    array = np.array(value)
    return array if array.dtype.kind in "if" else np.array([float(item) for item in value])
