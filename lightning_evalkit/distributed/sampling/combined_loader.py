"""Follows loaders that are read side by side, so that each step holds a batch of each."""

from collections.abc import Sequence
from itertools import accumulate, permutations
from typing import Any

from torch import Tensor

from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.sampling.padding import SKIPPED, UNMATCHED, LoaderTracker
from lightning_evalkit.distributed.sampling.rank_record import RankRecord
from lightning_evalkit.distributed.sampling.row_hashes import equal, tensors_in
from lightning_evalkit.report import codes

MAX_PERMUTED_LOADERS = 5


class CombinedLoaderTracker:
    """A `LoaderTracker` for a step with one set of predictions.

    `paths` are the keys and indices that lead to each loader's part of a batch. `cycles`: short loaders start over.
    """

    next_size = None

    def __init__(self, parts: Sequence[LoaderTracker], paths: Sequence[tuple[Any, ...]], cycles: bool) -> None:
        self._parts = parts
        self._paths = paths
        self._cycles = cycles
        self._flattened = False
        self.position = 0

    def keep(
        self, rows: int, has_ids: bool, target: Any = None, batch: Any = None, preds: Any = None
    ) -> list[int] | None:
        batches = [_value_at(batch, path) for path in self._paths]
        active = [
            (part, part_batch) for part, part_batch in zip(self._parts, batches, strict=True) if part_batch is not None
        ]
        sizes = [part.next_size or len(next(tensors_in(part_batch), ())) for part, part_batch in active]
        # A loader that has started over gives nothing new.
        restarted = [part.plan.batches is not None and part.position >= part.plan.batches for part, _ in active]
        has_repeats = not has_ids and (any(restarted) or any(part.next_padding is not None for part, _ in active))
        kept = [
            [] if has_restarted else part.keep(size, has_ids, batch=part_batch)
            for (part, part_batch), size, has_restarted in zip(active, sizes, restarted, strict=True)
        ]
        self.position += 1
        self._flattened |= rows > sum(sizes)
        if not has_repeats:
            return None
        counting = [
            range(size) if positions is None else positions for positions, size in zip(kept, sizes, strict=True)
        ]
        candidates = {
            tuple(
                start + row
                for index, start in zip(order, accumulate([0] + [sizes[i] for i in order]), strict=False)
                for row in counting[index]
            )
            for order in _orders(target, [part_batch for _, part_batch in active], sizes, rows)
        }
        if len(candidates) == 1:
            return list(candidates.pop())
        for (part, _), has_restarted in zip(active, restarted, strict=True):
            if not has_restarted:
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

    def record(self) -> tuple[list[RankRecord], bool]:
        return [part.record() for part in self._parts], self._flattened

    def check_coverage(self, gathered: list[tuple[list[RankRecord], bool]], distinct_ids: int | None) -> CoverageResult:
        records, flattened = zip(*gathered, strict=True)
        results = [part.check_coverage([of_rank[i] for of_rank in records], None) for i, part in enumerate(self._parts)]
        if len({result.ranks for result in results}) > 1:
            raise ValueError(
                "Samples could be counted twice: the CombinedLoader mixes loaders that are split between the ranks "
                'with loaders that every rank reads in full. Use mode="sequential", or give each a DistributedSampler.'
            )
        texts = [f"Loader {i}: {text}" for i, result in enumerate(results) for text in result.notes.values()]
        has_unknown_length = any(record.batches is None for of_rank in records for record in of_rank)
        if self._cycles and has_unknown_length and distinct_ids is None:
            texts.append(
                "A loader of unknown length may have started over, and then its samples count again. "
                'Use mode="max_size" to prevent that.'
            )
        notes = {codes.COVERAGE: " ".join(texts)} if texts else {}
        return CoverageResult(ranks=results[0].ranks, notes=notes, flattened=any(flattened))


def _value_at(batch: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        batch = batch[key]
    return batch


def _orders(target: Any, batches: list[Any], sizes: list[int], rows: int) -> list[tuple[int, ...]]:
    """Each sequence of loaders whose batches, joined, can be the predictions' rows."""
    if len(batches) == 1:
        return [(0,)] if sizes == [rows] else []
    if len(batches) > MAX_PERMUTED_LOADERS or not isinstance(target, Tensor):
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
