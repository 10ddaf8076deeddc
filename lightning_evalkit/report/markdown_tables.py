"""Tables as Markdown that is also easy to read and edit as it is."""

import re

from lightning_evalkit.report.estimates import is_left_aligned, split_best
from lightning_evalkit.report.table_model import Column, Table
from lightning_evalkit.report.text import printable

# An underscore between two letters or digits is no markup, so `log_loss` stays readable. A colon can start an emoji
# or a link.
_MARKUP = re.compile(r"[\\`*\[\]<>&|$~^{}#@]|:(?=\S)|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str, markup: re.Pattern[str] = _MARKUP) -> str:
    """Write `markup` as numeric entities. A backslash would not protect `<` or `$` in every kind of Markdown."""
    return markup.sub(lambda match: f"&#{ord(match[0])};", printable(text))


def aligned_markdown(table: Table) -> str:
    """A table with its title above it and its footnotes below it. Users' text stays text."""
    lines_by_column = [_lines(column) for column in table.columns]
    rows = ["| " + " | ".join(row) + " |" for row in zip(*lines_by_column, strict=True)]
    paragraphs = [f"**{escape_markdown(table.title.strip())}**"] if table.title else []
    paragraphs.append("\n".join(rows))
    paragraphs += [escape_markdown(footnote) for footnote in table.footnotes]
    return "\n\n".join(paragraphs)


def _lines(column: Column) -> list[str]:
    """The heading, the line below it and the cells, all of one width."""
    if column.format is None:
        cells = [escape_markdown(text) for text in column.texts()]
    else:
        cells = [f"**{bold}**{rest}" if bold else rest for bold, rest in split_best(column)]
    texts = [escape_markdown(column.name), *cells]
    width = max(4, *map(len, texts))
    dashes = "-" * (width - 1)
    if is_left_aligned(column):
        return [text.ljust(width) for text in (texts[0], f":{dashes}", *cells)]
    return [text.rjust(width) for text in (texts[0], f"{dashes}:", *cells)]
