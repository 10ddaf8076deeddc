"""How fast does a classifier decay under noise? Each test loader is a condition, and one table compares them.

$ python examples/noisy_digits.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalCallback

NOISE = {"clean": 0.0, "light": 0.2, "heavy": 0.5}


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        images, digits = batch
        return F.cross_entropy(self.net(images), digits)

    def test_step(self, batch, batch_idx, dataloader_idx):
        images, digits = batch
        return self.net(images), digits

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def make_loader(images, digits, noise=0.0):
    pixels = torch.tensor(images / 16).float()
    return DataLoader(TensorDataset(pixels + noise * torch.randn_like(pixels), torch.tensor(digits)), 50)


def main():
    L.seed_everything(0)
    train_images, images, train_digits, digits = train_test_split(*load_digits(return_X_y=True), test_size=500)
    model = Classifier()
    L.Trainer(max_epochs=8, devices=1, logger=False, enable_checkpointing=False).fit(
        model, make_loader(train_images, train_digits)
    )

    evaluation = EvalCallback(metrics=["accuracy", "auroc", "calibration_error"])
    # The first loader is the one that the others are compared with.
    conditions = {name: make_loader(images, digits, noise) for name, noise in NOISE.items()}
    L.Trainer(devices=1, callbacks=[evaluation]).test(model, conditions, verbose=False)

    reports = evaluation.reports["test"]
    print(reports)
    for name, report in reports.items():
        for finding in report.findings:
            print(f"{name}: {finding}")


if __name__ == "__main__":
    main()
