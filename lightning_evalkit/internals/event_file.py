"""Adds summaries to the event file of a `SummaryWriter`, torch's or tensorboardX's, through its private parts."""

import struct
from functools import partial
from typing import Any

import google_crc32c
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def is_summary_writer(writer: object) -> bool:
    return hasattr(writer, "_get_file_writer")


def open_event_file(writer: Any) -> None:
    """A writer that was closed opens a new file on its next use. This makes it do so now."""
    writer._get_file_writer()


def add_summary(writer: Any, summary: Summary, step: int) -> None:
    file_writer = writer._get_file_writer()
    if type(file_writer).__module__.startswith("tensorboardX"):
        from tensorboardX.proto.summary_pb2 import Summary as TensorboardXSummary

        file_writer.add_summary(TensorboardXSummary.FromString(summary.SerializeToString()), step)
    else:
        _speed_up_checksums(file_writer)
        file_writer.add_summary(summary, step)


def _speed_up_checksums(file_writer: Any) -> None:
    """Make this writer compute its checksums in C. If its private parts have moved, it stays as it is.

    TensorBoard computes them in a Python loop over each byte, which costs more than all our drawing.
    """
    record_writer = file_writer
    for name in ("event_writer", "_async_writer", "_writer"):
        record_writer = getattr(record_writer, name, None)
    if type(record_writer) is not RecordWriter or not hasattr(record_writer, "_writer"):
        return
    if "write" not in vars(record_writer):
        record_writer.write = partial(_write_record, record_writer._writer)


def _write_record(file: Any, data: bytes) -> None:
    length = struct.pack("<Q", len(data))
    file.write(length + _checksum(length) + data + _checksum(data))


def _checksum(data: bytes) -> bytes:
    """The masked CRC of the TFRecord format."""
    crc = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)
