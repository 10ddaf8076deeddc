"""Follows loaders that are read side by side, so that each step holds a batch of each."""

from collections.abc import Callable, Sequence
from itertools import accumulate, permutations
from typing import Any

from torch import Tensor

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.sampling.coverage import SKIPPED, UNMATCHED, LoaderTracker
from lightning_evalkit.distributed.sampling.rows import equal, tensors_in
from lightning_evalkit.distributed.sampling.share import Share

MOST_PERMUTED = 5


class CombinedLoaderTracker:
    """A `LoaderTracker` for a step with one set of predictions. `split` gives each loader's part of a batch."""

    next_size = None

    def __init__(self, parts: Sequence[LoaderTracker], split: Callable[[Any], list[Any]], cycles: bool) -> None:
        self._parts, self._split, self._cycles = parts, split, cycles
        self.position, self._flattened = 0, False

    def keep(
        self, rows: int, has_ids: bool, target: Any = None, batch: Any = None, preds: Any = None
    ) -> list[int] | None:
        live = [(part, own) for part, own in zip(self._parts, self._split(batch), strict=True) if own is not None]
        sizes = [part.next_size or len(next(tensors_in(own), ())) for part, own in live]
        # A loader that has started over gives nothing new.
        stale = [part.plan.batches is not None and part.position >= part.plan.batches for part, _ in live]
        surplus = not has_ids and (any(stale) or any(part.next_padding is not None for part, _ in live))
        kept = [
            [] if old else part.keep(size, has_ids, batch=own)
            for (part, own), size, old in zip(live, sizes, stale, strict=True)
        ]
        self.position += 1
        self._flattened |= rows > sum(sizes)
        if not surplus:
            return None
        counting = [range(size) if own is None else own for own, size in zip(kept, sizes, strict=True)]
        readings = {
            tuple(
                start + row
                for index, start in zip(order, accumulate([0] + [sizes[i] for i in order]), strict=False)
                for row in counting[index]
            )
            for order in _orders(target, [own for _, own in live], sizes, rows)
        }
        if len(readings) == 1:
            return list(readings.pop())
        for (part, _), old in zip(live, stale, strict=True):
            if not old:
                part.undo()
                part.skip(UNMATCHED)
        return []

    def skip(self, cause: str = SKIPPED) -> None:
        self.position += 1
        for part in self._parts:
            if part.plan.batches is None or part.position < part.plan.batches:
                part.skip(cause)

    def lose_track(self, cause: str) -> None:
        for part in self._parts:
            part.lose_track(cause)

    def stop_short(self) -> None:
        for part in self._parts:
            part.stop_short()

    def record(self) -> tuple[list[Share], bool]:
        return [part.record() for part in self._parts], self._flattened

    def check_coverage(self, shared: list[tuple[list[Share], bool]], distinct_ids: int | None) -> CoverageResult:
        shares, flattened = zip(*shared, strict=True)
        verdicts = [part.check_coverage([own[i] for own in shares], None) for i, part in enumerate(self._parts)]
        if len({verdict.ranks for verdict in verdicts}) > 1:
            raise ValueError(
                "Samples could be counted twice: the CombinedLoader joins sharded loaders with loaders "
                'that every rank reads in full. Use mode="sequential", or shard them all.'
            )
        texts = [f"Loader {i}: {text}" for i, verdict in enumerate(verdicts) for text in verdict.notes.values()]
        endless = any(share.batches is None for own in shares for share in own)
        if self._cycles and endless and distinct_ids is None:
            texts.append("A loader of unknown length may have started over, and then its samples count again.")
        notes = {"coverage": " ".join(texts)} if texts else {}
        return CoverageResult(ranks=verdicts[0].ranks, notes=notes, flattened=any(flattened))


def _orders(target: Any, batches: list[Any], sizes: list[int], rows: int) -> list[tuple[int, ...]]:
    """Each sequence of loaders whose batches, joined, can be the predictions' rows."""
    if len(batches) == 1:
        return [(0,)] if sizes == [rows] else []
    if len(batches) > MOST_PERMUTED or not isinstance(target, Tensor):
        return []
    candidates = (o for count in range(len(batches)) for o in permutations(range(len(batches)), count + 1))
    return [
        order
        for order in candidates
        if sum(sizes[index] for index in order) == rows
        and all(
            any(equal(piece.flatten(), tensor.flatten()) for tensor in tensors_in(batches[index]))
            for index, piece in zip(order, target.split([sizes[index] for index in order]), strict=True)
        )
    ]
