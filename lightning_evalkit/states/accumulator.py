"""All that one rank has accumulated in a pass, and the steps that keep it within the memory limit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import InvalidValueCounts, LikelyScoreType
from lightning_evalkit.inputs.units import SampleUnits
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.base import Ranking
from lightning_evalkit.states.calibrator import Calibrator
from lightning_evalkit.states.held_batches import HeldBatches
from lightning_evalkit.states.mistakes import find_mistakes, most_confident
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.sample_ids import CountedIds
from lightning_evalkit.states.score_store import ScoreStore
from lightning_evalkit.states.slices import MAX_SLICES, SliceKey, distinct_values, groups_in, split_into_slices
from lightning_evalkit.states.state_set import StateSet

# Wider scores are not held just to say how confident the mistakes were.
_MAX_COLUMNS_FOR_MISTAKES = 1024
# Shares of `max_score_bytes`: what is read from the disk at a time even if memory is full, and what the slices'
# histograms may take on a device.
_LEAST_SHARE_TO_READ = 1 / 8
_SHARE_FOR_SLICE_HISTOGRAMS = 1 / 2


@dataclass(frozen=True, eq=False)
class DatasetInfo:
    """What a rank must know about all ranks' data before it can finish its own states."""

    input_format: InputFormat
    score_type: str
    # The whole dataset, then every slice that any rank has.
    slice_keys: list[SliceKey]
    # The groups that get no slices because they have too many or missing values, each with a message.
    unsliced_groups: dict[str, str]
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
    # If the samples have units, and `DatasetInfo.all_batches_held`.
    units: list[SampleUnits]
    # What the states have seen, which is logits if a temperature was applied.
    score_type: str
    calibrator: Calibrator | None


