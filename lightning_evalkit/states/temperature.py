"""Applies a temperature to the scores, and to the thresholds that were tuned without it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.invalid_values import LikelyScoreType
from lightning_evalkit.inputs.tasks import Task
from lightning_evalkit.inputs.thresholds import Thresholds
from lightning_evalkit.states.probability_sums import LOGIT_OF_CERTAINTY, float64_scores

# Beyond the logit of any float64 probability above 0.
_LOGIT_OF_ZERO = 800
# Logits beyond `LOGIT_OF_CERTAINTY` shrink by this factor. That is as good as clipping them, and keeps their order.
_SHRINK = 1e-6


def apply_temperature(batch: Batch, task: Task, score_type: LikelyScoreType, temperature: float) -> Batch:
    """The batch with its logits divided by the temperature. Its scores are then logits, whatever they were.

    It does not wait for the device, unless that lacks memory or float64.
    """
    if task.uses_threshold and not arrays.is_numpy(batch.target) and not arrays.has_float64(batch.target.device):
        batch = batch.to(arrays.CPU)
    return batch.on_device_or_host(partial(_with_temperature, task, score_type, temperature))


def thresholds_with_temperature(
    thresholds: Thresholds, score_type: str, score_dtype: np.dtype, temperature: float
) -> Thresholds:
    """Those that pick the same samples after `apply_temperature`, if the scores have this type."""
    # A threshold is compared in the scores' own precision.
    values = np.array(thresholds.for_score_type(score_type), score_dtype).astype(float)
    if score_type != "logits":
        logits = _logit(torch.from_numpy(values)).numpy()
        # A device's logarithm can differ in its last bits, and a score at the threshold must still reach it.
        rounding = 4 * np.finfo(float).eps * (np.abs(logits) + 1)
        values = np.where(np.isinf(values), values, logits - rounding)
    return Thresholds.at(values * (1 / temperature), "logits")


def _with_temperature(task: Task, score_type: LikelyScoreType, temperature: float, batch: Batch) -> Batch:
    if isinstance(score_type, str):
        logits = _logits(batch, task, score_type)
    else:
        if_logits = _logits(batch, task, "logits")
        logits = torch.where(score_type.to(if_logits.device), if_logits, _logits(batch, task, "probabilities"))
    # Not a division, which some devices turn into this product and others do not.
    scaled = logits * (1 / temperature)
    assert batch.scores is not None
    if scaled.shape != batch.scores.shape:  # A binary task with a column for each class.
        scaled = torch.cat([torch.zeros_like(scaled), scaled], 1)
    return replace(batch, scores=arrays.to_device_of(scaled, batch.target))


def _logits(batch: Batch, task: Task, score_type: str) -> Tensor:
    if task.uses_threshold:
        # In float64, so that rounding makes no two scores equal.
        scores = float64_scores(batch, task, score_type)
        return scores if score_type == "logits" else _logit(scores)
    # The predicted classes are in the batch already, so these need not take twice the memory.
    scores = torch.as_tensor(arrays.at_least_float32(batch.scores))
    return scores if score_type == "logits" else scores.log().clamp(min=-LOGIT_OF_CERTAINTY)


def _logit(probabilities: Tensor) -> Tensor:
    """Finite also for 0 and 1, which count as they do in the log loss."""
    probabilities = probabilities.clamp(0, 1)
    logits = (probabilities.log() - (1 - probabilities).log()).clamp(-_LOGIT_OF_ZERO, _LOGIT_OF_ZERO)
    clipped = logits.clamp(-LOGIT_OF_CERTAINTY, LOGIT_OF_CERTAINTY)
    return clipped + (logits - clipped) * _SHRINK
