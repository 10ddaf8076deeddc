"""Turns the header and the content of an older record into the newest version, one version at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_evalkit.report.migrations import code_of_version_1_finding


class RecordMigration(NamedTuple):
    """The step from one version to the next. Each function changes its JSON in place. None changes nothing."""

    header: Callable[[dict[str, Any]], None] | None = None
    content: Callable[[dict[str, Any]], None] | None = None


def _content_to_version_2(content: dict[str, Any]) -> None:
    _mark_uninformative_slices(content)
    _add_codes(content)


def _mark_uninformative_slices(content: dict[str, Any]) -> None:
    """Version 1 only named such slices in a note, and at most five. What they cannot measure is 0 or undefined."""
    note = next((text for text in content.get("notes", []) if " lack a class, so " in text), "")
    named_slices, _, _ = note.partition(" lack a class, so ")
    for group in content.get("slices", []):
        for row in group["rows"]:
            values = [value for value, *_ in row["metrics"]]
            is_named = repr(f"{group['group']} = {row['name']}") in named_slices
            may_be_meant = named_slices.endswith(" more") and (None in values or 0 in values)
            if is_named or may_be_meant:
                row["uninformative"] = [index for index, value in enumerate(values) if not value]


def _add_codes(content: dict[str, Any]) -> None:
    """In version 1, findings and notes were lists of sentences."""
    findings = content.get("findings", [])
    content["findings"] = [{"code": code_of_version_1_finding(text), "text": text} for text in findings]
    content["notes"] = [{"code": None, "text": text} for text in content.get("notes", [])]


# The first step turns version 1 into 2, the next 2 into 3, and so on.
MIGRATIONS = [RecordMigration(content=_content_to_version_2)]

VERSION = len(MIGRATIONS) + 1


def migrate_header(header: dict[str, Any], version: int) -> None:
    for migration in MIGRATIONS[version - 1 :]:
        if migration.header is not None:
            migration.header(header)


def migrate_content(content: dict[str, Any], version: int) -> None:
    for migration in MIGRATIONS[version - 1 :]:
        if migration.content is not None:
            migration.content(content)
