"""Follows loaders that are read side by side, so that each step holds a batch of each."""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from torch import Tensor

from lightning_evalkit.batches.contents import first_length, tensors_in
from lightning_evalkit.distributed.coverage import CoverageResult
from lightning_evalkit.distributed.sampling.coverage_warnings import GIVE_IDS
from lightning_evalkit.distributed.sampling.padding import LoaderTracker
from lightning_evalkit.distributed.sampling.rank_record import RankRecord
from lightning_evalkit.messages import counted
from lightning_evalkit.report import codes

MAX_PERMUTED_LOADERS = 5


class CombinedRecord(NamedTuple):
    loaders: list[RankRecord]
    flattened: bool
    # Padding, and samples of loaders that started over, whose rows could not be found.
    repeats_counted: int


class _LoaderBatch(NamedTuple):
    """One loader's part of a step's batch."""

    batch: Any
    size: int
    # The positions of the samples that count.
    kept: Sequence[int]


class CombinedLoaderTracker:
    """A `LoaderTracker` for a step with one set of predictions.

    `paths` are the keys and indices that lead to each loader's part of a batch. `cycles`: short loaders start over.
    """

    next_size = None
    stream_batch_size = None
    may_repeat_samples = False

    def __init__(self, trackers: Sequence[LoaderTracker], paths: Sequence[tuple[Any, ...]], cycles: bool) -> None:
        self._trackers = trackers
        self._paths = paths
        self._cycles = cycles
        self._flattened = False
        self._repeats_counted = 0
        self.position = 0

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
        parts = []
        for tracker, path in zip(self._trackers, self._paths, strict=True):
            loader_batch = _value_at(batch, path)
            if loader_batch is not None:
                parts.append(_follow(tracker, loader_batch, ids, can_drop))
        self.position += 1
        self._flattened |= num_rows > sum(part.size for part in parts)
        num_repeats = sum(part.size - len(part.kept) for part in parts)
        if not num_repeats:
            return None
        answers = {_kept_rows(order) for order in _orders(target, parts, num_rows)}
        if len(answers) == 1:
            return list(answers.pop())
        if not any(part.kept for part in parts):
            return []
        self._repeats_counted += num_repeats
        return None

    def before_step(self) -> None:
        for tracker in self._trackers:
            tracker.before_step()

    def skip(self) -> None:
        self.position += 1
        for tracker in self._trackers:
            if not tracker.has_ended:
                tracker.skip()

    def lose_track(self, cause: str) -> None:
        for tracker in self._trackers:
            tracker.lose_track(cause)

    def stop_short(self) -> None:
        for tracker in self._trackers:
            tracker.stop_short()

    def record(self) -> CombinedRecord:
        return CombinedRecord([tracker.record() for tracker in self._trackers], self._flattened, self._repeats_counted)

    def check_coverage(
        self, records: list[CombinedRecord], distinct_ids: int | None, can_drop: bool = False
    ) -> CoverageResult:
        results = []
        texts = []
        for index, tracker in enumerate(self._trackers):
            result = tracker.check_coverage([record.loaders[index] for record in records], None)
            results.append(result)
            texts += [f"Loader {index}: {text}" for text in result.notes.values()]
        ranks = results[0].ranks
        if any(result.ranks != ranks for result in results):
            ranks = None
            texts.append(
                f"The samples of some loaders count {len(records)} times, because every rank reads them in full while "
                'others are split between the ranks. Use mode="sequential", or give each a DistributedSampler.'
            )
        if distinct_ids is None:
            texts += self._repeat_warnings(records)
        notes = {codes.COVERAGE: " ".join(texts)} if texts else {}
        return CoverageResult(ranks=ranks, notes=notes, flattened=any(record.flattened for record in records))

    def _repeat_warnings(self, records: list[CombinedRecord]) -> list[str]:
        texts = []
        repeats_counted = sum(record.repeats_counted for record in records)
        if repeats_counted:
            texts.append(
                f"The metrics may include {counted(repeats_counted, 'sample')} that a sampler or the CombinedLoader "
                "repeated, because the rows could not be matched to the loaders. Join the loaders' targets as they "
                f'are with torch.cat, use mode="sequential", or {GIVE_IDS}.'
            )
        has_stream = any(loader.samples.root_length is None for record in records for loader in record.loaders)
        if self._cycles and has_stream:
            texts.append(
                "A loader of unknown length may have started over, and then its samples count again. "
                'Use mode="max_size" to prevent that.'
            )
        return texts


def _value_at(batch: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        batch = batch[key]
    return batch


def _follow(tracker: LoaderTracker, batch: Any, ids: Any, can_drop: Callable[[], bool]) -> _LoaderBatch:
    size = tracker.next_size or first_length(batch, 0)
    if tracker.has_ended:  # A loader that has started over gives nothing new.
        return _LoaderBatch(batch, size, [])
    # The indices of several loaders cannot serve as ids.
    kept = tracker.keep(size, ids=ids, batch=batch, can_drop=lambda: ids is not None and can_drop())
    return _LoaderBatch(batch, size, range(size) if kept is None else kept)


def _kept_rows(parts: Sequence[_LoaderBatch]) -> tuple[int, ...]:
    rows = []
    start = 0
    for part in parts:
        rows += [start + position for position in part.kept]
        start += part.size
    return tuple(rows)


def _orders(target: Any, parts: list[_LoaderBatch], num_rows: int) -> list[tuple[_LoaderBatch, ...]]:
    """Each sequence of loaders whose batches, joined, reproduce the target."""
    if len(parts) == 1:
        return [(parts[0],)] if parts[0].size == num_rows else []
    if len(parts) > MAX_PERMUTED_LOADERS or not isinstance(target, Tensor):
        return []
    orders = []
    for count in range(1, len(parts) + 1):
        for order in permutations(parts, count):
            sizes = [part.size for part in order]
            if sum(sizes) == num_rows and all(map(_holds, order, target.split(sizes))):
                orders.append(order)
    return orders


def _holds(part: _LoaderBatch, target: Tensor) -> bool:
    """Whether a tensor of the loader's batch has these values, whatever its dtype and device."""
    tensors = [tensor for tensor in tensors_in(part.batch) if tensor.numel() == target.numel()]
    return any(bool((tensor.flatten().to(target.device) == target.flatten()).all()) for tensor in tensors)
