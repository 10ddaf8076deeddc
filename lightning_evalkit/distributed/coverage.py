"""Whether the ranks covered the dataset: what the pipeline asks of a loader's tracker, and the answer."""

from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class CoverageResult:
    """What the loaders say about the ranks' samples."""

    # The ranks whose samples count; None for all.
    ranks: frozenset[int] | None = None
    # Whether taking the ranks' samples in turn restores the dataset's order.
    interleaved: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    # Whether what arrived as samples were really their tokens or pixels.
    flattened: bool = False

    def counts_rank(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


class Tracker(Protocol):
    """Has followed one pass over a loader on this rank."""

    def record(self) -> Any:
        """What this rank tells the others about its pass."""

    def check_coverage(self, records: list[Any], distinct_ids: int | None, /) -> CoverageResult:
        """From the records of all ranks. Raises if samples could count twice."""
