"""Users' text as a part of a tag, a key or a path."""

import hashlib
import re
import unicodedata
from functools import lru_cache

# Several segments have to fit into MLflow's 250 characters and a file name's 255 bytes.
_MOST_BYTES = 80
_DIGEST_BYTES = 5
_ESCAPED = re.compile(rf"\.[0-9a-f]{{{2 * _DIGEST_BYTES}}}$")


@lru_cache(maxsize=4096)
def segment(name: str) -> str:
    """Letters, digits, `_`, `-` and inner spaces and dots stay as they are.

    Any other name becomes its readable part and a digest of the whole: `a/b` gives `a_b.` and ten hex digits.
    """
    readable = "".join(c if c in "_-. " or unicodedata.category(c)[0] in "LMN" else "_" for c in name)
    readable = readable.encode()[:_MOST_BYTES].decode(errors="ignore").strip(". ")
    if name and readable == name and not _ESCAPED.search(name):
        return name
    return _with_digest(readable, name)


def ascii_key(key: str) -> str:
    """A key made of segments, for Lightning's MLflow logger.

    That logger deletes every other letter, which merges distinct keys or leaves one that MLflow refuses.
    """
    return "/".join(
        part if part.isascii() else _with_digest(part.encode("ascii", "ignore").decode().strip(". "), part)
        for part in key.split("/")
    )


def shortened(key: str, most: int) -> str:
    """A key of at most `most` characters that keeps both its ends."""
    if len(key) <= most:
        return key
    half = (most - 2 * _DIGEST_BYTES - 2) // 2
    return f"{_with_digest(key[:half], key)}.{key[-half:]}"


def _with_digest(readable: str, name: str) -> str:
    digest = hashlib.blake2s(name.encode(errors="surrogatepass"), digest_size=_DIGEST_BYTES).hexdigest()
    return f"{readable or '_'}.{digest}"
