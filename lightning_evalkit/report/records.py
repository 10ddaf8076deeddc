"""The small records that a report is made of."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lightning_evalkit.report.curves import Reliability
from lightning_evalkit.report.sample_table import PredictionContext, sample_table

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class EntityResults:
    """A metric of entities for each type. `report.per_class("entity_f1")` gives the values by name.

    Attributes:
        names: The types, such as "PER" for the tags "B-PER" and "I-PER".
        values: The metric's value for each type.
        support: The number of true entities of each type, or the sum of their weights.
        intervals: `[types, 2]`: the ends of each type's interval, if intervals were asked for.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["entity_f1"], num_classes=3, class_names=["O", "B-PER", "I-PER"])
        >>> evaluator.update([[1, 2, 0, 1]], [[1, 2, 0, 0]])
        >>> types = evaluator.compute().results["entity_f1"].entity_types
        >>> types.names, types.support.tolist()
        (['PER'], [1])
    """

    names: list[str]
    values: np.ndarray
    support: np.ndarray
    intervals: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Result:
    """All that a report knows about one metric. Get it from `report.results[name]`.

    Attributes:
        value: The metric's value. It is None with `average=None`.
        per_class: One value for each of the report's `class_names`. It is None if the metric is one number for
            all classes.
        higher_is_better: True for a metric such as accuracy, False for one such as log loss.
        average: How the classes were averaged, such as `"macro"`. It is None if the metric needs no average.
        interval: The confidence interval, `(low, high)`, if one was asked for and is possible.
        interval_method: `"wilson"`, `"delong"`, `"newcombe"`, `"normal bins"`, `"bootstrap"` or `"jackknife"`.
            With units, `"clustered"` comes first. If an interval was asked for and is not possible, this is the reason.
        error_bound: How far `value` can be from the exact value. It is set only if the scores passed
            `max_score_bytes` and were stored as histograms.
        informative: False in a slice that lacks what the metric measures, such as positives for recall.
        recipe: The class name and arguments of a built-in metric. `compare` uses them to compute the metric again
            from a saved report.
        per_class_intervals: `[classes, 2]`: the ends of each class's interval, which are NaN where it has none.
        entity_types: For a metric of entities, its value for each type.
        best_value: Set for a metric where nearer to this value is better, such as 1 for the calibration slope.
            `higher_is_better` then has no meaning.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["recall"])
        >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        >>> result = evaluator.compute().results["recall"]
        >>> result.value, result.per_class.tolist(), result.higher_is_better
        (0.5, [1.0, 0.5], True)
    """

    value: float | None
    per_class: np.ndarray | None = None
    higher_is_better: bool = True
    average: str | None = None
    interval: tuple[float, float] | None = None
    interval_method: str | None = None
    error_bound: float | None = None
    informative: bool = True
    recipe: dict[str, Any] | None = None
    per_class_intervals: np.ndarray | None = None
    entity_types: EntityResults | None = None
    best_value: float | None = None


def merit(result: Result, values: Any) -> Any:
    """Values of this result's metric, changed so that higher is better."""
    if result.best_value is not None:
        return -abs(values - result.best_value)
    return values if result.higher_is_better else -values


