"""Real trainings that log to TensorBoard, small enough to make many of them."""

import warnings
from contextlib import suppress

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalCallback

CLASSES = ["cat", "dog", "eel"]


class CrashError(Exception):
    pass


class Model(L.LightningModule):
    """It keeps the validation's F1 by global step, for the tests to compare with."""

    def __init__(self, lr=0.05, optimizer=None, width=8, crash_in_epoch=None):
        super().__init__()
        self.save_hyperparameters("lr", "optimizer", "width")
        self.crash_in_epoch = crash_in_epoch
        self.f1_by_step = {}
        torch.manual_seed(0)
        self.net = torch.nn.Linear(width, len(CLASSES))

    def training_step(self, batch):
        if self.current_epoch == self.crash_in_epoch:
            raise CrashError
        return self.validation_step(batch)

    def validation_step(self, batch, batch_idx=0, dataloader_idx=0):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    test_step = validation_step

    def on_validation_end(self):
        if "val/f1" in self.trainer.callback_metrics:
            self.f1_by_step[self.global_step] = float(self.trainer.callback_metrics["val/f1"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


def loader(seed=0, size=120, noise=1.0, batch_size=120):
    target = torch.arange(size) % len(CLASSES)
    features = noise * torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    features[torch.arange(size), target] += 2
    return DataLoader(TensorDataset(features, target), batch_size)


def training_loader(seed=1):
    """Four steps an epoch."""
    return loader(seed, size=48, batch_size=12)


def trainer(folder, epochs=1, callback=None, checkpoint=None, hp_metric=True, **options):
    logger = TensorBoardLogger(folder, name="", version="", default_hp_metric=hp_metric)
    callbacks = [callback or EvalCallback(class_names=CLASSES), *([checkpoint] if checkpoint else [])]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options |= {"accelerator": "cpu", "enable_checkpointing": checkpoint is not None, "log_every_n_steps": 1}
    return L.Trainer(max_epochs=epochs, logger=logger, callbacks=callbacks, **quiet, **options)


def fit(folder, epochs=1, model=None, validation=None, **options):
    model = model or Model()
    fitted = trainer(folder, epochs, **options)
    fitted.fit(model, training_loader(), validation or loader())
    return fitted, model


def crash_and_resume(folder):
    """Crashes in epoch 6, and resumes after epoch 3 on data that make it worse. Returns both models."""
    crashed, resumed = Model(crash_in_epoch=6), Model()
    every_epoch = ModelCheckpoint(folder / "checkpoints", "{epoch}", save_top_k=-1)
    with suppress(CrashError):
        fit(folder, 8, crashed, checkpoint=every_epoch)
    features, target = training_loader().dataset.tensors
    mislabelled = DataLoader(TensorDataset(features, (target + 1) % len(CLASSES)), 12)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer(folder, 8).fit(resumed, mislabelled, loader(), ckpt_path=folder / "checkpoints/epoch=3.ckpt")
    return crashed, resumed
