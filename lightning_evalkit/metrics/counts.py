"""Metrics that have a value for each class, from its true and false positives and negatives."""

import copy
import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas import counts as formulas
from lightning_evalkit.formulas.averaging import POSITIVE, average
from lightning_evalkit.formulas.counts import Counts
from lightning_evalkit.merging import Merged
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.outcome import ZERO_DIVISION, Outcome
from lightning_evalkit.options import DEFAULT, whole_number
from lightning_evalkit.states.bank import Spec
from lightning_evalkit.states.tallies import ClassCounts, TopCounts


class CountMetric(Metric):
    """Subclass it and write `formula`: thresholds, averaging, sync, slices, intervals and tuning follow."""

    # For a proportion of rows: the attribute of `Counts` that is its denominator.
    _denominator: ClassVar[str | None] = None

    def formula(self, counts: Counts) -> np.ndarray:
        """Elementwise, from the NumPy arrays `counts.tp`, `.fp`, `.fn` and `.tn`. Let 0/0 be NaN."""
        raise NotImplementedError

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        return (ClassCounts(self._cuts(layout)),)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        return self._averaged(self.formula, layout, states[0], self._included(layout, states[0]))

    def _included(self, layout: Layout, counts: Counts) -> np.ndarray:
        """As in scikit-learn: all labels with a counted row, but only the classes that are a target or a prediction."""
        if layout.task == "multilabel":
            return counts.total > 0
        occurs = counts.support + counts.fp > 0 if counts.occurs is None else counts.occurs
        return occurs & _not_ignored(layout)

    def _averaged(
        self, formula: Callable[[Counts], np.ndarray], layout: Layout, counts: Counts, included: np.ndarray
    ) -> Outcome:
        how = self._averaging(layout)
        per_class, undefined = self._filled(formula(counts))
        per_class = np.where(_not_ignored(layout), per_class, np.nan)
        if how is None:
            return Outcome(None, per_class, None, (ZERO_DIVISION, undefined & _not_ignored(layout)))
        if how == "micro":
            value, undefined = self._filled(formula(counts.pooled(included))[..., 0])
        else:
            value = average(per_class, how, counts.support, included)
            undefined = undefined & (np.array([False, True]) if how == POSITIVE else included)
        return Outcome(value, per_class, how, (ZERO_DIVISION, undefined))

    def _filled(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values with `zero_division` for 0/0, and where that deserves a warning."""
        undefined, chosen = np.isnan(values), self.options.zero_division
        return np.where(undefined, chosen or 0.0, values), undefined & (chosen is None)

    def _is_moot(self, merged: Merged) -> bool:
        counts = merged.states[self._needs(merged.layout)[0]]
        if not isinstance(counts, Counts):
            return bool(np.count_nonzero(counts.sum(1)) < 2)
        strict = copy.copy(self)
        strict.options = replace(self.options, zero_division=math.nan)
        none = np.zeros_like(counts.tp)
        value = strict._evaluate(merged.layout, Counts(counts.support, none, none, counts.rest)).value
        return value is not None and bool(np.isnan(value))

    def _closed_form(self, layout: Layout, nested: bool) -> str | None:
        how = self._averaging(layout)
        pooled_rows = how == "micro" and layout.task != "multilabel" and self._denominator != "rest"
        return "wilson" if self._denominator and not nested and (how == POSITIVE or pooled_rows) else None

    def _trials(self, layout: Layout, *states: Any) -> float:
        trials = getattr(states[0], str(self._denominator))
        return float(trials[-1] if self._averaging(layout) == POSITIVE else trials[_not_ignored(layout)].sum())


def _not_ignored(layout: Layout) -> np.ndarray:
    return np.arange(layout.num_classes) != (-1 if layout.ignored_class is None else layout.ignored_class)


class Precision(CountMetric):
    """The share of positive predictions that are right."""

    name = "precision"
    _denominator = "predicted"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.precision(counts)


class Recall(CountMetric):
    """The share of positives that are found."""

    name = "recall"
    _denominator = "support"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.recall(counts)


class Specificity(CountMetric):
    """The share of negatives that are left alone."""

    name = "specificity"
    _denominator = "rest"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.specificity(counts)


class F1Score(CountMetric):
    """The harmonic mean of precision and recall."""

    name = "f1"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.fbeta(counts, 1)


class FBetaScore(CountMetric):
    """Like F1, with recall `beta` times as important as precision."""

    _arguments = ("beta",)

    def __init__(self, task: str | None = None, *, beta: float, **options: Any) -> None:
        super().__init__(task, **options)
        if not (isinstance(beta, numbers.Real) and 0 <= float(beta) < math.inf):
            raise ValueError(f"beta={beta!r} must be a finite number of at least 0, such as 2.")
        self.beta: float = float(beta)
        self.name = f"f{beta:g}"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.fbeta(counts, self.beta)


class Jaccard(CountMetric):
    """Intersection over union."""

    name = "jaccard"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.jaccard(counts)


class Accuracy(CountMetric):
    """The share of rows that are right; of cells for multilabel. Only its own `average` makes it per class."""

    name = "accuracy"
    _arguments = ("top_k",)
    _denominator = "support"
    _inherits_average = False

    def __init__(self, task: str | None = None, *, top_k: int = 1, **options: Any) -> None:
        super().__init__(task, **options)
        self.top_k = whole_number("top_k", top_k, minimum=1) or 1
        if self.top_k > 1:
            self.name = f"top_{self.top_k}_accuracy"
            self._check_top_k(self.options.task or "multiclass", self.options.num_classes or self.top_k)

    def _check_top_k(self, task: str, num_classes: int) -> None:
        if task != "multiclass" or self.top_k > num_classes:
            seen = f"there are {num_classes}" if task == "multiclass" else f"the task is {task}"
            raise ValueError(
                f"top_k={self.top_k} needs a multiclass task with that many classes, but {seen}. Lower it."
            )

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        if self.top_k == 1:
            return super()._needs(layout)
        self._check_top_k(layout.task, layout.num_classes)
        return (TopCounts(k=self.top_k),)

    def _averaging(self, layout: Layout) -> str | None:
        return "micro" if self.options.average == DEFAULT else self.options.average

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        counts = states[0]
        if layout.task == "multilabel":
            outcome = self._averaged(formulas.cell_accuracy, layout, counts, counts.total > 0)
        else:
            outcome = self._averaged(formulas.recall, layout, counts, counts.support > 0)
        if self.options.average != DEFAULT:
            return outcome
        # Per class it would only repeat the recall.
        return Outcome(outcome.value, outcome.per_class if layout.task == "multilabel" else None, None, outcome.doubt)
