"""A pass that began before its `Evaluator` was made.

The rest of it is recorded. For the batches that were missed, a copy of a custom sampler is iterated. That shows what
the sampler would yield next time, so the other ranks have to confirm any padding that is found in this way.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from lightning_evalkit.distributed.sampling.loader_plan import LoaderPlan
from lightning_evalkit.distributed.sampling.recording import (
    DrawnBatch,
    RecordedPass,
    as_indices,
    is_sequence,
    planned_batches,
)
from lightning_evalkit.distributed.sampling.sampler_copy import call_on_copy
from lightning_evalkit.internals import data_loaders

# Two shuffles of a few batches can agree by chance, so those are drawn more often.
_FEW_BATCHES = 12
_PASSES_OF_FEW_BATCHES = 25
# A sampler that yields more than this may never end.
_MAX_DRAWS_PER_SAMPLE = 16
_MAX_DRAWS = 20_000_000


class _Redrawn(NamedTuple):
    """What all passes over the copy have in common."""

    # The indices of each batch.
    batches: list[list[Any]] | None = None
    sorted_indices: np.ndarray | None = None
    # What a `DistributedSampler` subclass yields.
    shard: tuple[Any, ...] = ()


class LatePass(RecordedPass):
    """`expected_batches` stand in for those that are not recorded. With torch's own samplers, that can be all."""

    def __init__(self, loader: Any, plan: LoaderPlan) -> None:
        redrawn = _draw_again(plan, loader.dataset) if plan.has_unknown_indices else _Redrawn()
        super().__init__(plan, redrawn.shard, keeps_batches=True)
        self._sorted_indices = redrawn.sorted_indices
        self.expected_batches = _expected_batches(plan, redrawn)
        running = data_loaders.running_pass(loader)
        if running is not None:
            self._start_at(running.num_drawn, running.num_delivered)
            running.report_to(self)

    def indices_without(self, padded: DrawnBatch) -> np.ndarray | None:
        """The pass's indices, sorted, but for this batch's padding. None unless a custom sampler always yields them."""
        indices = self._sorted_indices
        if indices is None or not self._recording_agrees_with(indices):
            return None
        if padded.indices is None or padded.padding is None:
            return indices
        return np.delete(indices, np.flatnonzero(indices == padded.indices[padded.padding])[:1])

    def _recording_agrees_with(self, indices: np.ndarray) -> bool:
        """Whether no index was recorded more often than the copy has yielded it."""
        recorded = [drawn.indices for drawn in self.batches if drawn.indices is not None and not drawn.is_redrawn]
        return Counter(index for part in recorded for index in part.tolist()) <= Counter(indices.tolist())

    def _start_at(self, num_drawn: int, num_delivered: int) -> None:
        """Workers draw ahead, so some of the missed batches are still to be delivered."""
        missed = self.expected_batches[:num_drawn]
        missed += [DrawnBatch() for _ in range(num_drawn - len(missed))]
        for drawn in missed[num_delivered:]:
            drawn.needs_copies = drawn.padding is not None
        for drawn in missed:
            if drawn.indices is not None:
                self._check_shard(drawn.indices.tolist())
        self._drawn = missed
        self.batches = missed[:num_delivered]
        self._num_samples = sum(drawn.size or 0 for drawn in missed)
        self._looks_for_padding &= all(drawn.padding is None for drawn in missed)


def _expected_batches(plan: LoaderPlan, redrawn: _Redrawn) -> list[DrawnBatch]:
    if not plan.has_unknown_indices:
        return planned_batches(plan)
    if redrawn.batches is None or not plan.arrives_in_order:
        return [DrawnBatch(size) for size in plan.sizes or []]
    copied = RecordedPass(plan, redrawn.shard)
    for keys in redrawn.batches:
        copied.add(keys)
        copied.deliver(-1, None, None)
    for drawn in copied.batches:
        drawn.is_redrawn = True
    return copied.batches


def _draw_again(plan: LoaderPlan, dataset: Any) -> _Redrawn:
    def draw_passes(batch_sampler: Any) -> _Redrawn:
        passes = [_one_pass(plan, batch_sampler)]
        num_others = _PASSES_OF_FEW_BATCHES if len(passes[0]) <= _FEW_BATCHES else 1
        passes += [_one_pass(plan, batch_sampler) for _ in range(num_others)]
        first, *others = (np.sort(np.concatenate(batches)) for batches in passes)
        if not all(np.array_equal(first, other) for other in others):
            return _Redrawn()
        has_one_order = all(batches == passes[0] for batches in passes)
        shard = tuple(batch_sampler.sampler) if plan.may_pad_anywhere and not plan.batches_follow_sampler else ()
        return _Redrawn(passes[0] if has_one_order else None, first, shard)

    return call_on_copy(draw_passes, plan.sampler if plan.prebatched else plan.batch_sampler, dataset) or _Redrawn()


def _one_pass(plan: LoaderPlan, batch_sampler: Any) -> list[list[Any]]:
    draws_left = min(_MAX_DRAWS_PER_SAMPLE * (plan.dataset_length or 0), _MAX_DRAWS)
    batches = []
    for keys in batch_sampler:
        batches.append(as_indices(keys if is_sequence(keys) else [keys]).tolist())
        draws_left -= len(batches[-1]) or 1
        if draws_left < 0:
            raise OverflowError("The sampler may never end.")
    return batches
