"""Reading and writing whole files, at a local path or at any URL that fsspec knows."""

import uuid
from os import PathLike, fspath
from typing import Any

from lightning_evalkit.internals.filesystem import parent_folder


def find_filesystem(path: str | PathLike[str]) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path within it."""
    import fsspec

    location = fspath(path)
    if "://" in location:
        return fsspec.core.url_to_fs(location)
    # A local name may hold "::", which `url_to_fs` would read as a chain of protocols.
    return fsspec.filesystem("file"), location


def exists(path: str | PathLike[str]) -> bool:
    filesystem, target = find_filesystem(path)
    return filesystem.exists(target)


def read_bytes(path: str | PathLike[str]) -> bytes:
    filesystem, target = find_filesystem(path)
    return filesystem.cat_file(target)


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Write a file so that readers find the old file or the new one, never a part. Missing folders are made."""
    filesystem, target = find_filesystem(path)
    folder = parent_folder(filesystem, target)
    filesystem.makedirs(folder, exist_ok=True)
    if filesystem.isdir(target):
        raise IsADirectoryError(f"{fspath(path)} is a folder. Give the path of a file.")
    temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
    try:
        filesystem.pipe_file(temporary, content)
        filesystem.mv(temporary, target)
    finally:
        if filesystem.exists(temporary):
            filesystem.rm_file(temporary)
