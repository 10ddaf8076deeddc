"""Reports as the charts and tables of Weights & Biases."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_evalkit.report import Report
from lightning_evalkit.writers.names import shortened
from lightning_evalkit.writers.publication import Publication
from lightning_evalkit.writers.selection import MATRIX_CLASSES, PR, ROC, curve_classes, most_curves, scope
from lightning_evalkit.writers.tables import MOST_ROWS

# W&B's charts show no more rows than this.
_MOST_POINTS = 10_000
# A table becomes an artifact named after the run and the key, in at most 128 characters.
_LONGEST_KEY = 70


def write_wandb(logger: Any, publication: Publication) -> None:
    media = {f"{key}/{table.name}": _table(table.columns, table.rows) for key, table in publication.tables(MOST_ROWS)}
    for entry in publication.entries:
        media.update((f"{entry.key}/{name}", chart) for name, chart in _charts(entry.report, entry.key))
    # Through the logger, which adds its prefix and the step.
    logger.log_metrics({shortened(key, _LONGEST_KEY): item for key, item in media.items()}, publication.step)


def _charts(report: Report, key: str) -> Iterator[tuple[str, Any]]:
    import wandb

    names = report.class_names
    most = most_curves(report)
    shown = curve_classes(report, most)
    for plot in (ROC, PR) if shown else ():
        rows = []
        for index in shown:
            points = np.column_stack(plot.points(report.curves[names[index]]))
            kept = np.linspace(0, len(points) - 1, min(len(points), _MOST_POINTS // len(shown)))
            rows += [[names[index], *point] for point in points[kept.round().astype(int)].tolist()]
        yield plot.name, _lines(rows, f"{key} {plot.title}{scope(report, shown, most)}", plot.x, plot.y)
    if (bins := report.reliability) is not None and len(bins.count):
        rows = [["model", *point] for point in np.column_stack([bins.predicted, bins.observed]).tolist()]
        rows += [["calibrated", 0.0, 0.0], ["calibrated", 1.0, 1.0]]
        title = f"{key} Reliability"
        yield "reliability_curve", _lines(rows, title, "Predicted probability", "Observed frequency")
    if report.confusion is not None and len(names) <= MATRIX_CLASSES:
        counts = np.ndenumerate(np.asarray(report.confusion_matrix))
        rows = [[names[true], names[predicted], count.item()] for (true, predicted), count in counts]
        columns = ["Actual", "Predicted", "nPredictions"]
        fields, titles = {column: column for column in columns}, {"title": f"{key} Confusion matrix"}
        chart = wandb.plot_table("wandb/confusion_matrix/v1", _table(columns, rows), fields, titles)
        yield "confusion_matrix", chart


def _lines(rows: list[list[Any]], title: str, x: str, y: str) -> Any:
    """The chart that `wandb.plot.roc_curve` makes, which would need every prediction and scikit-learn."""
    import wandb

    columns = ["class", "x", "y"]
    return wandb.plot_table(
        "wandb/area-under-curve/v0",
        _table(columns, rows),
        {column: column for column in columns},
        {"title": title, "x-axis-title": x, "y-axis-title": y},
    )


def _table(columns: list[str], rows: list[list[Any]]) -> Any:
    import wandb

    return wandb.Table(columns=list(columns), data=rows)
