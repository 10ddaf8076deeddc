"""Checks the dropped sample against the other ranks. Padding repeats a rank's first sample, so one of them has it."""

from collections.abc import Sequence
from math import ceil, log2
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit.batches.contents import as_tensor, is_readable
from lightning_evalkit.distributed.sampling import coverage_warnings, row_hashes
from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan
from lightning_evalkit.distributed.sampling.recording import DrawnBatch

# How much a score tells samples apart, at the least: one in 16 bits, and a finer one.
_BITS_OF_HALF = 6
_BITS_OF_FLOAT = 22
_SCORES_JUDGED = 16
# Equal predictions are taken for one sample if chance would give them less than once in 2**10 passes.
_BITS_AGAINST_CHANCE = 10
# To contradict the labels takes more than a single score can give.
_BITS_AGAINST_LABELS = 24


class PaddingRecord(NamedTuple):
    """What a rank sends to the others."""

    # Nothing on this rank confirms that the padding was at the position that was dropped.
    is_unconfirmed: bool
    # Whether the step's ids or target show that the step has not moved it.
    result_confirms: bool
    # Whether it was taken for the padding only because it came last, or because a copy of the sampler put it there.
    is_guess: bool
    is_redrawn: bool
    # The hash of the dropped sample, and of those that another rank may repeat. Samples that are alike have none.
    dropped_hash: int | None
    first_hashes: set[int]
    # Hashes of the predictions alone: the first batch's, the dropped one, and the bits of the others in its batch.
    first_predictions: list[int]
    dropped_prediction: int | None
    kept_predictions: dict[int, int]


class StepValues(NamedTuple):
    """`batch` is None where some rank may not have it, because all ranks have to hash the same things."""

    preds: Any
    target: Any
    batch: Any
    num_samples: int
    num_rows: int

    @property
    def num_hashed(self) -> int:
        return self.num_rows if self.batch is None else self.num_samples


class PaddingCheck:
    """Gathers the `PaddingRecord` of one pass. Predictions can repeat only if the weights stay as they are."""

    def __init__(self, plan: LoaderPlan, predictions_repeat: bool) -> None:
        self._plan = plan
        self._compares_predictions = predictions_repeat and plan.any_rank_has_padding
        self.padded_batch = DrawnBatch()
        self._first_hashes: list[int] = []
        self._dropped_hash: int | None = None
        # These stay on the device until the pass ends.
        self._first_predictions: Tensor | None = None
        self._padded_predictions: tuple[Tensor, Tensor, int] | None = None

    def note_first_batch(self, step: StepValues) -> None:
        if self._plan.may_reorder_unseen:
            hashes = row_hashes.distinctive_hashes(step.batch, step.num_hashed, step.preds, step.target)
            self._first_hashes = hashes or []
        if self._can_compare(step):
            self._first_predictions = row_hashes.hash_rows(as_tensor(step.preds))

    def note_dropped(
        self, drawn: DrawnBatch, step: StepValues, position: int | None, rows: Sequence[int], is_first_batch: bool
    ) -> None:
        """The sample at `position` of the batch was dropped, and with it these rows."""
        self.padded_batch = drawn
        if step.batch is None:
            position = min(rows, default=None)
        if position is not None and (self._plan.may_reorder_unseen or drawn.is_redrawn):
            hashes = row_hashes.batch_hashes(step.batch, step.num_hashed, step.preds, step.target).samples
            self._dropped_hash = None if hashes is None else int(hashes[position])
            if is_first_batch and self._first_hashes:  # Only a sample that counts here can confirm another rank's.
                del self._first_hashes[position]
        if len(rows) == 1 and self._can_compare(step):
            preds = as_tensor(step.preds)
            self._padded_predictions = row_hashes.hash_rows(preds), _bits_of_rows(preds), rows[0]

    def record(self, is_unconfirmed: bool, result_confirms: bool, all_hashes: np.ndarray | None) -> PaddingRecord:
        """`all_hashes` are those of the whole pass, if the sample that another rank repeats can be in any batch."""
        dropped_prediction = None
        kept_predictions = {}
        if self._padded_predictions is not None:
            hashes, bits, row = self._padded_predictions
            dropped_prediction = int(hashes[row])
            unique = _unique(hashes.tolist())
            pairs = zip(hashes.tolist(), bits.tolist(), strict=True)
            kept_predictions = {value: count for value, count in pairs if value in unique}
        return PaddingRecord(
            is_unconfirmed=is_unconfirmed,
            result_confirms=result_confirms,
            is_guess=self.padded_batch.padding_is_guess,
            is_redrawn=self.padded_batch.is_redrawn,
            dropped_hash=self._dropped_hash,
            first_hashes=_unique(self._first_hashes if all_hashes is None else all_hashes),
            first_predictions=[] if self._first_predictions is None else self._first_predictions.tolist(),
            dropped_prediction=dropped_prediction,
            kept_predictions=kept_predictions,
        )

    def _can_compare(self, step: StepValues) -> bool:
        preds = step.preds
        if not (self._compares_predictions and isinstance(preds, Tensor) and is_readable(preds)):
            return False
        return preds.is_floating_point() and preds.numel() > 0 and preds.shape[:1] == (step.num_samples,)


def check_dropped_sample(own: PaddingRecord, others: Sequence[PaddingRecord]) -> str | None:
    """The warning, if the other ranks contradict what this one dropped, or have to confirm it and do not."""
    if own.is_unconfirmed and not any(own.dropped_hash in other.first_hashes for other in others):
        return coverage_warnings.REDRAW_UNCONFIRMED if own.is_redrawn else coverage_warnings.ORDER_UNCONFIRMED
    firsts = [value for other in others for value in other.first_predictions]
    repeated = _unique(firsts).intersection(own.kept_predictions)
    if not repeated or own.dropped_prediction in firsts or own.is_guess:
        return None
    needed_bits = _BITS_AGAINST_LABELS if own.result_confirms else _BITS_AGAINST_CHANCE
    needed_bits += ceil(log2(len(firsts) * len(own.kept_predictions)))
    is_significant = any(own.kept_predictions[value] >= needed_bits for value in repeated)
    return coverage_warnings.ROWS_MOVED if is_significant else None


def _unique(hashes: Sequence[int] | np.ndarray) -> set[int]:
    """Those that occur once."""
    values, counts = np.unique(hashes, return_counts=True)
    return set(values[counts == 1].tolist())


def _bits_of_rows(preds: Tensor) -> Tensor:
    """Whole numbers and probabilities near 1 have none, because many samples share them."""
    scores = preds.reshape(len(preds), -1)[:, :_SCORES_JUDGED].float()
    is_informative = (scores.frac().abs() > 0) & ((scores - 1).abs() > 0.1)
    is_half = (scores == scores.half()) | (scores == scores.bfloat16())
    return (torch.where(is_half, _BITS_OF_HALF, _BITS_OF_FLOAT) * is_informative).sum(1)
