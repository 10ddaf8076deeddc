"""A small dataset with known scores, and modules that record which samples they see."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from lightning_evalkit import AUROC, Accuracy, CountMetric, F1Score, FBetaScore, cross_validate

SAMPLES = 61
generator = torch.Generator().manual_seed(0)
LABELS = (torch.arange(SAMPLES) % 3 == 0).float()
SCORES = torch.randn(SAMPLES, generator=generator) + 2 * LABELS - 1
# A sample's input is its index, so that a model can tell what it saw.
DATA = TensorDataset(torch.arange(SAMPLES), LABELS)
QUICK = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


class Steps:
    """Scores each sample with `SCORES`, plus a bias that learns at the rate `lr`."""

    def __init__(self, lr=0.0, crash=False):
        super().__init__()
        self.save_hyperparameters({"lr": lr})
        self.crash, self.bias = crash, nn.Parameter(torch.zeros(()))
        self.seen = {"train": [], "validate": [], "test": []}

    def training_step(self, batch):
        if self.crash:
            raise RuntimeError("power cut")
        index, y = batch
        self.seen[self.trainer.state.stage.value] += index.tolist()
        return F.binary_cross_entropy_with_logits(SCORES[index] + self.bias, y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Model(Steps, L.LightningModule):
    """Like many modules, it has no test_step."""

    validation_step = Steps.training_step


class Factory:
    def __init__(self, kind=Model, crash_at=None, **options):
        self.kind, self.crash_at, self.options, self.models = kind, crash_at, options, []

    def __call__(self):
        self.models.append(self.kind(crash=len(self.models) == self.crash_at, **self.options))
        return self.models[-1]


def run(make_model=Model, dataset=DATA, **options):
    defaults = {"k": 3, "trainer": QUICK, "batch_size": 8, "val_fraction": 0.25, "intervals": None}
    return cross_validate(make_model, dataset, **{**defaults, **options})


def crash(fold, **options):
    with pytest.raises(RuntimeError, match="power cut"):
        run(Factory(crash_at=fold), **options)


def assert_exact(report, index=slice(None)):
    assert report.num_samples == len(LABELS[index])
    assert report["auroc"] == pytest.approx(roc_auc_score(LABELS[index], SCORES[index]), abs=1e-12)
    assert report["f1"] == pytest.approx(f1_score(LABELS[index], SCORES[index] >= 0), abs=1e-12)


class Cost(CountMetric):
    """A user's metric with an argument of its own."""

    def __init__(self, miss, **options):
        super().__init__(**options)
        self.miss = miss

    def formula(self, counts):
        return (counts.fp + self.miss * counts.fn) / (counts.tp + counts.fp + counts.fn + counts.tn)


def metric_modules(**changes):
    """The metrics of `stored/manifest-v1-metrics.json`."""
    metrics = {
        "f2": FBetaScore(beta=2, threshold=0.3),
        "auroc": AUROC(),
        "accuracy": Accuracy(zero_division=float("nan")),
        "f1": F1Score(threshold=0.5),
        "cost": Cost(5),
    }
    return metrics | changes
