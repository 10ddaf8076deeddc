"""The three rounds of a sync, always the same: gather headers, gather what concatenates, sum what adds up."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.checks import Evidence
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.merging.headers import Census, CoverageResult, Header, common_layout, raise_together, suspected
from lightning_evalkit.merging.ids import first_occurrences
from lightning_evalkit.merging.share import Merged, Parcel, Share
from lightning_evalkit.progress import progress
from lightning_evalkit.states import slices
from lightning_evalkit.states.accumulator import Accumulator, deposit
from lightning_evalkit.states.bank import Bank
from lightning_evalkit.states.slices import SliceKey

# From the items picked so far and a further batch, with its layout and kind, to the items to keep.
Excerpt = Callable[[list[Any], Batch, Layout, str], list[Any]]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Everything that all ranks saw. It is the same on each of them."""

    whole: Merged
    slices: dict[tuple[str, str], Merged]
    # Every sample, where an analysis asked for them and they fit in memory.
    rows: Batch | None
    excerpts: list[Any]
    nested: bool
    folded: bool
    verdict: CoverageResult
    # Warnings about the data, by cause.
    notes: dict[str, str]


@dataclass(frozen=True, eq=False)
class _Terms:
    """What follows from the headers."""

    layout: Layout
    kind: str
    verdict: CoverageResult
    notes: dict[str, str]
    keys: list[SliceKey]
    nested: bool
    folded: bool
    cells: int
    all_held: bool
    gathers_rows: bool
    # For each rank, which held samples count; None for all.
    counting: list[np.ndarray] | None


@dataclass(eq=False)
class _Contribution:
    errors: list[str] = field(default_factory=list)
    parcels: list[Parcel] = field(default_factory=list)
    rows: Batch | None = None
    excerpts: list[Any] = field(default_factory=list)


def merge(
    accumulator: Accumulator,
    ranks: Ranks,
    census: Census | None = None,
    grid: bool = False,
    excerpt: Excerpt | None = None,
) -> Dataset | None:
    """None if no rank has a sample. The accumulator keeps its content.

    `grid` adds the thresholds of curves. `excerpt` picks from each batch what all ranks should learn of it.
    """
    terms = _agree(ranks.gather(Header.of(accumulator, census)), accumulator, census)
    if terms is None:
        return None
    own, shares = _Contribution(), []
    try:
        shares = _shares(accumulator, terms, ranks.rank, excerpt if terms.all_held else None, own)
        own.parcels = [share.parcel(ranks.size > 1) for share in shares]
    except Exception as error:
        if ranks.size == 1:
            raise
        own = _Contribution([f"{type(error).__name__}: {error}"])
    contributions = ranks.gather(own)
    raise_together([contribution.errors for contribution in contributions])
    for index, share in enumerate(shares):
        share.receive([each.parcels[index] for each in contributions], terms.cells, grid and index == 0)
    failure = _count(shares, ranks)
    failures, *summed = _sum_over_ranks([failure, *(part for share in shares for part in share.addends())], ranks)
    if failures[0]:
        raise ValueError(
            f"Ranking the scores failed on {failures[0]} of the ranks. If memory ran out, lower max_score_bytes."
        )
    sums = iter(summed)
    whole, *parts = (share.merged(sums) for share in shares)
    rows = _in_dataset_order([each.rows for each in contributions if each.rows is not None], terms.verdict)
    by_key = {key: part for key, part in zip(terms.keys[1:], parts, strict=True) if key and part.counts_anything}
    excerpts = [item for each in contributions for item in each.excerpts]
    return Dataset(whole, by_key, rows, excerpts, terms.nested, terms.folded, terms.verdict, terms.notes)