@dataclass(frozen=True, eq=False)
class CalibrationQuality:
    """How good the probabilities are. Get it from `report.calibration.before` or `.after`.

    Attributes:
        log_loss: As the metric "log_loss".
        calibration_error: As the metric "calibration_error": 15 bins, and the macro average over labels.
        reliability: The bins of the calibration error.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["accuracy"], temperature=2.0)
        >>> evaluator.update([0.9, 0.9, 0.9, 0.9], [0, 1, 1, 1])
        >>> evaluator.compute().calibration.after.reliability.predicted.round(2).tolist()
        [0.75]
    """

    log_loss: float
    calibration_error: float
    reliability: Reliability


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `report.temperature` does to the probabilities of the report's samples.

    Attributes:
        before: Their quality as the model gave them.
        after: Their quality with the temperature.
        applied: True if the rest of the report has the temperature, as in a test. False if it was fitted on these
            samples, as in validation: the rest of the report is then without it, and `after` is optimistic.
        scores: Whether the model gave `"logits"` or `"probabilities"`.
        uncalibrated_threshold: If both were found on these samples, `report.tuned_threshold` for scores without
            the temperature.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["accuracy"], calibrate="temperature")
        >>> evaluator.update([0.9, 0.9, 0.9, 0.9], [0, 1, 1, 1])
        >>> calibration = evaluator.compute().calibration
        >>> round(calibration.before.calibration_error, 2), round(calibration.after.calibration_error, 2)
        (0.15, 0.0)
    """

    before: CalibrationQuality
    after: CalibrationQuality
    applied: bool
    scores: str
    uncalibrated_threshold: float | list[float] | None = None


@dataclass(frozen=True, eq=False)
class Confusion:
    """The cells of a confusion matrix that are not zero. `report.confusion_matrix` gives the whole matrix.

    Attributes:
        true: The index of each cell's true class.
        predicted: The index of each cell's predicted class.
        count: The number of predictions in each cell, or the sum of their weights.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["accuracy"])
        >>> evaluator.update([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
        >>> cells = evaluator.compute().confusion
        >>> cells.true.tolist(), cells.predicted.tolist(), cells.count.tolist()
        ([0, 1, 1], [0, 0, 1], [2, 1, 1])
    """

    true: np.ndarray
    predicted: np.ndarray
    count: np.ndarray


@dataclass(frozen=True)
class Mistake:
    """One wrong prediction that is worth reviewing. `report.mistakes` lists the 100 with the lowest margins.

    A sample with several tokens, pixels or labels is listed once, with its wrong prediction of the lowest margin.

    Attributes:
        id: The sample's id. If none were given, its index in the dataset, or its position in `evaluate`. With
            `inputs`, a sample whose index is unknown is called "position 17" or "rank 1, position 17".
        true: The name of the true class.
        predicted: The name of the predicted class.
        confidence: The probability that the model gave to its wrong answer.
        margin: The probability of the true class minus the highest of any other, from -1 up. A binary task, and each
            label of a multilabel one, has the two classes "yes" and "no". It is None in reports of the first release.
        image: If `inputs` are images, a thumbnail of the sample, as the bytes of a PNG or JPEG file.
        text: If `inputs` are texts, token ids or vectors, the sample as a text of at most 300 characters.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["accuracy"], class_names=["healthy", "ill"])
        >>> evaluator.update([0.1, 0.4, 0.25, 0.8], [0, 0, 1, 1], ids=["a", "b", "c", "d"])
        >>> mistake = evaluator.compute().mistakes[0]
        >>> mistake.id, mistake.true, mistake.predicted, mistake.confidence, mistake.margin
        ('c', 'ill', 'healthy', 0.75, -0.5)
    """

    id: int | str
    true: str
    predicted: str
    confidence: float
    margin: float | None = field(default=None, compare=False)
    image: bytes | None = field(default=None, compare=False, repr=False)
    text: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, eq=False)
class Predictions:
    """Every prediction that was counted. A report has them with `save_predictions=True`, and from `evaluate`.

    A row is one prediction. A sample is usually one row. A sentence or an image has a row for each token or
    pixel, and those rows are next to each other.

    Attributes:
        target: For a multiclass task, the true class of each row. Otherwise booleans of shape `[rows, labels]`,
            with one label for a binary task.
        scores: The logits or probabilities as the model gave them, `[rows, columns]`. It is None if the model gave
            labels. If a temperature was applied, these are the logits after it.
        predicted: The labels that the model gave, or for a multiclass task the class with the highest score.
        valid: False where the target was masked or `ignore_index`. It has the shape of `target`, or is None if all
            are valid.
        weights: The weight of each row, if weights were given.
        sample_rows: The number of rows of each sample. It is None if each sample is one row.
        ids: The id of each sample, if ids were given. Otherwise its index in the dataset, if the loader showed it.
        groups: For each group name, the value of each sample.
        units: The unit of each sample, if `unit` was given.

    Example:
        >>> from lightning_evalkit import Evaluator
        >>> evaluator = Evaluator(["accuracy"], save_predictions=True)
        >>> evaluator.update([0.25, 0.75], [0, 1], ids=["a", "b"])
        >>> predictions = evaluator.compute().predictions
        >>> predictions.scores.tolist(), predictions.ids.tolist()
        ([[0.25], [0.75]], ['a', 'b'])
    """

    target: np.ndarray
    scores: np.ndarray | None = None
    predicted: np.ndarray | None = None
    valid: np.ndarray | None = None
    weights: np.ndarray | None = None
    sample_rows: np.ndarray | None = None
    ids: np.ndarray | None = None
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    units: np.ndarray | None = None
    # No field, as it is not stored: `with_context` sets it on the copy that a report keeps.
    _context: ClassVar[PredictionContext | None] = None

    def to_pandas(self) -> "pandas.DataFrame":
        """A table with one row for each sample, and the mistakes that are most worth reviewing first. It needs pandas.

        The rows are ordered by `margin`, and equal ones by `id`. A sample with several tokens, pixels or labels is
        shown by its wrong prediction of the lowest margin or, if none is wrong, by the lowest of the right ones.

        Returns:
            A DataFrame with the columns `id`, `unit` if there are units, one for each group, `true`, `predicted`,
            `correct`, `confidence`, `margin` and `loss`. `confidence` is the probability of the predicted class,
            `margin` that of the true class minus the highest of any other, and `loss` the sample's mean log loss.
            These three are NaN if the model gave labels. If samples have several predictions, `errors` counts the
            wrong ones, and `position` says which token or pixel is shown.

        Example:
            >>> from lightning_evalkit import evaluate
            >>> report = evaluate([0.125, 0.875, 0.25], [0, 0, 1], ids=["a", "b", "c"])
            >>> report.predictions.to_pandas()[["id", "true", "predicted", "margin"]]
              id true predicted  margin
            0  b    0         1   -0.75
            1  c    1         0   -0.50
            2  a    0         0    0.75
        """
        if self._context is None:
            raise ValueError("These predictions belong to no report, so their classes are unknown. Use a report's own.")
        return sample_table(array_fields(self), self._context)


def array_fields(predictions: Predictions) -> dict[str, Any]:
    """By name. They are those of a `Batch`."""
    return {part.name: getattr(predictions, part.name) for part in fields(predictions)}


def with_context(predictions: Predictions, context: PredictionContext) -> Predictions:
    """A copy that shares the arrays, and knows what `to_pandas` needs of its report."""
    copy = Predictions(**array_fields(predictions))
    vars(copy)["_context"] = context
    return copy
