"""Rank tables, thinned to the curves that a report keeps."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Multiclass
from lightning_evalkit.inputs.thresholds import logit
from lightning_evalkit.report.curves import GRID, Curve
from lightning_evalkit.states.rank_tables import RankTable
from lightning_evalkit.states.sorted_scores import spans

# The points of all curves together, and the limits for one curve. The grid's points come on top.
_TOTAL_POINTS = 2560
_MIN_POINTS = 64
_MAX_POINTS = 512
# Between these two, a probability in float64 gives its logit back to float32's precision.
_LOWEST_LOGIT = -700
_HIGHEST_LOGIT = 18


class _Points(NamedTuple):
    thresholds: np.ndarray
    tp: np.ndarray
    positives_at: np.ndarray
    fp: np.ndarray
    fp_above: np.ndarray


def make_curves(tables: Sequence[RankTable], input_format: InputFormat, score_type: str) -> dict[str, Curve]:
    task = input_format.task
    num_points = min(max(_TOTAL_POINTS // len(tables), _MIN_POINTS), _MAX_POINTS)
    by_class, grids = zip(*(_thin(table, num_points) for table in tables), strict=True)

    # All classes in one pass, as there can be thousands.
    joined = _Points(*(np.concatenate(column) for column in zip(*by_class, strict=True)))
    thresholds = task.ranking_to_probabilities(joined.thresholds, score_type)
    logits = _saturated_logits(joined.thresholds, thresholds) if score_type == "logits" else None
    count_dtype = float if input_format.has_weights else np.int64
    tp, positives_at, fp, fp_above = (column.astype(count_dtype) for column in joined[1:])
    tp_above = tp - positives_at
    class_spans = spans(np.cumsum([0, *(len(points.tp) for points in by_class)]))

    skipped_class = input_format.ignored_class if isinstance(task, Multiclass) else None
    curves = {}
    for index, name in enumerate(input_format.ranked_class_names()):
        if index == skipped_class:
            continue
        span = class_spans[index]
        if grids[index] is not None:
            thresholds[span][grids[index]] = GRID  # The way through logits has rounded them.
        curves[name] = Curve(
            thresholds=thresholds[span],
            tp=tp[span],
            fp=fp[span],
            tp_above=tp_above[span],
            fp_above=fp_above[span],
            positives=float(tables[index].positives),
            negatives=float(tables[index].negatives),
            grid=grids[index],
            logits=None if logits is None else logits[span],
        )
    return curves


def _saturated_logits(ranking_scores: np.ndarray, probabilities: np.ndarray) -> np.ndarray | None:
    """The logits of all thresholds, or None if their probabilities tell them apart."""
    is_saturated = (ranking_scores > _HIGHEST_LOGIT) | (ranking_scores < _LOWEST_LOGIT)
    if not np.isfinite(ranking_scores[is_saturated]).any():
        return None
    # With several classes, only the ranking scores of extreme probabilities are logits.
    return np.where(is_saturated, ranking_scores, logit(probabilities)).astype(ranking_scores.dtype)


def spread_along_curve(tp: np.ndarray, fp: np.ndarray, num_points: int, also: np.ndarray | None = None) -> np.ndarray:
    """About `num_points` indices into a long table, evenly spread along both axes of its ROC curve, and `also`."""
    shares = np.arange(num_points // 2) / (num_points // 2 - 1)
    along_tp = tp.searchsorted(shares * tp[-1])
    along_fp = fp.searchsorted((shares * fp[-1]).astype(fp.dtype))
    # The first few points decide how a precision-recall curve begins.
    parts = [np.arange(num_points // 16), along_tp, along_fp]
    if also is not None:
        parts.append(also)
    indices = np.concatenate(parts)
    indices.sort()
    # np.unique takes several times as long.
    is_new = np.concatenate(([True], indices[1:] != indices[:-1]))
    return indices[is_new]


def _thin(table: RankTable, num_points: int) -> tuple[_Points, np.ndarray | None]:
    """The points to keep, and where the grid's thresholds are among them."""
    points = _Points(table.thresholds, table.tp, table.positives_at, table.fp, table.fp_above)
    grid = table.grid
    size = len(points.tp)
    if size <= 2 * num_points + (0 if grid is None else len(grid)):
        return points, grid
    if grid is None and num_points == _MIN_POINTS:
        kept = _evenly_spaced(size)
    else:
        kept = spread_along_curve(points.tp, points.fp, num_points, grid)
    return _Points(*(column[kept] for column in points)), None if grid is None else kept.searchsorted(grid)


@lru_cache(1024)
def _evenly_spaced(size: int) -> np.ndarray:
    """With hundreds of classes there is no time to search: evenly by positives, and all of both ends."""
    ends = np.arange(6)
    middle = np.linspace(0, size - 1, _MIN_POINTS - 2 * len(ends)).astype(int)
    return np.unique(np.concatenate([ends, middle, size - 1 - ends]))
