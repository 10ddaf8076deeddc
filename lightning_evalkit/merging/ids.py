"""Counts each id once, whatever the samplers did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.messages import counted, listed


@dataclass(frozen=True, eq=False)
class Identities:
    """One rank's ids: first those already in the banks, which cannot be taken out, then the held ones."""

    ids: np.ndarray
    banked: int
    # A checksum of each held sample's targets, to tell a repeated sample from a reused id.
    targets: np.ndarray
    # And one number from its predictions.
    outputs: np.ndarray

    @classmethod
    def of(cls, banked: Sequence[np.ndarray], held: Sequence[Batch]) -> Identities:
        ids = arrays.join_keys([*banked, *(arrays.to_host(batch.ids) for batch in held)])
        checksums = np.concatenate([np.empty(0, np.uint32), *map(_target_checksums, held)])
        return cls(
            ids,
            len(ids) - len(checksums),
            checksums,
            np.concatenate([np.empty(0, np.float32), *map(_first_outputs, held)]),
        )


def _target_checksums(batch: Batch) -> np.ndarray:
    target = arrays.to_host(batch.target).astype(np.uint32)
    if target.ndim == 2:
        target = target @ np.random.default_rng(0).integers(2**32, size=target.shape[1], dtype=np.uint32)
    if batch.sample_rows is None:
        return target
    return np.add.reduceat(target, np.cumsum(batch.sample_rows) - batch.sample_rows, dtype=np.uint32)


def _first_outputs(batch: Batch) -> np.ndarray:
    values = batch.predicted if batch.scores is None else batch.scores
    assert values is not None
    firsts = arrays.to_host(values.reshape(len(values), -1)[:, 0]).astype(np.float32)
    return firsts if batch.sample_rows is None else firsts[np.cumsum(batch.sample_rows) - batch.sample_rows]


def first_occurrences(ranks: Sequence[Identities | None]) -> tuple[list[np.ndarray], int, dict[str, str]]:
    """For each rank, which of its held samples count; the number of distinct ids; and any warning."""
    present = [own for own in ranks if own is not None]
    ids = arrays.join_keys([own.ids[: own.banked] for own in present] + [own.ids[own.banked :] for own in present])
    banked = sum(own.banked for own in present)
    _, firsts, which = np.unique(ids, return_index=True, return_inverse=True)
    original = firsts[which]
    counts = original == np.arange(len(ids))
    if not counts[:banked].all():
        raise ValueError(
            f"Repeated ids ({counted(int((~counts[:banked]).sum()), 'sample')}) can no longer be taken out: the "
            "predictions outgrew max_score_bytes. Raise max_score_bytes, or use a sampler that repeats no sample."
        )
    targets = np.concatenate([np.zeros(banked, np.uint32), *(own.targets for own in present)])
    reused = ids[(targets != targets[original]) & (original >= banked)]
    if len(reused):
        raise ValueError(
            f"The same id came with different targets {counted(len(reused), 'time')}: "
            f"{listed(np.unique(reused).tolist())}. "
            "An id must name one sample of the whole dataset, such as its index, not a position in a batch."
        )
    outputs = np.concatenate([np.zeros(banked, np.float32), *(own.outputs for own in present)])
    # Another batch can move a model's output a little, more so in 16 bits.
    changed = ids[~np.isclose(outputs, outputs[original], rtol=0.05, atol=0.05, equal_nan=True) & (original >= banked)]
    notes = {}
    if len(changed):
        notes["ids"] = (
            f"The same id came with different predictions {counted(len(changed), 'time')}: "
            f"{listed(np.unique(changed).tolist())}. Only its first counts, so {len(firsts):,} of {len(ids):,} samples "
            "do. If an id stands for several samples, such as a patient's, give each sample its own."
        )
    sizes = [0 if own is None else len(own.targets) for own in ranks]
    return np.split(counts[banked:], np.cumsum(sizes)[:-1]), len(firsts), notes
