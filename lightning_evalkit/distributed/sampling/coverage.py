"""Follows one pass over one loader on this rank."""

from itertools import zip_longest
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.ranks import Ranks
from lightning_evalkit.distributed.sampling import rows as evidence
from lightning_evalkit.distributed.sampling.census import STOPPED_EARLY, judge
from lightning_evalkit.distributed.sampling.plan import plan_of
from lightning_evalkit.distributed.sampling.share import Share, Tally
from lightning_evalkit.distributed.sampling.twins import Glimpse

SKIPPED = "the step gave no predictions for some batches"
UNMATCHED = (
    "a batch with the sampler's padding was left out, as its rows could not be matched to its samples "
    "(keep the samples along the first axis and in the batch's order, or return ids)"
)
WORKERS_REPEAT = (
    "the first two batches are equal, so each worker seems to yield the whole IterableDataset and every "
    "sample counts that often (split it by torch.utils.data.get_worker_info(), or return ids)"
)


class LoaderTracker:
    """Call `keep` or `skip` for each batch in order, then give this to `MetricCollection.compute` as its census.

    Training counts whatever its sampler draws, so with `strict=False` a doubt is a note and no error.
    """

    def __init__(self, loader: Any, ranks: Ranks, *, strict: bool = True) -> None:
        self.plan = plan = plan_of(loader)
        self._dataset = getattr(loader, "dataset", None)
        self._strict, self._shared, self._doubt = strict, ranks.size > 1, plan.doubt
        self._world = ranks.size
        self._tally = Tally()
        self._gathering: evidence.Gathering | None = None
        self._opening: Glimpse | None = None
        self._padded: Glimpse | None = None
        self._fingerprint: list[Tensor] = []
        self._before = self._tally, self._fingerprint
        self._first_labels: list[Tensor] = []
        # Only their contents tell ranks that read one dataset from ranks that have a dataset each.
        self._fingerprints = self._shared and plan.dealer is None
        # A collate function may sort its batch. Then the padding is not where the sampler put it.
        self._custom = custom = getattr(loader, "collate_fn", default_collate) is not default_collate
        traces_padding = self._shared and custom and plan.dealer is not None and not plan.prebatched
        # The batches whose rows are hashed -> those hashes.
        self._traced: dict[int, Tensor | None] = {}
        if traces_padding:
            self._traced = dict.fromkeys([0, *(plan.padding or ())[:1]])
        elif plan.workers > 1:
            self._traced = dict.fromkeys([0, 1])

    @property
    def position(self) -> int:
        """How many batches have passed."""
        return self._tally.batches

    @property
    def next_size(self) -> int | None:
        """The samples in the next batch, padding included, where that is known."""
        sizes, position = self.plan.sizes, self._tally.batches
        return sizes[position] if sizes and position < len(sizes) and not self.plan.prebatched else None

    @property
    def next_padding(self) -> int | None:
        padding = self.plan.padding
        return padding[1] if padding and padding[0] == self._tally.batches else None

    def keep(
        self, rows: int, has_ids: bool, target: Any = None, batch: Any = None, preds: Any = None
    ) -> list[int] | None:
        """The positions among the next batch's `rows` predictions that count; None for all of them.

        Give `target` and `preds`, and the loader's `batch` if it is at hand. Without them, a loader that
        every rank reads in full cannot be told from a dataset per rank, and gets a warning.
        """
        plan, old = self.plan, self._tally
        self._before = old, self._fingerprint
        size = self.next_size
        if size is None and plan.most is not None and rows > plan.most:
            size = min(len(next(evidence.tensors_in(batch), range(rows))), plan.most)
        elif size is None and plan.most is not None and rows < plan.most:
            size = plan.most if {len(own) for own in evidence.tensors_in(batch)} == {plan.most} else None
        samples = rows if size is None else size
        tokens = rows > samples or (rows < samples and evidence.is_time_first(preds, target, samples))
        flattened, kept, cause, missing = old.flattened or tokens, None, old.cause, max(samples - rows, 0)
        if self._shared and not old.batches and (samples > 1 or self.next_padding is None):
            own = len(next(evidence.tensors_in(batch), range(rows))) if size is None else size
            self._gathering = evidence.gathering(batch, own, preds, target, self._world)
        if plan.opening and plan.opening[0] == old.batches:
            self._opening = self._glimpse(plan.opening[1], samples, preds, target, has_ids)
        if not has_ids and (self._fingerprints or old.batches in self._traced):
            self._take_evidence(samples, target, batch, preds)
        if plan.padding and not old.batches and isinstance(target, Tensor):
            self._first_labels = evidence.labels(target, batch)
        if plan.prebatched and plan.sizes and old.batches < len(plan.sizes):
            samples = plan.sizes[old.batches]
        if plan.padding and plan.padding[0] == old.batches and not has_ids:
            if samples == 1:
                kept, samples, missing = [], 0, 0
            elif not missing and self._in_sample_order(target, batch, samples, flattened):
                self._padded = self._glimpse(plan.padding[1], samples, preds, target, has_ids)
                each, padding = rows // samples, plan.padding[1]
                kept, samples = [*range(padding * each), *range((padding + 1) * each, rows)], samples - 1
            else:
                kept, samples, missing, cause = [], 0, 0, UNMATCHED
        self._tally = Tally(
            old.batches + 1, old.samples + samples, old.rows + rows, flattened, has_ids, cause, old.missing + missing
        )
        return kept

    def _glimpse(self, row: int, samples: int, preds: Any, target: Any, has_ids: bool) -> Glimpse | None:
        if has_ids or not self._shared or self.plan.prebatched or self.plan.opening is None:
            return None
        # In training the weights change, so a sample's two predictions differ.
        return Glimpse.of(row, samples, preds if self._strict else None, target)

    def _in_sample_order(self, target: Any, batch: Any, samples: int, flattened: bool) -> bool:
        """Reads values from the device, for one batch of a pass."""
        if not isinstance(target, Tensor):
            return not flattened
        if flattened:
            return evidence.is_flattened_by_sample(target, batch, samples)
        # The last batch may be too small to show that the step sorts, so the first is asked as well.
        labels = [self._first_labels, evidence.labels(target, batch)]
        return not any(evidence.is_reordered(*own) for own in labels if own)

    def _take_evidence(self, samples: int, target: Any, batch: Any, preds: Any) -> None:
        if self.position in self._traced and self.plan.workers > 1:
            self._traced[self.position] = evidence.sample_hashes(batch, samples, preds, target)
        elif self.position in self._traced:
            self._traced[self.position] = evidence.row_hashes(batch, samples)
        if self._fingerprints:
            parts = evidence.fingerprint(batch, samples, preds, target)
            self._fingerprint = [a + b for a, b in zip_longest(self._fingerprint, parts, fillvalue=0)]  # type: ignore[misc]

    def skip(self, cause: str = SKIPPED) -> None:
        """The next batch does not count."""
        self._tally = self._tally._replace(batches=self.position + 1, cause=cause)

    def undo(self) -> None:
        """Take back the last `keep`."""
        self._tally, self._fingerprint = self._before

    def lose_track(self, cause: str) -> None:
        """The batches that we see are not the loader's, one by one."""
        if self.plan.padding and self._doubt is None:
            self._doubt = f"{cause}, so the sample that pads a rank's share cannot be found"

    def stop_short(self) -> None:
        """A limit on the number of batches ended the pass, which a stream cannot show by itself."""
        if self.plan.batches is None:
            self._tally = self._tally._replace(cause=f"a limit ended the pass ({STOPPED_EARLY})")

    def record(self) -> Share:
        plan, seen = self.plan, self._tally
        if plan.sizes is not None:
            joined = seen.flattened and seen.batches < len(plan.sizes) and seen.rows == sum(plan.sizes)
            if joined or seen.batches > len(plan.sizes):
                self.lose_track("predictions were not given once for each batch of one pass")
        hashes = {number: own.tolist() for number, own in self._traced.items() if own is not None}
        if plan.workers > 1 and 0 in hashes and hashes[0] == hashes.get(1):
            seen = seen._replace(cause=WORKERS_REPEAT)
        return Share.of(
            plan,
            self._dataset,
            self._shared,
            seen=seen,
            doubt=self._doubt,
            fingerprint=[int(part) for part in self._fingerprint],
            first_rows=hashes.get(0, []),
            padded_rows=hashes.get(plan.padding[0], []) if plan.padding else [],
            opening=self._opening and self._opening.on_host(),
            padded=self._padded and self._padded.on_host(),
            custom_collate=self._custom,
            gathering=self._gathering,
        )

    def check_coverage(self, shares: list[Share], distinct_ids: int | None) -> CoverageResult:
        return judge(shares, distinct_ids, self._strict)
