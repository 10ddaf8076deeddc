"""Tables as CSV files."""

import csv
import io

from lightning_evalkit.report.storage import write_atomically
from lightning_evalkit.report.table_model import Table
from lightning_evalkit.writers.paths import unused_path
from lightning_evalkit.writers.stage_reports import StageReports


def write_csv_tables(stage_reports: StageReports, root: str) -> None:
    """Write each loader's tables into a new folder, such as `val/epoch=3-step=120`."""
    folders: dict[str, str] = {}
    for logged in stage_reports.tables(with_curves=True):
        if logged.key not in folders:
            folders[logged.key] = unused_path(f"{root}/{logged.key}/{stage_reports.file_stem}")
        write_atomically(f"{folders[logged.key]}/{logged.name}.csv", table_csv(logged.table))


def table_csv(table: Table) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(table.column_names)
    writer.writerows(table.rows())
    return text.getvalue().encode(errors="backslashreplace")
