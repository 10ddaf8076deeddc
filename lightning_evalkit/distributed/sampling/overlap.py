"""Compares the ranks' samplers: whose samples count, and how many there should be."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_evalkit.distributed.sampling import coverage_warnings
from lightning_evalkit.distributed.sampling.rank_record import RankRecord

RecordsByRank = Mapping[int, RankRecord]


class OverlapResult(NamedTuple):
    ranks: list[int]
    # How many samples these ranks should have counted together, where that is known.
    expected: int | None
    # A fault of the set-up that loses samples, even where each counts only once.
    loss_warning: str | None = None
    # Why samples may count twice. Ids make up for that.
    repeat_warning: str | None = None
    # Whether the same index on two ranks can be the same sample.
    shares_dataset: bool = False


def check_overlap(records: RecordsByRank) -> OverlapResult:
    """`records` are those of the ranks that had a batch."""
    all_samples = [record.samples for record in records.values()]
    if all(samples.shard for samples in all_samples):
        return _compare_shards(records)
    if any(samples.shard for samples in all_samples):
        return OverlapResult(list(records), _dataset_length(records), None, coverage_warnings.DIFFERENT_LOADERS)
    if all(samples.reads_all or samples.indices is not None for samples in all_samples):
        return _compare_indices(records)
    return _compare_contents(records)


def outputs_were_gathered(records: RecordsByRank) -> bool:
    """Whether each rank's step gave the predictions of all ranks: equal outputs, from inputs that differ."""
    hashes = [record.gather_hashes for record in records.values() if record.gather_hashes]
    if len(hashes) < max(len(records), 2) or len({entry.outputs for entry in hashes}) > 1:
        return False
    all_samples = [record.samples for record in records.values()]
    shards = {samples.shard.rank for samples in all_samples if samples.shard}
    index_lists = {samples.indices.tobytes() for samples in all_samples if samples.indices is not None}
    inputs = {entry.inputs for entry in hashes}
    return len(shards) > 1 or len(index_lists) > 1 or len(inputs) > 1 or hashes[0].repeats


def _dataset_length(records: RecordsByRank) -> int | None:
    lengths = [record.dataset_length for record in records.values() if record.dataset_length is not None]
    return max(lengths, default=None)


def _total_expected(records: RecordsByRank) -> int | None:
    """For ranks that each have their own data."""
    counts = [record.expected_samples for record in records.values()]
    return None if None in counts else sum(count or 0 for count in counts)


def _compare_shards(records: RecordsByRank) -> OverlapResult:
    """Every rank has a `DistributedSampler`."""
    ranks = list(records)
    shards = {rank: record.samples.shard for rank, record in records.items() if record.samples.shard}
    if len({(records[rank].dataset_length, shard.subset) for rank, shard in shards.items()}) > 1:
        return OverlapResult(ranks, _total_expected(records), coverage_warnings.DATASET_SPLIT_TWICE)

    has_repeats = any(shard.has_repeats for shard in shards.values())
    repeat_warning = coverage_warnings.SAMPLER_REPEATS if has_repeats else None
    has_same_members = len({shard.members for shard in shards.values()}) == 1
    expected = _dataset_length(records)
    if has_same_members and not has_repeats:
        expected = records[ranks[0]].expected_samples

    loss_warning = None
    if not has_same_members:
        loss_warning = coverage_warnings.SAMPLER_SPLIT_TWICE
    elif len({shard.order for shard in shards.values()}) > 1:
        loss_warning = coverage_warnings.DIFFERENT_ORDERS
    elif len({(shard.num_replicas, shard.seed) for shard in shards.values()}) > 1:
        loss_warning = coverage_warnings.DIFFERENT_SEEDS
    else:
        # Ranks that have the same shard count once.
        first_rank_of_shard = {shard.rank: rank for rank, shard in reversed(shards.items())}
        ranks = sorted(first_rank_of_shard.values())
    return OverlapResult(ranks, expected, loss_warning, repeat_warning, shares_dataset=True)


