"""Follows the most confident mistakes of samples without ids, so that no batch has to be held for them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_evalkit import arrays
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.report import Mistake
from lightning_evalkit.states.mistake_finder import NUM_KEPT, MistakeFinder, fields_of_rows
from lightning_evalkit.states.mistakes import most_confident
from lightning_evalkit.states.plan import StatePlan


class MistakesByPosition:
    """A sample is known by its position on this rank, until the sync tells its index in the dataset.

    It keeps a list for each type that the scores can still have. `add` never waits for the device.
    """

    def __init__(self, input_format: InputFormat, plan: StatePlan) -> None:
        self._finder = MistakeFinder(input_format, plan)
        self._num_samples = 0
        # By score type, of the batches on the host.
        self._mistakes: dict[str, list[Mistake]] = defaultdict(list)
        # By score type and device: the fields of a `Batch` with one row of each kept sample, and their "order".
        self._rows: dict[tuple[str, torch.device], dict[str, Tensor]] = {}

    def add(self, batch: Batch, score_types: tuple[str, ...]) -> None:
        for score_type in score_types:
            self._finder.calibrated(score_type, batch).on_device_or_host(partial(self._add, score_type))
        self._num_samples += batch.num_samples

    def with_ids(self, ids: np.ndarray, is_counted: np.ndarray | None, score_type: str) -> list[Mistake]:
        """`ids` and `is_counted` have a value for each sample that was added. This waits for the device."""
        if len(ids) != self._num_samples:
            return []
        mistakes = list(self._mistakes[score_type])
        for (kept_type, _), rows in self._rows.items():
            if kept_type == score_type:
                batch = Batch(**{name: values for name, values in rows.items() if name != "order"})  # type: ignore[arg-type]
                mistakes += batch.on_device_or_host(partial(self._finder.find, score_type))
        positions = [int(mistake.id) for mistake in mistakes]
        return most_confident(
            replace(mistake, id=ids[position].item())
            for mistake, position in zip(mistakes, positions, strict=True)
            if is_counted is None or is_counted[position]
        )

    def _add(self, score_type: str, batch: Batch) -> None:
        if arrays.is_numpy(batch.target):
            positions = self._num_samples + np.arange(batch.num_samples)
            found = self._finder.find(score_type, replace(batch, ids=positions))
            self._mistakes[score_type] = most_confident(self._mistakes[score_type] + found, NUM_KEPT)
            return
        key = score_type, batch.target.device
        rows = self._worst_rows(score_type, batch)
        if key in self._rows:
            joined = {name: torch.cat([self._rows[key][name], values]) for name, values in rows.items()}
            kept = _lowest(joined["order"])
            rows = {name: values[kept] for name, values in joined.items()}
        self._rows[key] = rows

    def _worst_rows(self, score_type: str, batch: Batch) -> dict[str, Tensor]:
        """Of the samples with the lowest margins, the row that has it. Right ones fill up if too few are wrong."""
        rows, order = self._finder.worst_rows(score_type, batch)
        samples = _lowest(order)
        worst = fields_of_rows(batch, rows[samples])
        if batch.valid is None:
            worst["valid"] = torch.ones_like(worst["target"], dtype=torch.bool)
        return worst | {"ids": samples + self._num_samples, "order": order[samples]}


def _lowest(order: Tensor) -> Tensor:
    """Their positions. Of equal ones the earlier comes first, as on the host."""
    return order.sort(stable=True).indices[:NUM_KEPT]
