"""The rows of a pass, or a random sample of them if they are too many."""

from __future__ import annotations

import copy

import numpy as np
import torch

from lightning_evalkit.inputs.batch import Batch

# However wide the rows are, about this many are kept.
_MIN_ROWS = 256


class RowSample:
    """Each row is kept with the probability `share`, which halves whenever the rows take more than `max_bytes`.

    The rows stay on their device, and nothing here waits for it.
    """

    def __init__(self, max_bytes: int) -> None:
        self.parts: list[Batch] = []
        self.share = 1.0
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._num_rows = 0
        self._rng = np.random.default_rng(0)

    def add(self, batch: Batch) -> None:
        rows = batch.row_range(slice(None))
        while self._is_too_large(rows):
            self._halve()
        self._keep(rows, self.share)

    def copy(self) -> RowSample:
        """It shares the rows, which never change."""
        sample = copy.copy(self)
        sample.parts = list(self.parts)
        sample._rng = copy.deepcopy(self._rng)
        return sample

    def move(self, device: torch.device) -> None:
        self.parts = [part.to(device) for part in self.parts]

    def _is_too_large(self, new_rows: Batch) -> bool:
        num_bytes = self._num_bytes + self.share * new_rows.nbytes
        num_rows = self._num_rows + self.share * new_rows.num_rows
        return num_bytes > self._max_bytes and num_rows > 2 * _MIN_ROWS

    def _halve(self) -> None:
        self.share /= 2
        parts = self.parts
        self.parts = []
        self._num_bytes = 0
        self._num_rows = 0
        while parts:
            self._keep(parts.pop(), 0.5)

    def _keep(self, rows: Batch, share: float) -> None:
        if share == 1:
            kept = rows.on_device_or_host(Batch.copy)
        else:
            count = self._rng.binomial(rows.num_rows, share)
            kept = rows.take(self._rng.choice(rows.num_rows, count, replace=False, shuffle=False))
        if kept.num_rows:
            self.parts.append(kept)
            self._num_bytes += kept.nbytes
            self._num_rows += kept.num_rows
