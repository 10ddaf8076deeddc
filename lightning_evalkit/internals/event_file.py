"""Adds summaries to the event file of a `SummaryWriter`, torch's or tensorboardX's, through its private parts."""

import errno
import os
import re
import struct
import time
from functools import partial
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


class _OurEvent(bytes):
    """An event of ours in the writer's queue. If it cannot be written, the error is kept here and not raised."""

    error: Exception | None = None


def is_summary_writer(writer: object) -> bool:
    return hasattr(writer, "_get_file_writer")


def open_event_file(writer: Any) -> None:
    """A writer that was closed opens a new file on its next use. This makes it do so now.

    It also patches the writer, so that it starts a new file when this one reaches a size limit.
    """
    _patch_record_writer(writer._get_file_writer())


def event_folder(writer: Any) -> str:
    return os.fspath(writer._get_file_writer().get_logdir())


def append_event(writer: Any, event: Event) -> None:
    """Add an event to the writer's file, and flush it.

    The writer has one thread for all events, and the first error ends that thread for good. So with torch's writer,
    an error in writing this event is kept from that thread and is raised here.
    """
    file_writer = writer._get_file_writer()
    queue_writer = _patch_record_writer(file_writer)
    if queue_writer is not None:
        data = _OurEvent(event.SerializeToString())
        queue_writer.write(data)
        writer.flush()
        if data.error is not None:
            raise data.error
        return
    summary = event.summary
    if type(file_writer).__module__.startswith("tensorboardX"):
        from tensorboardX.proto.summary_pb2 import Summary as TensorboardXSummary

        summary = TensorboardXSummary.FromString(summary.SerializeToString())
    file_writer.add_summary(summary, event.step)
    writer.flush()


def _patch_record_writer(file_writer: Any) -> Any:
    """Make this writer use `_write_record`, and return the object that queues its events.

    That also computes checksums in C. TensorBoard does it in a Python loop over each byte, which costs more than all
    our drawing. If the writer's private parts have moved, it stays as it is and the result is None.
    """
    event_writer = getattr(file_writer, "event_writer", None)
    queue_writer = getattr(event_writer, "_async_writer", None)
    record_writer: Any = getattr(queue_writer, "_writer", None)
    if type(record_writer) is not RecordWriter or not hasattr(record_writer, "_writer"):
        return None
    if "write" not in vars(record_writer):
        record_writer.write = partial(_write_record, record_writer._writer)
    return queue_writer


def _write_record(file: Any, data: bytes) -> None:
    """Runs in the writer's thread, for the user's events and for ours."""
    if not isinstance(data, _OurEvent):
        _write_or_start_next_file(file, encode_record(data))
        return
    try:
        _write_whole_or_nothing(file, encode_record(data))
    except Exception as error:
        data.error = error


def _write_or_start_next_file(file: Any, record: bytes) -> None:
    """Start a new file at `ulimit -f`. Our scalars can fill a file that would have had room for the user's own."""
    try:
        _write_whole_or_nothing(file, record)
    except OSError as error:
        if error.errno != errno.EFBIG or not _is_local(file):
            raise
        # TensorBoard goes on with the next file in alphabetical order.
        first_name = re.sub(rb"\.continued\d+$", b"", file.filename)
        file.filename = first_name + f".continued{time.time_ns()}".encode()
        file.write(file_header(time.time()) + record)


def _is_local(file: Any) -> bool:
    """TensorBoard's own file class opens a local file anew for each write, so it can be cut or changed in between."""
    return getattr(file, "fs_supports_append", False) and os.path.isfile(file.filename)


def _write_whole_or_nothing(file: Any, record: bytes) -> None:
    """Remove a half-written record, because TensorBoard would read nothing that comes after it."""
    if not _is_local(file):
        file.write(record)
        return
    size_before = os.path.getsize(file.filename)
    try:
        file.write(record)
    except Exception:
        os.truncate(file.filename, size_before)
        raise


def file_header(wall_time: float) -> bytes:
    """The record that an event file starts with."""
    return encode_record(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())


def encode_record(data: bytes) -> bytes:
    """One event as an event file holds it: in the TFRecord format, with its length and two checksums."""
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """The masked CRC of the TFRecord format."""
    crc = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)
