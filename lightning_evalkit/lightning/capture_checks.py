"""Notices scores that are not what their loss expects. It reads values, so it waits for the device."""

import math
from dataclasses import dataclass

import torch

from lightning_evalkit.lightning.capture_hooks import SOFTMAX_LOSSES, LossCall

# Real logits can fall in [0, 1] by chance, above all those of an untrained model.
FEWEST_ROWS, FEWEST_VALUES = 4, 32
MOST_VALUES_READ = 1 << 20


@dataclass
class ScoreCheck:
    """The evidence about one loss so far."""

    rows: int = 0
    values: int = 0
    low: float = math.inf
    high: float = -math.inf
    rows_sum_to_one: bool = True
    rows_are_log_probabilities: bool = True
    evidence_of_sigmoid: float = 0.0

    def look_at(self, call: LossCall) -> None:
        """`call.scores` has samples on axis 0 and, for a softmax loss, classes on axis 1."""
        if call.name == "binary_cross_entropy" or call.scores.numel() == 0 or call.scores.is_meta:
            return
        scores = call.scores[: max(FEWEST_ROWS, MOST_VALUES_READ // call.scores[0].numel())].float()
        if scores.isnan().any():
            return
        self.values += scores.numel()
        self.low, self.high = min(self.low, scores.min().item()), max(self.high, scores.max().item())
        if self.low >= 0 and self.high <= 1:
            self.evidence_of_sigmoid += _evidence_of_sigmoid(scores)
        if call.name in SOFTMAX_LOSSES:
            self.rows += scores.numel() // scores.shape[1]
            # Wide enough for a softmax in 16 bits, also one that was widened afterwards.
            self.rows_sum_to_one &= bool(((scores.sum(1) - 1).abs() < 0.01).all())
        if call.name == "nll_loss":
            self.rows_are_log_probabilities &= bool((torch.logsumexp(scores, 1).abs() < 0.05).all())

    @property
    def softmax_output(self) -> bool:
        return self.rows > 0 and self.low >= 0 and self.rows_sum_to_one

    @property
    def _sigmoid_output(self) -> bool:
        """Inside [0, 1], and with a sigmoid's last bits, or (in any precision) its spread or its tail."""
        inside = self.values >= FEWEST_VALUES and self.low >= 0 and self.high <= 1
        spread = self.values >= 8 * FEWEST_VALUES and self.high - self.low > 0.95
        tail = 100 * self.low < self.high < 0.01
        return inside and (self.evidence_of_sigmoid > 10 or spread or tail)

    def warning(self, name: str) -> str | None:
        if self.softmax_output:
            if self.rows < FEWEST_ROWS:
                return None
            expects, fix = "logits", "Remove the softmax before the loss"
            if name == "nll_loss":
                expects, fix = "log-probabilities (normalised logits)", "Use log_softmax in place of softmax"
            return (
                f"The step passes probabilities to {name}, which expects {expects}: each row sums to 1. "
                f"The model trains on a distorted loss. {fix}."
            )
        if not self.rows_are_log_probabilities:
            return (
                "The scores that the step passes to nll_loss are not log-probabilities, and are read as "
                "logits. If a log_softmax is missing, add it. If they are rescaled on purpose, as in a focal "
                'loss, return the real ones: `return {"preds": logits, "target": y}`.'
            )
        if self._sigmoid_output:
            return (
                f"The step seems to pass probabilities to {name}, which expects logits: all {self.values:,} "
                "scores checked lie between 0 and 1. They are read as logits, as the loss reads them. Remove "
                'the sigmoid before the loss; to evaluate the model as it is, pass scores="probabilities".'
            )
        return None


def _evidence_of_sigmoid(scores: torch.Tensor) -> float:
    """Minus the log of the chance that other float32 values would look so much like a sigmoid's.

    By their range, an untrained model's logits and probabilities can be alike. But a sigmoid ends in a
    division, `1 / x`, whose result always survives two more reciprocals. Any other float with mantissa `m` in
    [1, 2) does so with a chance of `2 / m**2` at most.
    """
    values = scores.flatten()[:4096].cpu().unique()
    values = values[values > 1e-30]
    if not torch.equal(values.reciprocal().reciprocal(), values):
        return -math.inf
    mantissas = 2 * torch.frexp(values).mantissa
    return (mantissas**2 / 2).log().clamp(min=0).sum().item()
