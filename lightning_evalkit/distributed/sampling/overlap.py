"""Compares the ranks' samplers: whose samples count, and how many there should be."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_evalkit.distributed.sampling.rank_record import RankRecord
from lightning_evalkit.distributed.sampling.repeated_sample import has_moved
from lightning_evalkit.messages import counted

GIVE_IDS = 'give each sample an id (return "ids" from the step, or pass ids= to update)'
_USE_SUBSET = "To evaluate a part of a dataset, use Subset(dataset, indices) and no sampler"
_REPEATS = "the sampler repeats samples, and each repetition counts"
_REORDERED = (
    "collate_fn or the step reorders a batch, so the sample that DistributedSampler repeats cannot be found. "
    "Keep the order of the samples"
)

RecordsByRank = Mapping[int, RankRecord]


class OverlapResult(NamedTuple):
    ranks: list[int]
    # How many samples these ranks should have counted together, where that is known.
    expected: int | None
    # What to warn of.
    warning: str | None = None
    # Why samples may have been counted twice, and the fix.
    error: str | None = None


def check_overlap(records: RecordsByRank, world_size: int) -> OverlapResult:
    """`records` are those of the ranks that had a batch."""
    all_records = records.values()
    if unsupported_reason := next(
        (record.unsupported_reason for record in all_records if record.unsupported_reason), None
    ):
        if world_size > 1:
            return OverlapResult(list(records), _population(records), error=unsupported_reason)
        known = all(record.population is not None for record in all_records)
        return OverlapResult(list(records), _population(records), unsupported_reason if known else None)
    if all(record.shard for record in all_records):
        return _compare_shards(records)
    if all(record.whole or record.indices is not None for record in all_records):
        return _compare_indices(records)
    if any(record.shard for record in all_records):
        error = "only some ranks have a DistributedSampler. Build the same loader on every rank"
        return OverlapResult(list(records), _population(records), error=error)
    return _compare_contents(records)


def _population(records: RecordsByRank) -> int | None:
    """Samplers that differ from rank to rank are meant to cover the whole dataset together."""
    shards = [record.shard for record in records.values()]
    if all(shard and not shard.repeats for shard in shards) and len({shard.members for shard in shards if shard}) == 1:
        return max(record.population or 0 for record in records.values())
    return max((record.length for record in records.values() if record.length is not None), default=None)


def _compare_shards(records: RecordsByRank) -> OverlapResult:
    """Every rank has a `DistributedSampler`."""
    shards = {rank: record.shard for rank, record in records.items() if record.shard}
    expected, error = _population(records), None
    if len({shard.members for shard in shards.values()}) > 1:
        error = (
            "the loader's sampler gives each rank other samples, and a DistributedSampler splits those again. "
            f"If the sampler splits the data by itself, set use_distributed_sampler=False. {_USE_SUBSET}"
        )
    elif len({shard.order for shard in shards.values()}) > 1:
        error = f"the loader's sampler gives each rank another order, so the ranks' parts overlap. {_USE_SUBSET}"
    elif len({(records[rank].population, shard.subset) for rank, shard in shards.items()}) > 1:
        expected = sum(record.population or 0 for record in records.values())
        error = (
            "the ranks hold different datasets, and a DistributedSampler splits each again. Give a random split "
            "the same seed on every rank. If each rank already has its part, set use_distributed_sampler=False"
        )
    elif len({(shard.num_replicas, shard.seed) for shard in shards.values()}) > 1:
        error = "the ranks' DistributedSamplers differ in seed, epoch or num_replicas. Make them equal"
    elif any(_padding_moved(rank, records) for rank in records):
        error = _REORDERED
    if error:
        return OverlapResult(list(records), expected, error=error)
    # Ranks that have the same shard count once.
    readers = {shard.rank: rank for rank, shard in reversed(shards.items())}
    repeats = any(shard.repeats for shard in shards.values())
    return OverlapResult(sorted(readers.values()), expected, _REPEATS if repeats else None)


def _padding_moved(rank: int, records: RecordsByRank) -> bool:
    """Looks for the sample that the padding repeats among the predictions, then among the inputs."""
    this = records[rank]
    if this.padded and this.origin:
        original = next((s.first_sample for s in records.values() if s.origin and s.origin[0] == this.origin[1]), None)
        if original and has_moved(this.padded, original, trust_labels=this.custom_collate):
            return True
    padded = this.padded_rows
    others = [record for other, record in records.items() if padded and other != rank]
    repeated_rows = {row for record in others for row in record.first_rows}.intersection(padded)
    return bool(repeated_rows) and padded[-1] not in repeated_rows


def outputs_were_gathered(records: RecordsByRank) -> bool:
    """Whether each rank's step gave the predictions of all ranks."""
    hashes = [record.gather_hashes for record in records.values() if record.gather_hashes]
    if len(hashes) < max(len(records), 2) or len({entry.outputs for entry in hashes}) > 1:
        return False
    parts = {record.shard.rank for record in records.values() if record.shard}
    lists = {record.indices.tobytes() for record in records.values() if record.indices is not None}
    return len(parts) > 1 or len(lists) > 1 or len({entry.inputs for entry in hashes}) > 1 or hashes[0].repeats


