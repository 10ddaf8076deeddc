"""The numbers by which scores are ranked: in the order of their probabilities, but never saturated."""

import numpy as np
import torch

from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.inputs.thresholds import logit, sigmoid

# Between these a multiclass key is the softmax itself. Above, softmax soon rounds to 1, and the key is the
# log-odds (over 6.9). Below, it soon underflows, and the key is its logarithm (under -69).
_SURE, _TINY = 0.999, 1e-30


def depends_on_kind(layout: Layout) -> bool:
    return layout.task == "multiclass" or layout.columns > layout.width


def rank_keys(batch: Batch, layout: Layout, kind: str) -> np.ndarray:
    """`[rows, width]`, of a batch on the host."""
    if layout.task != "multiclass":
        return batch.decision(kind)
    assert batch.scores is not None and batch.predicted is not None
    return _softmax_keys(batch.scores, batch.predicted) if kind == "logits" else batch.scores


def _softmax_keys(scores: np.ndarray, top: np.ndarray) -> np.ndarray:
    logits = torch.from_numpy(np.ascontiguousarray(scores))
    keys = logits.softmax(1).numpy()
    sure = np.flatnonzero(keys[np.arange(len(keys)), top] > _SURE)
    if not keys.min() >= _TINY:
        np.copyto(keys, logits.log_softmax(1).numpy(), where=keys < _TINY)
    if len(sure):
        others = scores[sure]
        others[np.arange(len(sure)), top[sure]] = -np.inf
        keys[sure, top[sure]] = scores[sure, top[sure]] - torch.from_numpy(others).logsumexp(1).numpy()
    return keys


def to_probabilities(keys: np.ndarray, layout: Layout, kind: str) -> np.ndarray:
    if kind != "logits":
        return keys.astype(float).clip(0, 1)
    if layout.task != "multiclass":
        return sigmoid(keys)
    return np.where((keys > 1) | (keys < 0), sigmoid(keys), keys)


def from_probabilities(probabilities: np.ndarray, layout: Layout, kind: str) -> np.ndarray:
    if kind != "logits":
        return probabilities
    logits = logit(probabilities)
    if layout.task != "multiclass":
        return logits
    return np.where((probabilities > _SURE) | (probabilities < _TINY), logits, probabilities)
