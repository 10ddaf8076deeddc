"""The `ScoreStore` that keeps its scores as NumPy blocks."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import LikelyScoreType, read_score_type
from lightning_evalkit.progress import progress
from lightning_evalkit.states.cpu_store.binned_scores import BinnedScores
from lightning_evalkit.states.cpu_store.blocks import ScoreBlock
from lightning_evalkit.states.cpu_store.counting import count_blocks
from lightning_evalkit.states.cpu_store.memory_pool import MemoryPool
from lightning_evalkit.states.histograms import Histograms
from lightning_evalkit.states.positives import ClassThresholds, Positives
from lightning_evalkit.states.score_store import RankPositives, ScoreStore

# What goes into the histograms at a time: few enough scores for the cache, but enough rows to share a class's bins.
_SCORES_AT_ONCE = 2**20
_MIN_ROWS_AT_ONCE = 256
# Shared batches become blocks in this many turns.
_TURNS = 16


class CpuScoreStore(ScoreStore):
    def __init__(self, input_format: InputFormat) -> None:
        self._format = input_format
        # Batches that stay as they came until the pass ends, also on a device that cannot rank them.
        self._pending: list[Batch] = []
        self._blocks: list[ScoreBlock] = []
        # Batches that are in memory anyway, with their score type. Their blocks are made anew whenever they are needed.
        self._shared: list[tuple[Batch, str]] = []
        self._unbinned_bytes = 0
        self._pool = MemoryPool()
        self._binned: BinnedScores | None = None
        # What the scores were taken for, each time that they went into the histograms.
        self._histogram_score_types: frozenset[str] = frozenset()

    @property
    def nbytes(self) -> int:
        return self._unbinned_bytes + (0 if self._binned is None else self._binned.nbytes)

    def add(self, batch: Batch, score_types: tuple[str, ...], is_copy: bool) -> None:
        # A block keeps one of the two columns, so it could not be remade if the scores proved to be logits.
        needs_both_columns = len(score_types) > 1 and self._format.is_two_column_binary
        if not arrays.is_numpy(batch.target) or needs_both_columns:
            rows = batch.row_range(slice(None))
            self._pending.append(rows if is_copy else rows.on_device_or_host(Batch.copy))
            self._unbinned_bytes += rows.nbytes
        elif self.saves_memory and is_copy:
            self._shared.append((batch, score_types[0]))
        elif not self._add_to_histograms(batch, score_types[0]):
            self._blocks.append(ScoreBlock.from_batch(batch, self._format.task, score_types[0], self._pool))
            self._unbinned_bytes += self._blocks[-1].nbytes

    @property
    def has_histograms(self) -> bool:
        return self._binned is not None

    def to_histogram(self, score_type: LikelyScoreType) -> None:
        score_type = read_score_type(score_type)
        binned = self._binned_for(score_type)
        # If the histograms are wrong, `finalize` raises at the end of the pass, where all ranks raise together.
        if self._histograms_are_wrong_for(score_type):
            binned.add_blocks([])
        else:
            self._make_blocks(score_type)
            for blocks in self._blocks_in_turns():
                binned.add_blocks(blocks)
        self._pending = []
        self._blocks = []
        self._shared = []
        self._pool = MemoryPool()
        self._unbinned_bytes = 0

    def add_histograms(self, histograms: Histograms, score_type: str) -> None:
        """Take over those of a device, whose scores were taken for `score_type`."""
        self._binned_for(score_type).add_histograms(histograms)

    def finalize(self, score_type: str) -> None:
        if self._histograms_are_wrong_for(score_type):
            raise ValueError(
                "The scores looked like probabilities when they passed max_score_bytes and went into histograms, "
                "but later ones are logits. Set scores='logits'."
            )
        if self._binned is None:
            self._make_blocks(score_type)
        else:
            self.to_histogram(score_type)
            self._binned.finalize()

    def positives(self) -> RankPositives:
        if self._binned is not None:
            return self._binned.positives()
        parts = [block.positives for blocks in self._blocks_in_turns() for block in blocks]
        has_float64 = any(part.scores.itemsize > 4 for part in parts)
        return RankPositives(Positives.concatenate(parts), "f8" if has_float64 else "f4", None)

    def count_negatives(
        self, thresholds: ClassThresholds, view: str, dropped_bits: list[int] | None, out: np.ndarray
    ) -> None:
        if self._binned is not None and dropped_bits is not None:
            self._binned.count_negatives(thresholds, view, dropped_bits, out)
            return
        for blocks in self._blocks_in_turns():
            if view == "pooled":
                blocks = [block.pooled() for block in blocks]
            elif view == "balanced":
                support = thresholds.support()
                blocks = [block.balanced(support) for block in blocks]
            count_blocks(blocks, thresholds.values, thresholds.bounds.tolist(), out)

    def copy(self) -> CpuScoreStore:
        store = copy.copy(self)
        store._pending = list(self._pending)
        store._blocks = list(self._blocks)
        store._shared = list(self._shared)
        store._pool = MemoryPool()
        store._binned = None if self._binned is None else self._binned.copy()
        return store

    def move(self, device: torch.device) -> None:
        # The blocks are already where the end of the pass needs them.
        self._pending = [batch.to(device) for batch in self._pending]

    def _add_to_histograms(self, batch: Batch, score_type: str) -> bool:
        """Once there are histograms, most scores can go straight into them. False if these cannot."""
        binned = self._binned
        if binned is None or self._histograms_are_wrong_for(score_type):
            return False
        assert batch.scores is not None
        if batch.scores.dtype != np.float32 or not binned.counts_quickly(batch.num_rows):
            return False
        step = max(_MIN_ROWS_AT_ONCE, _SCORES_AT_ONCE // self._format.score_columns)
        for start in range(0, batch.num_rows, step):
            rows = batch.row_range(slice(start, start + step))
            binned.count(ScoreBlock.from_batch(rows, self._format.task, score_type, pool=None))
        return True

    def _make_blocks(self, score_type: str) -> None:
        """Afterwards no batch is pending, and all blocks are for this type of scores."""
        for index, block in enumerate(self._blocks):
            if block.score_type != score_type and self._format.ranking_depends_on_score_type:
                self._blocks[index] = ScoreBlock.from_batch(block.to_batch(), self._format.task, score_type, self._pool)
        num_pending = len(self._pending)
        for _ in progress(range(num_pending), num_pending, "Collecting scores"):
            batch = self._pending.pop().to(arrays.CPU)
            self._blocks.append(ScoreBlock.from_batch(batch, self._format.task, score_type, self._pool))

    def _blocks_in_turns(self) -> Iterator[list[ScoreBlock]]:
        """The stored blocks, and then those of the shared batches, a few at a time."""
        yield self._blocks
        step = max(1, -(-len(self._shared) // _TURNS))
        for start in range(0, len(self._shared), step):
            pool = MemoryPool()
            turn = self._shared[start : start + step]
            yield [ScoreBlock.from_batch(batch, self._format.task, score_type, pool) for batch, score_type in turn]

    def _binned_for(self, score_type: str) -> BinnedScores:
        self._histogram_score_types |= {score_type}
        if self._binned is None:
            self._binned = BinnedScores(self._format.task.num_ranked_classes)
        return self._binned

    def _histograms_are_wrong_for(self, score_type: str) -> bool:
        return bool(self._histogram_score_types - {score_type}) and self._format.ranking_depends_on_score_type
