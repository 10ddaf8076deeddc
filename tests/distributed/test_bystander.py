"""A training with the callback equals the training without it, bit for bit."""

import random
import warnings

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from lightning_evalkit import EvalCallback
from tests.lightning.kit import dataset, on_ranks, trainer
from tests.ranks import once, run_ranks

SIZE = 27
DATA = dataset(SIZE)
# Samplers, the dataset and the collate_fn share it. No copy of a sampler would own it.
RNG = np.random.default_rng(0)
CALLS = []


class NoisyData:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        CALLS.append(("read", int(index)))
        x, y, index = DATA[index]
        return x + 0.1 * (RNG.normal() + random.random() + np.random.rand() + torch.rand(())), y, index


class Permuting:
    def __len__(self):
        CALLS.append(("len", RNG.random()))
        return SIZE

    def __iter__(self):
        CALLS.append("iterate")
        return iter(RNG.permutation(SIZE).tolist())

    def set_epoch(self, epoch):
        CALLS.append(("set_epoch", epoch))


class Bucketing(BatchSampler):
    def __iter__(self):
        CALLS.append("iterate")
        batches = list(BatchSampler(self.sampler, self.batch_size, False))
        while batches:
            yield batches.pop(RNG.integers(len(batches)))

    def __len__(self):
        CALLS.append("len")
        return super().__len__()


def shuffling_collate(items):
    CALLS.append("collate")
    return default_collate([items[position] for position in RNG.permutation(len(items))])


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 3)
        self.batches = []

    def step(self, batch, name):
        self.batches.append([part.tolist() for part in batch])
        logits = self.net(F.dropout(batch[0], 0.3, training=True))
        loss = F.cross_entropy(logits, batch[1])
        self.log(f"{name}_loss", loss, on_epoch=True, on_step=False, sync_dist=True)
        self.batches.append(self.all_gather(batch[2][:1]).tolist())
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        return self.step(batch, "val")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def bucketed():
    return {"batch_size": 1, "batch_sampler": Bucketing(SequentialSampler(DATA), 4, False)}


WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}
SAMPLERS = {
    "sequential": dict,
    "shuffled": lambda: {"shuffle": True},
    "distributed": lambda: {"sampler": DistributedSampler(DATA)},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1.0] * SIZE, SIZE)},
    "module-level generator": lambda: {"sampler": Permuting()},
    "batch sampler": bucketed,
}
# The loader's options, the Trainer's, and those of each callback.
OPTIONS = {
    "defaults": ({}, {}, [{}]),
    "train": ({}, {}, [{"train": True}]),
    "collate_fn, two callbacks": (
        {"collate_fn": shuffling_collate},
        {},
        [{"train": True}, {"prefix": "other", "save_predictions": True, "intervals": 0.9}],
    ),
    "limits and reloading": (
        {},
        {"limit_val_batches": 2, "limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1},
        [{"train": True, "save_predictions": True}],
    ),
    "workers": ({**WORKERS, "collate_fn": shuffling_collate}, {}, [{"train": True}]),
    "persistent workers": (
        {**WORKERS, "persistent_workers": True, "collate_fn": shuffling_collate},
        {},
        [{"train": True}],
    ),
}
CASES = [
    (sampler, options)
    for sampler in SAMPLERS
    for options in OPTIONS
    if "workers" not in options or sampler in ("shuffled", "module-level generator", "batch sampler")
]


def train(sampler, options, with_callback):
    loader_options, trainer_options, callback_options = OPTIONS[options]
    L.seed_everything(0, verbose=False)
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    CALLS.clear()
    loaders = [DataLoader(NoisyData(), **{"batch_size": 4, **SAMPLERS[sampler](), **loader_options}) for _ in range(2)]
    callbacks = [EvalCallback(**values) for values in callback_options if with_callback]
    make_trainer = on_ranks if dist.get_world_size() > 1 else trainer
    model = Model()
    runner = make_trainer(*callbacks, max_epochs=2, **trainer_options)
    runner.fit(model, *loaders)
    logged = {key: float(value) for key, value in runner.callback_metrics.items()}
    validator = make_trainer(*callbacks)
    (second_run,) = validator.validate(model, loaders[1], verbose=False)
    assert ("val/f1" in logged) == with_callback
    result = {
        "weights": [parameter.tolist() for parameter in model.parameters()],
        "random streams": [random.random(), np.random.rand(), torch.rand(()).item(), RNG.random()],
        "batches": model.batches,
        "logged": [logged["train_loss"], logged["val_loss"], second_run["val_loss"]],
        "calls": list(CALLS),
        "afterwards": [batch[0].tolist() for batch in loaders[1]],
    }
    # Left to the garbage collector, each persistent worker would take 5 seconds to end.
    for used in (*loaders, runner.train_dataloader, runner.val_dataloaders, validator.val_dataloaders):
        if used._iterator is not None:
            used._iterator._shutdown_workers()
    return result


def train_all():
    warnings.simplefilter("ignore")
    results = {}
    for sampler, options in CASES:
        # These differ only in the callback.
        without_callback = results[sampler, "defaults"][0] if options == "train" else train(sampler, options, False)
        results[sampler, options] = without_callback, train(sampler, options, True)
    return results


@once
def trained(world_size):
    return run_ranks(train_all, world_size, timeout=600)


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(("sampler", "options"), CASES)
def test_the_callback_changes_nothing(sampler, options, world_size):
    for rank in trained(world_size):
        without_callback, with_callback = rank[sampler, options]
        assert with_callback == without_callback
