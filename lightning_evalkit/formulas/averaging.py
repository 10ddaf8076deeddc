"""The one place where per-class values become one number. A micro average pools the state instead."""

import numpy as np

POSITIVE = "positive class"


def average(values: np.ndarray, how: str, support: np.ndarray, included: np.ndarray) -> np.ndarray:
    """Over the last axis, leaving out NaN and the classes that are not `included`."""
    if how == POSITIVE:
        return values[..., -1]
    weights = (included & ~np.isnan(values)).astype(float)
    if how == "weighted":
        # With no support at all, scikit-learn falls back on the plain mean.
        by_support = weights * support
        weights = np.where(by_support.sum(-1, keepdims=True) > 0, by_support, weights)
    return (np.where(weights > 0, values, 0) * weights).sum(-1) / weights.sum(-1)
