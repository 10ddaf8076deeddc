"""Metrics of all classes at once."""

from typing import Any

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas import counts as formulas
from lightning_evalkit.formulas.counts import Counts
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.counts import CountMetric
from lightning_evalkit.metrics.outcome import ZERO_DIVISION, Outcome
from lightning_evalkit.states.bank import Spec
from lightning_evalkit.states.tallies import ClassCounts, ConfusionCounts, WholeSamples

MOST_CONFUSION_CLASSES = 4096


def _matrix_obstacle(task: str | None, num_classes: int | None) -> str | None:
    if task == "multilabel" or num_classes is None or num_classes <= MOST_CONFUSION_CLASSES:
        return None
    return (
        f"a confusion matrix of {num_classes:,} classes would take {num_classes**2 * 8 / 2**20:,.0f} MiB, and the "
        f"limit is {MOST_CONFUSION_CLASSES:,} classes. Use the per-class precision and recall, or merge classes"
    )


class _Agreement(CountMetric):
    """`formula` reduces the class axis. Each label of a multilabel task is a binary task, and they are averaged."""

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        counts = states[0]
        if layout.task == "multilabel":
            return self._averaged(
                lambda own: self.formula(own.two_sided()), layout, counts, self._included(layout, counts)
            )
        return self._whole(self.formula(counts))

    def _whole(self, values: np.ndarray) -> Outcome:
        value, undefined = self._filled(values)
        return Outcome(value, doubt=(ZERO_DIVISION, undefined))


class BalancedAccuracy(_Agreement):
    """The mean recall of the classes that occur."""

    name = "balanced_accuracy"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.balanced_accuracy(counts)


class MCC(_Agreement):
    """Matthews' correlation between predictions and targets."""

    name = "mcc"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.mcc(counts)


class CohenKappa(_Agreement):
    """Agreement beyond chance. `weighting="linear"` or `"quadratic"` is for ordered classes."""

    name = "kappa"
    _arguments = ("weighting",)

    def __init__(self, task: str | None = None, *, weighting: str | None = None, **options: Any) -> None:
        super().__init__(task, **options)
        if weighting not in (None, "linear", "quadratic"):
            raise ValueError(f"weighting={weighting!r} is not known. Use 'linear', 'quadratic' or None.")
        self.weighting = weighting
        if weighting:
            self.name = f"kappa_{weighting}"

    def formula(self, counts: Counts) -> np.ndarray:
        return formulas.kappa(counts)

    def _uses_matrix(self, layout: Layout) -> bool:
        # Between two classes all weightings are the same.
        return self.weighting is not None and layout.task == "multiclass"

    def _obstacle(self, layout: Layout) -> str | None:
        return _matrix_obstacle(layout.task, layout.num_classes) if self._uses_matrix(layout) else None

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        return (ConfusionCounts(),) if self._uses_matrix(layout) else super()._needs(layout)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        if not self._uses_matrix(layout):
            return super()._evaluate(layout, *states)
        return self._whole(formulas.weighted_kappa(states[0], 1 if self.weighting == "linear" else 2))


class ExactMatch(Metric):
    """The share of samples with every label, token or pixel right."""

    name = "exact_match"

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        return (WholeSamples(self._cuts(layout)),)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        return Outcome(states[0][..., 0] / states[0][..., 1])

    def _closed_form(self, layout: Layout, nested: bool) -> str | None:
        return "wilson"

    def _trials(self, layout: Layout, *states: Any) -> float:
        return float(states[0][1])


class ConfusionMatrix(Metric):
    """Counts with the true classes in rows; `[labels, 2, 2]` for multilabel."""

    name = "confusion_matrix"

    def __init__(self, task: str | None = None, **options: Any) -> None:
        super().__init__(task, **options)
        if obstacle := _matrix_obstacle(task, self.options.num_classes):
            raise ValueError(f"There is no confusion_matrix: {obstacle}.")

    def _obstacle(self, layout: Layout) -> str | None:
        return _matrix_obstacle(layout.task, layout.num_classes)

    def _needs(self, layout: Layout) -> tuple[Spec, ...]:
        return (ConfusionCounts() if layout.task == "multiclass" else ClassCounts(self._cuts(layout)),)

    def _evaluate(self, layout: Layout, *states: Any) -> Outcome:
        if layout.task == "multiclass":
            return Outcome(states[0])
        matrices = states[0].matrices().astype(ClassCounts().dtype(layout))
        return Outcome(matrices[..., -1, :, :] if layout.task == "binary" else matrices)
