"""The paths of the files that we write. They are valid and distinct on Linux, macOS and Windows."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from lightning_evalkit.report.file_io import exists
from lightning_evalkit.writers.names import key_part, with_hash

# Windows keeps these names for devices, in any case and with any extension.
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\..*)?", re.IGNORECASE)


def file_names(names: Iterable[str]) -> dict[str, str]:
    """For each of a user's names, the name of its file or folder. All of them go into the same folder.

    That is the name's `key_part`. It gets a hash if macOS or Windows would take it for one of the earlier names.
    """
    result = {}
    taken = set()
    for name in names:
        file_name = _avoid_device_name(key_part(name))
        while _ignoring_case(file_name) in taken:
            file_name = with_hash(file_name, name)
        taken.add(_ignoring_case(file_name))
        result[name] = file_name
    return result


def key_to_path(key: str) -> str:
    """The relative path for a key that is made of parts, such as `aux/val`."""
    return "/".join(_avoid_device_name(part) for part in key.split("/"))


def _avoid_device_name(name: str) -> str:
    return with_hash(f"_{name}", name) if _WINDOWS_DEVICE.fullmatch(name) else name


def _ignoring_case(name: str) -> str:
    """macOS also ignores how an accent is encoded. Windows compares names in upper case."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def unused_path(stem: str, suffix: str = "", is_taken: Callable[[str], bool] = exists) -> str:
    """A path that replaces no other file. A second evaluation at one step gets `-v1`, as a checkpoint would."""
    path = stem + suffix
    version = 0
    while is_taken(path):
        version += 1
        path = f"{stem}-v{version}{suffix}"
    return path
