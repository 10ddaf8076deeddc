"""Numbers in a form that is valid JSON and compresses well."""

import math
from typing import Any

import numpy as np


def plain(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity: they become null and the strings that JavaScript's `Number` reads."""
    if value is None or math.isnan(value):
        return None
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return float(value)


def rounded(values: Any, digits: int = 8, size: np.ndarray | None = None, way: Any = np.round) -> np.ndarray:
    """To `digits` significant digits of `size`, which is the values themselves by default."""
    values = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(values if size is None else size))))
        short = way(values * scale) / scale
    return np.where(np.isfinite(short), short, values)


def scores(values: Any) -> list[Any]:
    short = rounded(values)
    return short.tolist() if np.isfinite(short).all() else [plain(value) for value in short.tolist()]


def counts(values: Any) -> list[Any]:
    """Whole counts as they are; those that weights made fractional to ten digits."""
    values = np.asarray(values)
    if values.dtype.kind != "f":
        return values.tolist()
    whole = np.abs(values).max(initial=0) < 2**53 and (values == np.round(values)).all()
    return (values.astype(np.int64) if whole else rounded(values, 10)).tolist()
