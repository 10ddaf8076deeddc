"""What a rank sends to the others about its pass."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan
from lightning_evalkit.distributed.sampling.repeated_sample import BatchExcerpt
from lightning_evalkit.distributed.sampling.row_hashes import GatherHashes
from lightning_evalkit.distributed.sampling.sampler_replay import is_batch
from lightning_evalkit.internals.samplers import wrapped_sampler_indices


class PassCounts(NamedTuple):
    """What has passed so far."""

    batches: int = 0
    # Samples that count, and all rows of predictions.
    samples: int = 0
    rows: int = 0
    flattened: bool = False
    has_ids: bool = False
    # Why samples are missing or repeated, where this rank knows.
    cause: str | None = None
    # By how much batches had fewer rows than samples. Among flattened tokens, that is only masking.
    missing: int = 0


class SamplerShard(NamedTuple):
    """A `DistributedSampler`'s shard, and digests of the sequence that it is taken from."""

    rank: int
    num_replicas: int
    seed: int | None
    subset: bytes
    order: bytes
    members: bytes
    repeats: bool


@dataclass(frozen=True, eq=False)
class RankRecord:
    """`LoaderPlan` explains the fields that come from it."""

    seen: PassCounts
    unsupported_reason: str | None
    batches: int | None
    length: int | None
    population: int | None
    prebatched: bool
    in_order: bool
    shard: SamplerShard | None
    # The length of the dataset under all `Subset`s, and the indices in it; None with `whole` for all of it.
    root_length: int | None
    indices: np.ndarray | None
    whole: bool
    # See `row_hashes.fingerprint`.
    fingerprint: list[int]
    # Hashes of the rows of the first batch, and of the batch that ends in padding.
    first_rows: list[int]
    padded_rows: list[int]
    # The batch with this rank's first sample, and the one from which padding was removed.
    first_sample: BatchExcerpt | None
    padded: BatchExcerpt | None
    origin: tuple[int, int] | None
    custom_collate: bool
    # See `row_hashes.gather_hashes`.
    gather_hashes: GatherHashes | None

    @classmethod
    def of(cls, plan: LoaderPlan, dataset: Any, is_distributed: bool, **observed: Any) -> "RankRecord":
        indices, subset = plan.indices, None
        while is_distributed and plan.population is not None and isinstance(dataset, Subset):
            inner = np.asarray(dataset.indices, np.int64)
            subset, dataset = inner if subset is None else inner[subset], dataset.dataset
        if subset is not None and (plan.whole or indices is not None):
            indices = np.sort(subset if indices is None else subset[indices])
        return cls(
            batches=plan.batches,
            length=plan.length,
            population=plan.population,
            prebatched=plan.prebatched,
            in_order=plan.sizes is not None,
            shard=None if plan.distributed_sampler is None else _shard_of(plan.distributed_sampler, subset),
            root_length=None if plan.population is None else len(dataset),
            indices=indices,
            whole=plan.whole,
            origin=plan.origin,
            **observed,
        )


def _shard_of(sampler: Any, subset: np.ndarray | None) -> SamplerShard:
    # Lightning's wrapper keeps what the custom sampler inside it yielded for this pass.
    drawn = wrapped_sampler_indices(sampler.dataset)
    if drawn and not isinstance(drawn[0], tuple) and is_batch(drawn[0]):
        drawn = [index for batch in drawn for index in batch]
    try:
        order = np.fromiter(drawn, np.int64)
    except (TypeError, ValueError):  # A dataset may take keys of any type.
        order = np.array([repr(key) for key in drawn])
    members = np.unique(order)
    seed = sampler.seed + sampler.epoch if sampler.shuffle else None
    return SamplerShard(
        sampler.rank,
        sampler.num_replicas,
        seed,
        _digest(subset),
        _digest(order),
        _digest(members),
        len(members) < len(order),
    )


def _digest(array: np.ndarray | None) -> bytes:
    return b"" if array is None else hashlib.blake2s(array.tobytes()).digest()
