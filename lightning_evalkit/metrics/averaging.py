"""The one place where per-class values become one number. A micro average sums the states instead."""

from collections.abc import Callable

import numpy as np

from lightning_evalkit.counts import Counts
from lightning_evalkit.inputs.tasks import POSITIVE_CLASS
from lightning_evalkit.metrics.value import MetricValue, Undefined
from lightning_evalkit.options import SAMPLES
from lightning_evalkit.report import codes

NO_SAMPLES_AVERAGE = (
    "average='samples' is for precision, recall, the F-scores, Jaccard and Dice. Give any other metric an average of "
    "its own, as in AUROC(average='macro')"
)


def average_classes(values: np.ndarray, average: str, support: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Over the last axis, leaving out NaN and the classes that are not `included`."""
    if average == SAMPLES:
        raise ValueError(f"{NO_SAMPLES_AVERAGE}.")
    if average == POSITIVE_CLASS:
        return values[..., -1]
    weights = (included & ~np.isnan(values)).astype(float)
    if average == "weighted":
        by_support = weights * support
        # With no support at all, scikit-learn falls back on the plain mean.
        has_support = by_support.sum(-1, keepdims=True) > 0
        weights = np.where(has_support, by_support, weights)
    weighted_values = np.where(weights > 0, values, 0) * weights
    return weighted_values.sum(-1) / weights.sum(-1)


def average_counts(
    formula: Callable[[Counts], np.ndarray],
    counts: Counts,
    average: str | None,
    zero_division: float | None,
    covered: np.ndarray,
    included: np.ndarray,
) -> MetricValue:
    """`formula` for each class, and its average over those `included`. Without an average, those `covered` warn."""
    per_class, warn_about = fill_zero_division(formula(counts), zero_division)
    value = None
    if average is None:
        warn_about = warn_about & covered
    elif average == "micro":
        of_all_classes = formula(counts.summed(included))[..., 0]
        value, warn_about = fill_zero_division(of_all_classes, zero_division)
    else:
        value = average_classes(per_class, average, counts.support, included)
        warn_about = warn_about & (covered if average == POSITIVE_CLASS else included)
    return MetricValue(value, per_class, average, Undefined(codes.ZERO_DIVISION, warn_about))


def fill_zero_division(values: np.ndarray, zero_division: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The values with `zero_division` in place of NaN, and where to warn, which is only if the user left it out."""
    undefined = np.isnan(values)
    filled = np.where(undefined, zero_division or 0.0, values)
    return filled, undefined & (zero_division is None)
