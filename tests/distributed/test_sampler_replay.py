"""Looking at a loader's samplers changes nothing about the loader or the random streams."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import LoaderTracker
from lightning_evalkit.distributed.sampling.row_hashes import is_flattened_by_sample, row_hashes
from tests.lightning.kit import dataset, loader


class Restless:
    def __init__(self):
        self.order, self.generator = list(range(101)), torch.Generator().manual_seed(0)

    def __len__(self):
        return 101

    def __iter__(self):
        random.shuffle(self.order)
        np.random.shuffle(self.order)
        for index in torch.randperm(101)[torch.randperm(101, generator=self.generator)]:
            yield self.order[index]


def test_a_replay_leaves_the_sampler_and_all_random_streams_alone():
    def order(look):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        batches = loader(sampler=Restless())
        if look:
            assert LoaderTracker(batches, Ranks.alone()).plan.batches == 13
        return torch.cat([batch[2] for batch in batches]).tolist()

    assert order(look=True) == order(look=False)


@pytest.mark.parametrize("make", [lambda: itertools.cycle(range(5)), lambda: (i for i in range(101))])
def test_endless_and_one_shot_samplers_are_not_used_up(make):
    batches = loader(sampler=make())
    assert LoaderTracker(batches, Ranks.alone()).plan.sizes is None
    assert next(iter(batches))[2][:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("size", [1, 2, 7, 15, 16, 17])
def test_the_kept_rows_are_the_dataset(size, ranks):
    data, kept = dataset(size), []
    for rank in range(ranks):
        batches = loader(data, 4, sampler=DistributedSampler(data, ranks, rank))
        coverage = LoaderTracker(batches, Ranks.alone())
        for _, _, ids in batches:
            coverage.keep(len(ids), False)
            coverage.undo()
            rows = coverage.keep(len(ids), False)
            kept += (ids if rows is None else ids[rows]).tolist()
    assert sorted(kept) == list(range(size))


def test_a_row_order_is_proved_only_where_another_would_not_fit():
    labels = torch.arange(12).reshape(3, 4)
    assert is_flattened_by_sample(labels.flatten(), {"labels": labels}, 3)
    assert is_flattened_by_sample(labels[:, 1:].flatten(), {"labels": labels}, 3)
    assert not is_flattened_by_sample(labels.T.flatten(), {"labels": labels}, 3)
    assert not is_flattened_by_sample(labels.flatten() * 0, {"labels": labels * 0}, 3)


def test_row_hashes_need_no_host_and_tell_one_hot_rows_apart():
    assert row_hashes([torch.ones(4, 3, device="meta"), torch.ones(4, dtype=torch.bool, device="meta")], 4).shape == (
        4,
    )
    assert len(row_hashes(torch.eye(200), 200).unique()) == 200
