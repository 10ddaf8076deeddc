"""Metrics of the order of the scores, whatever the threshold."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas import ranking as formulas
from lightning_evalkit.formulas.averaging import POSITIVE, average
from lightning_evalkit.formulas.ranking import RankTable
from lightning_evalkit.merging import Merged
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.outcome import FOLDED, ONE_SIDED, ZERO_DIVISION, Outcome
from lightning_evalkit.options import fraction
from lightning_evalkit.states.bank import Spec
from lightning_evalkit.states.scores import Ranking


class _Columns(NamedTuple):
    """`[..., classes]` each."""

    values: np.ndarray
    support: np.ndarray
    negatives: np.ndarray
    # None unless the scores were folded.
    bounds: np.ndarray | None


class _RankMetric(Metric):
    """Each class against the rest. A binary task has the positive class only, whatever the average."""

    _ranks = True

    def _formula(self, table: RankTable) -> np.ndarray:
        raise NotImplementedError

    def _bound(self, table: RankTable) -> np.ndarray | None:
        return None

    def _averaging(self, layout: Layout) -> str | None:
        return POSITIVE if layout.task == "binary" else super()._averaging(layout)

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        if self._averaging(layout) != "micro":
            return (Ranking(),)
        if layout.ignored_class is not None:
            raise ValueError(
                f"{self.name} with average='micro' pools all classes, so it cannot leave out ignore_index="
                f"{layout.ignored_class}. Use average='macro' or 'weighted'."
            )
        return (Ranking(), Ranking("pooled"))

    def _columns(self, tables: Iterable[RankTable]) -> _Columns:
        # In one pass, as a bootstrap makes its tables one at a time.
        rows = [
            (
                self._formula(table),
                table.positives,
                table.negatives,
                None if table.dropped_bits is None else self._bound(table),
            )
            for table in tables
        ]
        values, support, negatives, bounds = zip(*rows, strict=True)
        return _Columns(
            np.array(values).T,
            np.array(support).T,
            np.array(negatives).T,
            None if bounds[0] is None else np.array(bounds),
        )

    def _defined(self, layout: Layout, columns: _Columns) -> tuple[np.ndarray, str, np.ndarray]:
        """The values to report, and the cause and places of a warning."""
        return columns.values, ONE_SIDED, np.isnan(columns.values)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        how, columns = self._averaging(layout), self._columns(states[0])
        per_class, cause, undefined = self._defined(layout, columns)
        if layout.ignored_class is not None and layout.task == "multiclass":
            undefined[..., layout.ignored_class] = False
        if how is None:
            return Outcome(None, per_class, None, (cause, undefined), columns.bounds)
        values, support, bounds = per_class, columns.support, columns.bounds
        if how == "micro":
            pooled = self._columns(states[1])
            support, bounds = pooled.support, pooled.bounds
            values, cause, undefined = self._defined(layout, pooled)
            undefined = undefined[..., 0]
        elif how == POSITIVE:
            per_class = np.concatenate([np.full_like(values, np.nan), values], -1)
            undefined = np.concatenate([np.zeros_like(undefined), undefined], -1)
        included = ~np.isnan(values)
        bound = None if bounds is None else average(bounds, how, support, included)
        return Outcome(average(values, how, support, included), per_class, how, (cause, undefined), bound)


class AUROC(_RankMetric):
    """The area under the ROC curve: how often a positive outscores a negative.

    `max_fpr` gives the standardised partial area. `multi_class="ovo"` averages over pairs of classes.
    """

    _arguments = ("max_fpr", "multi_class")

    def __init__(
        self, task: str | None = None, *, max_fpr: float | None = None, multi_class: str = "ovr", **options: Any
    ) -> None:
        super().__init__(task, **options)
        if multi_class not in ("ovr", "ovo"):
            raise ValueError(f"multi_class={multi_class!r} is not known. Use 'ovr' or 'ovo'.")
        if max_fpr is not None and (not fraction("max_fpr", max_fpr) or multi_class == "ovo"):
            raise ValueError(f"max_fpr={max_fpr} must be above 0, and needs multi_class='ovr'.")
        self.max_fpr, self.multi_class = max_fpr, multi_class
        self.name = "auroc_ovo" if multi_class == "ovo" else f"auroc_at_fpr_{max_fpr:g}" if max_fpr else "auroc"

    def _formula(self, table: RankTable) -> np.ndarray:
        return formulas.auroc(table) if self.max_fpr is None else formulas.partial_auroc(table, self.max_fpr)

    def _bound(self, table: RankTable) -> np.ndarray | None:
        return formulas.auroc_error_bound(table) * formulas.partial_scale(self.max_fpr or 1)

    @property
    def _curve_points(self) -> int:
        # The whole area is smooth enough for a coarse curve.
        return 128 if self.max_fpr is None else super()._curve_points

    def _closed_form(self, layout: Layout, nested: bool) -> str | None:
        return "delong" if layout.task == "binary" and self.max_fpr is None and not nested else None

    def _pairwise(self, layout: Layout) -> bool:
        return self.multi_class == "ovo" and layout.task != "binary"

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        if not self._pairwise(layout):
            return super()._needs(layout)
        how = self._averaging(layout)
        if layout.task == "multilabel" or how == "micro":
            raise ValueError(
                f"auroc_ovo is for multiclass tasks with average='macro' or 'weighted', but this one is {layout.task} "
                f"with average={how!r}. Use auroc."
            )
        return (Ranking("balanced"), Ranking()) if how == "weighted" else (Ranking("balanced"),)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        # A class's mean area against each other class is its area against the rest, with all classes weighing the same.
        outcome = super()._evaluate(layout, *states)
        if not self._pairwise(layout):
            return outcome
        assert outcome.per_class is not None
        if outcome.error_bound is not None:
            return Outcome(np.array(np.nan), doubt=(FOLDED, np.array(True)))
        if outcome.average != "weighted":
            return outcome
        against_rest, support, *_ = self._columns(states[1])
        value = formulas.weighted_pairwise_auroc(outcome.per_class, against_rest, support)
        return Outcome(value, outcome.per_class, "weighted", outcome.doubt)


class AveragePrecision(_RankMetric):
    """The mean of the precisions at each positive's score: the area under the precision-recall steps."""

    name = "average_precision"

    def _formula(self, table: RankTable) -> np.ndarray:
        return formulas.average_precision(table)

    def _is_moot(self, merged: Merged) -> bool:
        return not any(table.positives for table in merged.states[Ranking()])

    def _defined(self, layout: Layout, columns: _Columns) -> tuple[np.ndarray, str, np.ndarray]:
        if layout.task == "multiclass":
            return super()._defined(layout, columns)
        # scikit-learn counts a label without positives as 0.
        undefined, chosen = np.isnan(columns.values) & (columns.negatives > 0), self.options.zero_division
        return np.where(undefined, chosen or 0.0, columns.values), ZERO_DIVISION, undefined & (chosen is None)


class RecallAtPrecision(_RankMetric):
    """The highest recall of a threshold whose precision is at least `min_precision`; 0 if there is none."""

    _arguments = ("min_precision",)

    def __init__(self, task: str | None = None, *, min_precision: float, **options: Any) -> None:
        super().__init__(task, **options)
        self.min_precision = fraction("min_precision", min_precision)
        self.name = f"recall_at_precision_{min_precision:g}"

    def _formula(self, table: RankTable) -> np.ndarray:
        return formulas.recall_at_precision(table, self.min_precision)


class RecallAtFPR(_RankMetric):
    """The highest recall of a threshold whose false-positive rate is at most `max_fpr`."""

    _arguments = ("max_fpr",)

    def __init__(self, task: str | None = None, *, max_fpr: float, **options: Any) -> None:
        super().__init__(task, **options)
        self.max_fpr = fraction("max_fpr", max_fpr)
        self.name = f"recall_at_fpr_{max_fpr:g}"

    def _formula(self, table: RankTable) -> np.ndarray:
        return formulas.recall_at_fpr(table, self.max_fpr)
