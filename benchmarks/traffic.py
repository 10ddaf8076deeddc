"""Bytes that a rank receives in one sync, and the number of collectives, on real processes.

python -m benchmarks.traffic
"""

import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_evalkit import Evaluator

SAMPLES = 50_000


class Traffic(NamedTuple):
    collectives: int
    received: float
    # The bytes of the largest collective's result.
    largest: int


def measured(function):
    """The collectives that `function` makes and the bytes that they bring from other ranks.

    It listens at the process group, so no kind of collective can slip by. An all-reduce counts as a ring's.
    """
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sizes, received = [], []
    others = (dist.get_world_size() - 1) / dist.get_world_size()

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "c10d":
                size = sum(leaf.nbytes for leaf in tree_leaves(args[0]) if isinstance(leaf, torch.Tensor))
                sizes.append(size)
                received.append(size * others * (2 if "allreduce" in operation.name() else 1))
            return operation(*args, **(kwargs or {}))

    with Listener():
        function()
    return Traffic(len(received), sum(received), max(sizes))


def one_rank(classes, intervals):
    warnings.simplefilter("ignore")
    torch.manual_seed(dist.get_rank())
    target = torch.randint(classes, (SAMPLES // dist.get_world_size(),))
    logits = torch.randn(len(target), classes)
    logits[torch.arange(len(target)), target] += 2.5
    evaluator = Evaluator(intervals=intervals)
    for batch in zip(logits.split(256), target.split(256), strict=True):
        evaluator.update(*batch)
    return *measured(evaluator.compute), logits.nbytes * (dist.get_world_size() - 1)


if __name__ == "__main__":
    from benchmarks.traffic import one_rank as importable
    from tests.ranks import run_ranks

    print("| classes | ranks | intervals | collectives | largest | received | a gather of all scores | ratio |")
    print("|---" * 8 + "|")
    for classes, ranks, intervals in [(10, 2, None), (1000, 2, None), (1000, 4, None), (1000, 4, 0.95), (250, 2, 0.95)]:
        collectives, received, largest, gather = run_ranks(importable, ranks, classes, intervals)[0]
        print(
            f"| {classes:,} | {ranks} | {intervals} | {collectives} | {largest / 1e6:.2f} MB | {received / 1e6:.2f} MB "
            f"| {gather / 1e6:.0f} MB | {gather / received:.1f}x |"
        )
