"""The two ways to draw a `Curve`, which figures and W&B's charts share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lightning_evalkit.report import Curve


@dataclass(frozen=True)
class CurveType:
    """A ROC curve or a precision-recall curve.

    Attributes:
        name: The name in keys and file names.
        title: The title of the figure.
        x_label: The label of the horizontal axis.
        y_label: The label of the vertical axis.
        points: Gives the x and y values of a curve.
        area_metric: The name of the metric that is the area under the curve.
        area_label: That metric's heading in the legend.
        has_diagonal: Whether the figure shows the diagonal that a random model would give.
    """

    name: str
    title: str
    x_label: str
    y_label: str
    points: Callable[[Curve], tuple[np.ndarray, np.ndarray]]
    area_metric: str
    area_label: str
    has_diagonal: bool


ROC = CurveType(
    name="roc_curve",
    title="ROC",
    x_label="False-positive rate",
    y_label="True-positive rate",
    points=Curve.roc,
    area_metric="auroc",
    area_label="AUROC",
    has_diagonal=True,
)
PRECISION_RECALL = CurveType(
    name="pr_curve",
    title="Precision-recall",
    x_label="Recall",
    y_label="Precision",
    points=Curve.pr,
    area_metric="average_precision",
    area_label="AP",
    has_diagonal=False,
)
