"""The private parts of Lightning's loggers that we use."""

from typing import Any


def key_prefix(logger: Any) -> str:
    """What a logger puts before each key because of its `prefix` argument, such as `run-`."""
    if not logger._prefix:
        return ""
    return logger._prefix + logger.LOGGER_JOIN_CHAR
