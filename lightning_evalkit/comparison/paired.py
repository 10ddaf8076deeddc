"""Is B better than A? Paired tests on two reports of the same samples."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from lightning_evalkit.analysis.bootstrap import SampleBootstrap, block_count
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.comparison.replay import replayed, saved_rows, stored_metrics
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.formulas import uncertainty
from lightning_evalkit.merging import Merged, merge
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics import Accuracy, ConfusionMatrix, registry
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.registry import Metrics
from lightning_evalkit.options import Options
from lightning_evalkit.progress import timed
from lightning_evalkit.report import Report
from lightning_evalkit.report.text import number, table
from lightning_evalkit.states.keys import rank_keys
from lightning_evalkit.states.scores import Ranking
from lightning_evalkit.states.tallies import ClassCounts

_Test = tuple[tuple[float, float], float, str]
_UNDEFINED: _Test = ((math.nan, math.nan), math.nan, "undefined")


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    # b minus a, with its interval and its two-sided p-value.
    difference: float
    interval: tuple[float, float]
    p_value: float
    method: str


class Comparison(dict[str, Difference]):
    """Metric name -> difference. Prints as a table."""

    def __repr__(self) -> str:
        rows = [
            [
                name,
                number(d.a),
                number(d.b),
                f"{d.difference:+.4f}",
                "{:+.4f} to {:+.4f}".format(*d.interval),
                f"{d.p_value:.3g}",
                d.method,
            ]
            for name, d in self.items()
        ]
        return table([["metric", "a", "b", "b - a", "interval", "p-value", "test"], *rows])


class _Side:
    """One model's predictions, evaluated again in the order that pairs them with the other's."""

    def __init__(self, report: Report, rows: Batch, metrics: Metrics, seed: int) -> None:
        self.rows = replace(rows, ids=None, groups={})
        evaluation = replayed([report], [self.rows], metrics, Options(max_score_bytes=2**62))
        dataset = merge(evaluation, Ranks.alone())
        assert dataset is not None
        self.merged: Merged = dataset.whole
        possible = evaluation.plan.possible(self.merged.layout)[0]
        self.metrics = {name: metric for name, metric in possible.items() if not isinstance(metric, ConfusionMatrix)}
        order = np.arange(rows.num_samples)
        self.bootstrap = cache(lambda blocks: SampleBootstrap(rows, dataset.whole, order, blocks, seed))

    def placements(self) -> np.ndarray:
        """For DeLong's test: of each row, the share of its pairs that are in the right order."""
        ranks = self.merged.states[Ranking()][0]
        keys = rank_keys(self.rows, self.merged.layout, self.merged.kind)[:, 0]
        row = (len(ranks.thresholds) - ranks.thresholds[::-1].searchsorted(keys, "right")).clip(0)
        positive, tied, between = (part[row] for part in uncertainty.placements(ranks))
        return np.where(self.rows.target[:, 0], positive, np.where(ranks.thresholds[row] == keys, tied, between))

    def correct(self, name: str) -> np.ndarray:
        (spec,) = self.metrics[name]._needs(self.merged.layout)
        assert isinstance(spec, ClassCounts)
        return (spec.predictions(self.rows, self.merged.layout, self.merged.kind) == self.rows.target).ravel()


def compare(
    a: Report, b: Report, metrics: Metrics | None = None, *, intervals: float = 0.95, seed: int = 0
) -> Comparison:
    """Compare the built-in metrics that both reports have, or else `metrics`, on their saved predictions."""
    analyses = Options.create(intervals=intervals, seed=seed)
    rows_a, rows_b = _paired(a, b)
    comparison = Comparison()
    with timed(), np.errstate(all="ignore"):
        chosen = _common_metrics(a, b, metrics)
        first, second = _Side(a, rows_a, chosen[0], analyses.seed), _Side(b, rows_b, chosen[1], analyses.seed)
        for name in filter(second.metrics.__contains__, first.metrics):
            values = [side.metrics[name]._outcome(side.merged).value for side in (first, second)]
            if values[0] is not None and values[1] is not None:
                before, after = float(values[0]), float(values[1])
                test = _test(name, first, second, after - before, analyses.intervals or 0.95)
                # No spread at all, as in a handful of samples, is no evidence of a difference.
                if test[0][1] - test[0][0] < 1e-12 < abs(after - before):
                    test = _UNDEFINED
                comparison[name] = Difference(before, after, after - before, *test)
    return comparison


