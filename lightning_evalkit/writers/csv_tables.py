"""Tables as CSV files."""

import csv
import io
import re
from typing import Any

from lightning_evalkit.report.file_io import write_atomically
from lightning_evalkit.report.table_model import Table
from lightning_evalkit.writers.epoch_reports import StageReports
from lightning_evalkit.writers.paths import unused_path

# Spreadsheets run text as a formula if it starts with one of these signs, or with its full-width form.
# Apostrophes may come first, so that an escaped name never equals another name.
_FORMULA = re.compile(r"[\s']*[=+\-@＝＋－＠].", re.DOTALL)
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def write_csv_tables(stage_reports: StageReports, root: str) -> None:
    """Write each loader's tables into a new folder, such as `val/epoch=3-step=120`."""
    folders: dict[str, str] = {}
    for logged in stage_reports.tables(with_curves=True):
        if logged.folder not in folders:
            folders[logged.folder] = unused_path(f"{root}/{logged.folder}/{stage_reports.file_stem}")
        write_atomically(f"{folders[logged.folder]}/{logged.file_stem}.csv", table_csv(logged.table))


def table_csv(table: Table) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    for row in [table.column_names, *table.rows()]:
        writer.writerow(map(_escape_formula, row))
    return text.getvalue().encode(errors="backslashreplace")


def _escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run. A name such as `-1` is a number, and stays."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
