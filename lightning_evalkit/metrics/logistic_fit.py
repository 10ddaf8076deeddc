"""Logistic regressions of the outcome on the logit, by maximum likelihood, from the moments in `LogitMoments`.

Each bin is replaced by two weighted points that have its first four moments (Gauss quadrature), and the regression is
fitted on those. One more Newton step then adds the last two moments. Its size tells whether the bins were narrow
enough.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from lightning_evalkit.inputs.thresholds import sigmoid
from lightning_evalkit.states.logit_moments import BIN_CENTRES

_MAX_STEPS = 100
# Newton's method squares its error, so a step this small leaves none.
_LAST_STEP = 1e-8
# Logits that are closer than this share of their bin's width count as equal.
_RESOLUTION = 1e-6
_BIN_WIDTHS = np.gradient(BIN_CENTRES)
# If the last two moments move a result by more than this, its sixth digit is in doubt.
_LARGEST_SAFE_CORRECTION = 1e-4
_FITS_AT_ONCE = 128


class Fit(NamedTuple):
    """Each is shaped like the leading axes of the moments."""

    # NaN where no finite value is best.
    value: np.ndarray
    is_approximate: np.ndarray


class _WeightedLogits(NamedTuple):
    """Each is `[fits, points]`, or broadcasts to that."""

    logits: np.ndarray
    weights: np.ndarray
    # 1 for a positive and -1 for a negative.
    signs: np.ndarray
    bins: np.ndarray
    # What the two points of a bin miss of its fourth and fifth central moment, shared out by their weights.
    missed_fourth: np.ndarray
    missed_fifth: np.ndarray
    bin_means: np.ndarray


def fit_slope(moments: np.ndarray) -> Fit:
    """`b` in `logit(outcome) = a + b * logit`, for moments of shape `[..., 2, bins, moments]`."""
    return _in_chunks(_slope, moments)


def fit_intercept(moments: np.ndarray) -> Fit:
    """`a` in `logit(outcome) = a + logit`, for moments of shape `[..., 2, bins, moments]`."""
    return _in_chunks(_intercept, moments)


def _in_chunks(fit: Callable[[_WeightedLogits], Fit], moments: np.ndarray) -> Fit:
    leading_shape = moments.shape[:-3]
    flat = moments.reshape(-1, *moments.shape[-3:])
    with np.errstate(all="ignore"):
        fits = [fit(_to_points(flat[start : start + _FITS_AT_ONCE])) for start in range(0, len(flat), _FITS_AT_ONCE)]
    return Fit(*(np.concatenate(parts).reshape(leading_shape) for parts in zip(*fits, strict=True)))


def _to_points(moments: np.ndarray) -> _WeightedLogits:
    is_used = moments[..., 0].max(0) > 0
    is_used[:, 0] = True  # So that there is a point even without data.
    outcomes, bins = np.nonzero(is_used)
    weight, *sums = np.moveaxis(moments[:, outcomes, bins], -1, 0)
    mean, raw2, raw3, raw4, raw5 = (np.where(weight > 0, total / weight, 0) for total in sums)
    square = mean * mean
    variance = raw2 - square
    third = raw3 - mean * (3 * raw2 - 2 * square)
    fourth = raw4 - mean * (4 * raw3 - mean * (6 * raw2 - 3 * square))
    fifth = raw5 - mean * (5 * raw4 - mean * (10 * raw3 - mean * (10 * raw2 - 4 * square)))

    has_spread = variance > (_RESOLUTION * _BIN_WIDTHS[bins]) ** 2
    variance = np.where(has_spread, variance, 0)
    lean = np.where(has_spread, third / variance, 0)
    distance = np.sqrt(lean * lean + 4 * variance)
    lower = (lean - distance) / 2
    share_of_upper = np.where(has_spread, -lower / distance, 0.5)
    missed_fourth = has_spread * (fourth - variance * (lean * lean + variance))
    missed_fifth = has_spread * (fifth - variance * lean * (lean * lean + 2 * variance))

    bin_means = BIN_CENTRES[bins] + mean
    return _WeightedLogits(
        logits=np.hstack([bin_means + lower, bin_means + lower + distance]),
        weights=np.hstack([weight * (1 - share_of_upper), weight * share_of_upper]),
        signs=np.tile(2.0 * outcomes - 1, 2),
        bins=np.tile(bins, 2),
        missed_fourth=np.tile(missed_fourth, 2),
        missed_fifth=np.tile(missed_fifth, 2),
        bin_means=np.tile(bin_means, 2),
    )


def _slope(points: _WeightedLogits) -> Fit:
    is_defined = _classes_overlap(points)
    total_weight = _sum(points.weights)
    centre = _sum(points.weights * points.logits) / total_weight
    centred = points.logits - centre
    # The likelihood is most curved at the slope 0, so the steps from there do not overshoot far.
    intercept = np.where(is_defined, _log_odds_of_outcome(points), np.nan)
    slope = np.zeros_like(intercept)
    loss = _log_loss(points, intercept + slope * centred)
    for _ in range(_MAX_STEPS):
        residuals, curvatures = _residuals_and_curvatures(points, intercept + slope * centred)
        gradient = _sum(residuals), _sum(residuals * centred)
        intercept_step, slope_step = _newton_step(gradient, curvatures, centred)
        is_moving = _is_large(intercept_step, intercept) | _is_large(slope_step, slope)
        for _ in range(_MAX_STEPS):
            new_loss = _log_loss(points, intercept + intercept_step + (slope + slope_step) * centred)
            overshoots = new_loss > loss * (1 + 1e-10)
            if not overshoots.any():
                break
            intercept_step = np.where(overshoots, intercept_step / 2, intercept_step)
            slope_step = np.where(overshoots, slope_step / 2, slope_step)
        intercept = intercept + intercept_step
        slope = slope + slope_step
        loss = new_loss
        if not is_moving.any():
            break

    intercept = intercept - slope * centre
    for_intercept, for_slope = _missed_gradient(points, intercept, slope)
    _, correction = _newton_step((for_intercept, for_slope - centre * for_intercept), curvatures, centred)
    has_failed = is_moving | _clipping_matters(points, np.abs(residuals))
    return _corrected(np.where(has_failed, np.nan, slope), correction)


def _intercept(points: _WeightedLogits) -> Fit:
    """At the best intercept the positives' residuals and the negatives' cancel. Their log ratio is nearly linear."""
    lowest_logit, highest_logit = _extent(points, True)
    log_odds = _log_odds_of_outcome(points)
    log_odds = np.where(np.isfinite(log_odds), log_odds, np.nan)
    low = log_odds - highest_logit
    high = log_odds - lowest_logit
    intercept = np.clip(0, low, high)
    is_positive = points.signs > 0
    for _ in range(_MAX_STEPS):
        residuals, curvatures = _residuals_and_curvatures(points, intercept + points.logits)
        upwards = _sum(residuals * is_positive)
        downwards = -_sum(residuals * ~is_positive)
        log_ratio = np.log(upwards) - np.log(downwards)
        steepness = _sum(curvatures * is_positive) / upwards + _sum(curvatures * ~is_positive) / downwards
        low = np.where(log_ratio > 0, intercept, low)
        high = np.where(log_ratio < 0, intercept, high)
        step = log_ratio / steepness
        is_moving = ~np.isnan(log_ratio) & ~(np.abs(step) <= _LAST_STEP)
        is_inside = (low < intercept + step) & (intercept + step < high)
        intercept = np.where(is_inside | ~is_moving, intercept + step, (low + high) / 2)
        if not is_moving.any():
            break

    missed, _ = _missed_gradient(points, intercept, np.ones_like(intercept))
    has_failed = is_moving | _clipping_matters(points, curvatures)
    return _corrected(np.where(has_failed, np.nan, intercept), missed / _sum(curvatures))


def _corrected(value: np.ndarray, correction: np.ndarray) -> Fit:
    is_safe = np.abs(correction) <= _LARGEST_SAFE_CORRECTION * np.maximum(np.abs(value), 1)
    is_approximate = ~is_safe & np.isfinite(value)
    return Fit(np.where(is_safe, value + correction, value)[:, 0], is_approximate[:, 0])


def _clipping_matters(points: _WeightedLogits, influence: np.ndarray) -> np.ndarray:
    """Whether the outermost bins have any influence. They also hold all logits beyond them."""
    is_outermost = (points.bins == 0) | (points.bins == len(BIN_CENTRES) - 1)
    return _sum(influence * is_outermost) > 1e-12 * _sum(influence)


def _classes_overlap(points: _WeightedLogits) -> np.ndarray:
    """Whether no threshold separates them, not even with ties. Only then is the best slope finite."""
    margin = _RESOLUTION * _BIN_WIDTHS[points.bins]
    lowest_positive, highest_positive = _extent(points, points.signs > 0, margin)
    lowest_negative, highest_negative = _extent(points, points.signs < 0)
    return (lowest_positive < highest_negative) & (lowest_negative < highest_positive)


def _extent(
    points: _WeightedLogits, chosen: np.ndarray | bool, margin: np.ndarray | float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest logit of the chosen points, each moved inwards by its margin."""
    counts = chosen & (points.weights > 0)
    lowest = np.where(counts, points.logits + margin, np.inf).min(1, keepdims=True)
    highest = np.where(counts, points.logits - margin, -np.inf).max(1, keepdims=True)
    return lowest, highest