def _compare_indices(records: RecordsByRank) -> OverlapResult:
    """Every rank knows the indices that it read."""
    ranks, all_records = list(records), list(records.values())
    first, lists = all_records[0], [record.indices for record in all_records if record.indices is not None]
    warning = _REPEATS if any((np.diff(indices) == 0).any() for indices in lists) else None
    separate_data = OverlapResult(ranks, sum(record.population or 0 for record in all_records), warning)
    if len(records) == 1 or len({record.root_length for record in all_records}) > 1:
        return separate_data
    if lists:
        lists += [np.arange(first.root_length or 0)] * (len(all_records) - len(lists))
    if all(np.array_equal(indices, lists[0]) for indices in lists):
        # One dataset that every rank reads in full, or a dataset of the same length on each.
        if first.seen.has_ids:
            return OverlapResult(ranks, first.population)
        if _same_samples(all_records):
            return OverlapResult(ranks[:1], first.population, warning)
        if _unrelated(all_records) and all(record.seen.samples == record.population for record in all_records):
            return separate_data
        warning = (
            "no sampler shards the loader, and it is unclear whether the ranks read the same samples, so all "
            f"were counted. If they are the same, use a DistributedSampler or {GIVE_IDS}"
        )
        return separate_data._replace(warning=warning)
    expected = first.population
    if all(record.whole for record in all_records):  # A `Subset` each.
        expected = separate_data.expected
    elif any(len(indices) == record.population for indices, record in zip(lists, all_records, strict=True)):
        expected = first.length  # A sampler that shards itself.
    together = np.concatenate([np.unique(indices) for indices in lists])
    if repeated := len(together) - len(np.unique(together)):
        error = (
            f"the ranks' parts of the dataset overlap in {counted(repeated, 'sample')}. Use a DistributedSampler, "
            "and let any batch sampler take its indices from it"
        )
        return OverlapResult(ranks, len(np.unique(together)) if first.whole else expected, error=error)
    if any(_padding_moved(rank, records) for rank in records):
        return OverlapResult(ranks, expected, error=_REORDERED)
    return OverlapResult(ranks, expected, warning)


def _compare_contents(records: RecordsByRank) -> OverlapResult:
    """Nothing but the batches themselves says what the ranks read."""
    ranks, all_records = list(records), list(records.values())
    counts = [record.seen.samples for record in all_records]
    if len(records) == 1:
        length = all_records[0].length
        surplus = length is not None and counts[0] > length
        return OverlapResult(
            ranks, None, f"the dataset's len() is only {length:,}, so some may repeat" if surplus else None
        )
    if _same_samples(all_records):
        return OverlapResult(
            ranks[:1], None, "every rank read the same samples, so only those of the first rank are counted"
        )
    if all(record.length == sum(counts) for record in all_records):
        return OverlapResult(ranks, sum(counts))
    shown = " + ".join(f"{count:,}" for count in counts[:8])
    if len(counts) > 8:
        shown += " + ..."
    warning = f"the loader has no sampler to show that the ranks' parts ({shown} samples) do not overlap"
    return OverlapResult(ranks, None, f"{warning}. To be sure, {GIVE_IDS}")


def _same_samples(all_records: list[RankRecord]) -> bool:
    wholes = {(record.seen.rows, *record.fingerprint[:1]) for record in all_records}
    return len(wholes) == 1 and any(all_records[0].fingerprint[:1])


def _unrelated(all_records: list[RankRecord]) -> bool:
    """The ranks differ in every tensor. A random transform changes some tensors, but hardly all."""
    wholes = [record.fingerprint[0] for record in all_records if any(record.fingerprint[:1])]
    columns = list(zip(*(record.fingerprint[1:] for record in all_records), strict=False))
    return bool(columns) and all(len(set(column)) > 1 for column in columns) and len(set(wholes)) == len(wholes)
