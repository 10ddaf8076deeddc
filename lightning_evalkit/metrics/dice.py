"""The Dice coefficient of each image."""

from typing import Any

import numpy as np

from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.sample_means import indices_of, means_of
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.options import SAMPLES
from lightning_evalkit.report import codes
from lightning_evalkit.states.base import State
from lightning_evalkit.states.sample_scores import EVERY_CLASS, IN_EITHER, IN_TARGET, SampleScores

# By `empty`: which classes of an image get a score, and the score of 0/0.
_EMPTY_RULES = {"skip": (IN_EITHER, None), "skip_empty_target": (IN_TARGET, None), "one": (EVERY_CLASS, 1.0)}


class Dice(Metric):
    """The Dice coefficient, 2 tp / (2 tp + fp + fn), of each image, averaged over the images. Its name is "dice".

    An image's classes are averaged first. So a small lesion counts as much as a large one, which it does not in
    `F1Score`, the Dice coefficient of all pixels together. The value of a class is its mean over the images. An
    image can have any number of dimensions. Samples that are a single pixel each are an error.

    Args:
        task: "binary", "multiclass" or "multilabel". By default the shapes tell it.
        empty: What an image's class counts as if the target lacks it. With "skip" it is 0 if it is predicted, and
            otherwise left out, as in torchmetrics. "skip_empty_target" always leaves it out, as MONAI does by
            default. With "one" it is 0 if it is predicted, and otherwise 1, as with MONAI's `ignore_empty=False`.
        labels: The classes that count, by index or name. Use it to leave out the background.
        average: Over the classes of an image: "macro", "micro", "weighted", or None for one value per class. By
            default it is the value of the positive class for a binary task, and otherwise "macro".
        threshold: The probability from which a score is positive. The default is 0.5.
        **options: The other options of all metrics, such as `num_classes` and `ignore_index`. `__init__` lists them.

    Example:
        One image is perfect, and the lesion in the other is missed:

        >>> from lightning_evalkit import Dice
        >>> Dice(task="binary")(preds=[[1, 1, 1], [0, 0, 0]], target=[[1, 1, 1], [0, 1, 0]]).item()
        0.5
    """

    name = "dice"
    _arguments = ("empty",)

    def __init__(self, task: str | None = None, *, empty: str = "skip", **options: Any) -> None:
        super().__init__(task, **options)
        if not isinstance(empty, str) or empty not in _EMPTY_RULES:
            raise ValueError(f"empty={empty!r} is not supported. Use 'skip', 'skip_empty_target' or 'one'.")
        self.empty = empty

    def required_states(self, input_format: InputFormat) -> tuple[State, ...]:
        scored, zero_division = _EMPTY_RULES[self.empty]
        average = self.average_for(input_format.task)
        state = SampleScores(
            self.thresholds_for(input_format),
            fp_cost=0.5,
            fn_cost=0.5,
            classes=indices_of(self.covered_classes(input_format)),
            average=average if average in ("micro", "weighted") else "macro",
            scored=scored,
            zero_division=zero_division,
        )
        return (state,)

    def from_states(self, input_format: InputFormat, *states: Any) -> MetricValue:
        average = self.average_for(input_format.task)
        value, per_class = means_of(states[0], input_format.counted_classes())
        assert per_class is not None
        undefined = Undefined(codes.ONE_SIDED_CLASS, np.isnan(per_class) & self.covered_classes(input_format))
        return MetricValue(None if average is None else value, per_class, average, undefined)

    def average_for(self, task: Task) -> str | None:
        # It is a mean over the samples in any case.
        return self.default_average(task) if self.options.average == SAMPLES else super().average_for(task)

    def averages_classes(self, task: Task) -> bool:
        return True

    @property
    def is_mean_over_samples(self) -> bool:
        return True

    def needs_whole_samples(self, task: Task) -> bool:
        return True
