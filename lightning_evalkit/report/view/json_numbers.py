"""Numbers in a form that is valid JSON, that JavaScript reads, and that compresses well."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_SCORE_DIGITS = 8
_WEIGHTED_COUNT_DIGITS = 10
# JavaScript's numbers hold every integer below this exactly.
_MAX_SAFE_INTEGER = 2**53


def json_number(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity. They become null, and the strings that JavaScript's `Number` reads."""
    if value is None or math.isnan(value):
        return None
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return float(value)


def json_scores(values: Any) -> list[Any]:
    """The values of metrics, rounded."""
    rounded = round_significant(values, _SCORE_DIGITS)
    if np.isfinite(rounded).all():
        return rounded.tolist()
    return [json_number(value) for value in rounded.tolist()]


def json_counts(values: Any) -> list[Any]:
    """Counts as integers. If sample weights made them fractional, they are rounded floats."""
    counts = np.asarray(values)
    if counts.dtype.kind != "f":
        return counts.tolist()
    if np.abs(counts).max(initial=0) < _MAX_SAFE_INTEGER and (counts == np.round(counts)).all():
        return counts.astype(np.int64).tolist()
    return round_significant(counts, _WEIGHTED_COUNT_DIGITS).tolist()


def round_significant(
    values: Any,
    digits: int,
    magnitudes: np.ndarray | None = None,
    rounding: Callable[[np.ndarray], np.ndarray] = np.round,
) -> np.ndarray:
    """Round each value to `digits` significant digits of its magnitude, which by default is the value itself."""
    exact = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10(np.abs(exact if magnitudes is None else magnitudes)))
        scale = 10.0 ** (digits - 1 - exponents)
        rounded = rounding(exact * scale) / scale
    return np.where(np.isfinite(rounded), rounded, exact)
