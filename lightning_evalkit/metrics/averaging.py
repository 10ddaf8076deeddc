"""The one place where per-class values become one number. A micro average sums the states instead."""

import numpy as np

from lightning_evalkit.inputs.tasks import POSITIVE_CLASS


def average_classes(values: np.ndarray, average: str, support: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Over the last axis, leaving out NaN and the classes that are not `included`."""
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


def fill_zero_division(values: np.ndarray, zero_division: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The values with `zero_division` in place of NaN, and where to warn, which is only if the user left it out."""
    undefined = np.isnan(values)
    filled = np.where(undefined, zero_division or 0.0, values)
    return filled, undefined & (zero_division is None)
