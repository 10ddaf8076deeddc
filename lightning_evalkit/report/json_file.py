"""Saves a report as a JSON file, and loads it. `schema.py` lists what the file holds."""

import json
from os import PathLike, fspath
from typing import Any, TypeVar

from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.migrations import VERSION, migrate
from lightning_evalkit.report.schema import report_schema
from lightning_evalkit.report.storage import read_bytes, write_atomically

FORMAT = "lightning-evalkit-report"

ReportType = TypeVar("ReportType", bound=ReportData)


def to_json(document: Any) -> str:
    """Strict JSON without spaces."""
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def save_report(report: ReportData, path: str | PathLike[str]) -> None:
    fields = report_schema(type(report)).write(report)
    document = {"format": FORMAT, "version": VERSION, **fields}
    write_atomically(path, to_json(document).encode())


def load_report(report_class: type[ReportType], path: str | PathLike[str]) -> ReportType:
    content = read_bytes(path)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not valid JSON ({error})") from None
    version = _pop_version(document, path)
    try:
        migrate(document, version)
        return report_schema(report_class).read(document, "report")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, str(error)) from None


def _pop_version(document: Any, path: str | PathLike[str]) -> int:
    """Check the document's format and version, and remove them, so that only the report's fields are left."""
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ValueError(f"{fspath(path)} is not a lightning-evalkit report. Give a file written by report.save().")
    version = document.pop("version", None)
    if not isinstance(version, int) or version < 1:
        raise _damaged(path, f"its format version is {version!r:.40}")
    if version > VERSION:
        raise ValueError(
            f"{fspath(path)} has report format version {version}, newer than the version {VERSION} that this "
            "release reads. Upgrade lightning-evalkit."
        )
    return version


def _damaged(path: str | PathLike[str], reason: str) -> ValueError:
    return ValueError(f"{fspath(path)} is damaged: {reason}. Restore it from a copy, or evaluate again.")
