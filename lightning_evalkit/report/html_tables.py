"""Tables as HTML for notebooks: without scripts, in the page's colours, and still tidy where styles are removed."""

import html
import re
from collections.abc import Iterable

from lightning_evalkit.report.estimates import is_left_aligned, split_best
from lightning_evalkit.report.table_model import Table
from lightning_evalkit.report.text import printable

_MINUS = re.compile(r"(?<!e)-(?=\d)")
# Lines are a see-through grey, which shows on light and on dark. The class comes twice to outweigh a notebook's own
# styles for tables.
_STYLE = """
.evalkit.evalkit table {border: 0; border-collapse: collapse; table-layout: auto; width: auto; margin: 0.4em 0 0.7em;
  color: inherit; font-size: inherit; font-variant-numeric: tabular-nums;
  border-top: 1.5px solid #888a; border-bottom: 1.5px solid #888a}
.evalkit.evalkit thead, .evalkit.evalkit tbody tr {background: none; border: 0}
.evalkit.evalkit tbody tr:hover {background: #8882}
.evalkit.evalkit th, .evalkit.evalkit td {border: 0; padding: 0.25em 0.8em; white-space: pre; max-width: none}
.evalkit.evalkit th {border-bottom: 1px solid #888a; font-weight: 600}
.evalkit.evalkit [align=left] {text-align: left}
.evalkit.evalkit [align=right] {text-align: right}
.evalkit.evalkit p, .evalkit.evalkit ul {margin: 0.6em 0 0.3em; max-width: 60em; text-align: left}
.evalkit.evalkit small {font-size: 0.9em; opacity: 0.8}
.evalkit {overflow-x: auto}
"""


def notebook_html(blocks: Iterable[str]) -> str:
    """What `_repr_html_` returns. The blocks come from the other functions here."""
    # The last two classes keep MathJax from reading names as formulas.
    opening = '<div class="evalkit tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, f"<style>{_STYLE}</style>", *blocks, "</div>"])


def escape_html(text: str) -> str:
    # Where classes are removed, a dollar in an element of its own still starts no formula.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def title_html(title: str) -> str:
    return f"<p><strong>{escape_html(title)}</strong></p>"


def list_html(title: str, sentences: Iterable[str]) -> str:
    items = "".join(f"<li>{escape_html(sentence)}</li>" for sentence in sentences)
    return f"{title_html(title)}\n<ul>{items}</ul>"


def table_html(table: Table) -> str:
    """A table with its title above it and its footnotes below it. Users' text stays text."""
    headings = []
    cells_by_column = []
    for column in table.columns:
        side = "left" if is_left_aligned(column) else "right"
        headings.append(f'<th align="{side}">{escape_html(column.name)}</th>')
        cells = [_cell(*parts) for parts in split_best(column)]
        if column.format is not None:
            # A true minus is as wide as a plus.
            cells = [_MINUS.sub("−", cell) for cell in cells]
        cells_by_column.append([f'<td align="{side}">{cell}</td>' for cell in cells])
    rows = [f"<tr>{''.join(cells)}</tr>" for cells in zip(*cells_by_column, strict=True)]

    lines = [title_html(table.title)] if table.title else []
    lines += ['<table cellpadding="6">', f"<thead><tr>{''.join(headings)}</tr></thead>"]
    lines += ["<tbody>", *rows, "</tbody>", "</table>"]
    if table.footnotes:
        lines.append(f"<p><small>{'<br>'.join(map(escape_html, table.footnotes))}</small></p>")
    return "\n".join(lines)


def _cell(bold: str, rest: str) -> str:
    value = f"<strong>{escape_html(bold)}</strong>" if bold else ""
    return value + escape_html(rest)
