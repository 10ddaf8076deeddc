"""Decides, from what every rank saw, whether the value is the whole dataset's, a part's, or not to be had."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightning_evalkit.merging import Verdict
from lightning_evalkit.messages import counted

GIVE_IDS = 'give each sample an id: "ids" in what the step returns, or update(..., ids=...)'
ONE_ORDER = "For a part of a dataset, use Subset(dataset, indices) and no sampler"
STOPPED_EARLY = (
    "limit_val_batches and its like, fast_dev_run, a resumed run or a CombinedLoader that ends early"
)


class Deal(NamedTuple):
    """A `DistributedSampler`'s share, and digests of the sequence that it was dealt from."""

    part: int
    parts: int
    seed: int | None
    subset: bytes | None
    order: bytes
    members: bytes
    repeats: bool
    in_order: bool


@dataclass(frozen=True, eq=False)
class Share:
    """One rank's pass. `Plan` and `Tally` explain the fields."""

    batches: int
    planned_batches: int | None
    samples: int
    rows: int
    flattened: bool
    has_ids: bool
    cause: str | None
    doubt: str | None
    length: int | None
    population: int | None
    root_length: int | None
    prebatched: bool
    deal: Deal | None
    whole: bool
    indices: np.ndarray | None
    targets: int | None
    contents: int | None
    # Hashes of the rows of the first batch, and of the batch that ends in padding.
    first_rows: list[int]
    padded_rows: list[int]


@dataclass
class _Finding:
    ranks: list[int]
    # How many samples the ranks should have counted together, where that is known.
    expected: int | None
    remarks: list[str] = field(default_factory=list)


class _Repeats(Exception):
    """Samples may have been counted twice. The text gives the cause."""


def judge(shares: Sequence[Share], distinct_ids: int | None, strict: bool) -> Verdict:
    active = {rank: share for rank, share in enumerate(shares) if share.batches}
    if not active:
        return Verdict()
    flattened = any(share.flattened for share in active.values())
    has_ids = any(share.has_ids for share in active.values())
    try:
        found = _examine(active, len(shares), has_ids)
    except _Repeats as cause:
        if strict and not has_ids:
            raise ValueError(f"Samples could be counted twice: {cause}. Or {GIVE_IDS}.") from None
        found = _Finding(list(active), _population(active), [f"samples may repeat: {cause}"])
    seen = sum(active[rank].samples for rank in found.ranks)
    if has_ids:
        found = _Finding(list(active), found.expected)
        if distinct_ids is not None and flattened:
            _check_ids_name_rows(active, distinct_ids)
        # Ids of tokens, or of the samples in ready-made batches, say nothing about the dataset's length.
        if distinct_ids is not None and not flattened and not any(s.prebatched for s in active.values()):
            seen = distinct_ids
    text = _shortfall([active[rank] for rank in found.ranks], seen, found, has_ids)
    deals = [share.deal for share in active.values()]
    return Verdict(
        ranks=None if len(found.ranks) == len(active) else frozenset(found.ranks),
        interleaved=all(deal and deal.seed is None and deal.in_order for deal in deals)
        and not flattened
        and not any(share.prebatched for share in active.values()),
        notes={"coverage": text} if text else {},
        flattened=flattened,
    )


def _examine(active: dict[int, Share], world: int, has_ids: bool) -> _Finding:
    shares = list(active.values())
    if doubt := next((share.doubt for share in shares if share.doubt), None):
        if world > 1:
            raise _Repeats(f"{doubt}. Use a plain DataLoader")
        return _Finding(
            list(active), _population(active), ["the sampler draws at random"] * bool(shares[0].population)
        )
    if all(share.deal for share in shares):
        return _dealt(active)
    if all(share.whole or share.indices is not None for share in shares):
        return _listed(active, has_ids)
    if world > 1 and any(share.deal for share in shares):
        raise _Repeats("only some ranks have a DistributedSampler. Build the same loader on every rank")
    return _streamed(active)


def _population(active: dict[int, Share]) -> int | None:
    """Samplers that differ from rank to rank are meant to cover the whole dataset together."""
    shares = active.values()
    if (
        all(s.deal and not s.deal.repeats for s in shares)
        and len({s.deal and s.deal.members for s in shares}) == 1
    ):
        return max(share.population or 0 for share in shares)
    return max((share.length for share in shares if share.length is not None), default=None)


