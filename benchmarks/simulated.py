"""Kernels, waits, bytes and memory on the simulated device, which counts them and measures no time.

python -m benchmarks.simulated

The tests run the same rows with a `divisor`, which shortens the passes.
"""

import warnings
from itertools import cycle, islice

import torch

from lightning_evalkit import Evaluator
from tests.simulated.device import DEVICE, Device


def class_batches(shape, count, dtype=torch.float32, distinct=None):
    """Logits with the classes in dimension 1, and 2.5 added to the true class."""
    torch.manual_seed(0)
    batches = []
    for _ in range(distinct or count):
        target = torch.randint(shape[1], (shape[0], *shape[2:]))
        scores = torch.randn(shape)
        scores.scatter_add_(1, target[:, None], torch.full_like(scores[:, :1], 2.5))
        batches.append((scores.to(dtype).to(DEVICE), target.to(DEVICE)))
    return list(islice(cycle(batches), count))


def share_brought_to_host(device, evaluator, batches):
    device.clear()
    for batch in batches:
        evaluator.update(*batch)
    evaluator.compute()
    return device.bytes_to_host / sum(batch[0].nbytes for batch in batches)


def kernels_per_update(device, divisor=1):
    batches = class_batches((256, 1000), max(96 // divisor, 16), distinct=1)
    evaluator = Evaluator()
    device.clear()
    for batch in batches:
        evaluator.update(*batch)
    evaluator.to(DEVICE)  # This empties the buffer.
    return device.kernels.total() / len(batches)


def waits_in_updates(device, divisor=1):
    """In all of them together, without and with ids and groups. The scores pass the limit several times."""
    batches = class_batches((4096, 10), max(60 // divisor, 10))
    ids = torch.arange(4096 * len(batches)).to(DEVICE).split(4096)
    sites = {"site": (torch.arange(4096) % 2).to(DEVICE)}
    plain, with_ids = (Evaluator(max_score_bytes=2**18) for _ in range(2))
    device.clear()
    for batch, batch_ids in zip(batches, ids, strict=True):
        plain.update(*batch)
        with_ids.update(*batch, ids=batch_ids, groups=sites)
    return device.waits


def host_share_of_classes(device, divisor=1):
    return share_brought_to_host(device, Evaluator(), class_batches((256, 1000), 100 // divisor))


def host_share_with_slices(device, divisor=1):
    sites = {"site": (torch.arange(256) % 4).to(DEVICE)}
    batches = [(*batch, None, None, sites) for batch in class_batches((256, 1000), 100 // divisor)]
    return share_brought_to_host(device, Evaluator(), batches)


def host_share_of_binary(device, divisor=1):
    torch.manual_seed(0)
    target = (torch.rand(4_000_000 // divisor) < 0.03).long()
    scores = torch.randn(len(target)) + 2 * target - 1.5
    batches = list(zip(scores.to(DEVICE).split(8192), target.to(DEVICE).split(8192), strict=True))
    return share_brought_to_host(device, Evaluator(), batches)


def host_share_of_segmentation(device, divisor=1):
    """80 MB of scores. What travels is the histograms, so the share falls as the data grows."""
    batches = class_batches((2, 19, 256 // divisor, 256), 8)
    return share_brought_to_host(device, Evaluator(max_score_bytes=2**25 // divisor), batches)


def temporary_memory(device, divisor=1):
    """In multiples of the batch."""
    (batch,) = class_batches((2048 // divisor, 32_000), 1, torch.bfloat16)
    evaluator = Evaluator(["accuracy", "log_loss"])
    device.clear()
    evaluator.update(*batch)
    evaluator.to(DEVICE)
    return device.peak_growth / batch[0].nbytes


# What is measured, how, and the most that the tests allow.
ROWS = [
    ("kernels per update, 256 x 1,000", kernels_per_update, 20),
    ("waits in all updates, past max_score_bytes too", waits_in_updates, 0),
    ("share of the scores' bytes brought to the host, 25,600 x 1,000", host_share_of_classes, 0.1),
    ("the same with 4 slices", host_share_with_slices, 0.2),
    ("the same, 4 million binary scores, 3% positive", host_share_of_binary, 0.25),
    ("the same, segmentation past max_score_bytes", host_share_of_segmentation, 0.1),
    ("temporary memory for accuracy and log loss, 2,048 x 32,000 in bf16, in batches", temporary_memory, 0.5),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for title, measure, most in ROWS:
        with Device() as counters:
            print(f"{title}: {measure(counters):.3g} (at most {most})", flush=True)
