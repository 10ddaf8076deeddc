"""Merges the ranks' finished states: one gather for what concatenates, then one sum for what adds up.

The collectives are the same whatever the metrics, and a rank that fails still joins them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.ranks import Ranks, raise_on_all_ranks
from lightning_evalkit.distributed.result import MergedState, SyncResult
from lightning_evalkit.distributed.unit_counts import count_units
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.units import SampleUnits
from lightning_evalkit.messages import describe_error
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.accumulator import DatasetInfo, RankStates
from lightning_evalkit.states.base import AllPredictions, State
from lightning_evalkit.states.mistakes import most_confident
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.rank_tables import RankTableBuilder
from lightning_evalkit.states.score_store import RankPositives
from lightning_evalkit.states.slices import SliceKey, groups_in, split_into_slices
from lightning_evalkit.states.state_set import StateSet
from lightning_evalkit.states.unit_totals import UnitTotals


class _SlicePayload(NamedTuple):
    positives: RankPositives | None
    # By the position of a sparse state: the indices and the values of its cells that are not 0.
    sparse_cells: dict[int, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class _Payload:
    """What a rank puts into the gather."""

    error: str | None = None
    slices: list[_SlicePayload] = field(default_factory=list)
    samples: Batch | None = None
    mistakes: list[Mistake] = field(default_factory=list)
    units: list[SampleUnits] = field(default_factory=list)
    # With `aggregate`, these travel instead of all the above.
    unit_totals: UnitTotals | None = None


def sync_states(
    ranks: Ranks,
    local: RankStates,
    plan: StatePlan,
    dataset: DatasetInfo,
    coverage: CoverageResult,
    notes: dict[str, str],
) -> SyncResult:
    """Every rank must call this, or else fail within `failures_shared`."""
    with failures_shared(ranks):
        mergers = [_SliceMerger(states, dataset) for states in local.state_sets]
        slice_payloads = [merger.payload(ranks.size) for merger in mergers]
        sent_samples = Batch.concatenate(local.samples) if plan.keeps_all_samples and local.samples else None
    payloads = _gather(ranks, _Payload(None, slice_payloads, sent_samples, local.mistakes, local.units))
    for index, merger in enumerate(mergers):
        is_whole = index == 0
        merger.receive([payload.slices[index] for payload in payloads], plan.curve_grid if is_whole else None)

    sums = _count_and_sum(ranks, mergers)
    merged = {key: merger.merged(sums) for key, merger in zip(dataset.slice_keys, mergers, strict=True)}

    samples = _in_dataset_order([payload.samples for payload in payloads], coverage.interleaved)
    if samples is not None:
        _add_all_predictions(merged, samples, plan)
    units = [part for payload in payloads for part in payload.units]
    return SyncResult(
        whole=merged[None],
        slices={key: part for key, part in merged.items() if key is not None and not part.is_empty},
        unsliced_groups=list(dataset.unsliced_groups),
        samples=samples,
        own_samples=local.samples if dataset.gathers_samples and samples is None else None,
        ranks=ranks,
        mistakes=most_confident(mistake for payload in payloads for mistake in payload.mistakes),
        multi_row=dataset.multi_row,
        flattened=coverage.flattened,
        ids_are_indices=coverage.ids is not None,
        uses_histograms=dataset.uses_histograms,
        notes=notes,
        calibrator=local.calibrator,
        unit_counts=count_units(units, groups_in(merged)) if units else None,
    )


def sync_units(ranks: Ranks, local: UnitTotals | None) -> UnitTotals:
    """What takes the place of `sync_states` with `aggregate`. `local` is None on a rank without samples."""
    payloads = _gather(ranks, _Payload(unit_totals=local))
    parts = [payload.unit_totals for payload in payloads if payload.unit_totals is not None]
    return parts[0] if len(parts) == 1 else UnitTotals.merge(parts)


@contextmanager
def failures_shared(ranks: Ranks) -> Iterator[None]:
    """Raise an error of this rank on all ranks. The others are in `sync_states`, and would wait for this one."""
    try:
        yield
    except Exception as error:
        if ranks.size > 1:
            _gather(ranks, _Payload(describe_error(error)))
        raise


def _gather(ranks: Ranks, payload: _Payload) -> list[_Payload]:
    payloads = ranks.gather(payload)
    raise_on_all_ranks([payload.error for payload in payloads])
    return payloads


class _SliceMerger:
    """Takes one `StateSet` through the sync. Its methods are called once each, in their order here."""

    def __init__(self, states: StateSet, dataset: DatasetInfo) -> None:
        self._states = states
        self._dataset = dataset
        self._totals = states.totals(dataset.score_type)
        self._builders: list[RankTableBuilder] = []
        self._negatives: list[np.ndarray] = []

    def payload(self, num_ranks: int) -> _SlicePayload:
        sparse_cells = {}
        for index, state in enumerate(self._states.sum_states):
            if state.is_sparse and num_ranks > 1:
                sparse_cells[index] = _nonzero_cells(self._totals[index])
        store = self._states.score_store
        return _SlicePayload(None if store is None else store.positives(), sparse_cells)

    def receive(self, payloads: Sequence[_SlicePayload], curve_grid: np.ndarray | None) -> None:
        for index in payloads[0].sparse_cells:
            total = np.zeros_like(self._totals[index])
            for payload in payloads:
                cells, values = payload.sparse_cells[index]
                total.reshape(-1)[cells] += values.astype(total.dtype)
            self._totals[index] = total

        input_format = self._dataset.input_format
        if curve_grid is not None:
            curve_grid = input_format.task.probabilities_to_ranking(curve_grid, self._dataset.score_type)
        positives = [payload.positives for payload in payloads if payload.positives is not None]
        for ranking in self._states.rankings:
            grid = curve_grid if ranking.view == "classes" else None
            builder = RankTableBuilder(ranking.view, positives, input_format, grid, self._dataset.num_scores)
            self._builders.append(builder)
            self._negatives.append(builder.zero_counts())

    def count_negatives(self) -> None:
        for builder, negatives in zip(self._builders, self._negatives, strict=True):
            assert self._states.score_store is not None
            builder.count_negatives(self._states.score_store, negatives)

    def arrays_to_sum(self) -> list[np.ndarray]:
        totals = zip(self._states.sum_states, self._totals, strict=True)
        return [total for state, total in totals if not state.is_sparse] + self._negatives

    def merged(self, sums: Iterator[np.ndarray]) -> MergedState:
        """Takes from `sums` one array for each of `arrays_to_sum`."""
        input_format = self._dataset.input_format
        states: dict[State, Any] = {}
        for state, total in zip(self._states.sum_states, self._totals, strict=True):
            states[state] = state.read(total if state.is_sparse else next(sums), input_format)
        for ranking, builder in zip(self._states.rankings, self._builders, strict=True):
            states[ranking] = builder.build(next(sums))
        return MergedState(input_format, self._dataset.score_type, states)


def _nonzero_cells(total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices and values, in the narrowest types that hold them."""
    cells = np.flatnonzero(total != 0)
    values = total.reshape(-1)[cells]
    if values.dtype.kind == "i":
        values = values.astype(np.min_scalar_type(values.max(initial=0)))
    return cells.astype(np.min_scalar_type(total.size)), values


