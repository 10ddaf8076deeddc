"""Finds the samples whose id has occurred before, on any rank, so that each id counts once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.messages import counted, listed
from lightning_evalkit.report import codes
from lightning_evalkit.states.held_batches import HeldBatches
from lightning_evalkit.states.sample_ids import CountedIds, SampleIds


@dataclass(frozen=True, eq=False)
class RankIds:
    """One rank's ids: first those of batches that are in the states already, then the held ones."""

    samples: SampleIds
    # For each of the former, whether it went into the states. The others were repeats on this rank.
    were_counted: np.ndarray

    @classmethod
    def collect(cls, counted_ids: CountedIds, held: HeldBatches) -> RankIds:
        samples = SampleIds.concatenate([*counted_ids.parts, *held.sample_ids()])
        return cls(samples, np.concatenate([np.empty(0, bool), *counted_ids.were_counted]))

    @property
    def num_held(self) -> int:
        return len(self.samples.ids) - len(self.were_counted)


@dataclass(frozen=True, eq=False)
class Repeats:
    """The default is for data without ids."""

    # For each rank, which of its held samples are the first with their id.
    is_first: list[np.ndarray] | None = None
    distinct_ids: int | None = None
    notes: dict[str, str] = field(default_factory=dict)

    def notes_after(self, earlier: dict[str, str]) -> dict[str, str]:
        """All notes. Two with one code are joined."""
        joined = {code: f"{earlier[code]} {text}" for code, text in self.notes.items() if code in earlier}
        return earlier | self.notes | joined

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
    parts = [(rank, slice(len(rank.were_counted))) for rank in present]
    parts += [(rank, slice(len(rank.were_counted), None)) for rank in present]
    samples = SampleIds.concatenate([SampleIds(*(values[part] for values in rank.samples)) for rank, part in parts])
    ids, has_valid_target, targets, scores = samples
    were_counted = np.concatenate([rank.were_counted for rank in present])
    num_counted = len(were_counted)
    first_occurrence = samples.first_occurrences()
    is_first = first_occurrence == np.arange(len(ids))
    distinct_ids = int(is_first.sum())

    reused = ids[has_valid_target & (targets != targets[first_occurrence])]
    if len(reused):
        raise ValueError(
            f"The same id came with different targets {_times_and_ids(reused)}. "
            "An id must name one sample of the whole dataset, such as its index, not a position in a batch."
        )
    # Another batch can move a model's output a little, more so in 16 bits.
    similar = np.isclose(scores, scores[first_occurrence], rtol=0.05, atol=0.05, equal_nan=True)
    changed = ids[has_valid_target & ~similar]
    notes = {}
    if len(changed):
        notes[codes.IDS_DIFFER] = (
            f"The same id came with different predictions {_times_and_ids(changed)}. Only its first prediction is "
            f"used, so {distinct_ids:,} of {len(ids):,} samples count. If an id stands for several samples, such "
            "as a patient's, give each sample its own id."
        )
    counted_twice = int(((~is_first & has_valid_target)[:num_counted] & were_counted).sum())
    if counted_twice:
        notes[codes.COVERAGE] = (
            f"The metrics include {counted(counted_twice, 'repeated sample')} whose id another rank had too. The "
            "predictions grew past max_score_bytes, and the temporary folder had no room to keep them until the ranks "
            "could compare their ids. Set TMPDIR to a folder with more free space, raise max_score_bytes, or use a "
            "sampler that repeats no sample."
        )

    held_sizes = [0 if rank is None else rank.num_held for rank in ranks]
    by_rank = np.split(is_first[num_counted:], np.cumsum(held_sizes)[:-1])
    return Repeats(by_rank, distinct_ids, notes)


def _times_and_ids(ids: np.ndarray) -> str:
    return f"{counted(len(ids), 'time')}: {listed(np.unique(ids).tolist())}"
