"""The test of a difference between two models' means over seeds, where all seeds saw the same samples.

The variance is Obuchowski and Rockette's (1995) for readers and cases, with seeds in the place of readers.
"""

import math
from typing import NamedTuple

import numpy as np

from lightning_evalkit.analysis import statistics
from lightning_evalkit.analysis.comparison import Difference, untested_difference

# Two seeds agree by chance so often that their spread, however small, cannot rule out a large one.
_MAX_DEGREES_WITH_TWO_SEEDS = 2
_NO_SPREAD = 1e-24


class _SeedVariance(NamedTuple):
    """Of one model's mean over its seeds."""

    # From the spread of the seeds' values.
    observed: float
    # The part of it that comes from seeds being right on different samples. A bootstrap of samples has it too.
    from_samples: float
    degrees: int


def difference_of_means(
    a: np.ndarray, b: np.ndarray, covariance: np.ndarray, sample_degrees: float, level: float, method: str
) -> Difference:
    """Student's test of `b.mean() - a.mean()`.

    Args:
        a: The first model's value with each seed. With only one, it is taken as a fixed model.
        b: The same for the second model.
        covariance: Of all these values, those of `a` first, over draws of the samples.
        sample_degrees: The degrees of freedom of `covariance`.
        level: The confidence level.
        method: What the result calls the test.
    """
    mean_a, mean_b = float(a.mean()), float(b.mean())
    difference = mean_b - mean_a
    weights = np.concatenate([np.full(len(a), -1 / len(a)), np.full(len(b), 1 / len(b))])
    over_samples = float(weights @ covariance @ weights)
    blocks = [(a, covariance[: len(a), : len(a)]), (b, covariance[len(a) :, len(a) :])]
    sides = [_seed_variance(values, block) for values, block in blocks if len(values) > 1]
    observed = sum(side.observed for side in sides)
    counted_twice = sum(side.from_samples for side in sides)
    variance = over_samples + max(observed - counted_twice, 0)
    if variance < _NO_SPREAD:
        # No spread at all, as in a handful of samples, is no evidence for a difference or against one.
        return untested_difference(mean_a, mean_b)

    degrees = _degrees(sides, variance, sample_degrees)
    interval = statistics.student_interval(difference, variance, degrees, level)
    p_value = statistics.student_p_value(difference, variance, degrees)
    return Difference(mean_a, mean_b, difference, interval, p_value, method)


def _seed_variance(values: np.ndarray, covariance: np.ndarray) -> _SeedVariance:
    count = len(values)
    between_seeds = (np.trace(covariance) - covariance.sum() / count) / (count - 1)
    return _SeedVariance(float(values.var(ddof=1)) / count, float(between_seeds) / count, count - 1)


def _degrees(sides: list[_SeedVariance], variance: float, sample_degrees: float) -> int:
    """The harmonic mean of the seeds' and the samples' degrees of freedom, weighted by their shares of the variance.

    Satterthwaite's formula squares the shares, and so trusts a few seeds too much when they agree by chance.
    """
    observed = sum(side.observed for side in sides)
    seed_share = min(observed / variance, 1)
    inverse = (1 - seed_share) / sample_degrees
    if observed > _NO_SPREAD:
        welch_degrees = observed**2 / sum(side.observed**2 / side.degrees for side in sides)
        inverse += seed_share / welch_degrees
    degrees = max(1, math.floor(1 / inverse + 1e-9))
    has_two_seeds = any(side.degrees == 1 for side in sides)
    return min(degrees, _MAX_DEGREES_WITH_TWO_SEEDS) if has_two_seeds else degrees
