"""Turns users' text, such as the name of a class or a loader, into a safe part of a tag, a key or a path."""

import hashlib
import re
import unicodedata
from functools import lru_cache

# Several parts must fit into the 250 characters of an MLflow key and the 255 bytes of a file name.
_MAX_SEGMENT_BYTES = 80
_HASH_DIGITS = 10
MIN_KEY_LENGTH = _HASH_DIGITS + 2
_ENDS_WITH_HASH = re.compile(rf"\.[0-9a-f]{{{_HASH_DIGITS}}}$")


@lru_cache(maxsize=4096)
def key_part(name: str) -> str:
    """A name as one part of a key, between two slashes. Different names give different parts.

    A name made of letters, digits, `_`, `-` and inner spaces and dots stays as it is. Any other name becomes its
    readable part and a hash: `a/b` becomes `a_b.0d3bd2a7c5`.
    """
    readable = "".join(char if _is_safe(char) else "_" for char in name)
    readable = readable.encode()[:_MAX_SEGMENT_BYTES].decode(errors="ignore")
    readable = readable.strip(". ")
    if name and readable == name and not _ENDS_WITH_HASH.search(name):
        return name
    return with_hash(readable, name)


def _is_safe(char: str) -> bool:
    # Unicode's letters, marks and numbers.
    return char in "_-. " or unicodedata.category(char)[0] in "LMN"


def ascii_key(key: str) -> str:
    """A key in ASCII only, for Lightning's MLflow logger.

    That logger deletes all other letters, which can make two keys equal or leave one that MLflow refuses.
    """
    return "/".join(_ascii_part(part) for part in key.split("/"))


def _ascii_part(part: str) -> str:
    if part.isascii():
        return part
    readable = part.encode("ascii", "ignore").decode().strip(". ")
    return with_hash(readable, part)


def shorten_key(key: str, max_length: int) -> str:
    """A key of at most `max_length` characters, which must be at least MIN_KEY_LENGTH.

    A longer key keeps both its ends, with a hash between them.
    """
    if len(key) <= max_length:
        return key
    end_length = (max_length - _HASH_DIGITS - 2) // 2
    if end_length < 1:
        return with_hash("", key)
    start = with_hash(key[:end_length], key)
    return f"{start}.{key[-end_length:]}"


def with_hash(readable: str, name: str) -> str:
    """`readable`, a dot and a hash of `name`."""
    name_bytes = name.encode(errors="surrogatepass")
    digest = hashlib.blake2s(name_bytes, digest_size=_HASH_DIGITS // 2).hexdigest()
    return f"{readable or '_'}.{digest}"
