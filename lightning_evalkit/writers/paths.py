"""The paths of the files that we write."""

from collections.abc import Callable

from lightning_evalkit.report.storage import exists


def unused_path(stem: str, suffix: str = "", is_taken: Callable[[str], bool] = exists) -> str:
    """A path that replaces no other file. A second evaluation at one step gets `-v1`, as a checkpoint would."""
    path = stem + suffix
    version = 0
    while is_taken(path):
        version += 1
        path = f"{stem}-v{version}{suffix}"
    return path
