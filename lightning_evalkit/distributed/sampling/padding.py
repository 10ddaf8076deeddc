"""Follows one pass over one loader on this rank, and drops the sample that the sampler repeated as padding."""

from collections.abc import Callable
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from lightning_evalkit.batches.contents import first_length, tensors_in
from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import coverage_warnings, row_hashes
from lightning_evalkit.distributed.sampling.coverage_check import check_coverage
from lightning_evalkit.distributed.sampling.late_pass import LatePass
from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan, plan_of
from lightning_evalkit.distributed.sampling.padding_check import PaddingCheck, StepValues
from lightning_evalkit.distributed.sampling.padding_rows import PaddingFinder
from lightning_evalkit.distributed.sampling.rank_record import PassCounts, RankRecord, describe_samples
from lightning_evalkit.distributed.sampling.recording import DrawnBatch, RecordedPass, latest_pass, planned_batches


class _CountedBatch(NamedTuple):
    # The recorded indices without the padding.
    indices: np.ndarray | None
    hashes: row_hashes.BatchHashes | None

    def without_padding(self, drawn: DrawnBatch) -> "_CountedBatch":
        if self.indices is None or drawn.size is None or drawn.padding is None:
            return self
        positions = np.delete(np.arange(drawn.size), drawn.padding)
        hashes = self.hashes
        if hashes is not None and hashes.samples is not None and len(hashes.samples) == drawn.size:
            hashes = hashes._replace(samples=hashes.samples[torch.from_numpy(positions)])
        return _CountedBatch(self.indices[positions], hashes)


