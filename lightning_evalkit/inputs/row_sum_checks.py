"""Mistakes that no single value shows, but that the row sums of the first samples give away."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.options import Options
from lightning_evalkit.report import codes

_LABEL_SAMPLES = 64
_SCORE_ROWS = 4
# Fewer samples than this could be one-hot by chance.
_MIN_ONE_HOT_SAMPLES = 16
_ONE_HOT_TARGET = "one-hot"


class FirstRowSums(NamedTuple):
    """Kept on the device until the pass ends."""

    label_sums: Array | None
    score_sums: Array | None

    @classmethod
    def from_batch(cls, batch: Batch, input_format: InputFormat) -> FirstRowSums:
        return cls(_label_sums(batch, input_format), _score_sums(batch, input_format))

    def to(self, device: torch.device) -> FirstRowSums:
        return FirstRowSums(*(None if sums is None else arrays.to_device(sums, device) for sums in self))

    def suspicions(self, input_format: InputFormat) -> set[str]:
        """What looks wrong on this rank. This waits for the device."""
        found = set()
        enough_labels = self.label_sums is not None and len(self.label_sums) >= _MIN_ONE_HOT_SAMPLES
        if enough_labels and (arrays.to_numpy(self.label_sums) == 1).all():
            found.add(codes.LOOKS_ONE_HOT if input_format.task.labels_per_row > 1 else _ONE_HOT_TARGET)
        # bfloat16 probabilities are off by up to 0.4% each.
        if self.score_sums is not None and (np.abs(arrays.to_numpy(self.score_sums) - 1) > 0.02).any():
            found.add(codes.NOT_NORMALISED)
        return found


def sanity_notes(suspicions: set[str], options: Options, probabilities_matter: bool) -> dict[str, str]:
    """The warnings for what looks wrong on all ranks. Raises where a number would plainly be wrong."""
    if _ONE_HOT_TARGET in suspicions:
        raise ValueError(
            "target has as many columns as there are classes and a single 1 in each row, so it is one-hot and would "
            "be scored column by column. Pass target.argmax(dim=1), and the same for predicted labels."
        )
    notes = {}
    if codes.LOOKS_ONE_HOT in suspicions and not (options.task or options.num_labels):
        notes[codes.LOOKS_ONE_HOT] = (
            "The shapes were read as a multilabel task, but the first targets have exactly one label each. If they "
            "are one-hot classes, pass target.argmax(dim=1), or the accuracy will be too high. If not, set "
            "task='multilabel'."
        )
    if codes.NOT_NORMALISED in suspicions and probabilities_matter:
        notes[codes.NOT_NORMALISED] = (
            "The scores were read as probabilities, but their rows do not sum to 1, so metrics such as log_loss "
            "will be misleading. Pass logits, or their softmax."
        )
    return notes


def _label_sums(batch: Batch, input_format: InputFormat) -> Array | None:
    """Of each sample, if its targets have the shape of a one-hot vector."""
    task = input_format.task
    if task.labels_per_row > 1:
        return batch.target[:_LABEL_SAMPLES].sum(1)
    one_row_per_class = batch.sample_rows is not None and batch.sample_rows[0] == task.num_classes
    if one_row_per_class and input_format.score_columns <= 1:
        first_rows = batch.target[: _LABEL_SAMPLES * task.num_classes]
        return first_rows.reshape(-1, task.num_classes).sum(1)
    return None


def _score_sums(batch: Batch, input_format: InputFormat) -> Array | None:
    """Of each row, if its probabilities should add up to 1."""
    if input_format.task.uses_threshold or batch.scores is None:
        return None
    sums = batch.scores[:_SCORE_ROWS].sum(1)
    if batch.valid is None:
        return sums
    return arrays.library(sums).where(batch.valid[:_SCORE_ROWS], sums, 1)
