"""Seeded predictions, and their reports."""

import warnings

import torch

from lightning_evalkit import Evaluator, EvalWarning


def multiclass(classes, size, skill=2.5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    target = torch.arange(size) % classes
    logits = torch.randn(size, classes, generator=generator)
    logits[torch.arange(size), target] += skill
    return logits, target


def yes_or_no(*shape, rate=0.3, seed=0):
    """Probabilities and targets: binary for one dimension, multilabel for two."""
    generator = torch.Generator().manual_seed(seed)
    target = (torch.rand(shape, generator=generator) < rate).long()
    return torch.sigmoid(torch.randn(shape, generator=generator).double() + 2 * target - 1.5), target


def evaluate(preds, target, *, weights=None, ids=None, groups=None, **options):
    evaluator = Evaluator(**options)
    evaluator.update(preds, target, weights=weights, ids=ids, groups=groups)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EvalWarning)
        return evaluator.compute()
