"""The formulas of intervals and significance tests. `level` is a confidence level, such as 0.95."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lightning_evalkit.states.rank_tables import RankTable

# With fewer defined replicates than this share, the rest cannot stand for all.
_MIN_DEFINED_REPLICATES = 0.8


def normal_interval(centre: float, variance: float, level: float, lowest: float = 0) -> tuple[float, float]:
    """Clipped to the range from `lowest` to 1."""
    half_width = _z(level) * math.sqrt(variance)
    return max(centre - half_width, lowest), min(centre + half_width, 1.0)


def normal_p_value(difference: float, variance: float) -> float:
    if not variance:
        return 0.0 if difference else 1.0
    return math.erfc(abs(difference) / math.sqrt(2 * variance))


def wilson_interval(proportion: float, trials: float, level: float) -> tuple[float, float]:
    z_squared = _z(level) ** 2
    centre = (proportion * trials + z_squared / 2) / (trials + z_squared)
    spread = max(proportion * (1 - proportion), 0)
    variance = (spread * trials + z_squared / 4) / (trials + z_squared) ** 2
    low, high = normal_interval(centre, variance, level)
    return min(low, proportion), max(high, proportion)


def _z(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


class Placements(NamedTuple):
    """DeLong's placement values: the share of a sample's pairs that are in the right order, for each threshold."""

    of_positive: np.ndarray
    of_tied_negative: np.ndarray
    # For a negative between this threshold and the next higher one.
    of_negative_above: np.ndarray


def placements(table: RankTable) -> Placements:
    tp = table.tp
    return Placements(
        of_positive=1 - (table.fp / 2 + table.fp_above / 2) / table.negatives,
        of_tied_negative=(tp - table.positives_at / 2) / table.positives,
        of_negative_above=(tp - table.positives_at) / table.positives,
    )


def delong_variance(table: RankTable, auroc: float) -> float:
    of_positive, of_tied, of_above = ((values - auroc) ** 2 for values in placements(table))
    tied_negatives = table.fp - table.fp_above
    negatives_above = table.fp_above - np.append(0, table.fp[:-1])
    positive_squares = of_positive @ table.positives_at
    negative_squares = of_tied @ tied_negatives + of_above @ negatives_above
    sides = ((positive_squares, table.positives), (negative_squares, table.negatives))
    return float(sum(squares / (count - 1) / count for squares, count in sides))


def mcnemar_p_value(gained: int, lost: int) -> float:
    """Exact and two-sided. `gained` samples are right in the second model only, and `lost` in the first only."""
    changed = gained + lost
    # Each term of the binomial tail from the one before, in logarithms.
    steps = np.arange(min(gained, lost))
    log_ratios = np.log(changed - steps) - np.log(steps + 1)
    log_terms = np.cumsum(np.append(-changed * math.log(2), log_ratios))
    return min(1.0, 2 * float(np.exp(log_terms).sum()))


def paired_proportion_interval(gained: int, lost: int, trials: int, level: float) -> tuple[float, float]:
    """After Agresti and Min: Wald's interval, with half a sample added to each of the four cells."""
    size = trials + 2
    variance = (gained + lost + 1 - (gained - lost) ** 2 / size) / size**2
    return normal_interval((gained - lost) / size, variance, level, lowest=-1)


def defined_replicates(replicates: np.ndarray) -> np.ndarray | None:
    """The replicates in which the metric is defined, or None if they are too few."""
    defined = replicates[np.isfinite(replicates)]
    return defined if len(defined) >= _MIN_DEFINED_REPLICATES * len(replicates) else None


def bootstrap_interval(value: float, replicates: np.ndarray, level: float) -> tuple[float, float]:
    """Percentiles, moved so that the replicates' mean is `value`: plain ones would double the metric's bias."""
    tail = (1 - level) / 2
    low, high = np.quantile(replicates, [tail, 1 - tail]) + (value - replicates.mean())
    # A metric that stayed within 0 and 1 most likely has these limits.
    if min(replicates.min(), value) >= 0:
        low = max(low, 0)
    if max(replicates.max(), value) <= 1:
        high = min(high, 1)
    return float(min(low, value)), float(max(high, value))


def jackknife_interval(value: float, left_out: np.ndarray, level: float, lowest: float | None) -> tuple[float, float]:
    """Student's interval. `left_out` has the metric's value without each sample, or without each block of them.

    If the metric is known to lie between `lowest` and 1, the interval is made on the logit scale of that range. Near
    an end, the few samples that are wrong say little about how many could be.
    """
    count = len(left_out)
    standard_error = math.sqrt((count - 1) * left_out.var())
    half_width = _student_t(level, count - 1) * standard_error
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


def _student_t(level: float, degrees: int) -> float:
    """The quantile for a two-sided interval, by Fisher's expansion. At 0.95 it is within 0.2% from 3 degrees on."""
    z = _z(level)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    return sum(term / float(degrees) ** power for power, term in enumerate(terms))


def bootstrap_p_value(difference: float, replicates: np.ndarray) -> float:
    as_extreme = np.abs(replicates - replicates.mean()) >= abs(difference) - 1e-12
    return float((as_extreme.sum() + 1) / (len(replicates) + 1))
