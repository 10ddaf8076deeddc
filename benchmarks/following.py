"""How much longer a validation step takes while its tensors are followed: `python benchmarks/following.py`.

A BERT of 12 layers makes many operations, and each one costs the same whatever its size. So the tensors here are tiny,
and the noise of the step itself does not hide the cost. Each figure is a median over new callbacks.
"""

import argparse
import logging
import time
import warnings

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForTokenClassification

from lightning_evalkit import EvalCallback

NUM_STEPS = 16
# Counted from 0.
STEPS = {"first step": [0], "later steps that are followed": [1, 2, 3, 7], "other steps": [9, 10, 11, 12, 13, 14]}
QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}


class Tagger(L.LightningModule):
    def __init__(self, reduction):
        super().__init__()
        self.reduction = reduction
        self.bert = BertForTokenClassification(BertConfig(hidden_size=48, intermediate_size=96, num_labels=5))
        self.starts = []

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.starts.append(time.perf_counter())
        return batch

    def validation_step(self, batch, batch_idx):
        tokens, labels = batch
        logits = self.bert(tokens).logits
        return F.cross_entropy(logits.transpose(1, 2), labels, reduction=self.reduction).mean()


def step_times(model, **options):
    data = TensorDataset(torch.randint(1000, (4 * NUM_STEPS, 16)), torch.randint(5, (4 * NUM_STEPS, 16)))
    model.starts = []
    trainer = L.Trainer(callbacks=[EvalCallback(["accuracy"], **options)], **QUIET)
    trainer.validate(model, DataLoader(data, 4), verbose=False)
    return np.diff(model.starts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(f"torch {torch.__version__}, cpu, 1 thread")
    print(f"{'reduction':11}{'steps':31}{'with mask and task, ms':>24}{'added without, ms':>19}")
    for reduction in ("mean", "none"):
        model = Tagger(reduction)
        runs = [(step_times(model, mask=False, task="multiclass"), step_times(model)) for _ in range(args.repeats)]
        plain, followed = 1e3 * np.array(runs).swapaxes(0, 1)
        for name, steps in STEPS.items():
            added = np.median((followed - plain)[:, steps])
            print(f"{reduction:11}{name:31}{np.median(plain[:, steps]):24.1f}{added:19.1f}", flush=True)


if __name__ == "__main__":
    main()
