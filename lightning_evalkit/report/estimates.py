"""Table cells that hold a value with its spread, and that can be marked as the best."""

import math
from dataclasses import dataclass

from lightning_evalkit.report.table_model import Column


@dataclass(frozen=True)
class Estimate:
    """One metric of one model, as in `summary.estimates["ours"]["f1"]`.

    Attributes:
        value: The mean over the seeds or folds, or the value of a single report.
        std: The sample standard deviation over the seeds or folds. It is None for a single report.
        interval: The confidence interval of a single report, `(low, high)`, if it has one.
        best: True if no other model of the summary is better.

    Example:
        >>> from lightning_evalkit import Evaluator, summarize
        >>> evaluator = Evaluator(["accuracy"])
        >>> evaluator.update([0.6, 0.9], [0, 1])
        >>> summarize({"ours": evaluator.compute()}).estimates["ours"]["accuracy"]
        Estimate(value=0.5, std=None, interval=None, best=False)
    """

    value: float
    std: float | None = None
    interval: tuple[float, float] | None = None
    best: bool = False


def format_estimate(estimate: Estimate, digits: int) -> str:
    """`0.912 ± 0.004` or `0.912 [0.890, 0.931]`. The value is what comes before the first space."""
    if math.isnan(estimate.value):
        return "-"
    text = f"{estimate.value:.{digits}f}"
    if estimate.std is not None and math.isfinite(estimate.std):
        return f"{text} ± {estimate.std:.{digits}f}"
    if estimate.interval is not None:
        low, high = estimate.interval
        return f"{text} [{low:.{digits}f}, {high:.{digits}f}]"
    return text


def split_best(column: Column) -> list[tuple[str, str]]:
    """Each cell's text in two parts: that to show in bold, which is empty unless the cell is the best, and the rest."""
    parts = []
    for cell, text in zip(column.values, column.texts(), strict=True):
        value, space, spread = text.partition(" ")
        parts.append((value, space + spread) if isinstance(cell, Estimate) and cell.best else ("", text))
    return parts


def is_left_aligned(column: Column) -> bool:
    """Text is, and so are values with spreads of different lengths: then the values line up."""
    if column.format is None:
        return True
    cells = zip(column.values, column.texts(), strict=True)
    spreads = {len(text.partition(" ")[2]) for cell, text in cells if isinstance(cell, Estimate)}
    return len(spreads) > 1
