"""The data of all states for one set of samples: the whole dataset, or a slice of it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.arrays import Array
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.states.base import Ranking, State, SumState
from lightning_evalkit.states.cpu_store.store import CpuScoreStore
from lightning_evalkit.states.device_store.store import DeviceScoreStore, can_rank_on_device
from lightning_evalkit.states.score_store import ScoreStore


class StateSet:
    """A total for each `SumState`, and one score store for all `Ranking` states. Both follow the data's device."""

    def __init__(self, input_format: InputFormat, states: Sequence[State], max_score_bytes: int) -> None:
        self.input_format = input_format
        self._max_score_bytes = max_score_bytes
        self.sum_states = [state for state in states if isinstance(state, SumState)]
        self.rankings = [state for state in states if isinstance(state, Ranking)]
        self.score_store: ScoreStore | None = CpuScoreStore(input_format) if self.rankings else None
        # By the position in `sum_states` and, where it matters, the score type.
        self._totals: dict[tuple[int, str | None], Array] = {}

    def update(self, batch: Batch, score_types: tuple[str, ...], is_copy: bool = False) -> None:
        """`score_types` is what the scores can still prove to be. `is_copy` is as for `ScoreStore.add`."""
        if isinstance(self.score_store, CpuScoreStore) and can_rank_on_device(batch):
            self.score_store = DeviceScoreStore(self.input_format, self.score_store, self._max_score_bytes)
        if self.score_store is not None:
            self.score_store.add(batch, score_types, is_copy)
        for index, state in enumerate(self.sum_states):
            needed_types = score_types if state.depends_on_score_type(self.input_format) else score_types[:1]
            for score_type in needed_types:
                batch.on_device_or_host(partial(self._add_to_total, index, score_type))

    def totals(self, score_type: str) -> list[np.ndarray]:
        """One for each of `sum_states`, on the CPU. They can be the live totals, so do not change or keep them."""
        totals = []
        for index, state in enumerate(self.sum_states):
            total = self._totals.get(self._key(index, score_type))
            if total is None:
                total = np.zeros(state.shape(self.input_format), state.dtype(self.input_format))
            if state.is_sparse:
                total = arrays.with_fallback(partial(arrays.sparse_to_numpy, total), partial(arrays.to_numpy, total))
            totals.append(arrays.to_numpy(total))
        return totals

    def copy(self, for_update: bool) -> StateSet:
        """Unless it is `for_update`, the copy shares the totals, of which a confusion matrix can be large."""
        state_set = copy.copy(self)
        if self.score_store is not None:
            state_set.score_store = self.score_store.copy()
        if for_update:
            state_set._totals = {key: _copy_of(total) for key, total in self._totals.items()}
        return state_set

    def move(self, device: torch.device) -> None:
        for key, total in self._totals.items():
            move = partial(arrays.to_device, total)
            self._totals[key] = arrays.with_fallback(partial(move, device), partial(move, arrays.CPU))
        if self.score_store is not None:
            self.score_store.move(device)

    def _add_to_total(self, index: int, score_type: str, batch: Batch) -> None:
        """If the device runs out of memory on the way, the total stays as it was."""
        state = self.sum_states[index]
        if state.dtype(self.input_format) == "float64":
            batch = _ready_for_float64(batch)
        total = self._total_on_device_of(batch.target, index, score_type)
        if arrays.is_numpy(total) or state.is_sparse:
            state.update(total, batch, self.input_format, score_type)
        else:
            addition = torch.zeros_like(total)
            state.update(addition, batch, self.input_format, score_type)
            total += addition

    def _key(self, index: int, score_type: str) -> tuple[int, str | None]:
        matters = self.sum_states[index].depends_on_score_type(self.input_format)
        return index, score_type if matters else None

    def _total_on_device_of(self, data: Array, index: int, score_type: str) -> Array:
        key = self._key(index, score_type)
        total = self._totals.get(key)
        if total is None:
            state = self.sum_states[index]
            total = arrays.zeros(state.shape(self.input_format), state.dtype(self.input_format), data)
        elif arrays.device_of(total) != arrays.device_of(data):
            total = arrays.to_device(total, arrays.device_of(data))
        elif not arrays.is_numpy(total) and total.is_inference():
            # It was unpickled or copied in inference mode.
            with torch.inference_mode(False):
                total = total.clone()
        self._totals[key] = total
        return total


def _copy_of(total: Array) -> Array:
    return arrays.with_fallback(lambda: arrays.copy(total), lambda: arrays.to_numpy(total).copy())


def _ready_for_float64(batch: Batch) -> Batch:
    """With float64 weights, and on the CPU if its device has no float64."""
    if not arrays.is_numpy(batch.target) and not arrays.has_float64(batch.target.device):
        batch = batch.to(arrays.CPU)
    if batch.weights is None:
        return batch
    return replace(batch, weights=arrays.cast(batch.weights, "float64"))
