"""The time that evaluation adds to a validation epoch of a small model: hooks, logging, curves, figures and files.

python -m benchmarks.trainer [VALIDATION SAMPLES ...]

Each figure is the wall time of a whole `fit` with TensorBoard logging, up to the last byte written, per epoch.
The CPU time of all threads stands beside it.
"""

import logging
import sys
import tempfile
import time
import warnings

import lightning as L
import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch.nn.functional import cross_entropy

from benchmarks.libraries import make_collection
from benchmarks.workloads import FIVE
from lightning_evalkit import EvalCallback

CLASSES, BATCH, EPOCHS, REPEATS = 10, 128, 20, 5


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, CLASSES))

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        logits = self.net(batch[0])
        cross_entropy(logits, batch[1])
        return self.score(logits, batch[1])

    def score(self, logits, target):
        return None

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Returning(Plain):
    def score(self, logits, target):
        return logits, target


class WithTorchmetrics(Plain):
    """Its quickest use: `update` in the step, and one `compute` and log at the epoch's end."""

    def __init__(self):
        super().__init__()
        self.metrics = make_collection("multiclass", CLASSES, FIVE)

    def score(self, logits, target):
        self.metrics.update(logits, target)

    def on_validation_epoch_end(self):
        self.log_dict(self.metrics.compute())
        self.metrics.reset()


class FiveConstants(L.Callback):
    """The floor: what Lightning itself charges for a callback that logs five values."""

    def on_validation_epoch_end(self, trainer, module):
        module.log_dict(dict.fromkeys(FIVE, 0.5))


SETUPS = {
    "no metrics": (Plain, None),
    "torchmetrics": (WithTorchmetrics, None),
    "floor": (Plain, FiveConstants),
    "ours, predictions returned": (Returning, EvalCallback),
    "ours, unchanged module": (Plain, EvalCallback),
}


def seconds_per_epoch(model, callback, batches):
    """Wall time and CPU time."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            logger=TensorBoardLogger(folder),
            callbacks=[callback()] if callback else [],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        loaders = [torch.utils.data.DataLoader(part, batch_size=None) for part in (batches[:1], batches)]
        wall, cpu = time.perf_counter(), time.process_time()
        trainer.fit(model(), *loaders)
        return (time.perf_counter() - wall) / EPOCHS, (time.process_time() - cpu) / EPOCHS


def make_batches(samples):
    torch.manual_seed(0)
    target = torch.randint(CLASSES, (samples,))
    inputs = torch.randn(samples, 64) + 2.5 * torch.eye(64)[target]
    return list(zip(inputs.split(BATCH), target.split(BATCH), strict=True))


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| validation samples | set-up | ms per epoch | added | share of torchmetrics' | CPU ms added | CPU share |")
    print("|---" * 7 + "|")
    for samples in map(int, sys.argv[1:] or (2_000, 10_000, 50_000)):
        batches = make_batches(samples)
        # In turns, so that drift reaches all alike; the first turn warms up.
        turns = [
            {name: seconds_per_epoch(*setup, batches) for name, setup in SETUPS.items()} for _ in range(REPEATS + 1)
        ]
        times = {name: np.median([turn[name] for turn in turns[1:]], axis=0) * 1000 for name in SETUPS}
        added = {name: value - times["no metrics"] for name, value in times.items()}
        for name, (wall, _) in times.items():
            share = added[name] / added["torchmetrics"]
            cells = f"{wall:.1f} | {added[name][0]:.1f} | {share[0]:.2f} | {added[name][1]:.1f} | {share[1]:.2f}"
            print(f"| {samples:,} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
