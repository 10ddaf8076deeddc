"""A curve cut down to the thresholds that the tab keeps. The counts at each stay exact."""

from typing import Any

import numpy as np

from lightning_evalkit.dashboard.compact import counts, rounded
from lightning_evalkit.report import Curve


def thinned(
    curve: Curve, points: int, digits: int, marks: list[float], applied: tuple[float, ...] | None
) -> dict[str, Any]:
    """Keeps the grid, the thresholds in `marks`, and up to `points` others, rounded to `digits`.

    `applied` is the threshold, tp and fp of the report's own confusion counts, which the curve may lack.
    """
    fixed = np.zeros(len(curve.thresholds), bool)
    if curve.grid is not None:
        fixed[curve.grid] = True
    for mark in marks:
        fixed |= curve.thresholds == mark
    others = np.flatnonzero(~fixed)
    if len(others) > points:
        others = others[np.linspace(0, len(others) - 1, points).round().astype(int)]
    kept = fixed.copy()
    kept[others] = True

    exact = curve.thresholds[kept].astype(np.float64)
    # Downwards, so that the score behind a threshold still lies at or above it.
    short = np.where(fixed[kept], exact, rounded(exact, digits, np.minimum(exact, 1 - exact), np.floor))
    # Rounding must not make two thresholds look alike, or swap them.
    merged = np.diff(short) >= 0
    if merged.any():
        short = np.where(np.isin(short, short[:-1][merged]) | np.isin(short, short[1:][merged]), exact, short)

    tp, fp = curve.tp[kept], curve.fp[kept]
    columns = [short, tp, fp, tp - curve.tp_above[kept], fp - curve.fp_above[kept]]
    if applied is not None and applied[0] not in exact:
        place = np.count_nonzero(exact > applied[0])
        point = (*applied, 0, 0)
        columns = [np.r_[old[:place], new, old[place:]] for old, new in zip(columns, point, strict=True)]
    names = ("tp", "fp", "tp_tied", "fp_tied")
    positives, negatives = counts([curve.positives, curve.negatives])
    return {
        "thresholds": columns[0].tolist(),
        **{name: counts(column) for name, column in zip(names, columns[1:], strict=True)},
        "grid": curve.grid is not None,
        "positives": positives,
        "negatives": negatives,
    }
