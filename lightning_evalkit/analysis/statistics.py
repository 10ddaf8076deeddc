"""The formulas of intervals and significance tests. `level` is a confidence level, such as 0.95."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

# With fewer defined replicates than this share, the rest cannot stand for all.
_MIN_DEFINED_REPLICATES = 0.8


def normal_interval(centre: float, variance: float, level: float, lowest: float = 0) -> tuple[float, float]:
    """Clipped to the range from `lowest` to 1."""
    half_width = z_value(level) * math.sqrt(variance)
    return max(centre - half_width, lowest), min(centre + half_width, 1.0)


def normal_p_value(difference: float, variance: float) -> float:
    if not variance:
        return 0.0 if difference else 1.0
    return math.erfc(abs(difference) / math.sqrt(2 * variance))


def student_interval(centre: float, variance: float, degrees: float, level: float) -> tuple[float, float]:
    half_width = float(student_t(level, degrees)) * math.sqrt(variance)
    return centre - half_width, centre + half_width


def student_p_value(difference: float, variance: float, degrees: float) -> float:
    """Two-sided. With t = sqrt(degrees) * tan(angle), the density of the angle is a power of its cosine."""
    if not variance or degrees > 1e6:
        return normal_p_value(difference, variance)
    start = math.atan(abs(difference) / math.sqrt(variance * degrees))
    stop = min(math.pi / 2, start + 12 / math.sqrt(degrees))
    nodes, weights = np.polynomial.legendre.leggauss(64)
    angles = start + (nodes + 1) / 2 * (stop - start)
    constant = math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(math.pi)
    return min(1.0, constant * (stop - start) * float(weights @ np.cos(angles) ** (degrees - 1)))


def wilson_interval(proportion: Any, trials: Any, level: float) -> tuple[Any, Any]:
    """Of numbers, or of arrays."""
    z = z_value(level)
    centre = (proportion * trials + z**2 / 2) / (trials + z**2)
    spread = np.maximum(proportion * (1 - proportion), 0)
    half_width = z * np.sqrt(spread * trials + z**2 / 4) / (trials + z**2)
    return np.clip(centre - half_width, 0, proportion), np.clip(centre + half_width, proportion, 1)


def z_value(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def mcnemar_p_value(gained: int, lost: int) -> float:
    """Exact and two-sided. `gained` samples are right in the second model only, and `lost` in the first only."""
    changed = gained + lost
    # Each term of the binomial tail from the one before, in logarithms.
    steps = np.arange(min(gained, lost))
    log_ratios = np.log(changed - steps) - np.log(steps + 1)
    log_terms = np.cumsum(np.append([-changed * math.log(2)], log_ratios))
    return min(1.0, 2 * float(np.exp(log_terms).sum()))


def clustered_mcnemar_p_value(net_gains: np.ndarray) -> float:
    """Obuchowski's (1998) test. `net_gains` has, for each cluster, the rows gained minus the rows lost."""
    count = len(net_gains)
    return normal_p_value(float(net_gains.sum()), float(net_gains @ net_gains) * count / (count - 1))


def paired_proportion_interval(gained: int, lost: int, trials: int, level: float) -> tuple[float, float]:
    """After Agresti and Min: Wald's interval, with half a sample added to each of the four cells."""
    size = trials + 2
    variance = (gained + lost + 1 - (gained - lost) ** 2 / size) / size**2
    return normal_interval((gained - lost) / size, variance, level, lowest=-1)


def defined_replicates(replicates: np.ndarray) -> np.ndarray:
    """`[replicates, ...]`, with NaN for those in which the metric is undefined, and for all if those are too many."""
    is_defined = np.isfinite(replicates)
    return np.where(is_defined & (is_defined.mean(0) >= _MIN_DEFINED_REPLICATES), replicates, np.nan)


def bootstrap_interval(value: Any, replicates: np.ndarray, level: float, stretch: Any = 1) -> tuple[Any, Any]:
    """Percentiles, moved so that the replicates' mean is `value`: plain ones would double the metric's bias.

    The replicates are the first axis, and those that are NaN are left out. `stretch` widens the interval.
    """
    tail = (1 - level) / 2
    low, high = value + stretch * (np.nanquantile(replicates, [tail, 1 - tail], axis=0) - np.nanmean(replicates, 0))
    # A metric that stayed within 0 and 1 most likely has these limits.
    low = np.where(np.minimum(np.nanmin(replicates, 0), value) >= 0, np.maximum(low, 0), low)
    high = np.where(np.maximum(np.nanmax(replicates, 0), value) <= 1, np.minimum(high, 1), high)
    return np.minimum(low, value), np.maximum(high, value)


def jackknife_interval(value: float, left_out: np.ndarray, level: float, lowest: float | None) -> tuple[float, float]:
    """Student's interval. `left_out` has the metric's value without each sample, or without each block of them.

    If the metric is known to lie between `lowest` and 1, the interval is made on the logit scale of that range. Near
    an end, the few samples that are wrong say little about how many could be.
    """
    count = len(left_out)
    standard_error = math.sqrt((count - 1) * left_out.var())
    half_width = float(student_t(level, count - 1)) * standard_error
    if lowest is None:
        return value - half_width, value + half_width
    span = 1 - lowest
    share = (value - lowest) / span
    if not 1e-12 < share < 1 - 1e-12:
        return min(max(value - half_width, lowest), value), max(min(value + half_width, 1.0), value)
    odds = share / (1 - share)
    factor = math.exp(min(half_width / span / (share * (1 - share)), 100))
    low, high = (lowest + span * end / (1 + end) for end in (odds / factor, odds * factor))
    return min(low, value), max(high, value)


def student_t(level: float, degrees: Any) -> np.ndarray:
    """The quantile for a two-sided interval, by Fisher's expansion. At 0.95 it is within 0.2% from 3 degrees on.

    Fewer degrees count as 2 or 1, which have exact formulas.
    """
    z = z_value(level)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    degrees = np.asarray(degrees, float)
    expansion = sum(term / np.maximum(degrees, 3) ** power for power, term in enumerate(terms))
    few = np.where(degrees < 2, math.tan(math.pi * level / 2), level * math.sqrt(2 / (1 - level**2)))
    return np.where(degrees < 3, few, expansion)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's correction for several tests. Those that are NaN do not count."""
    tested = np.flatnonzero(~np.isnan(p_values))
    ascending = tested[np.argsort(p_values[tested])]
    corrected = p_values.copy()
    factors = np.arange(len(tested), 0, -1)
    corrected[ascending] = np.maximum.accumulate(p_values[ascending] * factors).clip(max=1)
    return corrected


def bootstrap_p_value(difference: float, replicates: np.ndarray) -> float:
    as_extreme = np.abs(replicates - replicates.mean()) >= abs(difference) - 1e-12
    return float((as_extreme.sum() + 1) / (len(replicates) + 1))