def _agree(headers: list[Header], accumulator: Accumulator, census: Census | None) -> _Terms | None:
    layout = common_layout(headers)
    counting, distinct, notes = None, None, dict[str, str]()
    if layout is not None and layout.has_ids:
        counting, distinct, notes = first_occurrences([header.identities for header in headers])
    verdict = (
        CoverageResult() if census is None else census.check_coverage([header.census for header in headers], distinct)
    )
    headers = [header for rank, header in enumerate(headers) if verdict.ranks is None or rank in verdict.ranks]
    if layout is None or not any(header.layout for header in headers):
        return None
    evidence = Evidence.merged(header.evidence for header in headers)
    if complaints := evidence.complaints(layout):
        raise ValueError("\n".join(complaints))
    values = {name: set().union(*(header.slice_values.get(name, ()) for header in headers)) for name in layout.groups}
    slices.check_slice_count(values)
    nested, analyses = any(header.nested for header in headers), accumulator.needs.analyses
    held = [header.held_bytes for header in headers]
    fits = None not in held and (analyses.save_predictions or sum(filter(None, held)) <= analyses.max_score_bytes)
    kind = evidence.kinds(layout)[0]
    return _Terms(
        layout,
        kind,
        verdict,
        {**verdict.notes, **notes, **suspected(headers, layout, kind, accumulator.needs)},
        keys=[None, *((name, value) for name in values for value in slices.in_order(values[name]))],
        nested=nested,
        folded=any(header.folded for header in headers),
        cells=sum(header.cells for header in headers),
        all_held=None not in held,
        gathers_rows=fits and accumulator.needs.needs_rows(layout, nested),
        counting=counting,
    )


def _shares(
    accumulator: Accumulator, terms: _Terms, rank: int, excerpt: Excerpt | None, own: _Contribution
) -> list[Share]:
    """This rank's part of each slice, with the held batches added to a copy of the banks."""
    layout, needs = terms.layout, accumulator.needs
    banks: dict[SliceKey, Bank] = {}
    kept = []
    if terms.verdict.ranks is None or rank in terms.verdict.ranks:
        banks = {key: bank.fork(totals_too=bool(accumulator.held)) for key, bank in accumulator.banks.items()}
        held = progress(accumulator.held, len(accumulator.held), "Counting samples")
        for batch in _counting(held, terms.counting and terms.counting[rank]):
            deposit(banks, batch, layout, needs, (terms.kind,))
            kept += [batch] * terms.gathers_rows
            if excerpt is not None:
                own.excerpts = excerpt(own.excerpts, batch, layout, terms.kind)
    own.rows = Batch.join(kept) if kept else None
    everything = [banks.get(key) or Bank(layout, needs.specs(layout, key is not None)) for key in terms.keys]
    return [Share(bank, terms.kind, terms.folded) for bank in everything]


def _counting(held: Iterable[Batch], counts: Any) -> Iterator[Batch]:
    start = 0
    for batch in held:
        own = np.ones(1, bool) if counts is None else counts[start : start + batch.num_samples]
        start += batch.num_samples
        if own.any():
            batch = batch.to(arrays.CPU)
            yield batch if own.all() else batch.take(np.flatnonzero(own))


def _count(shares: Sequence[Share], ranks: Ranks) -> np.ndarray:
    """1 if counting failed here, which the other ranks must learn before anyone raises."""
    try:
        for share in shares:
            share.count()
    except Exception:
        if ranks.size == 1:
            raise
        return np.ones(1, np.int32)
    return np.zeros(1, np.int32)


def _sum_over_ranks(parts: list[np.ndarray], ranks: Ranks) -> list[np.ndarray]:
    """One collective for each type, however many parts there are."""
    if ranks.size == 1:
        return parts
    summed = list(parts)
    for dtype in (np.int32, np.int64, np.float64):
        indices = [index for index, part in enumerate(parts) if part.dtype == dtype]
        total = ranks.sum(np.concatenate([*(parts[index].ravel() for index in indices), np.zeros(1, dtype)]))
        for index, piece in zip(
            indices, np.split(total, np.cumsum([parts[i].size for i in indices], dtype=int)), strict=False
        ):
            summed[index] = piece.reshape(parts[index].shape)
    return summed


def _in_dataset_order(parts: list[Batch], verdict: CoverageResult) -> Batch | None:
    if not parts:
        return None
    rows = Batch.join(parts)
    if not verdict.interleaved or len(parts) == 1:
        return rows
    return rows.take(np.argsort(np.concatenate([np.arange(part.num_samples) for part in parts]), kind="stable"))
