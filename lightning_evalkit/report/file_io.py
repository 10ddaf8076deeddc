"""Reading and writing whole files, at a local path or at any URL that fsspec knows."""

import glob
import inspect
import os
import uuid
from os import PathLike, fspath
from typing import Any

from lightning_evalkit.internals.filesystem import parent_folder, without_protocol


def locate(path: str | PathLike[str]) -> tuple[Any, str]:
    """The fsspec file system of a path or URL, and the path within it."""
    import fsspec

    location = fspath(path)
    if "://" in location:
        return _locate_url(location)
    # A local name may hold "::", which `url_to_fs` would read as a chain of protocols.
    filesystem = fsspec.filesystem("file")
    return filesystem, without_protocol(filesystem, location)


def _locate_url(url: str) -> tuple[Any, str]:
    """In a path, "::" starts the next protocol of a chain only if the store reads from another, as an archive does."""
    import fsspec

    protocols, _, path = url.rpartition("://")
    if "::" not in path or _reads_from_another_store(protocols.rpartition("::")[2]):
        return fsspec.core.url_to_fs(url)
    # fsspec would cut the path there, and every file would stand for the same folder.
    placeholder = uuid.uuid4().hex
    filesystem, target = fsspec.core.url_to_fs(f"{protocols}://{path.replace('::', placeholder)}")
    return filesystem, target.replace(placeholder, "::")


def _reads_from_another_store(protocol: str) -> bool:
    import fsspec

    return "target_protocol" in inspect.signature(fsspec.get_filesystem_class(protocol).__init__).parameters


def exists(path: str | PathLike[str]) -> bool:
    filesystem, target = locate(path)
    return filesystem.exists(target)


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Write a file so that readers find the old file or the new one, never a part. Missing folders are made."""
    filesystem, target = locate(path)
    folder = parent_folder(filesystem, target)
    filesystem.makedirs(folder, exist_ok=True)
    if filesystem.isdir(target):
        raise IsADirectoryError(f"{fspath(path)} is a folder. Give the path of a file.")
    temporary = f"{folder}/.{uuid.uuid4().hex}.tmp"
    try:
        filesystem.pipe_file(temporary, content)
        _move(filesystem, temporary, target)
    finally:
        if filesystem.exists(temporary):
            filesystem.rm_file(temporary)


def _move(filesystem: Any, source: str, target: str) -> None:
    """Move one file over another."""
    from fsspec.implementations.local import LocalFileSystem

    if isinstance(filesystem, LocalFileSystem):
        # On Windows, fsspec's `mv` would copy into an existing file, which is not atomic.
        os.replace(source, target)
    elif glob.has_magic(target):
        # Most stores' `mv` reads a name such as `layers=[64,64]` as a pattern. `cp_file` takes it as it is.
        try:
            filesystem.cp_file(source, target)
        except NotImplementedError:
            # A store that cannot copy, such as SFTP, has its own `mv`, which renames.
            filesystem.mv(source, target)
    else:
        filesystem.mv(source, target)
