"""The threshold that the view shows for a score: one that a user can copy, and that lets this score through."""

from typing import NamedTuple

import numpy as np

from lightning_evalkit.report.view.json_numbers import round_significant

# The relative error of torch's sigmoid in float32 is up to 1.5e-7.
_FLOAT32_ERROR = 2e-7
# Outside of these, a probability in float32 soon stops telling logits apart. The threshold is then a logit.
_LOWEST_PROBABILITY = 1e-30
_HIGHEST_PROBABILITY = 0.999
# More than float32 errs in the log-odds of a softmax.
_LOGIT_ERROR = 5e-6


class ShownThresholds(NamedTuple):
    probabilities: np.ndarray
    # NaN where the probability will do.
    logits: np.ndarray
    # False where the next score is so near that no shown threshold lies between the two.
    is_above_next: np.ndarray


class ThresholdStyle(NamedTuple):
    """Whether the model gave logits, and how many significant digits a threshold keeps."""

    has_logits: bool
    digits: int

    def below(self, probabilities: np.ndarray, logits: np.ndarray | None = None) -> ShownThresholds:
        """Thresholds just below these scores, which are ordered from high to low."""
        exact = probabilities.astype(np.float64)
        lowered = exact * (1 - _FLOAT32_ERROR) if self.has_logits else exact
        shown = round_significant(lowered, self.digits, np.minimum(lowered, 1 - lowered), np.floor)
        # Scaling by a power of ten can itself round up.
        shown = np.minimum(shown, exact)
        is_above_next = shown > _following(exact)
        if not self.has_logits:
            return ShownThresholds(shown, np.full(len(exact), np.nan), is_above_next)

        if logits is None:
            with np.errstate(divide="ignore"):
                logits = np.log(exact) - np.log1p(-exact)
        shown_logits = round_significant(logits - _LOGIT_ERROR, self.digits, rounding=np.floor)
        is_extreme = (exact > _HIGHEST_PROBABILITY) | (exact < _LOWEST_PROBABILITY)
        return ShownThresholds(
            np.where(is_extreme, exact, shown),
            np.where(is_extreme, shown_logits, np.nan),
            np.where(is_extreme, shown_logits > _following(logits), is_above_next),
        )


def _following(values: np.ndarray) -> np.ndarray:
    """The value after each one, and minus infinity after the last."""
    return np.append(values[1:], [-np.inf])
