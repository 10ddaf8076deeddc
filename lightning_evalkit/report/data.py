"""The fields of a report, and the methods that look values up in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_evalkit.messages import listed
from lightning_evalkit.report.curves import Curve, DecisionCurve, Reliability
from lightning_evalkit.report.records import Calibration, Confusion, Mistake, Predictions, Result, merit, with_context
from lightning_evalkit.report.sample_table import PredictionContext

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(eq=False, repr=False)
class ReportData(Mapping[str, Any]):
    """The base class of `Report`, whose docstring describes these fields.

    The code that prints, saves or draws a report takes this class, so that `Report` can import that code.
    A new field also needs a line in `schema.py`.
    """

    task: str
    scores: str
    num_samples: int
    num_rows: int
    class_names: list[str]
    support: np.ndarray
    results: dict[str, Result]
    curves: dict[str, Curve] = field(default_factory=dict)
    confusion: Confusion | None = None
    label_confusion: np.ndarray | None = None
    reliability: Reliability | None = None
    ignore_index: int | float | None = None
    flattened: bool = False
    threshold: float | list[float] | None = None
    tuned_threshold: float | list[float] | None = None
    confidence: float | None = None
    slices: dict[str, dict[str, Self]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)
    predictions: Predictions | None = None
    finding_codes: list[str] = field(default_factory=list)
    ids_are_indices: bool = False
    num_units: int | None = None
    aggregate: str | None = None
    temperature: float | None = None
    calibration: Calibration | None = None
    decision_curves: dict[str, DecisionCurve] = field(default_factory=dict)
    tuned_confusion: np.ndarray | None = None

    def __post_init__(self) -> None:
        per_class_arrays = [self.support, *(result.per_class for result in self.results.values())]
        for values in per_class_arrays:
            if values is not None and values.shape != (len(self.class_names),):
                raise ValueError("the report's per-class values do not match its class names")
        attach_predictions(self, self.predictions)

    def __getitem__(self, name: str) -> Any:
        if name == "confusion_matrix":
            matrix = self.confusion_matrix
            if matrix is not None:
                return matrix
        result = self._result(name)
        if result.value is not None:
            return result.value
        return result.per_class if result.entity_types is None else result.entity_types.values

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def per_class(self, name: str) -> dict[str, float]:
        """A metric's value for each class.

        Args:
            name: The name of a metric in this report.

        Returns:
            A dict from class name to value. The value is NaN where the metric is not defined for the class.
            For a metric of entities, the keys are the entity types.

        Raises:
            ValueError: If the metric is one number for all classes, as log loss is.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["recall"], class_names=["healthy", "ill"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> evaluator.compute().per_class("recall")
            {'healthy': 1.0, 'ill': 0.5}
        """
        names, values, _ = self._by_class(name)
        return dict(zip(names, values.tolist(), strict=True))

    @property
    def confusion_matrix(self) -> np.ndarray | None:
        """The confusion matrix, with true classes in rows and predicted classes in columns.

        For a multilabel task its shape is `[labels, 2, 2]`. With more than 1,024 classes it is None. To raise
        that limit to 4,096, add `"confusion_matrix"` to the metrics.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
            >>> evaluator.compute().confusion_matrix.tolist()
            [[2, 0], [1, 1]]
        """
        if self.confusion is None:
            return self.label_confusion
        num_classes = len(self.class_names)
        matrix = np.zeros((num_classes, num_classes), self.confusion.count.dtype)
        matrix[self.confusion.true, self.confusion.predicted] = self.confusion.count
        return matrix

    def interval(self, name: str, class_name: str | int | None = None) -> tuple[float, float]:
        """A metric's confidence interval, at the level that the option `intervals` gave.

        Args:
            name: The name of a metric in this report.
            class_name: For the interval of one class: its name or its index, or an entity type.

        Returns:
            The two ends, `(low, high)`.

        Raises:
            ValueError: If the metric has no interval. The message says why.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["accuracy"], intervals=0.95)
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8] * 25, [0, 0, 1, 1] * 25)
            >>> low, high = evaluator.compute().interval("accuracy")
            >>> print(f"{low:.2f} to {high:.2f}")
            0.66 to 0.82
        """
        if class_name is not None:
            return self._interval_of_class(name, class_name)
        result = self._result(name)
        if result.interval is None:
            reason = result.interval_method or "none was asked for. Pass intervals=0.95"
            raise ValueError(f"{name!r} has no interval: {reason}.")
        return result.interval

    def slice(self, group: str, value: str | int) -> Self:
        """The report of one slice: the samples that have one value of a group.

        Args:
            group: One of the names that were given in `groups`.
            value: One of that group's values.

        Returns:
            A report with the same metrics and without curves.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1], groups={"site": ["A", "B", "A", "B"]})
            >>> evaluator.compute().slice("site", "A")["accuracy"]
            0.5
        """
        slices = self._slices_of(group)
        # A tensor or a NumPy scalar stands for its Python value.
        key = str(value.item() if hasattr(value, "item") else value)
        if key not in slices:
            raise KeyError(f"No counted sample has {group} = {value!r}. Seen: {listed(slices, 20)}.")
        return slices[key]

    def worst_slice(self, group: str, name: str) -> tuple[str, float] | None:
        """The slice of a group in which a metric is worst.

        Slices that lack what the metric measures, such as positives for recall, are left out.

        Args:
            group: One of the names that were given in `groups`.
            name: The name of a metric in this report.

        Returns:
            The group's value, as text, and the metric in that slice. None if no slice has a value.

        Example:
            >>> from lightning_evalkit import Evaluator
            >>> evaluator = Evaluator(["accuracy"])
            >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1], groups={"site": ["A", "B", "A", "B"]})
            >>> evaluator.compute().worst_slice("site", "accuracy")
            ('A', 0.5)
        """
        candidates = []
        for slice_name, slice_report in self._slices_of(group).items():
            result = slice_report.results.get(name)
            if result is not None and result.value is not None and result.informative:
                candidates.append((slice_name, result.value))
        overall = self._result(name)
        return min(candidates, key=lambda candidate: merit(overall, candidate[1]), default=None)

    def _by_class(self, name: str) -> tuple[list[str], np.ndarray, np.ndarray | None]:
        """The names, values and intervals of a metric's classes or entity types."""
        result = self._result(name)
        if result.entity_types is not None:
            return result.entity_types.names, result.entity_types.values, result.entity_types.intervals
        if result.per_class is None:
            raise ValueError(
                f"{name!r} is one number for all classes and has no per-class values. Use report[{name!r}]."
            )
        return self.class_names, result.per_class, result.per_class_intervals

    def _interval_of_class(self, name: str, class_name: str | int) -> tuple[float, float]:
        names, _, intervals = self._by_class(name)
        if isinstance(class_name, str) and class_name in names:
            index = names.index(class_name)
        elif isinstance(class_name, int | np.integer) and 0 <= class_name < len(names):
            index = int(class_name)
        else:
            raise KeyError(f"{name!r} has no class {class_name!r}. It has {listed(names, 20)}.")
        if intervals is not None and not np.isnan(intervals[index]).any():
            return float(intervals[index, 0]), float(intervals[index, 1])
        result = self._result(name)
        if not self.confidence:
            reason = "none was asked for. Pass intervals=0.95"
        elif intervals is not None:
            reason = "too few samples have this class or are predicted as it"
        elif result.interval is None and result.value is not None:
            reason = str(result.interval_method)
        else:
            reason = "there are too many classes, or the samples took more than max_score_bytes"
        raise ValueError(f"{name!r} has no interval for {names[index]!r}: {reason}.")

    def _result(self, name: str) -> Result:
        if name not in self.results:
            raise KeyError(f"The report has no metric {name!r}. It has {listed(self.results, 30)}.")
        return self.results[name]

    def _slices_of(self, group: str) -> dict[str, Self]:
        if group not in self.slices:
            known = listed(self.slices) or "none: pass groups={'site': ...} with each batch"
            raise KeyError(f"The report has no group {group!r}. It has {known}.")
        return self.slices[group]


