"""Follows one pass over one loader on this rank, and drops the sample that the sampler repeated as padding."""

from itertools import zip_longest
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import row_hashes
from lightning_evalkit.distributed.sampling.coverage_check import STOPPED_EARLY, check_coverage
from lightning_evalkit.distributed.sampling.loader_plan import padding_not_found, plan_of
from lightning_evalkit.distributed.sampling.rank_record import PassCounts, RankRecord
from lightning_evalkit.distributed.sampling.repeated_sample import BatchExcerpt

SKIPPED = "the step gave no predictions for some batches"
UNMATCHED = (
    "a batch that holds a sample repeated by the sampler was left out, because its rows could not be matched to its "
    "samples (keep the samples along the first axis and in the batch's order, or return ids)"
)
WORKERS_REPEAT = (
    "the first two batches are equal, so each worker seems to yield the whole IterableDataset, and every sample "
    "counts once per worker (split the data by torch.utils.data.get_worker_info(), or return ids)"
)


class LoaderTracker:
    """Call `keep` or `skip` for each batch, in order. Then pass the tracker to `compute_report`.

    Training counts whatever its sampler draws. So with `strict=False`, samples that may count twice are a note in
    the report and not an error.
    """

    def __init__(self, loader: Any, ranks: Ranks, *, strict: bool = True) -> None:
        plan = plan_of(loader)
        self.plan = plan
        self._dataset = getattr(loader, "dataset", None)
        self._strict = strict
        self._world_size = ranks.size
        self._is_distributed = ranks.size > 1
        self._unsupported_reason = plan.unsupported_reason
        self._counts = PassCounts()
        self._gather_hashes: row_hashes.GatherHashes | None = None
        self._first_sample: BatchExcerpt | None = None
        self._padded: BatchExcerpt | None = None
        self._fingerprint: list[Tensor] = []
        self._before_last_keep = (self._counts, self._fingerprint)
        self._first_labels: list[Tensor] = []
        # Only the contents show whether the ranks read one dataset, or have a dataset each.
        self._needs_fingerprint = self._is_distributed and plan.distributed_sampler is None
        # A collate function may sort its batch. Then the padding is not where the sampler put it.
        self._custom_collate = getattr(loader, "collate_fn", default_collate) is not default_collate
        is_sharded = self._is_distributed and plan.distributed_sampler is not None
        # The hashes of the rows of a few batches, by the batch's position.
        self._hashes: dict[int, Tensor | None] = {}
        if is_sharded and self._custom_collate and not plan.prebatched:
            self._hashes[0] = None
            if plan.padding:
                self._hashes[plan.padding[0]] = None
        elif plan.workers > 1:
            self._hashes = {0: None, 1: None}

    @property
    def position(self) -> int:
        """How many batches have passed."""
        return self._counts.batches

    @property
    def next_size(self) -> int | None:
        """The number of samples in the next batch, padding included, if it is known."""
        sizes = self.plan.sizes
        position = self._counts.batches
        if sizes and position < len(sizes) and not self.plan.prebatched:
            return sizes[position]
        return None

    @property
    def next_padding(self) -> int | None:
        """Which sample of the next batch is padding, if any is."""
        padding = self.plan.padding
        return padding[1] if padding and padding[0] == self._counts.batches else None

    def keep(
        self, rows: int, has_ids: bool, target: Any = None, batch: Any = None, preds: Any = None
    ) -> list[int] | None:
        """The positions that count among the next batch's `rows` predictions. None means all of them.

        Give `target` and `preds`, and the loader's `batch` if it is at hand. Without them, a loader that every rank
        reads in full looks the same as a dataset per rank, and gets a warning.
        """
        plan = self.plan
        counts = self._counts
        self._before_last_keep = (counts, self._fingerprint)
        size = self._batch_size(rows, batch)
        samples = rows if size is None else size
        has_tokens = rows > samples or (rows < samples and row_hashes.is_time_first(preds, target, samples))
        flattened = counts.flattened or has_tokens
        missing = max(samples - rows, 0)
        if self._is_distributed and not counts.batches and (samples > 1 or self.next_padding is None):
            length = _first_length(batch, rows) if size is None else size
            self._gather_hashes = row_hashes.gather_hashes(batch, length, preds, target, self._world_size)
        self._observe(samples, has_ids, target, batch, preds)
        if plan.prebatched and plan.sizes and counts.batches < len(plan.sizes):
            samples = plan.sizes[counts.batches]

        kept: list[int] | None = None
        cause = counts.cause
        # With ids, the repeated sample is removed later, by its id.
        padding = None if has_ids else self.next_padding
        if padding is not None:
            if samples > 1 and not missing and self._in_sample_order(target, batch, samples, flattened):
                self._padded = self._excerpt(padding, samples, preds, target, has_ids)
                rows_per_sample = rows // samples
                kept = [*range(padding * rows_per_sample), *range((padding + 1) * rows_per_sample, rows)]
                samples -= 1
            else:  # The batch is all padding, or the padding's rows cannot be found.
                if samples != 1:
                    cause = UNMATCHED
                kept = []
                samples = 0
                missing = 0
        self._counts = PassCounts(
            batches=counts.batches + 1,
            samples=counts.samples + samples,
            rows=counts.rows + rows,
            flattened=flattened,
            has_ids=has_ids,
            cause=cause,
            missing=counts.missing + missing,
        )
        return kept

    def skip(self, cause: str = SKIPPED) -> None:
        """The next batch does not count."""
        self._counts = self._counts._replace(batches=self.position + 1, cause=cause)

    def undo(self) -> None:
        """Take back the last `keep`."""
        self._counts, self._fingerprint = self._before_last_keep

    def lose_track(self, cause: str) -> None:
        """The steps no longer match the loader's batches one to one."""
        if self.plan.padding and self._unsupported_reason is None:
            self._unsupported_reason = padding_not_found(cause)

    def stop_short(self) -> None:
        """A limit on the number of batches ended the pass. An `IterableDataset` cannot show that by itself."""
        if self.plan.batches is None:
            self._counts = self._counts._replace(cause=f"a limit ended the pass ({STOPPED_EARLY})")

    def record(self) -> RankRecord:
        """What the other ranks need to know of this pass."""
        plan = self.plan
        seen = self._counts
        if plan.sizes is not None:
            batches_were_joined = seen.flattened and seen.batches < len(plan.sizes) and seen.rows == sum(plan.sizes)
            if batches_were_joined or seen.batches > len(plan.sizes):
                self.lose_track("predictions were not given once for each batch of one pass")
        hashes = {position: rows.tolist() for position, rows in self._hashes.items() if rows is not None}
        if plan.workers > 1 and 0 in hashes and hashes[0] == hashes.get(1):
            seen = seen._replace(cause=WORKERS_REPEAT)
        return RankRecord.of(
            plan,
            self._dataset,
            self._is_distributed,
            seen=seen,
            unsupported_reason=self._unsupported_reason,
            fingerprint=[int(part) for part in self._fingerprint],
            first_rows=hashes.get(0, []),
            padded_rows=hashes.get(plan.padding[0], []) if plan.padding else [],
            first_sample=None if self._first_sample is None else self._first_sample.on_host(),
            padded=None if self._padded is None else self._padded.on_host(),
            custom_collate=self._custom_collate,
            gather_hashes=self._gather_hashes,
        )

    def check_coverage(self, records: list[RankRecord], distinct_ids: int | None) -> CoverageResult:
        """Whether the ranks covered the dataset, from the `record` of each."""
        return check_coverage(records, distinct_ids, self._strict)

    def _batch_size(self, rows: int, batch: Any) -> int | None:
        """The number of samples in this batch, if the sampler or the batch shows it."""
        size = self.next_size
        limit = self.plan.max_batch_size
        if size is not None or limit is None or rows == limit:
            return size
        if rows > limit:
            return min(_first_length(batch, rows), limit)
        lengths = {len(tensor) for tensor in row_hashes.tensors_in(batch)}
        return limit if lengths == {limit} else None

    def _observe(self, samples: int, has_ids: bool, target: Any, batch: Any, preds: Any) -> None:
        """Keep what will show reordered rows, and ranks or workers that read the same samples."""
        plan = self.plan
        position = self._counts.batches
        if plan.first_sample and plan.first_sample[0] == position:
            self._first_sample = self._excerpt(plan.first_sample[1], samples, preds, target, has_ids)
        if plan.padding and position == 0 and isinstance(target, Tensor):
            self._first_labels = row_hashes.labels(target, batch)
        if has_ids:
            return
        if position in self._hashes and plan.workers > 1:
            self._hashes[position] = row_hashes.sample_hashes(batch, samples, preds, target)
        elif position in self._hashes:
            self._hashes[position] = row_hashes.row_hashes(batch, samples)
        if self._needs_fingerprint:
            parts = row_hashes.fingerprint(batch, samples, preds, target)
            self._fingerprint = [a + b for a, b in zip_longest(self._fingerprint, parts, fillvalue=0)]  # type: ignore[misc]

    def _excerpt(self, row: int, samples: int, preds: Any, target: Any, has_ids: bool) -> BatchExcerpt | None:
        if has_ids or not self._is_distributed or self.plan.prebatched or self.plan.first_sample is None:
            return None
        # In training the weights change, so a sample's two predictions differ.
        return BatchExcerpt.of(row, samples, preds if self._strict else None, target)

    def _in_sample_order(self, target: Any, batch: Any, samples: int, flattened: bool) -> bool:
        """Whether the rows follow the batch's samples. It reads values from the device, for one batch of a pass."""
        if not isinstance(target, Tensor):
            return not flattened
        if flattened:
            return row_hashes.is_flattened_by_sample(target, batch, samples)
        # The last batch may be too small to show that the step sorts, so the first is checked as well.
        both_batches = [self._first_labels, row_hashes.labels(target, batch)]
        return not any(row_hashes.is_reordered(*labels) for labels in both_batches if labels)


def _first_length(batch: Any, default: int) -> int:
    """The length of the batch's first tensor."""
    tensor = next(row_hashes.tensors_in(batch), None)
    return default if tensor is None else len(tensor)
