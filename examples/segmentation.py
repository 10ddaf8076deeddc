"""Segmentation, scored by Dice per image, without the background.

$ python examples/segmentation.py

Some pixels have no label. The loss's `ignore_index` keeps them out of the metrics too.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_evalkit import EvalCallback

CLASSES = ["background", "water", "forest"]
UNLABELLED = 255


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, len(CLASSES), 1))

    def training_step(self, batch):
        images, masks = batch
        return F.cross_entropy(self.net(images), masks, ignore_index=UNLABELLED)

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def make_loader(size):
    """Noisy pictures of 32 x 32 pixels, whose outermost pixels have no label."""
    terrain = F.interpolate(torch.randn(size, 3, 4, 4), size=32, mode="bilinear")
    masks = F.pad(terrain.argmax(1)[:, 1:-1, 1:-1], (1, 1, 1, 1), value=UNLABELLED)
    return DataLoader(TensorDataset(terrain + 0.5 * torch.randn_like(terrain), masks), batch_size=8)


def main():
    L.seed_everything(0)
    model = Segmenter()
    # "dice" scores each image by itself. "jaccard" is the mean intersection over union of all pixels together.
    # With `labels` the background is no part of their averages, yet a false positive on it still counts.
    evaluation = EvalCallback(["dice", "jaccard"], class_names=CLASSES, labels=["water", "forest"], intervals="test")
    trainer = L.Trainer(max_epochs=3, devices=1, log_every_n_steps=10, callbacks=[evaluation])
    trainer.fit(model, make_loader(160), make_loader(40))
    trainer.test(model, make_loader(40))


if __name__ == "__main__":
    main()
