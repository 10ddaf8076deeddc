"""Tables as LaTeX, with the rules of the booktabs package."""

import re
import unicodedata

from lightning_evalkit.report.estimates import is_left_aligned, split_best
from lightning_evalkit.report.table_model import Column, Table
from lightning_evalkit.report.text import printable

_SYMBOLS = {
    **{char: "\\" + char for char in "&%$#_{}"},
    # At the start of a row, the line break or rule before it would take these as its argument.
    **{char: "{" + char + "}" for char in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    # LaTeX's default font has other signs in the place of these.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    "∞": r"$\infty$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "→": r"$\rightarrow$",
}
# pdfLaTeX stops at a Greek letter in text.
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_LIGATURE = re.compile(r"([-,])(?=\1)")


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.capitalize() if letter.isupper() else name.lower()}$"


_REPLACEMENTS = str.maketrans(_SYMBOLS | {letter: _greek_command(letter) for letter in _GREEK})
_IN_NUMBERS = str.maketrans({"±": r"$\pm$", "-": "$-$", "+": "$+$", "<": "$<$"})


def escape_latex(text: str) -> str:
    composed = unicodedata.normalize("NFC", printable(text))
    return _LIGATURE.sub(r"\1{}", composed.translate(_REPLACEMENTS))


def table_latex(table: Table) -> str:
    """A `tabular`. The footnotes follow as comments, to write the caption from. Users' text stays text."""
    alignments = "".join("l" if is_left_aligned(column) else "r" for column in table.columns)
    lines_by_column = [_lines(column) for column in table.columns]
    heading, *rows = [" & ".join(row) + r" \\" for row in zip(*lines_by_column, strict=True)]
    lines = [rf"\begin{{tabular}}{{{alignments}}}"]
    if table.title:
        lines.append(rf"\multicolumn{{{len(alignments)}}}{{l}}{{{escape_latex(table.title)}}} \\")
    lines += [r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    lines += [f"% {printable(footnote)}" for footnote in table.footnotes]
    return "\n".join(lines)


def _lines(column: Column) -> list[str]:
    """The heading and the cells, all of one width."""
    if column.format is None:
        cells = [escape_latex(text) for text in column.texts()]
    else:
        cells = [_number(bold, rest) for bold, rest in split_best(column)]
    texts = [escape_latex(column.name), *cells]
    width = max(map(len, texts))
    return [text.ljust(width) for text in texts]


def _number(bold: str, rest: str) -> str:
    if rest == "-":
        return "--"
    value = rf"\textbf{{{bold.translate(_IN_NUMBERS)}}}" if bold else ""
    return value + rest.translate(_IN_NUMBERS)
