"""Follows one pass over one loader on this rank."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, default_collate

from lightning_evalkit.merging import Verdict
from lightning_evalkit.sampling.census import STOPPED_EARLY, Deal, Share, judge
from lightning_evalkit.sampling.plan import in_root, plan_of, wrapped_order
from lightning_evalkit.sampling.rows import is_flattened_by_sample, row_hashes
from lightning_evalkit.sync import Ranks

SKIPPED = "the step gave no predictions for some batches"
UNMATCHED = (
    "a batch with the sampler's padding was left out, as its rows could not be matched to its samples "
    "(return [batch, tokens] shapes, or ids)"
)


class Tally(NamedTuple):
    batches: int = 0
    samples: int = 0
    rows: int = 0
    flattened: bool = False
    has_ids: bool = False
    cause: str | None = None
    # Sums of the rows' hashes, which depend neither on their order nor on the batch size.
    targets: Tensor | None = None
    contents: Tensor | None = None


class Coverage:
    """Call `keep` or `skip` for each batch in order, then give this to `Evaluation.compute` as its census.

    Training counts whatever its sampler draws, so with `strict=False` a doubt is a note and no error.
    """

    def __init__(self, loader: Any, ranks: Ranks, *, strict: bool = True) -> None:
        self.plan = plan = plan_of(loader)
        self._dataset = getattr(loader, "dataset", None)
        self._strict = strict
        self._shared = ranks.size > 1
        self._doubt = plan.doubt
        self._tally = self._before = Tally()
        # Only their contents tell ranks that read one dataset from ranks that have a dataset each.
        self._hashing = self._shared and plan.dealer is None
        # A collate function may sort its batch. Then the padding is not where the sampler put it.
        custom = getattr(loader, "collate_fn", default_collate) is not default_collate
        self._checking = self._shared and custom and plan.dealer is not None and not plan.prebatched
        self._first: Tensor | None = None
        self._padded: Tensor | None = None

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

        Give the `target`, and the loader's `batch` or else the `preds`. Without them, a loader that every
        rank reads in full cannot be told from a dataset per rank, and gets a warning.
        """
        self._before = old = self._tally
        size = self.next_size
        samples = rows if size is None else size
        flattened = old.flattened or rows != samples
        kept, cause = None, old.cause
        padding = None if has_ids else self.next_padding
        if self._checking and not has_ids and (padding is not None or not old.batches):
            hashes = row_hashes(batch, samples)
            self._first = self._first if old.batches else hashes
            self._padded = None if padding is None else hashes
        if padding is not None:
            if size in (None, 1):
                kept, samples = [], 0
            elif not flattened or (
                isinstance(target, Tensor) and is_flattened_by_sample(target, batch, samples)
            ):
                each = rows // samples
                kept, samples = [*range(padding * each), *range((padding + 1) * each, rows)], samples - 1
            else:
                kept, samples, cause = [], 0, UNMATCHED
        targets, contents = old.targets, old.contents
        if self._hashing and not has_ids:
            targets = _added(targets, row_hashes(target, rows))
            content = row_hashes(batch, size or rows)
            contents = _added(contents, row_hashes((preds, target), rows) if content is None else content)
        if self.plan.prebatched and kept is None and self.plan.sizes and old.batches < len(self.plan.sizes):
            samples = self.plan.sizes[old.batches]
        self._tally = Tally(
            old.batches + 1,
            old.samples + samples,
            old.rows + rows,
            flattened,
            has_ids,
            cause,
            targets,
            contents,
        )
        return kept

    def skip(self, cause: str = SKIPPED) -> None:
        """The next batch does not count."""
        self._before = old = self._tally
        self._tally = old._replace(batches=old.batches + 1, cause=cause)

    def undo(self) -> None:
        """Take back the last `keep`."""
        self._tally = self._before

    def lose_track(self, cause: str) -> None:
        """The batches that we see are not the loader's, one by one."""
        if self.plan.padding:
            self._doubt = f"{cause}, so the sample that pads a rank's share cannot be found"

    def stop_short(self) -> None:
        """A limit on the number of batches ended the pass, which a stream cannot show by itself."""
        if self.plan.batches is None:
            self._tally = self._tally._replace(cause=f"a limit ended the pass ({STOPPED_EARLY})")

    def share(self) -> Share:
        plan, tally = self.plan, self._tally
        if plan.batches is not None and plan.sizes is not None:
            joined = tally.flattened and tally.batches < plan.batches and tally.rows == sum(plan.sizes)
            if joined or tally.batches > plan.batches:
                self.lose_track("predictions were not given once for each batch of one pass")
        indices = plan.indices
        if self._shared and isinstance(self._dataset, Subset) and (plan.whole or indices is not None):
            indices = in_root(self._dataset, np.arange(len(self._dataset)) if indices is None else indices)
        root = self._dataset
        while isinstance(root, Subset):
            root = root.dataset
        padded = self._padded is not None and plan.padding is not None
        return Share(
            batches=tally.batches,
            planned_batches=plan.batches,
            samples=tally.samples,
            rows=tally.rows,
            flattened=tally.flattened,
            has_ids=tally.has_ids,
            cause=tally.cause,
            doubt=self._doubt,
            length=plan.length,
            population=plan.population,
            root_length=len(root) if plan.population is not None and root is not None else None,
            prebatched=plan.prebatched,
            deal=self._deal(),
            whole=plan.whole,
            indices=indices,
            targets=None if tally.targets is None else int(tally.targets),
            contents=None if tally.contents is None else int(tally.contents),
            first_rows=[] if self._first is None else self._first.tolist(),
            padded_rows=self._padded.tolist() if padded and self._padded is not None else [],
        )

    def judge(self, shares: list[Share], distinct_ids: int | None) -> Verdict:
        return judge(shares, distinct_ids, self._strict)

    def _deal(self) -> Deal | None:
        dealer = self.plan.dealer
        if dealer is None:
            return None
        inner = wrapped_order(dealer)
        subset = None
        if self._shared and isinstance(self._dataset, Subset):
            subset = _digest(in_root(self._dataset, np.arange(len(self._dataset))))
        order = np.asarray(inner or [])
        members = np.unique(order, axis=0)
        return Deal(
            part=dealer.rank,
            parts=dealer.num_replicas,
            seed=dealer.seed + dealer.epoch if dealer.shuffle else None,
            subset=subset,
            order=_digest(order),
            members=_digest(members),
            repeats=len(members) < len(order),
            in_order=self.plan.sizes is not None,
        )


def _added(total: Tensor | None, hashes: Tensor | None) -> Tensor | None:
    if hashes is None:
        return total
    return hashes.sum() if total is None else total + hashes.sum().to(total.device)


def _digest(array: np.ndarray) -> bytes:
    return hashlib.blake2s(array.tobytes()).digest()