def _dealt(active: dict[int, Share]) -> _Finding:
    deals = {rank: share.deal for rank, share in active.items() if share.deal}
    if len({deal.order for deal in deals.values()}) > 1:
        if len({deal.members for deal in deals.values()}) == 1:
            raise _Repeats(
                f"the loader's sampler gives each rank another order to take its share from. {ONE_ORDER}"
            )
        raise _Repeats(
            "the loader's sampler gives each rank other samples, and a DistributedSampler then shards these "
            f"again. If the sampler shards by itself, set use_distributed_sampler=False. {ONE_ORDER}"
        )
    if len({(active[rank].population, deal.subset) for rank, deal in deals.items()}) > 1:
        lengths = ", ".join(f"{share.population:,}" for share in active.values())
        raise _Repeats(
            f"the ranks hold different datasets (of {lengths} samples), and a DistributedSampler shards each. "
            "Seed a random split alike on every rank; if the data is already sharded, set "
            "use_distributed_sampler=False"
        )
    if len({(deal.parts, deal.seed) for deal in deals.values()}) > 1:
        raise _Repeats(
            "the ranks' DistributedSamplers differ in seed, epoch or num_replicas. Make them equal"
        )
    firsts = {row for share in active.values() for row in share.first_rows}
    for share in active.values():
        # Padding repeats a rank's first sample, so its twin shows where it went.
        if share.padded_rows and share.padded_rows[-1] not in firsts and share.batches > 1:
            if firsts.intersection(share.padded_rows):
                raise _Repeats(
                    "collate_fn reorders a batch, which hides the sampler's padding. Keep the order"
                )
    readers = {deal.part: rank for rank, deal in reversed(deals.items())}
    deal = next(iter(deals.values()))
    return _Finding(
        sorted(readers.values()), _population(active), ["the sampler repeats samples"] * deal.repeats
    )


def _listed(active: dict[int, Share], has_ids: bool) -> _Finding:
    """Every rank knows the indices that it read."""
    ranks, shares = list(active), list(active.values())
    lists = [share.indices for share in shares if share.indices is not None]
    remarks = ["the sampler repeats samples"] * any(len(np.unique(own)) < len(own) for own in lists)
    own_data = _Finding(ranks, sum(share.population or 0 for share in shares), remarks)
    if len(active) == 1 or len({share.root_length for share in shares}) > 1:
        return own_data
    if not lists or (len(lists) == len(shares) and all(np.array_equal(own, lists[0]) for own in lists)):
        if has_ids:
            return _Finding(ranks, shares[0].population)
        if _same_contents(shares):
            return _Finding(ranks[:1], shares[0].population, remarks)
        complete = all(share.samples == share.population for share in shares)
        if len({share.targets for share in shares}) == 1 or not complete:
            remarks.append(
                "no sampler shards the loader, and the ranks' batches differ, so all were counted; if the ranks "
                f"read the same samples, use a DistributedSampler or {GIVE_IDS}"
            )
        return own_data
    together = np.concatenate([np.unique(own) for own in lists])
    if repeated := len(together) - len(np.unique(together)):
        raise _Repeats(
            f"the ranks' samplers overlap in {counted(repeated, 'sample')}. Use a DistributedSampler, and let a "
            "batch sampler draw from it"
        )
    if any(share.population != shares[0].population for share in shares) or shares[0].population == len(
        lists[0]
    ):
        # Each rank has its own sampler or its own Subset.
        return (
            own_data
            if all(s.length == s.population for s in shares)
            else _Finding(ranks, shares[0].length, remarks)
        )
    return _Finding(ranks, shares[0].population, remarks)


def _streamed(active: dict[int, Share]) -> _Finding:
    ranks, shares = list(active), list(active.values())
    length = shares[0].length if len({share.length for share in shares}) == 1 else None
    if len(active) == 1:
        return _Finding(ranks, None)
    if _same_contents(shares):
        return _Finding(ranks[:1], None, ["every rank read the same samples, so only the first rank's count"])
    if length == sum(share.samples for share in shares):
        return _Finding(ranks, length)
    counts = " + ".join(f"{share.samples:,}" for share in shares[:8]) + " + ..." * (len(shares) > 8)
    return _Finding(
        ranks,
        None,
        [
            f"the loader has no sampler to show that the ranks' shares ({counts}) do not overlap; to be sure, {GIVE_IDS}"
        ],
    )


def _same_contents(shares: list[Share]) -> bool:
    return shares[0].contents is not None and len({(s.rows, s.targets, s.contents) for s in shares}) == 1


def _check_ids_name_rows(active: dict[int, Share], distinct_ids: int) -> None:
    rows, samples = sum(s.rows for s in active.values()), sum(s.samples for s in active.values())
    if distinct_ids <= samples and rows >= 2 * samples:
        raise ValueError(
            f"{counted(samples, 'sample')} gave {counted(rows, 'row')} of predictions with "
            f"{counted(distinct_ids, 'distinct id')}, and an id counts once. Keep the sample axis, as in "
            "[batch, tokens] with one id per sample, or give each row its own id."
        )


def _shortfall(shares: list[Share], seen: int, found: _Finding, has_ids: bool) -> str | None:
    causes = list(dict.fromkeys(share.cause for share in shares if share.cause))
    batches, planned = sum(s.batches for s in shares), sum(s.planned_batches or s.batches for s in shares)
    short = found.expected is not None and seen < found.expected
    if batches < planned and (short or found.expected is None):
        causes.append(f"the pass ended after {batches:,} of {counted(planned, 'batch')} ({STOPPED_EARLY})")
    if short and not causes and not found.remarks:
        causes.append(
            "the loader leaves the others out, by drop_last or through its sampler"
            + ", or several samples have the same id" * has_ids
        )
    if not causes and not found.remarks:
        return None
    unit = "item" if any(share.prebatched for share in shares) else "sample"
    count = f"{seen:,} of {counted(found.expected or 0, unit)}" if short else counted(seen, unit)
    return f"The metrics cover {count}: {'; '.join(causes + found.remarks)}."