def _compare_indices(records: RecordsByRank) -> OverlapResult:
    """Every rank knows the indices that it read."""
    ranks = list(records)
    all_records = list(records.values())
    first = all_records[0]
    index_lists = [_sorted_indices(record) for record in all_records]
    has_repeats = any((indices[1:] == indices[:-1]).any() for indices in index_lists)
    repeat_warning = coverage_warnings.SAMPLER_REPEATS if has_repeats else None
    expected = first.dataset_length if has_repeats else first.expected_samples
    if len(records) == 1:
        return OverlapResult(ranks, expected, None, repeat_warning, shares_dataset=True)
    separate_datasets = OverlapResult(ranks, _total_expected(records), None, repeat_warning)
    if len({record.samples.root_length for record in all_records}) > 1:
        return separate_datasets

    if all(np.array_equal(indices, index_lists[0]) for indices in index_lists):
        # One dataset that every rank reads in full, or a dataset of the same length on each.
        if first.counts.has_ids:
            return OverlapResult(ranks, expected)
        if _have_same_contents(all_records):
            return OverlapResult(ranks[:1], expected, None, repeat_warning, shares_dataset=True)
        are_complete = all(record.counts.samples == record.expected_samples for record in all_records)
        if are_complete and _differ_in_every_tensor(all_records):
            return separate_datasets
        return separate_datasets._replace(repeat_warning=coverage_warnings.SAME_OR_SEPARATE)

    distinct_by_rank = np.concatenate([np.unique(indices) for indices in index_lists])
    num_distinct = len(np.unique(distinct_by_rank))
    if all(record.samples.reads_all for record in all_records):  # A `Subset` each.
        expected = num_distinct
    elif not first.samples.has_distributed_sampler and expected is not None:  # A sampler that shards itself.
        expected = first.dataset_length
    if num_distinct < len(distinct_by_rank):
        repeat_warning = coverage_warnings.parts_overlap(len(distinct_by_rank) - num_distinct)
    guessed_wrong = any(record.padding.is_guess for record in all_records) and num_distinct < (expected or 0)
    loss_warning = coverage_warnings.NOT_PADDING if guessed_wrong else None
    return OverlapResult(ranks, expected, loss_warning, repeat_warning, shares_dataset=True)


def _sorted_indices(record: RankRecord) -> np.ndarray:
    samples = record.samples
    indices = samples.subset if samples.reads_all else samples.indices
    return np.arange(samples.root_length or 0) if indices is None else np.sort(indices)


def _compare_contents(records: RecordsByRank) -> OverlapResult:
    """Nothing but the batches themselves says what the ranks read."""
    ranks = list(records)
    all_records = list(records.values())
    counts = [record.counts.samples for record in all_records]
    length = all_records[0].dataset_length
    has_same_contents = len(records) > 1 and _have_same_contents(all_records)
    if any(record.is_late for record in all_records) and not has_same_contents:
        return OverlapResult(ranks, length, None, coverage_warnings.DRAWS_UNKNOWN)
    if len(records) == 1:
        if length is not None and counts[0] > length:
            return OverlapResult(ranks, None, None, coverage_warnings.longer_than_dataset(length))
        return OverlapResult(ranks, None)
    if has_same_contents:
        return OverlapResult(ranks[:1], None, None, coverage_warnings.SAME_STREAM)
    if all(record.dataset_length == sum(counts) for record in all_records):
        return OverlapResult(ranks, length)
    if any(record.counts.padding_may_count or record.counts.padding_warning for record in all_records):
        return OverlapResult(ranks, length, None, coverage_warnings.NOT_RECORDED)
    return OverlapResult(ranks, None, None, coverage_warnings.parts_unknown(counts))


def _have_same_contents(records: list[RankRecord]) -> bool:
    contents = {(record.counts.rows, record.content_hash) for record in records}
    return len(contents) == 1 and records[0].content_hash != 0


def _differ_in_every_tensor(records: list[RankRecord]) -> bool:
    """A random transform changes some tensors of a sample, but hardly all."""
    contents = [record.content_hash for record in records if record.content_hash]
    by_tensor = list(zip(*(record.tensor_hashes for record in records), strict=False))
    tensors_differ = all(len(set(hashes)) > 1 for hashes in by_tensor)
    return bool(by_tensor) and tensors_differ and len(set(contents)) == len(contents)
