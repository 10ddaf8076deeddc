"""Seeded masks and tag sequences, and slow, plain references for the metrics that score them."""

import math
from collections import Counter

import numpy as np
import torch

IOB = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
IOBES = [*IOB, "E-PER", "S-PER", "E-LOC", "S-LOC"]


def make_masks(task, size=12, shape=(5, 6), classes=4, seed=0):
    """Logits `(N, C, *shape)`, or `(N, *shape)` for a binary task, and targets. Many images lack a class."""
    rng = np.random.default_rng(seed)
    channels = 1 if task == "binary" else classes
    lacks = rng.random((2, size, channels, *[1] * len(shape))) < 0.4
    truth = rng.normal(size=(size, channels, *shape))
    logits = truth + rng.normal(size=truth.shape) - 20 * (lacks[0] & lacks[1])
    truth = truth - 20 * lacks[0]
    if task == "multiclass":
        return torch.tensor(logits), torch.tensor(truth.argmax(1))
    logits, target = torch.tensor(logits), torch.tensor(truth > 0).long()
    return (logits[:, 0], target[:, 0]) if task == "binary" else (logits, target)


def one_hot_masks(task, logits, target):
    """The prediction and the target as booleans, `(N, C, pixels)`."""
    if task == "multilabel":
        return (logits >= 0).flatten(2).numpy(), (target == 1).flatten(2).numpy()
    predicted, classes = (logits >= 0, 2) if task == "binary" else (logits.argmax(1), logits.shape[1])
    return [part.flatten(1).numpy()[:, None] == np.arange(classes)[:, None] for part in (predicted, target)]


def dice_table(predicted, true, empty="skip", weights=1.0):
    """`(N, C)`, with NaN for what is left out. `weights` are those of the pixels, and 0 where one is masked."""
    weights = np.broadcast_to(weights, true.shape)
    table = np.full(true.shape[:2], np.nan)
    for cell in np.ndindex(table.shape):
        w = weights[cell]
        sizes = w @ predicted[cell] + w @ true[cell]
        if w @ true[cell] or (sizes and empty != "skip_empty_target"):
            table[cell] = 2 * (w @ (predicted[cell] & true[cell])) / sizes
        elif empty == "one" and w.any():
            table[cell] = 1
    return table


def mean_of(values, weights=None):
    """Without NaN."""
    values = np.asarray(values, float)
    weights = np.ones(len(values)) if weights is None else np.asarray(weights)
    kept = ~np.isnan(values) & (weights > 0)
    return np.average(values[kept], weights=weights[kept]) if kept.any() else math.nan


def make_tags(names, size=40, length=9, seed=0, noise=0.25):
    """Random tags, of which many are ill-formed, and predictions that mostly agree. A fifth are ignored."""
    rng = np.random.default_rng(seed)
    target = rng.integers(len(names), size=(size, length))
    predicted = np.where(rng.random(target.shape) < noise, rng.integers(len(names), size=target.shape), target)
    target[rng.random(target.shape) < 0.2] = -100
    return torch.tensor(predicted), torch.tensor(target)


def entities_in(tags, strict=False):
    """`(type, first, last)` of each, found token by token."""
    found = []
    is_open = False
    for position, tag in enumerate(tags):
        prefix, _, kind = tag.partition("-")
        if is_open and prefix in "IE" and kind == found[-1][0]:
            found[-1] = (kind, found[-1][1], position)
        elif prefix != "O":
            found.append((kind, position, position))
        is_open = prefix in "BI"
    if strict:
        found = [entity for entity in found if tags[entity[1]][0] in "BS"]
    if strict == "IOBES":
        found = [entity for entity in found if tags[entity[2]][0] in "ES"]
    return set(found)


def entity_counts(names, predicted, target, strict=False, weights=None):
    """By type: the right, the predicted and the true entities."""
    totals = Counter(), Counter(), Counter()
    for index, (guesses, truths) in enumerate(zip(predicted, target, strict=True)):
        counted = truths != -100
        guessed, true = (entities_in([names[tag] for tag in tags[counted]], strict) for tags in (guesses, truths))
        for total, entities in zip(totals, (guessed & true, guessed, true), strict=True):
            for kind, _, _ in entities:
                total[kind] += 1 if weights is None else float(weights[index])
    return totals


def entity_f1(names, predicted, target, **options):
    right, guessed, true = (counts.total() for counts in entity_counts(names, predicted, target, **options))
    return 2 * right / (guessed + true)
