"""What `cross_validate` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_evalkit.messages import counted
from lightning_evalkit.report import Report
from lightning_evalkit.report.html_tables import notebook_html, table_html
from lightning_evalkit.report.table_model import Column, Table, format_count, format_score
from lightning_evalkit.report.text import table_text


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """The result of `cross_validate`. Printing it gives a table with a row for each fold.

    Attributes:
        folds: The `Report` of each held-out fold, with its predictions.
        pooled: The `Report` of all held-out predictions, evaluated as one dataset.
        indices: For each fold, the dataset indices that it held out.
        log_dir: The folder that has the run's reports, logs and checkpoints.
        mean: Each metric's mean over the folds, by name.
        std: Each metric's sample standard deviation over the folds, by name.

    Example:
        >>> result = cross_validate(MyModel, dataset, k=5, trainer={"max_epochs": 10})  # doctest: +SKIP
        >>> result.folds[0]["f1"]  # doctest: +SKIP
        >>> result.pooled.interval("auroc")  # doctest: +SKIP
        >>> first_fold = torch.utils.data.Subset(dataset, result.indices[0])  # doctest: +SKIP
        >>> Report.load(f"{result.log_dir}/pooled.json")  # doctest: +SKIP
    """

    folds: list[Report]
    pooled: Report
    indices: list[np.ndarray]
    log_dir: str

    @property
    def mean(self) -> dict[str, Any]:
        """The mean over the folds, in which each fold counts the same.

        Returns:
            A float for each metric that all folds have, or an array if the metric has several values.

        Example:
            >>> result.mean["auroc"]  # doctest: +SKIP
            0.9931
        """
        return {name: _float_or_array(values.mean(axis=0)) for name, values in self._values_by_metric().items()}

    @property
    def std(self) -> dict[str, Any]:
        """The sample standard deviation over the folds (it divides by k - 1).

        The folds share training data, so it does not give a confidence interval. For one, use `pooled.interval`.

        Returns:
            A float for each metric that all folds have, or an array if the metric has several values.

        Example:
            >>> result.std["auroc"]  # doctest: +SKIP
            0.0052
        """
        return {name: _float_or_array(values.std(axis=0, ddof=1)) for name, values in self._values_by_metric().items()}

    def _values_by_metric(self) -> dict[str, np.ndarray]:
        """For each metric that all folds have, an array whose first axis is the fold."""
        names = [name for name in self.folds[0] if all(name in fold for fold in self.folds)]
        return {name: np.array([fold[name] for fold in self.folds]) for name in names}

    def __repr__(self) -> str:
        return table_text(self._table())

    def _repr_html_(self) -> str:
        return notebook_html([table_html(self._table())])

    def _table(self) -> Table:
        mean = self.mean
        rows = [*self.folds, mean, self.std, self.pooled]
        titles = [*(f"fold {fold}" for fold in range(len(self.folds))), "mean", "std", "pooled"]
        sizes = [row.num_samples if isinstance(row, Report) else None for row in rows]
        columns = [Column(counted(len(self.folds), "fold"), titles), Column("samples", sizes, format_count)]
        for name, value in mean.items():
            if isinstance(value, float):
                columns.append(Column(name, [row.get(name) for row in rows], format_score, placeholder="-"))
        return Table("fold_table", "", columns)


def _float_or_array(value: np.ndarray) -> Any:
    return value if value.ndim else float(value)
