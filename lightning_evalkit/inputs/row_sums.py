"""Notices multiclass probabilities that do not sum to 1. The first rows of a pass are enough to tell."""

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.tasks import Task

NOT_NORMALISED_TEXT = (
    "The scores were read as probabilities, but their rows do not sum to 1, so metrics such as log_loss "
    "will be misleading. Pass logits, or their softmax."
)
# bfloat16 probabilities are off by up to 0.4% each.
SUM_TOLERANCE = 0.02
_NUM_ROWS = 4


def first_row_sums(batch: Batch, task: Task) -> Array | None:
    """The sums of the first rows' scores, on their device. None unless they should be 1 for probabilities."""
    if task.uses_threshold or batch.scores is None:
        return None
    sums = arrays.cast(batch.scores[:_NUM_ROWS], "float32").sum(1)
    if batch.valid is None:
        return sums
    return arrays.library(sums).where(batch.valid[:_NUM_ROWS], sums, 1)


def are_not_normalised(sums: Array | None) -> bool:
    """For the result of `first_row_sums`. This waits for the device."""
    return sums is not None and bool((np.abs(arrays.to_numpy(sums) - 1) > SUM_TOLERANCE).any())