class LoaderTracker:
    """Call `keep` or `skip` for each batch, in order. Then pass the tracker to `compute_report`.

    In `training`, whatever the sampler draws counts, also twice. `may_draw_again` lets a copy of the sampler be
    iterated, if the pass began before it could be recorded.
    """

    def __init__(
        self,
        loader: Any,
        ranks: Ranks,
        *,
        training: bool = False,
        may_draw_again: bool = True,
    ) -> None:
        self._may_draw_again = may_draw_again
        self._loader = loader
        self._training = training
        self._world_size = ranks.size
        self._recorded: RecordedPass | None = None
        self._counts = PassCounts()
        # The counts, and how many batches were in `_counted`.
        self._before_last_keep = self._counts, 0
        self._counted: list[_CountedBatch] = []
        self._steps_match_batches = True
        self._gather_hashes: row_hashes.GatherHashes | None = None
        # Of a stream's first two batches, which come from two workers.
        self._worker_hashes: dict[int, Any] = {}

    @cached_property
    def _plan(self) -> LoaderPlan:
        """Made at the first batch, when a custom sampler has shown its length."""
        return plan_of(self._loader)

    @cached_property
    def _planned_batches(self) -> list[DrawnBatch]:
        """For the batches that were not recorded."""
        return self._recorded.expected_batches if isinstance(self._recorded, LatePass) else planned_batches(self._plan)

    @property
    def _is_recorded(self) -> bool:
        return self._recorded is not None and not self._is_late

    @property
    def _is_late(self) -> bool:
        return isinstance(self._recorded, LatePass)

    @cached_property
    def _padding_finder(self) -> PaddingFinder:
        return PaddingFinder(self._plan)

    @cached_property
    def _padding_check(self) -> PaddingCheck:
        return PaddingCheck(self._plan, predictions_repeat=not self._training)

    @cached_property
    def _needs_hashes(self) -> bool:
        """Only the contents show whether the ranks read one dataset, or have a dataset each."""
        return self._world_size > 1 and not self._plan.is_sharded

    @property
    def position(self) -> int:
        """How many batches have passed."""
        return self._counts.batches

    @property
    def next_size(self) -> int | None:
        """The number of samples in the next batch, padding included, if it is known."""
        return None if self._plan.prebatched else self._next_batch().size

    @property
    def next_indices(self) -> np.ndarray | None:
        """Those of the next batch, if they were recorded. For a `Subset`, in the dataset that it was taken from."""
        indices = self._next_batch().indices
        dataset = getattr(self._loader, "dataset", None)
        if indices is None or not isinstance(dataset, Subset):
            return indices
        return np.array([dataset.indices[index] for index in indices.tolist()])

    @property
    def stream_batch_size(self) -> int | None:
        """The most samples in a batch of an `IterableDataset`, if the loader says it."""
        is_stream = isinstance(getattr(self._loader, "dataset", None), IterableDataset)
        return getattr(self._loader, "batch_size", None) if is_stream else None

    @property
    def has_ended(self) -> bool:
        """Whether the loader has given all its batches. Any further ones are from a new pass."""
        num_batches = self._num_batches()
        return num_batches is not None and self.position >= num_batches

    @property
    def may_repeat_samples(self) -> bool:
        """Whether the batches should be held to the end, so that each recorded index can count once."""
        return self._plan.has_custom_sampler and self._plan.indices_can_be_ids and not self._training

    def before_step(self) -> None:
        """Take note of the running pass, before a step can begin another one to look at examples."""
        if self._recorded is None and not self.position:
            self._recorded = latest_pass(self._loader)

    def keep(
        self,
        num_rows: int,
        *,
        target: Any = None,
        preds: Any = None,
        ids: Any = None,
        batch: Any = None,
        can_drop: Callable[[], bool] = lambda: True,
    ) -> list[int] | None:
        """The positions that count among the next batch's `num_rows` predictions. None means all of them.

        `can_drop` tells whether the batches so far are still held, so that the sync can drop a repeated sample.
        """
        counts = self._counts
        self._before_last_keep = counts, len(self._counted)
        drawn = self._next_batch()
        has_nothing_to_keep = drawn.padding is None and drawn.indices is None and not self._needs_hashes
        if has_nothing_to_keep and counts.rows and num_rows == drawn.size:
            # The common case, which must cost microseconds.
            self._counts = counts.after_plain_batch(num_rows)
            return None

        num_samples = self._batch_size(drawn, num_rows, batch)
        has_tokens = num_rows > num_samples or (num_rows < num_samples and _is_time_first(preds, target, num_samples))
        step = StepValues(preds, target, batch, num_samples, num_rows)
        counted = _CountedBatch(drawn.indices, self._hash(drawn, step, ids is not None))
        if batch is None:
            batch = drawn.batch
            step = step if self._is_late else step._replace(batch=batch)
        if not counts.batches:
            self._padding_check.note_first_batch(step)
        missing_rows = max(num_samples - num_rows, 0)
        if self._plan.prebatched and drawn.size is not None:
            num_samples = drawn.size

        # Tokens that kept their sample axis are no flattened ones, whatever the earlier batches had.
        has_sample_axis = getattr(target, "ndim", 0) > 2
        had_other_rows = (counts.flattened or counts.missing_rows) and not has_sample_axis
        rows_are_samples = num_rows == drawn.size and not had_other_rows

        kept = None
        finder = self._padding_finder
        is_certain = drawn.padding is not None and not drawn.padding_is_guess
        if not is_certain and (self._plan.has_padding or (rows_are_samples and not self._training)):
            finder.remember(drawn, target, ids, batch, rows_are_samples)
        has_ids = ids is not None
        if drawn.padding is not None and not self._sync_will_find_padding(drawn, has_ids, rows_are_samples, can_drop):
            may_be_masked = rows_are_samples and not (counts.rows or has_sample_axis)
            padding_rows = finder.find(drawn, num_rows, target, ids, batch, None if may_be_masked else rows_are_samples)
            if padding_rows is None:
                counts = counts._replace(padding_warning=coverage_warnings.ROWS_UNMATCHED)
            else:
                self._padding_check.note_dropped(drawn, step, finder.position, padding_rows, not counts.batches)
                kept = np.delete(np.arange(num_rows), list(padding_rows)).tolist()
                num_samples -= 1
                missing_rows = max(num_samples - len(kept), 0)
                counted = counted.without_padding(drawn)
                counts = counts._replace(padding_dropped=True)

        if counted.indices is not None or counted.hashes is not None:
            self._counted.append(counted)
        self._counts = counts._replace(
            batches=counts.batches + 1,
            samples=counts.samples + num_samples,
            rows=counts.rows + num_rows,
            missing_rows=counts.missing_rows + missing_rows,
            flattened=counts.flattened or has_tokens,
            has_ids=has_ids,
        )
        return kept

    def skip(self) -> None:
        """The next batch does not count."""
        self._next_batch()
        self._counts = self._counts._replace(batches=self.position + 1, warning=coverage_warnings.SKIPPED)

    def undo(self) -> None:
        """Take back the last `keep`."""
        self._counts, num_counted = self._before_last_keep
        del self._counted[num_counted:]

    def lose_track(self, cause: str) -> None:
        """The steps no longer match the loader's batches one to one."""
        self._steps_match_batches = False
        if self._plan.has_padding:
            self._counts = self._counts._replace(padding_warning=coverage_warnings.padding_not_found(cause))

    def stop_short(self) -> None:
        """The pass has reached a limit on the number of batches. Not every loader can show that by itself."""
        self._counts = self._counts._replace(reached_limit=True)

    def record(self) -> RankRecord:
        """What the other ranks need to know of this pass."""
        self._check_updates_match_batches()
        plan = self._plan
        counts = self._counts
        is_unconfirmed = False
        finder = self._padding_finder
        if counts.padding_dropped:
            if finder.position_is_contradicted(not (counts.flattened or counts.missing_rows), counts.batches):
                counts = counts._replace(padding_warning=coverage_warnings.ORDER_UNCONFIRMED)
            else:
                is_unconfirmed = self._padding_check.padded_batch.is_redrawn or not finder.confirms_position()
        first_hashes = self._worker_hashes.get(0)
        if first_hashes is not None and first_hashes == self._worker_hashes.get(1):
            counts = counts._replace(warning=coverage_warnings.WORKERS_REPEAT)
        position_is_unknown = plan.sizes is None or (not self._is_recorded and plan.may_pad_anywhere)
        if plan.has_padding and position_is_unknown and not (counts.padding_dropped or counts.padding_warning):
            counts = counts._replace(padding_may_count=True)

        indices = self._counted_indices()
        # Keys of other types are compared as text, and two of them may print alike.
        has_integer_indices = indices is not None and indices.dtype.kind == "i"
        order_is_known = not (counts.padding_warning or is_unconfirmed)
        rows_are_samples = has_integer_indices and order_is_known and self._rows_are_samples()
        hashes = [batch.hashes for batch in self._counted if batch.hashes is not None]
        sample_hashes = None
        if hashes and all(batch.samples is not None for batch in hashes):
            sample_hashes = torch.cat([batch.samples.cpu() for batch in hashes]).numpy()  # type: ignore[union-attr]
        all_hashes = sample_hashes if self._is_late and plan.any_rank_has_padding else None
        by_tensor = zip_longest(*(batch.tensors for batch in hashes))
        tensor_hashes = [int(sum(part for part in parts if part is not None)) for parts in by_tensor]
        return RankRecord(
            counts=counts,
            planned_batches=None if plan.sizes is None else len(plan.sizes),
            dataset_length=plan.dataset_length,
            expected_samples=plan.expected_samples,
            prebatched=plan.prebatched,
            samples=describe_samples(plan, getattr(self._loader, "dataset", None), indices, self._world_size),
            rows_are_samples=rows_are_samples,
            content_hash=0 if sample_hashes is None else int(sample_hashes.sum()),
            tensor_hashes=tensor_hashes,
            sample_hashes=sample_hashes if rows_are_samples else None,
            gather_hashes=self._gather_hashes,
            padding=self._padding_check.record(is_unconfirmed, finder.result_confirms_position(), all_hashes),
            is_late=self._is_late,
        )

    def check_coverage(
        self, records: list[RankRecord], distinct_ids: int | None, can_drop: bool = False
    ) -> CoverageResult:
        """Whether the ranks covered the dataset, from the `record` of each."""
        return check_coverage(records, distinct_ids, can_drop)

    def _next_batch(self) -> DrawnBatch:
        position = self.position
        if not position:
            self.before_step()
            if self._recorded is None and self._may_draw_again and self._plan.has_sampler:
                self._recorded = LatePass(self._loader, self._plan)
        if not self._steps_match_batches:
            return DrawnBatch()
        if self._recorded is not None and position < len(self._recorded.batches):
            return self._recorded.batches[position]
        return self._planned_batches[position] if position < len(self._planned_batches) else DrawnBatch()

    def _sync_will_find_padding(
        self, drawn: DrawnBatch, has_ids: bool, rows_are_samples: bool, can_drop: Callable[[], bool]
    ) -> bool:
        """Where the padding's position is not certain, the ids or the indices of all ranks can show it."""
        if drawn.is_redrawn and has_ids:
            return True
        if not (drawn.padding_is_guess and can_drop()):
            return False
        return has_ids or (rows_are_samples and self._indices_follow_rows())

    def _num_batches(self) -> int | None:
        if self._recorded is not None and self._recorded.is_complete:
            return self._recorded.num_drawn
        return None if self._plan.sizes is None else len(self._plan.sizes)

    def _batch_size(self, drawn: DrawnBatch, num_rows: int, batch: Any) -> int:
        """The number of samples. Where neither the sampler nor the batch shows it, each row is one."""
        if drawn.size is not None and not self._plan.prebatched:
            return drawn.size
        full_size = self._plan.stream_batch_size
        if full_size is None or num_rows == full_size:
            return num_rows
        if num_rows > full_size:
            return min(first_length(batch, num_rows), full_size)
        lengths = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
        return full_size if lengths == {full_size} else num_rows

    def _hash(self, drawn: DrawnBatch, step: StepValues, has_ids: bool) -> row_hashes.BatchHashes | None:
        """Keep what will show gathered outputs, and ranks or workers that read the same samples."""
        preds, target, batch, num_samples, _ = step
        is_only_padding = drawn.padding is not None and drawn.size == 1
        if self._world_size > 1 and not self.position and not is_only_padding:
            size = self.next_size or first_length(batch, num_samples)
            self._gather_hashes = row_hashes.gather_hashes(batch, size, preds, target, self._world_size)
        if has_ids:
            return None
        if self._plan.stream_workers > 1 and self.position < 2:
            self._worker_hashes[self.position] = row_hashes.distinctive_hashes(batch, num_samples, preds, target)
        return row_hashes.batch_hashes(batch, step.num_hashed, preds, target) if self._needs_hashes else None

    def _check_updates_match_batches(self) -> None:
        counts = self._counts
        sizes = self._plan.sizes
        if self._recorded is not None and not self._is_late:
            sizes = [drawn.size or 0 for drawn in self._recorded.batches]
        if sizes is None or not self._steps_match_batches:
            return
        were_joined = counts.flattened and counts.batches < len(sizes) and counts.rows == sum(sizes)
        if were_joined:
            self._counts = counts._replace(batches=len(sizes), samples=counts.rows, flattened=False)
        if were_joined or counts.batches > len(sizes):
            self.lose_track("update() was not called once for each batch of one pass")

    def _counted_indices(self) -> np.ndarray | None:
        """In the order of the batches. None unless all were recorded. For a late pass they are sorted."""
        if isinstance(self._recorded, LatePass):
            padded = self._padding_check.padded_batch if self._counts.padding_dropped else DrawnBatch()
            return self._recorded.indices_without(padded)
        parts = [batch.indices for batch in self._counted if batch.indices is not None]
        if not parts or len(parts) < len(self._counted) or not self._steps_match_batches:
            return None
        return np.concatenate(parts)

    def _rows_are_samples(self) -> bool:
        """Whether the rows that count are known to be the recorded indices, one by one."""
        counts = self._counts
        has_other_rows = counts.flattened or counts.missing_rows or self._plan.prebatched
        return not (counts.has_ids or has_other_rows) and self._indices_follow_rows()

    def _indices_follow_rows(self) -> bool:
        """Whether the indices were recorded, and nothing so far may have reordered their samples."""
        return self._is_recorded and not self._training and self._padding_finder.keeps_order()


def _is_time_first(preds: Any, target: Any, num_samples: int) -> bool:
    """Whether the samples lie along the second axis of token labels."""
    are_tensors = isinstance(preds, Tensor) and isinstance(target, Tensor)
    return are_tensors and preds.ndim > target.ndim > 1 and target.shape[1] == num_samples
