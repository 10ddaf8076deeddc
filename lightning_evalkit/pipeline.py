"""The way of the data, from the arguments of `update` to the states of the whole dataset.

    update: read -> drop padding -> buffer -> check values -> accumulate
    sync:   exchange summaries -> drop repeated ids -> accumulate what was held -> merge the ranks' states

With `aggregate`, what accumulates and is merged are the totals of each unit. The units then go this way as samples.

Metric modules, `Evaluator` and `EvalCallback` all go this way. No stage calls an earlier one: this file calls each.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.distributed.coverage import CoverageResult, Tracker
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.repeated_ids import find_repeats
from lightning_evalkit.distributed.result import SyncResult
from lightning_evalkit.distributed.summary import (
    DataSummary,
    RankSummary,
    check_first_rows,
    check_ranks_agree,
    describe_dataset,
)
from lightning_evalkit.distributed.sync import abort_sync, sync_states, sync_units
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.buffer import BatchBuffer
from lightning_evalkit.inputs.checks import check_values
from lightning_evalkit.inputs.conversion import accelerator_of, to_host
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import NOT_PROBABILITY, InvalidValueCounts
from lightning_evalkit.inputs.one_hot import OneHotCheck
from lightning_evalkit.inputs.reader import InputReader, RawBatch
from lightning_evalkit.inputs.row_sums import first_row_sums
from lightning_evalkit.messages import describe_error, listed
from lightning_evalkit.options import Options
from lightning_evalkit.progress import progress
from lightning_evalkit.report import codes
from lightning_evalkit.states.accumulator import Accumulator, DatasetInfo, RankStates
from lightning_evalkit.states.memory_budget import MemoryBudget
from lightning_evalkit.states.mistakes_by_position import MistakesByPosition
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.pooling_accumulator import PoolingAccumulator, pooled_format
from lightning_evalkit.states.slices import check_slice_count, distinct_values
from lightning_evalkit.states.unit_totals import UnitTotals

_SAVED_SCORES_AT_ONCE = 2**20


@dataclass(frozen=True)
class PipelineConfig:
    """What the metrics tell a pipeline."""

    options: Options
    # Raises if the metrics have no meaning for this input.
    plan_states: Callable[[InputFormat], StatePlan]
    # What must be equal on all ranks, as text, by what an error should call it.
    settings: dict[str, str]
    # True if no metric could use predicted labels.
    integers_are_scores: bool
    # True if a metric gives one-hot labels another value than their classes, as accuracy does and F1 does not.
    one_hot_matters: bool


class Pipeline:
    def __init__(self, config: PipelineConfig) -> None:
        self._config = config
        self._reader = InputReader(config.options, config.integers_are_scores)
        # Where the latest batch was, or where `move` has put the states.
        self.device: torch.device | None = None
        # Set before the first batch where a sampler may repeat samples, so that the sync can still drop them.
        self.holds_batches = False
        # If True, a group with too many values gets a warning and no slices, instead of an error.
        self.drops_oversized_groups = False
        # Pipelines that are given the same budget keep within `max_score_bytes` together.
        self.memory_budget = MemoryBudget()
        self.frees_memory_first = False
        # If True, the mistakes are listed also without ids, by the indices that the tracker has recorded.
        self.follows_mistakes = False
        self.reset()

    def reset(self) -> None:
        self._class_axis: int | None = None
        self._group_values: dict[str, set[str]] = {}
        self._buffer = BatchBuffer(self._config.options.max_score_bytes)
        self._invalid = InvalidValueCounts()
        self._one_hot = OneHotCheck()
        self._first_row_sums: arrays.Array | None = None
        self._accumulator: Accumulator | None = None
        self._mistakes: MistakesByPosition | None = None
        # What went wrong on this rank. `sync` raises it on all ranks.
        self._deferred_error: str | None = None

    @property
    def input_format(self) -> InputFormat | None:
        """None until a batch has arrived."""
        return None if self._accumulator is None else self._accumulator.input_format

    def update(
        self,
        preds: Any,
        target: Any,
        weights: Any = None,
        ids: Any = None,
        groups: Any = None,
        keep: Sequence[int] | None = None,
        mask: Any = None,
        unit: Any = None,
    ) -> None:
        """Add a batch without waiting for the device. If this raises, nothing has changed.

        `keep` holds the positions of the samples that are not a sampler's padding. None keeps all. What `mask`
        leaves out is treated like `ignore_index`: it still is a sample, but no metric counts it.
        """
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.update)(preds, target, weights, ids, groups, keep, mask, unit)
            return

        try:
            raw = self._read(preds, target, weights, ids, groups, mask, unit, keep)
            device = None
        except RuntimeError as error:
            if not arrays.is_device_limit(error):
                raise
            arguments = (preds, target, weights, ids, groups, mask, unit)
            raw = self._read(*map(to_host, arguments), keep=keep)  # type: ignore[misc]
            device = accelerator_of(preds, target)
        if raw is None:
            return

        self._accept(raw.layout.input_format, raw.groups)
        self.device = device or raw.layout.device
        self._class_axis = raw.layout.class_axis or self._class_axis
        if self._buffer.add(raw):
            return
        # The buffer is full, so empty it and try again. A large batch does not go through it.
        with self._errors_deferred():
            if not self._buffer.is_empty:
                self._check_and_accumulate(self._buffer.take())
            if not self._buffer.add(raw):
                self._check_and_accumulate(raw)

    def sync(self, ranks: Ranks, tracker: Tracker | None = None) -> SyncResult | None:
        """The states of all ranks together, or None if no rank has a sample. This rank's states stay as they are.

        Every rank must call it. `tracker` has followed the loader that the batches came from.
        """
        self.flush()
        self._prepare_memory_for_sync()
        summaries = ranks.gather(self._summarize(tracker))
        check_ranks_agree(summaries)

        repeats = find_repeats([None if summary.data is None else summary.data.ids for summary in summaries])
        coverage = CoverageResult()
        if tracker is not None:
            records = [summary.loader_record for summary in summaries]
            all_held = all(summary.data.held_bytes is not None for summary in summaries if summary.data)
            coverage = tracker.check_coverage(records, repeats.distinct_ids, all_held)
        counted = [
            summary.data for rank, summary in enumerate(summaries) if summary.data and coverage.counts_rank(rank)
        ]
        if not counted:
            return None

        options = self._config.options
        accumulator = self._accumulator
        if accumulator is None or not coverage.counts_rank(ranks.rank):
            accumulator = self._new_accumulator(counted[0].input_format)
        dataset = describe_dataset(counted, accumulator.plan, options.max_score_bytes)
        notes = repeats.notes_after(coverage.notes) | self._oversized_group_notes(dataset)
        notes |= check_first_rows(counted, accumulator.plan, dataset.score_type, self._config.one_hot_matters)

        local: RankStates | UnitTotals | None
        try:
            held = progress(accumulator.held, len(accumulator.held), "Counting samples")
            batches = repeats.drop(held, ranks.rank)
            batches = coverage.drop_repeats(batches, ranks.rank, adds_ids=accumulator.plan.save_predictions)
            if isinstance(accumulator, PoolingAccumulator):
                local = accumulator.unit_totals(batches, dataset.score_type)
            else:
                local = accumulator.finish(batches, dataset)
                if self._mistakes is not None and ranks.rank in coverage.recorded_ids:
                    ids = coverage.recorded_ids[ranks.rank]
                    is_first = (coverage.is_first or {}).get(ranks.rank)
                    local = replace(local, mistakes=self._mistakes.with_ids(ids, is_first, dataset.score_type))
        except Exception as error:
            abort_sync(ranks, error)

        if isinstance(local, RankStates):
            dataset = replace(dataset, score_type=local.score_type)
            synced = sync_states(ranks, local, accumulator.plan, dataset, coverage, notes)
            return replace(synced, calibrator=local.calibrator)
        return self._sync_pooled(sync_units(ranks, local), dataset, notes)

    def add_saved(self, batch: Batch, input_format: InputFormat) -> None:
        """Add the saved predictions of a report, which were read and checked before."""
        accumulator = self._accept(input_format, batch.groups)
        num_scores = batch.num_rows * max(input_format.score_columns, 1)
        samples_at_once = max(1, _SAVED_SCORES_AT_ONCE * batch.num_samples // num_scores)
        for part in batch.split([*range(0, batch.num_samples, samples_at_once), batch.num_samples]):
            accumulator.add(part, self._invalid)
            self.memory_budget.enforce(self, self._config.options.max_score_bytes)

    def note_logits(self) -> None:
        """The scores are logits, even if all lie between 0 and 1. One rank's word holds for all, as one value does."""
        if self._config.options.scores is None:
            self._invalid.add(NOT_PROBABILITY, np.ones(1, bool))

    def defer_error(self, text: str) -> None:
        """Keep an error for `sync` to raise on all ranks together."""
        if self._deferred_error is None:
            self._deferred_error = text

    def raise_or_defer(self, error: ValueError, ranks: Ranks) -> None:
        """With several ranks, to raise now would leave the others waiting for this one."""
        if ranks.size == 1:
            raise error
        self.defer_error(str(error))

    def flush(self) -> None:
        """Move the buffered batches into the states, and free the buffer."""
        if not self._buffer.is_empty:
            with self._errors_deferred():
                self._check_and_accumulate(self._buffer.take())
        self._buffer = BatchBuffer(self._config.options.max_score_bytes)

    @property
    def stored_bytes(self) -> int:
        """What counts towards `max_score_bytes`."""
        return 0 if self._accumulator is None else self._accumulator.stored_bytes

    def free_memory(self, excess_bytes: int) -> None:
        """Lower `stored_bytes`. The batch that calls for it can be that of another pipeline with the same budget."""
        assert self._accumulator is not None
        with self._errors_deferred(), np.errstate(all="ignore"):
            self._accumulator.free_memory(self._invalid, excess_bytes, keep_held=self._sync_needs_held_batches())

    def move(self, device: torch.device) -> None:
        self.flush()
        device = torch.empty(0, device=device).device  # With its index.
        self.device = device
        self._invalid = self._invalid.to(device)
        self._one_hot = self._one_hot.to(device)
        if self._first_row_sums is not None:
            self._first_row_sums = arrays.to_device(self._first_row_sums, device)
        if self._accumulator is not None:
            self._accumulator.move(device)

    def for_one_batch(self) -> Pipeline:
        """An empty pipeline that reads its batch as this one would: on the same class axis, and as logits."""
        self.flush()
        # One batch of a multilabel task can look one-hot by chance, which is no reason to refuse it.
        pipeline = Pipeline(replace(self._config, one_hot_matters=False))
        pipeline._one_hot = copy.copy(self._one_hot)
        pipeline._class_axis = self._class_axis
        pipeline._invalid = self._invalid.without_errors()
        return pipeline

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return vars(self)

    def _sync_pooled(self, totals: UnitTotals, dataset: DatasetInfo, notes: dict[str, str]) -> SyncResult:
        """Every rank has all units, and evaluates them by itself."""
        aggregate = self._config.options.aggregate
        assert aggregate is not None
        units = totals.as_samples(dataset.input_format, aggregate, dataset.score_type)
        input_format = replace(pooled_format(dataset.input_format, dataset.score_type), groups=tuple(units.groups))
        pipeline = Pipeline(replace(self._config, options=replace(self._config.options, aggregate=None)))
        pipeline.drops_oversized_groups = self.drops_oversized_groups
        pipeline.add_saved(units, input_format)
        synced = pipeline.sync(Ranks.alone())
        assert synced is not None
        if totals.mixed_groups:
            notes[codes.GROUP_WITHIN_UNIT] = (
                f"There are no slices for {listed(sorted(totals.mixed_groups))}, because some units have samples with "
                "different values of it. With aggregate, a group needs one value for each unit."
            )
        without_slices = [*synced.oversized_groups, *sorted(totals.mixed_groups)]
        return replace(synced, notes=notes | synced.notes, oversized_groups=without_slices, aggregate=aggregate)

    def _read(
        self,
        preds: Any,
        target: Any,
        weights: Any,
        ids: Any,
        groups: Any,
        mask: Any,
        unit: Any,
        keep: Sequence[int] | None,
    ) -> RawBatch | None:
        """None if no sample is left."""
        raw = self._reader.read(preds, target, weights, ids, groups, mask, unit, self._class_axis)
        # Padding is dropped here. distributed/sampling/ finds it.
        if raw is not None and keep is not None:
            if not len(keep):
                return None
            raw = raw.keep_samples(keep)
        return raw

    def _accept(self, input_format: InputFormat, groups: dict[str, arrays.Array]) -> Accumulator:
        """Raise unless a batch fits the earlier ones. The first batch decides which states are kept."""
        accumulator = self._accumulator or self._new_accumulator(input_format)
        if input_format is not accumulator.input_format:
            if input_format != accumulator.input_format:
                raise ValueError(
                    f"This batch is {input_format}, but the earlier ones were {accumulator.input_format}. Give every "
                    "batch the same form, set task and num_classes if the shapes mislead, or call reset() between "
                    "datasets."
                )
            # The next batch most likely has this very object, which is quicker to compare.
            accumulator.input_format = input_format
        if groups and not self.drops_oversized_groups:
            # Values on a device are not read now. The sync checks them.
            on_cpu = {name: values for name, values in groups.items() if arrays.is_numpy(values)}
            seen = {name: self._group_values.get(name, set()) | distinct_values(on_cpu[name]) for name in on_cpu}
            check_slice_count(seen)
            self._group_values |= seen
        self._accumulator = accumulator
        return accumulator

    def _sync_needs_held_batches(self) -> bool:
        """Whether only the sync can tell which samples are repeats. A rank finds those among its own ids by itself."""
        assert self._accumulator is not None
        if self._accumulator.input_format.has_ids:
            return Ranks.connected() and Ranks().size > 1
        return self.holds_batches and self._accumulator.holds_all_batches

    def _prepare_memory_for_sync(self) -> None:
        """Finish what `update` could only begin, as it must not wait for the device."""
        if self._accumulator is None:
            return
        with self._errors_deferred():
            self._accumulator.held.wait_for_copies()
            self.memory_budget.enforce(self, self._config.options.max_score_bytes)
            self._accumulator.prepare_sync(self.memory_budget.bytes_of_others(self))

    def _oversized_group_notes(self, dataset: DatasetInfo) -> dict[str, str]:
        if not dataset.oversized_groups:
            return {}
        text = " ".join(dataset.oversized_groups.values())
        if not self.drops_oversized_groups:
            raise ValueError(text)
        return {codes.TOO_MANY_SLICES: f"{text} Until then there are no slices for it. All other results are complete."}

    def _new_accumulator(self, input_format: InputFormat) -> Accumulator:
        options = self._config.options
        if options.aggregate is None:
            return Accumulator(input_format, self._config.plan_states(input_format), options.max_score_bytes)
        self._config.plan_states(pooled_format(input_format))  # What does not fit the metrics raises now.
        return PoolingAccumulator(input_format, options.aggregate, options.max_score_bytes)

    @contextmanager
    def _errors_deferred(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Some states have the batch and others do not, so no number can be trusted until a reset.
            self.defer_error(f"A batch could not be added to the metrics: {describe_error(error)}")
            if not isinstance(error, Exception):
                raise

    def _check_and_accumulate(self, raw: RawBatch) -> None:
        assert self._accumulator is not None
        with np.errstate(all="ignore"):
            batch = arrays.with_fallback(lambda: self._check(raw), lambda: self._check(raw.to_host()))
            self._accumulator.add(batch, self._invalid, hold=self.holds_batches)
            if self.follows_mistakes:
                self._follow_mistakes(batch, self._accumulator)
        self.memory_budget.enforce(self, self._config.options.max_score_bytes)

    def _follow_mistakes(self, batch: Batch, accumulator: Accumulator) -> None:
        """Where the batches get ids, or are pooled, the accumulator finds the mistakes among those that it holds."""
        options = self._config.options
        if batch.scores is None or batch.ids is not None or options.save_predictions or options.aggregate:
            return
        if self._mistakes is None:
            self._mistakes = MistakesByPosition(accumulator.input_format, accumulator.plan)
        self._mistakes.add(batch, self._invalid.possible_score_types(accumulator.input_format))

    def _check(self, raw: RawBatch) -> Batch:
        """It works on copies of the counts, so that it can be repeated if the device runs out of memory."""
        assert self._accumulator is not None
        input_format = raw.layout.input_format
        invalid = self._invalid.copy()
        one_hot = replace(self._one_hot)
        samples_are_kept = self._accumulator.plan.needs_samples(multi_row=raw.layout.rows_per_sample > 1)
        batch = check_values(raw, invalid, samples_are_kept)
        one_hot.add(batch, raw.layout.one_hot_axes, input_format)
        if self._first_row_sums is None:
            self._first_row_sums = first_row_sums(batch, input_format.task)
        self._invalid = invalid
        self._one_hot = one_hot
        return batch

    def _summarize(self, tracker: Tracker | None) -> RankSummary:
        """Never raises: an error must reach the other ranks."""
        try:
            record = None if tracker is None else tracker.record()
            data = None
            if self._accumulator is not None:
                data = DataSummary.collect(self._accumulator, self._invalid, self._one_hot, self._first_row_sums)
        except Exception as error:
            text = f"Collecting the metrics' data failed with {describe_error(error)}. Reset and evaluate again."
            return RankSummary(self._deferred_error or text)
        return RankSummary(self._deferred_error, self._config.settings, record, data)
