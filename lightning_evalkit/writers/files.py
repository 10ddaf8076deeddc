"""Tables as CSV files, and names for files that replace no other."""

import csv
import io
import itertools
from collections.abc import Callable

from lightning_evalkit.report.storage import locate, write_atomically
from lightning_evalkit.writers.publication import Publication
from lightning_evalkit.writers.tables import MOST_ROWS


def write_csv(publication: Publication, root: str) -> None:
    """Each stage and loader gets a new folder, such as `val/epoch=3-step=120`."""
    folders: dict[str, str] = {}
    for key, name, content in csv_files(publication):
        if key not in folders:
            folders[key] = unused_path(f"{root}/{key}/{publication.moment}")
        write_atomically(f"{folders[key]}/{name}", content)


def csv_files(publication: Publication) -> list[tuple[str, str, bytes]]:
    """The key of each file's stage or loader, its name and its content."""
    files = []
    for key, table in publication.tables(MOST_ROWS, points=True):
        text = io.StringIO()
        csv.writer(text).writerows([table.columns, *table.rows])
        files.append((key, f"{table.name}.csv", text.getvalue().encode(errors="backslashreplace")))
    return files


def _exists(path: str) -> bool:
    system, target = locate(path)
    return system.exists(target)


def unused_path(stem: str, suffix: str = "", taken: Callable[[str], bool] = _exists) -> str:
    """A second evaluation at the same step gets `-v1`, as a checkpoint would."""
    paths = (stem + (f"-v{version}" if version else "") + suffix for version in itertools.count())
    return next(path for path in paths if not taken(path))
