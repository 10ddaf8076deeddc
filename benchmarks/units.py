"""What units cost: a million samples of 100,000 units in a random order, in multiples of the evaluation without units.

python -m benchmarks.units
"""

import time

import numpy as np
import torch

from lightning_evalkit import Evaluator

SAMPLES, UNITS, BATCH_SIZE = 1_000_000, 100_000, 256


def seconds(preds, target, unit, **options):
    """The least of three runs."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        evaluator = Evaluator(**options)
        for first in range(0, SAMPLES, BATCH_SIZE):
            rows = slice(first, first + BATCH_SIZE)
            evaluator.update(preds[rows], target[rows], unit=None if unit is None else unit[rows])
        evaluator.compute()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    torch.manual_seed(0)
    numbers = torch.from_numpy(np.random.default_rng(0).integers(UNITS, size=SAMPLES))
    names = [f"patient-{number}" for number in numbers.tolist()]
    tasks = {
        "binary": (torch.randn(SAMPLES) + numbers % 2, numbers % 2),
        "10 classes": (torch.randn(SAMPLES, 10) + torch.eye(10)[numbers % 10], numbers % 10),
    }
    print('| task | without units | integers | integers, `"mean"` | strings | strings, `"mean"` |\n' + "|---" * 6 + "|")
    for title, data in tasks.items():
        for intervals in (None, 0.95):
            plain = seconds(*data, None, intervals=intervals)
            ratios = [
                f"{seconds(*data, unit, intervals=intervals, aggregate=aggregate) / plain:.1f}"
                for unit in (numbers, names)
                for aggregate in (None, "mean")
            ]
            suffix = ", with intervals" if intervals else ""
            print(f"| {title}{suffix} | {plain:.2f} s | {' | '.join(ratios)} |", flush=True)
