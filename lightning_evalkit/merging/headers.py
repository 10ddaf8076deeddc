"""What ranks tell each other first. All then draw the same conclusions, so all raise together or none does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from lightning_evalkit import arrays
from lightning_evalkit.batch import glimpse
from lightning_evalkit.batch.checks import Evidence
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.merging.ids import Identities
from lightning_evalkit.states import slices
from lightning_evalkit.states.accumulator import Accumulator, Needs
from lightning_evalkit.states.tallies import Tally


class Census(Protocol):
    def record(self) -> Any: ...
    def check_coverage(self, shares: list[Any], distinct_ids: int | None) -> CoverageResult: ...


@dataclass(frozen=True, eq=False)
class Header:
    signature: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    census: Any = None
    layout: Layout | None = None
    evidence: Evidence = field(default_factory=Evidence)
    suspicions: set[str] = field(default_factory=set)
    nested: bool = False
    folded: bool = False
    cells: int = 0
    # The size of the held batches, or None if some samples are only in the banks.
    held_bytes: int | None = 0
    identities: Identities | None = None
    slice_values: dict[str, set[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, accumulator: Accumulator, census: Census | None) -> Header:
        try:
            return cls._read(accumulator, census)
        except Exception as error:
            return cls(errors=[*accumulator.errors, f"The states could not be read: {type(error).__name__}: {error}"])

    @classmethod
    def _read(cls, accumulator: Accumulator, census: Census | None) -> Header:
        accumulator.flush()
        header = cls(accumulator.needs.signature(), accumulator.errors, census and census.record())
        layout, held = accumulator.layout, accumulator.held
        if layout is None:
            return header
        values: dict[str, set[str]] = {name: set() for name in layout.groups}
        for name, value in filter(None, accumulator.banks):
            values[name].add(value)
        for batch in held:
            for name, keys in batch.groups.items():
                values[name] |= slices.slice_values(arrays.to_host(keys))
        return replace(
            header,
            layout=layout,
            evidence=Evidence.merged([accumulator.evidence]),
            suspicions=accumulator.glimpse.suspicions(layout) if accumulator.glimpse else set(),
            nested=accumulator.nested,
            folded=any(bank.scores is not None and bank.scores.folded_as for bank in accumulator.banks.values()),
            cells=accumulator.num_rows * layout.width,
            held_bytes=None if accumulator.banks else sum(batch.nbytes for batch in held),
            identities=Identities.of(accumulator.banked_ids, held) if layout.has_ids else None,
            slice_values=values,
        )


def raise_together(errors: Sequence[Sequence[str]]) -> None:
    """`errors` has a list for each rank."""
    failed = [rank for rank, own in enumerate(errors) if own]
    if failed:
        others = f" (and on {len(failed) - 1} more)" if len(failed) > 1 else ""
        raise ValueError((f"On rank {failed[0]}{others}: " if len(errors) > 1 else "") + errors[failed[0]][0])


def common_layout(headers: Sequence[Header]) -> Layout | None:
    """None if no rank has a sample."""
    raise_together([header.errors for header in headers])
    first = headers[0].signature
    for rank, header in enumerate(headers):
        for name in {**first, **header.signature}:
            if first.get(name) != header.signature.get(name):
                raise _disagreement(name, 0, first.get(name), rank, header.signature.get(name))
    layouts = [(rank, header.layout) for rank, header in enumerate(headers) if header.layout is not None]
    for rank, layout in layouts:
        first_rank, expected = layouts[0]
        if str(layout) != str(expected):
            raise _disagreement("the task", first_rank, expected, rank, layout)
        for name, value in vars(layout).items():
            if value != getattr(expected, name):
                raise _disagreement(name, first_rank, getattr(expected, name), rank, value)
    return layouts[0][1] if layouts else None


def _disagreement(what: str, rank: int, value: object, other_rank: int, other: object) -> ValueError:
    return ValueError(
        f"The ranks disagree on {what}: rank {rank} has {value!s:.300}, but rank {other_rank} has {other!s:.300}. "
        "Give every rank the same metrics and options, and predictions of the same form."
    )


def suspected(headers: Sequence[Header], layout: Layout, kind: str, needs: Needs) -> dict[str, str]:
    """Warnings about what the first rows of all ranks suggest. Raises where a number would be plainly wrong."""
    found = set.intersection(*(header.suspicions for header in headers if header.layout))
    if glimpse.ONE_HOT in found:
        raise ValueError(glimpse.ADVICE[glimpse.ONE_HOT])
    if needs.options.task or needs.options.num_labels:
        found.discard(glimpse.EXCLUSIVE)
    if kind != "probabilities" or all(spec.whole for spec in needs.specs(layout) if isinstance(spec, Tally)):
        found.discard(glimpse.UNNORMALISED)
    return {cause: glimpse.ADVICE[cause] for cause in sorted(found)}
