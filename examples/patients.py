"""Patients with several images each: intervals that count patients, and a diagnosis from all of a patient's images.

$ python examples/patients.py
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_evalkit import EvalCallback


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(16, 1), nn.Flatten(0))

    def training_step(self, batch):
        return F.binary_cross_entropy_with_logits(self.net(batch["image"]), batch["ill"])

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def make_loader(num_patients, shuffle=False):
    """Made-up images. Illness brightens them a little, and those of one patient look alike."""
    samples = []
    for number in range(num_patients):
        ill = (torch.rand(()) < 0.4).float()
        anatomy = torch.randn(4, 4) + 0.45 * ill
        for _ in range(8):
            samples.append({"image": anatomy + 0.8 * torch.randn(4, 4), "ill": ill, "patient": f"P{number:03}"})
    return DataLoader(samples, batch_size=64, shuffle=shuffle)


def main():
    L.seed_everything(0)
    model = Classifier()
    callbacks = {
        "images, as if independent": EvalCallback(["auroc"], prefix="naive"),
        "images, counting patients": EvalCallback(["auroc"], prefix="images", unit="patient"),
        "patients": EvalCallback(["auroc"], prefix="patients", unit="patient", aggregate="mean"),
    }
    L.Trainer(max_epochs=3, devices=1, logger=False).fit(model, make_loader(400, shuffle=True))
    L.Trainer(devices=1, callbacks=list(callbacks.values())).test(model, make_loader(150), verbose=False)

    print(f"\n{'AUROC of':28}value  95% interval")
    for title, callback in callbacks.items():
        report = callback.reports["test"]
        low, high = report.interval("auroc")
        print(f"{title:28}{report['auroc']:.3f}  {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
