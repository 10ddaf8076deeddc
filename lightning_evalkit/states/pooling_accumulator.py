"""The accumulator for the option `aggregate`. Batches go into the totals of their units instead of the states."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import torch

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import ONLY_LABELS, InvalidValueCounts
from lightning_evalkit.states.accumulator import Accumulator
from lightning_evalkit.states.host_copy import HostCopy
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.unit_totals import UnitTotals

# Adding to the totals rebuilds them, so batches wait until they hold as many scores as the totals, and this many.
_MIN_WAITING_SCORES = 2**17


def pooled_format(input_format: InputFormat, score_type: str | None = None) -> InputFormat:
    """What the metrics get: one sample for each unit."""
    if not input_format.has_units:
        raise ValueError(
            "aggregate pools the samples of each unit, but there is no unit. Pass update(..., unit=patient_ids), or "
            'say where it is in the batch: EvalCallback(unit="patient").'
        )
    if not input_format.has_scores:
        raise ValueError(f"aggregate pools probabilities, but {ONLY_LABELS}.")
    return replace(
        input_format,
        score_columns=input_format.task.num_ranked_classes,
        declared_score_type=score_type,
        has_ids=True,
        has_units=False,
        integer_scores=False,
    )


class _Waiting(NamedTuple):
    batch: Batch
    # Its units and groups, which are numbered on the host.
    names: HostCopy


class PoolingAccumulator(Accumulator):
    """It holds batches only where repeated samples may have to be dropped."""

    def __init__(
        self, input_format: InputFormat, plan_of_units: StatePlan, aggregate: str, max_score_bytes: int
    ) -> None:
        super().__init__(input_format, StatePlan(states=()), max_score_bytes)
        self.mistake_plan = plan_of_units
        self._aggregate = aggregate
        self._totals: UnitTotals | None = None
        self._waiting: deque[_Waiting] = deque()
        self._waiting_rows = 0

    @property
    def holds_all_batches(self) -> bool:
        return self._totals is None and not self._waiting

    def group_values(self) -> dict[str, set[str]]:
        """Slices are made of the units, so the samples' values do not matter."""
        return {name: set() for name in self.input_format.groups}

    def move(self, device: torch.device) -> None:
        super().move(device)
        self._waiting = deque(waiting._replace(batch=waiting.batch.to(device)) for waiting in self._waiting)
        if self._totals is not None:
            self._totals = self._totals.to(arrays.CPU)  # The next batches take them to their device.

    def unit_totals(self, batches: Iterable[Batch], score_type: str) -> UnitTotals | None:
        """On the CPU, and with `batches` added, which are the held ones without repeats. Nothing here changes."""
        totals = self._added(self._totals, list(self._waiting), (score_type,))
        group: list[_Waiting] = []
        num_rows = 0
        for batch in batches:
            group.append(_waiting(batch))
            num_rows += batch.num_rows
            if self._are_enough(num_rows, totals):
                totals = self._added(totals, group, (score_type,))
                group = []
                num_rows = 0
        totals = self._added(totals, group, (score_type,))
        return None if totals is None else totals.to(arrays.CPU)

    def _needs_whole_batches(self) -> bool:
        return False

    def _needs_scores(self) -> bool:
        return True

    def _count(self, batch: Batch, invalid: InvalidValueCounts, is_copy: bool) -> None:
        is_added_at_once = arrays.is_numpy(batch.target) and self._are_enough(batch.num_rows, self._totals)
        self._waiting.append(_waiting(batch if is_copy or is_added_at_once else batch.on_device_or_host(Batch.copy)))
        self._waiting_rows += batch.num_rows
        if not self._are_enough(self._waiting_rows, self._totals):
            return
        arrived = list(takewhile(lambda waiting: waiting.names.is_done(), self._waiting))
        if is_added_at_once:
            arrived = list(self._waiting)  # The caller will overwrite this batch.
        self._totals = self._added(self._totals, arrived, invalid.possible_score_types(self.input_format))
        for _ in arrived:
            self._waiting_rows -= self._waiting.popleft().batch.num_rows

    def _are_enough(self, num_rows: int, totals: UnitTotals | None) -> bool:
        is_more_than_totals = totals is None or num_rows >= len(totals.names)
        return is_more_than_totals and num_rows * self.input_format.score_columns >= _MIN_WAITING_SCORES

    def _added(
        self, totals: UnitTotals | None, waiting: list[_Waiting], score_types: tuple[str, ...]
    ) -> UnitTotals | None:
        if not waiting:
            return totals
        batches = [replace(batch, **names.result()) for batch, names in waiting]

        def add(batches: list[Batch]) -> UnitTotals:
            parts = [UnitTotals.of_rows(b, self.input_format.task, self._aggregate, score_types) for b in batches]
            return UnitTotals.merge(parts if totals is None else [totals, *parts])

        def add_on_host() -> UnitTotals:
            return add([batch.to(arrays.CPU) for batch in batches])

        if not all(arrays.has_float64(arrays.device_of(batch.target)) for batch in batches):
            return add_on_host()
        return arrays.with_fallback(lambda: add(batches), add_on_host)


def _waiting(batch: Batch) -> _Waiting:
    names = HostCopy({"units": batch.units, "groups": batch.groups})
    return _Waiting(replace(batch, ids=None, units=None, groups={}), names)
