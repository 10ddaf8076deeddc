"""Notices scores that are not what their loss expects. It reads values, so it waits for the device."""

import math
from dataclasses import dataclass

import torch

from lightning_evalkit.internals.losses import SOFTMAX_LOSSES, LossCall

# Real logits can fall in [0, 1] by chance, above all those of an untrained model.
MIN_ROWS = 4
MIN_VALUES = 32
MAX_VALUES_READ = 1 << 20


@dataclass
class LossScoreCheck:
    """What the scores passed to one loss have looked like so far."""

    num_rows: int = 0
    num_values: int = 0
    low: float = math.inf
    high: float = -math.inf
    rows_sum_to_one: bool = True
    rows_are_log_probabilities: bool = True
    evidence_of_sigmoid: float = 0.0

    def update(self, call: LossCall) -> None:
        """`call.scores` has samples on axis 0 and, for a softmax loss, classes on axis 1."""
        if call.name == "binary_cross_entropy" or call.scores.numel() == 0 or call.scores.is_meta:
            return
        num_rows = max(MIN_ROWS, MAX_VALUES_READ // call.scores[0].numel())
        scores = call.scores[:num_rows].float()
        if scores.isnan().any():
            return
        self.num_values += scores.numel()
        self.low = min(self.low, scores.min().item())
        self.high = max(self.high, scores.max().item())
        if self.low >= 0 and self.high <= 1:
            self.evidence_of_sigmoid += _evidence_of_sigmoid(scores)
        if call.name in SOFTMAX_LOSSES:
            self.num_rows += scores.numel() // scores.shape[1]
            # Wide enough for a softmax in 16 bits, also one that was widened afterwards.
            distance_from_one = (scores.sum(1) - 1).abs()
            self.rows_sum_to_one &= bool((distance_from_one < 0.01).all())
        if call.name == "nll_loss":
            log_of_sums = torch.logsumexp(scores, 1)
            self.rows_are_log_probabilities &= bool((log_of_sums.abs() < 0.05).all())

    @property
    def is_softmax_output(self) -> bool:
        return self.num_rows > 0 and self.low >= 0 and self.rows_sum_to_one

    @property
    def _is_sigmoid_output(self) -> bool:
        """Inside [0, 1], and with a sigmoid's last bits, or (in any precision) its spread or its tail."""
        inside = self.num_values >= MIN_VALUES and self.low >= 0 and self.high <= 1
        spread = self.num_values >= 8 * MIN_VALUES and self.high - self.low > 0.95
        tail = 100 * self.low < self.high < 0.01
        return inside and (self.evidence_of_sigmoid > 10 or spread or tail)

    def warning(self, name: str) -> str | None:
        """The mistake that the scores show, for the loss with this name."""
        if self.is_softmax_output:
            if self.num_rows < MIN_ROWS:
                return None
            expects = "logits"
            fix = "Remove the softmax before the loss"
            if name == "nll_loss":
                expects = "log-probabilities"
                fix = "Use log_softmax in place of softmax"
            return (
                f"The step passes probabilities to {name}, which expects {expects}: each row sums to 1. "
                f"The loss is then wrong, and the model trains worse. {fix}."
            )
        if not self.rows_are_log_probabilities:
            return (
                "The scores that the step passes to nll_loss are not log-probabilities, and are read as "
                "logits. If a log_softmax is missing, add it. If they are rescaled on purpose, as in a focal "
                'loss, return the real ones: `return {"preds": logits, "target": y}`.'
            )
        if self._is_sigmoid_output:
            return (
                f"The step seems to pass probabilities to {name}, which expects logits: all {self.num_values:,} "
                "scores checked lie between 0 and 1. They are read as logits, as the loss reads them. Remove "
                'the sigmoid before the loss. To evaluate the model as it is, pass scores="probabilities".'
            )
        return None


def looks_like_sigmoid_output(values: torch.Tensor) -> bool | None:
    """For float32 values on the CPU. None if they are too few to tell."""
    if not bool(((values >= 0) & (values <= 1)).all()):
        return False
    # In 16 bits, a sigmoid leaves no trace in the last bits, so it cannot be ruled out.
    if any(torch.equal(values.to(dtype).float(), values) for dtype in (torch.float16, torch.bfloat16)):
        return True if len(values.unique()) >= 2 * MIN_ROWS else None
    evidence = _evidence_of_sigmoid(values)
    if evidence == -math.inf:
        return False
    return True if evidence > 3 else None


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
    evidence = (mantissas**2 / 2).log().clamp(min=0)
    return evidence.sum().item()
