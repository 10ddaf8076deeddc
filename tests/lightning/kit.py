"""Data, a module and a Trainer for the callback's tests. The data holds the logits themselves."""

import logging
import warnings
from contextlib import contextmanager

import lightning as L
import numpy as np
import pytest
import torch
from lightning_utilities.core import rank_zero
from sklearn import metrics
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalWarning

FIVE = ("accuracy", "precision", "recall", "f1", "auroc")
QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "max_epochs": 1,
}


def dataset(size=101, classes=3, seed=0, tokens=()):
    """Items are `(logits, target, id)`. With `classes=1`, one logit of a binary task."""
    generator = torch.Generator().manual_seed(seed)
    target = torch.randint(max(classes, 2), (size, *tokens), generator=generator)
    if classes == 1:
        logits = torch.randn(target.shape, generator=generator) + 2 * target - 2
    else:
        logits = torch.randn(*target.shape, classes, generator=generator)
        logits += 1.5 * torch.nn.functional.one_hot(target, classes)
    return TensorDataset(logits, target, torch.arange(size))


def loader(data=None, batch_size=8, **options):
    return DataLoader(dataset() if data is None else data, batch_size=batch_size, **options)


def reference(data, rows=slice(None), threshold=0.5):
    """scikit-learn's five default metrics on some rows of a `dataset`."""
    logits, target = (tensor[rows] for tensor in data.tensors[:2])
    if logits.ndim == target.ndim:
        predicted, average = logits.double().sigmoid() >= threshold, "binary"
        auroc = metrics.roc_auc_score(target, logits)
    else:
        logits, target = logits.flatten(0, -2), target.flatten()
        predicted, average, scores = logits.argmax(1), "macro", logits.double().softmax(1)
        areas = [metrics.roc_auc_score(target == c, scores[:, c]) for c in target.unique()]
        auroc = np.mean(areas)
    scored = metrics.precision_recall_fscore_support(target, predicted, average=average, zero_division=0)
    values = (metrics.accuracy_score(target, predicted), *scored[:3], auroc)
    return dict(zip(FIVE, map(float, values), strict=True))


def logged(values, root="val"):
    return pytest.approx({f"{root}/{name}": value for name, value in values.items()}, abs=1e-12)


def exactly(values):
    return pytest.approx(values, abs=1e-12)


def pair(batch):
    return batch[0], batch[1]


def with_ids(batch):
    return {"preds": batch[0], "target": batch[1], "ids": batch[2]}


class Steps:
    """The steps return `returns(batch)`. Training moves a weight that the predictions do not use."""

    def __init__(self, returns=pair):
        super().__init__()
        self.returns = returns
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, batch_idx):
        return self.weight.square().sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self.returns(batch)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.returns(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Echo(Steps, L.LightningModule):
    pass


def trainer(*callbacks, **options):
    return L.Trainer(callbacks=list(callbacks), **{**QUIET, **options})


def on_ranks(*callbacks, **options):
    """A Trainer for a function that `run_ranks` runs."""
    ranks = {"strategy": "ddp", "devices": torch.distributed.get_world_size()}
    return trainer(*callbacks, **{**ranks, **options})


@contextmanager
def our_info_lines():
    """What the callback writes to Lightning's log."""
    texts = []
    handler = logging.Handler()
    handler.addFilter(lambda record: record.getMessage().startswith("EvalCallback"))
    handler.emit = lambda record: texts.append(record.getMessage())
    logger = rank_zero.log
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield texts
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def our_warnings():
    """The texts of our warnings, and of Lightning's advice to sync, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield texts
        finally:
            texts += [str(w.message) for w in caught if w.category is EvalWarning or "sync_dist" in str(w.message)]
