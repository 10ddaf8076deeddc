"""Reads JSON within limits of size and nesting, so that a damaged file gives a clear error and gives it quickly."""

import json
import re
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from lightning_evalkit.report.file_io import locate

# A longer file is read only if it starts like a JSON object.
_FIRST_READ_BYTES = 2**20

_NOT_BRACKET_OR_QUOTE = bytes(byte for byte in range(256) if byte not in b'[]{}"')
# As signed bytes: 1 for an opening bracket, and -1 for a closing one.
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


@dataclass(frozen=True)
class JsonLimits:
    """What a reader accepts.

    Attributes:
        max_bytes: The size of the JSON text.
        max_depth: How deep lists and objects may be nested. It must be below 127.
        max_values: About how many values the text may hold. None sets no limit.
    """

    max_bytes: int
    max_depth: int = 32
    max_values: int | None = None


class InvalidJsonError(ValueError):
    """The text is not JSON, or is nested too deeply. The message completes "The file is damaged: ..."."""


class JsonTooLargeError(InvalidJsonError):
    """The text passes a limit of size, or does not fit into memory. It need not be damaged."""


def read_json(path: str | PathLike[str], limits: JsonLimits) -> Any:
    """Read a file that should hold a JSON object, at a local path or an fsspec URL.

    Raises:
        InvalidJsonError: If the file is not JSON, or passes a limit.
        OSError: If the file is missing or cannot be read.
    """
    filesystem, target = locate(path)
    # Some servers do not tell the size.
    _check_size(filesystem.size(target) or 0, limits)
    try:
        with filesystem.open(target, "rb") as file:
            content = file.read(_FIRST_READ_BYTES)
            if len(content) == _FIRST_READ_BYTES:
                _check_start(content)
                content += file.read()
    except MemoryError:
        raise _out_of_memory() from None
    return parse_json(content, limits)


def parse_json(content: bytes, limits: JsonLimits) -> Any:
    """Like `json.loads`, but the only error is `InvalidJsonError`."""
    _check_size(len(content), limits)
    try:
        encoding = json.detect_encoding(content)
        if not encoding.startswith("utf-8"):
            content = content.decode(encoding).encode()
        _check_number_of_values(content, limits)
        _check_depth(content, limits)
        return json.loads(content)
    except InvalidJsonError:
        raise
    except ValueError as error:
        raise InvalidJsonError(f"it is not valid JSON ({error})") from None
    except MemoryError:
        raise _out_of_memory() from None


def _check_size(num_bytes: int, limits: JsonLimits) -> None:
    if num_bytes > limits.max_bytes:
        raise JsonTooLargeError(f"it is larger than the limit of {limits.max_bytes / 2**20:,.0f} MiB")


def _check_start(first_bytes: bytes) -> None:
    text = first_bytes.decode(json.detect_encoding(first_bytes), errors="replace")
    if not text.lstrip().startswith("{"):
        raise InvalidJsonError("it is not valid JSON, or not a JSON object (it does not start with '{')")


def _check_number_of_values(content: bytes, limits: JsonLimits) -> None:
    if limits.max_values is None:
        return
    # Every value but the outermost follows one of these characters.
    num_values = content.count(b",") + content.count(b"[") + content.count(b"{")
    if num_values > limits.max_values:
        raise JsonTooLargeError(f"it holds more than the limit of {limits.max_values:,} values")


def _check_depth(content: bytes, limits: JsonLimits) -> None:
    """This comes before parsing, because the parser calls itself for each level and can run out of stack."""
    if b"\\" in content:
        # An escaped quote does not end a string.
        content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets_and_quotes = content.translate(None, _NOT_BRACKET_OR_QUOTE)
    # A string that never ends takes the rest of the text.
    brackets = re.sub(rb'"[^"]*"?', b"", brackets_and_quotes)
    changes = np.frombuffer(brackets.translate(_DEPTH_CHANGES), np.int8)
    # The sum passes the limit before it can overflow.
    depth = np.cumsum(changes, dtype=np.int8).max(initial=0)
    if depth > limits.max_depth:
        raise InvalidJsonError(f"its lists and objects are nested deeper than the limit of {limits.max_depth} levels")


def _out_of_memory() -> JsonTooLargeError:
    return JsonTooLargeError("it does not fit into the memory that this process may use")
