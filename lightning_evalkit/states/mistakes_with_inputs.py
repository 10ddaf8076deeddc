"""Keeps the most confident mistakes so far, each with a small copy of its sample's input."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.checks import check_values
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import InvalidValueCounts
from lightning_evalkit.inputs.reader import RawBatch
from lightning_evalkit.inputs.sample_inputs import InputKind, SampleInputs, SmallInput
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.host_copy import HostCopy
from lightning_evalkit.states.mistake_finder import NUM_KEPT, MistakeFinder, fields_of_rows
from lightning_evalkit.states.mistakes import mistake_order
from lightning_evalkit.states.plan import StatePlan

# A unit's worst sample says less about the unit's place in the list than a sample says about its own.
_NUM_KEPT_UNITS = 1000
# If the device is further behind than this, `add` waits for the oldest batch. The device still has work then.
_MAX_BATCHES_UNDER_WAY = 8
# These show the range of the pixels, also where there are few mistakes.
_NUM_FIRST_IMAGES = 32


class KeptInput:
    """A `SmallInput` that is on the host, or on its way there."""

    def __init__(self, small: SmallInput) -> None:
        self.kind = small.kind
        self.text = small.text
        self._copy = HostCopy(small.tensors or {})
        # At once where that is possible, as a view on the host would keep its whole batch alive.
        self._arrays = self._copy.result() if self._copy.is_done() else None

    def arrays(self) -> dict[str, np.ndarray]:
        """This waits for the device."""
        if self._arrays is None:
            self._arrays = self._copy.result()
        return self._arrays


class KeptMistake(NamedTuple):
    # Its id is the user's, or with `aggregate` its unit, or else its position.
    mistake: Mistake
    # Among this rank's samples.
    position: int
    input: KeptInput


class _BatchUnderWay(NamedTuple):
    # Under "names" the ids or units, and under each score type one row for each sample.
    rows: HostCopy
    inputs: SampleInputs
    # For each sample, its place in `inputs`. They differ if a sampler's padding was dropped.
    places: Sequence[int]
    first_position: int


class MistakesWithInputs:
    """A mistake and its input are taken from one batch together, so nothing has to pair them later.

    It keeps a list for each type that the scores can still have. They are chosen on the host: a device's batch waits,
    with its inputs shrunk, until its scores have arrived there. `by_unit` keeps the worst sample of each unit.
    """

    def __init__(self, input_format: InputFormat, plan: StatePlan, by_unit: bool) -> None:
        self._input_format = input_format
        self._finder = MistakeFinder(input_format, plan)
        self._by_unit = by_unit
        self.has_ids = input_format.has_ids
        self._limit = _NUM_KEPT_UNITS if by_unit else NUM_KEPT
        self.num_samples = 0
        self._under_way: deque[_BatchUnderWay] = deque()
        self._first_images: list[KeptInput] = []
        score_types = InvalidValueCounts().possible_score_types(input_format)
        self._kept: dict[str, list[KeptMistake]] = {score_type: [] for score_type in score_types}

    def add(self, raw: RawBatch, inputs: SampleInputs, places: Sequence[int]) -> None:
        """It checks the batch by itself, so that the metrics' own way through the buffer stays as it is."""
        invalid = InvalidValueCounts()
        check = partial(check_values, invalid=invalid, samples_are_kept=False)
        batch = arrays.with_fallback(lambda: check(raw), lambda: check(raw.to_host()))
        possible_types = invalid.possible_score_types(self._input_format)
        self._kept = {score_type: kept for score_type, kept in self._kept.items() if score_type in possible_types}
        first_position = self.num_samples
        self.num_samples += batch.num_samples
        self._keep_first_images(inputs, places, first_position)

        names = batch.units if self._by_unit else batch.ids
        if arrays.is_numpy(batch.target):
            self._receive(most_left=0)
            names = None if names is None else arrays.to_numpy(names)
            self._choose(dict.fromkeys(self._kept, batch), names, inputs, places, first_position)
            return
        rows = HostCopy({"names": names, **batch.on_device_or_host(self._one_row_for_each_sample)})
        has_arrived = rows.is_done()
        self._under_way.append(
            _BatchUnderWay(rows, inputs if has_arrived else inputs.small_copy(), places, first_position)
        )
        self._receive(most_left=0 if has_arrived else _MAX_BATCHES_UNDER_WAY)

    def kept(self, score_type: str) -> list[KeptMistake]:
        """The most confident first. This waits for the device."""
        self._receive(most_left=0)
        return self._kept[score_type]

    def all_inputs(self) -> list[KeptInput]:
        """All that are kept for any reason. This waits for the device."""
        self._receive(most_left=0)
        by_position = {kept.position: kept.input for of_type in self._kept.values() for kept in of_type}
        return [*self._first_images, *by_position.values()]

    def _keep_first_images(self, inputs: SampleInputs, places: Sequence[int], first_position: int) -> None:
        for place in places[: max(_NUM_FIRST_IMAGES - first_position, 0)]:
            small = inputs.take(place)
            if small.kind is not InputKind.IMAGE:
                return
            self._first_images.append(KeptInput(small))

    def _one_row_for_each_sample(self, batch: Batch) -> dict[str, dict[str, Any]]:
        """By score type: the row with the lowest margin, without the temperature."""
        by_type: dict[str, dict[str, Any]] = {}
        for score_type in self._kept:
            if batch.sample_rows is None or arrays.is_numpy(batch.target):
                by_type[score_type] = {**fields_of_rows(batch.copy(), slice(None)), "sample_rows": batch.sample_rows}
                continue
            rows, _ = self._finder.worst_rows(score_type, self._calibrated_on_device(score_type, batch))
            by_type[score_type] = fields_of_rows(batch, rows)
        return by_type

    def _calibrated_on_device(self, score_type: str, batch: Batch) -> Batch:
        calibrated = self._finder.calibrated(score_type, batch)
        if arrays.is_numpy(calibrated.target):
            raise arrays.NoFloat64Error("The temperature was applied on the host.")
        return calibrated

    def _receive(self, most_left: int) -> None:
        """Choose among the batches that have arrived, and wait for those that would be too many."""
        while self._under_way and (len(self._under_way) > most_left or self._under_way[0].rows.is_done()):
            rows, inputs, places, first_position = self._under_way.popleft()
            arrived = rows.result()
            batches = {score_type: Batch(**arrived[score_type]) for score_type in self._kept}
            self._choose(batches, arrived["names"], inputs, places, first_position)

    def _choose(
        self,
        batches: dict[str, Batch],
        names: np.ndarray | None,
        inputs: SampleInputs,
        places: Sequence[int],
        first_position: int,
    ) -> None:
        """`batches` are on the host, by score type. Only the inputs of the mistakes that stay are copied."""
        if names is None:
            names = first_position + np.arange(len(places))
        copies: dict[int, KeptInput] = {}
        for score_type, batch in batches.items():
            earlier = self._kept[score_type]
            found = self._find(score_type, batch, names)
            if len(earlier) == self._limit:
                last = mistake_order(earlier[-1].mistake)
                found = [(mistake, sample) for mistake, sample in found if mistake_order(mistake) < last]
            if not found:
                continue
            new = [KeptMistake(mistake, first_position + sample, _NOT_COPIED) for mistake, sample in found]
            best = self._best(earlier + new)
            for index, kept in enumerate(best):
                if kept.input is _NOT_COPIED:
                    if kept.position not in copies:
                        copies[kept.position] = KeptInput(inputs.take(places[kept.position - first_position]))
                    best[index] = kept._replace(input=copies[kept.position])
            self._kept[score_type] = best

    def _find(self, score_type: str, batch: Batch, names: np.ndarray) -> list[tuple[Mistake, int]]:
        """The mistakes under these names, each with its sample's position in the batch."""
        # Numbered in the order of their names, the samples are told apart and equal margins are ordered by name.
        samples_by_name = np.argsort(names, kind="stable")
        numbered = replace(batch, ids=np.argsort(samples_by_name), groups={}, units=None)
        num_repeats = len(names) - len(np.unique(names))
        found = self._finder.find(score_type, self._finder.calibrated(score_type, numbered), self._limit + num_repeats)
        samples = samples_by_name[[int(mistake.id) for mistake in found]]
        named = [replace(mistake, id=name) for mistake, name in zip(found, names[samples].tolist(), strict=True)]
        return list(zip(named, samples.tolist(), strict=True))

    def _best(self, candidates: list[KeptMistake]) -> list[KeptMistake]:
        """Of a unit the worst sample stays, and of a repeated id the first, as that is the one that counts."""

        def by_margin(kept: KeptMistake) -> tuple[Any, ...]:
            return mistake_order(kept.mistake)

        by_name: dict[int | str, KeptMistake] = {}
        for kept in sorted(candidates, key=by_margin if self._by_unit else lambda kept: kept.position):
            by_name.setdefault(kept.mistake.id, kept)
        return sorted(by_name.values(), key=by_margin)[: self._limit]


_NOT_COPIED = KeptInput(SmallInput(InputKind.UNUSABLE))
