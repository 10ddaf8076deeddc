"""What `summarize` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_evalkit.report.html_tables import notebook_html, table_html
from lightning_evalkit.report.latex_tables import table_latex
from lightning_evalkit.report.markdown_tables import aligned_markdown
from lightning_evalkit.report.text import table_text
from lightning_evalkit.summary.tables import SummaryContent, document_tables, long_table, terminal_tables
from lightning_evalkit.writers.csv_tables import table_csv

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NOT_FLOATS = ("model", "metric", "runs", "best", "method")


class Summary:
    """The results table of several models. `summarize` makes it. Print it, or leave it at the end of a notebook cell.

    Attributes:
        estimates: `estimates[model][metric]` has the `.value`, `.std`, `.interval` and `.best` of one cell.
        differences: With a baseline, `differences[model][metric]` is as in the result of `compare`: `.a` is the
            baseline's mean, `.b` the model's, and then come `.difference`, `.interval`, `.p_value` and `.method`.
        reports: For each model, the report of each seed or fold.
        notes: The sentences below the tables.

    Example:
        >>> from lightning_evalkit import Evaluator, summarize
        >>> evaluator = Evaluator(["accuracy"])
        >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        >>> summarize({"ours": evaluator.compute()})
        model  accuracy
        ours   0.750
    """

    def __init__(self, content: SummaryContent) -> None:
        self._content = content
        self.estimates = content.estimates
        self.differences = content.differences
        self.reports = {model.name: model.reports for model in content.models}
        self.notes = content.notes + content.difference_notes

    def __repr__(self) -> str:
        return "\n\n".join(map(table_text, terminal_tables(self._content)))

    def _repr_html_(self) -> str:
        return self.to_html()

    def to_pandas(self) -> pandas.DataFrame:
        """All numbers unrounded, with one row for each model and metric. This needs pandas.

        Returns:
            A DataFrame with the columns `model`, `metric`, `value` (the mean), `std`, `runs` (the seeds or folds),
            `low` and `high` (a single report's interval) and `best`. A baseline adds `difference`,
            `difference_low`, `difference_high`, `p_value` and `method`.

        Example:
            >>> from lightning_evalkit import Evaluator, summarize
            >>> evaluator = Evaluator(["accuracy", "recall"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> frame = summarize({"ours": evaluator.compute()}).to_pandas()
            >>> frame.pivot(index="model", columns="metric", values="value").loc["ours"].tolist()
            [0.75, 0.5]
        """
        import pandas

        table = long_table(self._content)
        frame = pandas.DataFrame(table.rows(), columns=table.column_names)
        return frame.astype({name: float for name in table.column_names if name not in _NOT_FLOATS})

    def to_csv(self) -> str:
        """The table of `to_pandas` as CSV. This needs no pandas.

        Returns:
            The text. A name that a spreadsheet would run as a formula starts with an apostrophe.

        Example:
            >>> print(summary.to_csv())  # doctest: +SKIP
        """
        return table_csv(long_table(self._content)).decode().replace("\r\n", "\n")

    def to_markdown(self) -> str:
        """The tables and their notes as Markdown, with the best in bold.

        Returns:
            The text.

        Example:
            >>> from lightning_evalkit import Evaluator, summarize
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> print(summarize({"ours": evaluator.compute()}).to_markdown())
            | model | accuracy ↑ |
            | :---- | ---------: |
            | ours  |      0.750 |
        """
        return "\n\n".join(map(aligned_markdown, document_tables(self._content)))

    def to_latex(self) -> str:
        r"""The tables as LaTeX, with the best in bold. The document needs `\usepackage{booktabs}`.

        Returns:
            A `tabular`, and with a baseline a second one, to put into a `table`. The notes follow as comments, to
            write the caption from.

        Example:
            >>> from lightning_evalkit import Evaluator, summarize
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> print(summarize({"ours": evaluator.compute()}).to_latex(), end="")
            \begin{tabular}{lr}
            \toprule
            model & accuracy $\uparrow$ \\
            \midrule
            ours  & 0.750               \\
            \bottomrule
            \end{tabular}
        """
        # Without a last line break, a closing comment would swallow whatever the user appends.
        return "\n\n\\medskip\n".join(map(table_latex, document_tables(self._content))) + "\n"

    def to_html(self) -> str:
        """The tables and their notes as a notebook shows them.

        Returns:
            A piece of HTML without scripts, which takes the colours of the page around it.

        Example:
            >>> Path("results.html").write_text(summary.to_html())  # doctest: +SKIP
        """
        markup = notebook_html(map(table_html, document_tables(self._content)))
        # A piece of a page cannot declare its encoding.
        return markup.encode("ascii", "xmlcharrefreplace").decode()

    def plot(
        self,
        kind: str | None = None,
        ax: Axes | None = None,
        *,
        class_name: str | int | None = None,
        metric: str | None = None,
        group: str | None = None,
    ) -> Figure:
        """Draw all models on shared axes, with a band over each model's seeds or folds. This needs matplotlib.

        Args:
            kind: As for `Report.plot`, such as "roc" or "pr". Without it, an overview.
            ax: The matplotlib axes to draw on. By default, those of a new figure.
            class_name: The class or label whose curves to draw.
            metric: For "threshold" and "slices", the metric to draw.
            group: For "slices", the group to draw.

        Returns:
            The matplotlib figure.

        Example:
            >>> summary.plot("roc").savefig("roc.pdf")  # doctest: +SKIP
        """
        from lightning_evalkit.report.plots.figures import plot_models

        return plot_models(self.reports, kind, ax, class_name=class_name, metric=metric, group=group)
