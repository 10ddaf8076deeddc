"""What a rank sends to the others about its pass."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler, Subset

from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan
from lightning_evalkit.distributed.sampling.padding_check import PaddingRecord
from lightning_evalkit.distributed.sampling.recording import as_indices
from lightning_evalkit.distributed.sampling.row_hashes import GatherHashes
from lightning_evalkit.internals.samplers import wrapped_sampler_indices


class PassCounts(NamedTuple):
    """What has passed so far."""

    batches: int = 0
    # The samples that count, and all rows of predictions.
    samples: int = 0
    rows: int = 0
    # By how much batches had fewer rows than samples. Among flattened tokens, that is only masking.
    missing_rows: int = 0
    # Whether any batch had more rows than samples.
    flattened: bool = False
    has_ids: bool = False
    reached_limit: bool = False
    # Why samples are missing or repeated, where this rank knows.
    warning: str | None = None
    padding_dropped: bool = False
    # Why the padding was not dropped, or may not have been. Ids make up for that.
    padding_warning: str | None = None
    # The sampler has padding, but no batch was seen to hold it.
    padding_may_count: bool = False

    def after_plain_batch(self, size: int) -> "PassCounts":
        """One with a row for each sample. Several times as fast as `_replace`."""
        unchanged = self[3:]
        return PassCounts(self.batches + 1, self.samples + size, self.rows + size, *unchanged)


class SamplerShard(NamedTuple):
    """A `DistributedSampler`'s shard, and digests of the sequence that it is taken from."""

    rank: int
    num_replicas: int
    # With the epoch added. None if it does not shuffle.
    seed: int | None
    subset: bytes
    order: bytes
    members: bytes
    has_repeats: bool


class RankSamples(NamedTuple):
    """Which samples a rank reads. Indices are those of the dataset under all `Subset`s, the root."""

    root_length: int | None = None
    shard: SamplerShard | None = None
    has_distributed_sampler: bool = False
    # Whether it reads each sample of its dataset once, and the indices of those if the dataset is a `Subset`.
    reads_all: bool = False
    subset: np.ndarray | None = None
    # The recorded indices that count, in the order of the batches.
    indices: np.ndarray | None = None
    # The same as the user knows them: in the loader's dataset, or in the one that its `Subset` was taken from.
    ids: np.ndarray | None = None
    # Whether the batches came in the order of an unshuffled `DistributedSampler`.
    in_dataset_order: bool = False


@dataclass(frozen=True, eq=False)
class RankRecord:
    """`LoaderPlan` explains the fields that come from it."""

    counts: PassCounts
    planned_batches: int | None
    dataset_length: int | None
    expected_samples: int | None
    prebatched: bool
    samples: RankSamples
    # Whether the rows that count are `samples.indices`, one by one.
    rows_are_samples: bool
    # Where no `DistributedSampler` shards the loader: the sum of all samples' hashes (0 if there are only labels), a
    # sum for each tensor of the batch, and the hash of each sample.
    content_hash: int
    tensor_hashes: list[int]
    sample_hashes: np.ndarray | None
    gather_hashes: GatherHashes | None
    padding: PaddingRecord
    # Whether the pass had begun before that could be recorded.
    is_late: bool


def describe_samples(plan: LoaderPlan, dataset: Any, indices: np.ndarray | None, world_size: int) -> RankSamples:
    if not plan.has_sampler:
        return RankSamples()
    subsets = []
    needs_root = world_size > 1 or indices is not None
    while needs_root and isinstance(dataset, Subset):
        selected = as_indices(dataset.indices)
        # A `Subset` that repeats its samples is a dataset of its own, in which each repetition counts.
        if len(np.unique(selected)) != len(dataset):
            break
        subsets.append(selected)
        dataset = dataset.dataset
    subset = _select(subsets[0], subsets[1:]) if subsets else None
    shard = _shard_of(plan.sampler, subset) if plan.is_sharded else None
    return RankSamples(
        root_length=len(dataset) if subsets and hasattr(dataset, "__len__") else plan.dataset_length,
        shard=shard,
        has_distributed_sampler=isinstance(plan.sampler, DistributedSampler),
        reads_all=plan.reads_all,
        subset=subset if plan.reads_all else None,
        indices=None if indices is None else _select(indices, subsets),
        ids=None if indices is None else _select(indices, subsets[:1]),
        in_dataset_order=shard is not None and shard.seed is None and plan.sizes is not None,
    )


def _select(indices: np.ndarray, subsets: list[np.ndarray]) -> np.ndarray:
    for subset in subsets:
        if indices.dtype.kind == "i":
            indices = subset[indices]
    return indices


def _shard_of(sampler: Any, subset: np.ndarray | None) -> SamplerShard:
    # Lightning's wrapper keeps what the custom sampler inside it yielded for this pass.
    drawn = wrapped_sampler_indices(sampler.dataset)
    if drawn and isinstance(drawn[0], list):
        drawn = [index for batch in drawn for index in batch]
    order = as_indices(drawn)
    members = np.unique(order)
    return SamplerShard(
        rank=sampler.rank,
        num_replicas=sampler.num_replicas,
        seed=sampler.seed + sampler.epoch if sampler.shuffle else None,
        subset=_digest(subset),
        order=_digest(order),
        members=_digest(members),
        has_repeats=len(members) < len(order),
    )


def _digest(array: np.ndarray | None) -> bytes:
    return b"" if array is None else hashlib.blake2s(array.tobytes()).digest()
