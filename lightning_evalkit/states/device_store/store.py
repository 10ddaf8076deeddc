"""The `ScoreStore` that keeps and ranks its scores on their device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import LikelyScoreType, read_score_type
from lightning_evalkit.states.cpu_store.store import CpuScoreStore
from lightning_evalkit.states.device_store.counting import count_negatives, find_positives, narrowest_for_classes
from lightning_evalkit.states.device_store.histograms import TravellingHistograms, add_tile, histograms_to_host
from lightning_evalkit.states.device_store.tiles import Tile, make_tiles
from lightning_evalkit.states.histograms import Histograms, bins_per_class
from lightning_evalkit.states.positives import ClassThresholds, Positives
from lightning_evalkit.states.score_store import RankPositives, ScoreStore

T = TypeVar("T")

# The scores that are ranked at a time. Each needs 30 to 80 bytes meanwhile, so a low memory limit has smaller tiles.
MIN_TILE_SIZE = 2**16
MAX_TILE_SIZE = 2**22
_LIMIT_BYTES_PER_SCORE = 256


def can_rank_on_device(batch: Batch) -> bool:
    """Weights and histograms need float64. MPS lacks it, but shares its memory with the host."""
    return not arrays.is_numpy(batch.target) and arrays.has_float64(batch.target.device)


class DeviceScoreStore(ScoreStore):
    """`host` has the scores that came from elsewhere, and takes over all if the device runs out of memory."""

    def __init__(self, input_format: InputFormat, host: CpuScoreStore, max_score_bytes: int) -> None:
        self._format = input_format
        self._host = host
        self._tile_size = min(max(max_score_bytes // _LIMIT_BYTES_PER_SCORE, MIN_TILE_SIZE), MAX_TILE_SIZE)
        # The scores as they came, with narrow targets and without `predicted`. All are on one device.
        self._batches: list[Batch] = []
        self._device_bytes = 0
        self._histograms: Histograms | None = None
        self._rows_in_histograms = 0
        self._travelling: list[TravellingHistograms] = []
        # What the first scores in the histograms were taken for. Later ones can only have proved to be logits.
        self._histogram_score_type: LikelyScoreType = "logits"
        # What the scores can still be. After `finalize` it is one type.
        self._score_types: tuple[str, ...] = ()
        self._is_out_of_memory = False

    @property
    def nbytes(self) -> int:
        return self._device_bytes + self._host.nbytes

    def add(self, batch: Batch, score_types: tuple[str, ...], is_copy: bool) -> None:
        self._score_types = score_types
        if not can_rank_on_device(batch):
            self._host.add(batch, score_types, is_copy)
            return
        if self._device() not in (None, batch.target.device):
            self._move_to_host()
        if not self._is_out_of_memory:
            arrays.with_fallback(lambda: self._keep(batch, is_copy), self._give_up_device)
        if self._is_out_of_memory:
            self._host.add(batch.to(arrays.CPU), score_types, is_copy)

    @property
    def has_histograms(self) -> bool:
        return self._histograms is not None or bool(self._travelling) or self._host.has_histograms

    def to_histogram(self, score_type: LikelyScoreType) -> None:
        self._receive_histograms(wait=False)
        histograms = self._on_device(lambda: self._with_batches_added(score_type))
        if histograms is not None:
            if self._histograms is None:
                self._histogram_score_type = score_type
            self._histograms = histograms
            self._rows_in_histograms += sum(batch.num_rows for batch in self._batches)
            self._forget_batches()
        if self._host.nbytes or not self.has_histograms:
            self._host.to_histogram(score_type)

    def limit_device_histograms(self, max_bytes: int) -> None:
        if self._histograms is None or sum(part.nbytes for part in self._histograms) <= max_bytes:
            return
        highest_count = None if self._format.has_weights else self._rows_in_histograms
        self._travelling.append(TravellingHistograms(self._histograms, self._histogram_score_type, highest_count))
        self._histograms = None
        self._rows_in_histograms = 0
        self._receive_histograms(wait=False)

    def finalize(self, score_type: str) -> None:
        self._score_types = (score_type,)
        if self.has_histograms:
            self.to_histogram(score_type)
            self._move_to_host()
        self._host.finalize(score_type)

    def positives(self) -> RankPositives:
        num_classes = self._format.task.num_ranked_classes
        on_device = self._on_device(lambda: find_positives(self._tiles(), num_classes))
        self._host.finalize(self._score_types[0])
        on_host = self._host.positives()
        if on_device is None:
            return on_host
        has_float64 = any(batch.scores.dtype == torch.float64 for batch in self._batches)  # type: ignore[union-attr]
        positives = Positives.concatenate([on_host.positives, on_device])
        return RankPositives(positives, "f8" if has_float64 else on_host.dtype, None)

    def count_negatives(
        self, thresholds: ClassThresholds, view: str, dropped_bits: list[int] | None, out: np.ndarray
    ) -> None:
        def count() -> np.ndarray:
            return count_negatives(self._tiles(), thresholds, view, self._batches[0].target.device)

        counts = self._on_device(count)
        if counts is not None:
            out += counts
        self._host.finalize(self._score_types[0])
        self._host.count_negatives(thresholds, view, dropped_bits, out)

    def copy(self) -> DeviceScoreStore:
        store = copy.copy(self)
        store._host = self._host.copy()
        store._batches = list(self._batches)
        store._travelling = list(self._travelling)
        return store

    def move(self, device: torch.device) -> None:
        if device != self._device() or device.type == "cpu":
            self._move_to_host()
        self._host.move(device)

    def _device(self) -> torch.device | None:
        if self._batches:
            return self._batches[0].target.device
        return None if self._histograms is None else self._histograms.edges.device

    def _keep(self, batch: Batch, is_copy: bool) -> None:
        rows = Batch(batch.target, batch.scores, valid=batch.valid, weights=batch.weights)
        if not is_copy:
            rows = rows.copy()
        if not self._format.task.uses_threshold:
            rows = replace(rows, target=rows.target.to(narrowest_for_classes(self._format.task.num_classes)))
        self._batches.append(rows)
        self._device_bytes += rows.nbytes

    def _tiles(self) -> Iterator[Tile]:
        """After `finalize`."""
        return make_tiles(self._batches, self._format, self._score_types[0], self._tile_size)

    def _with_batches_added(self, score_type: LikelyScoreType) -> Histograms | None:
        if not isinstance(score_type, str):
            score_type = arrays.to_device_of(score_type, self._batches[0].target)
        histograms = self._histograms
        # Each tile is sorted together with the bins so far, so it should not be much smaller than they are.
        num_classes = self._format.task.num_ranked_classes
        size = min(max(self._tile_size, num_classes * bins_per_class(num_classes)), 16 * self._tile_size)
        for tile in make_tiles(self._batches, self._format, score_type, size):
            histograms = add_tile(histograms, tile, self._tile_size)
        return histograms

    def _on_device(self, work: Callable[[], T]) -> T | None:
        """The result of `work`, which reads the batches and changes nothing. None if the device has no batches.

        Where memory runs out it starts again with smaller tiles, and after the smallest the host takes the batches.
        """
        while self._batches:
            result = arrays.with_fallback(work, lambda: None)
            if result is not None:
                return result
            if self._tile_size <= MIN_TILE_SIZE:
                self._give_up_device()
            self._tile_size = max(self._tile_size // 8, MIN_TILE_SIZE)
        return None

    def _give_up_device(self) -> None:
        """For the rest of the pass, which also leaves the model more room."""
        self._is_out_of_memory = True
        self._move_to_host()

    def _receive_histograms(self, wait: bool) -> None:
        while self._travelling and (wait or self._travelling[0].has_arrived()):
            self._host.add_histograms(*self._travelling.pop(0).result())

    def _move_to_host(self) -> None:
        task = self._format.task
        self._receive_histograms(wait=True)
        if self._histograms is not None:
            self._host.add_histograms(histograms_to_host(self._histograms), read_score_type(self._histogram_score_type))
            self._histograms = None
            self._rows_in_histograms = 0
        while self._batches:
            rows = self._batches.pop().to(arrays.CPU)
            rows = replace(rows, target=task.cast_labels(rows.target), predicted=task.top_classes(rows.scores))
            self._host.add(rows, self._score_types, is_copy=True)
        self._device_bytes = 0

    def _forget_batches(self) -> None:
        self._batches = []
        self._device_bytes = 0