def attach_predictions(report: ReportData, predictions: Predictions | None) -> None:
    """Make them the report's, and tell them what their table needs to know."""
    if predictions is not None:
        context = PredictionContext(report.task, report.scores, report.class_names, _thresholds_for_scores(report))
        report.predictions = with_context(predictions, context)


def _thresholds_for_scores(report: ReportData) -> np.ndarray | None:
    """As logits, if the scores are."""
    if report.threshold is None:
        return None
    are_logits = report.scores == "logits"
    # A recipe has tuned thresholds exactly, while `threshold` has only their probabilities.
    for result in report.results.values():
        if result.recipe and result.recipe.get("tuned"):
            probabilities, logits = result.recipe["tuned"]
            return np.array(logits if are_logits else probabilities)
    probabilities = np.atleast_1d(np.array(report.threshold, float))
    with np.errstate(all="ignore"):
        return np.log(probabilities) - np.log(1 - probabilities) if are_logits else probabilities


def scalar_results(report: ReportData) -> dict[str, Result]:
    """The results that are one number, which are all but those with `average=None`."""
    return {name: result for name, result in report.results.items() if result.value is not None}


def per_class_values(report: ReportData) -> dict[str, np.ndarray]:
    """The per-class array of each metric that has one."""
    return {name: result.per_class for name, result in report.results.items() if result.per_class is not None}


def metric_drop(baseline: ReportData, report: ReportData, metric: str) -> float:
    """How much worse a metric is in `report` than in `baseline`. It is negative if the metric is better."""
    result = baseline.results[metric]
    return float(merit(result, baseline[metric]) - merit(result, report[metric]))
