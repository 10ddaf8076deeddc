"""Writes and reads a record, which is one loader's evaluation in an event file. `schema.py` lists its fields.

A record has two parts. The header is a little JSON in the summary's metadata, which TensorBoard can list without
reading any data. The content is one blob of gzipped JSON.

Each record has its own tag. Within one tag, TensorBoard would keep only 10 random blobs, and only one for each step.
"""

import gzip
import json
import time
import uuid
import zlib
from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto import summary_pb2, types_pb2

from lightning_evalkit.dashboard import schema
from lightning_evalkit.dashboard.migrations import VERSION, migrate_content, migrate_header
from lightning_evalkit.report import Report
from lightning_evalkit.report.field_types import Struct
from lightning_evalkit.report.json_file import to_json
from lightning_evalkit.report.view.content import view_content, view_header

PLUGIN_NAME = "evalkit"

# The size that the compressed content should stay under. If it is larger, the next level of detail is tried.
_TARGET_BYTES_PER_CLASS = 4_800
_MIN_TARGET_BYTES = 48_000
_MAX_TARGET_BYTES = 960_000
_DETAIL_LEVELS = (1, 0.5, 0.25)

_DAMAGED = "This evaluation's record is damaged. Evaluate again to replace it."


class UnreadableRecordError(ValueError):
    """A record is damaged, or comes from a newer release. The tab shows the message."""


def record_summary(
    report: Report, *, stage: str, loader: str | None, epoch: int | None, position: int = 0
) -> summary_pb2.Summary:
    """The record of a report. `position` is the loader's index in its stage."""
    header = view_header(report, stage=stage, loader=loader, epoch=epoch, position=position)
    summary = summary_pb2.Summary()
    value = summary.value.add(tag=f"{PLUGIN_NAME}/{time.time_ns():x}-{uuid.uuid4().hex[:8]}")
    value.metadata.data_class = summary_pb2.DATA_CLASS_BLOB_SEQUENCE
    value.metadata.plugin_data.plugin_name = PLUGIN_NAME
    value.metadata.plugin_data.content = _versioned_json(header)
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(_compressed_content(report))
    return summary


def _versioned_json(fields: dict[str, Any]) -> bytes:
    return to_json({"version": VERSION, **fields}).encode()


def _compressed_content(report: Report) -> bytes:
    target_bytes = _TARGET_BYTES_PER_CLASS * len(report.class_names)
    target_bytes = min(max(target_bytes, _MIN_TARGET_BYTES), _MAX_TARGET_BYTES)
    for detail in _DETAIL_LEVELS:
        content = _versioned_json(view_content(report, detail))
        blob = gzip.compress(content, compresslevel=4, mtime=0)
        if len(blob) <= target_bytes:
            break
    return blob


def read_header(stored: bytes) -> dict[str, Any]:
    """A header of any version, as the newest version."""
    return _read(stored, migrate_header, schema.HEADER)


def read_content(blob: bytes) -> dict[str, Any]:
    """A content of any version, as the newest version."""
    try:
        stored = gzip.decompress(blob)
    except (OSError, EOFError, zlib.error):
        raise UnreadableRecordError(_DAMAGED) from None
    return _read(stored, migrate_content, schema.CONTENT)


def _read(stored: bytes, migrate: Callable[[dict[str, Any], int], None], part_schema: Struct) -> dict[str, Any]:
    try:
        document = json.loads(stored)
    except (ValueError, RecursionError):
        raise UnreadableRecordError(_DAMAGED) from None
    version = _pop_version(document)
    try:
        migrate(document, version)
        return part_schema.read(document, "record")
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UnreadableRecordError(_DAMAGED) from None


def _pop_version(document: Any) -> int:
    if not isinstance(document, dict):
        raise UnreadableRecordError(_DAMAGED)
    # The content of version 1 does not state its version.
    version = document.pop("version", 1)
    if not isinstance(version, int) or version < 1:
        raise UnreadableRecordError(_DAMAGED)
    if version > VERSION:
        raise UnreadableRecordError(
            f"This evaluation has record version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade lightning-evalkit where TensorBoard runs."
        )
    return version
