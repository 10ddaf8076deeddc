"""One rank's share of one bank on its way through a sync."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.report.curves import GRID, GRID_CLASSES
from lightning_evalkit.states.bank import Bank, Spec
from lightning_evalkit.states.keys import from_probabilities
from lightning_evalkit.states.tables import Offer, TableBuilder
from lightning_evalkit.states.tallies import Sizes


@dataclass(frozen=True, eq=False)
class Merged:
    """The states of a set of samples over all ranks, in the form that formulas take."""

    layout: Layout
    kind: str
    states: dict[Spec, Any]

    @property
    def num_samples(self) -> int:
        return int(self.states[Sizes()][0])

    @property
    def num_rows(self) -> int:
        return int(self.states[Sizes()][1])

    @property
    def counts_anything(self) -> bool:
        return bool(self.states[Sizes()][2])


@dataclass(frozen=True, eq=False)
class Parcel:
    """What merges by concatenation: the positives, and the non-empty cells of each sparse tally."""

    offer: Offer | None
    cells: dict[int, tuple[np.ndarray, np.ndarray]]


class Share:
    def __init__(self, bank: Bank, kind: str, folded: bool) -> None:
        self._bank, self._kind = bank, kind
        self._totals = [bank.total(index, kind) for index in range(len(bank.tallies))]
        self._builders: list[TableBuilder] = []
        if bank.scores is not None:
            bank.scores.settle(kind)
            if folded:
                bank.scores.fold(kind)

    def parcel(self, travels: bool) -> Parcel:
        sparse = [index for index, tally in enumerate(self._bank.tallies) if tally.sparse and travels]
        cells = {index: _filled_cells(self._totals[index]) for index in sparse}
        return Parcel(None if self._bank.scores is None else Offer.of(self._bank.scores), cells)

    def receive(self, parcels: Sequence[Parcel], cells: int, grid: bool) -> None:
        for index in parcels[0].cells:
            total = self._totals[index] = np.zeros_like(self._totals[index])
            for places, amounts in (parcel.cells[index] for parcel in parcels):
                total.reshape(-1)[places] += amounts.astype(total.dtype)
        layout, scores = self._bank.layout, self._bank.scores
        if scores is not None:
            offers = [parcel.offer for parcel in parcels if parcel.offer is not None]
            keys = from_probabilities(GRID, layout, self._kind) if grid and layout.width <= GRID_CLASSES else None
            self._builders = [
                TableBuilder(ranking.view, offers, scores, keys if ranking.view == "classes" else None, cells)
                for ranking in self._bank.rankings
            ]

    def count(self) -> None:
        for builder in self._builders:
            builder.count()

    def addends(self) -> list[np.ndarray]:
        dense = [total for tally, total in zip(self._bank.tallies, self._totals, strict=True) if not tally.sparse]
        return dense + [builder.counts for builder in self._builders]

    def merged(self, sums: Iterator[np.ndarray]) -> Merged:
        """Takes from `sums` one array for each of `addends`."""
        layout = self._bank.layout
        states: dict[Spec, Any] = {}
        for tally, total in zip(self._bank.tallies, self._totals, strict=True):
            states[tally] = tally.read(total if tally.sparse else next(sums), layout)
        for ranking, builder in zip(self._bank.rankings, self._builders, strict=True):
            states[ranking] = builder.tables(next(sums))
        return Merged(layout, self._kind, states)


def _filled_cells(total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places = np.flatnonzero(total != 0)
    amounts = total.reshape(-1)[places]
    if amounts.dtype.kind == "i":
        amounts = amounts.astype(np.min_scalar_type(amounts.max(initial=0)))
    return places.astype(np.min_scalar_type(total.size)), amounts
