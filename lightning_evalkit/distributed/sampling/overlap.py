"""Compares the ranks' samplers: whose samples count, and how many there should be."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightning_evalkit.distributed.sampling.share import Share
from lightning_evalkit.distributed.sampling.twins import has_moved
from lightning_evalkit.messages import counted

GIVE_IDS = 'give each sample an id ("ids" in what the step returns, or ids= in update)'
_USE_SUBSET = "for a part of a dataset use Subset(dataset, indices) and no sampler"
_REPEATS = "the sampler repeats samples, and each draw counts"
_REORDERED = "collate_fn or the step reorders a batch, which hides the sampler's padding; keep the order"

Shares = Mapping[int, Share]


class Finding(NamedTuple):
    ranks: list[int]
    # How many samples these ranks should have counted together, where that is known.
    expected: int | None
    # What to warn of.
    remark: str | None = None
    # Why samples may have been counted twice, and the fix.
    danger: str | None = None


def examine(shares: Shares, world: int) -> Finding:
    """`shares` are those of the ranks that had a batch."""
    every = shares.values()
    if doubt := next((share.doubt for share in every if share.doubt), None):
        if world > 1:
            return Finding(list(shares), _population(shares), danger=doubt)
        known = all(share.population is not None for share in every)
        return Finding(list(shares), _population(shares), doubt if known else None)
    if all(share.deal for share in every):
        return _dealt(shares)
    if all(share.whole or share.indices is not None for share in every):
        return _listed(shares)
    if any(share.deal for share in every):
        danger = "only some ranks have a DistributedSampler; build the same loader on every rank"
        return Finding(list(shares), _population(shares), danger=danger)
    return _streamed(shares)


def _population(shares: Shares) -> int | None:
    """Samplers that differ from rank to rank are meant to cover the whole dataset together."""
    deals = [share.deal for share in shares.values()]
    if all(deal and not deal.repeats for deal in deals) and len({d and d.members for d in deals}) == 1:
        return max(share.population or 0 for share in shares.values())
    return max((share.length for share in shares.values() if share.length is not None), default=None)


def _dealt(shares: Shares) -> Finding:
    """Every rank has a `DistributedSampler`."""
    deals = {rank: share.deal for rank, share in shares.items() if share.deal}
    expected, danger = _population(shares), None
    if len({deal.members for deal in deals.values()}) > 1:
        danger = (
            "the loader's sampler gives each rank other samples, which a DistributedSampler shards again; if "
            f"the sampler shards by itself set use_distributed_sampler=False, and {_USE_SUBSET}"
        )
    elif len({deal.order for deal in deals.values()}) > 1:
        danger = f"the loader's sampler gives each rank another order to take its share from; {_USE_SUBSET}"
    elif len({(shares[rank].population, deal.subset) for rank, deal in deals.items()}) > 1:
        expected = sum(share.population or 0 for share in shares.values())
        danger = (
            "the ranks hold different datasets, and a DistributedSampler shards each; seed a random split "
            "alike on every rank, and if the data is already sharded set use_distributed_sampler=False"
        )
    elif len({(deal.parts, deal.seed) for deal in deals.values()}) > 1:
        danger = "the ranks' DistributedSamplers differ in seed, epoch or num_replicas; make them equal"
    elif any(_padding_moved(rank, shares) for rank in shares):
        danger = _REORDERED
    if danger:
        return Finding(list(shares), expected, danger=danger)
    # Ranks that were dealt the same part count once.
    readers = {deal.part: rank for rank, deal in reversed(deals.items())}
    repeats = any(deal.repeats for deal in deals.values())
    return Finding(sorted(readers.values()), expected, _REPEATS if repeats else None)


def _padding_moved(rank: int, shares: Shares) -> bool:
    """Looks for the padding's twin among the predictions, then among the inputs."""
    own = shares[rank]
    if own.padded and own.origin:
        original = next((s.opening for s in shares.values() if s.origin and s.origin[0] == own.origin[1]), None)
        if original and has_moved(own.padded, original, trust_labels=own.custom_collate):
            return True
    padded = own.padded_rows
    others = [share for other, share in shares.items() if padded and other != rank]
    twins = {row for share in others for row in share.first_rows}.intersection(padded)
    return bool(twins) and padded[-1] not in twins


