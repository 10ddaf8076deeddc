"""What one pass over a loader is going to yield on this rank, as far as its samplers tell."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from lightning_evalkit.distributed.sampling.replay import replays

RANDOM_SAMPLER = "the sampler draws at random"


@dataclass(frozen=True, eq=False)
class Plan:
    """The default stands for a stream, of which nothing is known."""

    # Samples per batch, padding included. None where the batches come in no fixed order.
    sizes: list[int] | None = None
    batches: int | None = None
    # The batch and the position in it of the sample that only evens out the ranks' shares.
    padding: tuple[int, int] | None = None
    # The same for this rank's first sample, if the ranks' padding repeats their first samples.
    opening: tuple[int, int] | None = None
    # This rank's part of the deal, and the part whose first sample its padding repeats.
    origin: tuple[int, int] | None = None
    # The length of the dataset, and how much of it the sampler is meant to cover.
    length: int | None = None
    population: int | None = None
    # At most one of these three says which samples this rank reads.
    dealer: DistributedSampler | None = None
    whole: bool = False
    indices: np.ndarray | None = None
    # With `batch_size=None` an item is a ready-made batch, of any number of samples.
    prebatched: bool = False
    # A stream's batch size, and the worker processes that each make their own pass over it.
    most: int | None = None
    workers: int = 0
    # Why only ids can keep several ranks from counting a sample twice.
    doubt: str | None = None


def plan_of(loader: Any) -> Plan:
    dataset = getattr(loader, "dataset", None)
    batcher, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    length = _size_of(dataset)
    if length is None or isinstance(dataset, IterableDataset) or (batcher is None and sampler is None):
        # Without a batch size, a stream's length may count batches.
        most = getattr(loader, "batch_size", None) if hasattr(loader, "dataset") else None
        return Plan(length=length if most else None, most=most, workers=getattr(loader, "num_workers", 0))
    prebatched = batcher is None and not isinstance(sampler, BatchSampler)
    if batcher is None:
        batcher = BatchSampler(sampler, 1, False) if prebatched else sampler  # type: ignore[arg-type]
    sampler = getattr(batcher, "sampler", sampler)
    plain = getattr(type(batcher), "__iter__", None) is BatchSampler.__iter__
    if plain and (_deals(sampler) or _reads_all(sampler, length)):
        plan = _computed(batcher, sampler, length)
    else:
        plan = _replayed(sampler if prebatched else batcher, sampler, dataset)
    plan = replace(plan, prebatched=prebatched)
    if not getattr(loader, "in_order", True) and getattr(loader, "num_workers", 0) > 1:
        return _unordered(plan, "the loader has in_order=False")
    return plan


def _size_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _deals(sampler: Any) -> bool:
    """Whether it deals one sequence out to the ranks in turn, as `DistributedSampler` itself does."""
    return isinstance(sampler, DistributedSampler) and (
        type(sampler).__iter__ is DistributedSampler.__iter__
        or (type(sampler).__iter__.__qualname__, hasattr(sampler.dataset, "_sampler"))
        == ("DistributedSamplerWrapper.__iter__", True)
    )


def _reads_all(sampler: Any, length: int) -> bool:
    plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    return plain and len(sampler) == len(sampler.data_source) == length


def _pads(dealer: Any) -> bool:
    return len(dealer) * dealer.num_replicas > len(dealer.dataset)


def _origin(dealer: Any) -> tuple[int, int]:
    return dealer.rank, dealer.rank - len(dealer.dataset) % dealer.num_replicas


def _real_share(dealer: Any) -> int:
    return len(range(dealer.rank, len(dealer.dataset), dealer.num_replicas))


def _computed(batcher: Any, sampler: Any, length: int) -> Plan:
    full, rest = divmod(len(sampler), batcher.batch_size)
    sizes = [batcher.batch_size] * full + [rest] * bool(rest and not batcher.drop_last)
    if not _deals(sampler):
        return Plan(sizes, len(sizes), length=length, population=length, whole=True)
    padding = (len(sizes) - 1, sizes[-1] - 1) if sum(sizes) > _real_share(sampler) else None
    opening = (0, 0) if _pads(sampler) else None
    return Plan(sizes, len(sizes), padding, opening, _origin(sampler), length, len(sampler.dataset), dealer=sampler)


def _replayed(batcher: Any, sampler: Any, dataset: Any) -> Plan:
    length = len(dataset)
    passes = replays(batcher, dataset)
    if passes is None:
        return Plan(length=length, doubt="the loader's sampler cannot be copied and replayed")
    first = passes[0]
    drawn = [np.sort(np.fromiter(chain.from_iterable(batches), np.int64)) for batches in passes]
    sizes = [len(batch) for batch in first]
    # A sampler of the user's own says which samples are meant; a batch sampler only groups them.
    population = _size_of(sampler.dataset if isinstance(sampler, DistributedSampler) else sampler) or length
    if batcher is sampler and any(size > 1 for size in sizes):
        population = length
    plan = Plan(sizes, len(sizes), length=length, population=population, indices=drawn[0])
    if any(not np.array_equal(other, drawn[0]) for other in drawn):
        plan = replace(plan, population=length, indices=None, doubt=RANDOM_SAMPLER)
    elif isinstance(sampler, DistributedSampler):
        plan = _with_padding(plan, first, sampler, dataset)
    if all(other == first for other in passes):
        return plan
    same_sizes = all([len(batch) for batch in other] == sizes for other in passes)
    return replace(_unordered(plan, "the batches come in a random order"), sizes=sizes if same_sizes else None)


def _with_padding(plan: Plan, batches: list[list[int]], dealer: DistributedSampler, dataset: Any) -> Plan:
    """Takes the sampler's surplus index for padding. Comparing the ranks' indices later checks this."""
    passes = replays(dealer, dataset)
    share = list(chain.from_iterable(passes[0])) if passes else []
    assert plan.indices is not None
    if not share or not np.isin(plan.indices, share).all():
        return plan
    opening = _place_of(share[0], batches) if _deals(dealer) and _pads(dealer) else None
    padding = _place_of(share[-1], batches) if len(share) == _real_share(dealer) + 1 else None
    indices = np.delete(plan.indices, np.searchsorted(plan.indices, share[-1])) if padding else plan.indices
    return replace(plan, padding=padding, opening=opening, indices=indices, origin=_origin(dealer))


def _place_of(index: int, batches: list[list[int]]) -> tuple[int, int] | None:
    return next(((number, batch.index(index)) for number, batch in enumerate(batches) if index in batch), None)


def _unordered(plan: Plan, cause: str) -> Plan:
    doubt = f"{cause}, so the sample that pads a rank's share cannot be found" if plan.padding else None
    return replace(plan, sizes=None, padding=None, opening=None, doubt=plan.doubt or doubt)
