"""Metrics that are a mean over samples: their value, and what an interval needs without the samples themselves."""

from typing import NamedTuple

import numpy as np

from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.states.sample_scores import ScoreSums


class SampleMean(NamedTuple):
    """A mean of scores from 0 to 1. Each field is one number, or one per class. NaN where there are too few samples."""

    mean: np.ndarray
    # Of the mean, and not of one sample.
    variance: np.ndarray
    # Kish's effective sample size. Without weights, the samples that have a score.
    effective_samples: np.ndarray


def sample_means(metric: Metric, merged: MergedState) -> tuple[SampleMean, SampleMean | None]:
    """For a metric that `is_mean_over_samples`: the whole mean, and those of the classes if it has any."""
    (state,) = metric.required_states(merged.input_format)
    sums: ScoreSums = merged.states[state]
    with np.errstate(all="ignore"):
        mean = sums.wx / sums.w
        effective_samples = np.where(sums.w > 0, sums.w**2 / sums.ww, 0)
        squared_deviations = (sums.wwxx - 2 * mean * sums.wwx + mean**2 * sums.ww).clip(0)
        # Without weights this is the usual s^2 / n.
        variance = squared_deviations / sums.w**2 * effective_samples / (effective_samples - 1)
    variance = np.where(effective_samples > 1 + 1e-9, variance, np.nan)
    columns = (mean, variance, effective_samples)
    overall = SampleMean(*(column[..., -1] for column in columns))
    has_classes = mean.shape[-1] > 1
    return overall, SampleMean(*(column[..., :-1] for column in columns)) if has_classes else None


def means_of(sums: ScoreSums, not_ignored: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The whole mean, and that of each class if there is one. They are NaN where no sample has a score."""
    means = sums.wx / sums.w
    has_classes = means.shape[-1] > 1
    return means[..., -1], np.where(not_ignored, means[..., :-1], np.nan) if has_classes else None


def indices_of(covered: np.ndarray) -> tuple[int, ...] | None:
    """A mask of the classes, in the form of `SampleScores.classes`."""
    return None if covered.all() else tuple(np.flatnonzero(covered).tolist())
