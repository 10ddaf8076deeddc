"""Bootstrap replicates of any metric. They are the leading axis of its states, so its formula serves as it is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
import torch

from lightning_evalkit.analysis.curves import spread_rows
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.formulas.counts import Counts
from lightning_evalkit.formulas.ranking import RankTable
from lightning_evalkit.merging import Merged
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.progress import progress
from lightning_evalkit.states.keys import rank_keys
from lightning_evalkit.states.scores import Ranking
from lightning_evalkit.states.tallies import ConfusionCounts, Tally

REPLICATES = 1000
_CELLS_AT_ONCE = 2**22
_MOST_BLOCK_CELLS = 2**25
_FEWEST_BLOCKS = 100
_TITLE = "Bootstrap"


def _chunks(cells: int) -> Iterator[slice]:
    step = max(1, _CELLS_AT_ONCE // cells)
    starts = range(0, REPLICATES, step)
    return progress((slice(start, min(start + step, REPLICATES)) for start in starts), len(starts), _TITLE)


def resample_counts(metrics: Mapping[str, Metric], merged: Merged, seed: int) -> dict[str, np.ndarray]:
    """Drawing the cells of the confusion matrix is the same as drawing samples, and needs none of them."""
    layout, classes = merged.layout, merged.layout.num_classes
    sources: dict[Any, list[str]] = {}
    for name, metric in metrics.items():
        sources.setdefault(metric._needs(layout)[0] if layout.task == "binary" else ConfusionCounts(), []).append(name)
    replicates = {name: np.empty(REPLICATES) for name in metrics}
    for source, names in sources.items():
        matrix = merged.states[source].matrices()[-1] if layout.task == "binary" else merged.states[source]
        cells = np.flatnonzero(matrix != 0)
        true, predicted = np.divmod(cells, classes)
        rows, rng = int(matrix.sum()), np.random.default_rng(seed)
        dense = any(ConfusionCounts() in metrics[name]._needs(layout) for name in names)
        for chunk in _chunks(classes**2 if dense else max(len(cells), classes)):
            draws = rng.multinomial(rows, matrix.ravel()[cells] / rows, chunk.stop - chunk.start)
            margins = (
                _sums(true, draws * (true == predicted), classes),
                _sums(predicted, draws, classes),
                _sums(true, draws, classes),
            )
            counts = Counts.from_margins(*margins, np.array(float(rows)))
            matrices = _sums(cells, draws, classes**2).reshape(-1, classes, classes) if dense else None
            for name in names:
                state = matrices if ConfusionCounts() in metrics[name]._needs(layout) else counts
                replicates[name][chunk] = metrics[name]._evaluate(layout, state).value
    return replicates


def _sums(index: np.ndarray, draws: np.ndarray, size: int) -> np.ndarray:
    flat = (np.arange(len(draws))[:, None] * size + index).ravel()
    return np.bincount(flat, draws.ravel(), len(draws) * size).reshape(-1, size)


def block_count(metric: Metric, layout: Layout) -> int:
    """How many blocks of samples fit in memory and time; 0 if too few."""
    sizes = [
        prod(spec.shape(layout)) if isinstance(spec, Tally) else 100 * layout.width for spec in metric._needs(layout)
    ]
    blocks = min(1000, _MOST_BLOCK_CELLS // max(sizes))
    if any(isinstance(spec, Ranking) for spec in metric._needs(layout)):
        return max(blocks, _FEWEST_BLOCKS)  # its tables are made one at a time
    return blocks if blocks >= _FEWEST_BLOCKS else 0


class SampleBootstrap:
    """Draws whole samples, with all their rows.

    Past `blocks` samples it deals them at random into that many blocks and draws those. The replicates vary
    as much as before, and each is a weighted sum of the blocks' states instead of a pass over the data.
    Two bootstraps with the same seed and number of samples make the same draws, which pairs them.
    """

    def __init__(self, rows: Batch, merged: Merged, order: np.ndarray, blocks: int, seed: int) -> None:
        self._rows, self._merged, self._layout = rows, merged, merged.layout
        rng, blocks = np.random.default_rng(seed), min(blocks, len(order))
        self._members = np.array_split(order[rng.permutation(len(order))], blocks)
        picks = rng.integers(blocks, size=(REPLICATES, blocks)) + np.arange(REPLICATES)[:, None] * blocks
        self._draws = torch.from_numpy(np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)).double()
        self._totals: dict[Tally, np.ndarray] = {}

    def replicates(self, metric: Metric) -> np.ndarray:
        specs = metric._needs(self._layout)
        if all(isinstance(spec, Ranking) for spec in specs):
            tables = (self._tables(spec, metric._curve_points) for spec in specs if isinstance(spec, Ranking))
            return np.asarray(metric._evaluate(self._layout, *tables).value)
        totals = {spec: self._block_totals(spec) for spec in specs if isinstance(spec, Tally)}
        values = np.empty(REPLICATES)
        for chunk in _chunks(sum(total[0].size for total in totals.values())):
            states = (spec.read(self._drawn(total, chunk), self._layout) for spec, total in totals.items())
            values[chunk] = metric._evaluate(self._layout, *states).value
        return values

    def _drawn(self, by_block: np.ndarray, replicates: slice = slice(None)) -> np.ndarray:
        """From `[blocks, ...]` to `[replicates, ...]`. In torch, which keeps to the threads that this rank may use."""
        flat = torch.from_numpy(np.ascontiguousarray(by_block).reshape(len(by_block), -1))
        return (self._draws[replicates] @ flat).numpy().reshape(len(self._draws[replicates]), *by_block.shape[1:])

    def _block_totals(self, tally: Tally) -> np.ndarray:
        if tally not in self._totals:
            totals = self._totals[tally] = np.zeros((len(self._members), *tally.shape(self._layout)))
            bounds = np.cumsum([0, *map(len, self._members)]).tolist()
            blocks = self._rows.take(np.concatenate(self._members)).split(bounds)
            for total, block in zip(totals, progress(blocks, len(totals), _TITLE), strict=True):
                tally.add(total, block, self._layout, self._merged.kind)
        return self._totals[tally]

    def _tables(self, ranking: Ranking, points: int) -> Iterator[RankTable]:
        rows, layout = self._rows, self._layout
        block = np.empty(rows.num_samples, np.int64)
        block[np.concatenate(self._members)] = np.repeat(np.arange(len(self._members)), list(map(len, self._members)))
        keys = rank_keys(rows, layout, self._merged.kind)
        positive, valid = rows.target, np.True_ if rows.valid is None else rows.valid
        if layout.task == "multiclass":
            positive, valid = rows.target[:, None] == np.arange(layout.width), np.reshape(valid, (-1, 1))
        weights = np.ones(len(keys)) if rows.weights is None else rows.weights.astype(float)
        balance = np.ones(len(keys))
        tables = self._merged.states[ranking]
        if ranking.view == "balanced":
            support = np.array([table.positives for table in tables])
            balance = np.where(support > 0, 1 / support, 0)[rows.target]
        valid, block = np.broadcast_to(valid, keys.shape), block[rows.sample_of_row(), None]
        for index, table in enumerate(progress(tables, len(tables), _TITLE)):
            part = slice(None) if ranking.view == "pooled" else slice(index, index + 1)
            hit = np.ascontiguousarray(positive[:, part])
            amounts = weights[:, None] * valid[:, part] * np.where(hit, 1, balance[:, None])
            yield self._table(table, points, np.ascontiguousarray(keys[:, part]), block * 2 + hit, amounts)

    def _table(
        self, table: RankTable, points: int, keys: np.ndarray, side: np.ndarray, amounts: np.ndarray
    ) -> RankTable:
        """A cell for the keys at each kept threshold, and one for those between two. `side` is 2 * block + hit."""
        kept = np.flatnonzero(table.hits)
        if len(kept) > points:
            kept = spread_rows(table.tp, table.fp, points)
        edges = np.append(table.thresholds[kept][::-1], np.nan).astype(table.thresholds.dtype)
        place = edges.searchsorted(keys)
        cell, cells = 2 * place + (edges[place] == keys), 2 * len(edges)
        by_block = np.bincount((side * cells + cell).ravel(), amounts.ravel(), len(self._members) * 2 * cells)
        negatives, positives = by_block.reshape(-1, 2, cells).transpose(1, 0, 2)
        used = np.flatnonzero(positives.any(0))[::-1]
        from_top = np.cumsum(negatives[:, ::-1], 1)[:, ::-1]
        fp, hits = self._drawn(from_top[:, used]), self._drawn(positives[:, used])
        fp_above, tied = fp.copy(), np.flatnonzero(negatives[:, used].any(0))
        fp_above[:, tied] -= self._drawn(negatives[:, used[tied]])
        return RankTable(edges[used // 2], hits, fp, fp_above, hits.sum(1), self._drawn(from_top[:, 0]))


def content_order(rows: Batch) -> np.ndarray:
    """An order of the samples that does not depend on batches or ranks, so that neither do the draws."""
    rng, mixed = np.random.default_rng(0), np.zeros(len(rows.target), np.uint64)
    for part in (rows.target, rows.predicted, rows.scores, rows.valid, rows.weights):
        if part is not None:
            factors = rng.integers(2**63, size=part[0].size, dtype=np.uint64)
            bits = np.ascontiguousarray(part).reshape(len(part), -1).view(f"u{part.itemsize}")
            mixed += np.einsum("ij,j->i", bits, factors * np.uint64(2) + np.uint64(1), dtype=np.uint64)
    if rows.sample_rows is not None:
        mixed ^= mixed >> np.uint64(29)
        mixed = np.add.reduceat(mixed * mixed, np.cumsum(rows.sample_rows) - rows.sample_rows)
    return np.argsort(mixed)
