"""Saves a report as a JSON file, and loads it. `schema.py` lists what the file holds."""

import json
from os import PathLike, fspath
from typing import Any, TypeVar

from lightning_evalkit.report.consistency import check_consistency
from lightning_evalkit.report.data import ReportData
from lightning_evalkit.report.file_io import write_atomically
from lightning_evalkit.report.json_limits import InvalidJsonError, JsonLimits, JsonTooLargeError, read_json
from lightning_evalkit.report.migrations import VERSION, migrate
from lightning_evalkit.report.schema import report_schema

FORMAT = "lightning-evalkit-report"
# Saved predictions can take gigabytes.
LIMITS = JsonLimits(max_bytes=32 * 2**30)

ReportType = TypeVar("ReportType", bound=ReportData)


def to_json(document: Any) -> str:
    """Strict JSON without spaces."""
    return json.dumps(document, allow_nan=False, check_circular=False, separators=(",", ":"))


def save_report(report: ReportData, path: str | PathLike[str]) -> None:
    fields = report_schema(type(report)).write(report)
    document = {"format": FORMAT, "version": VERSION, **fields}
    write_atomically(path, to_json(document).encode())


def load_report(report_class: type[ReportType], path: str | PathLike[str]) -> ReportType:
    try:
        document = read_json(path, LIMITS)
    except JsonTooLargeError as error:
        raise _too_large(path, str(error)) from None
    except InvalidJsonError as error:
        raise _damaged(path, str(error)) from None
    version = _pop_version(document, path)
    try:
        migrate(document, version)
        report = report_schema(report_class).read(document, "report")
        check_consistency(report)
    except MemoryError:
        raise _too_large(path, "it does not fit into the memory that this process may use") from None
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        # Migrations and NumPy get values that the schema has not checked, so they can raise any of these.
        raise _damaged(path, f"{error!s:.300}") from None
    return report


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


def _too_large(path: str | PathLike[str], reason: str) -> ValueError:
    return ValueError(
        f"Cannot load {fspath(path)}: {reason}. Check that it is a report. A report is much smaller without "
        "save_predictions=True."
    )
