"""The way of the data, from the arguments of `update` to the states of the whole dataset.

    update: read -> drop padding -> buffer -> check values -> accumulate
    sync:   exchange summaries -> drop repeated ids -> accumulate what was held -> merge the ranks' states

With `aggregate`, what accumulates and is merged are the totals of each unit. The units then go this way as samples.

`MistakeFollower` goes along for the mistakes without ids and for their inputs, and changes no metric.

Metric modules, `Evaluator` and `EvalCallback` all go this way. No stage calls an earlier one: this file calls each.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lightning_evalkit import arrays
from lightning_evalkit.distributed.coverage import CoverageResult, Tracker
from lightning_evalkit.distributed.mistake_follower import MistakeFollower, SampleNames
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
from lightning_evalkit.distributed.sync import failures_shared, sync_states, sync_units
from lightning_evalkit.inputs.batch import Batch
from lightning_evalkit.inputs.buffer import BatchBuffer
from lightning_evalkit.inputs.checks import check_values
from lightning_evalkit.inputs.conversion import accelerator_of, to_host
from lightning_evalkit.inputs.format import InputFormat
from lightning_evalkit.inputs.invalid_values import NOT_PROBABILITY, InvalidValueCounts
from lightning_evalkit.inputs.one_hot import OneHotCheck
from lightning_evalkit.inputs.reader import InputReader, RawBatch, UpdateArguments
from lightning_evalkit.inputs.row_sums import first_row_sums
from lightning_evalkit.messages import describe_error, listed
from lightning_evalkit.options import Options
from lightning_evalkit.progress import progress
from lightning_evalkit.report import codes
from lightning_evalkit.states.accumulator import Accumulator, DatasetInfo
from lightning_evalkit.states.memory_budget import MemoryBudget
from lightning_evalkit.states.plan import StatePlan
from lightning_evalkit.states.pooling_accumulator import PoolingAccumulator, pooled_format
from lightning_evalkit.states.slices import check_slice_count, distinct_values, without_slices_note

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
        # If True, a group with too many or missing values gets a warning and no slices, instead of an error.
        self.allows_unsliced_groups = False
        # Pipelines that are given the same budget keep within `max_score_bytes` together.
        self.memory_budget = MemoryBudget()
        self.frees_memory_first = False
        self.mistakes = MistakeFollower(config.options)
        self.reset()

    def reset(self) -> None:
        self._class_axis: int | None = None
        self._group_values: dict[str, set[str]] = {}
        self._buffer = BatchBuffer(self._config.options.max_score_bytes)
        self._invalid = InvalidValueCounts()
        self._one_hot = OneHotCheck()
        self._first_row_sums: arrays.Array | None = None
        self._accumulator: Accumulator | None = None
        self.mistakes.reset()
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
        *,
        mask: Any = None,
        unit: Any = None,
        inputs: Any = None,
        keep: Sequence[int] | None = None,
    ) -> None:
        """Add a batch without waiting for the device. If this raises, nothing has changed.

        `keep` holds the positions of the samples that are not a sampler's padding. None keeps all. What `mask`
        leaves out is treated like `ignore_index`: it still is a sample, but no metric counts it. `inputs` has
        one item for each sample, padding included.
        """
        if torch.compiler.is_compiling():
            uncompiled = torch.compiler.disable(self.update)
            uncompiled(preds, target, weights, ids, groups, mask=mask, unit=unit, inputs=inputs, keep=keep)
            return

        arguments = (preds, target, weights, ids, groups, mask, unit)
        try:
            whole, raw = self._read(arguments, keep)
            device = None
        except RuntimeError as error:
            if not arrays.is_device_limit(error):
                raise
            whole, raw = self._read(tuple(map(to_host, arguments)), keep)
            device = accelerator_of(preds, target)
        if whole is None or raw is None:
            return
        if inputs is not None or self.mistakes.has_inputs:
            inputs = self.mistakes.read_inputs(inputs, whole.num_samples, is_first_batch=self._accumulator is None)

        accumulator = self._accept(raw.layout.input_format, raw.groups)
        self.device = device or raw.layout.device
        self._class_axis = raw.layout.class_axis or self._class_axis
        if inputs is not None:
            self.mistakes.add_with_inputs(raw, accumulator.mistake_plan, inputs, keep)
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
        notes = repeats.notes_after(coverage.notes) | self._unsliced_group_notes(dataset)
        notes |= check_first_rows(counted, accumulator.plan, dataset.score_type, self._config.one_hot_matters)

        held = progress(accumulator.held, len(accumulator.held), "Counting samples")
        batches = repeats.drop(held, ranks.rank)
        batches = coverage.drop_repeats(batches, ranks.rank, adds_ids=accumulator.plan.save_predictions)
        own_data = summaries[ranks.rank].data
        names = SampleNames.find(ranks, coverage, repeats, own_data.ids if own_data else None, tracker is not None)
        if isinstance(accumulator, PoolingAccumulator):
            synced = self._sync_pooled(ranks, accumulator, batches, dataset, notes)
        else:
            with failures_shared(ranks):
                local = accumulator.finish(batches, dataset)
                local = replace(local, mistakes=local.mistakes or self.mistakes.listed(names, dataset.score_type))
            finished = replace(dataset, score_type=local.score_type)
            synced = sync_states(ranks, local, accumulator.plan, finished, coverage, notes)

        inputs = [summary.inputs for summary in summaries if summary.inputs]
        return self.mistakes.sync_inputs(ranks, synced, inputs, names, dataset.score_type) if inputs else synced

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

    def holds_all_batches(self) -> bool:
        """Whether all batches so far are still in memory or in the temporary file, and not only counted."""
        self.flush()  # Only then does it show whether they have room.
        return self._accumulator is None or self._accumulator.holds_all_batches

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
        pipeline.mistakes.decode = self.mistakes.decode
        pipeline._invalid = self._invalid.without_errors()
        return pipeline

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return vars(self)

    def _sync_pooled(
        self,
        ranks: Ranks,
        accumulator: PoolingAccumulator,
        batches: Iterable[Batch],
        dataset: DatasetInfo,
        notes: dict[str, str],
    ) -> SyncResult:
        """Every rank gets all units, and evaluates them by itself."""
        with failures_shared(ranks):
            own_totals = accumulator.unit_totals(batches, dataset.score_type)
        totals = sync_units(ranks, own_totals)
        aggregate = self._config.options.aggregate
        assert aggregate is not None
        units = totals.as_samples(dataset.input_format, aggregate, dataset.score_type)
        input_format = replace(pooled_format(dataset.input_format, dataset.score_type), groups=tuple(units.groups))
        pipeline = Pipeline(replace(self._config, options=replace(self._config.options, aggregate=None)))
        pipeline.allows_unsliced_groups = self.allows_unsliced_groups
        pipeline.add_saved(units, input_format)
        synced = pipeline.sync(Ranks.alone())
        assert synced is not None
        if totals.mixed_groups:
            notes[codes.GROUP_WITHIN_UNIT] = (
                f"There are no slices for {listed(sorted(totals.mixed_groups))}, because some units have samples with "
                "different values of it. With aggregate, a group needs one value for each unit."
            )
        without_slices = [*synced.unsliced_groups, *sorted(totals.mixed_groups)]
        return replace(synced, notes=notes | synced.notes, unsliced_groups=without_slices, aggregate=aggregate)

    def _read(self, arguments: UpdateArguments, keep: Sequence[int] | None) -> tuple[RawBatch | None, RawBatch | None]:
        """The whole batch, and its samples in `keep`. None stands for no samples."""
        whole = self._reader.read(arguments, self._class_axis)
        if whole is None or keep is None:
            return whole, whole
        # Padding is dropped here. distributed/sampling/ finds it.
        return whole, whole.keep_samples(keep) if len(keep) else None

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
        if groups and not self.allows_unsliced_groups:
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

    def _unsliced_group_notes(self, dataset: DatasetInfo) -> dict[str, str]:
        if not dataset.unsliced_groups:
            return {}
        if not self.allows_unsliced_groups:
            raise ValueError(" ".join(dataset.unsliced_groups.values()))
        return {codes.TOO_MANY_SLICES: without_slices_note(dataset.unsliced_groups.values())}

    def _new_accumulator(self, input_format: InputFormat) -> Accumulator:
        options = self._config.options
        if options.aggregate is None:
            return Accumulator(input_format, self._config.plan_states(input_format), options.max_score_bytes)
        plan_of_units = self._config.plan_states(pooled_format(input_format))
        return PoolingAccumulator(input_format, plan_of_units, options.aggregate, options.max_score_bytes)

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
            self.mistakes.add(batch, self._accumulator.input_format, self._accumulator.plan, self._invalid)
        self.memory_budget.enforce(self, self._config.options.max_score_bytes)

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
        return RankSummary(self._deferred_error, self._config.settings, record, data, self.mistakes.summary())
