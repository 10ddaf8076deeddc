"""Which values are black and white. All pictures of a report share them, so that equal colours look equal."""

import numpy as np

# The means and standard deviations of ImageNet and of CLIP.
_KNOWN_NORMALISATIONS = (
    (np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])),
    (np.array([0.48145466, 0.4578275, 0.40821073]), np.array([0.26862954, 0.26130258, 0.27577711])),
)
_USUAL_RANGES = ((0, 1), (-0.5, 0.5), (-1, 1), (0, 255))
# As a share of a range: what rounding to 16 bits can do, and what bicubic resizing can.
_ROUNDING = 0.003
_OVERSHOOT = 0.1
# Pixels that all stay below this many of 255 levels have another scale, as class maps do, and would look black.
_FEW_LEVELS = 32
# A picture whose values span this many times the usual range has outliers, which would turn all others grey.
_OUTLIER_FACTOR = 8


def black_and_white(lows: np.ndarray, highs: np.ndarray, are_bytes: bool) -> tuple[np.ndarray, np.ndarray]:
    """One value of each for each channel. `lows` and `highs` are the extremes of some pictures, by channel."""
    spans = (highs - lows).max(1)
    usual_span = np.quantile(spans, 0.75, method="lower")
    is_usual = (spans <= _OUTLIER_FACTOR * usual_span) | (usual_span == 0) | are_bytes
    low = lows[is_usual].min(0)
    high = highs[is_usual].max(0)
    ones = np.ones_like(low)
    if are_bytes:
        return 0 * ones, (high.max() if high.max() < _FEW_LEVELS else 255) * ones

    for mean, std in _KNOWN_NORMALISATIONS if len(low) == 3 else ():
        if _were_bytes(np.concatenate([low * std + mean, high * std + mean])):
            return -mean / std, (1 - mean) / std
    largest = max(high.max(), -low.min())
    for black, white in _USUAL_RANGES:
        slack = _OVERSHOOT * (white - black)
        fits = black - slack <= low.min() and high.max() <= white + slack
        if fits and largest > white * _FEW_LEVELS / 255 and (black == 0 or low.min() < 0):
            return black * ones, white * ones
    if low.min() >= 0:
        # Nothing was subtracted, so the channels share one scale.
        return low.min() * ones, high.max() * ones
    # Each channel was standardised. Among many pictures, its extremes were black and white before that.
    return low, high


def _were_bytes(extremes: np.ndarray) -> bool:
    """Whether these lie between 0 and 1, and are all multiples of 1/255 or mostly at the ends."""
    if extremes.min() < -_ROUNDING or extremes.max() > 1 + _ROUNDING:
        return False
    levels = extremes * 255
    at_an_end = np.minimum(extremes, 1 - extremes) <= _ROUNDING
    return bool(np.abs(levels - levels.round()).max() < 0.02 or at_an_end.sum() >= 3)
