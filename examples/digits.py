"""Train a classifier of handwritten digits on several processes, then test its best checkpoint.

$ python examples/digits.py

The module knows nothing about metrics: `EvalCallback` is the only line added. With `inputs=0` it keeps a picture of
the most confident mistakes, from the first item of each batch.
"""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_evalkit import EvalCallback


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def loss(self, batch):
        images, digits = batch
        return F.cross_entropy(self.net(images), digits)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test/loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def main():
    L.seed_everything(0)
    images, digits = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16).float().view(-1, 8, 8), torch.tensor(digits))
    # Odd sizes do not divide among the processes, and still every sample counts once.
    train, val, test = random_split(dataset, [1195, 301, 301])

    gpus = torch.cuda.device_count()
    trainer = L.Trainer(
        accelerator="cuda" if gpus else "cpu",
        devices=gpus or 2,
        strategy="ddp",
        max_epochs=12,
        log_every_n_steps=10,
        callbacks=[EvalCallback(inputs=0, prog_bar=["f1"]), ModelCheckpoint(monitor="val/f1", mode="max")],
    )
    model = Classifier()
    trainer.fit(model, DataLoader(train, 32, shuffle=True), DataLoader(val, 64))
    trainer.test(model, DataLoader(test, 64), ckpt_path="best")
    trainer.print("\nTo see the curves and the mistakes, run this and open the Evaluation tab:")
    trainer.print("  tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