class Accumulator:
    """A batch goes into the states at once, or is held until the end of the pass.

    It is held where a repeated id may yet have to be dropped, where it has groups or units, or where the samples
    themselves are needed.
    """

    def __init__(self, input_format: InputFormat, plan: StatePlan, max_score_bytes: int) -> None:
        self.input_format = input_format
        self.plan = plan
        # It has the thresholds and the temperature that decide what is a mistake.
        self.mistake_plan = plan
        self.held = HeldBatches()
        self.counted_ids = CountedIds()
        # The memory that is free for the batches on disk. `prepare_sync` sets it.
        self._room = 0
        self.num_rows = 0
        self.multi_row = False
        self._max_score_bytes = max_score_bytes
        self._state_sets: dict[SliceKey, StateSet] = {}
        self._calibrator = Calibrator(input_format, plan, max_score_bytes) if plan.calibration_states else None
        # Of the batches in the states. A group's set stops growing once it is too large for slices.
        self._counted_group_values: dict[str, set[str]] = {name: set() for name in input_format.groups}

    @property
    def holds_all_batches(self) -> bool:
        return not self._state_sets

    @property
    def held_bytes(self) -> int:
        """If the batches on disk have no room in memory, this is more than the limit."""
        held_bytes = self.held.bytes_in_memory + self.held.bytes_on_disk
        return held_bytes if self.held.bytes_on_disk <= self._room else max(held_bytes, self._max_score_bytes + 1)

    @property
    def uses_histograms(self) -> bool:
        """Whether there are any, or `finish` needs them for the scores on disk."""
        ranks_scores = any(isinstance(state, Ranking) for state in self.plan.states)
        # Each group's slices store the scores once more.
        bytes_to_come = self.held.score_bytes_on_disk * (1 + len(self.input_format.groups))
        return self._has_histograms() or (ranks_scores and bytes_to_come > self._room)

    @property
    def stored_bytes(self) -> int:
        """What counts towards `max_score_bytes`, and what `free_memory` can free."""
        in_stores = sum(store.nbytes for store in self._score_stores())
        return in_stores if self.plan.keeps_all_samples else in_stores + self.held.bytes_in_memory

    def add(self, batch: Batch, invalid: InvalidValueCounts, hold: bool = False) -> None:
        """`invalid` tells whether the scores so far are logits. `hold`: repeats may yet have to be dropped."""
        self.num_rows += batch.num_rows
        self.multi_row |= batch.sample_rows is not None
        hold |= self._calibrator is not None and self._calibrator.must_wait(invalid)
        may_have_repeats = self.input_format.has_ids or (hold and self.holds_all_batches)
        if may_have_repeats or self._needs_whole_batches():
            self._hold(batch)
        else:
            self._count(batch, invalid, is_copy=False)

    def free_memory(self, invalid: InvalidValueCounts, excess_bytes: int, keep_held: bool) -> None:
        """Take the next step that lowers `stored_bytes`: count the held batches, or turn scores into histograms.

        With `keep_held` the sync needs the held batches, so they go to the disk instead, as long as it takes them.
        A batch on a device may have to wait for a later call.
        """
        has_scores = any(store.nbytes for store in self._score_stores())
        scores_go_first = has_scores and (self._has_histograms() or excess_bytes > self.held.bytes_in_memory)
        if scores_go_first or not self.held.bytes_in_memory or self.plan.keeps_all_samples:
            self._to_histograms(self._state_sets, self._likely_score_type(invalid))
            return
        if keep_held and self.held.write_to_disk():
            return
        most_bytes = max(self.stored_bytes, self._max_score_bytes)
        for batch in self.held.pop_for_counting(self.counted_ids):
            self._count(batch, invalid, is_copy=True)
            # Each group's slices store the scores once more.
            if self.stored_bytes > most_bytes:
                self._to_histograms(self._state_sets, self._likely_score_type(invalid))

    def prepare_sync(self, bytes_of_others: int) -> None:
        """Make room for reading the batches on disk. `bytes_of_others` is what else counts towards the limit."""
        if self.held.bytes_on_disk:
            self.held.write_to_disk()
            self.held.wait_for_copies()
            self.held.write_to_disk()
        self._room = max(self._max_score_bytes - bytes_of_others - self.stored_bytes, 0)

    def finish(self, batches: Iterable[Batch], dataset: DatasetInfo) -> RankStates:
        """A copy of the states with `batches` added, which are the held ones without repeats."""
        calibrator = None
        if self._calibrator is not None:
            calibrator = self._calibrator.for_sync(dataset.score_type)
            batches = map(calibrator.add, batches)
        if self.plan.temperature is not None:
            dataset = replace(dataset, score_type="logits")
        state_sets = {key: states.copy(for_update=bool(self.held)) for key, states in self._state_sets.items()}
        store = self._state_set_in(state_sets, None).score_store
        if store is not None:
            store.saves_memory = self.stored_bytes + self.held.bytes_in_memory > self._max_score_bytes
        groups = groups_in(dataset.slice_keys)
        kept = []
        units = []
        mistakes: list[Mistake] = []
        mistakes_of = partial(
            find_mistakes,
            input_format=self.input_format,
            score_type=dataset.score_type,
            thresholds=self.plan.mistake_thresholds,
        )
        if self.held.bytes_on_disk and dataset.uses_histograms:
            batches = self._with_histograms_between(batches, state_sets, dataset.score_type)
        for batch in batches:
            for key, part in split_into_slices(batch, groups):
                self._state_set_in(state_sets, key).update(part, (dataset.score_type,), is_copy=True)
            if dataset.gathers_samples:
                kept.append(batch.to(arrays.CPU))
            if dataset.all_batches_held and batch.units is not None:
                group_values = {name: arrays.to_numpy(batch.groups[name]) for name in groups}
                units.append(SampleUnits(arrays.to_numpy(batch.units), group_values))
            if dataset.all_batches_held and not dataset.uses_histograms:
                mistakes = most_confident(mistakes + batch.on_device_or_host(mistakes_of))

        finished = [self._state_set_in(state_sets, key) for key in dataset.slice_keys]
        for states in finished:
            if states.score_store is not None:
                if dataset.uses_histograms:
                    states.score_store.to_histogram(dataset.score_type)
                states.score_store.finalize(dataset.score_type)
        return RankStates(finished, kept, mistakes, units, dataset.score_type, calibrator)

    def group_values(self) -> dict[str, set[str]]:
        """The distinct values of each group. This waits for the device."""
        return {name: counted | self.held.group_values(name) for name, counted in self._counted_group_values.items()}

    def move(self, device: torch.device) -> None:
        self.held.move(device)
        for states in self._state_sets.values():
            states.move(device)
        if self._calibrator is not None:
            self._calibrator.move(device)

    def _needs_whole_batches(self) -> bool:
        needs_samples = self.input_format.has_units or self.plan.needs_samples(self.multi_row)
        return bool(self.input_format.groups) or (needs_samples and self.holds_all_batches)

    def _hold(self, batch: Batch) -> None:
        if batch.predicted is not None and not self._needs_scores():
            batch = replace(batch, scores=None)
        self.held.append(batch.on_device_or_host(Batch.copy))

    def _needs_scores(self) -> bool:
        lists_mistakes = self.input_format.has_ids and self.input_format.score_columns <= _MAX_COLUMNS_FOR_MISTAKES
        return lists_mistakes or self.plan.save_predictions or any(state.needs_scores for state in self.plan.states)

    def _count(self, batch: Batch, invalid: InvalidValueCounts, is_copy: bool) -> None:
        groups = self._groups_to_slice(batch) if batch.groups else set()
        score_types = invalid.possible_score_types(self.input_format)
        if self._calibrator is not None:
            batch = self._calibrator.add_early(batch, invalid)
        if self.plan.temperature is not None:
            score_types = ("logits",)
        for key, part in split_into_slices(batch, groups):
            self._state_set_in(self._state_sets, key).update(part, score_types, is_copy)

    def _has_histograms(self) -> bool:
        return any(store.has_histograms for store in self._score_stores())

    def _to_histograms(self, state_sets: dict[SliceKey, StateSet], score_type: LikelyScoreType) -> None:
        # The histograms of hundreds of slices would crowd the model out of its device.
        bytes_per_slice = int(self._max_score_bytes * _SHARE_FOR_SLICE_HISTOGRAMS) // max(len(state_sets) - 1, 1)
        for key, states in state_sets.items():
            if states.score_store is not None:
                states.score_store.to_histogram(score_type)
                if key is not None:
                    states.score_store.limit_device_histograms(bytes_per_slice)

    def _with_histograms_between(
        self, batches: Iterable[Batch], state_sets: dict[SliceKey, StateSet], score_type: str
    ) -> Iterator[Batch]:
        """Yields the batches. Whenever those that the caller has added fill the room, they go into histograms."""
        room = max(self._room, self._max_score_bytes * _LEAST_SHARE_TO_READ)
        added_bytes = 0
        for batch in batches:
            yield batch
            added_bytes += batch.nbytes * (1 + len(batch.groups))
            if added_bytes > room:
                self._to_histograms(state_sets, score_type)
                added_bytes = 0

    def _likely_score_type(self, invalid: InvalidValueCounts) -> LikelyScoreType:
        """Of the scores in the states."""
        return invalid.likely_score_type(self.input_format) if self.plan.temperature is None else "logits"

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
