"""The private parts of fsspec that we use."""

from typing import Any


def parent_folder(filesystem: Any, path: str) -> str:
    """The folder that holds `path`, by the rules of an fsspec file system."""
    return filesystem._parent(path)


def without_protocol(filesystem: Any, path: str) -> str:
    """A path as an fsspec file system understands it. For a local file, it is absolute and `~` is expanded."""
    return filesystem._strip_protocol(path)
