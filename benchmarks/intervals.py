"""What intervals cost with many classes, and how often they hold the true value.

python -m benchmarks.intervals [classes] [labels] [coverage]

The runs with and without intervals take turns. CPU time is that of all threads.
"""

import logging
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from statistics import median

import lightning as L
import numpy as np
import torch

from benchmarks.memory import with_peak
from benchmarks.scale import evaluate
from benchmarks.workloads import WORKLOADS
from lightning_evalkit import EvalCallback, Evaluator


def timed(function):
    """Wall seconds and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall, time.process_time() - cpu


def classes():
    print("| workload | plain, s | with intervals, s | ratio | ratio of CPU time |\n|---|---|---|---|---|")
    for workload in (WORKLOADS[name] for name in ("classes-1000", "labels-527")):
        data = workload.data()

        def run(intervals, workload=workload, data=data):
            evaluate(workload, data, Evaluator(intervals=intervals))

        turns = [[*timed(partial(run, None)), *timed(partial(run, 0.95))] for _ in range(4)]
        plain, plain_cpu, wall, cpu = map(median, zip(*turns[1:], strict=True))
        print(f"| {workload.title} | {plain:.2f} | {wall:.2f} | {wall / plain:.1f} | {cpu / plain_cpu:.1f} |")


class Echo(L.LightningModule):
    def validation_step(self, batch):
        return tuple(batch)

    test_step = validation_step


def labels():
    print("| 100 samples of | call | seconds | CPU seconds | peak memory, MB |\n|---|---|---|---|---|")
    for num_labels in (60_000, 100_000):
        scores, target = replace(WORKLOADS["labels-527"], rows=100, columns=num_labels).data()
        loader = torch.utils.data.DataLoader(list(zip(scores.split(10), target.split(10), strict=True)), None)
        for call in ("validate", "test"):
            trainer = L.Trainer(accelerator="cpu", callbacks=[EvalCallback()], logger=False, enable_progress_bar=False)
            run = partial(getattr(trainer, call), Echo(), loader, verbose=False)
            (wall, cpu), peak = with_peak(partial(timed, run))
            print(f"| {num_labels:,} labels | `{call}()` | {wall:.1f} | {cpu:.1f} | {peak / 1e6:.0f} |", flush=True)


def many_classes(signal):
    def draw(rng, size):
        target = rng.integers(300, size=size)
        logits = rng.standard_normal((size, 300), np.float32)
        logits[np.arange(size), target] += signal
        return logits, target

    return draw


def many_labels(rng, size):
    """A sample's labels share its difficulty."""
    target = rng.random((size, 300), np.float32) < 0.05
    signal = rng.normal(2.5, 0.7, (size, 1)).astype(np.float32)
    return rng.standard_normal((size, 300), np.float32) + signal * target - 1.5, target


KINDS = {
    "300 classes, 3,000 samples": (many_classes(3), 3000),
    "300 classes, 3,000 samples, 99% right": (many_classes(5.5), 3000),
    "300 classes, 600 samples": (many_classes(3), 600),
    "300 labels, 5% positive, 1,000 samples": (many_labels, 1000),
    "300 labels, 5% positive, 100 samples": (many_labels, 100),
}
METRICS = ["accuracy", "precision", "recall", "f1", "mcc", "auroc"]


def study(draw, rng, sizes, **options):
    evaluator = Evaluator(METRICS, **options)
    for size in sizes:
        evaluator.update(*draw(rng, size))
    return evaluator.compute()


def coverage(studies=200):
    print("| data | " + " | ".join(METRICS) + " |\n" + "|---" * (len(METRICS) + 1) + "|")
    for title, (draw, size) in KINDS.items():
        rng = np.random.default_rng(0)
        truth = study(draw, rng, [10_000] * 30)
        reports = (study(draw, rng, [size], intervals=0.95, seed=seed) for seed in range(studies))
        held = [
            [each.interval(name)[0] <= truth[name] <= each.interval(name)[1] for name in METRICS] for each in reports
        ]
        print(f"| {title} | " + " | ".join(f"{share:.0%}" for share in np.mean(held, 0)) + " |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (classes, labels, coverage)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