def _common_metrics(a: Report, b: Report, asked: Metrics | None) -> tuple[dict[str, Metric], dict[str, Metric]]:
    """A name that both reports have means what it means there."""
    first, second = stored_metrics(a), stored_metrics(b)
    names = [name for name in first if name in second]
    chosen = {} if asked is None else registry.resolve_metrics(asked)
    if asked is not None:
        given = [asked] if isinstance(asked, str | Metric) else asked
        names = [name for name in names if not isinstance(given, Mapping) and name in given]
    elif not names:
        raise ValueError(f"The reports share no built-in metric: {listed(a)} against {listed(b)}. Pass metrics=[...].")
    for name in names:
        meanings = [
            (type(metric).__name__, report.results[name].average, *(getattr(metric, key) for key in metric._arguments))
            for metric, report in ((first[name], a), (second[name], b))
        ]
        if meanings[0] != meanings[1]:
            raise ValueError(
                f"{name!r} is {meanings[0]} in a but {meanings[1]} in b. Pass it as a module in metrics=[...]."
            )
    return chosen | {name: first[name] for name in names}, chosen | {name: second[name] for name in names}


def _paired(a: Report, b: Report) -> tuple[Batch, Batch]:
    first, second = saved_rows(a, "Report a"), saved_rows(b, "Report b")
    if a.flattened or b.flattened:
        raise ValueError(
            "The rows are flattened tokens or pixels, which are not independent. Evaluate them as (B, T, C)."
        )
    advice = "Evaluate both models on the same data, with ids if the order can differ."
    sizes = [f"{each.num_samples:,} {each.task} samples of {len(each.class_names)} classes" for each in (a, b)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"The reports are of different samples: {sizes[0]} against {sizes[1]}. {advice}")
    if first.ids is not None and second.ids is not None:
        ids = [first.ids.astype(str), second.ids.astype(str)]
        if len(unmatched := np.setxor1d(*ids)):
            raise ValueError(
                f"The reports are of different samples: only one has the ids {listed(unmatched.tolist())}. {advice}"
            )
        first, second = first.take(np.argsort(ids[0])), second.take(np.argsort(ids[1]))
    for what, one, other in zip(("rows", "targets", "weights"), _truth(first), _truth(second), strict=True):
        if not np.array_equal(one, other):
            raise ValueError(
                f"The reports are of different samples, or in different orders: their {what} differ. {advice}"
            )
    for name in first.groups.keys() & second.groups.keys():
        if not np.array_equal(first.groups[name].astype(str), second.groups[name].astype(str)):
            raise ValueError(f"The reports are of different samples or orders: group {name!r} differs. {advice}")
    return first, second


def _truth(rows: Batch) -> list[np.ndarray]:
    """What must be equal in two reports, leaving out ignored rows: padding can differ with the batch size."""
    valid = np.ones(rows.target.shape, bool) if rows.valid is None else rows.valid
    counted = valid.reshape(len(valid), -1).any(1)
    weights = np.ones(len(valid)) if rows.weights is None else rows.weights
    return [rows.sample_of_row()[counted], np.where(valid, rows.target, -1)[counted], weights[counted]]


def _test(name: str, first: _Side, second: _Side, difference: float, level: float) -> _Test:
    metric, layout = first.metrics[name], first.merged.layout
    if not math.isfinite(difference):
        return _UNDEFINED
    nested = first.rows.sample_rows is not None or second.rows.sample_rows is not None
    closed_form = None if layout.weighted else metric._closed_form(layout, nested)
    counted = slice(None) if first.rows.valid is None else first.rows.valid.ravel()
    if closed_form == "delong":
        changes, positive = (second.placements() - first.placements())[counted], first.rows.target[counted, 0]
        if min(positive.sum(), (~positive).sum()) < 2:
            return _UNDEFINED
        variance = float(sum(part.var(ddof=1) / len(part) for part in (changes[positive], changes[~positive])))
        interval = uncertainty.normal_interval(difference, variance, level, least=-1)
        return interval, uncertainty.normal_p_value(difference, variance), "delong"
    if closed_form and isinstance(metric, Accuracy):
        before, after = first.correct(name)[counted], second.correct(name)[counted]
        gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
        return (
            uncertainty.paired_share_interval(gained, lost, len(before), level),
            uncertainty.mcnemar(gained, lost),
            "mcnemar",
        )
    if not (blocks := block_count(metric, layout)):
        return _UNDEFINED
    changes = second.bootstrap(blocks).replicates(second.metrics[name]) - first.bootstrap(blocks).replicates(metric)
    if (usable := uncertainty.usable(changes)) is None:
        return _UNDEFINED
    return (
        uncertainty.bootstrap_interval(difference, usable, level),
        uncertainty.bootstrap_p_value(difference, usable),
        "bootstrap",
    )
