"""Picks the best threshold from the rank tables."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas import counts as formulas
from lightning_evalkit.formulas.averaging import POSITIVE
from lightning_evalkit.formulas.counts import Counts
from lightning_evalkit.formulas.ranking import RankTable
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.messages import listed
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.counts import CountMetric
from lightning_evalkit.metrics.outcome import Outcome
from lightning_evalkit.metrics.registry import by_name
from lightning_evalkit.options import Options
from lightning_evalkit.report.curves import GRID

_CONSTRAINT = re.compile(r"\s*(?:(precision|recall|specificity)\s*>=|(fpr)\s*<=)\s*(\d*\.?\d+(?:e-\d+)?)\s*")
_ROWS_AT_ONCE = 2**16
_SATURATED_LOGIT = 30


@dataclass(frozen=True, eq=False)
class Tuning:
    cuts: Thresholds
    outcomes: dict[str, Outcome]
    notes: dict[str, str]


@dataclass(frozen=True, eq=False)
class Goal:
    """Make the first of `metrics` best, while `bound` holds for the rate called `constrained`."""

    text: str
    metrics: dict[str, Metric]
    constrained: str | None = None
    bound: float = 0

    @classmethod
    def parse(cls, text: str, known: Mapping[str, Metric], options: Options) -> Goal:
        def find(name: str) -> Metric:
            return known[name] if name in known else by_name(name)._configured(options, None)

        advice = (
            "Give a count metric such as 'f1', or 'precision>=0.9', 'recall>=0.9', 'specificity>=0.9' or 'fpr<=0.01'."
        )
        if (match := _CONSTRAINT.fullmatch(text)) and float(match[3]) <= 1:
            rate = match[1] or match[2]
            names = ("precision" if rate == "recall" else "recall", "specificity" if rate == "fpr" else rate)
            return cls(text, {name: find(name) for name in names}, rate, float(match[3]))
        try:
            metric = find(text)
        except ValueError:
            raise ValueError(f"tune_threshold={text!r} is not understood. {advice}") from None
        if not isinstance(metric, CountMetric):
            raise ValueError(f"tune_threshold={text!r} is no metric of true and false positives. {advice}")
        return cls(text, {text: metric})

    def tune(
        self, tables: Sequence[RankTable], layout: Layout, kind: str, default: Thresholds, untuned: Counts
    ) -> Tuning:
        """A label without positives or without negatives keeps its `default` threshold and its `untuned` counts."""
        defaults = default.logits if kind == "logits" else default.probabilities
        values = np.broadcast_to(defaults, len(tables)).copy()
        parts = np.array([part[-len(tables) :] for part in (untuned.tp, untuned.fp, untuned.fn, untuned.tn)])
        names, skipped, unmet = layout.names()[-len(tables) :], [], []
        for index, table in enumerate(tables):
            if not (table.positives and table.negatives):
                skipped.append(names[index])
                continue
            values[index], parts[:, index], met = self._best(table, layout)
            unmet += [names[index]] * (not met)
        counts = Counts(*parts).as_binary() if layout.task == "binary" else Counts(*parts)
        notes = {}
        if skipped:
            notes["untuned"] = (
                f"The threshold of {listed(skipped)} is not tuned: it needs a positive and a negative target."
            )
        if unmet:
            notes["unmet"] = (
                f"No threshold of {listed(unmet)} reaches {self.text}, so the closest one was taken. Ask for less."
            )
        outcomes = {name: metric._evaluate(layout, counts) for name, metric in self.metrics.items()}
        if self.constrained and layout.task == "binary":
            # The constraint is on the positive class, whatever the evaluation's average.
            outcomes = {
                name: Outcome(np.asarray(o.per_class)[-1], o.per_class, POSITIVE) for name, o in outcomes.items()
            }
        if extreme := [name for name, value in zip(names, values, strict=True) if value > _SATURATED_LOGIT]:
            notes["extreme"] = (
                f"The best threshold of {listed(extreme)} never fires, or is too near 1 to write as a probability. "
                "The callback applies it exactly, but report.tuned_threshold as a threshold can give other counts."
            )
        return Tuning(Thresholds.at(values, kind), outcomes, notes)

    def _best(self, table: RankTable, layout: Layout) -> tuple[float, np.ndarray, bool]:
        """The threshold, its tp, fp, fn and tn, and whether the constraint holds. Of equals, the highest wins."""
        # Between two positives a lower threshold only adds false positives. The last candidate never fires.
        rows = np.flatnonzero(table.hits)
        tp, fp = np.append(table.tp[rows], 0), np.append(table.fp[rows], 0.0)
        shortfall, merit = np.empty((2, len(tp)))
        for start in range(0, len(tp), _ROWS_AT_ONCE):
            span = slice(start, start + _ROWS_AT_ONCE)
            shortfall[span], merit[span] = self._judge(table.counts_at(tp[span], fp[span]), layout)
        closest = np.flatnonzero(shortfall == shortfall.min())
        best = closest[np.argmax(merit[closest])]
        counts = table.counts_at(tp[best, None], fp[best, None])
        threshold = _inside_gap(table, rows[best]) if best < len(rows) else np.inf
        return threshold, np.ravel([counts.tp, counts.fp, counts.fn, counts.tn]), not shortfall[best]

    def _judge(self, counts: Counts, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """For each candidate: by how much it misses the constraint, and how good it is."""
        if self.constrained is None:
            metric = next(iter(self.metrics.values()))
            if layout.task == "binary":
                outcome = metric._evaluate(layout, counts.as_binary())
            else:
                outcome = metric._evaluate(replace(layout, num_classes=1), counts)
            values = outcome.value if outcome.value is not None else np.asarray(outcome.per_class)[:, -1]
            return np.zeros(len(values)), np.nan_to_num(values if metric.higher_is_better else -values, nan=-np.inf)
        if self.constrained == "fpr":
            missing = counts.fp / counts.rest - self.bound
        else:
            missing = self.bound - getattr(formulas, self.constrained)(counts)
        merit = formulas.precision(counts) if self.constrained == "recall" else formulas.recall(counts)
        return np.nan_to_num(missing[:, 0].clip(0), nan=np.inf), np.nan_to_num(merit[:, 0], nan=-np.inf)


def _inside_gap(table: RankTable, row: int) -> float:
    """The middle of the thresholds known to give this row's counts, so that a new positive just below is kept."""
    below = slice(row + 1, row + 1 + len(GRID))
    same = np.logical_and.accumulate((table.hits[below] == 0) & (table.fp[below] == table.fp[row]))
    lower = table.thresholds[below][same & np.isfinite(table.thresholds[below])]
    highest = float(table.thresholds[row])
    return (highest + float(lower[-1])) / 2 if len(lower) and np.isfinite(highest) else highest
