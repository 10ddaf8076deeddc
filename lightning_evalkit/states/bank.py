"""The states of one set of samples, the whole dataset or a slice, each kept once."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.states.scores import Ranking, Scores
from lightning_evalkit.states.tallies import Tally

Spec = Tally | Ranking


class Bank:
    def __init__(self, layout: Layout, specs: Sequence[Spec]) -> None:
        self.layout = layout
        self.tallies = [spec for spec in specs if isinstance(spec, Tally)]
        self.rankings = [spec for spec in specs if isinstance(spec, Ranking)]
        self.scores = Scores(layout) if self.rankings else None
        # By the tally's position and, where it matters, the kind of scores.
        self._totals: dict[tuple[int, str | None], Array] = {}

    def add(self, batch: Batch, kinds: tuple[str, ...]) -> None:
        if self.scores is not None:
            self.scores.add(batch, kinds)
        for index, tally in enumerate(self.tallies):
            rows = _in_float64(batch) if tally.dtype(self.layout) == "float64" else batch
            for kind in kinds if tally.depends_on_kind(self.layout) else kinds[:1]:
                tally.add(self._total_beside(index, kind, rows.target), rows, self.layout, kind)

    def _key(self, index: int, kind: str) -> tuple[int, str | None]:
        return index, kind if self.tallies[index].depends_on_kind(self.layout) else None

    def _total_beside(self, index: int, kind: str, data: Array) -> Array:
        key, tally = self._key(index, kind), self.tallies[index]
        total = self._totals.get(key)
        if total is None:
            total = arrays.zeros(tally.shape(self.layout), tally.dtype(self.layout), data)
        elif arrays.device_of(total) != arrays.device_of(data):
            total = arrays.to_device(total, arrays.device_of(data))
        elif not arrays.on_host(total) and total.is_inference():
            # It was unpickled or copied in inference mode.
            with torch.inference_mode(False):
                total = total.clone()
        self._totals[key] = total
        return total

    def total(self, index: int, kind: str) -> np.ndarray:
        """On the host. It can be the live total, so it must be neither changed nor kept."""
        total, tally = self._totals.get(self._key(index, kind)), self.tallies[index]
        return np.zeros(tally.shape(self.layout), tally.dtype(self.layout)) if total is None else arrays.to_host(total)

    def fork(self, totals_too: bool) -> Bank:
        twin = copy.copy(self)
        twin.scores = self.scores and self.scores.fork()
        if totals_too:
            twin._totals = {key: arrays.to_host(total).copy() for key, total in self._totals.items()}
        return twin

    def move(self, device: torch.device) -> None:
        for key, total in self._totals.items():
            if arrays.has_float64(device) or not arrays.is_float(total):
                self._totals[key] = arrays.to_device(total, device)
        if self.scores is not None:
            self.scores.move(device)


def _in_float64(batch: Batch) -> Batch:
    """Sums need float64, so on a device without it they are made on the host."""
    if not arrays.on_host(batch.target) and not arrays.has_float64(batch.target.device):
        batch = batch.to(arrays.CPU)
    return batch if batch.weights is None else replace(batch, weights=arrays.cast(batch.weights, "float64"))
