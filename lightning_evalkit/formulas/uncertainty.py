"""Intervals and tests that have a closed form."""

import math
from statistics import NormalDist

import numpy as np

from lightning_evalkit.formulas.ranking import RankTable


def normal_interval(centre: float, variance: float, level: float, least: float = 0) -> tuple[float, float]:
    reach = NormalDist().inv_cdf((1 + level) / 2) * math.sqrt(variance)
    return max(centre - reach, least), min(centre + reach, 1.0)


def normal_p_value(difference: float, variance: float) -> float:
    if not variance:
        return float(not difference)
    return math.erfc(abs(difference) / math.sqrt(2 * variance))


def wilson(share: float, trials: float, level: float) -> tuple[float, float]:
    extra = NormalDist().inv_cdf((1 + level) / 2) ** 2
    centre = (share * trials + extra / 2) / (trials + extra)
    variance = (max(share * (1 - share), 0) * trials + extra / 4) / (trials + extra) ** 2
    low, high = normal_interval(centre, variance, level)
    return min(low, share), max(high, share)


def placements(table: RankTable) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The share of its pairs that a sample has in the right order, for each threshold of the table.

    In turn: a positive at it, a negative at it, and a negative between it and the threshold above.
    """
    tp = table.tp
    positive = 1 - (table.fp / 2 + table.fp_above / 2) / table.negatives
    return positive, (tp - table.hits / 2) / table.positives, (tp - table.hits) / table.positives


def delong_variance(table: RankTable, area: float) -> float:
    positive, tied, between = ((part - area) ** 2 for part in placements(table))
    of_negatives = tied @ (table.fp - table.fp_above) + between @ (table.fp_above - np.append(0, table.fp[:-1]))
    sides = ((positive @ table.hits, table.positives), (of_negatives, table.negatives))
    return float(sum(squares / (count - 1) / count for squares, count in sides))


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value of this many samples that only one of two models has right."""
    changed, fewer = gained + lost, np.arange(min(gained, lost))
    log_terms = np.cumsum(np.append(-changed * math.log(2), np.log(changed - fewer) - np.log(fewer + 1)))
    return min(1.0, 2 * float(np.exp(log_terms).sum()))


def paired_share_interval(gained: int, lost: int, trials: int, level: float) -> tuple[float, float]:
    """After Agresti and Min: Wald's interval, with half a sample added to each of the four cells."""
    size = trials + 2
    variance = (gained + lost + 1 - (gained - lost) ** 2 / size) / size**2
    return normal_interval((gained - lost) / size, variance, level, least=-1)


def usable(replicates: np.ndarray) -> np.ndarray | None:
    """Those in which the metric is defined, unless they are too few to stand for all."""
    defined = replicates[np.isfinite(replicates)]
    return defined if len(defined) >= 0.8 * len(replicates) else None


def bootstrap_interval(value: float, replicates: np.ndarray, level: float) -> tuple[float, float]:
    """Percentiles, moved so that the replicates' mean is `value`: plain ones would double the metric's bias."""
    tail = (1 - level) / 2
    low, high = np.quantile(replicates, [tail, 1 - tail]) + (value - replicates.mean())
    low = max(low, 0) if min(replicates.min(), value) >= 0 else low
    high = min(high, 1) if max(replicates.max(), value) <= 1 else high
    return float(min(low, value)), float(max(high, value))


def bootstrap_p_value(difference: float, replicates: np.ndarray) -> float:
    as_far = np.abs(replicates - replicates.mean()) >= abs(difference) - 1e-12
    return float((as_far.sum() + 1) / (len(replicates) + 1))