def gathered(shares: Shares) -> bool:
    """Whether each rank's step gave the predictions of all ranks."""
    signs = [share.gathering for share in shares.values() if share.gathering]
    if len(signs) < max(len(shares), 2) or len({sign.outputs for sign in signs}) > 1:
        return False
    parts = {share.deal.part for share in shares.values() if share.deal}
    lists = {share.indices.tobytes() for share in shares.values() if share.indices is not None}
    return len(parts) > 1 or len(lists) > 1 or len({sign.inputs for sign in signs}) > 1 or signs[0].repeats


def _listed(shares: Shares) -> Finding:
    """Every rank knows the indices that it read."""
    ranks, every = list(shares), list(shares.values())
    first, lists = every[0], [share.indices for share in every if share.indices is not None]
    remark = _REPEATS if any((np.diff(own) == 0).any() for own in lists) else None
    own_data = Finding(ranks, sum(share.population or 0 for share in every), remark)
    if len(shares) == 1 or len({share.root_length for share in every}) > 1:
        return own_data
    if lists:
        lists += [np.arange(first.root_length or 0)] * (len(every) - len(lists))
    if all(np.array_equal(own, lists[0]) for own in lists):
        # One dataset that every rank reads in full, or a dataset of the same length on each.
        if first.seen.has_ids:
            return Finding(ranks, first.population)
        if _same_samples(every):
            return Finding(ranks[:1], first.population, remark)
        if _unrelated(every) and all(share.seen.samples == share.population for share in every):
            return own_data
        remark = (
            "no sampler shards the loader, and it is unclear whether the ranks read the same samples, so all "
            f"were counted; if they do, use a DistributedSampler or {GIVE_IDS}"
        )
        return own_data._replace(remark=remark)
    expected = first.population
    if all(share.whole for share in every):  # A `Subset` each.
        expected = own_data.expected
    elif any(len(own) == share.population for own, share in zip(lists, every, strict=True)):
        expected = first.length  # A sampler that shards itself.
    together = np.concatenate([np.unique(own) for own in lists])
    if repeated := len(together) - len(np.unique(together)):
        danger = (
            f"the ranks' shares overlap in {counted(repeated, 'sample')}; use a DistributedSampler, and "
            "let a batch sampler draw from it"
        )
        return Finding(ranks, len(np.unique(together)) if first.whole else expected, danger=danger)
    if any(_padding_moved(rank, shares) for rank in shares):
        return Finding(ranks, expected, danger=_REORDERED)
    return Finding(ranks, expected, remark)


def _streamed(shares: Shares) -> Finding:
    """Nothing but the batches themselves says what the ranks read."""
    ranks, every = list(shares), list(shares.values())
    counts = [share.seen.samples for share in every]
    if len(shares) == 1:
        length = every[0].length
        surplus = length is not None and counts[0] > length
        return Finding(ranks, None, f"the dataset's len() is only {length:,}, so some may repeat" if surplus else None)
    if _same_samples(every):
        return Finding(ranks[:1], None, "every rank read the same samples, so only the first rank's count")
    if all(share.length == sum(counts) for share in every):
        return Finding(ranks, sum(counts))
    shown = " + ".join(f"{count:,}" for count in counts[:8]) + " + ..." * (len(counts) > 8)
    remark = f"the loader has no sampler to show that the ranks' shares ({shown}) do not overlap"
    return Finding(ranks, None, f"{remark}; to be sure, {GIVE_IDS}")


def _same_samples(every: list[Share]) -> bool:
    wholes = {(share.seen.rows, *share.fingerprint[:1]) for share in every}
    return len(wholes) == 1 and any(every[0].fingerprint[:1])


def _unrelated(every: list[Share]) -> bool:
    """The ranks differ in every tensor. A random transform changes some tensors, but hardly all."""
    wholes = [share.fingerprint[0] for share in every if any(share.fingerprint[:1])]
    columns = list(zip(*(share.fingerprint[1:] for share in every), strict=False))
    return bool(columns) and all(len(set(column)) > 1 for column in columns) and len(set(wholes)) == len(wholes)
