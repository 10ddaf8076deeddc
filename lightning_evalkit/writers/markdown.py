"""Tables for TensorBoard's Text tab."""

import re
from functools import lru_cache
from typing import Any

from lightning_evalkit.report.text import amount, number, printable
from lightning_evalkit.writers.tables import COUNT_COLUMNS, Table

_MARKUP = re.compile(r"[!-+/:<-@\[-`{-~]")


def markdown(table: Table) -> str:
    lines = [[_escaped(title) for title in table.columns], ["-"] * len(table.columns)]
    lines += [list(map(_cell, table.columns, row)) for row in table.rows]
    return f"**{_escaped(table.title.strip())}**\n\n" + "\n".join(f"|{'|'.join(line)}|" for line in lines)


@lru_cache(maxsize=4096)
def _escaped(text: str) -> str:
    """Numeric entities: a backslash does not protect `<`, and `|` would shift the columns."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text))


def _cell(column: str, value: Any) -> str:
    if value is None:
        return " "
    if isinstance(value, str):
        return _escaped(value) or " "
    if column == "error at most":
        return f"{value:.1e}"
    return amount(value) if column in COUNT_COLUMNS else number(value)
