"""Finds the samples whose id has occurred before, on any rank, so that each id counts once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.messages import counted, listed
from lightning_evalkit.report import codes
from lightning_evalkit.states.accumulator import SampleIds


@dataclass(frozen=True, eq=False)
class RankIds:
    """One rank's ids: first those that are in the states already and cannot be dropped, then the held ones."""

    ids: np.ndarray
    has_valid_target: np.ndarray
    num_counted: int
    # For each held sample, a checksum of its targets and one of its scores. They tell a repeat from a reused id.
    target_checksums: np.ndarray
    first_scores: np.ndarray

    @classmethod
    def collect(cls, counted_ids: Sequence[SampleIds], held: Sequence[Batch]) -> RankIds:
        parts = [*counted_ids, *map(SampleIds.of, held)]
        first_scores = [batch.on_device_or_host(_first_scores) for batch in held]
        return cls(
            ids=arrays.concatenate_ids([arrays.to_numpy(part.ids) for part in parts]),
            has_valid_target=np.concatenate([arrays.to_numpy(part.has_valid_target) for part in parts]),
            num_counted=sum(len(part.ids) for part in counted_ids),
            target_checksums=np.concatenate([np.empty(0, np.uint32), *map(_target_checksums, held)]),
            first_scores=np.concatenate([np.empty(0, np.float32), *first_scores]),
        )


@dataclass(frozen=True, eq=False)
class Repeats:
    """The default is for data without ids."""

    # For each rank, which of its held samples are the first with their id.
    is_first: list[np.ndarray] | None = None
    distinct_ids: int | None = None
    notes: dict[str, str] = field(default_factory=dict)

    def drop(self, held: Iterable[Batch], rank: int) -> Iterator[Batch]:
        """This rank's held batches, without the repeated samples."""
        start = 0
        for batch in held:
            if self.is_first is None:
                yield batch
                continue
            keep = self.is_first[rank][start : start + batch.num_samples]
            start += batch.num_samples
            if keep.all():
                yield batch
            elif keep.any():
                yield batch.take(np.flatnonzero(keep))


def find_repeats(ranks: Sequence[RankIds | None]) -> Repeats:
    """`ranks` has None for a rank without ids."""
    present = [rank for rank in ranks if rank is not None]
    if not present:
        return Repeats()
    parts = [(rank, slice(rank.num_counted)) for rank in present]
    parts += [(rank, slice(rank.num_counted, None)) for rank in present]
    ids = arrays.concatenate_ids([rank.ids[samples] for rank, samples in parts])
    has_valid_target = np.concatenate([rank.has_valid_target[samples] for rank, samples in parts])
    num_counted = sum(rank.num_counted for rank in present)

    # A masked copy, as a user's own padding is, must not take the place of the sample that counts.
    order = np.argsort(~has_valid_target, kind="stable")
    _, first_of_id, id_in_order = np.unique(ids[order], return_index=True, return_inverse=True)
    first_occurrence = np.empty_like(order)
    first_occurrence[order] = order[first_of_id[id_in_order]]
    is_first = first_occurrence == np.arange(len(ids))
    counted_twice = int((~is_first & has_valid_target)[:num_counted].sum())
    if counted_twice:
        raise ValueError(
            f"Repeated ids ({counted(counted_twice, 'sample')}) can no longer be dropped, because the predictions "
            "grew past max_score_bytes. Raise max_score_bytes, or use a sampler that repeats no sample."
        )

    # Only the held samples can still be compared with their repeats.
    comparable = (first_occurrence >= num_counted) & has_valid_target
    targets = np.concatenate([np.zeros(num_counted, np.uint32), *(rank.target_checksums for rank in present)])
    reused = ids[comparable & (targets != targets[first_occurrence])]
    if len(reused):
        raise ValueError(
            f"The same id came with different targets {_times_and_ids(reused)}. "
            "An id must name one sample of the whole dataset, such as its index, not a position in a batch."
        )
    scores = np.concatenate([np.zeros(num_counted, np.float32), *(rank.first_scores for rank in present)])
    # Another batch can move a model's output a little, more so in 16 bits.
    similar = np.isclose(scores, scores[first_occurrence], rtol=0.05, atol=0.05, equal_nan=True)
    changed = ids[comparable & ~similar]
    notes = {}
    if len(changed):
        notes[codes.IDS_DIFFER] = (
            f"The same id came with different predictions {_times_and_ids(changed)}. Only its first prediction is "
            f"used, so {len(first_of_id):,} of {len(ids):,} samples count. If an id stands for several samples, such "
            "as a patient's, give each sample its own id."
        )

    held_sizes = [0 if rank is None else len(rank.target_checksums) for rank in ranks]
    by_rank = np.split(is_first[num_counted:], np.cumsum(held_sizes)[:-1])
    return Repeats(by_rank, len(first_of_id), notes)


def _times_and_ids(ids: np.ndarray) -> str:
    return f"{counted(len(ids), 'time')}: {listed(np.unique(ids).tolist())}"


def _target_checksums(batch: Batch) -> np.ndarray:
    target = arrays.to_numpy(batch.target).astype(np.uint32)
    if target.ndim == 2:
        factors = np.random.default_rng(0).integers(2**32, size=target.shape[1], dtype=np.uint32)
        target = target @ factors
    if batch.sample_rows is None:
        return target
    return np.add.reduceat(target, batch.first_rows(), dtype=np.uint32)


def _first_scores(batch: Batch) -> np.ndarray:
    values = batch.predicted if batch.scores is None else batch.scores
    assert values is not None
    first_column = arrays.to_numpy(values.reshape(batch.num_rows, -1)[:, 0]).astype(np.float32)
    if batch.valid is not None:
        first_column[~arrays.to_numpy(batch.valid.reshape(batch.num_rows, -1)[:, 0])] = 0
    return first_column if batch.sample_rows is None else first_column[batch.first_rows()]
