"""The `ScoreStore` that keeps its scores as NumPy blocks."""

from __future__ import annotations

import copy

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.progress import progress
from lightning_evalkit.states.cpu_store.blocks import ScoreBlock
from lightning_evalkit.states.cpu_store.counting import count_blocks, count_sorted
from lightning_evalkit.states.cpu_store.histograms import Histogram, add_to_histograms
from lightning_evalkit.states.cpu_store.memory_pool import MemoryPool
from lightning_evalkit.states.positives import ClassThresholds, Positives
from lightning_evalkit.states.score_store import RankPositives, ScoreStore
from lightning_evalkit.states.sorted_scores import bin_edges, spans


class CpuScoreStore(ScoreStore):
    def __init__(self, input_format: InputFormat) -> None:
        self.nbytes = 0
        self._format = input_format
        # Batches that stay as they came, on their device, until the pass ends.
        self._pending: list[Batch] = []
        self._blocks: list[ScoreBlock] = []
        self._pool = MemoryPool()
        self._histograms: list[Histogram] | None = None
        # What the scores were taken for, each time that they went into the histograms.
        self._histogram_score_types: frozenset[str] = frozenset()

    def add(self, batch: Batch, score_types: tuple[str, ...]) -> None:
        # A block keeps one of the two columns, so it could not be remade if the scores proved to be logits.
        needs_both_columns = len(score_types) > 1 and self._format.is_two_column_binary
        if arrays.is_numpy(batch.target) and not needs_both_columns:
            self._blocks.append(ScoreBlock.from_batch(batch, self._format.task, score_types[0], self._pool))
            self.nbytes += self._blocks[-1].nbytes
        else:
            rows = Batch(batch.target, batch.scores, batch.predicted, batch.valid, batch.weights)
            self._pending.append(rows.copy())
            self.nbytes += rows.nbytes

    @property
    def has_histograms(self) -> bool:
        return self._histograms is not None

    def to_histogram(self, score_type: str) -> None:
        # If the histograms are wrong, `finalize` raises at the end of the pass, where all ranks raise together.
        if not self._histograms_are_wrong_for(score_type):
            self.finalize(score_type)
            histograms = self._histograms or [Histogram()] * self._format.task.num_ranked_classes
            self._histograms = add_to_histograms(histograms, self._blocks)
        self._histogram_score_types |= {score_type}
        self._pending = []
        self._blocks = []
        self._pool = MemoryPool()
        self.nbytes = 0

    def finalize(self, score_type: str) -> None:
        if self._histograms_are_wrong_for(score_type):
            raise ValueError(
                "The scores looked like probabilities when they passed max_score_bytes and went into histograms, "
                "but later ones are logits. Set scores='logits'."
            )
        for index, block in enumerate(self._blocks):
            if block.score_type != score_type and self._format.ranking_depends_on_score_type:
                self._blocks[index] = ScoreBlock.from_batch(block.to_batch(), self._format.task, score_type, self._pool)
        num_pending = len(self._pending)
        for _ in progress(range(num_pending), num_pending, "Collecting scores"):
            batch = self._pending.pop().to(arrays.CPU)
            self._blocks.append(ScoreBlock.from_batch(batch, self._format.task, score_type, self._pool))

    def positives(self) -> RankPositives:
        if self._histograms is None:
            has_float64 = any(block.negatives.itemsize > 4 for block in self._blocks)
            positives = Positives.concatenate([block.positives for block in self._blocks])
            return RankPositives(positives, "f8" if has_float64 else "f4", None)
        class_dtype = np.min_scalar_type(len(self._histograms))
        parts = []
        for index, histogram in enumerate(self._histograms):
            used = histogram.weights[1] > 0
            classes = np.full(used.sum(), index, class_dtype)
            parts.append(Positives(histogram.edges[used], classes, histogram.weights[1, used]))
        dropped_bits = np.array([histogram.dropped_bits for histogram in self._histograms], np.uint8)
        return RankPositives(Positives.concatenate(parts), "f8", dropped_bits)

    def count_negatives(
        self, thresholds: ClassThresholds, view: str, dropped_bits: list[int] | None, out: np.ndarray
    ) -> None:
        if self._histograms is not None and dropped_bits is not None:
            class_spans = spans(thresholds.bounds)
            for index, histogram in enumerate(self._histograms):
                span = class_spans[0 if view == "pooled" else index]
                edges = bin_edges(histogram.edges, dropped_bits[index])
                count_sorted(edges, histogram.weights[0], thresholds.values[span], out[:, span])
            return
        blocks = self._blocks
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
        store._pool = MemoryPool()
        return store

    def move(self, device: torch.device) -> None:
        # The blocks are already where the end of the pass needs them.
        self._pending = [batch.to(device) for batch in self._pending]

    def _histograms_are_wrong_for(self, score_type: str) -> bool:
        return bool(self._histogram_score_types - {score_type}) and self._format.ranking_depends_on_score_type
