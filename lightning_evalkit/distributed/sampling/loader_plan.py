"""What one pass over a loader is going to yield on this rank, as far as its samplers show."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from lightning_evalkit.distributed.sampling.sampler_replay import replays
from lightning_evalkit.internals.samplers import is_wrapped_sampler

RANDOM_SAMPLER = "the sampler draws at random"


@dataclass(frozen=True, eq=False)
class LoaderPlan:
    """The default stands for an `IterableDataset`, of which nothing is known."""

    # Samples per batch, padding included. None where the batches come in no fixed order.
    sizes: list[int] | None = None
    batches: int | None = None
    # The batch and the position in it of the sample that only evens out the ranks' shares.
    padding: tuple[int, int] | None = None
    # The same for this rank's first sample, if the ranks' padding repeats their first samples.
    first_sample: tuple[int, int] | None = None
    # This rank's shard, and the shard whose first sample its padding repeats.
    origin: tuple[int, int] | None = None
    # The length of the dataset, and how much of it the sampler is meant to cover.
    length: int | None = None
    population: int | None = None
    # At most one of these three says which samples this rank reads.
    distributed_sampler: DistributedSampler | None = None
    whole: bool = False
    indices: np.ndarray | None = None
    # With `batch_size=None` an item is a ready-made batch, of any number of samples.
    prebatched: bool = False
    # A stream's batch size, and the worker processes that each make their own pass over it.
    max_batch_size: int | None = None
    workers: int = 0
    # Why only ids can keep several ranks from counting a sample twice.
    unsupported_reason: str | None = None


def plan_of(loader: Any) -> LoaderPlan:
    dataset = getattr(loader, "dataset", None)
    batch_sampler, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    length = _size_of(dataset)
    if length is None or isinstance(dataset, IterableDataset) or (batch_sampler is None and sampler is None):
        # Without a batch size, a stream's length may count batches.
        max_batch_size = getattr(loader, "batch_size", None) if hasattr(loader, "dataset") else None
        return LoaderPlan(
            length=length if max_batch_size else None,
            max_batch_size=max_batch_size,
            workers=getattr(loader, "num_workers", 0),
        )
    prebatched = batch_sampler is None and not isinstance(sampler, BatchSampler)
    if batch_sampler is None:
        batch_sampler = BatchSampler(sampler, 1, False) if prebatched else sampler  # type: ignore[arg-type]
    sampler = getattr(batch_sampler, "sampler", sampler)
    plain = getattr(type(batch_sampler), "__iter__", None) is BatchSampler.__iter__
    if plain and (_shards_round_robin(sampler) or _reads_all(sampler, length)):
        plan = _computed(batch_sampler, sampler, length)
    else:
        plan = _replayed(sampler if prebatched else batch_sampler, sampler, dataset)
    plan = replace(plan, prebatched=prebatched)
    if not getattr(loader, "in_order", True) and getattr(loader, "num_workers", 0) > 1:
        return _unordered(plan, "the loader has in_order=False")
    return plan


def _size_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _shards_round_robin(sampler: Any) -> bool:
    """Whether it gives the indices of one sequence to the ranks in turn, as `DistributedSampler` itself does."""
    if not isinstance(sampler, DistributedSampler):
        return False
    iterate = type(sampler).__iter__
    if iterate is DistributedSampler.__iter__:
        return True
    return iterate.__qualname__ == "DistributedSamplerWrapper.__iter__" and is_wrapped_sampler(sampler.dataset)


def _reads_all(sampler: Any, length: int) -> bool:
    plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    return plain and len(sampler) == len(sampler.data_source) == length


def _pads(sampler: Any) -> bool:
    return len(sampler) * sampler.num_replicas > len(sampler.dataset)


def _origin(sampler: Any) -> tuple[int, int]:
    return sampler.rank, sampler.rank - len(sampler.dataset) % sampler.num_replicas


def _length_without_padding(sampler: Any) -> int:
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def _computed(batch_sampler: Any, sampler: Any, length: int) -> LoaderPlan:
    full, rest = divmod(len(sampler), batch_sampler.batch_size)
    sizes = [batch_sampler.batch_size] * full
    if rest and not batch_sampler.drop_last:
        sizes.append(rest)
    if not _shards_round_robin(sampler):
        return LoaderPlan(sizes, len(sizes), length=length, population=length, whole=True)
    padding = (len(sizes) - 1, sizes[-1] - 1) if sum(sizes) > _length_without_padding(sampler) else None
    first_sample = (0, 0) if _pads(sampler) else None
    return LoaderPlan(
        sizes,
        len(sizes),
        padding,
        first_sample,
        _origin(sampler),
        length,
        len(sampler.dataset),
        distributed_sampler=sampler,
    )


def _replayed(batch_sampler: Any, sampler: Any, dataset: Any) -> LoaderPlan:
    length = len(dataset)
    passes = replays(batch_sampler, dataset)
    if passes is None:
        return LoaderPlan(
            length=length,
            unsupported_reason="the loader's sampler cannot be copied and iterated, so its indices are unknown",
        )
    first = passes[0]
    drawn = [np.sort(np.fromiter(chain.from_iterable(batches), np.int64)) for batches in passes]
    sizes = [len(batch) for batch in first]
    # A custom sampler says which samples are meant; a batch sampler only groups them.
    population = _size_of(sampler.dataset if isinstance(sampler, DistributedSampler) else sampler) or length
    if batch_sampler is sampler and any(size > 1 for size in sizes):
        population = length
    plan = LoaderPlan(sizes, len(sizes), length=length, population=population, indices=drawn[0])
    if any(not np.array_equal(other, drawn[0]) for other in drawn):
        plan = replace(plan, population=length, indices=None, unsupported_reason=RANDOM_SAMPLER)
    elif isinstance(sampler, DistributedSampler):
        plan = _with_padding(plan, first, sampler, dataset)
    if all(other == first for other in passes):
        return plan
    same_sizes = all([len(batch) for batch in other] == sizes for other in passes)
    return replace(_unordered(plan, "the batches come in a random order"), sizes=sizes if same_sizes else None)


def _with_padding(plan: LoaderPlan, batches: list[list[int]], sampler: DistributedSampler, dataset: Any) -> LoaderPlan:
    """Takes the sampler's surplus index for padding. Comparing the ranks' indices later checks this."""
    passes = replays(sampler, dataset)
    shard = list(chain.from_iterable(passes[0])) if passes else []
    assert plan.indices is not None
    if not shard or not np.isin(plan.indices, shard).all():
        return plan
    first_sample = _place_of(shard[0], batches) if _shards_round_robin(sampler) and _pads(sampler) else None
    padding = _place_of(shard[-1], batches) if len(shard) == _length_without_padding(sampler) + 1 else None
    indices = np.delete(plan.indices, np.searchsorted(plan.indices, shard[-1])) if padding else plan.indices
    return replace(plan, padding=padding, first_sample=first_sample, indices=indices, origin=_origin(sampler))


def _place_of(index: int, batches: list[list[int]]) -> tuple[int, int] | None:
    return next(((number, batch.index(index)) for number, batch in enumerate(batches) if index in batch), None)


def padding_not_found(cause: str) -> str:
    return f"{cause}, so the sample that DistributedSampler repeats to even out the ranks cannot be found"


def _unordered(plan: LoaderPlan, cause: str) -> LoaderPlan:
    unsupported_reason = padding_not_found(cause) if plan.padding else None
    return replace(
        plan,
        sizes=None,
        padding=None,
        first_sample=None,
        unsupported_reason=plan.unsupported_reason or unsupported_reason,
    )
