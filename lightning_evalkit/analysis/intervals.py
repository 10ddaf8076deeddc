"""Confidence intervals: each metric takes the cheapest route that is right for it."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis.bootstrap import SampleBootstrap, block_count, content_order, resample_counts
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.formulas import uncertainty
from lightning_evalkit.merging import Dataset, Merged
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.plan import Plan
from lightning_evalkit.report import Result
from lightning_evalkit.states.scores import Ranking

_NOT_KEPT = (
    "resampling needs every sample, and not all were kept. Raise max_score_bytes, or, if later batches have "
    "several rows a sample, start with such a batch"
)


class Interval(NamedTuple):
    bounds: tuple[float, float] | None
    # Or the reason why there is none.
    method: str


def intervals(
    results: Mapping[str, Result], merged: Merged, rows: Batch | None, dataset: Dataset, plan: Plan
) -> dict[str, Interval]:
    """For the whole dataset or one slice; `rows` are its samples, if they were kept."""
    layout, level, seed = merged.layout, plan.analyses.intervals, plan.analyses.seed
    assert level is not None

    @cache
    def order() -> np.ndarray:
        assert rows is not None
        return content_order(rows)

    @cache
    def bootstrap(blocks: int) -> SampleBootstrap:
        assert rows is not None
        return SampleBootstrap(rows, merged, order(), blocks, seed)

    found: dict[str, Interval] = {}
    by_counts: dict[str, Metric] = {}
    for name, result in results.items():
        metric = plan.metrics[name]
        route = plan.interval_route(metric, layout, dataset.nested, sliced=merged is not dataset.whole)
        if reason := _reason_against(result, merged, dataset):
            found[name] = Interval(None, reason)
        elif route == "wilson":
            found[name] = _wilson(metric, result, merged, level)
        elif route == "delong":
            found[name] = _delong(result, merged, level)
        elif route == "counts":
            by_counts[name] = metric
        elif rows is None or dataset.folded:
            found[name] = Interval(None, _NOT_KEPT)
        elif blocks := block_count(metric, layout):
            found[name] = _bootstrapped(result, bootstrap(blocks).replicates(metric), level)
        else:
            found[name] = Interval(None, "its state is too large to resample at this many classes")
    for name, replicates in resample_counts(by_counts, merged, seed).items():
        found[name] = _bootstrapped(results[name], replicates, level)
    return {name: _widened(interval, merged, plan, level) for name, interval in found.items()}


def _widened(interval: Interval, merged: Merged, plan: Plan, level: float) -> Interval:
    """Resampling a flat 0 or 1 shows no spread, yet few samples prove little: bound it as a proportion."""
    if interval.bounds is None or not any(np.allclose(interval.bounds, end, 0, 1e-12) for end in (0, 1)):
        return interval
    counts = merged.states[plan.counts(merged.layout)]
    sizes = counts.support[counts.support > 0] / counts.total.max() * merged.num_samples
    if not len(sizes):
        return interval
    trials = min(sizes.min() * (1 if merged.layout.task == "binary" else len(sizes)), merged.num_samples)
    return Interval(uncertainty.wilson(round(interval.bounds[0]), float(trials), level), "wilson")


def _reason_against(result: Result, merged: Merged, dataset: Dataset) -> str | None:
    if result.value is None:
        return "it has one value per class. Choose an average"
    if not np.isfinite(result.value) or not merged.num_rows:
        return "the metric itself is undefined or infinite"
    if dataset.verdict.flattened:
        return "its rows are flattened tokens or pixels, which are not independent. Pass them as (B, T, C) and (B, T)"
    return "there is only one sample" if merged.num_samples < 2 else None


def _wilson(metric: Metric, result: Result, merged: Merged, level: float) -> Interval:
    trials = metric._trials(merged.layout, *(merged.states[spec] for spec in metric._needs(merged.layout)))
    if not trials:
        return Interval(None, "the metric itself is 0/0")
    return Interval(uncertainty.wilson(result.value or 0, trials, level), "wilson")


def _delong(result: Result, merged: Merged, level: float) -> Interval:
    table, area, slack = merged.states[Ranking()][0], result.value or 0, result.error_bound or 0
    if min(table.positives, table.negatives) < 2:
        return Interval(None, "it needs two positives and two negatives")
    low, high = uncertainty.normal_interval(area, uncertainty.delong_variance(table, area), level)
    return Interval((max(low - slack, 0), min(high + slack, 1)), "delong")


def _bootstrapped(result: Result, replicates: np.ndarray, level: float) -> Interval:
    if (defined := uncertainty.usable(replicates)) is None:
        return Interval(None, "too many resamples lack the rare class that it needs")
    return Interval(uncertainty.bootstrap_interval(result.value or 0, defined, level), "bootstrap")
