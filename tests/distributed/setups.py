"""Loaders that users build, each with its outcome on 1, 2 and 3 ranks, and with ids."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from tests.lightning.kit import dataset, loader, pair

DATA = dataset()
TOKENS = dataset(tokens=(5,))
AS_GIVEN = {"use_distributed_sampler": False}
EVERY = list(range(101))


@dataclass
class Setup:
    name: str
    make: Callable
    # On 1, 2 and 3 ranks: "exact" or "warning".
    outcomes: str = "exact exact exact"
    # Words of the warning on several ranks.
    says: str = ""
    trainer: dict = field(default_factory=dict)
    returns: Callable = pair
    data: TensorDataset = DATA
    # The ids that count, from those that each rank's steps saw, batch by batch.
    counts: Callable | None = None
    # The outcome when the step also returns ids; None where it cannot.
    with_ids: str | None = "exact"
    # Whether some ranks drop, as padding, a sample that no other rank reads.
    loses_padding: bool = False


def own(items):
    return items[dist.get_rank() :: dist.get_world_size()]


def part(rows):
    return TensorDataset(*DATA[rows])


class Sorting(BatchSampler):
    def __iter__(self):
        yield from BatchSampler(sorted(self.sampler, key=lambda i: i * 37 % 101), self.batch_size, False)


class InPairs(BatchSampler):
    def __iter__(self):
        yield from BatchSampler(self.sampler, 2, False)

    def __len__(self):
        return (len(self.sampler) + 1) // 2


class Shuffling(BatchSampler):
    def __iter__(self):
        batches = list(BatchSampler(self.sampler, self.batch_size, False))
        random.shuffle(batches)
        yield from batches


class Deaf(BatchSampler):
    """Ignores its sampler."""

    def __iter__(self):
        yield from BatchSampler(EVERY, self.batch_size, False)

    def __len__(self):
        return 13


class DeafAndShort(Deaf):
    def __len__(self):
        return BatchSampler.__len__(self)


class SortedShard(DistributedSampler):
    def __iter__(self):
        return iter(sorted(super().__iter__()))


class Contiguous(DistributedSampler):
    """Each rank takes one block of the padded indices, so that the last rank has all the padding."""

    def __iter__(self):
        shuffled = torch.randperm(len(self.dataset), generator=torch.Generator().manual_seed(0))
        indices = (shuffled if self.shuffle else shuffled.sort().values).tolist()
        return iter((indices * 2)[self.rank * self.num_samples :][: self.num_samples])


class OwnOrder(DistributedSampler):
    def __iter__(self):
        return iter((EVERY[: len(self.dataset)][::-1] * 2)[self.rank : self.total_size : self.num_replicas])


class PadsFirst(DistributedSampler):
    def __iter__(self):
        padding = [51] * (self.total_size - len(EVERY))
        return iter((padding + EVERY[::-1])[self.rank :: self.num_replicas])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (DATA[row] for row in self.rows)


class SizedStream(Stream):
    def __len__(self):
        return 101


def batched_by(kind):
    return lambda: DataLoader(DATA, batch_sampler=kind(torch.utils.data.SequentialSampler(DATA), 8, False))


def per_rank():
    return torch.Generator().manual_seed(dist.get_rank())


def sort_by_id(items):
    return default_collate(sorted(items, key=lambda item: item[2]))


def texts(items):
    """Nothing but the labels is a tensor."""
    return [str(int(item[2])) for item in items], torch.stack([item[1] for item in items])


def from_texts(batch):
    return DATA[[int(text) for text in batch[0]]][0], batch[1]


def padded_with_ones(items):
    tokens = [torch.full((int(item[2]) + 1,), 7) for item in items]
    return [*default_collate(items), torch.nn.utils.rnn.pad_sequence(tokens, True, 1)]


def by_length(items):
    return padded_with_ones(sorted(items, key=lambda item: item[2]))


def without_sample_3(items):
    return default_collate([item for item in items if item[2] != 3])


def flat(batch):
    return batch[0].flatten(0, 1), batch[1].flatten()


def time_first(batch):
    return batch[0].transpose(0, 1).flatten(0, 1), batch[1].T.flatten()


def sorted_in_step(batch):
    order = batch[0][:, 0].argsort()
    return batch[0][order], batch[1][order]


def joined(batch):
    live = [own for own in batch.values() if own is not None]
    return tuple(torch.cat([own[column] for own in live]) for column in (0, 1))


def side_by_side(mode):
    return lambda: CombinedLoader({"a": loader(part(slice(70)), 12), "b": loader(part(slice(70, None)), 6)}, mode)


def all_draws(seen):
    return [i for own in seen for batch in own for i in batch]


def without_padding(split_twice=False):
    def counts(seen):
        rows = []
        for rank, batches in enumerate(seen):
            total = len(range(rank, 101, len(seen))) if split_twice else 101
            rows += all_draws([batches])[: len(range(rank, total, len(seen)))]
        return rows

    return counts


WARNING, ON_SEVERAL = "warning warning warning", "exact warning warning"

SETUPS = [
    Setup("A plain `DataLoader`", loader),
    Setup("`shuffle=True`", lambda: loader(shuffle=True)),
    Setup("`num_workers=2`", lambda: loader(num_workers=2, multiprocessing_context="fork")),
    Setup("`batch_size=1`", lambda: loader(batch_size=1)),
    Setup(
        "`batch_size=None`, with ready-made batches as items",
        lambda: DataLoader([DATA[start : start + 15] for start in range(0, 101, 15)], batch_size=None),
    ),
    Setup("A `Subset`", lambda: loader(Subset(DATA, EVERY[::-1]))),
    Setup("A custom sampler with a fixed order", lambda: loader(sampler=EVERY[::-1])),
    Setup(
        "A dataset whose keys are no integers",
        lambda: loader({f"k{i}": DATA[i] for i in EVERY}, sampler=[f"k{i}" for i in EVERY]),
    ),
    Setup("A `collate_fn` that keeps the order", lambda: loader(collate_fn=lambda items: default_collate(items))),
    Setup("A `collate_fn` that pads", lambda: loader(collate_fn=padded_with_ones)),
    Setup(
        "A `SubsetRandomSampler`, seeded alike on all ranks",
        lambda: loader(sampler=SubsetRandomSampler(EVERY[:61], torch.Generator().manual_seed(0))),
        data=part(slice(61)),
    ),
    Setup("Your own `DistributedSampler`", lambda: loader(sampler=DistributedSampler(DATA, seed=3))),
    Setup(
        "A `DistributedSampler` subclass that does not pad",
        lambda: loader(sampler=UnrepeatedDistributedSampler(DATA, shuffle=False)),
    ),
    Setup("A subclass that sorts its shard", lambda: loader(sampler=SortedShard(DATA), collate_fn=sort_by_id)),
    Setup("A subclass that pads the last block", lambda: loader(sampler=Contiguous(DATA))),
    Setup(
        "The same, with a `collate_fn`",
        lambda: loader(part(slice(100)), sampler=Contiguous(range(100)), collate_fn=padded_with_ones),
        data=part(slice(100)),
    ),
    Setup("A subclass with its own order", lambda: loader(sampler=OwnOrder(DATA), collate_fn=padded_with_ones)),
    Setup("A batch sampler that keeps the order", batched_by(InPairs)),
    Setup("A batch sampler that reorders, the same way each time", batched_by(Sorting)),
    Setup("A batch sampler that ignores its sampler and yields everything", batched_by(Deaf)),
    Setup("A loader that every rank reads in full", loader, trainer=AS_GIVEN),
    Setup("The same, shuffled", lambda: loader(shuffle=True, generator=per_rank()), trainer=AS_GIVEN),
    Setup(
        "A sampler that shards itself, with `use_distributed_sampler=False`",
        lambda: loader(sampler=own(EVERY)),
        trainer=AS_GIVEN,
    ),
    Setup(
        "A dataset per rank, with `use_distributed_sampler=False`", lambda: loader(part(own(EVERY))), trainer=AS_GIVEN
    ),
    Setup("The same, all of one length", lambda: loader(part(own(EVERY[:96]))), trainer=AS_GIVEN, data=part(slice(96))),
    Setup("A `Subset` per rank", lambda: loader(Subset(DATA, own(EVERY))), trainer=AS_GIVEN),
    Setup(
        "Uneven batch counts",
        lambda: loader(Subset(DATA, [i for i in EVERY if min(i // 5, dist.get_world_size() - 1) == dist.get_rank()])),
        trainer=AS_GIVEN,
    ),
    Setup("An `IterableDataset` whose shards add up to its `len()`", lambda: loader(SizedStream(own(EVERY)))),
    Setup("Token outputs shaped `[B, T, C]`", lambda: loader(TOKENS), data=TOKENS),
    Setup("Tokens flattened sample by sample", lambda: loader(TOKENS), returns=flat, data=TOKENS, with_ids=None),
    Setup(
        "The same, with labels that the step renames",
        lambda: loader(TensorDataset(TOKENS.tensors[0], TOKENS.tensors[1] * 100, TOKENS.tensors[2]), 20),
        returns=lambda batch: flat([batch[0], batch[1] // 100]),
        data=TOKENS,
        with_ids=None,
    ),
    Setup("`CombinedLoader`, `max_size`", side_by_side("max_size"), returns=joined, with_ids=None),
    Setup(
        "The same, with a subclass that has its own order",
        lambda: CombinedLoader(
            {"a": loader(part(slice(70)), 12, sampler=OwnOrder(range(70))), "b": loader(part(slice(70, None)), 6)},
            "max_size",
        ),
        returns=joined,
        with_ids=None,
    ),
    Setup(
        "`CombinedLoader`, `max_size_cycle`",
        lambda: CombinedLoader(
            {"a": loader(part(slice(70)), 6), "b": loader(part(slice(70, None)), 6)}, "max_size_cycle"
        ),
        returns=joined,
        with_ids=None,
    ),
    Setup(
        "`CombinedLoader`, `min_size`",
        lambda: CombinedLoader({"a": loader(part(slice(70)), 6), "b": loader(part(slice(70, None)), 6)}, "min_size"),
        WARNING,
        "of 70 samples: the pass ended after",
        returns=joined,
        with_ids=None,
    ),
    Setup("`limit_val_batches`", loader, WARNING, "limit_val_batches", {"limit_val_batches": 3}, with_ids="warning"),
    Setup(
        "`drop_last=True` on the loader",
        lambda: loader(drop_last=True),
        WARNING,
        "96 of 101 samples: the loader leaves the others out, by drop_last",
        with_ids="warning",
    ),
    Setup(
        "`drop_last=True` on a `DistributedSampler`",
        lambda: loader(sampler=DistributedSampler(DATA, drop_last=True)),
        "exact warning warning",
        "drop_last",
        with_ids="warning",
    ),
    Setup(
        "A batch sampler that ignores its sampler and is cut short",
        batched_by(DeafAndShort),
        "exact warning warning",
        "of 101 samples",
        with_ids="warning",
    ),
    Setup(
        "`WeightedRandomSampler`, seeded alike on all ranks, and a `collate_fn`",
        lambda: loader(
            sampler=WeightedRandomSampler([1.0] * 101, 101, generator=torch.Generator().manual_seed(0)),
            collate_fn=padded_with_ones,
        ),
        WARNING,
        "repeats samples",
        counts=without_padding(),
        with_ids="warning",
    ),
    Setup("Tokens flattened time first", lambda: loader(TOKENS), returns=time_first, data=TOKENS, with_ids=None),
    Setup(
        "A `collate_fn` that drops samples",
        lambda: loader(collate_fn=without_sample_3),
        WARNING,
        "100 of 101 samples: the batches gave 1 row of predictions fewer",
        with_ids="warning",
    ),
    Setup(
        "A step that reorders its rows, where others have the label of the repeated sample",
        lambda: loader(batch_size=7),
        "exact exact warning",
        "102 samples instead of 101: the sample that DistributedSampler repeats",
        returns=sorted_in_step,
        counts=all_draws,
        with_ids=None,
    ),
    Setup(
        "An `IterableDataset` that every worker reads in full",
        lambda: loader(Stream(own(EVERY)), num_workers=2, multiprocessing_context="fork"),
        WARNING,
        "each worker",
        counts=lambda seen: EVERY * 2,
    ),
    Setup(
        "Any other sharded `IterableDataset`",
        lambda: loader(Stream(own(EVERY))),
        "exact warning warning",
        "101 samples: the loader has no sampler",
    ),
    Setup(
        "An `IterableDataset` that every rank reads in full, in any order",
        lambda: loader(Stream(torch.randperm(101, generator=per_rank()).tolist())),
        "exact warning warning",
        "101 samples: every rank read the same",
    ),
    Setup(
        "An `IterableDataset` under `limit_val_batches`",
        lambda: loader(Stream(own(EVERY))),
        WARNING,
        "a limit ended the pass",
        {"limit_val_batches": 3},
        with_ids="warning",
    ),
    Setup(
        "`in_order=False` with workers", lambda: loader(num_workers=2, in_order=False, multiprocessing_context="fork")
    ),
    Setup("A batch sampler that shuffles at random", batched_by(Shuffling)),
    Setup("A `collate_fn` that reorders its batch", lambda: loader(collate_fn=sort_by_id)),
    Setup("A `collate_fn` that sorts by length and pads", lambda: loader(collate_fn=by_length)),
    Setup(
        "The same, in persistent workers",
        lambda: loader(collate_fn=by_length, num_workers=2, persistent_workers=True, multiprocessing_context="fork"),
    ),
    Setup(
        "A sampler with another random order on each rank, and a `collate_fn`",
        lambda: loader(sampler=SubsetRandomSampler(EVERY, per_rank()), collate_fn=padded_with_ones),
        ON_SEVERAL,
        "another order",
        counts=without_padding(),
        with_ids="warning",
        loses_padding=True,
    ),
    Setup(
        "A sampler that shards itself, sharded again by Lightning",
        lambda: loader(sampler=own(EVERY)),
        ON_SEVERAL,
        "use_distributed_sampler=False",
        counts=without_padding(split_twice=True),
        with_ids="warning",
        loses_padding=True,
    ),
    Setup(
        "A `Subset` per rank, sharded again by Lightning",
        lambda: loader(Subset(DATA, own(EVERY))),
        ON_SEVERAL,
        "different datasets",
        counts=without_padding(split_twice=True),
        with_ids="warning",
        loses_padding=True,
    ),
    Setup(
        "Samplers whose shares overlap, and a `collate_fn`",
        lambda: loader(sampler=own(EVERY) + EVERY[: dist.get_rank()], collate_fn=padded_with_ones),
        ON_SEVERAL,
        "instead of 101: the ranks' parts of the dataset overlap",
        AS_GIVEN,
        counts=all_draws,
    ),
    Setup(
        "`DistributedSampler`s with different seeds",
        lambda: loader(sampler=DistributedSampler(DATA, seed=dist.get_rank())),
        ON_SEVERAL,
        "seed",
        counts=without_padding(),
        with_ids="warning",
        loses_padding=True,
    ),
]
