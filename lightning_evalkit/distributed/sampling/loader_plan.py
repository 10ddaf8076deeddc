"""What a loader's samplers show about a pass on this rank, without being iterated."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from lightning_evalkit.distributed.sampling.sampler_lengths import length_of, length_of_sampler
from lightning_evalkit.internals.samplers import wrapped_sampler


@dataclass(frozen=True, eq=False)
class LoaderPlan:
    """The defaults stand for an `IterableDataset`, of which nothing is known."""

    has_sampler: bool = False
    # The sampler of single indices, if the loader shows one.
    sampler: Any = None
    sampler_length: int | None = None
    # What yields the indices of each batch.
    batch_sampler: Any = None
    # Whether the batches are consecutive parts of what `sampler` yields, as in a plain `BatchSampler`.
    batches_follow_sampler: bool = False
    arrives_in_order: bool = True
    # The samples in each batch, padding included. None if only the pass itself can show them.
    sizes: list[int] | None = None
    # Whether this rank's `DistributedSampler` ends with a sample that only evens out the ranks.
    has_padding: bool = False
    any_rank_has_padding: bool = False
    # The length of the dataset, and how many samples the sampler is meant to cover.
    dataset_length: int | None = None
    expected_samples: int | None = None
    # Whether this rank reads each sample once, or else its part of a `DistributedSampler`.
    reads_all: bool = False
    is_sharded: bool = False
    # With `batch_size=None` an item is a ready-made batch, of any number of samples.
    prebatched: bool = False
    has_custom_collate: bool = False
    # Whether the dataset fetches a whole batch, and so may give its items in another order than their indices.
    fetches_whole_batches: bool = False
    # An `IterableDataset`'s batch size, and the worker processes that each make their own pass over it.
    stream_batch_size: int | None = None
    stream_workers: int = 0

    @property
    def has_custom_sampler(self) -> bool:
        """Whether only the recorded indices show which samples the rank reads."""
        if self.is_sharded:
            return wrapped_sampler(self.sampler.dataset) is not None
        return self.has_unknown_indices

    @property
    def has_unknown_indices(self) -> bool:
        """Whether nothing but iterating the sampler shows what this rank reads."""
        return self.has_sampler and not (self.reads_all or self.is_sharded)

    @property
    def may_reorder_unseen(self) -> bool:
        """Whether a rank may have to drop its padding at a position that nothing in its own batches confirms."""
        return self.any_rank_has_padding and (self.has_custom_collate or self.fetches_whole_batches)

    @property
    def may_pad_anywhere(self) -> bool:
        """Whether a `DistributedSampler` subclass's own code decides which ranks repeat which samples."""
        return self.any_rank_has_padding and not shards_round_robin(self.sampler)

    @property
    def indices_can_be_ids(self) -> bool:
        """To confirm a custom collate_fn's order takes time, so for repeats it is done only if padding needs it."""
        return not self.has_custom_collate or self.may_pad_anywhere


def plan_of(loader: Any) -> LoaderPlan:
    dataset = getattr(loader, "dataset", None)
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    length = length_of(dataset)
    if length is None or isinstance(dataset, IterableDataset) or (batch_sampler is None and sampler is None):
        batch_size = None if dataset is None else getattr(loader, "batch_size", None)
        return LoaderPlan(
            # Without a batch size, the length may count batches.
            dataset_length=length if batch_size else None,
            stream_batch_size=batch_size,
            stream_workers=getattr(loader, "num_workers", 0),
        )

    collates = batch_sampler is not None
    if batch_sampler is None and isinstance(sampler, BatchSampler):
        batch_sampler = sampler
    prebatched = batch_sampler is None
    sampler = getattr(batch_sampler, "sampler", sampler)
    is_plain = prebatched or _iterates_like(batch_sampler, BatchSampler)
    is_distributed_sampler = isinstance(sampler, DistributedSampler)
    is_stock = is_distributed_sampler or _reads_all(sampler, length)
    # A custom sampler of whole batches may find its `len()` by drawing them, so it is not asked.
    sampler_length = None if prebatched and not is_stock else length_of_sampler(sampler)

    sizes = None
    arrives_in_order = getattr(loader, "in_order", True) or getattr(loader, "num_workers", 0) < 2
    if is_plain and arrives_in_order and sampler_length is not None:
        sizes = _batch_sizes(sampler_length, batch_sampler)
    expected_samples = sampler_length
    has_padding = any_rank_has_padding = False
    if is_distributed_sampler:
        # A subclass need not have these attributes.
        expected_samples = length_of(getattr(sampler, "dataset", None)) or length
        num_replicas = getattr(sampler, "num_replicas", 1)
        sampler_length = sampler_length or getattr(sampler, "num_samples", 0)
        has_padding = sampler_length == len(range(getattr(sampler, "rank", 0), expected_samples, num_replicas)) + 1
        any_rank_has_padding = sampler_length * num_replicas > expected_samples
    return LoaderPlan(
        has_sampler=True,
        sampler=sampler,
        sampler_length=sampler_length,
        batch_sampler=batch_sampler,
        batches_follow_sampler=is_plain,
        arrives_in_order=arrives_in_order,
        sizes=sizes,
        has_padding=has_padding,
        any_rank_has_padding=any_rank_has_padding,
        dataset_length=length,
        expected_samples=expected_samples,
        reads_all=is_plain and _reads_all(sampler, length),
        is_sharded=is_plain and shards_round_robin(sampler),
        prebatched=prebatched,
        has_custom_collate=collates and getattr(loader, "collate_fn", default_collate) is not default_collate,
        fetches_whole_batches=collates and _has_custom_getitems(dataset),
    )


def shards_round_robin(sampler: Any) -> bool:
    """Whether it gives the indices of one sequence to the ranks in turn, as `DistributedSampler` itself does."""
    if not isinstance(sampler, DistributedSampler):
        return False
    if type(sampler).__iter__.__qualname__ == "DistributedSamplerWrapper.__iter__":
        return wrapped_sampler(sampler.dataset) is not None
    return _iterates_like(sampler, DistributedSampler)


def _iterates_like(sampler: Any, stock_class: Any) -> bool:
    """torchdata's subclasses only add a `state_dict`."""
    iterate = getattr(type(sampler), "__iter__", None)
    is_from_torchdata = getattr(iterate, "__module__", "") == "torchdata.stateful_dataloader.sampler"
    return iterate is stock_class.__iter__ or (is_from_torchdata and isinstance(sampler, stock_class))


def _has_custom_getitems(dataset: Any) -> bool:
    """`Subset` and Hugging Face's datasets are known to keep the order."""
    getitems = getattr(type(dataset), "__getitems__", None)
    if getitems is Subset.__getitems__:
        return _has_custom_getitems(dataset.dataset)
    return callable(getitems) and not getattr(getitems, "__module__", "").startswith("datasets.")


def _reads_all(sampler: Any, length: int) -> bool:
    is_permutation = type(sampler) is RandomSampler and not sampler.replacement
    if is_permutation or type(sampler) is SequentialSampler:
        return len(sampler) == len(sampler.data_source) == length
    return False


def _batch_sizes(num_samples: int, batch_sampler: Any) -> list[int]:
    if batch_sampler is None:
        return [1] * num_samples
    full_batches, rest = divmod(num_samples, batch_sampler.batch_size)
    sizes = [batch_sampler.batch_size] * full_batches
    if rest and not batch_sampler.drop_last:
        sizes.append(rest)
    return sizes
