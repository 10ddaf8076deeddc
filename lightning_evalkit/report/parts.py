"""The records that a report is made of."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Result:
    """One metric. `value` is None with `average=None`; `per_class` follows the report's `class_names`."""

    value: float | None
    per_class: np.ndarray | None = None
    higher_is_better: bool = True
    average: str | None = None
    interval: tuple[float, float] | None = None
    # "wilson", "delong" or "bootstrap"; with no interval, the reason why there is none.
    interval_method: str | None = None
    # How far the value can lie from the exact one, once scores were folded into histograms.
    error_bound: float | None = None
    # False in a slice that lacks what the metric measures, such as positives for recall.
    informative: bool = True
    # The class and options that rebuild a built-in metric, for comparing saved reports.
    recipe: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Confusion:
    """The non-empty cells of a confusion matrix."""

    true: np.ndarray
    predicted: np.ndarray
    count: np.ndarray


@dataclass(frozen=True)
class Mistake:
    """A wrong prediction and the probability that the model gave to it."""

    id: int | str
    true: str
    predicted: str
    confidence: float


@dataclass(frozen=True, eq=False)
class Predictions:
    """Every counted prediction. Tokens and pixels are rows, and a sample's rows are adjacent.

    `target` is `[rows]` classes for multiclass and `[rows, labels]` booleans otherwise; `valid` is
    False where it was `ignore_index`. `scores` are as the model gave them, `predicted` their argmax.
    `weights` has one entry per row; `sample_rows`, `ids` and each of `groups` have one per sample.
    """

    target: np.ndarray
    scores: np.ndarray | None = None
    predicted: np.ndarray | None = None
    valid: np.ndarray | None = None
    weights: np.ndarray | None = None
    sample_rows: np.ndarray | None = None
    ids: np.ndarray | None = None
    groups: dict[str, np.ndarray] = field(default_factory=dict)
