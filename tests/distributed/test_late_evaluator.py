"""An `Evaluator` that is made after the pass began, on two real ranks. It is exact, or it says why not."""

import inspect
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

from lightning_evalkit import Evaluator
from tests.distributed.setups import DATA, EVERY, TOKENS, Contiguous, Sorting, flat, own, padded_with_ones
from tests.lightning.kit import exactly, our_warnings, pair, reference
from tests.ranks import once, run_ranks

# No copy of a sampler would own it.
GENERATOR = np.random.default_rng(0)
BEFORE_THE_LOOP = "Put evaluator = Evaluator(..., loader=loader) before the loop"


class Random(BatchSampler):
    """The padding is the last index of its sampler. It stays out of the first batch."""

    def __iter__(self):
        indices = list(self.sampler)
        first, others = indices[: self.batch_size], GENERATOR.permutation(indices[self.batch_size :]).tolist()
        yield from BatchSampler(first + others, self.batch_size, False)


class ReversedLater(BatchSampler):
    num_passes = 0

    def __iter__(self):
        self.num_passes += 1
        indices = list(self.sampler)
        yield from BatchSampler(indices if self.num_passes == 1 else indices[::-1], self.batch_size, False)


class RepeatsAtFirst(BatchSampler):
    num_passes = 0

    def __iter__(self):
        self.num_passes += 1
        indices = list(self.sampler)
        if self.num_passes == 1:
            indices[-1] = indices[-2]
        yield from BatchSampler(indices, self.batch_size, False)


class ReversedStart(DistributedSampler):
    """Only a rank's first batch shows that its shard is not torch's. Its padding is sample 3 instead of 0."""

    def __iter__(self):
        return iter([3, 2, 1, 0, *EVERY[4:], 3][self.rank :: 2])


def evaluate(batcher, sampler=None, data=DATA, step=pair, afterwards=False, ids=False, num_evaluators=1, **options):
    sampler = DistributedSampler(data, shuffle=False) if sampler is None else sampler
    batches = DataLoader(data, batch_sampler=batcher(sampler, 8, False), **options)
    evaluators = []
    for batch in list(batches) if afterwards else batches:
        before = GENERATOR.bit_generator.state, torch.get_rng_state().tolist()
        evaluators = evaluators or [Evaluator(loader=batches) for _ in range(num_evaluators)]
        for evaluator in evaluators:
            evaluator.update(*step(batch), ids=batch[2] if ids else None)
        assert (GENERATOR.bit_generator.state, torch.get_rng_state().tolist()) == before
    reports = [evaluator.compute() for evaluator in evaluators]
    assert dict(reports[0]) == dict(reports[-1])
    return dict(reports[0]), reports[0].num_rows


def without_fork():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(os, "fork")
        return evaluate(Sorting, collate_fn=padded_with_ones)


def weighted():
    return evaluate(BatchSampler, WeightedRandomSampler([1.0] * 101, 50 + dist.get_rank()))


EXACT = {
    "the padding in the first batch, without fork": (without_fork, DATA),
    "a random batch sampler, and two evaluators": (lambda: evaluate(Random, num_evaluators=2), DATA),
    "flattened tokens": (lambda: evaluate(BatchSampler, data=TOKENS, step=flat), TOKENS),
    "flattened tokens that a worker has drawn ahead": (
        lambda: evaluate(
            BatchSampler, data=TOKENS, step=flat, num_workers=1, prefetch_factor=8, multiprocessing_context="fork"
        ),
        TOKENS,
    ),
    "flattened tokens that every rank reads": (lambda: evaluate(Sorting, EVERY, TOKENS, flat), TOKENS),
    "a subclass's padding, after the pass": (lambda: evaluate(Sorting, Contiguous(DATA), afterwards=True), DATA),
    "a subclass that differs in the missed batch": (
        lambda: evaluate(BatchSampler, ReversedStart(DATA, shuffle=False)),
        DATA,
    ),
    "another first pass, with ids": (lambda: evaluate(ReversedLater, ids=True), DATA),
}
WARNED = {
    "another first pass": (lambda: evaluate(ReversedLater, afterwards=True), "101 samples", "no other rank has"),
    "a random order, after the pass": (lambda: evaluate(Random, afterwards=True), "102 samples instead", "twice"),
    "other samples in the first pass": (lambda: evaluate(RepeatsAtFirst, own(EVERY)), "101 samples", "twice"),
    "random draws": (weighted, "101 samples", "draws at random"),
}
if "in_order" in inspect.signature(DataLoader).parameters:
    WARNED["workers that deliver in any order"] = (
        lambda: evaluate(BatchSampler, num_workers=2, in_order=False, multiprocessing_context="fork"),
        "102 samples instead",
        "twice",
    )


def run_all():
    outcomes = {}
    for name, (case, *_) in {**EXACT, **WARNED}.items():
        with our_warnings() as warnings:
            result = case()
        outcomes[name] = result, set(warnings)
    return outcomes


@once
def launched():
    return run_ranks(run_all, 2)


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    _, data = EXACT[name]
    for rank in launched():
        assert rank[name] == ((exactly(reference(data)), data.tensors[1].numel()), set())


@pytest.mark.parametrize("name", WARNED)
def test_one_warning_gives_the_count_the_cause_and_the_line(name):
    _, count, cause = WARNED[name]
    _, (warning,) = launched()[0][name]
    assert count in warning and cause in warning and BEFORE_THE_LOOP in warning
