"""Whether the ranks covered the dataset."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CoverageResult:
    """What the loaders say about the ranks' samples."""

    # The ranks whose samples count; None for all.
    ranks: frozenset[int] | None = None
    # Whether dealing the ranks' samples round-robin restores the dataset's order.
    interleaved: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    # Whether what arrived as samples were really their tokens or pixels.
    flattened: bool = False