def _count_and_sum(ranks: Ranks, mergers: Sequence[_SliceMerger]) -> Iterator[np.ndarray]:
    """The sums over ranks of all mergers' `arrays_to_sum`."""
    # A failure is summed too, so that all ranks learn of it before any raises.
    failed = np.zeros(1, np.int32)
    try:
        for merger in mergers:
            merger.count_negatives()
    except Exception:
        if ranks.size == 1:
            raise
        failed += 1
    parts = [part for merger in mergers for part in merger.arrays_to_sum()]
    num_failed, *sums = _sum_over_ranks(ranks, [failed, *parts])
    if num_failed[0]:
        raise ValueError(
            f"Ranking the scores failed on {num_failed[0]} of the ranks. If memory ran out, lower max_score_bytes."
        )
    return iter(sums)


def _sum_over_ranks(ranks: Ranks, parts: list[np.ndarray]) -> list[np.ndarray]:
    """One collective for each type, however many parts there are."""
    if ranks.size == 1:
        return parts
    sums = list(parts)
    for dtype in (np.int32, np.int64, np.float64):
        indices = [index for index, part in enumerate(parts) if part.dtype == dtype]
        never_empty = np.zeros(1, dtype)
        total = ranks.sum(np.concatenate([*(parts[index].ravel() for index in indices), never_empty]))
        start = 0
        for index in indices:
            stop = start + parts[index].size
            sums[index] = total[start:stop].reshape(parts[index].shape)
            start = stop
    return sums


def _in_dataset_order(by_rank: list[Batch | None], interleaved: bool) -> Batch | None:
    parts = [part for part in by_rank if part is not None]
    if not parts:
        return None
    samples = Batch.concatenate(parts)
    if not interleaved or len(parts) == 1:
        return samples
    position_on_rank = np.concatenate([np.arange(part.num_samples) for part in parts])
    return samples.take(np.argsort(position_on_rank, kind="stable"))


def _add_all_predictions(merged: dict[SliceKey, MergedState], samples: Batch, plan: StatePlan) -> None:
    states = [state for state in plan.states if isinstance(state, AllPredictions)]
    if not states:
        return
    for key, part in split_into_slices(samples, groups_in(merged)):
        for state in states:
            merged[key].states[state] = part, merged[key].score_type
