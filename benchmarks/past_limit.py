"""The time of an evaluation that passes max_score_bytes, in multiples of a softmax of the same scores.

python -m benchmarks.past_limit [pixels] [vocabulary] [--threads N] [--limits N] [--repeats N]

The two take turns batch by batch in one process, so that a busy machine slows both alike.
"""

import argparse
import time
import warnings
from itertools import cycle, islice

import torch

from lightning_evalkit import Evaluator
from lightning_evalkit.options import MAX_SCORE_BYTES

SHAPES = {"pixels": (2, 19, 512, 512), "vocabulary": (256, 32_000)}
DISTINCT_BATCHES = 8


def make_batch(shape):
    """Normal logits with 2.5 added to the true class."""
    target = torch.randint(shape[1], (shape[0], *shape[2:]))
    scores = torch.randn(shape)
    scores.scatter_add_(1, target[:, None], torch.full_like(scores[:, :1], 2.5))
    return scores, target


def seconds(function, *arguments):
    # With one thread, the processor's time is the wall time without what other programs take.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    result = function(*arguments)
    return clock() - start, result


def measure(batches, num_batches):
    """The ratio for the whole evaluation, that for the second half of the updates, and AUROC's error bound."""
    evaluator = Evaluator()
    softmax, updates = [], []
    for scores, target in islice(cycle(batches), num_batches):
        softmax.append(seconds(scores.softmax, 1)[0])
        updates.append(seconds(evaluator.update, scores, target)[0])
    compute, report = seconds(evaluator.compute)
    half = num_batches // 2
    whole = (sum(updates) + compute) / sum(softmax)
    return whole, sum(updates[half:]) / sum(softmax[half:]), compute, sum(softmax), report.results["auroc"].error_bound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(SHAPES))
    parser.add_argument("--threads", type=int, default=1, help="torchrun gives each rank one")
    parser.add_argument("--limits", type=float, default=8, help="the scores' size, in multiples of the limit")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    warnings.simplefilter("ignore")
    for name in arguments.workloads or SHAPES:
        torch.manual_seed(0)
        batches = [make_batch(SHAPES[name]) for _ in range(DISTINCT_BATCHES)]
        num_batches = round(arguments.limits * MAX_SCORE_BYTES / batches[0][0].nbytes)
        whole, late, compute, softmax, bound = min(measure(batches, num_batches) for _ in range(arguments.repeats))
        print(
            f"{name}, {num_batches} batches of {SHAPES[name]}: {whole:.1f} times a softmax ({softmax:.1f} s), with a "
            f"compute of {compute:.1f} s. Updates past the limit: {late:.1f} times. Error bound {bound:.2e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
