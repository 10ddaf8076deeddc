"""What every task can answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from lightning_evalkit.arrays import Array
from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.thresholds import Thresholds

# The average that scikit-learn calls "binary".
POSITIVE_CLASS = "positive class"


@dataclass(frozen=True)
class Task(ABC):
    """The methods with a body here suit tasks in which a row has exactly one class."""

    # The number of labels for a multilabel task, and 2 for a binary one.
    num_classes: int

    name: ClassVar[str]
    # What messages call a class.
    class_noun: ClassVar[str] = "class"
    class_noun_plural: ClassVar[str] = "classes"
    default_average: ClassVar[str] = "macro"
    # Whether a threshold turns scores into predictions. If not, the argmax does.
    uses_threshold: ClassVar[bool]

    @property
    def num_ranked_classes(self) -> int:
        """The classes that are ranked, each against the rest. A binary task ranks its positive class only."""
        return self.num_classes

    @property
    def labels_per_row(self) -> int:
        return 1

    def ignored_class(self, ignore_index: int | str | None) -> int | None:
        """The class that `ignore_index` names, if it names one."""
        if isinstance(ignore_index, int) and 0 <= ignore_index < self.num_classes:
            return ignore_index
        return None

    def label_name(self, class_names: list[str], column: int, value: int) -> str:
        """What to call a target or prediction that has this `value` in this `column`."""
        return class_names[value]

    # Reading and checking

    @abstractmethod
    def target_as_rows(self, target: Array, preds: Array, class_axis: int | None, num_rows: int) -> Array:
        """The user's target in the shape of `Batch.target`. `preds` still has the user's shape."""

    @property
    @abstractmethod
    def num_label_values(self) -> int:
        """A label is a whole number from 0 to one less than this."""

    @abstractmethod
    def cast_labels(self, labels: Array) -> Array:
        """Checked labels in the type of `Batch.target`."""

    @abstractmethod
    def label_rule(self, argument: str, low: float, high: float) -> tuple[str, list[str]]:
        """The rule for labels, and possible fixes for bad ones from `low` to `high` in "preds" or "target"."""

    @abstractmethod
    def top_classes(self, scores: Array) -> Array | None:
        """`Batch.predicted`, for these scores."""

    @abstractmethod
    def unusable_scores(self, scores: Array, predicted: Array | None) -> dict[str, Array]:
        """Masks of the "nan" scores and the "infinite" rows, unless there clearly are none."""

    # From scores to predictions and probabilities

    @abstractmethod
    def predict(self, batch: Batch, thresholds: Thresholds | None, score_type: str) -> Array:
        """The predicted labels, shaped like the target."""

    @abstractmethod
    def class_scores(self, batch: Batch, score_type: str) -> Array:
        """`[rows, ranked classes]` scores, still logits or probabilities."""

    @abstractmethod
    def probabilities(self, class_scores: Tensor, score_type: str) -> Tensor:
        """The probability of each of `class_scores`."""

    @abstractmethod
    def calibration_pairs(self, batch: Batch, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The stated probabilities and whether they came true, each `[rows, labels_per_row]`."""

    @abstractmethod
    def confidence_and_margin(
        self, batch: Batch, predicted: Array, cells: tuple[Array, Array], score_type: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of the wrong predictions in these rows and columns of the target, as `Mistake` defines them."""

    @abstractmethod
    def margin_order(self, batch: Batch, score_type: str) -> Tensor:
        """On a device, `[rows, labels_per_row]` numbers in the order of the wrong predictions' margins.

        Unlike the margins themselves, those of confident mistakes are not rounded to one value.
        """

    # Ranking

    @abstractmethod
    def ranking_scores(self, batch: Batch, score_type: str) -> Array:
        """`[rows, ranked classes]` numbers in the order of the probabilities, but never rounded to 0 or 1."""

    @abstractmethod
    def ranking_to_probabilities(self, ranking_scores: np.ndarray, score_type: str) -> np.ndarray: ...

    @abstractmethod
    def probabilities_to_ranking(self, probabilities: np.ndarray, score_type: str) -> np.ndarray: ...

    @abstractmethod
    def positive_cells(self, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and the ranked class of each positive target. For a target on the CPU."""

    @abstractmethod
    def positive_mask(self, target: Tensor) -> Tensor:
        """`[rows, ranked classes]`: True for each positive target."""

    # Counting

    @abstractmethod
    def add_counts(self, total: Array, batch: Batch, predicted: Array) -> None:
        """Add a batch to `total`, `[4, ranked classes]`: true positives, predictions, targets and one more row."""

    @abstractmethod
    def read_counts(self, total: np.ndarray, has_weights: bool) -> Counts:
        """The counts of every class, from a `total` that can have leading axes."""

    def for_all_classes(self, counts: Counts) -> Counts:
        """From the counts of the ranked classes to those of all classes."""
        return counts

    def present_classes(self, counts: Counts) -> np.ndarray:
        """The classes that an average covers. As in scikit-learn: those that are a target or a prediction."""
        return counts.support + counts.fp > 0 if counts.occurs is None else counts.occurs

    def accuracy_terms(self, counts: Counts) -> tuple[np.ndarray, np.ndarray]:
        """For each class, the right predictions and all predictions that accuracy looks at."""
        return counts.tp, counts.support
