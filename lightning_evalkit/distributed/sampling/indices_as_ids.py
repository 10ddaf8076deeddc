"""Lets the recorded indices serve as ids, on the ranks whose rows are known to be their samples."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_evalkit.distributed.sampling.rank_record import RankRecord


class IndexIds(NamedTuple):
    # By rank: which of its samples have not occurred before, on any rank.
    is_first: dict[int, np.ndarray]
    # By rank: an id for each sample. None if different samples would share one.
    ids: dict[int, np.ndarray] | None
    # Whether an index still occurs twice among the first samples, because its contents differed.
    has_repeats_left: bool

    @property
    def num_repeats(self) -> int:
        return sum(int((~is_first).sum()) for is_first in self.is_first.values())


def find_index_ids(records: Mapping[int, RankRecord]) -> IndexIds | None:
    """`records` are those of the ranks that count, and that read datasets of one length."""
    known = [rank for rank, record in records.items() if record.rows_are_samples]
    all_are_known = len(known) == len(records)
    has_shards = all(r.samples.has_distributed_sampler and r.samples.indices is not None for r in records.values())
    if not (all_are_known or (known and has_shards)):
        return None
    # A rank that cannot drop a sample comes first, so that the others drop theirs.
    records = dict(sorted(records.items(), key=lambda item: item[1].rows_are_samples))
    index_lists = [np.asarray(record.samples.indices) for record in records.values()]
    _, indices = np.unique(np.concatenate(index_lists), return_inverse=True)
    ranks = np.repeat(list(records), [len(part) for part in index_lists])

    is_first = _is_first(indices, ranks)
    if has_shards:
        is_first = _is_first(indices) | ~np.isin(ranks, known)
    elif all(record.sample_hashes is not None for record in records.values()):
        # The ranks may hold a dataset each, so an index names one sample on two ranks only if its contents are equal.
        hashes = np.concatenate([np.asarray(record.sample_hashes) for record in records.values()])
        is_first[is_first] = _is_first(indices[is_first], hashes[is_first])

    ids = np.concatenate([np.asarray(record.samples.ids) for record in records.values()])
    ids_are_distinct = all_are_known and _is_first(ids[is_first]).all()
    return IndexIds(
        is_first={rank: is_first[ranks == rank] for rank in known},
        ids={rank: ids[ranks == rank] for rank in records} if ids_are_distinct else None,
        has_repeats_left=not _is_first(indices[is_first]).all(),
    )


def _is_first(*columns: np.ndarray) -> np.ndarray:
    """Whether each row's values occur in no earlier row."""
    order = np.lexsort(columns)
    is_first = np.ones(len(order), bool)
    is_first[order[1:]] = np.any([column[order[1:]] != column[order[:-1]] for column in columns], axis=0)
    return is_first
