"""All that one rank has accumulated in a pass, and the steps that keep it within the memory limit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import InvalidValueCounts
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.mistakes import find_mistakes, most_confident
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.score_store import ScoreStore
from lightning_evalkit.states.slices import MAX_SLICES, SliceKey, distinct_values, groups_in, split_into_slices
from lightning_evalkit.states.state_set import StateSet

# Wider scores are not held just to say how confident the mistakes were.
_MAX_COLUMNS_FOR_MISTAKES = 1024


@dataclass(frozen=True, eq=False)
class DatasetInfo:
    """What a rank must know about all ranks' data before it can finish its own states."""

    input_format: InputFormat
    score_type: str
    # The whole dataset, then every slice that any rank has.
    slice_keys: list[SliceKey]
    # The groups that get no slices because they have too many values, each with a message.
    oversized_groups: dict[str, str]
    num_scores: int
    # Whether any sample has several rows.
    multi_row: bool
    # Whether any rank's scores went into histograms. Then those of all ranks must.
    uses_histograms: bool
    # Whether every rank still holds all its batches, and whether the ranks exchange them.
    all_batches_held: bool
    gathers_samples: bool


@dataclass(frozen=True, eq=False)
class RankStates:
    """One rank's finished states, ready for the sync."""

    # One for each of `DatasetInfo.slice_keys`.
    state_sets: list[StateSet]
    # Its samples, if `DatasetInfo.gathers_samples`.
    samples: list[Batch]
    mistakes: list[Mistake]


class SampleIds(NamedTuple):
    """On any device."""

    ids: Array
    # False for a sample that is wholly masked or ignored.
    has_valid_target: Array

    @classmethod
    def of(cls, batch: Batch) -> SampleIds:
        return cls(batch.ids, batch.on_device_or_host(Batch.has_valid_target))


