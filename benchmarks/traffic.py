"""Bytes that a rank receives in one sync, and the number of collectives, on real processes.

python -m benchmarks.traffic
"""

import warnings

import torch
import torch.distributed as dist

from lightning_evalkit import Evaluator

SAMPLES = 50_000


def measured(function):
    """The collectives that `function` makes and the bytes that they bring from other ranks.

    It listens at the process group, so no kind of collective can slip by. An all-reduce counts as a ring's.
    """
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    received, others = [], (dist.get_world_size() - 1) / dist.get_world_size()

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "c10d":
                size = sum(leaf.nbytes for leaf in tree_leaves(args[0]) if isinstance(leaf, torch.Tensor))
                received.append(size * others * (2 if "allreduce" in operation.name() else 1))
            return operation(*args, **(kwargs or {}))

    with Listener():
        function()
    return len(received), sum(received)


def one_rank(classes):
    warnings.simplefilter("ignore")
    torch.manual_seed(dist.get_rank())
    target = torch.randint(classes, (SAMPLES // dist.get_world_size(),))
    logits = torch.randn(len(target), classes)
    logits[torch.arange(len(target)), target] += 2.5
    evaluator = Evaluator()
    for batch in zip(logits.split(256), target.split(256), strict=True):
        evaluator.update(*batch)
    return *measured(evaluator.compute), logits.nbytes * (dist.get_world_size() - 1)


if __name__ == "__main__":
    from benchmarks.traffic import one_rank as importable
    from tests.ranks import run_ranks

    print("| classes | ranks | collectives | received | a gather of all scores | ratio |\n|---|---|---|---|---|---|")
    for classes, ranks in [(10, 2), (1000, 2), (1000, 4)]:
        collectives, received, gather = run_ranks(importable, ranks, classes)[0]
        print(
            f"| {classes:,} | {ranks} | {collectives} | {received / 1e6:.2f} MB "
            f"| {gather / 1e6:.0f} MB | {gather / received:.1f}x |"
        )
