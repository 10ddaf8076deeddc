"""What `inputs` adds to a pass and to a report's file, on the CPU.

$ OMP_NUM_THREADS=1 python benchmarks/inputs.py

The images are random crops of scikit-learn's two sample photos, with ImageNet's normalisation.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images

from lightning_evalkit import Evaluator

NUM_SAMPLES = 10_000
BATCH_SIZE = 100
NUM_CLASSES = 100


def crops(side):
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    corners = torch.randint(200, (BATCH_SIZE, 2)).tolist()
    images = torch.stack([photos[i % 2, :, y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)])
    images = (F.adaptive_avg_pool2d(images, side) * 255).round() / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return (images - mean) / std


def one_pass(batches, inputs):
    """CPU seconds of all updates and of `compute`, and the report."""
    evaluator = Evaluator(["accuracy"])
    start = time.process_time()
    for logits, target in batches:
        evaluator.update(logits, target, inputs=inputs)
    middle = time.process_time()
    report = evaluator.compute()
    return middle - start, time.process_time() - middle, report


def main():
    torch.manual_seed(0)
    target = torch.randint(NUM_CLASSES, (NUM_SAMPLES,))
    logits = torch.randn(NUM_SAMPLES, NUM_CLASSES) + 3.4 * F.one_hot(target)
    batches = list(zip(logits.split(BATCH_SIZE), target.split(BATCH_SIZE), strict=True))
    kinds = {"none": None, "texts": ["word " * 80] * BATCH_SIZE, "32 x 32": crops(32), "224 x 224": crops(224)}
    print("inputs      updates, ms   compute, ms   file, KB   accuracy")
    for name, inputs in kinds.items():
        updates, compute, report = min((one_pass(batches, inputs) for _ in range(5)), key=lambda run: run[0] + run[1])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.json")
            report.save(path)
            size = path.stat().st_size / 1000
        print(f"{name:10} {updates * 1000:12.0f} {compute * 1000:13.0f} {size:10.0f} {report['accuracy']:10.2f}")


if __name__ == "__main__":
    main()
