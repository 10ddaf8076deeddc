"""Whether the ranks covered the dataset: what the pipeline asks of a loader's tracker, and the answer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from lightning_evalkit.inputs.batch import Batch


@dataclass(frozen=True, eq=False)
class CoverageResult:
    """What the loaders say about the ranks' samples."""

    # The ranks whose samples count; None for all.
    ranks: frozenset[int] | None = None
    # Whether taking the ranks' samples in turn restores the dataset's order.
    interleaved: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    # Whether what arrived as samples were really their tokens or pixels.
    flattened: bool = False
    # By rank, where the recorded indices serve as ids: which samples are the first with their index, and their ids.
    is_first: dict[int, np.ndarray] | None = None
    ids: dict[int, np.ndarray] | None = None
    # The same ids, also where no sample can be dropped any more. They name the mistakes.
    recorded_ids: dict[int, np.ndarray] = field(default_factory=dict)

    def counts_rank(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks

    def drop_repeats(self, batches: Iterable[Batch], rank: int, adds_ids: bool) -> Iterator[Batch]:
        """A rank's batches, with each recorded index once. `adds_ids` makes the indices their ids."""
        start = 0
        for batch in batches:
            if self.is_first is None or rank not in self.is_first:
                yield batch
                continue
            samples = slice(start, start + batch.num_samples)
            start = samples.stop
            if adds_ids and self.ids is not None:
                batch = replace(batch, ids=self.ids[rank][samples])
            is_first = self.is_first[rank][samples]
            if is_first.all():
                yield batch
            elif is_first.any():
                yield batch.take(np.flatnonzero(is_first))


class Tracker(Protocol):
    """Has followed one pass over a loader on this rank."""

    def record(self) -> Any:
        """What this rank tells the others about its pass."""

    def check_coverage(self, records: list[Any], distinct_ids: int | None, can_drop: bool = False, /) -> CoverageResult:
        """From the records of all ranks. `can_drop`: they still hold all their batches."""
