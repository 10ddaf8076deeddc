"""Rank tables, thinned to the size that a report keeps."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas.ranking import RankTable
from lightning_evalkit.report.curves import GRID, Curve
from lightning_evalkit.states.keys import to_probabilities
from lightning_evalkit.states.positives import spans

_FEWEST_POINTS = 64


def spread_rows(tp: np.ndarray, fp: np.ndarray, most: int, also: np.ndarray | None = None) -> np.ndarray:
    """About `most` rows of a long table, evenly spread along both axes of its ROC curve, and `also` these."""
    steps = np.arange(most // 2) / (most // 2 - 1)
    # The first few rows decide how a precision-recall curve begins.
    parts = [np.arange(most // 16), tp.searchsorted(steps * tp[-1]), fp.searchsorted((steps * fp[-1]).astype(fp.dtype))]
    rows = np.concatenate(parts if also is None else [*parts, also])
    rows.sort()
    return rows[np.concatenate(([True], rows[1:] != rows[:-1]))]


@lru_cache(1024)
def _even_rows(count: int) -> np.ndarray:
    """With hundreds of classes there is no time to search: evenly by positives, and all of both ends."""
    ends = np.arange(6)
    return np.unique(
        np.concatenate([ends, np.linspace(0, count - 1, _FEWEST_POINTS - 12).astype(int), count - 1 - ends])
    )


def curves(tables: Sequence[RankTable], layout: Layout, kind: str) -> dict[str, Curve]:
    most = min(max(2560 // len(tables), _FEWEST_POINTS), 512)
    columns, grids = zip(*(_thinned(table, most) for table in tables), strict=True)
    # One pass for all classes, as there can be thousands.
    keys, *counts = (np.concatenate(column) for column in zip(*columns, strict=True))
    thresholds = to_probabilities(keys, layout, kind)
    tp, hits, fp, fp_above = (column.astype(float if layout.weighted else np.int64) for column in counts)
    parts = (thresholds, tp, fp, tp - hits, fp_above)
    places = spans(np.cumsum([0, *(len(column[0]) for column in columns)]))
    found = {}
    for index, name in enumerate(layout.names()[-len(tables) :]):
        table, span, grid = tables[index], places[index], grids[index]
        if grid is not None:
            thresholds[span][grid] = GRID
        if index != layout.ignored_class or layout.task == "binary":
            at, tp, fp, tp_above, fp_above = (part[span] for part in parts)
            found[name] = Curve(at, tp, fp, tp_above, fp_above, float(table.positives), float(table.negatives), grid)
    return found


def _thinned(table: RankTable, most: int) -> tuple[list[np.ndarray], np.ndarray | None]:
    columns, grid = [table.thresholds, table.tp, table.hits, table.fp, table.fp_above], table.grid
    if len(table.hits) <= 2 * most + (0 if grid is None else len(grid)):
        return columns, grid
    searched = grid is not None or most > _FEWEST_POINTS
    rows = spread_rows(columns[1], table.fp, most, grid) if searched else _even_rows(len(table.hits))
    return [column[rows] for column in columns], None if grid is None else rows.searchsorted(grid)