def _log_odds_of_outcome(points: _WeightedLogits) -> np.ndarray:
    return np.log(_sum(points.weights * (points.signs > 0)) / _sum(points.weights * (points.signs < 0)))


def _log_loss(points: _WeightedLogits, fitted_logits: np.ndarray) -> np.ndarray:
    for_wrong_outcome = -points.signs * fitted_logits
    losses = np.maximum(for_wrong_outcome, 0) + np.log1p(np.exp(-np.abs(for_wrong_outcome)))
    return _sum(points.weights * losses)


def _residuals_and_curvatures(points: _WeightedLogits, fitted_logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`outcome - p` and `p * (1 - p)`, times the weight."""
    of_wrong_outcome = sigmoid(-points.signs * fitted_logits)
    weighted = points.weights * of_wrong_outcome
    return points.signs * weighted, weighted * (1 - of_wrong_outcome)


def _newton_step(
    gradient: tuple[np.ndarray, np.ndarray], curvatures: np.ndarray, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The changes of the intercept and of the slope, given the likelihood's gradient for each."""
    for_intercept, for_slope = gradient
    total = _sum(curvatures)
    mean = _sum(curvatures * logits) / total
    slope_step = (for_slope - mean * for_intercept) / _sum(curvatures * (logits - mean) ** 2)
    return for_intercept / total - mean * slope_step, slope_step


def _missed_gradient(
    points: _WeightedLogits, intercept: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What the fourth and fifth moments add to the gradient for the intercept and for the slope: Taylor's terms."""
    probabilities = sigmoid(intercept + slope * points.bin_means)
    # Each derivative of the sigmoid is a polynomial in the sigmoid.
    derivatives = [Polynomial([0, 1])]
    for _ in range(5):
        derivatives.append(derivatives[-1].deriv() * Polynomial([0, 1, -1]))
    third, fourth, fifth = (derivatives[order](probabilities) * slope**order for order in (3, 4, 5))
    fourth_term = points.weights * points.missed_fourth / 24
    fifth_term = points.weights * points.missed_fifth / 120
    of_probability = fourth_term * fourth + fifth_term * fifth
    of_product = of_probability * points.bin_means + 4 * fourth_term * third + 5 * fifth_term * fourth
    return -_sum(of_probability), -_sum(of_product)


def _is_large(step: np.ndarray, value: np.ndarray) -> np.ndarray:
    return np.abs(step) > _LAST_STEP * np.maximum(np.abs(value), 1)


def _sum(values: np.ndarray) -> np.ndarray:
    return values.sum(1, keepdims=True)
