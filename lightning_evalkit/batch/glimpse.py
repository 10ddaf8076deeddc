"""Mistakes that no single value shows, but that the sums of the first rows give away."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout

_SAMPLES = 64
# Fewer rows than this could be one-hot by chance.
_ENOUGH = 16

ONE_HOT, EXCLUSIVE, UNNORMALISED = "one-hot", "exclusive labels", "unnormalised"
ADVICE = {
    ONE_HOT: "target has as many columns as there are classes and a single 1 in each row, so it is one-hot and would "
    "be scored column by column. Pass target.argmax(dim=1), and the same for predicted labels.",
    EXCLUSIVE: "The shapes were read as a multilabel task, but the first targets have exactly one label each. If they "
    "are one-hot classes, pass target.argmax(dim=1): accuracy per cell flatters. If not, set task='multilabel'.",
    UNNORMALISED: "The scores were read as probabilities, but their rows do not sum to 1, so metrics of probabilities "
    "mean little. Pass logits, or their softmax.",
}


class Glimpse(NamedTuple):
    """Of the first samples, on their device."""

    label_sums: Array | None
    score_sums: Array | None

    @classmethod
    def of(cls, batch: Batch, layout: Layout) -> Glimpse:
        label_sums = score_sums = None
        sizes = batch.sample_rows
        if layout.task == "multilabel" and layout.num_classes > 1:
            label_sums = batch.target[:_SAMPLES].sum(1)
        elif layout.columns <= 1 and sizes is not None and sizes[0] == layout.num_classes:
            label_sums = batch.target[: _SAMPLES * layout.num_classes].reshape(-1, layout.num_classes).sum(1)
        if layout.task == "multiclass" and batch.scores is not None:
            score_sums = batch.scores[:4].sum(1)
            if batch.valid is not None:
                score_sums = arrays.library(score_sums).where(batch.valid[:4], score_sums, 1)
        return cls(label_sums, score_sums)

    def suspicions(self, layout: Layout) -> set[str]:
        found = set()
        if (
            self.label_sums is not None
            and len(self.label_sums) >= _ENOUGH
            and (arrays.to_host(self.label_sums) == 1).all()
        ):
            found.add(EXCLUSIVE if layout.task == "multilabel" else ONE_HOT)
        # bfloat16 probabilities are off by up to 0.4% each.
        if self.score_sums is not None and (np.abs(arrays.to_host(self.score_sums) - 1) > 0.02).any():
            found.add(UNNORMALISED)
        return found
