"""What a rank tells the others about its pass."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from lightning_evalkit.distributed.sampling.plan import Plan
from lightning_evalkit.distributed.sampling.replay import is_batch
from lightning_evalkit.distributed.sampling.rows import Gathering
from lightning_evalkit.distributed.sampling.twins import Glimpse


class Tally(NamedTuple):
    """What has passed so far."""

    batches: int = 0
    # Samples that count, and all rows of predictions.
    samples: int = 0
    rows: int = 0
    flattened: bool = False
    has_ids: bool = False
    # Why samples are missing or repeated, where this rank knows.
    cause: str | None = None
    # By how much batches had fewer rows than samples. Among flattened tokens, that is only masking.
    missing: int = 0


class Deal(NamedTuple):
    """A `DistributedSampler`'s share, and digests of the sequence that it was dealt from."""

    part: int
    parts: int
    seed: int | None
    subset: bytes
    order: bytes
    members: bytes
    repeats: bool


@dataclass(frozen=True, eq=False)
class Share:
    """`Plan` explains the fields that come from it."""

    seen: Tally
    doubt: str | None
    batches: int | None
    length: int | None
    population: int | None
    prebatched: bool
    in_order: bool
    deal: Deal | None
    # The length of the dataset under all `Subset`s, and the indices in it; None with `whole` for all of it.
    root_length: int | None
    indices: np.ndarray | None
    whole: bool
    # See `rows.fingerprint`.
    fingerprint: list[int]
    # Hashes of the rows of the first batch, and of the batch that ends in padding.
    first_rows: list[int]
    padded_rows: list[int]
    # The batch with this rank's first sample, and the one from which padding was removed.
    opening: Glimpse | None
    padded: Glimpse | None
    origin: tuple[int, int] | None
    custom_collate: bool
    # See `rows.gathering`.
    gathering: Gathering | None

    @classmethod
    def of(cls, plan: Plan, dataset: Any, shared: bool, **observed: Any) -> "Share":
        indices, subset = plan.indices, None
        while shared and plan.population is not None and isinstance(dataset, Subset):
            own = np.asarray(dataset.indices, np.int64)
            subset, dataset = own if subset is None else own[subset], dataset.dataset
        if subset is not None and (plan.whole or indices is not None):
            indices = np.sort(subset if indices is None else subset[indices])
        return cls(
            batches=plan.batches,
            length=plan.length,
            population=plan.population,
            prebatched=plan.prebatched,
            in_order=plan.sizes is not None,
            deal=None if plan.dealer is None else _deal(plan.dealer, subset),
            root_length=None if plan.population is None else len(dataset),
            indices=indices,
            whole=plan.whole,
            origin=plan.origin,
            **observed,
        )


def _deal(dealer: Any, subset: np.ndarray | None) -> Deal:
    # Lightning's wrapper keeps what the custom sampler inside it yielded for this pass.
    drawn = getattr(dealer.dataset, "_sampler_list", None) or []
    if drawn and not isinstance(drawn[0], tuple) and is_batch(drawn[0]):
        drawn = [index for batch in drawn for index in batch]
    try:
        order = np.fromiter(drawn, np.int64)
    except (TypeError, ValueError):  # A dataset may take keys of any kind.
        order = np.array([repr(key) for key in drawn])
    members = np.unique(order)
    seed = dealer.seed + dealer.epoch if dealer.shuffle else None
    return Deal(
        dealer.rank,
        dealer.num_replicas,
        seed,
        _digest(subset),
        _digest(order),
        _digest(members),
        len(members) < len(order),
    )


def _digest(array: np.ndarray | None) -> bytes:
    return b"" if array is None else hashlib.blake2s(array.tobytes()).digest()
