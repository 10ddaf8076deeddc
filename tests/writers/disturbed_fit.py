"""A short fit in a process of its own: python disturbed_fit.py FOLDER SCENARIO."""

import os
import resource
import signal
import sys
import threading
import time
import traceback

import fsspec
import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from written import sample

from lightning_evalkit import EvalCallback

folder, scenario = sys.argv[1:]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, index):
        self.log("loss", float(self.global_step))
        return self.weight**2

    def validation_step(self, batch, index):
        return tuple(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def training_thread_waits_for_the_writer():
    """It then stays there until the writer goes on. Starting a thread waits too, but only for a moment."""
    frame = sys._current_frames()[threading.main_thread().ident]
    stack = traceback.extract_stack(frame)
    return any(entry.filename.endswith("background.py") and entry.name == "wait" for entry in stack)


def press_ctrl_c_during_the_first_file():
    """The disk is slow, and Ctrl-C arrives when the temporary file exists and the training thread waits."""
    local = type(fsspec.filesystem("file"))
    write = local.pipe_file

    def slow_write(self, path, content):
        local.pipe_file = write
        write(self, path, content)
        while not training_thread_waits_for_the_writer():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(2)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    local.pipe_file = slow_write


if scenario == "size-limit":
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
else:
    press_ctrl_c_during_the_first_file()

loader = DataLoader(TensorDataset(*sample(10)), 30)
# With a value for each class, the callback's scalars need more room than the logger's file has.
callback = EvalCallback(per_class=scenario == "size-limit")
trainer = pl.Trainer(
    accelerator="cpu",
    logger=pl.loggers.TensorBoardLogger(folder, name="", version=""),
    callbacks=[callback],
    max_epochs=1 if scenario == "ctrl-c-at-the-end" else 10,
    log_every_n_steps=1,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Model(), loader, loader)
