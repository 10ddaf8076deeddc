"""The reports of several loaders, side by side."""

from lightning_evalkit.report.data import metric_drop
from lightning_evalkit.report.html_tables import notebook_html, table_html
from lightning_evalkit.report.report import Report
from lightning_evalkit.report.tables import condition_table
from lightning_evalkit.report.text import table_text


class Conditions(dict[str, Report]):
    """A dict from loader name to `Report`. The callback gives one for a stage that has several loaders.

    It prints as one table, which shows how far each loader's metrics drop from those of the first loader.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> clean, noisy = Evaluator(["accuracy"]), Evaluator(["accuracy"])
        >>> clean.update([0.1, 0.4, 0.6, 0.8], [0, 0, 1, 1])
        >>> noisy.update([0.1, 0.4, 0.3, 0.8], [0, 0, 1, 1])
        >>> Conditions(clean=clean.compute(), noisy=noisy.compute())
        loader  samples  accuracy    drop
        clean         4    1.0000
        noisy         4    0.7500  0.2500
    """

    def drop(self, loader: str, metric: str) -> float:
        """How much worse a metric is on one loader than on the first loader.

        Args:
            loader: The name of a loader.
            metric: The name of a metric.

        Returns:
            A positive number if the loader is worse, also for a metric where lower is better. A negative number if
            the loader is better.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> clean, noisy = Evaluator(["accuracy"]), Evaluator(["accuracy"])
            >>> clean.update([0.1, 0.4, 0.6, 0.8], [0, 0, 1, 1])
            >>> noisy.update([0.1, 0.4, 0.3, 0.8], [0, 0, 1, 1])
            >>> Conditions(clean=clean.compute(), noisy=noisy.compute()).drop("noisy", "accuracy")
            0.25
        """
        first_report = next(iter(self.values()))
        return metric_drop(first_report, self[loader], metric)

    def __repr__(self) -> str:
        if not self:
            return "no reports"
        return table_text(condition_table(self, detailed=False))

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        return notebook_html([table_html(condition_table(self, detailed=False))])
