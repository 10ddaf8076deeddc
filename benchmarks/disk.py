"""The disk that a fit with 2,000 quick validations of 10 classes takes, with TensorBoard logging.

python -m benchmarks.disk [VALIDATION SAMPLES]
"""

import logging
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.trainer import Returning, make_batches
from lightning_evalkit import EvalCallback

VALIDATIONS = 2000


def megabytes(files):
    """In whole blocks, as `du` counts."""
    return sum(file.stat().st_blocks * 512 for file in files) / 1e6


def main(samples=2000):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    batches = make_batches(int(samples))
    in_one_batch = [tuple(map(torch.cat, zip(*batches, strict=True)))]
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=VALIDATIONS,
            logger=TensorBoardLogger(folder),
            callbacks=[EvalCallback()],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loaders = [torch.utils.data.DataLoader(part, batch_size=None) for part in (batches[:1], in_one_batch)]
        start = time.perf_counter()
        trainer.fit(Returning(), *loaders)
        seconds = time.perf_counter() - start
        reports = list(Path(folder).rglob("*.json"))
        in_reports, in_events = megabytes(reports), megabytes(Path(folder).rglob("*tfevents*"))
    print(
        f"{len(reports):,} validations of {int(samples):,} samples in {seconds:.0f} s: {in_reports + in_events:.0f} MB,"
        f" of which {in_reports:.0f} MB are report files and {in_events:.0f} MB events"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
