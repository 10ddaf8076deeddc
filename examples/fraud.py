"""Fraud at 1%: at the usual threshold of 0.5 the model seldom fires, so let validation pick a better one.

$ python examples/fraud.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalCallback


class Detector(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch):
        features, fraud, _ = batch
        return F.binary_cross_entropy_with_logits(self.net(features), fraud)

    def validation_step(self, batch):
        features, fraud, abroad = batch
        # `groups` adds the same metrics for each kind of payment.
        places = ["abroad" if flag else "home" for flag in abroad.tolist()]
        return {"logits": self.net(features), "target": fraud, "groups": {"place": places}}

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)


def make_loader(size):
    """Fraud shifts the features a little, and less so abroad."""
    fraud, abroad = (torch.rand(size, 1) < 0.01).float(), torch.rand(size) < 0.3
    features = torch.randn(size, 8) + fraud * torch.where(abroad, 0.45, 0.8)[:, None]
    return DataLoader(TensorDataset(features, fraud, abroad), batch_size=1000)


def main():
    L.seed_everything(0)
    model = Detector()
    evaluation = EvalCallback(
        metrics=["accuracy", "precision", "recall", "f1", "average_precision"],
        class_names=["honest", "fraud"],
        tune_threshold="f1",
    )
    best = ModelCheckpoint(monitor="val/average_precision", mode="max")
    trainer = L.Trainer(max_epochs=4, devices=1, log_every_n_steps=10, callbacks=[evaluation, best])
    trainer.fit(model, make_loader(40_000), make_loader(30_000))
    # The checkpoint holds its epoch's threshold, and the test applies it.
    trainer.test(model, make_loader(30_000), ckpt_path="best")

    val, test = evaluation.reports["val"], evaluation.reports["test"]
    low, high = test.interval("f1")
    print(f"\nAt threshold 0.5, validation F1 is {val['f1']:.2f}.")
    print(f"At the tuned threshold {test.threshold:.2f}, test F1 is {test['f1']:.2f} ({low:.2f} to {high:.2f}).")


if __name__ == "__main__":
    main()
