"""Rank tables, thinned to the size that a report keeps."""

from collections.abc import Sequence

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas.ranking import RankTable
from lightning_evalkit.report.curves import GRID, Curve
from lightning_evalkit.states.keys import to_probabilities


def spread_rows(tp: np.ndarray, fp: np.ndarray, most: int) -> np.ndarray:
    """About `most` rows of a long table, evenly spread along both axes of its ROC curve."""
    steps = np.linspace(0, 1, most // 2)
    # The first few rows decide how a precision-recall curve begins.
    rows = [
        np.arange(most // 16),
        tp.searchsorted(steps * tp[-1]),
        fp.searchsorted((steps * fp[-1]).astype(fp.dtype)),
    ]
    return np.unique(np.concatenate(rows).clip(max=len(tp) - 1))


def curves(tables: Sequence[RankTable], layout: Layout, kind: str) -> dict[str, Curve]:
    most = min(max(20_000 // len(tables), 48), 512)
    names = layout.names()[-len(tables) :]
    return {
        name: _curve(table, most, layout, kind)
        for index, (name, table) in enumerate(zip(names, tables, strict=True))
        if index != layout.ignored_class or layout.task == "binary"
    }


def _curve(table: RankTable, most: int, layout: Layout, kind: str) -> Curve:
    tp, grid = table.tp, table.grid
    rows: np.ndarray | slice = slice(None)
    if len(tp) > 2 * most + (0 if grid is None else len(grid)):
        rows = spread_rows(tp, table.fp, most)
        if grid is not None:
            rows = np.union1d(rows, grid)
            grid = rows.searchsorted(grid)
    thresholds = to_probabilities(table.thresholds[rows], layout, kind)
    if grid is not None:
        thresholds[grid] = GRID
    tp, whole = tp[rows], float if layout.weighted else np.int64
    counts = (
        part.astype(whole) for part in (tp, table.fp[rows], tp - table.hits[rows], table.fp_above[rows])
    )
    return Curve(thresholds, *counts, float(table.positives), float(table.negatives), grid)  # type: ignore[call-arg]