class Accumulator:
    """A batch goes into the states at once, or is held until the end of the pass.

    It is held where a repeated id may yet have to be dropped, where it has groups, or where the samples themselves
    are needed.
    """

    def __init__(self, input_format: InputFormat, plan: StatePlan, max_score_bytes: int) -> None:
        self.input_format = input_format
        self.plan = plan
        self.held: list[Batch] = []
        self.held_bytes = 0
        # The ids of batches that had to go into the states for lack of memory.
        self.counted_ids: list[SampleIds] = []
        self._has_repeated_ids = False
        self.num_rows = 0
        self.multi_row = False
        self._max_score_bytes = max_score_bytes
        self._state_sets: dict[SliceKey, StateSet] = {}
        # Of the batches in the states. A group's set stops growing once it is too large for slices.
        self._counted_group_values: dict[str, set[str]] = {name: set() for name in input_format.groups}

    @property
    def holds_all_batches(self) -> bool:
        return not self._state_sets

    @property
    def uses_histograms(self) -> bool:
        return any(store.has_histograms for store in self._score_stores())

    @property
    def stored_bytes(self) -> int:
        """What counts towards `max_score_bytes`, and what `free_memory` can free."""
        in_stores = sum(store.nbytes for store in self._score_stores())
        return in_stores if self.plan.keeps_all_samples else in_stores + self.held_bytes

    def add(self, batch: Batch, invalid: InvalidValueCounts, hold: bool = False) -> None:
        """`invalid` tells whether the scores so far are logits. `hold`: repeats may yet have to be dropped."""
        self.num_rows += batch.num_rows
        self.multi_row |= batch.sample_rows is not None
        samples_are_needed = self.holds_all_batches and self.plan.needs_samples(self.multi_row)
        may_have_repeats = self.input_format.has_ids or (hold and self.holds_all_batches)
        if may_have_repeats or self.input_format.groups or samples_are_needed:
            self._hold(batch)
        else:
            self._count(batch, invalid, is_copy=False)

    def has_repeated_ids(self) -> bool:
        """Whether an id has come twice on this rank. Until one has, this waits for the device."""
        if not self._has_repeated_ids:
            parts = [*(counted.ids for counted in self.counted_ids), *(batch.ids for batch in self.held)]
            ids = arrays.concatenate_ids([arrays.to_numpy(part) for part in parts])
            self._has_repeated_ids = len(np.unique(ids)) < len(ids)
        return self._has_repeated_ids

    def free_memory(self, invalid: InvalidValueCounts) -> None:
        """Take the next step that lowers `stored_bytes`: count the held batches, or turn scores into histograms."""
        has_scores = any(store.nbytes for store in self._score_stores())
        if not self.held or self.plan.keeps_all_samples or (has_scores and self.uses_histograms):
            self._to_histograms(invalid)
            return
        most_bytes = max(self.stored_bytes, self._max_score_bytes)
        self.counted_ids += [SampleIds.of(held) for held in self.held if held.ids is not None]
        while self.held:
            self.held_bytes -= self.held[-1].nbytes
            self._count(self.held.pop(), invalid, is_copy=True)
            # Each group's slices store the scores once more.
            if self.stored_bytes > most_bytes:
                self._to_histograms(invalid)

    def finish(self, batches: Iterable[Batch], dataset: DatasetInfo) -> RankStates:
        """A copy of the states with `batches` added, which are the held ones without repeats."""
        state_sets = {key: states.copy(for_update=bool(self.held)) for key, states in self._state_sets.items()}
        store = self._state_set_in(state_sets, None).score_store
        if store is not None:
            store.saves_memory = self.stored_bytes + self.held_bytes > self._max_score_bytes
        groups = groups_in(dataset.slice_keys)
        kept = []
        mistakes: list[Mistake] = []
        mistakes_of = partial(
            find_mistakes,
            input_format=self.input_format,
            score_type=dataset.score_type,
            thresholds=self.plan.mistake_thresholds,
        )
        for batch in batches:
            for key, part in split_into_slices(batch, groups):
                self._state_set_in(state_sets, key).update(part, (dataset.score_type,), is_copy=True)
            if dataset.gathers_samples:
                kept.append(batch.to(arrays.CPU))
            if dataset.all_batches_held:
                mistakes = most_confident(mistakes + batch.on_device_or_host(mistakes_of))

        finished = [self._state_set_in(state_sets, key) for key in dataset.slice_keys]
        for states in finished:
            if states.score_store is not None:
                if dataset.uses_histograms:
                    states.score_store.to_histogram(dataset.score_type)
                states.score_store.finalize(dataset.score_type)
        return RankStates(finished, kept, mistakes)

    def group_values(self) -> dict[str, set[str]]:
        """The distinct values of each group. This waits for the device."""
        values = {name: set(counted) for name, counted in self._counted_group_values.items()}
        for batch in self.held:
            for name, group in batch.groups.items():
                values[name] |= distinct_values(arrays.to_numpy(group))
        return values

    def move(self, device: torch.device) -> None:
        self.held = [batch.to(device) for batch in self.held]
        self.held_bytes = sum(batch.nbytes for batch in self.held)
        if device.type == "cpu":
            self.counted_ids = [SampleIds(*map(arrays.to_numpy, counted)) for counted in self.counted_ids]
        for states in self._state_sets.values():
            states.move(device)

    def _hold(self, batch: Batch) -> None:
        if batch.predicted is not None and not self._needs_scores():
            batch = replace(batch, scores=None)
        self.held.append(batch.on_device_or_host(Batch.copy))
        self.held_bytes += self.held[-1].nbytes

    def _needs_scores(self) -> bool:
        lists_mistakes = self.input_format.has_ids and self.input_format.score_columns <= _MAX_COLUMNS_FOR_MISTAKES
        return lists_mistakes or self.plan.save_predictions or any(state.needs_scores for state in self.plan.states)

    def _count(self, batch: Batch, invalid: InvalidValueCounts, is_copy: bool) -> None:
        groups = self._groups_to_slice(batch) if batch.groups else set()
        score_types = invalid.possible_score_types(self.input_format)
        for key, part in split_into_slices(batch, groups):
            self._state_set_in(self._state_sets, key).update(part, score_types, is_copy)

    def _to_histograms(self, invalid: InvalidValueCounts) -> None:
        score_type = invalid.likely_score_type(self.input_format)
        for key, states in self._state_sets.items():
            if states.score_store is not None:
                states.score_store.to_histogram(score_type)
                if key is not None:
                    # The histograms of hundreds of slices would crowd the model out of its device.
                    states.score_store.move(arrays.CPU)

    def _groups_to_slice(self, batch: Batch) -> set[str]:
        """Those that do not have too many values, with this batch's. The others' slices are freed."""
        for name, values in self._counted_group_values.items():
            if len(values) <= MAX_SLICES:
                values |= distinct_values(arrays.to_numpy(batch.groups[name]))
        groups = {name for name, values in self._counted_group_values.items() if len(values) <= MAX_SLICES}
        self._state_sets = {key: states for key, states in self._state_sets.items() if key is None or key[0] in groups}
        return groups

    def _state_set_in(self, state_sets: dict[SliceKey, StateSet], key: SliceKey) -> StateSet:
        """It is added if it is not there yet."""
        if key not in state_sets:
            states = self.plan.states if key is None else self.plan.slice_states
            state_sets[key] = StateSet(self.input_format, states, self._max_score_bytes)
        return state_sets[key]

    def _score_stores(self) -> list[ScoreStore]:
        return [states.score_store for states in self._state_sets.values() if states.score_store is not None]
