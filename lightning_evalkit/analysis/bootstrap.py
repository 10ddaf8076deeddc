"""Bootstrap replicates of any metric. They are the leading axis of its states, so its formula serves as it is."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_evalkit.analysis.clusters import Blocks
from lightning_evalkit.analysis.curves import spread_along_curve
from lightning_evalkit.counts import Counts
from lightning_evalkit.distributed.result import MergedState
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.tasks import Binary
from lightning_evalkit.metrics.auroc import AUROC
from lightning_evalkit.metrics.base import Metric
from lightning_evalkit.metrics.ranking_metric import RankingMetric
from lightning_evalkit.metrics.value import MetricValue
from lightning_evalkit.progress import progress
from lightning_evalkit.states.base import AllPredictions, Ranking, State, SumState
from lightning_evalkit.states.counts import ConfusionCounts
from lightning_evalkit.states.rank_tables import RankTable

REPLICATES = 1000
_VALUES_AT_ONCE = 2**22
_MAX_VALUES_OF_ALL_BLOCKS = 2**25
_CLASSES_AT_ONCE = 1024
_MIN_BLOCKS = 100
_MAX_BLOCKS = 1000
# The thresholds of each class that a replicate keeps. The whole ROC area is smooth enough for a coarse curve.
_CURVE_POINTS = 2048
_AUROC_CURVE_POINTS = 128
_TITLE = "Bootstrap"


class Replicates(NamedTuple):
    """A metric in each replicate, which is the first axis."""

    # None with `average=None`.
    value: np.ndarray | None
    # None if the metric has no values for classes, or there are too many classes.
    per_class: np.ndarray | None = None

    @classmethod
    def join(cls, chunks: Iterable[MetricValue]) -> Replicates:
        values, per_class = [], []
        for chunk in chunks:
            if chunk.value is not None:
                values.append(chunk.value)
            if chunk.per_class is not None and chunk.per_class.shape[-1] <= _CLASSES_AT_ONCE:
                per_class.append(chunk.per_class)
        return cls(np.concatenate(values) if values else None, np.concatenate(per_class) if per_class else None)


def resample_counts(metrics: Mapping[str, Metric], merged: MergedState, seed: int) -> dict[str, Replicates]:
    """Drawing the cells of the confusion matrix is the same as drawing samples, and needs none of them."""
    input_format = merged.input_format
    if not isinstance(input_format.task, Binary):
        return _resample_matrix(metrics, merged.states[ConfusionCounts()], input_format, seed) if metrics else {}
    # Each threshold has its own matrix.
    by_state: dict[State, dict[str, Metric]] = {}
    for name, metric in metrics.items():
        by_state.setdefault(metric.required_states(input_format)[0], {})[name] = metric
    replicates: dict[str, Replicates] = {}
    for state, sharing in by_state.items():
        replicates |= _resample_matrix(sharing, merged.states[state].matrices()[-1], input_format, seed)
    return replicates


def _resample_matrix(
    metrics: Mapping[str, Metric], matrix: np.ndarray, input_format: InputFormat, seed: int
) -> dict[str, Replicates]:
    num_classes = len(matrix)
    num_rows = int(matrix.sum())
    cells = np.flatnonzero(matrix != 0)
    true, predicted = np.divmod(cells, num_classes)
    cell_shares = matrix.ravel()[cells] / num_rows
    need_matrix = {name for name, m in metrics.items() if ConfusionCounts() in m.required_states(input_format)}

    rng = np.random.default_rng(seed)
    chunks: dict[str, list[MetricValue]] = {name: [] for name in metrics}
    for chunk in replicate_chunks(num_classes**2 if need_matrix else max(len(cells), num_classes)):
        draws = rng.multinomial(num_rows, cell_shares, chunk.stop - chunk.start)
        counts = Counts.from_totals(
            tp=_sum_by_index(true, draws * (true == predicted), num_classes),
            predicted=_sum_by_index(predicted, draws, num_classes),
            support=_sum_by_index(true, draws, num_classes),
            total=np.array(float(num_rows)),
        )
        matrices = None
        if need_matrix:
            matrices = _sum_by_index(cells, draws, num_classes**2).reshape(-1, num_classes, num_classes)
        for name, metric in metrics.items():
            state = matrices if name in need_matrix else counts
            result = metric.from_states(input_format, state)
            chunks[name].append(result if num_classes <= _CLASSES_AT_ONCE else MetricValue(result.value))
    return {name: Replicates.join(results) for name, results in chunks.items()}


def _sum_by_index(index: np.ndarray, draws: np.ndarray, size: int) -> np.ndarray:
    """`bincount(index, row, size)` for each row of `draws`."""
    flat_index = (np.arange(len(draws))[:, None] * size + index).ravel()
    return np.bincount(flat_index, draws.ravel(), len(draws) * size).reshape(-1, size)


def replicate_chunks(values_per_replicate: int) -> Iterator[slice]:
    step = max(1, _VALUES_AT_ONCE // values_per_replicate)
    chunks = [slice(start, min(start + step, REPLICATES)) for start in range(0, REPLICATES, step)]
    return progress(chunks, len(chunks), _TITLE)


def affordable_blocks(metric: Metric, input_format: InputFormat) -> int | None:
    """How many blocks of samples fit in memory and time. None if too few do."""
    states = metric.required_states(input_format)
    if AllPredictions() in states:
        return _MAX_BLOCKS
    table_size = 100 * input_format.task.num_ranked_classes
    sizes = [prod(state.shape(input_format)) if isinstance(state, SumState) else table_size for state in states]
    num_blocks = min(_MAX_BLOCKS, _MAX_VALUES_OF_ALL_BLOCKS // max(sizes))
    if any(isinstance(state, Ranking) for state in states):
        return max(num_blocks, _MIN_BLOCKS)  # Its tables are made one at a time.
    return num_blocks if num_blocks >= _MIN_BLOCKS else None


class SampleBootstrap:
    """Draws whole samples with all their rows, or whole units with all their samples.

    Past `num_blocks` of them, it splits them at random into that many blocks and draws those. The replicates vary
    as much as before, and each is a weighted sum of the blocks' states instead of a pass over the data.
    Two bootstraps with the same seed and number of samples make the same draws, which pairs them.
    """

    def __init__(
        self, samples: Batch, merged: MergedState, order: np.ndarray | None, num_blocks: int, seed: int
    ) -> None:
        """`order` is as for `Blocks.of_samples`. Samples that have units need none."""
        self._samples = samples
        self._merged = merged
        self._format = merged.input_format

        rng = np.random.default_rng(seed)
        if samples.units is not None:
            self._blocks = Blocks.of_units(samples.units, num_blocks, rng)
        else:
            assert order is not None
            self._blocks = Blocks.of_samples(order, num_blocks, rng)
        self._num_blocks = num_blocks = len(self._blocks.sizes)
        picks = rng.integers(num_blocks, size=(REPLICATES, num_blocks))
        picks += np.arange(REPLICATES)[:, None] * num_blocks
        # `[replicates, blocks]`: how often each block is drawn.
        self._draws = torch.from_numpy(np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)).double()
        self._block_totals: dict[SumState, np.ndarray] = {}

    def replicates(self, metric: Metric) -> Replicates:
        states = metric.required_states(self._format)
        if AllPredictions() in states:
            return Replicates(self._from_predictions(metric))
        rankings = [state for state in states if isinstance(state, Ranking)]
        if rankings:
            is_whole_area = isinstance(metric, AUROC) and metric.max_fpr is None
            num_points = _AUROC_CURVE_POINTS if is_whole_area else _CURVE_POINTS
            tables = [self._tables(ranking, num_points) for ranking in rankings]
            averages_classes = isinstance(metric, RankingMetric) and rankings[0] == Ranking()
            if averages_classes and self._format.task.num_classes > _CLASSES_AT_ONCE:
                return Replicates(self._from_tiles_of_classes(metric, *tables))
            return Replicates.join([metric.from_states(self._format, *tables)])
        drawn = self.drawn_states([state for state in states if isinstance(state, SumState)])
        return Replicates.join(metric.from_states(self._format, *chunk) for chunk in drawn)

    def drawn_states(self, states: list[SumState]) -> Iterator[list[Any]]:
        """What a formula gets of each state, for a few replicates at a time."""
        totals = {state: self._totals_by_block(state) for state in states}
        for chunk in replicate_chunks(sum(total[0].size for total in totals.values())):
            yield [state.read(self._sum_of_draws(total, chunk), self._format) for state, total in totals.items()]

    def _from_tiles_of_classes(
        self, metric: Metric, tables: Iterator[RankTable], pooled: Iterator[RankTable] | None = None
    ) -> np.ndarray:
        """A ranking metric's average, without the values of all replicates and classes in memory at once."""
        covered = metric.covered_classes(self._format)
        task = self._format.task
        metric = metric.with_options(labels=None, average=metric.average_for(task))
        if pooled is not None:
            # A micro average needs no class's own value.
            return np.asarray(metric.from_states(self._with_classes(1), islice(tables, 1), pooled).value)
        is_weighted = metric.average_for(task) == "weighted"
        positives: list[np.ndarray] = []

        def tile(size: int) -> Iterator[RankTable]:
            positives.clear()
            for table in islice(tables, size):
                positives.append(table.positives)
                yield table

        sums = np.zeros(REPLICATES)
        total_weights = np.zeros(REPLICATES)
        for start in range(0, task.num_classes, _CLASSES_AT_ONCE):
            size = min(_CLASSES_AT_ONCE, task.num_classes - start)
            values = np.asarray(metric.from_states(self._with_classes(size), tile(size)).per_class)
            weights = (~np.isnan(values) & covered[start : start + size]) * (
                np.transpose(positives) if is_weighted else 1
            )
            sums += np.nansum(values * weights, 1)
            total_weights += weights.sum(1)
        return sums / total_weights

    def _with_classes(self, num_classes: int) -> InputFormat:
        task = replace(self._format.task, num_classes=num_classes)
        return replace(self._format, task=task, ignore_index=None, declared_class_names=None)

    def _from_predictions(self, metric: Metric) -> np.ndarray:
        """The slow way, for a function of all samples: draw them, and call it."""
        values = np.empty(REPLICATES)
        with warnings.catch_warnings():
            # The function has warned about the real data already.
            warnings.simplefilter("ignore")
            for index in progress(range(REPLICATES), REPLICATES, _TITLE):
                times_drawn = np.repeat(self._draws[index].long().numpy(), self._blocks.sizes)
                drawn = self._samples.take(np.repeat(self._blocks.samples, times_drawn))
                values[index] = metric.from_states(self._format, (drawn, self._merged.score_type)).value
        return values

    def _sum_of_draws(self, by_block: np.ndarray, replicates: slice = slice(None)) -> np.ndarray:
        """From `[blocks, ...]` to `[replicates, ...]`. In torch, which keeps to the threads that this rank may use."""
        draws = self._draws[replicates]
        flat = torch.from_numpy(np.ascontiguousarray(by_block).reshape(len(by_block), -1))
        return (draws @ flat).numpy().reshape(len(draws), *by_block.shape[1:])

    @cached_property
    def _in_blocks(self) -> Batch:
        return replace(self._samples, ids=None, units=None, groups={}).take(self._blocks.samples)

    def _totals_by_block(self, state: SumState) -> np.ndarray:
        if state not in self._block_totals:
            totals = np.zeros((self._num_blocks, *state.shape(self._format)))
            blocks = self._in_blocks.split(self._blocks.bounds)
            for total, block in zip(totals, progress(blocks, len(totals), _TITLE), strict=True):
                state.update(total, block, self._format, self._merged.score_type)
            self._block_totals[state] = totals
        return self._block_totals[state]

    def _tables(self, ranking: Ranking, num_points: int) -> Iterator[RankTable]:
        """For each class in turn, a table whose leading axis is the replicates."""
        samples = self._samples
        task = self._format.task
        scores = task.ranking_scores(samples, self._merged.score_type)
        is_softmax = not task.uses_threshold and self._merged.score_type == "logits"
        is_positive = np.zeros(scores.shape, bool)
        is_positive[task.positive_cells(samples.target)] = True
        valid = np.broadcast_to(samples.valid_mask().reshape(samples.num_rows, -1), scores.shape)
        row_weights = np.ones(samples.num_rows) if samples.weights is None else samples.weights.astype(float)

        block_of_sample = np.empty(samples.num_samples, np.int64)
        block_of_sample[self._blocks.samples] = np.repeat(np.arange(self._num_blocks), self._blocks.sizes)
        block_of_row = block_of_sample[samples.sample_of_row(), None]

        tables = self._merged.states[ranking]
        weight_as_negative = np.ones(samples.num_rows)
        if ranking.view == "balanced":
            support = np.array([table.positives for table in tables])
            weight_as_negative = np.where(support > 0, 1 / support, 0)[samples.target]

        for index, table in enumerate(progress(tables, len(tables), _TITLE)):
            columns = slice(None) if ranking.view == "pooled" else slice(index, index + 1)
            positive = np.ascontiguousarray(is_positive[:, columns])
            weights = row_weights[:, None] * valid[:, columns] * np.where(positive, 1, weight_as_negative[:, None])
            edges = _coarse_thresholds(table, num_points)
            class_scores = np.ascontiguousarray(scores[:, columns])
            if is_softmax:
                class_scores = class_scores.astype(edges.dtype)
                class_scores[positive] = _as_in_table(class_scores[positive], table)
            yield self._table(edges, class_scores, positive, block_of_row, weights)

    def _table(
        self, edges: np.ndarray, scores: np.ndarray, positive: np.ndarray, block: np.ndarray, weights: np.ndarray
    ) -> RankTable:
        """The scores go into bins: one for those at each edge, and one for those between two edges."""
        num_bins = 2 * len(edges)
        next_edge = edges.searchsorted(scores)
        bins = 2 * next_edge + (edges[next_edge] == scores)
        flat_index = (block * 2 + positive) * num_bins + bins
        histogram = np.bincount(flat_index.ravel(), weights.ravel(), self._num_blocks * 2 * num_bins)
        # Each is `[blocks, bins]`.
        negatives, positives = histogram.reshape(-1, 2, num_bins).transpose(1, 0, 2)

        used = np.flatnonzero(positives.any(0))[::-1]
        negatives_from_top = np.cumsum(negatives[:, ::-1], 1)[:, ::-1]
        positives_at = self._sum_of_draws(positives[:, used])
        fp = self._sum_of_draws(negatives_from_top[:, used])
        fp_above = fp.copy()
        tied = np.flatnonzero(negatives[:, used].any(0))
        fp_above[:, tied] -= self._sum_of_draws(negatives[:, used[tied]])
        all_negatives = self._sum_of_draws(negatives_from_top[:, 0])
        return RankTable(edges[used // 2], positives_at, fp, fp_above, positives_at.sum(1), all_negatives)


def _as_in_table(scores: np.ndarray, table: RankTable) -> np.ndarray:
    """The scores of positives, as the table has them."""
    ascending = table.thresholds[::-1]
    above = ascending.searchsorted(scores).clip(max=len(ascending) - 1)
    return ascending[nearest(ascending, (above - 1).clip(0), above, scores)]


def nearest(thresholds: np.ndarray, below: np.ndarray, above: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each positive's score, that of the two positions whose threshold is closer.

    The thresholds may come from the softmax of a device, whose last bits differ from those of the CPU's.
    """
    return np.where(abs(scores - thresholds[below]) < abs(thresholds[above] - scores), below, above)


def _coarse_thresholds(table: RankTable, num_points: int) -> np.ndarray:
    """Ascending, and ending in NaN, which sorts above every score."""
    kept = np.flatnonzero(table.positives_at)
    if len(kept) > num_points:
        kept = spread_along_curve(table.tp, table.fp, num_points)
    return np.append(table.thresholds[kept][::-1], [np.nan]).astype(table.thresholds.dtype)


def order_by_content(samples: Batch) -> np.ndarray:
    """An order of the samples that does not depend on batches or ranks, so that neither do the draws."""
    rng = np.random.default_rng(0)
    hashes = np.zeros(samples.num_rows, np.uint64)
    for part in (samples.target, samples.predicted, samples.scores, samples.valid, samples.weights):
        if part is None:
            continue
        odd_factors = rng.integers(2**63, size=part[0].size, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        bits = np.ascontiguousarray(part).reshape(len(part), -1).view(f"u{part.itemsize}")
        hashes += np.einsum("ij,j->i", bits, odd_factors, dtype=np.uint64)
    if samples.sample_rows is not None:
        hashes ^= hashes >> np.uint64(29)
        hashes = np.add.reduceat(hashes * hashes, samples.first_rows())
    return np.argsort(hashes)
