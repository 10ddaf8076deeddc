"""Takes one rank's batches through the checks and into the states."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.batch.batch import Batch
from lightning_evalkit.batch.buffer import Buffer
from lightning_evalkit.batch.checks import Evidence, check
from lightning_evalkit.batch.glimpse import Glimpse
from lightning_evalkit.batch.layout import Layout
from lightning_evalkit.batch.reader import Reader, Rows
from lightning_evalkit.options import Options
from lightning_evalkit.states import slices
from lightning_evalkit.states.bank import Bank, Spec
from lightning_evalkit.states.slices import SliceKey

_REPLAYED_AT_ONCE = 2**20
# Wider scores are not held just to say how confident the mistakes were.
_MOST_COLUMNS_FOR_MISTAKES = 1024


class Needs(Protocol):
    options: Options
    analyses: Options

    def specs(self, layout: Layout, sliced: bool = False) -> list[Spec]: ...
    def needs_rows(self, layout: Layout, nested: bool) -> bool: ...
    def ranks_only(self) -> bool: ...
    def signature(self) -> dict[str, str]: ...


class Accumulator:
    """Batches go straight into `banks`, or are `held` where ids, groups or an analysis need them whole."""

    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self._reader = Reader(needs.options, needs.ranks_only())
        self.device: torch.device | None = None
        self.reset()

    def reset(self) -> None:
        self.layout: Layout | None = None
        self.class_axis: int | None = None
        self.evidence = Evidence()
        self.glimpse: Glimpse | None = None
        self.errors: list[str] = []
        self.banks: dict[SliceKey, Bank] = {}
        self.held: list[Batch] = []
        self.banked_ids: list[np.ndarray] = []
        self.slice_values: dict[str, set[str]] = {}
        self.num_rows = 0
        # Whether any sample has several rows.
        self.nested = False
        self._specs: list[Spec] = []
        self._buffer: Buffer | None = None
        self._held_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return vars(self)

    def update(
        self, preds: Any, target: Any, weights: Any = None, ids: Any = None, groups: Any = None, keep: Any = None
    ) -> None:
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.update)(preds, target, weights, ids, groups, keep)
            return
        rows = self._reader.read(preds, target, weights, ids, groups, keep, self.class_axis)
        if rows is None:
            return
        # Until `_admit` has passed nothing is changed, so a refused update leaves no trace.
        if rows.form.layout is not self.layout or rows.groups:
            self._admit(rows.form.layout, rows.groups or {})
        self.class_axis = rows.form.axis or self.class_axis
        if self._buffer is not None and self._buffer.add(rows):
            return
        self._drain()
        if not Buffer.suits(rows):
            self._buffer = None
            self._digest(rows)
        elif self._buffer is None or not self._buffer.add(rows):
            self._buffer = Buffer(rows)
            self._buffer.add(rows)

    def defer_error(self, text: str) -> None:
        """Record an error for the sync to raise on all ranks together."""
        self.errors.append(text)

    def raise_or_defer(self, error: ValueError, ranks: int) -> None:
        """With several ranks, to raise now would leave the others waiting for this one."""
        if ranks == 1:
            raise error
        self.defer_error(str(error))

    def replay(self, batch: Batch, layout: Layout) -> None:
        """Add samples that were checked before."""
        self._admit(layout, batch.groups)
        self.flush()
        step = max(1, _REPLAYED_AT_ONCE * batch.num_samples // (len(batch.target) * max(layout.columns, 1)))
        for part in batch.split([*range(0, batch.num_samples, step), batch.num_samples]):
            self._store(part, layout)

    def _admit(self, layout: Layout, groups: dict[str, arrays.Array]) -> None:
        if self.layout not in (None, layout):
            raise ValueError(
                f"This batch is {layout}, but the earlier ones were {self.layout}. Give every batch the same form, "
                "set task and num_classes if the shapes mislead, or call reset() between datasets."
            )
        specs = self._specs or self.needs.specs(layout)
        values = {
            name: self.slice_values.get(name, set()) | slices.slice_values(keys)
            for name, keys in groups.items()
            if arrays.on_host(keys)
        }
        slices.check_slice_count(values)
        self.layout, self._specs = layout, specs
        self.slice_values.update(values)

    def flush(self) -> None:
        self._drain()
        self._buffer = None

    def _drain(self) -> None:
        if self._buffer is not None and self._buffer.filled:
            self._digest(self._buffer.drain())

    def _digest(self, rows: Rows) -> None:
        try:
            with np.errstate(all="ignore"):
                batch, layout = check(rows, self.evidence), rows.form.layout
                self.glimpse = self.glimpse or Glimpse.of(batch, layout)
                self._store(batch, layout)
        except BaseException as error:
            # Some states have the block and others do not, so no number can be trusted until a reset.
            self.errors.append(f"A batch could not be added to the metrics: {type(error).__name__}: {error}")
            if not isinstance(error, Exception):
                raise

    def _store(self, batch: Batch, layout: Layout) -> None:
        analyses = self.needs.analyses
        self.device = arrays.device_of(batch.target)
        self.num_rows += len(batch.target)
        self.nested |= batch.sample_rows is not None
        resampled = not self.banks and self.needs.needs_rows(layout, self.nested)
        if not (layout.has_ids or layout.groups or resampled):
            self._bank([batch], layout)
            return
        if layout.task == "multiclass" and not (analyses.save_predictions or self._needs_scores(layout)):
            batch = replace(batch, scores=None)
        self.held.append(batch.copy())
        self._held_bytes += batch.nbytes
        if self._held_bytes > analyses.max_score_bytes and not analyses.save_predictions:
            held, self.held, self._held_bytes = self.held, [], 0
            self.banked_ids += [arrays.to_host(part.ids) for part in held if part.ids is not None]
            self._bank((held.pop() for _ in range(len(held))), layout)

    def _needs_scores(self, layout: Layout) -> bool:
        lists_mistakes = layout.has_ids and layout.columns <= _MOST_COLUMNS_FOR_MISTAKES
        return lists_mistakes or any(spec.needs_scores for spec in self._specs)

    def _bank(self, batches: Iterable[Batch], layout: Layout) -> None:
        for batch in batches:
            deposit(self.banks, batch, layout, self.needs, self.evidence.kinds(layout))
            stores = [bank.scores for bank in self.banks.values() if bank.scores is not None]
            if sum(store.nbytes for store in stores) > self.needs.analyses.max_score_bytes:
                kind = Evidence.merged([self.evidence]).kinds(layout)[0]
                for store in stores:
                    store.fold(kind)

    def move(self, device: torch.device) -> None:
        self.flush()
        self.device = device
        self.evidence = self.evidence.to(device)
        if self.glimpse is not None:
            self.glimpse = Glimpse(*(None if sums is None else arrays.to_device(sums, device) for sums in self.glimpse))
        self.held = [batch.to(device) for batch in self.held]
        for bank in self.banks.values():
            bank.move(device)


def deposit(banks: dict[SliceKey, Bank], batch: Batch, layout: Layout, needs: Needs, kinds: tuple[str, ...]) -> None:
    for key, part in slices.split(batch.to(arrays.CPU) if batch.groups else batch):
        if key not in banks:
            banks[key] = Bank(layout, needs.specs(layout, sliced=key is not None))
        banks[key].add(part, kinds)
