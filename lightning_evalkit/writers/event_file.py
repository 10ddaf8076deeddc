"""Adding protos to the event file of a `SummaryWriter`, torch's or tensorboardX's."""

import struct
from functools import partial, reduce
from typing import Any

import google_crc32c
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def add_summary(writer: Any, summary: Summary, step: int) -> None:
    file_writer = writer._get_file_writer()
    if type(file_writer).__module__.startswith("tensorboardX"):
        from tensorboardX.proto.summary_pb2 import Summary as OwnSummary

        file_writer.add_summary(OwnSummary.FromString(summary.SerializeToString()), step)
    else:
        _speed_up_checksums(file_writer)
        file_writer.add_summary(summary, step)


def _speed_up_checksums(file_writer: Any) -> None:
    """TensorBoard sums each byte in a Python loop, which costs more than all our drawing.

    This writer gets the same bytes from C. Where its private parts have moved, it stays as it is.
    """
    path = ("event_writer", "_async_writer", "_writer")
    records = reduce(lambda owner, name: getattr(owner, name, None), path, file_writer)
    if type(records) is RecordWriter and hasattr(records, "_writer") and "write" not in vars(records):
        records.write = partial(_write_record, records._writer)


def _write_record(file: Any, data: bytes) -> None:
    length = struct.pack("<Q", len(data))
    file.write(length + _checksum(length) + data + _checksum(data))


def _checksum(data: bytes) -> bytes:
    """The masked CRC of the TFRecord format."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
