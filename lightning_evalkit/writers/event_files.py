"""Puts our summaries into an event file, without taking the room that the user's scalars need.

They normally go into the writer's own file, because TensorBoard's Python server follows only one file of a run.
"""

import sys
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from lightning_evalkit.internals.event_file import append_event, encode_record, event_folder, file_header
from lightning_evalkit.report.file_io import write_atomically

# If the system limits the size of files, we add to the writer's file only while that stays below this share.
_MAX_SHARE_OF_SIZE_LIMIT = 0.01
# The Python server follows the last file in alphabetical order. This name comes before those of the writer.
_SEPARATE_FILE_PREFIX = "events.out.tfevents.0000000000.evalkit"


def write_summary(writer: Any, summary: Summary, step: int) -> None:
    """Write to the writer's file if that is safe, and otherwise to a new file beside it."""
    event = Event(wall_time=time.time(), step=step, summary=summary)
    folder = event_folder(writer)
    if not _writers_file_has_room(folder, event.ByteSize()):
        _write_separate_file(folder, event)
        writer.flush()
        return
    try:
        append_event(writer, event)
    except OSError:
        # The file is full, or the user has just closed the writer.
        _write_separate_file(folder, event)


def _writers_file_has_room(folder: str, num_bytes: int) -> bool:
    limit = _file_size_limit()
    if limit is None or not Path(folder).is_dir():
        return True
    files = [file for file in Path(folder).glob("*tfevents*") if not file.name.startswith(_SEPARATE_FILE_PREFIX)]
    largest_size = max((file.stat().st_size for file in files), default=0)
    return largest_size + num_bytes <= limit * _MAX_SHARE_OF_SIZE_LIMIT


def _file_size_limit() -> int | None:
    """The limit that `ulimit -f` sets, in bytes."""
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return None if limit == resource.RLIM_INFINITY else limit


def _write_separate_file(folder: str, event: Event) -> None:
    content = file_header(event.wall_time) + encode_record(event.SerializeToString())
    write_atomically(f"{folder}/{_SEPARATE_FILE_PREFIX}.{time.time_ns()}", content)
