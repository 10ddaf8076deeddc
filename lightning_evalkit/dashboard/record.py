"""One evaluation in an event file. A change that older readers would misread needs a new VERSION.

A record is a small JSON header in the summary's metadata, which TensorBoard lists without reading any data,
and one blob of gzipped JSON. Each record has a tag of its own, because within a tag TensorBoard keeps only
a random 10 blobs, and only one for each step.
"""

import gzip
import json
import time
import uuid
import zlib
from typing import Any

from tensorboard.compat.proto import summary_pb2, types_pb2

from lightning_evalkit.dashboard.content import content, headline
from lightning_evalkit.report import Report

PLUGIN_NAME = "evalkit"
VERSION = 1

# The size that a record should stay under: 48 KB up to 10 classes, rising to 960 KB.
BYTES_PER_CLASS = 4_800
SIZED_CLASSES = (10, 200)
DETAILS = (1, 0.5, 0.25)

DAMAGED = "This evaluation's record is damaged. Evaluate again to replace it."
NOTHING = type(None)
HEADER_TYPES: dict[str, Any] = {
    "stage": str,
    "loader": (str, NOTHING),
    "epoch": (int, NOTHING),
    "position": int,
    "samples": int,
    "metrics": list,
}
METRIC_TYPES: dict[str, Any] = {"name": str, "value": (int, float, str, NOTHING), "higher": bool}


class Unreadable(ValueError):
    """A damaged or newer record. The message is for the user."""


def summaries(
    report: Report, *, stage: str, loader: str | None, epoch: int | None, position: int = 0
) -> summary_pb2.Summary:
    """The report as the tab reads it. `position` is the loader's place among the loaders of its stage."""
    summary = summary_pb2.Summary()
    value = summary.value.add(tag=f"{PLUGIN_NAME}/{time.time_ns():x}-{uuid.uuid4().hex[:8]}")
    value.metadata.data_class = summary_pb2.DATA_CLASS_BLOB_SEQUENCE
    value.metadata.plugin_data.plugin_name = PLUGIN_NAME
    value.metadata.plugin_data.content = to_json(header(report, stage, loader, epoch, position)).encode()
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(_packed(report))
    return summary


def header(report: Report, stage: str, loader: str | None, epoch: int | None, position: int) -> dict[str, Any]:
    return {
        "version": VERSION,
        "stage": stage,
        "loader": None if loader is None else str(loader),
        "epoch": None if epoch is None else int(epoch),
        "position": position,
        "samples": int(report.num_samples),
        "metrics": headline(report),
    }


def to_json(document: Any) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def _packed(report: Report) -> bytes:
    fewest, most = SIZED_CLASSES
    limit = BYTES_PER_CLASS * min(max(len(report.class_names), fewest), most)
    for detail in DETAILS:
        blob = gzip.compress(to_json(content(report, detail)).encode(), compresslevel=4, mtime=0)
        if len(blob) <= limit:
            break
    return blob


def read_header(stored: bytes) -> dict[str, Any]:
    try:
        found = json.loads(stored)
        version = found["version"]
        newer = version > VERSION
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Unreadable(DAMAGED) from None
    if newer:
        raise Unreadable(
            f"This evaluation has record version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade lightning-evalkit where TensorBoard runs."
        )
    if version != VERSION or not _fits(found, HEADER_TYPES):
        raise Unreadable(DAMAGED)
    if not all(_fits(metric, METRIC_TYPES) for metric in found["metrics"]):
        raise Unreadable(DAMAGED)
    return found


def _fits(document: Any, types: dict[str, Any]) -> bool:
    return isinstance(document, dict) and all(isinstance(document.get(k, ...), t) for k, t in types.items())


def read_content(blob: bytes) -> bytes:
    """The JSON text; gzip's checksum vouches for it."""
    try:
        return gzip.decompress(blob)
    except (OSError, EOFError, zlib.error):
        raise Unreadable(DAMAGED) from None
