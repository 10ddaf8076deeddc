"""Writes and reads a record, which is one loader's evaluation in an event file. `schema.py` lists its fields.

A record has two parts. The header is a little JSON in the summary's metadata, which TensorBoard can list without
reading any data. The content is one blob of gzipped JSON.

Each record has its own tag. Within one tag, TensorBoard would keep only 10 random blobs, and only one for each step.
"""

import gzip
import io
import time
import uuid
import zlib
from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto import summary_pb2, types_pb2

from lightning_evalkit.dashboard import schema
from lightning_evalkit.dashboard.migrations import VERSION, migrate_content, migrate_header
from lightning_evalkit.dashboard.origin import Origin
from lightning_evalkit.report import Report
from lightning_evalkit.report.field_types import Struct
from lightning_evalkit.report.json_file import to_json
from lightning_evalkit.report.json_limits import InvalidJsonError, JsonLimits, JsonTooLargeError, parse_json
from lightning_evalkit.report.view.content import view_content, view_header

PLUGIN_NAME = "evalkit"

# The size that the compressed content should stay under. If it is larger, the next level of detail is tried.
_TARGET_BYTES_PER_CLASS = 4_800
_MIN_TARGET_BYTES = 48_000
_MAX_TARGET_BYTES = 960_000
_DETAIL_LEVELS = (1, 0.5, 0.25)

# What the reader accepts. A content's size counts after decompression.
HEADER_LIMITS = JsonLimits(max_bytes=2**20)
CONTENT_LIMITS = JsonLimits(max_bytes=64 * 2**20, max_values=5_000_000)

_DAMAGED = "This evaluation's record is damaged. Evaluate again to replace it."


class UnreadableRecordError(ValueError):
    """A record is damaged, is too large, or comes from a newer release. The tab shows the message."""


def record_summary(
    report: Report,
    *,
    stage: str,
    loader: str | None,
    epoch: int | None,
    position: int = 0,
    origin: Origin | None = None,
) -> summary_pb2.Summary:
    """The record of a report. `position` is the loader's index in its stage."""
    known = {name: value for name, value in (origin or Origin())._asdict().items() if value is not None}
    loader = known.pop("only_loader", loader)
    header = view_header(report, stage=stage, loader=loader, epoch=epoch, position=position) | known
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
    # Thumbnails and texts have their own limits, and take no room from the curves.
    target_bytes += sum(len(mistake.image or mistake.text or "") for mistake in report.mistakes)
    for detail in _DETAIL_LEVELS:
        content = _versioned_json(view_content(report, detail))
        blob = gzip.compress(content, compresslevel=4, mtime=0)
        if len(blob) <= target_bytes:
            break
    return blob


def read_header(stored: bytes) -> dict[str, Any]:
    """A header of any version, as the newest version."""
    return _read(stored, HEADER_LIMITS, migrate_header, schema.HEADER)


def read_content(blob: bytes) -> dict[str, Any]:
    """A content of any version, as the newest version."""
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(blob)) as file:
            # A small blob can hold gigabytes. One byte more than the limit shows that it is too large.
            stored = file.read(CONTENT_LIMITS.max_bytes + 1)
    except (OSError, EOFError, zlib.error):
        raise UnreadableRecordError(_DAMAGED) from None
    return _read(stored, CONTENT_LIMITS, migrate_content, schema.CONTENT)


def _read(
    stored: bytes, limits: JsonLimits, migrate: Callable[[dict[str, Any], int], None], part_schema: Struct
) -> dict[str, Any]:
    try:
        document = parse_json(stored, limits)
    except JsonTooLargeError as error:
        raise UnreadableRecordError(
            f"This evaluation's record cannot be shown: {error}. It is damaged, or it has too many classes. "
            "Open the evaluation's JSON report with Report.load()."
        ) from None
    except InvalidJsonError:
        raise UnreadableRecordError(_DAMAGED) from None
    version = _pop_version(document)
    try:
        migrate(document, version)
        return part_schema.read(document, "record")
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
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
