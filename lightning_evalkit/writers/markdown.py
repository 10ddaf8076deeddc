"""Tables as Markdown, for TensorBoard's Text tab."""

import re
from functools import lru_cache

from lightning_evalkit.report.markdown_tables import escape_markdown
from lightning_evalkit.report.table_model import Column, Table

# All ASCII punctuation, except `,`, `-`, `.` and `;`.
_MARKUP = re.compile(r"[!-+/:<-@\[-`{-~]")


def table_markdown(table: Table) -> str:
    """A table below its title. Users' text stays text."""
    heading = [_escape(name) for name in table.column_names]
    separator = ["-"] * len(heading)
    cells_by_column = [_cells(column) for column in table.columns]
    rows = [heading, separator, *zip(*cells_by_column, strict=True)]
    lines = ["|" + "|".join(row) + "|" for row in rows]
    title = _escape(table.title.strip())
    return f"**{title}**\n\n" + "\n".join(lines)


def _cells(column: Column) -> list[str]:
    texts = column.texts()
    if column.format is None:
        texts = [_escape(text) for text in texts]
    return [text or " " for text in texts]


@lru_cache(maxsize=4096)
def _escape(text: str) -> str:
    return escape_markdown(text, _MARKUP)
